"""Prepares a `/generate` request."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from tokenway_pipeline.engine import LogprobOptions, RequestKind, Sampling
from tokenway_pipeline.errors import FieldError
from tokenway_pipeline.features import Feature
from tokenway_pipeline.ids import new_id
from tokenway_pipeline.model import Model
from tokenway_pipeline.preparation.audit import Audit
from tokenway_pipeline.preparation.extras import read_extras, read_meta_form
from tokenway_pipeline.preparation.loras import for_each_prompt
from tokenway_pipeline.preparation.prepared import GenerateForm, Prepared, Sample
from tokenway_pipeline.preparation.prompts import (
    Prompt,
    PromptInput,
    check_ids,
    check_sample_count,
    is_batch,
    read_prompts,
)
from tokenway_pipeline.preparation.sampling import (
    Length,
    for_sample,
    read_constraints,
    read_sampling,
    read_stops,
)
from tokenway_pipeline.preparation.target import Target
from tokenway_pipeline.protocols.generate import GenerateRequest, SamplingParams

T = TypeVar("T")
_PARAMS = "sampling_params."
_DEFAULT_PARAMS = SamplingParams()


def prepare_generate(request: GenerateRequest, target: Target, audit: Audit) -> Prepared:
    model = target.model
    field, given = _prompt_input(request)
    prompts = read_prompts(given, field, model)
    all_params = _each(request.sampling_params or _DEFAULT_PARAMS, "sampling_params", len(prompts))
    count = sum(params.n for params in all_params)
    check_sample_count(count, _PARAMS + "n")
    as_array = is_batch(given) or count > 1
    ids = sample_ids(request.rid, [params.n for params in all_params], as_array)
    all_logprobs = _read_logprobs(request, prompts, model, audit)
    loras = for_each_prompt(target.loras, len(prompts))

    samples: list[Sample] = []
    for prompt_index, (prompt, params) in enumerate(zip(prompts, all_params, strict=True)):
        sampling = _read_params(params, request, len(prompt.ids), model, audit)
        stops = read_stops(params, model)
        extras = read_extras(request, params, len(prompt.ids), audit)
        first = len(samples)
        samples += [
            Sample(
                id=ids[first + index],
                index=first + index,
                prompt_index=prompt_index,
                pool=target.pool,
                model=model,
                routing_key=target.routing_key,
                prompt_ids=prompt.ids,
                prompt_text=prompt.text,
                sampling=for_sample(sampling, index),
                stops=stops,
                logprobs=all_logprobs[prompt_index],
                extras=extras,
                stream_interval=params.stream_interval,
                needs=audit.needs,
                lora=loras[prompt_index],
            )
            for index in range(params.n)
        ]
    form = GenerateForm(
        as_array=as_array,
        incremental=request.stream and request.incremental_streaming_output,
        meta=read_meta_form(
            request, stream=request.stream, base64=False, text=request.return_text_in_logprobs
        ),
        prompt_token_ids=request.return_prompt_token_ids,
    )
    request_id = (
        request.rid
        if request.rid and isinstance(request.rid, str)
        else ids[0]
        if count == 1
        else new_id()
    )
    return Prepared(request_id, samples, request.stream, form, audit.warning_texts())


def _prompt_input(request: GenerateRequest) -> tuple[str, PromptInput]:
    if request.text is not None and request.input_ids is not None:
        raise FieldError("text", "give either text or input_ids, not both")
    if request.text is not None:
        return "text", request.text
    if request.input_ids is not None:
        return "input_ids", request.input_ids
    raise FieldError("text", "give the prompt as text or as input_ids")


def _each(value: T | list[T], field: str, count: int) -> list[T]:
    """An option's value for each prompt."""
    if not isinstance(value, list):
        return [value] * count
    if len(value) != count:
        raise FieldError(field, f"has {len(value)} entries for {count} prompts")
    return value


def sample_ids(rid: str | list[str] | None, counts: Sequence[int], as_array: bool) -> list[str]:
    if isinstance(rid, list):
        rids: list[str] = _each(rid, "rid", len(counts))
        return [
            one if n == 1 else f"{one}_{index}"
            for one, n in zip(rids, counts, strict=True)
            for index in range(n)
        ]
    if not rid:
        return [new_id() for _ in range(sum(counts))]
    return [f"{rid}_{index}" for index in range(sum(counts))] if as_array else [rid]


def _read_params(
    params: SamplingParams, request: GenerateRequest, prompt_length: int, model: Model, audit: Audit
) -> Sampling:
    audit.review_extras(params, _PARAMS)
    if params.sampling_seed is not None:
        audit.need(_PARAMS + "sampling_seed", Feature.SEED)
    if params.stream_interval not in (None, 1) and request.stream:
        audit.need(_PARAMS + "stream_interval", Feature.SGLANG)
    length = Length(
        most=params.max_new_tokens,
        most_field=_PARAMS + "max_new_tokens",
        least=params.min_new_tokens,
        least_field=_PARAMS + "min_new_tokens",
        most_is_default="max_new_tokens" not in params.model_fields_set,
    )
    length.check(prompt_length, model)
    return read_sampling(
        params,
        length,
        read_constraints(params, _PARAMS),
        model,
        audit,
        kind=RequestKind.NATIVE,
        prefix=_PARAMS,
        require_reasoning=request.require_reasoning,
        seed=params.sampling_seed,
    )


def _read_logprobs(
    request: GenerateRequest, prompts: list[Prompt], model: Model, audit: Audit
) -> list[LogprobOptions | None]:
    count = len(prompts)
    selected: list[Any] = request.token_ids_logprob or []
    shared = not selected or isinstance(selected[0], int)
    columns: Iterable[Any] = zip(
        prompts,
        _each(request.return_logprob, "return_logprob", count),
        _each(request.logprob_start_len, "logprob_start_len", count),
        _each(request.top_logprobs_num, "top_logprobs_num", count),
        _each([selected] * count if shared else selected, "token_ids_logprob", count),
        strict=True,
    )
    return [
        _logprob_options(len(prompt.ids), wanted, start, top, token_ids or [], model, audit)
        for prompt, wanted, start, top, token_ids in columns
    ]


def _logprob_options(
    prompt_length: int,
    wanted: bool,
    start: int,
    top: int,
    token_ids: list[int],
    model: Model,
    audit: Audit,
) -> LogprobOptions | None:
    check_ids(token_ids, "token_ids_logprob", model)
    if top > model.vocab_size:
        raise FieldError("top_logprobs_num", f"is above the vocabulary of {model.vocab_size}")
    if not wanted:
        given = {"logprob_start_len": start >= 0, "top_logprobs_num": top}
        for name, is_set in (given | {"token_ids_logprob": bool(token_ids)}).items():
            if is_set:
                audit.warn(name, "ignored without return_logprob")
        return None
    if start > prompt_length:
        raise FieldError("logprob_start_len", f"is past the prompt's {prompt_length} tokens")
    prompt_start = start if 0 <= start < prompt_length else None
    if token_ids:
        audit.need("token_ids_logprob", Feature.SGLANG)
    if token_ids and prompt_start is not None:
        audit.warn("token_ids_logprob", "a gRPC worker scores these ids for the output only")
    return LogprobOptions(prompt_start, top, token_ids)
