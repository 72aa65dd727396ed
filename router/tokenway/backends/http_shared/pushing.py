"""Takes a response's bytes from aiohttp's parser as they come, with no task woken for each."""

from collections.abc import Callable

from aiohttp import StreamReader

_takers: dict[StreamReader, Callable[[bytes], None]] = {}


async def push_body(content: StreamReader, take: Callable[[bytes], None]) -> None:
    """Returns at the body's end. `take` runs inside the parser, and must not raise."""
    while data := content.read_nowait():
        take(data)
    if content.at_eof():
        return
    _takers[content] = take
    content.__class__ = _PushingReader  # aiohttp has no way to ask for a reader of one's own.
    try:
        # Bytes come this way only if a later aiohttp feeds its reader by other means.
        while data := await content.readany():
            take(data)
    finally:
        del _takers[content]


class _PushingReader(StreamReader):
    __slots__ = ()

    def feed_data(self, data: bytes, size: int = 0) -> bool:
        if data and (take := _takers.get(self)):
            take(data)
        return False

    def begin_http_chunk_receiving(self) -> None:
        pass

    def end_http_chunk_receiving(self) -> None:
        pass
