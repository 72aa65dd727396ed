"""Makes a prompt's ids, and checks them against the model."""

from array import array
from collections.abc import Sequence

from tokenway_pipeline.base import limits
from tokenway_pipeline.base.errors import CONTEXT_EXCEEDED, FieldError
from tokenway_pipeline.base.records import Record
from tokenway_pipeline.model import Model
from tokenway_pipeline.model.packed_ids import PackedIds, largest
from tokenway_pipeline.model.tokenizer.kept_ids import Recurring
from tokenway_pipeline.model.tokenizer.overflow import TooManyTokensError
from tokenway_pipeline.ports.engine import Image

PromptInput = str | list[int] | list[str] | list[list[int]]


class Prompt(Record):
    ids: PackedIds
    text: str | None
    images: Sequence[Image] = ()


class PromptTooLongError(FieldError):
    def __init__(self, field: str, size: str, model: Model, max_seq_len: int | None = None) -> None:
        """A session's `max_seq_len` is named in the same words, since agents know them."""
        context, most = model.context_length, model.max_prompt_length
        if max_seq_len is not None:
            context, most = max_seq_len, max_seq_len - 1
        whose = "" if max_seq_len is None else " (the session's max_seq_len)"
        super().__init__(
            field,
            f"the prompt has {size}, but this model's maximum context length is "
            f"{context} tokens{whose}, of which a prompt may take {most}",
            code=CONTEXT_EXCEEDED,
        )
        self.size = size  # with its unit
        self.most_tokens = most


def is_batch(given: PromptInput) -> bool:
    return isinstance(given, list) and bool(given) and not isinstance(given[0], int)


def read_prompt(
    given: str | Sequence[int],
    field: str,
    model: Model,
    *,
    add_special_tokens: bool = True,
    recurring: Recurring | None = None,
) -> Prompt:
    if isinstance(given, str):
        most = model.max_prompt_length
        ids = encode_text(given, field, model, add_special_tokens, most, recurring)
        prompt = Prompt(ids, given)
        # A tokenizer can know a token that the model has no embedding for.
        if model.tokenizer.size > model.vocab_size:
            check_ids(prompt.ids, field, model)
    else:
        check_ids(given, field, model)
        prompt = Prompt(array("I", given), None)
    if not prompt.ids:
        raise FieldError(field, "the prompt is empty")
    if len(prompt.ids) > model.max_prompt_length:
        raise PromptTooLongError(field, f"{len(prompt.ids)} tokens", model)
    return prompt


def encode_text(
    text: str,
    field: str,
    model: Model,
    add_special_tokens: bool,
    most: int | None = None,
    recurring: Recurring | None = None,
) -> PackedIds:
    """With `most`, a text that has far more tokens is refused before all are made."""
    if len(text) > limits.MAX_CHARS_PER_TOKEN * model.context_length:
        raise PromptTooLongError(field, f"{len(text)} characters", model)
    try:
        return model.tokenizer.encode_packed(
            text, add_special_tokens=add_special_tokens, most=most, recurring=recurring
        )
    except TooManyTokensError as error:
        raise PromptTooLongError(field, str(error), model) from None


def check_ids(ids: Sequence[int], field: str, model: Model) -> None:
    """For ids that are known not to be negative."""
    if ids and (stray := largest(ids)) >= model.vocab_size:
        raise FieldError(
            field, f"token id {stray} is outside the vocabulary (0 to {model.vocab_size - 1})"
        )


def check_sample_count(count: int, field: str) -> None:
    if count > limits.MAX_SAMPLES:
        raise FieldError(
            field, f"the request asks for {count} samples, and the limit is {limits.MAX_SAMPLES}"
        )
