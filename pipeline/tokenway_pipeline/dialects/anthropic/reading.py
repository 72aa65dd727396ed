"""Reads a Messages request as a conversation, and keeps the client's names for its fields."""

import re
from collections.abc import Iterable

from tokenway_pipeline.base.errors import FieldError
from tokenway_pipeline.base.json import to_json
from tokenway_pipeline.dialects.anthropic.schemas import (
    CountTokensRequest,
    CustomTool,
    Json,
    ToolChoice,
)
from tokenway_pipeline.dialects.anthropic.turns import History, checked
from tokenway_pipeline.ports.engine import Constraint
from tokenway_pipeline.preparation.audit import Audit
from tokenway_pipeline.preparation.conversation import Conversation, Effort, Thinking

_CHAT_NAMES = {
    "messages[].reasoning_content": "messages[].content[].thinking",
    "messages[].tool_calls": "messages[].content[].tool_use",
    "].function.parameters": "].input_schema",
    "].function.": "].",
    "parallel_tool_calls": "tool_choice.disable_parallel_tool_use",
    "reasoning_effort": "output_config.effort",
}
_CHAT_NAME = re.compile(
    r"messages\[(?P<message>\d+)\](?:\.content\[(?P<part>\d+)\](?P<url>\.image_url)?)?"
    r"|(?P<prefill>continue_final_message)|(?<!kwargs\.)(?:"
    + "|".join(map(re.escape, _CHAT_NAMES))
    + ")"
)
_KEEPS_ALL_THINKING = ("all", {"type": "all"})


class Chat:
    """What both routes read."""

    def __init__(self, body: CountTokensRequest, audit: Audit) -> None:
        _review_options(body, audit)
        self.history = history = History(body.system, body.messages, audit)
        self._unknown_fields = body.model_extra or {}
        choice = body.tool_choice
        loaded = {*history.named_tools, choice.name if choice else None}
        tools = [
            _as_function(tool)
            for tool in _read_tools(body.tools, audit)
            if tool.name in loaded or not tool.defer_loading
        ]
        self.parallel_tool_calls = not (choice and choice.disable_parallel_tool_use)
        fields: Json = {"thinking": Thinking(type=body.thinking.type)} if body.thinking else {}
        self.conversation = Conversation.model_construct(
            messages=history.messages,
            tools=tools,
            tool_choice=_tool_choice(choice, tools) if choice else "auto",
            chat_template_kwargs=body.chat_template_kwargs,
            reasoning_effort=_effort(body, audit),
            continue_final_message=history.is_prefilled,
            **fields,
        )

    def rename(self, text: str) -> str:
        """The stages name fields as chat does, and count the messages that `History` made."""
        return _CHAT_NAME.sub(self._client_name, text)

    def _client_name(self, found: re.Match[str]) -> str:
        origins = self.history.origins
        if found[0] in self._unknown_fields:  # The client did write chat's name.
            return found[0]
        if found["prefill"]:
            return origins[-1][0] if self.history.is_prefilled else found[0]
        if found["message"] is None:
            return _CHAT_NAMES[found[0]]
        try:
            message, parts = origins[int(found["message"])]
            name = message if found["part"] is None else parts[int(found["part"])]
        except (IndexError, ValueError):  # A template's own error has quoted something.
            return found[0]
        return f"{name}.source" if found["url"] else name


def format_constraints(body: CountTokensRequest) -> dict[str, Constraint]:
    """By the field that sets each."""
    given = {
        "output_config.format": body.output_config and body.output_config.format,
        "output_format": body.output_format,
    }
    return {
        field: Constraint("json_schema", to_json(form.json_schema))
        for field, form in given.items()
        if form
    }


def _review_options(body: CountTokensRequest, audit: Audit) -> None:
    for name in "tool_choice", "thinking", "output_config", "output_format", "context_management":
        if option := getattr(body, name):
            audit.review_extras(option, f"{name}.")
    if body.output_config and body.output_config.format:
        audit.review_extras(body.output_config.format, "output_config.format.")
    if body.thinking and body.thinking.display in ("updates", "titles"):
        audit.warn("thinking.display", "the thinking is shown whole, since nothing shortens it")
    for index, edit in enumerate(body.context_management.edits if body.context_management else ()):
        clears_thinking = str(edit.get("type")).startswith("clear_thinking_")
        if not (clears_thinking and edit.get("keep") in _KEEPS_ALL_THINKING):
            cause = "the router edits no history, so it takes only clear_thinking with keep: all"
            field = f"context_management.edits[{index}]"
            raise FieldError(field, cause, code="unsupported_parameter")


def _effort(body: CountTokensRequest, audit: Audit) -> Effort | None:
    """A system message can set it anew."""
    effort = body.output_config.effort if body.output_config else None
    for turn in body.messages:
        if turn.output_config:
            audit.review_extras(turn.output_config, "messages[].output_config.")
            effort = turn.output_config.effort or effort
    return effort


def _read_tools(entries: list[Json], audit: Audit) -> Iterable[CustomTool]:
    tools: dict[str, CustomTool] = {}
    for index, entry in enumerate(entries):
        field = f"tools[{index}]"
        if (kind := entry.get("type")) not in (None, "custom"):
            cause = f"{str(kind)[:80]!r} is Anthropic's own; give a tool with an input_schema"
            raise FieldError(f"{field}.type", cause, code="unsupported_parameter")
        tool = checked(CustomTool, entry, field, audit)
        if tools.setdefault(tool.name, tool) is not tool:
            raise FieldError(f"{field}.name", f"{tool.name[:80]!r} is given twice")
    return tools.values()


def _as_function(tool: CustomTool) -> Json:
    description = tool.description
    if tool.input_examples:
        examples = (f"Example input: {to_json(example)}" for example in tool.input_examples)
        description = "\n".join(filter(None, [description, *examples]))
    function = {
        "name": tool.name,
        "description": description,
        "parameters": tool.input_schema,
        "strict": tool.strict,
    }
    return {"type": "function", "function": {k: v for k, v in function.items() if v is not None}}


def _tool_choice(choice: ToolChoice, tools: list[Json]) -> str | Json:
    if (choice.name is None) == (choice.type == "tool"):
        raise FieldError(
            "tool_choice.name", "is required with the type tool, and taken by no other"
        )
    if choice.type == "tool":
        return {"type": "function", "function": {"name": choice.name}}
    if choice.type == "any" and not tools:
        raise FieldError("tool_choice", "is of type any, but there are no tools")
    return "required" if choice.type == "any" else choice.type
