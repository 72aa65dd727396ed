"""A listener that keeps what it hears, and ways to wait for it."""

import asyncio
import socket


class Recorder:
    def __init__(self):
        self.messages = []
        self.closes = []
        self.messages_after_close = 0

    def on_message(self, message):
        self.messages.append(message)
        self.messages_after_close += len(self.closes)

    def on_close(self, code, details):
        self.closes.append((code, details))

    @property
    def code(self):
        return self._only_close()[0]

    @property
    def details(self):
        return self._only_close()[1]

    async def closed(self):
        await until(lambda: self.closes)
        return self

    def _only_close(self):
        assert not self.messages_after_close
        (close,) = self.closes
        return close


def start(transport, method, request=b"", recorder=None):
    recorder = recorder or Recorder()
    recorder.stream = transport.open(f"/test.Service/{method}", request, recorder)
    return recorder


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.002)


def unused_port():
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        return placeholder.getsockname()[1]
