"""Finds a model's chat template, and renders it the way transformers does."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, Self

from tokenway_pipeline.base.errors import FieldError
from tokenway_pipeline.model.chat_template.discovery import Sources, find_built_in, find_sources
from tokenway_pipeline.model.chat_template.habits import BLANK_DETAILS, observe_habits, probe_tools
from tokenway_pipeline.model.chat_template.message_forms import give_form
from tokenway_pipeline.model.chat_template.mistral import MistralRenderer
from tokenway_pipeline.model.chat_template.reordering import reorder
from tokenway_pipeline.model.chat_template.sandbox import JinjaRenderer
from tokenway_pipeline.model.chat_template.tool_forms import ToolForms
from tokenway_pipeline.model.chat_template.turn_rules import TurnRules, observe_turn_rules
from tokenway_pipeline.model.tokenizer.overflow import TooManyTokensError

Json = dict[str, Any]


class Renderer(Protocol):
    """What writes the prompt: a Jinja template, or a publisher's library."""

    source: str
    variables: set[str]  # that it reads
    words: set[str]  # the keys and roles that it mentions
    sought_texts: list[str]  # that it looks for in a message

    def render(self, values: Json, most_tokens: int | None = None) -> str:
        """One that makes tokens as it goes may raise `TooManyTokensError`."""

    def cut(self, text: str, end: int) -> str: ...


class ChatTemplate:
    def __init__(
        self,
        source: str | Renderer,
        named_tokens: Mapping[str, str],
        tool_source: str | None = None,
    ) -> None:
        renderer = JinjaRenderer(source, named_tokens) if isinstance(source, str) else source
        self._renderer: Renderer = renderer
        self.source, self.variables, self.cut = renderer.source, renderer.variables, renderer.cut
        self._no_tools: list[Json] | None = None
        self.habits = observe_habits(self.render, renderer.words, renderer.sought_texts)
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
        """A Jinja template goes with a tokenizer.json, and mistral-common with a tekken.json."""
        sources, tekken = find_sources(folder), folder / "tekken.json"
        if tekken.is_file() and not (sources and (folder / "tokenizer.json").is_file()):
            return cls(MistralRenderer(tekken), named_tokens)
        sources = sources or find_built_in(folder)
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
        most_tokens: int | None = None,
    ) -> str:
        tools = self._no_tools if tools is None else tools
        values = {**(variables or {}), "messages": messages, "tools": tools}
        try:
            return self._renderer.render(values, most_tokens)
        except TooManyTokensError:
            raise
        except Exception as error:  # A template is a program, and these messages broke it.
            raise FieldError("messages", f"the chat template refused them: {error}") from error
