"""Reads a trace in Mooncake's format, makes up prompts with its prefixes, and plays it."""

import asyncio
import codecs
import struct
from collections.abc import Awaitable, Callable, Container, Sequence
from functools import lru_cache
from hashlib import shake_128
from itertools import islice
from pathlib import Path
from typing import Annotated

import msgspec
from tqdm import tqdm

from tokenway.config.options import ConfigError
from tokenway_pipeline.base.tenants import NAME, NAME_RULE
from tokenway_replay.results import Outcome, Result

# Ids from 1,024 to 17,407 are ordinary tokens in any real vocabulary.
_HIGH_BYTES = bytes(4 + byte % 64 for byte in range(256))


class Record(msgspec.Struct, frozen=True):
    timestamp: Annotated[float, msgspec.Meta(ge=0, le=1e18)]  # in milliseconds
    input_length: Annotated[int, msgspec.Meta(ge=1)]
    output_length: Annotated[int, msgspec.Meta(ge=0, le=2**24)]
    hash_ids: list[int]  # each stands for a block of the prompt and all before it
    tenant: str | None = None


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
    if record.tenant and not NAME.fullmatch(record.tenant):
        raise ConfigError(f"{place}: tenant: {NAME_RULE}")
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


def packed_prompt(record: Record, block_size: int) -> bytes:
    """Ids with the same prefixes, of four bytes each."""
    blocks = (shake_128(b"%d" % hash_id).digest(8) * block_size for hash_id in record.hash_ids)
    return b"".join(block[: 4 * block_size] for block in blocks)[: 4 * record.input_length]


@lru_cache(maxsize=16384)
def _block(hash_id: int, length: int) -> bytes:
    """Its ids, with commas between. A shorter block is the start of a longer one."""
    noise = bytearray(shake_128(b"%d" % hash_id).digest(2 * length))
    noise[1::2] = noise[1::2].translate(_HIGH_BYTES)
    return msgspec.json.encode(struct.unpack(f"<{length}H", noise))[1:-1]


class RequestFailedError(Exception):
    """It is counted, and the replay goes on."""


async def play(
    name: str,
    trace: Sequence[Record],
    rate: float,
    send: Callable[[Record], Awaitable[Outcome]],
    unawaited: Container[str | None] = (),
) -> Result:
    """The open requests of `unawaited` tenants are dropped once all others have ended."""
    loop = asyncio.get_running_loop()
    began, seconds = loop.time(), (trace[-1].timestamp - trace[0].timestamp) / 1000 / rate
    result = Result(name, seconds=seconds)

    async def send_one(record: Record) -> None:
        try:
            outcome = await send(record)
            in_time = loop.time() - began <= seconds
            tokens = record.input_length + record.output_length if in_time else 0
            result.outcomes.append(outcome._replace(tenant=record.tenant, timely_tokens=tokens))
        except RequestFailedError as error:
            result.errors.append(str(error))
        progress.update()

    # `disable=None` shows the bar only on a terminal.
    with tqdm(desc=name, total=len(trace), unit="request", leave=False, disable=None) as progress:
        async with asyncio.TaskGroup() as group:
            tasks = {}
            for record in trace:
                due = began + (record.timestamp - trace[0].timestamp) / 1000 / rate
                await asyncio.sleep(due - loop.time())
                tasks[group.create_task(send_one(record))] = record.tenant
            await asyncio.gather(*(task for task in tasks if tasks[task] not in unawaited))
            for task in tasks:
                task.cancel()
    return result
