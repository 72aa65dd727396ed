"""Writes a Generate request."""

import msgspec

from tokenway.protos import sglang_api_pb2 as pb
from tokenway_pipeline.engine import EngineRequest


def encode_request(request: EngineRequest, context_length: int | None) -> bytes:
    message = pb.Request(stream=True, require_reasoning=request.sampling.require_reasoning)
    message.rid.one = request.id
    message.input_ids.one.ids.extend(list(request.prompt_ids))
    message.sampling_params.one.CopyFrom(_sampling(request, context_length))
    if logprobs := request.logprobs:
        message.return_logprob.one = True
        message.top_logprobs_num.one = logprobs.top
        start = logprobs.prompt_start
        message.logprob_start_len.one = -1 if start is None else start
        if logprobs.token_ids:
            message.token_ids_logprob.one.ids.extend(logprobs.token_ids)
    if bootstrap := request.bootstrap:
        message.bootstrap_host.value.one = bootstrap.host
        message.bootstrap_port.value.one = bootstrap.port
        message.bootstrap_room.value.one = bootstrap.room
    return message.SerializeToString()


def _sampling(request: EngineRequest, context_length: int | None) -> pb.Sampling:
    sampling = request.sampling
    params = pb.Sampling(
        temperature=sampling.temperature,
        top_p=sampling.top_p,
        top_k=sampling.top_k,
        min_p=sampling.min_p,
        frequency_penalty=sampling.frequency_penalty,
        presence_penalty=sampling.presence_penalty,
        repetition_penalty=sampling.repetition_penalty,
        min_new_tokens=sampling.min_new_tokens,
        ignore_eos=sampling.ignore_eos,
        logit_bias=sampling.logit_bias,
        sampling_seed=sampling.seed,
        stream_interval=request.stream_interval,
    )
    if (most := sampling.max_new_tokens) is None:
        params.use_remaining_context = True
    else:
        # The server refuses a budget past the context, even one that is only a default.
        room = context_length - len(request.prompt_ids) if context_length else most
        params.max_new_tokens = min(most, room)
    if sampling.stop_token_ids:
        params.stop_token_ids.items.extend(sampling.stop_token_ids)
    if constraint := sampling.constraint:
        setattr(params, constraint.kind, constraint.text)
    if sampling.custom_params:
        params.custom_params = msgspec.json.encode(sampling.custom_params).decode()
    return params
