"""Finds a model's chat template, and renders it the way transformers does."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import jinja2.nodes

from tokenway_pipeline.errors import FieldError
from tokenway_pipeline.model.chat_template.discovery import Sources, find_sources
from tokenway_pipeline.model.chat_template.habits import BLANK_DETAILS, observe_habits, probe_tools
from tokenway_pipeline.model.chat_template.message_forms import give_form
from tokenway_pipeline.model.chat_template.reordering import reorder
from tokenway_pipeline.model.chat_template.sandbox import compile_template
from tokenway_pipeline.model.chat_template.tool_forms import ToolForms
from tokenway_pipeline.model.chat_template.turn_rules import TurnRules, observe_turn_rules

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
        self._no_tools: list[Json] | None = None
        self.habits = observe_habits(tree, self.render)
        self._no_tools = [] if self.habits.needs_tool_list else None
        self.tool_forms = ToolForms(self.render, self.habits)
        self._rules = observe_turn_rules(self.render, self.habits, None)
        self._rules_with_tools = self._rules
        if "tools" in self.variables:
            tools = probe_tools(**BLANK_DETAILS)
            self._rules_with_tools = observe_turn_rules(self.render, self.habits, tools)
        # Some models ship a second template, for the requests that have tools.
        self.for_tools = ChatTemplate(tool_source, named_tokens) if tool_source else self

    @classmethod
    def of(cls, sources: Sources, named_tokens: Mapping[str, str]) -> Self:
        return cls(sources.default, named_tokens, sources.tool_use)

    @classmethod
    def find(cls, folder: Path, named_tokens: Mapping[str, str]) -> Self | None:
        sources = find_sources(folder)
        return cls.of(sources, named_tokens) if sources else None

    def turn_rules(self, *, has_tools: bool) -> TurnRules | None:
        return self._rules_with_tools if has_tools else self._rules

    def fit(self, messages: list[Json], *, has_tools: bool) -> list[Json]:
        """The same chat, in an order and a form that this template shows."""
        if (rules := self.turn_rules(has_tools=has_tools)) is None:
            return give_form(messages, self.habits)
        unique_ids = not rules.shows_repeated_call_ids
        return give_form(reorder(messages, rules), self.habits, unique_ids=unique_ids)

    def render(
        self,
        messages: list[Json],
        tools: Sequence[Json] | None = None,
        variables: Json | None = None,
    ) -> str:
        tools = self._no_tools if tools is None else tools
        values = {**self._defaults, **(variables or {}), "messages": messages, "tools": tools}
        template = self._template
        try:
            # `Template.render` would copy the values twice more.
            return "".join(template.root_render_func(template.new_context(values, shared=True)))
        except Exception as error:  # A template is a program, and these messages broke it.
            raise FieldError("messages", f"the chat template refused them: {error}") from error
