"""Writes a GenerateRequest, or an EmbedRequest."""

from functools import lru_cache
from operator import attrgetter
from typing import Any

from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from tokenway.backends.grpc.call import serialize_with_prompt
from tokenway.backends.sglang.grpc_extension import encode_options
from tokenway_pipeline.ports.engine import EngineRequest

# Every one is written out, since an unset number reads as zero and not as its default.
_NUMBERS = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "frequency_penalty",
    "presence_penalty",
    "repetition_penalty",
    "max_new_tokens",
    "min_new_tokens",
    "ignore_eos",
)
_numbers_of = attrgetter(*_NUMBERS)


def encode_request(request: EngineRequest) -> bytes:
    sampling = request.sampling
    settings = _common_settings(
        _numbers_of(sampling),
        request.stop_strings,
        request.stream_interval,
        sampling.require_reasoning,
    )
    message = pb.GenerateRequest()
    message.request_id = request.id
    # At 0, which is what unset means here, the engine would bypass its prefix cache.
    message.logprob_start_len = -1
    if request.lora:
        message.lora_id = request.lora
    if request.dp_rank is not None:
        message.data_parallel_rank = request.dp_rank
    if sampling.stop_token_ids or sampling.logit_bias:
        message.sampling_params.stop_token_ids.extend(sampling.stop_token_ids)
        message.sampling_params.logit_bias.update(sampling.logit_bias)
    if constraint := sampling.constraint:
        field = "ebnf_grammar" if constraint.kind == "ebnf" else constraint.kind
        setattr(message.sampling_params, field, constraint.text)
    if sampling.custom_params:
        message.sampling_params.custom_params.update(sampling.custom_params)
    if logprobs := request.logprobs:
        message.return_logprob = True
        message.top_logprobs_num = logprobs.top
        message.token_ids_logprob.extend(logprobs.token_ids)
        if logprobs.prompt_start is not None:
            message.logprob_start_len = logprobs.prompt_start
    if bootstrap := request.bootstrap:
        message.disaggregated_params.bootstrap_host = bootstrap.host
        message.disaggregated_params.bootstrap_port = bootstrap.port
        message.disaggregated_params.bootstrap_room = bootstrap.room
    own = serialize_with_prompt(message, request.prompt_ids)
    return b"".join([settings, own, *encode_options(request)])


def encode_embed_request(request: EngineRequest) -> bytes:
    message = pb.EmbedRequest(
        request_id=request.id,
        # The servicer hands an empty list to the model as it is, and BERT fails on that.
        token_type_ids=[0] * len(request.prompt_ids),
        data_parallel_rank=request.dp_rank,
    )
    return serialize_with_prompt(message, request.prompt_ids)


@lru_cache(maxsize=128)
def _common_settings(
    numbers: tuple[Any, ...],
    stop: tuple[str, ...],
    stream_interval: int | None,
    require_reasoning: bool,
) -> bytes:
    """Most requests share these. The worker's parser merges them with the rest of the message."""
    message = pb.GenerateRequest(
        stream=True,
        log_metrics=True,
        require_reasoning=require_reasoning,
        sampling_params=pb.SamplingParams(
            **dict(zip(_NUMBERS, numbers, strict=True)),
            stop=stop,
            stream_interval=stream_interval,
            skip_special_tokens=True,
            spaces_between_special_tokens=True,
            n=1,
        ),
    )
    encoded: bytes = message.SerializeToString()
    return encoded
