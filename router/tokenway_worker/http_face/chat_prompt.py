"""From messages to the ids of a prompt."""

from functools import cached_property
from typing import Any

from tokenway_pipeline.errors import FieldError
from tokenway_pipeline.model.chat_template import ChatTemplate
from tokenway_pipeline.model.files import ModelFileError
from tokenway_worker.errors import RefusalError
from tokenway_worker.model_card import ModelCard

Message = dict[str, Any]


class ChatPrompter:
    def __init__(self, card: ModelCard) -> None:
        self._card = card

    def prompt(self, messages: list[Message]) -> list[int]:
        try:
            if not (self._card.tokenizer and self._template):
                raise RefusalError("messages", "this worker has no chat template; send input_ids")
            text = self._template.render([m | {"content": _text(m)} for m in messages])
        except (FieldError, ModelFileError) as error:
            raise RefusalError("messages", str(error).removeprefix("messages: ")) from None
        return self._card.tokenizer.encode(text, add_special_tokens=False)

    @cached_property
    def _template(self) -> ChatTemplate | None:
        folder, tokenizer = self._card.tokenizer_folder, self._card.tokenizer
        return ChatTemplate.find(folder, tokenizer.named_tokens) if folder and tokenizer else None


def media_parts(messages: list[Message]) -> list[Any]:
    return [part for message in messages for part in _parts(message) if _part_text(part) is None]


def _text(message: Message) -> str:
    return "".join(_part_text(part) or "" for part in _parts(message))


def _parts(message: Message) -> list[Any]:
    content = message.get("content") or ""
    return content if isinstance(content, list) else [{"type": "text", "text": content}]


def _part_text(part: Any) -> str | None:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
        case {"type": str(kind)} if kind != "text":
            return None
    raise RefusalError("messages", "content must be a string, or a list of typed parts")
