"""Cuts a worker's bytes so that they can be searched and edited piece by piece.

A reply can be 80 MB. Joining or parsing it whole would double its memory and stall other streams.
"""

import re
from collections.abc import Iterator

# No key, with the start of its value, reaches further than this from the comma before it.
_KEY_REACH = 512
_OUTLINE_STEP = 4096
_EVENT_END = re.compile(rb"\r\n\r\n|\n\n|\r\r")


class PieceCutter:
    """Gives pieces that never end inside a key, or between a key and the start of its value."""

    __slots__ = ("_tail",)

    def __init__(self) -> None:
        self._tail = b""

    def feed(self, data: bytes) -> bytes:
        data = self._tail + data
        cut = data.rfind(b",", -_KEY_REACH)
        if cut < 0:
            cut = len(data) if len(data) >= _KEY_REACH else 0
        self._tail = data[cut:]
        return data[:cut]

    def flush(self) -> bytes:
        tail, self._tail = self._tail, b""
        return tail


def outline(piece: bytes) -> bytes:
    """The piece less its long stretches without a quote, such as the insides of tensors.

    Every key is kept with the start of its value, and there is far less to search.
    """
    if len(piece) <= _OUTLINE_STEP:
        return piece
    kept, end = [], 0
    while (start := piece.find(b'"', end)) >= 0:
        last_quote = piece.rfind(b'"', start, start + _OUTLINE_STEP)
        kept.append(piece[end : min(start, end + _KEY_REACH)])
        end = last_quote + 1
        kept.append(piece[start:end])
    return b"".join([*kept, piece[end : end + _KEY_REACH]])


class EventCutter:
    """Gives only whole server-sent events, so that an error event can follow at any time."""

    __slots__ = ("_last_bytes", "_pending")

    def __init__(self) -> None:
        self._pending: list[bytes] = []
        self._last_bytes = b""

    def feed(self, data: bytes) -> bytes:
        if not self._pending and data.endswith(b"\n\n"):
            return data
        window = self._last_bytes + data
        end = max(_after_last(window, mark) for mark in (b"\n\n", b"\r\n\r\n", b"\r\r"))
        cut = end - len(self._last_bytes)
        if cut <= 0:
            self._pending.append(data)
            self._last_bytes = window[-3:]
            return b""
        events = b"".join([*self._pending, data[:cut]])
        self._pending = [data[cut:]] if cut < len(data) else []
        self._last_bytes = data[cut:][-3:]
        return events

    def flush(self) -> bytes:
        """An event that the worker did not end."""
        pending, self._pending, self._last_bytes = self._pending, [], b""
        return b"".join(pending)


def split_events(events: bytes) -> Iterator[tuple[bytes, bytes | None]]:
    """Each event as it was written, with its JSON object where it has one."""
    start = 0
    for end in _EVENT_END.finditer(events):
        event, start = events[start : end.end()], end.end()
        payload = event.removeprefix(b"data:").strip() if event.startswith(b"data:") else b""
        yield event, payload if payload.startswith(b"{") and payload.endswith(b"}") else None
    if start < len(events):
        yield events[start:], None


def _after_last(data: bytes, mark: bytes) -> int:
    at = data.rfind(mark)
    return 0 if at < 0 else at + len(mark)
