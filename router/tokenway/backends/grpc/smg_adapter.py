"""The calls that smg-grpc-proto's services have under the same names."""

import asyncio
import hashlib
from collections.abc import Callable, Iterator
from functools import partial
from types import ModuleType
from typing import Any

from google.protobuf.json_format import MessageToDict
from google.protobuf.message import DecodeError, Message
from grpc import StatusCode
from smg_grpc_proto.generated import common_pb2
from smg_grpc_proto.generated import common_pb2 as pb
from smg_grpc_proto.generated.common_pb2 import GetTokenizerChunk

from tokenway.backends.grpc.call import EmbedCall
from tokenway.backends.grpc.channel import GrpcChannel
from tokenway.backends.transports.interface import Transport
from tokenway_pipeline.base.errors import WorkerError
from tokenway_pipeline.fleet.cache import BYTES_PER_TOKEN, pack
from tokenway_pipeline.fleet.kv_events import Cleared, KvBatch, KvEvent, Removed, Stored
from tokenway_pipeline.model.files import ModelFileError
from tokenway_pipeline.ports.engine import EngineCall, EngineListener, EngineRequest

MAX_ARCHIVE_BYTES = 128 << 20
_DOWNLOAD_SECONDS = 120.0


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

    def _send_abort(self, request_id: str) -> asyncio.Task[Any]:
        raise NotImplementedError

    async def _ask(self, method: str) -> Any:
        """A call without arguments, whose two messages are named after it."""
        request: Message = getattr(self.messages, method + "Request")()
        reply = getattr(self.messages, method + "Response")
        return await self._channel.call(self.service + method, request, reply)


async def follow_kv_events(
    transport: Transport, method: str, on_batch: Callable[[KvBatch], None]
) -> bool:
    """Returns when the stream ends: False if the worker has no such events."""
    listener = _KvEventListener(on_batch)
    stream = transport.open(method, pb.SubscribeKvEventsRequest().SerializeToString(), listener)
    try:
        return await listener.closed is not StatusCode.UNIMPLEMENTED
    finally:
        stream.cancel()


class _KvEventListener:
    def __init__(self, on_batch: Callable[[KvBatch], None]) -> None:
        self._on_batch = on_batch
        self.closed: asyncio.Future[StatusCode] = asyncio.get_running_loop().create_future()

    def on_message(self, message: bytes) -> None:
        batch = pb.KvEventBatch.FromString(message)
        if not batch.load.load_only:  # Such a batch repeats the last one's number.
            self._on_batch(KvBatch(batch.dp_rank, batch.sequence_number, list(_events(batch))))

    def on_close(self, code: StatusCode, details: str) -> None:
        if not self.closed.done():
            self.closed.set_result(code)


def _events(batch: pb.KvEventBatch) -> Iterator[KvEvent]:
    """Only those about the device's own memory: a copy elsewhere comes and goes by itself."""
    for event in batch.events:
        match event.WhichOneof("data"):
            case "stored" if event.stored.tier <= pb.KV_CACHE_TIER_DEVICE:
                yield from _stored(event.stored)
            case "removed" if event.removed.tier <= pb.KV_CACHE_TIER_DEVICE:
                yield Removed(event.removed.block_hashes[:])
            case "cleared":
                yield Cleared()


def _stored(stored: pb.KvBlocksStored) -> Iterator[Stored]:
    pages = [block.block_hash for block in stored.blocks]
    data = b"".join([pack(block.token_ids[:]) for block in stored.blocks])
    size = len(stored.blocks[0].token_ids) if pages else 0
    if size and len(data) <= len(pages) * size * BYTES_PER_TOKEN:
        parent = stored.parent_block_hash if stored.HasField("parent_block_hash") else None
        adapter = stored.lora_name or str(stored.blocks[0].lora_id or "")
        yield Stored(parent, pages, size, data, adapter, stored.cache_salt)


async def download_tokenizer(transport: Transport, method: str) -> bytes:
    """The zip archive that `GetTokenizer` streams."""
    receiver = _ArchiveReceiver()
    stream = transport.open(method, b"", receiver)
    try:
        async with asyncio.timeout(_DOWNLOAD_SECONDS):
            await receiver.ended.wait()
    except TimeoutError:
        raise ModelFileError(f"GetTokenizer took over {_DOWNLOAD_SECONDS:.0f} s") from None
    finally:
        stream.cancel()
    if receiver.failure:
        raise ModelFileError(f"GetTokenizer {receiver.failure}")
    if hashlib.sha256(receiver.data).hexdigest() != receiver.sha256.lower():
        raise ModelFileError("GetTokenizer sent an archive that does not match its sha256")
    return bytes(receiver.data)


class _ArchiveReceiver:
    def __init__(self) -> None:
        self.data = bytearray()
        self.sha256 = ""
        self.failure: str | None = None
        self.ended = asyncio.Event()

    def on_message(self, message: bytes) -> None:
        try:
            chunk = GetTokenizerChunk.FromString(message)
        except DecodeError:
            return self._end("sent a malformed message")
        if len(self.data) + len(chunk.data) > MAX_ARCHIVE_BYTES:
            return self._end(f"sent more than {MAX_ARCHIVE_BYTES} bytes")
        self.data += chunk.data
        self.sha256 = chunk.sha256 or self.sha256
        return None

    def on_close(self, code: StatusCode, details: str) -> None:
        self._end(None if code is StatusCode.OK else f"failed with {code.name}: {details}")

    def _end(self, failure: str | None) -> None:
        self.failure = self.failure or failure
        self.ended.set()
