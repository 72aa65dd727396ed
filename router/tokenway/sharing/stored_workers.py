"""The worker list as the store keeps it. docs/scaling.md gives the format."""

import logging
from collections.abc import Awaitable
from functools import lru_cache
from typing import cast

import msgspec
from valkey.asyncio import Valkey

from tokenway.sharing.ledger import Entries, Entry, Ledger

logger = logging.getLogger(__name__)


async def reconcile(client: Valkey, key: str, ledger: Ledger) -> None:
    """Takes what is newer there, and writes what is newer here.

    It needs no lock. Whoever overwrites a newer entry soon hears of it, and writes again.
    """
    texts = await cast(Awaitable[dict[bytes, bytes]], client.hgetall(key))
    stored = {name.decode(errors="replace"): _parse(text) for name, text in texts.items()}
    own, commands, newer = ledger.workers, client.pipeline(transaction=False), {}
    for address, entry in stored.items():
        if entry and entry.has_lapsed:
            commands.hdel(key, address)
        elif entry and (address not in own or entry.rank > own[address].rank):
            newer[address] = entry
    for address, entry in own.items():
        theirs = stored.get(address)
        if theirs is None or (entry.stamp, entry.removed) > (theirs.stamp, theirs.removed):
            keyless = msgspec.structs.replace(entry, api_key=None)
            commands.hset(key, address, msgspec.json.encode(keyless).decode())
    if newer:
        ledger.write(Entries(newer))
    await commands.execute()


@lru_cache(maxsize=4096)  # So that a damaged entry is reported once.
def _parse(text: bytes) -> Entry | None:
    try:
        return msgspec.json.decode(text, type=Entry)
    except ValueError as error:
        logger.warning("a worker's entry in the store cannot be read: %s", error)
        return None
