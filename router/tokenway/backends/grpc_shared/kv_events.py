"""Reads a SubscribeKvEvents stream. Its messages are the same for every engine."""

import asyncio
from collections.abc import Callable, Iterator

from grpc import StatusCode
from smg_grpc_proto.generated import common_pb2 as pb

from tokenway.backends.transports.interface import Transport
from tokenway_pipeline.estimates.blocks import BYTES_PER_TOKEN, pack
from tokenway_pipeline.estimates.kv_events import Cleared, KvBatch, KvEvent, Removed, Stored


async def follow_kv_events(
    transport: Transport, method: str, on_batch: Callable[[KvBatch], None]
) -> bool:
    """Returns when the stream ends: False if the worker has no such events."""
    listener = _Listener(on_batch)
    stream = transport.open(method, pb.SubscribeKvEventsRequest().SerializeToString(), listener)
    try:
        return await listener.closed is not StatusCode.UNIMPLEMENTED
    finally:
        stream.cancel()


class _Listener:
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
