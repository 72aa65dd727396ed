"""Settings from a YAML file.

YAML gives the structure alone. Each scalar stays text until its flag's type reads it, so that
`no`, `010` and `1:30` are never taken for something else.
"""

import codecs
import re
from collections.abc import Iterator
from pathlib import Path

import yaml

from tokenway.config.options import ConfigError
from tokenway.config.sources.raw import RawSetting, Section, Value

_NULLS = ("null", "Null", "NULL", "~")
_UNTAGGED = ("tag:yaml.org,2002:str", "tag:yaml.org,2002:seq", "tag:yaml.org,2002:map")
# It also ends an alias that holds itself.
_DEEPEST = 4


def read_file(path: str) -> Iterator[RawSetting]:
    for document in read_documents(path, "--config", "a file with no settings needs a comment"):
        if not isinstance(document, yaml.MappingNode):
            raise ConfigError(f"{place_of(path, document)}: write a setting as `name: value`")
        for key, node in document.value:
            place = place_of(path, key)
            if not isinstance(key, yaml.ScalarNode):
                raise ConfigError(f"{place}: write a setting as `name: value`")
            is_bare = isinstance(node, yaml.ScalarNode) and node.style is None
            if is_bare and key.end_mark.line == node.start_mark.line < node.end_mark.line:
                raise ConfigError(f"{place}: the value runs on into the indented line below it")
            yield RawSetting(key.value, value_of(node, path), place=place)


def read_documents(path: str, flag: str, if_empty: str) -> list[yaml.Node]:
    """Those that hold anything. An empty file is refused, since it may be half written."""
    text = _read_text(path, flag)
    if not text.strip():
        raise ConfigError(f"{flag}: {path!r} is empty; {if_empty}")
    return [document for document in _compose(path, text) if document.value != ""]


def _read_text(path: str, flag: str) -> str:
    try:
        data = Path(path).expanduser().read_bytes()
    except OSError as error:
        raise ConfigError(f"{flag}: cannot read {path!r}: {error.strerror}") from None
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}, line {line}: save the file as UTF-8") from None
    # YAML forbids a tab in most places where editors, and JSON, put one.
    return re.sub("[\t\xa0]", " ", text)


def _compose(path: str, text: str) -> list[yaml.Node]:
    try:
        return list(yaml.compose_all(text, yaml.BaseLoader))
    except yaml.MarkedYAMLError as error:
        # The parser quotes the file, which can hold a secret.
        problem = re.sub(r" ('[^']{2,}'|\".*\")$", "", error.problem or "")
        marks = [mark for mark in (error.context_mark, error.problem_mark) if mark]
        lines = " to ".join(dict.fromkeys(str(mark.line + 1) for mark in marks))
        raise ConfigError(f"{path}, line {lines}: this is not YAML: {problem}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise ConfigError(f"{path}, line {line}: it holds a control character") from None


def value_of(node: yaml.Node, path: str, depth: int = 0) -> Value | None:
    if node.tag not in _UNTAGGED:
        raise ConfigError(f"{place_of(path, node)}: a value that starts with `!` needs quotes")
    if isinstance(node, yaml.ScalarNode):
        if node.style is None and node.value in _NULLS:
            return None
        # JSON escapes a character past U+FFFF as two halves, which YAML leaves apart.
        return str(node.value).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    if depth == _DEEPEST:
        raise ConfigError(f"{place_of(path, node)}: no setting is nested as deep as this")
    if isinstance(node, yaml.SequenceNode):
        items = (value_of(item, path, depth + 1) for item in node.value)
        return [item for item in items if item is not None]
    section = Section()
    section.places = {}
    for key, item in node.value:
        name, place = str(key.value), place_of(path, key)
        if name in section:
            raise ConfigError(f"{place}: this key is already set at {section.places[name]}")
        section[name], section.places[name] = value_of(item, path, depth + 1) or "", place
    return section


def place_of(path: str, node: yaml.Node) -> str:
    return f"{path}, line {node.start_mark.line + 1}"
