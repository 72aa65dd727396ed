"""A serving process: a whole router, on its parent's sockets."""

import asyncio
import signal
import socket

import uvloop

from tokenway.options import ConfigError
from tokenway.peers import PARENT, Peers
from tokenway.peers.bus import MessageBus
from tokenway.peers.messages import Started
from tokenway.processes.admission import Board, SharedCounter
from tokenway.processes.pipe import Pipe
from tokenway.processes.seat import Orders, Seat
from tokenway.server import open_router
from tokenway.stopping import serve_until_signalled
from tokenway.tuning import set_up_process


def main(orders: Orders) -> None:
    set_up_process(orders.config)
    uvloop.run(_serve(orders))
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent may send one as it exits.


async def _serve(orders: Orders) -> None:
    config, bus = orders.config, MessageBus(orders.router, orders.process)
    peers, parent = Peers(bus, orders.router_started), orders.router + PARENT
    board = Board(orders.board, config.processes)
    sockets = [socket.socket(fileno=descriptor) for descriptor in orders.sockets]
    seat = Seat(peers, sockets, SharedCounter(config.admission_settings(), board, orders.seat))
    pipe = await Pipe.open(socket.socket(fileno=orders.pipe), bus)
    pipe.closed.add_done_callback(lambda _: signal.raise_signal(signal.SIGINT))
    try:
        async with peers.joined(has_peers=True), open_router(config, seat) as router:
            signals = _stop_signals()
            bus.send(Started(), parent)
            await serve_until_signalled(router, signals, config)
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
