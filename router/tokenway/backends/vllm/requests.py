"""Writes a GenerateRequest, with the `kv_transfer_params` that take a KV cache to decode."""

import json
from dataclasses import dataclass
from zlib import crc32

from smg_grpc_proto.generated import common_pb2
from smg_grpc_proto.generated import vllm_engine_pb2 as pb

from tokenway.backends.grpc.call import nested, serialize_with_prompt
from tokenway_pipeline.base.limits import MAX_INT32
from tokenway_pipeline.base.records import replace
from tokenway_pipeline.ports.engine import Bootstrap, EngineRequest

_DEFAULT_MAX_LOGPROBS = 20

_IMAGE = pb.MediaRef(modality=common_pb2.IMAGE).SerializeToString()
_MEDIA_ITEMS = (pb.GenerateRequest.MEDIA_REFS_FIELD_NUMBER, pb.MediaRefs.ITEMS_FIELD_NUMBER)

_PREFILL = {"do_remote_decode": True, "do_remote_prefill": False}
_DECODE = {"do_remote_decode": False, "do_remote_prefill": True}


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
    parts = [serialize_with_prompt(message, request.prompt_ids)]
    for image in request.images:
        reference = [_IMAGE, *nested([image.url], pb.MediaRef.URL_FIELD_NUMBER)]
        parts += nested(reference, *_MEDIA_ITEMS)
    return b"".join(parts)


def _narrowed(seed: int) -> int:
    """The field has 32 bits, and -1 means no seed. Masking would give many seeds one value."""
    return seed if 0 <= seed <= MAX_INT32 else crc32(seed.to_bytes(8, signed=True)) >> 1


@dataclass(frozen=True, slots=True)
class Connector:
    """A worker's KV connector. All but Mooncake's take NIXL's parameters, or need none."""

    name: str = ""
    engine_id: str = ""
    dp_size: int = 1

    def prefill_leg(
        self, request: EngineRequest, bootstrap: Bootstrap
    ) -> tuple[EngineRequest, str]:
        """The request with its parameters, and decode's where the engine will not return them."""
        # Decode makes the first token again. Some versions keep no cache for one that stopped.
        one_token = replace(
            request.sampling,
            max_new_tokens=1,
            min_new_tokens=0,
            ignore_eos=True,
            stop_token_ids=(),
            constraint=None,
        )
        request = replace(request, sampling=one_token)
        if self.name != "MooncakeConnector":
            return replace(request, handoff=json.dumps(_PREFILL)), ""
        engine_id, rank = self.engine_id, request.dp_rank
        if self.dp_size > 1:  # Decode must name the rank, so the engine cannot be left to choose.
            rank = bootstrap.room % self.dp_size if rank is None else rank
            engine_id += f"_dp{rank}"
        host = f"[{bootstrap.host}]" if ":" in bootstrap.host else bootstrap.host
        transfer = {"transfer_id": f"xfer-{request.id}"}
        source = {
            "remote_engine_id": engine_id,
            "remote_bootstrap_addr": f"http://{host}:{bootstrap.port}",
        }
        request = replace(request, dp_rank=rank, handoff=json.dumps(_PREFILL | transfer))
        return request, json.dumps(_DECODE | transfer | source)
