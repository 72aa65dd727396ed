"""Puts a chat's messages in the form that templates expect, and renders them."""

from typing import Any

from tokenway_pipeline.errors import FieldError
from tokenway_pipeline.features import Feature
from tokenway_pipeline.model import Model
from tokenway_pipeline.preparation.audit import Audit
from tokenway_pipeline.protocols.openai import ChatRequest, Message


def render_chat(request: ChatRequest, model: Model, audit: Audit) -> str:
    if not request.messages:
        raise FieldError("messages", "must hold at least one message")
    if model.chat_template is None:
        raise FieldError(
            "messages", f"{model.name} has no chat template; start the router with --chat-template"
        )
    messages = [
        _for_template(message, f"messages[{index}]", audit)
        for index, message in enumerate(request.messages)
    ]
    return model.chat_template.render(messages)


def _for_template(message: Message, field: str, audit: Audit) -> dict[str, Any]:
    prepared = {key: value for key, value in message.items() if value is not None}
    content = message.get("content")
    if content is None and message["role"] != "assistant":
        raise FieldError(f"{field}.content", "is required")
    if isinstance(content, list):
        content = "\n".join(_texts(content, f"{field}.content", audit))
    prepared["content"] = content or ""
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
