"""Splits a body into its samples: `n` for each prompt, prompt by prompt."""

from dataclasses import dataclass
from typing import Any, TypeVar, cast
from uuid import uuid4

from tokenway_pipeline.model.tokenizer import Tokenizer
from tokenway_worker.errors import RefusalError
from tokenway_worker.http_face.bodies import GenerateBody, IdsOrBatch, SamplingParams

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Order:
    """What the client asked for one sample."""

    body: GenerateBody
    id: str
    prompt: list[int]
    params: SamplingParams
    prompt_index: int
    sample_index: int

    def own(self, value: T | list[T] | list[T | None] | None) -> T | None:
        """This sample's share of a field of the body."""
        return value[self.prompt_index] if isinstance(value, list) else value

    @property
    def selected_ids(self) -> list[int]:
        lists = id_lists("token_ids_logprob", self.body.token_ids_logprob or [])
        return lists[self.prompt_index if len(lists) > 1 else 0]


def is_batch(body: GenerateBody) -> bool:
    return isinstance(body.text, list) or _is_nested(body.input_ids)


def split(body: GenerateBody, tokenizer: Tokenizer | None) -> list[Order]:
    prompts = _prompts(body, tokenizer)
    _check_lengths(body, len(prompts))
    given = body.sampling_params or SamplingParams()
    all_params = given if isinstance(given, list) else [given] * len(prompts)
    if len({params.n for params in all_params}) > 1:
        raise RefusalError("n", "must be the same for all the prompts")
    return [
        Order(body, _id(body, at, params.n), prompt, params, at, sample)
        for at, (prompt, params) in enumerate(zip(prompts, all_params, strict=True))
        for sample in range(params.n)
    ]


def id_lists(field: str, ids: IdsOrBatch) -> list[list[int]]:
    if len(set(map(type, ids))) > 1:
        raise RefusalError(field, "mixes ids and lists")
    return cast(list[list[int]], ids if _is_nested(ids) else [ids])


def _is_nested(ids: list[Any] | None) -> bool:
    return bool(ids and isinstance(ids[0], list))


def _prompts(body: GenerateBody, tokenizer: Tokenizer | None) -> list[list[int]]:
    if body.input_ids is not None:
        return id_lists("input_ids", body.input_ids)
    if not body.text:
        raise RefusalError("text", "either this or input_ids is needed")
    if tokenizer is None:
        raise RefusalError("text", "needs a worker with a tokenizer; send input_ids")
    texts = body.text if isinstance(body.text, list) else [body.text]
    return [tokenizer.encode(text, add_special_tokens=True) for text in texts]


def _check_lengths(body: GenerateBody, prompts: int) -> None:
    if isinstance(body.rid, list) and not is_batch(body):
        raise RefusalError("rid", "must be a string for a single prompt")
    for field in body.__struct_fields__:
        value = getattr(body, field)
        if field in ("text", "input_ids", "input_embeds") or field.endswith(("_data", "_rows")):
            continue
        is_list = _is_nested(value) if field == "token_ids_logprob" else isinstance(value, list)
        if is_list and len(value) != prompts:
            raise RefusalError(field, f"has {len(value)} entries for {prompts} prompts")


def _id(body: GenerateBody, prompt_index: int, n: int) -> str:
    # SGLang discards the client's id when it draws several samples.
    if body.rid is None or n > 1:
        return uuid4().hex
    if isinstance(body.rid, list):
        return body.rid[prompt_index]
    return f"{body.rid}_{prompt_index}" if is_batch(body) else body.rid
