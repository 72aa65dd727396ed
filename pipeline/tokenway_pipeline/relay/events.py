"""Reads a worker's server-sent events, in any form that the standard allows."""

import re
from collections.abc import Iterator

# A line ends in CR, LF or CRLF, and an event in an empty line. Each way to write that holds one.
_END_MARKS = (b"\n\n", b"\n\r", b"\r\r")
_EVENT_END = re.compile(rb"\n\n|\n\r\n?|\r\r\n?")
_USUAL_END = re.compile(rb"\n\n")
_DONE = re.compile(rb"(?<![^\r\n])data: ?\[DONE\]")
_DONE_REACH = 1024  # Comments can follow it.
# As a key with a message or an object. The word can also be a token, or a key among its logprobs.
_ERROR = re.compile(rb'"error"\s*:\s*[{"]|"object"\s*:\s*"error"')


class EventCutter:
    """Gives only whole events, so that an error event can follow at any time."""

    __slots__ = ("_pending",)

    def __init__(self) -> None:
        self._pending: list[bytes] = []

    def feed(self, data: bytes) -> bytes:
        if not self._pending and data.endswith(b"\n\n"):
            return data
        last_byte = self._pending[-1][-1:] if self._pending else b""
        window = last_byte + data
        mark = max(map(window.rfind, _END_MARKS))
        if mark < 0:
            self._pending += [data] if data else []
            return b""
        cut = mark + 2 + window.startswith(b"\r\n", mark + 1) - len(last_byte)
        events = b"".join([*self._pending, data[:cut]])
        self._pending = [data[cut:]] if cut < len(data) else []
        return events

    def flush(self) -> bytes:
        """An event that the worker did not end."""
        pending, self._pending = self._pending, []
        return b"".join(pending)


def split_events(events: bytes) -> Iterator[tuple[bytes, bytes | None]]:
    """Each event as it was written, with its JSON object where it has one."""
    start = 0
    # A pattern without alternatives is found many times as fast.
    for end in (_EVENT_END if b"\r" in events else _USUAL_END).finditer(events):
        event, start = events[start : end.end()], end.end()
        lines = [line[5:] for line in event.splitlines() if line.startswith(b"data:")]
        payload = b"\n".join(lines).strip()
        yield event, payload if payload.startswith(b"{") and payload.endswith(b"}") else None
    if start < len(events):
        yield events[start:], None


def is_done(events: bytes) -> bool:
    return _DONE.search(events, max(0, len(events) - _DONE_REACH)) is not None


def ends_a_stream(events: bytes) -> bool:
    return is_done(events) or _ERROR.search(events) is not None
