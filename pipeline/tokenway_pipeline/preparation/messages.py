"""Checks a chat's messages, and gives them one form, whichever way the client wrote them."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import pydantic_core

from tokenway_pipeline.base.allowance import spend
from tokenway_pipeline.base.errors import FieldError
from tokenway_pipeline.fleet.features import Feature
from tokenway_pipeline.model.chat_template.habits import Habits
from tokenway_pipeline.model.chat_template.message_forms import as_text
from tokenway_pipeline.preparation.audit import Audit
from tokenway_pipeline.preparation.conversation import Message, ToolCall

_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_SPECIAL_TOKEN = re.compile(r"<\|\w+\|>")
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
_MICROSECONDS_PER_VALUE = 10  # for a template that writes each argument by itself
# Not strict, since models write line breaks into strings.
_decode_json = json.JSONDecoder(strict=False).decode
# Takes an `image_url` part and its field, and gives the part for the template.
ImageReader = Callable[[dict[str, Any], str], dict[str, Any]]


def prepare_messages(
    messages: list[Message], habits: Habits, audit: Audit, read_image: ImageReader | None = None
) -> list[dict[str, Any]]:
    if not messages:
        raise FieldError("messages", "must hold at least one message")
    return [
        _prepare(message, f"messages[{index}]", habits, audit, read_image)
        for index, message in enumerate(messages)
    ]


def _prepare(
    message: Message, field: str, habits: Habits, audit: Audit, read_image: ImageReader | None
) -> dict[str, Any]:
    prepared: dict[str, Any] = {key: value for key, value in message.items() if value is not None}
    role, content = message["role"], message.get("content")
    if content is None and role != "assistant":
        raise FieldError(f"{field}.content", "is required")
    if role == "developer" and not habits.knows_developer:
        role = prepared["role"] = "system"
    # A tool's name only repeats that of its call.
    if "name" in prepared and role not in ("tool", "function") and not habits.shows_names:
        audit.warn("messages[].name", "ignored, since the chat template does not read it")
    if isinstance(content, list):
        content = _parts(content, f"{field}.content", audit, read_image)
    prepared["content"] = content or ""
    if role == "tool":
        _settle_id(prepared, "tool_call_id")
    if role == "assistant":
        _review_rare_fields(prepared, habits, audit)
        _prepare_calls(prepared, habits, audit)
        if name := reasoning_field(message):
            _prepare_reasoning(prepared, name, habits, audit)
        if habits.refused_markup:
            _remove_markup(prepared, habits.refused_markup, audit)
    elif prepared.pop("tool_calls", None):
        audit.warn("messages[].tool_calls", "ignored, except in the assistant's messages")
    return prepared


def _parts(
    parts: list[dict[str, Any]], field: str, audit: Audit, read_image: ImageReader | None
) -> list[dict[str, Any]]:
    prepared = []
    for index, part in enumerate(parts):
        match part:
            case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
                prepared.append({"type": "text", "text": text})
            case {"type": "image_url"} if read_image:
                prepared.append(read_image(part, f"{field}[{index}]"))
            case {"type": str(kind)} if kind != "text":
                audit.need(f"{field}[{index}].{kind}", Feature.ENGINE_HTTP)
            case _:
                raise FieldError(f"{field}[{index}]", 'must be like {"type": "text", "text": "…"}')
    return prepared


def _review_rare_fields(message: dict[str, Any], habits: Habits, audit: Audit) -> None:
    for name in filter(message.get, habits.unread_fields):
        if name == "refusal" and isinstance(message[name], str) and not message["content"]:
            message["content"] = message[name]  # It is what the assistant said.
        else:
            audit.warn(f"messages[].{name}", "ignored, since the chat template does not read it")


def _prepare_calls(message: dict[str, Any], habits: Habits, audit: Audit) -> None:
    # Templates test for the key, so an empty list must not stay.
    if not message.get("tool_calls"):
        message.pop("tool_calls", None)
        return
    message["tool_calls"] = [_prepare_call(call, habits, audit) for call in message["tool_calls"]]


def _prepare_call(call: ToolCall, habits: Habits, audit: Audit) -> dict[str, Any]:
    arguments = call["function"].get("arguments") or {}
    if isinstance(arguments, str) and not habits.wants_arguments_as_text:
        arguments = _decode_arguments(arguments, audit)
    elif isinstance(arguments, dict) and habits.wants_arguments_as_text:
        arguments = json.dumps(arguments, ensure_ascii=False)
    # Clients send back what their own parsers added, and some templates print the whole function.
    function = {"name": call["function"]["name"], "arguments": arguments}
    prepared: dict[str, Any] = {**call, "type": "function", "function": function}
    _settle_id(prepared, "id")
    return prepared


def _settle_id(holder: dict[str, Any], key: str) -> None:
    """Some clients number their calls."""
    if (given := holder.get(key)) is None:
        holder.pop(key, None)
    elif not isinstance(given, str):
        holder[key] = str(given)


def _decode_arguments(text: str, audit: Audit) -> dict[str, Any]:
    """A model wrote them, perhaps badly. A refusal would end the chat, since they stay in it."""
    field = "messages[].tool_calls[].function.arguments"
    if text.strip() in ("", "null"):
        return {}
    spend(text.count(",") * _MICROSECONDS_PER_VALUE)
    try:
        arguments = _decode_json(text)
        if _SURROGATE_ESCAPE.search(text):
            json.dumps(arguments, ensure_ascii=False).encode()  # Half a pair is no character.
        if isinstance(arguments, dict):
            return arguments
    except json.JSONDecodeError as error:
        if error.pos == len(text) or error.msg.startswith("Unterminated string"):
            with suppress(ValueError):
                arguments = pydantic_core.from_json(text, allow_partial="trailing-strings")
                if isinstance(arguments, dict):
                    audit.warn(field, "some are cut off, so the prompt closes them where they end")
                    return arguments
    except (ValueError, RecursionError):
        pass
    audit.warn(field, "some are no JSON object, so the prompt has their text as one argument")
    return {"arguments": text}


def reasoning_field(message: Message) -> str | None:
    """Clients know it under three names."""
    return next((name for name in _REASONING_FIELDS if message.get(name) is not None), None)


def _prepare_reasoning(message: dict[str, Any], name: str, habits: Habits, audit: Audit) -> None:
    if not isinstance(message[name], str):
        audit.warn(f"messages[].{name}", "ignored, since it is not a string")
        del message[name]
        return
    if message[name] and not habits.reads_reasoning:
        audit.warn(f"messages[].{name}", "ignored, since the chat template does not read it")
    message["reasoning_content"] = message[name]


def _remove_markup(message: dict[str, Any], markup: re.Pattern[str], audit: Audit) -> None:
    """A reply holds its model's markup where the client asked for reasoning in the content."""
    message["content"] = as_text(message["content"])
    for name in ("content", *_REASONING_FIELDS):
        if isinstance(text := message.get(name), str) and markup.search(text):
            message[name] = _SPECIAL_TOKEN.sub("\n", markup.sub("\n", text)).strip()
            audit.warn(f"messages[].{name}", "markup that the chat template refuses is left out")
