"""What a serving process is given by its parent."""

import socket
from dataclasses import dataclass

from tokenway.config import RouterConfig
from tokenway.peers import Peers
from tokenway.processes.admission import SharedCounter


@dataclass(frozen=True, slots=True)
class Orders:
    """Pickled to the process's standard input, since a command line would show the keys."""

    config: RouterConfig
    router: str
    router_started: int
    process: str
    seat: int
    # Descriptors.
    pipe: int
    board: int
    sockets: list[int]


@dataclass(frozen=True, slots=True)
class Seat:
    """The orders, once they are opened."""

    peers: Peers
    sockets: list[socket.socket]
    counter: SharedCounter
