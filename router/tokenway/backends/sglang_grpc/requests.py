"""Writes a GenerateRequest."""

from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from tokenway.backends.sglang_grpc.extension import encode_options
from tokenway_pipeline.engine import EngineRequest


def encode_request(request: EngineRequest) -> bytes:
    sampling = request.sampling
    message = pb.GenerateRequest(
        request_id=request.id,
        stream=True,
        log_metrics=True,
        # At 0, which is what unset means here, the engine would bypass its prefix cache.
        logprob_start_len=-1,
        data_parallel_rank=request.dp_rank,
        require_reasoning=sampling.require_reasoning,
        # Every number is written out, since an unset one reads as zero and not as its default.
        sampling_params=pb.SamplingParams(
            temperature=sampling.temperature,
            top_p=sampling.top_p,
            top_k=sampling.top_k,
            min_p=sampling.min_p,
            frequency_penalty=sampling.frequency_penalty,
            presence_penalty=sampling.presence_penalty,
            repetition_penalty=sampling.repetition_penalty,
            max_new_tokens=sampling.max_new_tokens,
            min_new_tokens=sampling.min_new_tokens,
            ignore_eos=sampling.ignore_eos,
            stop_token_ids=sampling.stop_token_ids,
            logit_bias=sampling.logit_bias,
            stream_interval=request.stream_interval,
            skip_special_tokens=True,
            spaces_between_special_tokens=True,
            stop=request.stop_strings,
            n=1,
        ),
    )
    message.tokenized.input_ids.extend(request.prompt_ids)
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
    encoded: bytes = message.SerializeToString()
    return encoded + encode_options(request)
