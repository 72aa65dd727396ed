"""Clients that stop part-way and never hang up. The router must let go of each by itself."""

import asyncio
import json
import select
import socket
import time

from yarl import URL

from lib.harness.servers import MODEL_NAME

_LIMIT_SECONDS = "4"
CLIENT_FLAGS = (
    *("--header-read-timeout-secs", _LIMIT_SECONDS),
    *("--stream-body-stall-timeout-secs", _LIMIT_SECONDS),
    *("--reply-stall-timeout-secs", _LIMIT_SECONDS),
)
_PATIENCE_SECONDS = 30


def _request(*, stream: bool) -> bytes:
    """Its reply is far more than the sockets' buffers hold."""
    sampling = {"max_new_tokens": 60, "ignore_eos": True, "n": 1 if stream else 16}
    body = {"model": MODEL_NAME, "text": "a", "sampling_params": sampling, "stream": stream}
    data = json.dumps(body | {"return_logprob": True, "top_logprobs_num": 20})
    head = f"POST /generate HTTP/1.1\r\nHost: router\r\nContent-Length: {len(data)}\r\n\r\n"
    return (head + data).encode()


_WHOLE = _request(stream=False)
# Nothing, half a head, half a body, and two requests whose replies nobody reads.
_LAST_WORDS = (b"", _WHOLE[:20], _WHOLE[:-20], _WHOLE, _request(stream=True))


class StuckClients:
    def __init__(self, url: str) -> None:
        self._url = URL(url)
        self.sockets: list[socket.socket] = []

    def add_one_of_each(self) -> None:
        for words in _LAST_WORDS:
            self.sockets.append(client := socket.socket())
            # Small segments keep the router's side from buffering megabytes in the kernel.
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 536)
            client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            client.connect((self._url.host, self._url.port))
            client.sendall(words)

    async def count_kept(self) -> int:
        """Waits for the router to hang up on them, and then closes them all."""
        hang_ups, deadline = select.poll(), time.monotonic() + _PATIENCE_SECONDS
        for client in self.sockets:
            hang_ups.register(client, select.POLLRDHUP)
        while (kept := len(self.sockets) - len(hang_ups.poll(0))) and time.monotonic() < deadline:
            await asyncio.sleep(0.1)
        for client in self.sockets:
            client.close()
        return kept
