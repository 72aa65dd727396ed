"""A worker that speaks `sglang.api.v1`."""

import asyncio
import logging
from dataclasses import replace
from typing import Any

from tokenway.backends.adapter import Description, positive, sampling_defaults
from tokenway.backends.grpc.channel import GrpcChannel
from tokenway.backends.http.channel import HttpChannel
from tokenway.backends.sglang import settings
from tokenway.backends.sglang.api_call import SERVICE, GenerateCall, encode_request
from tokenway.protos import sglang_api_pb2 as pb
from tokenway_pipeline.base.errors import WorkerError
from tokenway_pipeline.fleet import Profile
from tokenway_pipeline.fleet.features import Feature
from tokenway_pipeline.ports.engine import EngineCall, EngineListener, EngineRequest, RequestKind

logger = logging.getLogger(__name__)

_FEATURES = frozenset({Feature.SEED, Feature.SGLANG, Feature.CACHE_KEYS})
_TOKENIZER_FEATURES = frozenset({Feature.CONSTRAINT, Feature.MIN_TOKENS, Feature.IMAGES})
# A port that drops what is sent to it must not hold the worker up for long.
_HTTP_CONNECT_SECONDS = 2.0


class SglangApiAdapter:
    """Each data-parallel rank has a port of its own, and so is a worker of its own."""

    def __init__(self, channel: GrpcChannel) -> None:
        self._channel = channel
        self._is_cumulative = True
        self._context_length: int | None = None

    async def is_spoken(self) -> bool:
        return await self._channel.implements(SERVICE + "GetModelInfo")

    def generate(self, request: EngineRequest, listener: EngineListener) -> EngineCall:
        return GenerateCall(
            request,
            encode_request(request, self._context_length),
            listener,
            self._channel.streams,
            self._send_abort,
            is_cumulative=self._is_cumulative,
        )

    async def describe(self, known: Description | None) -> Description:
        info = await self._channel.call(SERVICE + "GetModelInfo", pb.Empty(), pb.ModelInfo)
        version = info.weight_version or "default"
        name = info.served_model_name or info.model_path
        # The server's settings take a trip to its scheduler.
        if known is not None and (known.model_name, known.model_path) == (name, info.model_path):
            return replace(known, profile=replace(known.profile, weight_version=version))
        server = await self._channel.call(SERVICE + "GetServerInfo", pb.Empty(), pb.ServerInfo)
        self._is_cumulative = not server.incremental_streaming_output
        sizes = (server.max_context_length, server.max_total_num_tokens)
        size = min(filter(None, sizes), default=0)
        self._context_length = positive(size - server.num_reserved_tokens)
        flags = await self._launch_flags(server)
        grammars = _TOKENIZER_FEATURES | settings.grammar_features(flags)
        features = frozenset() if server.skip_tokenizer_init else grammars
        uses_files = flags.get("sampling_defaults") != "openai"
        return Description(
            model_name=name,
            model_path=info.model_path,
            tokenizer_path=info.tokenizer_path or info.model_path,
            is_generation=True,  # The server starts with no other kind of model.
            vocab_size=None,
            sampling_defaults={
                RequestKind.NATIVE: sampling_defaults(info.preferred_sampling_params)
            },
            role=settings.role({"disaggregation_mode": server.disaggregation_mode}),
            profile=Profile(
                features=features | _FEATURES | settings.priority_features(flags),
                weight_version=version,
                takes_stops=not server.skip_tokenizer_init,
                context_length=self._context_length,
                max_prompt_length=positive(size - settings.PROMPT_MARGIN),
                bootstrap_port=server.deployment_info.disaggregation_bootstrap_port or None,
                cache_tokens=server.max_total_num_tokens or None,
                prefill_batch=positive(flags.get("chunked_prefill_size")),
                max_running=settings.max_running(flags),
                highest_priority_first=settings.highest_priority_first(flags),
            ),
            chat_defaults_in_files=settings.MODEL_DEFAULTS if uses_files else (),
        )

    async def check_health(self, timeout: float) -> None:
        answer = await self._channel.call(SERVICE + "HealthCheck", pb.Empty(), pb.Health, timeout)
        if not answer.healthy:
            raise WorkerError(503, "the worker says that it is unhealthy")

    async def flush_cache(self) -> None:
        raise _only_over_http("/flush_cache")

    async def loads(self) -> list[dict[str, Any]]:
        raise _only_over_http("/v1/loads")

    async def metrics(self) -> str:
        raise _only_over_http("/metrics")

    async def abort_all(self) -> None:
        """Each request has been aborted by its own id."""

    async def _launch_flags(self, server: pb.ServerInfo) -> dict[str, Any]:
        """The protocol leaves most of them out, but the same server tells them over HTTP."""
        own = self._channel.endpoint
        endpoint = replace(own, port=server.port, connect_timeout=_HTTP_CONNECT_SECONDS)
        http = HttpChannel(endpoint, "/health", passes_credentials=False)
        try:
            flags = await http.first_answer("/server_info") if server.port else {}
        except WorkerError:
            flags = {}
        finally:
            await http.close()
        # Behind a mapping of ports, that one can be another server's.
        if flags.get("instance_id") == server.instance_id:
            return flags
        logger.warning(
            "%s does not answer on its HTTP port, %d, so it is taken to have "
            "--sampling-defaults model and --grammar-backend xgrammar",
            own.authority,
            server.port,
        )
        return {}

    def _send_abort(self, request_id: str) -> asyncio.Task[Any]:
        return self._channel.send(SERVICE + "Abort", pb.AbortRequest(rid=request_id))


def _only_over_http(path: str) -> WorkerError:
    return WorkerError(501, f"sglang.api.v1 has no such call; use {path} on the worker's HTTP port")
