"""Turns one sample of a body into a job, with SGLang's defaults and refusals."""

from typing import get_args

from msgspec import UNSET

from tokenway_worker.api.http.bodies import SampleSpec, SamplingParams
from tokenway_worker.core.job import (
    Bootstrap,
    CacheNamespace,
    Constraint,
    ConstraintKind,
    ExtrasWanted,
    Job,
    LogprobsWanted,
    MaskMode,
    RowKind,
    Sampling,
    Stopping,
)
from tokenway_worker.core.worker import Worker
from tokenway_worker.errors import RefusalError

_DEFAULT_MAX_NEW_TOKENS = 128
_SEED_STRIDE = 0x9E3779B97F4A7C15


def make_job(spec: SampleSpec, worker: Worker) -> Job:
    body, params = spec.body, spec.params
    sampling = _sampling(params, spec.sample_index)
    _check_forms(spec, sampling)
    unmodelled = body.unmodelled_fields()
    has_store = "output_store" in worker.engine.abilities and not worker.settings.stock_protocol
    given_mode: MaskMode | None = spec.own(body.sampling_logprobs_mode)
    mask_mode = given_mode or "selected"
    return Job(
        id=spec.id,
        prompt=spec.prompt,
        sampling=sampling,
        stopping=_stopping(params, worker.engine.card.context_length - len(spec.prompt)),
        logprobs=_logprobs(spec) if spec.own(body.return_logprob) else None,
        stream_interval=params.stream_interval,
        bootstrap=_bootstrap(spec, worker.settings.disaggregation_bootstrap_port),
        custom_params=params.custom_params or {},
        extras=ExtrasWanted(
            row_starts=_row_starts(spec),
            sampling_mask=mask_mode if spec.own(body.return_sampling_mask) else None,
            # To a build without the store, this is one more unknown field.
            via_store=has_store and bool(body.return_outputs_via_store),
        ),
        constraint=_constraint(params),
        dp_rank=body.routed_dp_rank,
        namespace=CacheNamespace(*map(spec.own, (body.lora_path, body.cache_salt, body.extra_key))),
        priority=body.priority,
        unmodelled_fields=(*unmodelled, "stop_regex") if params.stop_regex else unmodelled,
    )


def _check_forms(spec: SampleSpec, sampling: Sampling) -> None:
    body, has_mask = spec.body, spec.own(spec.body.return_sampling_mask)
    is_flat = body.return_flat_raw_top_logprobs or body.return_flat_raw_output_top_logprobs
    needs = [
        ("return_flat_raw_output_top_logprobs", not body.stream, "stream to be false"),
        ("return_flat_raw_top_logprobs_b64", is_flat, "one of the flat forms"),
        ("return_sampling_mask", sampling.top_k > 0 or not sampling.temperature, "a top_k"),
        ("sampling_logprobs_mode", has_mask, "return_sampling_mask"),
        ("return_flat_raw_sampling_mask", has_mask, "return_sampling_mask"),
        ("return_flat_raw_sampling_mask", not body.stream, "stream to be false"),
    ]
    for field, is_met, need in needs:
        if spec.own(getattr(body, field)) and not is_met:
            raise RefusalError(field, f"needs {need}")


def _sampling(params: SamplingParams, sample_index: int) -> Sampling:
    seed = params.sampling_seed
    if seed is not None:
        seed = (seed + sample_index * _SEED_STRIDE + 2**63) % 2**64 - 2**63
    return Sampling(
        temperature=1.0 if params.temperature is None else params.temperature,
        top_p=params.top_p or 1.0,
        top_k=params.top_k or -1,
        min_p=params.min_p or 0.0,
        frequency_penalty=params.frequency_penalty or 0.0,
        presence_penalty=params.presence_penalty or 0.0,
        repetition_penalty=params.repetition_penalty or 1.0,
        logit_bias=params.logit_bias or {},
        seed=seed,
    )


def _stopping(params: SamplingParams, room: int) -> Stopping:
    limit = params.max_new_tokens
    if isinstance(limit, int) and limit > room > 0:
        raise RefusalError("max_new_tokens", f"the context has room for {room} more tokens")
    return Stopping(
        max_new_tokens=_DEFAULT_MAX_NEW_TOKENS if limit is UNSET else limit,
        min_new_tokens=params.min_new_tokens or 0,
        stop_token_ids=params.stop_token_ids or [],
        stop_strings=[params.stop] if isinstance(params.stop, str) else params.stop or [],
        ignore_eos=bool(params.ignore_eos),
    )


def _logprobs(spec: SampleSpec) -> LogprobsWanted:
    start = spec.own(spec.body.logprob_start_len)
    return LogprobsWanted(
        prompt_start=None if start in (-1, len(spec.prompt)) else start,
        top_count=spec.own(spec.body.top_logprobs_num) or 0,
        selected_ids=spec.selected_ids,
    )


def _bootstrap(spec: SampleSpec, default_port: int) -> Bootstrap | None:
    body = spec.body
    host, room = spec.own(body.bootstrap_host), spec.own(body.bootstrap_room)
    if host is None or room is None:
        return None
    if spec.params.n > 1:
        raise RefusalError("n", "a pair takes one sample for each request")
    if not isinstance(body.bootstrap_room, list):
        room += spec.prompt_index
    return Bootstrap(host, spec.own(body.bootstrap_port) or default_port, room)


def _row_starts(spec: SampleSpec) -> dict[RowKind, int]:
    body, last = spec.body, len(spec.prompt) - 1
    starts: dict[RowKind, int] = {}
    if body.return_routed_experts:
        start = body.routed_experts_start_len
        if not -1 <= start <= last + 1:
            raise RefusalError(
                "routed_experts_start_len", f"{start} is neither -1 nor from 0 to {last + 1}"
            )
        starts["routed_experts"] = last if start == -1 else start
    if body.return_indexer_topk:
        starts["indexer_topk"] = 0
    if mode := spec.own(body.return_hidden_states):
        starts["hidden_states"] = last if mode == "last" else 0
    return starts


def _constraint(params: SamplingParams) -> Constraint | None:
    kinds = get_args(ConstraintKind)
    given = [Constraint(kind, text) for kind in kinds if (text := getattr(params, kind))]
    if len(given) > 1:
        raise RefusalError(given[0].kind, f"does not go with {given[1].kind}")
    return given[0] if given else None
