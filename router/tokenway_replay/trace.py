"""Reads a trace in Mooncake's format, and makes up prompts with the prefixes that it records."""

import codecs
import struct
from functools import lru_cache
from hashlib import shake_128
from itertools import islice
from pathlib import Path
from typing import Annotated

import msgspec

from tokenway.config.options import ConfigError

# Ids from 1,024 to 17,407 are ordinary tokens in any real vocabulary.
_HIGH_BYTES = bytes(4 + byte % 64 for byte in range(256))


class Record(msgspec.Struct, frozen=True):
    timestamp: Annotated[float, msgspec.Meta(ge=0, le=1e18)]  # in milliseconds
    input_length: Annotated[int, msgspec.Meta(ge=1)]
    output_length: Annotated[int, msgspec.Meta(ge=0, le=2**24)]
    hash_ids: list[int]  # each stands for a block of the prompt and all before it


def read_trace(path: Path, block_size: int, limit: int | None = None) -> list[Record]:
    """The first `limit` requests, in order of arrival."""
    try:
        with path.open("rb") as file:
            lines = ((n, line.removeprefix(codecs.BOM_UTF8)) for n, line in enumerate(file, 1))
            filled = islice(((n, line) for n, line in lines if line.strip()), limit)
            records = [_read_line(line, block_size, f"{path}, line {n}") for n, line in filled]
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    if not records:
        raise ConfigError(f"{path} holds no request")
    return sorted(records, key=lambda record: record.timestamp)


def _read_line(line: bytes, block_size: int, place: str) -> Record:
    try:  # Not strict, since a table that was saved as JSON writes 1100 as 1100.0.
        record = msgspec.json.decode(line, type=Record, strict=False)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{place}: {error}") from None
    blocks = -(-record.input_length // block_size)
    if len(record.hash_ids) != blocks:
        raise ConfigError(
            f"{place}: {record.input_length} tokens take {blocks} hash_ids at a --block-size of "
            f"{block_size}, not {len(record.hash_ids)}"
        )
    return record


def request_body(record: Record, block_size: int, model: str | None = None) -> bytes:
    """A streamed /generate request."""
    *whole, last = record.hash_ids
    blocks = [_block(hash_id, block_size) for hash_id in whole]
    blocks.append(_block(last, record.input_length - len(whole) * block_size))
    body = {
        "input_ids": msgspec.Raw(b"[%b]" % b",".join(blocks)),
        "sampling_params": {"max_new_tokens": max(1, record.output_length), "ignore_eos": True},
        "stream": True,
    }
    return msgspec.json.encode(body | {"model": model} if model else body)


@lru_cache(maxsize=16384)
def _block(hash_id: int, length: int) -> bytes:
    """Its ids, with commas between. A shorter block is the start of a longer one."""
    noise = bytearray(shake_128(b"%d" % hash_id).digest(2 * length))
    noise[1::2] = noise[1::2].translate(_HIGH_BYTES)
    return msgspec.json.encode(struct.unpack(f"<{length}H", noise))[1:-1]
