"""The calls that smg-grpc-proto's services have under the same names."""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message
from smg_grpc_proto.generated import common_pb2

from tokenway.backends.grpc_shared.channel import GrpcChannel
from tokenway.backends.grpc_shared.embed_call import EmbedCall
from tokenway.backends.grpc_shared.kv_events import follow_kv_events
from tokenway.backends.grpc_shared.tokenizer_download import download_tokenizer
from tokenway_pipeline.engine import EngineCall, EngineListener, EngineRequest
from tokenway_pipeline.errors import WorkerError
from tokenway_pipeline.estimates.kv_events import KvBatch


class SmgAdapter:
    service: str  # as `/package.Service/`
    messages: ModuleType
    metric_prefix: str

    def __init__(self, channel: GrpcChannel) -> None:
        self._channel = channel

    async def is_spoken(self) -> bool:
        return await self._channel.implements(self.service + "GetModelInfo")

    async def check_health(self, timeout: float) -> None:
        reply = self.messages.HealthCheckResponse
        await self._channel.check_health(self.service + "HealthCheck", reply, timeout)

    async def tokenizer_archive(self) -> bytes:
        return await download_tokenizer(self._channel.control, self.service + "GetTokenizer")

    async def flush_cache(self) -> None:
        method, request = self.service + "FlushCache", common_pb2.FlushCacheRequest()
        answer = await self._channel.call(method, request, common_pb2.FlushCacheResponse)
        if not answer.success:
            raise WorkerError(409, answer.message or "the worker did not flush its cache")

    async def loads(self) -> list[dict[str, Any]]:
        as_dict = partial(
            MessageToDict,
            preserving_proto_field_name=True,
            always_print_fields_with_no_presence=True,
        )
        return [as_dict(load) for load in (await self._ask("GetLoads")).loads]

    async def follow_kv_events(self, on_batch: Callable[[KvBatch], None]) -> bool:
        method = self.service + "SubscribeKvEvents"
        return await follow_kv_events(self._channel.control, method, on_batch)

    async def metrics(self) -> str:
        """The protocol has no metrics call, so these are its load figures."""
        return "".join(
            f'{self.metric_prefix}:{name}{{dp_rank="{load["dp_rank"]}"}} {value}\n'
            for load in await self.loads()
            for name, value in load.items()
            if name != "dp_rank" and isinstance(value, int | float)
        )

    async def abort_all(self) -> None:
        """The protocol has no such call. Each request has been aborted by its own id."""

    def _embed(self, request: EngineRequest, listener: EngineListener, body: bytes) -> EngineCall:
        method, parse = self.service + "Embed", self.messages.EmbedResponse.FromString
        streams = self._channel.streams
        return EmbedCall(request, listener, streams, self._send_abort, method, body, parse)

    def _send_abort(self, request_id: str) -> None:
        raise NotImplementedError

    async def _ask(self, method: str) -> Any:
        """A call without arguments, whose two messages are named after it."""
        request: Message = getattr(self.messages, method + "Request")()
        reply = getattr(self.messages, method + "Response")
        return await self._channel.call(self.service + method, request, reply)
