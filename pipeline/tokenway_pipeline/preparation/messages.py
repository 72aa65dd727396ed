"""Puts a chat's messages in the form that its template expects."""

import json
from typing import Any

from tokenway_pipeline.errors import FieldError
from tokenway_pipeline.features import Feature
from tokenway_pipeline.model.chat_template.habits import Habits
from tokenway_pipeline.preparation.audit import Audit
from tokenway_pipeline.protocols.openai import Message, ToolCall

_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")


def prepare_messages(messages: list[Message], habits: Habits, audit: Audit) -> list[dict[str, Any]]:
    if not messages:
        raise FieldError("messages", "must hold at least one message")
    return [
        _prepare(message, f"messages[{index}]", habits, audit)
        for index, message in enumerate(messages)
    ]


def _prepare(message: Message, field: str, habits: Habits, audit: Audit) -> dict[str, Any]:
    prepared: dict[str, Any] = {key: value for key, value in message.items() if value is not None}
    role, content = message["role"], message.get("content")
    if content is None and role != "assistant":
        raise FieldError(f"{field}.content", "is required")
    if role == "developer" and not habits.knows_developer:
        role = prepared["role"] = "system"
    # A tool's name only repeats that of its call.
    if "name" in prepared and role not in ("tool", "function") and not habits.shows_names:
        audit.warn("messages[].name", "ignored, since the chat template does not read it")
    texts = _texts(content, f"{field}.content", audit) if isinstance(content, list) else []
    if texts and role in habits.roles_with_parts:
        prepared["content"] = [{"type": "text", "text": text} for text in texts]
    else:
        prepared["content"] = content if isinstance(content, str) else "\n".join(texts)
    if role == "assistant":
        _review_rare_fields(prepared, habits, audit)
        _prepare_calls(prepared, field, habits, audit)
        _prepare_reasoning(prepared, habits, audit)
    return prepared


def _texts(parts: list[dict[str, Any]], field: str, audit: Audit) -> list[str]:
    texts = []
    for index, part in enumerate(parts):
        match part:
            case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
                texts.append(text)
            case {"type": str(kind)} if kind != "text":
                audit.need(f"{field}[{index}].{kind}", Feature.ENGINE_HTTP)
            case _:
                raise FieldError(f"{field}[{index}]", 'must be like {"type": "text", "text": "…"}')
    return texts


def _review_rare_fields(message: dict[str, Any], habits: Habits, audit: Audit) -> None:
    for name in filter(message.get, habits.unread_fields):
        if name == "refusal" and isinstance(message[name], str) and not message["content"]:
            message["content"] = message[name]  # It is what the assistant said.
        else:
            audit.warn(f"messages[].{name}", "ignored, since the chat template does not read it")


def _prepare_calls(message: dict[str, Any], field: str, habits: Habits, audit: Audit) -> None:
    # Templates test for the key, so an empty list must not stay.
    if not message.get("tool_calls"):
        message.pop("tool_calls", None)
        return
    if not habits.shows_calls:
        audit.warn("messages[].tool_calls", "ignored, since the chat template does not show them")
    message["tool_calls"] = [
        _prepare_call(call, f"{field}.tool_calls[{index}].function.arguments", habits)
        for index, call in enumerate(message["tool_calls"])
    ]


def _prepare_call(call: ToolCall, field: str, habits: Habits) -> dict[str, Any]:
    arguments = call["function"].get("arguments") or {}
    if isinstance(arguments, str) and not habits.wants_arguments_as_text:
        arguments = _decode_arguments(arguments, field)
    elif isinstance(arguments, dict) and habits.wants_arguments_as_text:
        arguments = json.dumps(arguments, ensure_ascii=False)
    # Clients send back what their own parsers added, and some templates print the whole function.
    function = {"name": call["function"]["name"], "arguments": arguments}
    return {**call, "type": "function", "function": function}


def _decode_arguments(text: str, field: str) -> dict[str, Any]:
    try:
        # Not strict, since models write line breaks into strings.
        arguments = json.loads(text, strict=False)
    except (ValueError, RecursionError) as error:
        raise FieldError(field, f"is not valid JSON: {error}") from None
    if not isinstance(arguments, dict):
        raise FieldError(field, "must hold a JSON object")
    return arguments


def _prepare_reasoning(message: dict[str, Any], habits: Habits, audit: Audit) -> None:
    """Clients and templates know it under three names."""
    name = next((name for name in _REASONING_FIELDS if name in message), None)
    if name is None:
        return
    reasoning, content = message[name], message["content"]
    if reasoning and not habits.reads_reasoning:
        audit.warn(f"messages[].{name}", "ignored, since the chat template does not read it")
    if habits.takes_one_text_with_calls and "tool_calls" in message and reasoning and content:
        reasoning = message["thinking"] = f"{reasoning}\n\n{content}"
        message["content"] = ""
    message["reasoning_content"] = reasoning
    message.setdefault("thinking", reasoning)
