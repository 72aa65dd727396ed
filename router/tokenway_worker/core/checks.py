"""Refuses a job that does not fit the model or the worker's role, naming the field."""

import math
from collections.abc import Collection

from tokenway_worker.core.engine import Engine
from tokenway_worker.core.job import Ability, Job, LogprobsWanted, Sampling
from tokenway_worker.core.model_card import ModelCard
from tokenway_worker.errors import RefusalError
from tokenway_worker.settings import Role


def check_job(job: Job, engine: Engine, role: Role) -> None:
    card = engine.card
    if not 1 <= len(job.prompt) <= card.max_prompt_length:
        raise RefusalError(
            "input_ids", f"must hold 1 to {card.max_prompt_length} tokens, not {len(job.prompt)}"
        )
    if not card.is_generation and job.stopping.max_new_tokens != 0:
        raise RefusalError("max_new_tokens", "an embedding model generates nothing")
    if (lora := job.namespace.lora_path) and lora not in card.loras:
        raise RefusalError("lora_path", f"this worker has no adapter named {lora!r}")
    _check_ids("input_ids", job.prompt, card)
    _check_ids("stop_token_ids", job.stopping.stop_token_ids, card)
    _check_sampling(job.sampling, card)
    if job.logprobs:
        _check_logprobs(job.logprobs, len(job.prompt), card)
    if card.tokenizer is None:
        _check_needs_no_tokenizer(job)
    if "" in job.stopping.stop_strings:
        raise RefusalError("stop", "must not hold an empty string")
    _check_extras(job, engine.abilities)
    if job.dp_rank is not None:
        _check_range("data_parallel_rank", job.dp_rank, 0, engine.dp_size - 1)
    if job.stream_interval is not None:
        _check_range("stream_interval", job.stream_interval, 1, math.inf)
    if role == "null" and job.bootstrap:
        raise RefusalError("disaggregated_params", "this worker is not part of a pair")
    if role != "null" and not job.bootstrap:
        raise RefusalError(
            "disaggregated_params", f"a {role} worker needs a bootstrap host, port and room"
        )
    if job.bootstrap:
        _check_range("bootstrap_port", job.bootstrap.port, 1, 65535)


def _check_needs_no_tokenizer(job: Job) -> None:
    needs = {"min_new_tokens": job.stopping.min_new_tokens, "stop": job.stopping.stop_strings}
    for field, is_used in needs.items():
        if is_used:
            raise RefusalError(field, "needs a worker with a tokenizer")


def _check_extras(job: Job, abilities: frozenset[Ability]) -> None:
    needs: dict[Ability, object] = {
        "seed": job.sampling.seed is not None,
        "sampling_mask": job.extras.sampling_mask,
        "output_store": job.extras.via_store,
        "images": job.images,
    }
    scores_prompt = job.logprobs is not None and job.logprobs.prompt_start is not None
    if job.images and (job.extras.row_starts or scores_prompt):
        raise RefusalError("images", "cannot be combined with rows or the prompt's logprobs")
    for kind, start in job.extras.row_starts.items():
        needs[kind] = True
        _check_range(f"{kind}_start", start, 0, len(job.prompt))
    for ability, is_needed in needs.items():
        if is_needed and ability not in abilities:
            raise RefusalError(ability, "this worker does not have it")


def _check_sampling(sampling: Sampling, card: ModelCard) -> None:
    _check_range("temperature", sampling.temperature, 0, math.inf)
    _check_range("top_p", sampling.top_p, 0, 1)
    _check_range("top_k", sampling.top_k, -1, math.inf)
    _check_range("min_p", sampling.min_p, 0, 1)
    _check_range("frequency_penalty", sampling.frequency_penalty, -2, 2)
    _check_range("presence_penalty", sampling.presence_penalty, -2, 2)
    _check_range("repetition_penalty", sampling.repetition_penalty, 0, 2)
    _check_ids("logit_bias", sampling.logit_bias, card)
    for bias in sampling.logit_bias.values():
        _check_range("logit_bias", bias, -math.inf, math.inf)


def _check_logprobs(wanted: LogprobsWanted, prompt_length: int, card: ModelCard) -> None:
    if wanted.prompt_start is not None:
        _check_range("logprob_start_len", wanted.prompt_start, 0, prompt_length)
    _check_range("top_logprobs_num", wanted.top_count, 0, card.vocab_size)
    _check_ids("token_ids_logprob", wanted.selected_ids, card)


def _check_ids(field: str, ids: Collection[int], card: ModelCard) -> None:
    if ids and max(ids) >= card.vocab_size:
        raise RefusalError(field, f"{max(ids)} is outside the vocabulary of {card.vocab_size}")


def _check_range(field: str, value: float, low: float, high: float) -> None:
    if not (math.isfinite(value) and low <= value <= high):
        raise RefusalError(field, f"{value} is not a finite number from {low} to {high}")
