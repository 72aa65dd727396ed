"""Tells a process or replica that starts which model names the others have served."""

import asyncio
from contextlib import suppress

from tokenway.fleet.models import NameHistory
from tokenway.peers import Peers
from tokenway.peers.messages import Method

_PATIENCE_SECONDS = 5.0


async def recall_names(peers: Peers) -> NameHistory:
    """From then on it meets the same workers as they do, and so learns the same names."""
    history = NameHistory()
    with suppress(TimeoutError):
        async with asyncio.timeout(_PATIENCE_SECONDS):
            history.learn((await peers.rpc.call(Method.MODEL_NAMES)).values())
    peers.rpc.register(Method.MODEL_NAMES, history.tell)
    return history
