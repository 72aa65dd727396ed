"""A worker that speaks `VllmEngine`."""

import asyncio
from typing import Any

from smg_grpc_proto.generated import vllm_engine_pb2 as pb

from tokenway.backends.adapter import Description, positive, sampling_defaults
from tokenway.backends.grpc.call import serialize_with_prompt
from tokenway.backends.grpc.smg_adapter import SmgAdapter
from tokenway.backends.vllm.call import SERVICE, GenerateCall
from tokenway.backends.vllm.requests import Connector
from tokenway_pipeline.fleet import Profile, Role
from tokenway_pipeline.fleet.features import Feature
from tokenway_pipeline.ports.engine import EngineCall, EngineListener, EngineRequest, RequestKind

# The protocol does not tell the grammar backend. vLLM's default tries xgrammar first.
_FEATURES = frozenset(
    {
        Feature.SEED,
        Feature.MIN_TOKENS,
        Feature.CONSTRAINT,
        Feature.XGRAMMAR,
        Feature.PENALIZES_PROMPT,
    }
)
_ROLES = {"kv_producer": Role.PREFILL, "kv_consumer": Role.DECODE}


class VllmGrpcAdapter(SmgAdapter):
    service = SERVICE
    messages = pb
    metric_prefix = "vllm"
    _connector = Connector()

    def generate(self, request: EngineRequest, listener: EngineListener) -> EngineCall:
        if request.embeds:
            message = pb.EmbedRequest(request_id=request.id)
            return self._embed(
                request, listener, serialize_with_prompt(message, request.prompt_ids)
            )
        streams = self._channel.streams
        return GenerateCall(request, listener, streams, self._send_abort, self._connector)

    async def describe(self, known: Description | None) -> Description:
        model: pb.GetModelInfoResponse = await self._ask("GetModelInfo")
        server: pb.GetServerInfoResponse = await self._ask("GetServerInfo")
        dp_size = positive(server.data_parallel_size) or 1
        self._connector = Connector(server.kv_connector, server.kv_engine_id, dp_size)
        has = {
            Feature.DEFERRED_GRAMMAR: server.constrained_decoding_start == "after_reasoning",
            Feature.IMAGES: bool(server.mm_processor),
        }
        context = positive(model.max_context_length)
        # vLLM's own route for token ids takes none of these.
        defaults = sampling_defaults(model.default_sampling_params_json)
        return Description(
            model_name=model.served_model_name or model.model_path,
            model_path=model.model_path,
            tokenizer_path=model.tokenizer_path or model.model_path,
            is_generation=model.is_generation,
            vocab_size=positive(model.vocab_size),
            sampling_defaults={RequestKind.CHAT: defaults, RequestKind.COMPLETION: defaults},
            role=_ROLES.get(server.kv_role, Role.REGULAR),
            profile=Profile(
                features=_FEATURES.union(filter(has.get, has)),
                eos_ids=frozenset(model.eos_token_ids),
                context_length=context,
                # The reported limit leaves no room for the one token that vLLM always makes.
                max_prompt_length=context and context - model.is_generation,
                dp_size=dp_size,
                cache_tokens=known.profile.cache_tokens if known else await self._cache_tokens(),
                pairing=f"vllm {server.kv_connector} {server.pairing_protocol}",
                pairs_in_sequence=True,
            ),
        )

    async def _cache_tokens(self) -> int | None:
        if not await self._channel.implements(SERVICE + "GetLoads"):
            return None
        return next((positive(load["max_total_num_tokens"]) for load in await self.loads()), None)

    def _send_abort(self, request_id: str) -> asyncio.Task[Any]:
        return self._channel.send(SERVICE + "Abort", pb.AbortRequest(request_ids=[request_id]))
