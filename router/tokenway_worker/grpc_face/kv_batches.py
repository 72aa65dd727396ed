"""Writes cache events as the messages of a SubscribeKvEvents call."""

import time

from smg_grpc_proto.generated import common_pb2 as pb

from tokenway_worker.kv_events import Batch, Cleared, Removed, Stored


def write_batch(batch: Batch, first_event_id: int) -> pb.KvEventBatch:
    message = pb.KvEventBatch(
        sequence_number=batch.number, timestamp=time.time(), dp_rank=batch.rank
    )
    for event_id, event in enumerate(batch.events, first_event_id):
        entry = message.events.add(event_id=event_id)
        match event:
            case Stored(parent_key, keys, tokens, lora):
                if lora:
                    entry.stored.lora_name = lora
                if parent_key is not None:
                    entry.stored.parent_block_hash = parent_key
                size = len(tokens) // len(keys)
                for key, start in zip(keys, range(0, len(tokens), size), strict=True):
                    entry.stored.blocks.add(
                        block_hash=key, token_ids=tokens[start : start + size], block_size=size
                    )
            case Removed(keys):
                entry.removed.block_hashes.extend(keys)
            case Cleared():
                entry.cleared.SetInParent()
    return message
