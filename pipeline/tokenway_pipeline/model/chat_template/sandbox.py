"""The Jinja environment that transformers gives a chat template."""

import json
from collections.abc import Collection, Mapping
from datetime import datetime
from types import BuiltinMethodType, GeneratorType
from typing import Any, ClassVar, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from tokenway_pipeline.model.files import ModelFileError


class _Fixed:
    """A value that is rendered again and again and never changes, so its JSON can be kept."""

    # With the options that it was written with. A template cannot read a name like this.
    _json: tuple[object, str] = (None, "")


class FixedDict(_Fixed, dict[str, Any]):
    pass


class FixedList(_Fixed, list[Any]):
    pass


_DICTS = frozenset({dict, FixedDict})
_DICT_ATTRIBUTES = frozenset(dir(dict))
# By type, the attributes that the sandbox would allow after many checks.
_HARMLESS: Mapping[type, Collection[str]] = {
    str: {"startswith", "endswith", "split", "strip", "lstrip", "rstrip", "replace"},
    **dict.fromkeys(_DICTS, frozenset({"get", "items", "keys", "values"})),
    LoopContext: {"first", "last", "index", "index0", "length", "previtem", "nextitem"},
}
_MISSING = object()


class JinjaRenderer:
    def __init__(self, source: str, named_tokens: Mapping[str, str]) -> None:
        try:
            tree, self._template = _ENVIRONMENT.parse(source), _ENVIRONMENT.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise ModelFileError(
                f"the chat template has an error on line {error.lineno}: {error.message}"
            ) from error
        # Jinja reads these at each render, and its own ChainMap is slow.
        self._template.globals = dict(self._template.globals)
        defaults = {"documents": None, "add_generation_prompt": True, **named_tokens}
        self._defaults = {**self._template.globals, **defaults}
        self.source = source
        self.variables = {n.name for n in tree.find_all(jinja2.nodes.Name) if n.ctx == "load"}
        self.words = {node.attr for node in tree.find_all(jinja2.nodes.Getattr)}
        self.words.update(filter(None, map(_text_of, tree.find_all(jinja2.nodes.Const))))
        tests = (n for n in tree.find_all(jinja2.nodes.Compare) if n.ops[0].op in ("in", "notin"))
        self.sought_texts = sorted({text for test in tests if (text := _text_of(test.expr))})

    def render(self, values: dict[str, Any], most_tokens: int | None = None) -> str:
        # `Template.render` would copy the values twice more.
        context = self._template.new_context(self._defaults | values, shared=True)
        return "".join(self._template.root_render_func(context))

    def cut(self, text: str, end: int) -> str:
        return text[:end]


def _text_of(node: jinja2.nodes.Node) -> str:
    value = node.value if isinstance(node, jinja2.nodes.Const) else None
    return value if isinstance(value, str) else ""


class _Sandbox(ImmutableSandboxedEnvironment):
    """The same rules, with a short way for what templates read for each message."""

    def getattr(self, obj: Any, attribute: str) -> Any:
        kind = type(obj)
        if kind in _DICTS and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if attribute in _HARMLESS.get(kind, ()):
            return getattr(obj, attribute)
        # A namespace holds only what the template itself was allowed to read.
        if kind is Namespace and attribute[:1] != "_":
            value = getattr(obj, attribute, _MISSING)
            return self.undefined(obj=obj, name=attribute) if value is _MISSING else value
        return super().getattr(obj, attribute)

    def call(self, context: Context, obj: Any, /, *args: Any, **kwargs: Any) -> Any:
        if type(obj) is not BuiltinMethodType or type(obj.__self__) not in _HARMLESS:
            return super().call(context, obj, *args, **kwargs)
        # Jinja adds these for the functions that take its context.
        kwargs.pop("_loop_vars", None)
        kwargs.pop("_block_vars", None)
        return obj(*args, **kwargs)


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only holds its body."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.Scope(body, lineno=line)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **rest: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which no model was trained on."""
    if isinstance(value, _Fixed):
        options, text = value._json
        if options != (asked := (ensure_ascii, indent, rest)):
            text = json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **rest)
            value._json = (asked, text)
        return text
    value = list(value) if isinstance(value, GeneratorType) else value  # as `map` gives
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **rest)


_ENVIRONMENT = _Sandbox(
    trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
)
_ENVIRONMENT.filters["tojson"] = _to_json
_ENVIRONMENT.globals["raise_exception"] = _raise_exception
_ENVIRONMENT.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
