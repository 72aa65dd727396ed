"""A serving process: a whole router, on its parent's sockets."""

import asyncio
import os
import signal
import socket

import uvloop
from msgspec import msgpack

from tokenway.config.options import ConfigError
from tokenway.peers import PARENT, Peers
from tokenway.peers.bus import MessageBus
from tokenway.peers.messages import Reloaded, Started
from tokenway.server import FromParent, open_router
from tokenway.server.lifecycle import serve_until_signalled
from tokenway.server.live_settings import FileSettings, LiveSettings
from tokenway.server.processes.admission import SharedCounter, SharedCounts
from tokenway.server.processes.pipe import Pipe
from tokenway.server.processes.slot import ChildArguments
from tokenway.server.tuning import set_up_process


def main(arguments: ChildArguments) -> None:
    set_up_process(arguments.config)
    uvloop.run(_serve(arguments))
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent may send one as it exits.


async def _serve(arguments: ChildArguments) -> None:
    config, bus = arguments.config, MessageBus(arguments.router, arguments.process)
    peers, parent = Peers(bus, arguments.router_started), arguments.router + PARENT
    counts = SharedCounts(arguments.counts, config.processes)
    sockets = [socket.socket(fileno=descriptor) for descriptor in arguments.sockets]
    counter = SharedCounter(config.admission_settings(), counts, arguments.slot)
    live = LiveSettings(config, arguments.first_settings)
    live.replace(arguments.current_settings)

    def take_settings(sender: str, reloaded: Reloaded) -> None:
        if sender.startswith(parent):
            live.replace(msgpack.decode(reloaded.settings, type=FileSettings))

    bus.on(Reloaded, take_settings)
    from_parent = FromParent(peers, sockets, counter, live)
    pipe = await Pipe.open(socket.socket(fileno=arguments.pipe), bus)
    pipe.closed.add_done_callback(lambda _: signal.raise_signal(signal.SIGINT))
    parent_id = os.getppid()
    try:
        async with peers.joined(has_peers=True), open_router(config, parent=from_parent) as router:
            signals = _stop_signals()
            bus.send(Started(), parent)
            await serve_until_signalled(router, signals, config)
            # A killed parent's pipe closes before it is gone, and the store's clean-up asks which.
            for _ in range(100):
                if pipe.closed.done() and os.getppid() == parent_id:
                    await asyncio.sleep(0.01)
    except ConfigError as error:
        bus.send(Started(str(error)), parent)
        await pipe.closed


def _stop_signals() -> asyncio.Queue[int]:
    """A second SIGTERM changes nothing: a service manager sends one, and so does the parent."""
    loop, signals = asyncio.get_running_loop(), asyncio.Queue[int]()
    is_terminating = False

    def terminate() -> None:
        nonlocal is_terminating
        if not is_terminating:
            is_terminating = True
            signals.put_nowait(signal.SIGTERM)

    loop.add_signal_handler(signal.SIGTERM, terminate)
    loop.add_signal_handler(signal.SIGINT, signals.put_nowait, signal.SIGINT)
    return signals
