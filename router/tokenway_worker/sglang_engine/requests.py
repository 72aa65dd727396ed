"""Writes a job as the arguments of SGLang's `GenerateReqInput`."""

from dataclasses import asdict
from typing import Any

from tokenway_worker.job import Job


def request_fields(job: Job) -> dict[str, Any]:
    starts = job.extras.row_starts
    fields: dict[str, Any] = {
        "rid": job.id,
        "input_ids": job.prompt,
        "sampling_params": _sampling_params(job),
        "stream": True,
        "require_reasoning": job.require_reasoning,
        "routed_dp_rank": job.dp_rank,
        "return_routed_experts": "routed_experts" in starts,
        "routed_experts_start_len": starts.get("routed_experts", 0),
        "return_indexer_topk": "indexer_topk" in starts,
        "return_hidden_states": "hidden_states" in starts,
        "return_sampling_mask": job.extras.sampling_mask is not None,
        "sampling_logprobs_mode": job.extras.sampling_mask,
        **job.namespace._asdict(),
    }
    if wanted := job.logprobs:
        fields |= {
            "return_logprob": True,
            "logprob_start_len": -1 if wanted.prompt_start is None else wanted.prompt_start,
            "top_logprobs_num": wanted.top_count,
            "token_ids_logprob": wanted.selected_ids or None,
        }
    if job.bootstrap:
        fields |= {f"bootstrap_{name}": value for name, value in asdict(job.bootstrap).items()}
    return fields


def _sampling_params(job: Job) -> dict[str, Any]:
    sampling, stopping = job.sampling, job.stopping
    params: dict[str, Any] = {
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "top_k": sampling.top_k,
        "min_p": sampling.min_p,
        "frequency_penalty": sampling.frequency_penalty,
        "presence_penalty": sampling.presence_penalty,
        "repetition_penalty": sampling.repetition_penalty,
        "logit_bias": {str(token): bias for token, bias in sampling.logit_bias.items()} or None,
        "sampling_seed": sampling.seed,
        "max_new_tokens": stopping.max_new_tokens,
        "min_new_tokens": stopping.min_new_tokens,
        "stop_token_ids": stopping.stop_token_ids or None,
        "stop": stopping.stop_strings or None,
        "ignore_eos": stopping.ignore_eos,
        "stream_interval": job.stream_interval,
        "custom_params": job.custom_params or None,
    }
    if job.constraint:
        params[job.constraint.kind] = job.constraint.text
    return params
