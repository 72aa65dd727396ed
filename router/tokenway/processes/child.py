"""A serving process: a whole router, on its parent's sockets."""

import asyncio
import signal
import socket

import uvloop

from tokenway.options import ConfigError
from tokenway.processes.admission import Board, SharedAdmission
from tokenway.processes.pipe import Pipe
from tokenway.processes.seat import Orders, Seat, Started
from tokenway.server import open_router
from tokenway.sharing.mesh import Mesh
from tokenway.sharing.peers import PARENT, Peers
from tokenway.stopping import serve_until_signalled
from tokenway.tuning import set_up_process


def main(orders: Orders) -> None:
    set_up_process(orders.config)
    uvloop.run(_serve(orders))
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent may send one as it exits.


async def _serve(orders: Orders) -> None:
    config, mesh = orders.config, Mesh(orders.router, orders.process)
    peers, parent = Peers(mesh, orders.router_started), orders.router + PARENT
    board = Board(orders.board, config.processes)
    sockets = [socket.socket(fileno=descriptor) for descriptor in orders.sockets]
    seat = Seat(peers, sockets, SharedAdmission(config.admission_settings(), board, orders.seat))
    pipe = await Pipe.open(socket.socket(fileno=orders.pipe), mesh)
    pipe.closed.add_done_callback(lambda _: signal.raise_signal(signal.SIGINT))
    try:
        async with peers.joined(has_company=True), open_router(config, seat) as router:
            signals = _stop_signals()
            mesh.tell(Started(), parent)
            await serve_until_signalled(router, signals, config)
    except ConfigError as error:
        mesh.tell(Started(str(error)), parent)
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
