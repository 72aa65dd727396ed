"""The listening sockets. The parent holds them, so a waiting connection outlasts a process."""

import socket
from contextlib import ExitStack

from tokenway.options import ConfigError


def share_port(host: str, port: int, flag: str, count: int) -> list[list[socket.socket]]:
    """For each of `count` processes, a bound socket at each of the host's addresses."""
    host, shares = host.strip("[]"), [list[socket.socket]() for _ in range(count)]
    try:
        found = socket.getaddrinfo(
            host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
        )
        with ExitStack() as unless_failed:
            for family, address in dict.fromkeys((info[0], info[4]) for info in found):
                # Without SO_REUSEPORT first, or it could share its port with another router.
                with _bind(family, (address[0], port, *address[2:]), shared=False) as alone:
                    address = alone.getsockname()
                port = address[1]
                for share in shares:
                    share.append(unless_failed.enter_context(_bind(family, address, shared=True)))
            unless_failed.pop_all()
    except OSError as error:
        raise ConfigError(f"{flag}: cannot listen on {host}:{port}: {error}") from None
    return shares


def _bind(family: int, address: tuple[object, ...], *, shared: bool) -> socket.socket:
    bound = socket.socket(family)
    try:
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, shared)
        if family == socket.AF_INET6:
            bound.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, True)
        bound.bind(address)
    except OSError:
        bound.close()
        raise
    return bound
