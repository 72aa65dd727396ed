"""Refuses a job that does not fit the model or the worker's role, naming the field."""

import math
from collections.abc import Collection

from tokenway.workers.errors import RefusalError
from tokenway.workers.job import Job, LogprobsWanted, Sampling
from tokenway.workers.model_card import ModelCard
from tokenway.workers.settings import Role


def check_job(job: Job, card: ModelCard, role: Role) -> None:
    if not 1 <= len(job.prompt) <= card.max_prompt_length:
        raise RefusalError(
            "input_ids", f"must hold 1 to {card.max_prompt_length} tokens, not {len(job.prompt)}"
        )
    _check_ids("input_ids", job.prompt, card)
    _check_ids("stop_token_ids", job.stopping.stop_token_ids, card)
    _check_sampling(job.sampling, card)
    if job.logprobs:
        _check_logprobs(job.logprobs, len(job.prompt), card)
    if job.stopping.min_new_tokens and card.tokenizer is None:
        raise RefusalError("min_new_tokens", "needs a worker with a tokenizer")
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
