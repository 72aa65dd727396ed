"""`/v1/chat/completions`, as SGLang serves it without a tool or reasoning parser."""

from collections.abc import Iterable
from functools import cached_property
from itertools import chain, repeat
from typing import Annotated, Any

from msgspec import Meta

from tokenway_pipeline.base.errors import FieldError
from tokenway_pipeline.model.chat_template import ChatTemplate
from tokenway_pipeline.model.files import ModelFileError
from tokenway_pipeline.model.tokenizer import Tokenizer
from tokenway_worker.api.http.bodies import Count, GenerateBody, read_body
from tokenway_worker.api.http.meta_info import whole_meta_info
from tokenway_worker.api.http.openai import OpenAiBody, OpenAiShape, ending
from tokenway_worker.api.http.samples import Sample, Step, token_text
from tokenway_worker.core.job import MaskMode
from tokenway_worker.core.model_card import ModelCard
from tokenway_worker.core.outputs import Row
from tokenway_worker.errors import RefusalError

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


_WHOLE_ONLY = ("return_meta_info", "return_token_ids", "return_prompt_token_ids")
_TEMPLATE_INPUTS = ("tools", "chat_template_kwargs", "reasoning_effort", "continue_final_message")
_IN_META_INFO = ("return_sampling_mask", "return_flat_raw_output_top_logprobs")


class ChatBody(OpenAiBody, kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1)]
    input_ids: list[Count] | None = None
    tools: Any = None
    chat_template_kwargs: Any = None
    reasoning_effort: Any = None
    continue_final_message: Any = None
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    logprobs: bool | None = None
    top_logprobs: Count | None = None
    return_meta_info: bool | None = None
    return_prompt_token_ids: bool | None = None
    return_input_ids_in_sglext: bool = False
    return_output_ids_in_sglext: bool = False
    return_sampling_mask: bool | None = None
    sampling_logprobs_mode: MaskMode | None = None
    return_flat_raw_output_top_logprobs: bool = False
    return_flat_raw_top_logprobs_b64: bool = True
    return_flat_raw_sampling_mask: bool = False
    return_flat_raw_sampling_mask_b64: bool = True


class _ChatAsGenerate(GenerateBody, kw_only=True):
    unrendered: tuple[str, ...]
    """What the request has for the template, which is given the messages alone."""

    def unmodelled_fields(self) -> tuple[str, ...]:
        return super().unmodelled_fields() + self.unrendered


def read_chat(
    raw: bytes, prompter: ChatPrompter, defaults: dict[str, float]
) -> tuple[GenerateBody, "ChatShape"]:
    chat = read_body(raw, ChatBody)
    for name, value in defaults.items():  # As in SGLang, no other route takes the model's.
        if getattr(chat, name) is None:
            setattr(chat, name, value)
    is_flat = chat.return_flat_raw_output_top_logprobs
    limit = chat.max_tokens if chat.max_completion_tokens is None else chat.max_completion_tokens
    prompt = prompter.prompt(chat.messages) if chat.input_ids is None else chat.input_ids
    unrendered = _TEMPLATE_INPUTS if chat.input_ids is None else ()
    body = _ChatAsGenerate(
        **chat.generate_fields(raw, limit),
        unrendered=tuple(field for field in unrendered if getattr(chat, field)),
        input_ids=[*prompt],
        image_data=media_parts(chat.messages),
        return_logprob=chat.logprobs,
        top_logprobs_num=chat.top_logprobs,
        return_text_in_logprobs=True,
        return_flat_raw_output_top_logprobs=is_flat,
        return_flat_raw_top_logprobs_b64=is_flat and chat.return_flat_raw_top_logprobs_b64,
        return_sampling_mask=chat.return_sampling_mask,
        sampling_logprobs_mode=chat.sampling_logprobs_mode,
        return_flat_raw_sampling_mask=chat.return_flat_raw_sampling_mask,
        return_flat_raw_sampling_mask_b64=chat.return_flat_raw_sampling_mask_b64,
    )
    for field in _WHOLE_ONLY if body.stream else ():
        if getattr(chat, field):
            raise RefusalError(field, "needs stream to be false")
    for field in () if chat.return_meta_info else _IN_META_INFO:
        if getattr(chat, field):
            raise RefusalError(field, "needs return_meta_info")
    return body, ChatShape(chat)


class ChatShape(OpenAiShape):
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"

    def __init__(self, chat: ChatBody) -> None:
        super().__init__(chat)
        self._chat = chat

    def choice(self, step: Step) -> dict[str, Any]:
        chat = self._chat
        message = {"role": "assistant", "content": step.text, "reasoning_content": None}
        choice = {"message": message, "logprobs": _logprobs(step), **ending(step.finish)}
        if chat.return_prompt_token_ids or chat.return_token_ids:
            choice["prompt_token_ids"] = step.sample.job.prompt
        if chat.return_token_ids:
            choice["response_token_ids"] = step.tokens.ids
        if chat.return_meta_info:
            choice["meta_info"] = whole_meta_info(step)
        return choice

    def chunk_choices(self, step: Step) -> Iterable[dict[str, Any]]:
        if step.is_first:
            yield {"delta": {"role": "assistant", "content": ""}, "logprobs": None, **ending(None)}
        if step.text or step.tokens.logprobs:
            yield {"delta": {"content": step.text}, "logprobs": _logprobs(step), **ending(None)}
        if step.finish:
            yield {"delta": {}, "logprobs": None, **ending(step.finish)}

    def hidden_states_choice(self, states: list[Any]) -> dict[str, Any]:
        return {"delta": {"hidden_states": states}, "logprobs": None}

    def sglext(self, samples: list[Sample]) -> dict[str, Any]:
        fields = {} if self._chat.return_meta_info else super().sglext(samples)
        if self._chat.return_input_ids_in_sglext:
            fields["input_ids"] = samples[0].job.prompt
        if self._chat.return_output_ids_in_sglext:
            fields["output_ids"] = [sample.generation.output.ids for sample in samples]
        return fields


def _logprobs(step: Step) -> dict[str, Any] | None:
    sample, tokens, tokenizer = step.sample, step.tokens, step.sample.tokenizer
    if sample.job.logprobs is None:
        return None
    nested = [] if sample.spec.body.return_flat_raw_output_top_logprobs else tokens.top
    rows = chain(nested, repeat(Row([], [])))
    content = [
        _entry(tokenizer, value, token)
        | {"top_logprobs": [_entry(tokenizer, *pair) for pair in zip(*row, strict=True)]}
        for value, token, row in zip(tokens.logprobs, tokens.ids, rows, strict=False)
    ]
    return {"content": content}


def _entry(tokenizer: Tokenizer | None, logprob: float, token: int) -> dict[str, Any]:
    data = tokenizer.piece(token) if tokenizer else b""
    return {"token": token_text(tokenizer, token), "bytes": list(data), "logprob": logprob}
