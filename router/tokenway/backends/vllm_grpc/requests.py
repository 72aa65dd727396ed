"""Writes a GenerateRequest."""

from zlib import crc32

from smg_grpc_proto.generated import vllm_engine_pb2 as pb

from tokenway.backends.grpc_shared.prompt_field import serialize_with_prompt
from tokenway_pipeline.engine import EngineRequest
from tokenway_pipeline.limits import MAX_INT32

_DEFAULT_MAX_LOGPROBS = 20


def encode_request(request: EngineRequest) -> bytes:
    sampling = request.sampling
    message = pb.GenerateRequest(
        request_id=request.id,
        stream=True,
        data_parallel_rank=request.dp_rank,
        kv_transfer_params_json=request.handoff or None,
    )
    params = message.sampling_params
    params.temperature = sampling.temperature
    params.top_p = sampling.top_p
    params.top_k = max(sampling.top_k, 0)
    params.min_p = sampling.min_p
    params.frequency_penalty = sampling.frequency_penalty
    params.presence_penalty = sampling.presence_penalty
    params.repetition_penalty = sampling.repetition_penalty
    params.min_tokens = sampling.min_new_tokens
    params.ignore_eos = sampling.ignore_eos
    if sampling.max_new_tokens is not None:
        # vLLM cannot only score a prompt. The stop decoder drops the token that was not asked for.
        params.max_tokens = sampling.max_new_tokens or 1
    if sampling.seed is not None:
        params.seed = _narrowed(sampling.seed)
    if sampling.stop_token_ids:
        params.stop_token_ids.extend(sampling.stop_token_ids)
    for token_id, bias in sampling.logit_bias.items():
        params.logit_bias[int(token_id)] = bias
    if constraint := sampling.constraint:
        setattr(
            params, "grammar" if constraint.kind == "ebnf" else constraint.kind, constraint.text
        )
        params.grammar_from_first_token = not sampling.require_reasoning
    if logprobs := request.logprobs:
        # A row is cut to this length after the position's own token has taken its first place.
        params.logprobs = logprobs.top + (0 < logprobs.top < _DEFAULT_MAX_LOGPROBS)
        if logprobs.prompt_start is not None:
            params.prompt_logprobs = params.logprobs
    return serialize_with_prompt(message, request.prompt_ids)


def _narrowed(seed: int) -> int:
    """The field has 32 bits, and -1 means no seed. Masking would give many seeds one value."""
    return seed if 0 <= seed <= MAX_INT32 else crc32(seed.to_bytes(8, signed=True)) >> 1
