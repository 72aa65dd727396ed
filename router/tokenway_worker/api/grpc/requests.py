"""Reads a GenerateRequest, or an EmbedRequest."""

from dataclasses import replace

from google.protobuf.json_format import MessageToDict
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from tokenway.backends.sglang.settings import launch_id
from tokenway.protos.worker_extension_pb2 import Options
from tokenway_worker.api.grpc.extension import read_extras_wanted, read_options
from tokenway_worker.core.job import (
    Bootstrap,
    CacheNamespace,
    Constraint,
    ConstraintKind,
    ExtrasWanted,
    Job,
    LogprobsWanted,
    Sampling,
    Stopping,
)
from tokenway_worker.core.model_card import ModelCard
from tokenway_worker.errors import RefusalError
from tokenway_worker.settings import WorkerSettings

_CONSTRAINT_KINDS: dict[str, ConstraintKind] = {
    "json_schema": "json_schema",
    "regex": "regex",
    "ebnf_grammar": "ebnf",
    "structural_tag": "structural_tag",
}


def read_job(request: pb.GenerateRequest, settings: WorkerSettings, card: ModelCard) -> Job:
    _refuse_unsupported(request)
    params = request.sampling_params
    pair = request.disaggregated_params
    bootstrap_port = pair.bootstrap_port or settings.disaggregation_bootstrap_port
    options = Options() if settings.stock_protocol else read_options(request)
    constraint = params.WhichOneof("constraint")
    return Job(
        id=request.request_id,
        prompt=request.tokenized.input_ids[:],
        sampling=_read_sampling(params, options.seed if options.HasField("seed") else None),
        stopping=Stopping(
            max_new_tokens=params.max_new_tokens if params.HasField("max_new_tokens") else None,
            min_new_tokens=params.min_new_tokens,
            stop_token_ids=params.stop_token_ids[:],
            stop_strings=params.stop[:],
            ignore_eos=params.ignore_eos,
        ),
        logprobs=_read_logprobs(request) if request.return_logprob else None,
        stream_interval=params.stream_interval or None,
        bootstrap=Bootstrap(pair.bootstrap_host, bootstrap_port, pair.bootstrap_room)
        if pair.bootstrap_host
        else None,
        custom_params=MessageToDict(params.custom_params) if params.custom_params else {},
        extras=read_extras_wanted(options),
        constraint=Constraint(_CONSTRAINT_KINDS[constraint], getattr(params, constraint))
        if constraint
        else None,
        dp_rank=request.data_parallel_rank if request.HasField("data_parallel_rank") else None,
        require_reasoning=request.require_reasoning,
        namespace=CacheNamespace(
            _lora_name(request.lora_id, card) if request.lora_id else None,
            options.cache_salt or None,
            options.extra_key or None,
        ),
        priority=options.priority if options.HasField("priority") else None,
        images=options.image_urls[:],
    )


def read_embed_job(request: pb.EmbedRequest, settings: WorkerSettings, card: ModelCard) -> Job:
    reading = pb.GenerateRequest(
        request_id=request.request_id,
        tokenized=request.tokenized,
        sampling_params=pb.SamplingParams(max_new_tokens=0),
    )
    last_state = ExtrasWanted({"hidden_states": len(request.tokenized.input_ids) - 1}, None, False)
    return replace(read_job(reading, settings, card), extras=last_state)


def _lora_name(lora_id: str, card: ModelCard) -> str:
    for name, path in card.loras.items():
        if launch_id(name, path) == lora_id:
            return name
    raise RefusalError("lora_id", f"no adapter of this worker has the id {lora_id!r}")


def _refuse_unsupported(request: pb.GenerateRequest) -> None:
    params = request.sampling_params
    unsupported = {
        "n": params.n > 1,
        "return_hidden_states": request.return_hidden_states,
        "mm_inputs": request.mm_inputs.ByteSize(),
        "input_embeds": request.input_embeds,
        "custom_logit_processor": request.custom_logit_processor,
    }
    for field, is_used in unsupported.items():
        if is_used:
            raise RefusalError(field, "this worker supports only the default value")


def _read_sampling(params: pb.SamplingParams, seed: int | None) -> Sampling:
    if not all(key.isdecimal() for key in params.logit_bias):
        raise RefusalError("logit_bias", "its keys must be token ids")
    # Proto3 cannot tell zero from unset. As in SGLang, a zero temperature is meant, and means
    # greedy, while the three zeros that make no sense stand for the neutral value.
    return Sampling(
        temperature=params.temperature,
        top_p=params.top_p or 1.0,
        top_k=params.top_k or -1,
        min_p=params.min_p,
        frequency_penalty=params.frequency_penalty,
        presence_penalty=params.presence_penalty,
        repetition_penalty=params.repetition_penalty or 1.0,
        logit_bias={int(key): bias for key, bias in params.logit_bias.items()},
        seed=seed,
    )


def _read_logprobs(request: pb.GenerateRequest) -> LogprobsWanted:
    start = request.logprob_start_len
    return LogprobsWanted(
        prompt_start=None if start in (-1, len(request.tokenized.input_ids)) else start,
        top_count=request.top_logprobs_num,
        selected_ids=request.token_ids_logprob[:],
    )
