"""Finds a model's chat template, and renders it the way transformers does."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import jinja2.nodes

from tokenway_pipeline.errors import FieldError
from tokenway_pipeline.model.chat_template.discovery import Sources, find_sources
from tokenway_pipeline.model.chat_template.habits import observe_habits
from tokenway_pipeline.model.chat_template.sandbox import compile_template

Json = dict[str, Any]


class ChatTemplate:
    def __init__(
        self, source: str, named_tokens: Mapping[str, str], tool_source: str | None = None
    ) -> None:
        tree, self._template = compile_template(source)
        # Jinja reads these at each render, and its own ChainMap is slow.
        self._template.globals = dict(self._template.globals)
        defaults = {"documents": None, "add_generation_prompt": True, **named_tokens}
        self._defaults = {**self._template.globals, **defaults}
        self.source = source
        self.variables = {n.name for n in tree.find_all(jinja2.nodes.Name) if n.ctx == "load"}
        self.habits = observe_habits(tree, self.render)
        # Some models ship a second template, for the requests that have tools.
        self.for_tools = ChatTemplate(tool_source, named_tokens) if tool_source else self

    @classmethod
    def of(cls, sources: Sources, named_tokens: Mapping[str, str]) -> Self:
        return cls(sources.default, named_tokens, sources.tool_use)

    @classmethod
    def find(cls, folder: Path, named_tokens: Mapping[str, str]) -> Self | None:
        sources = find_sources(folder)
        return cls.of(sources, named_tokens) if sources else None

    def render(
        self,
        messages: list[Json],
        tools: Sequence[Json] | None = None,
        variables: Json | None = None,
    ) -> str:
        values = {**self._defaults, **(variables or {}), "messages": messages, "tools": tools}
        template = self._template
        try:
            # `Template.render` would copy the values twice more.
            return "".join(template.root_render_func(template.new_context(values, shared=True)))
        except Exception as error:  # A template is a program, and these messages broke it.
            raise FieldError("messages", f"the chat template refused them: {error}") from error
