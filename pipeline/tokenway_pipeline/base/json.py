"""Writes JSON, and server-sent events of it. A `LazyBytes` in a value holds JSON."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import msgspec
from pybase64 import b64encode

from tokenway_pipeline.base.lazy_bytes import LazyBytes, ReplyBytes, in_multiples

_PLACEHOLDER = b"\0"  # which JSON never holds


def _made_now(value: Any) -> msgspec.Raw:
    if not isinstance(value, LazyBytes):
        raise TypeError(f"{type(value).__name__} has no form in JSON")
    return msgspec.Raw(bytes(value))


encode = msgspec.json.Encoder(enc_hook=_made_now).encode
_encode_plain = msgspec.json.Encoder().encode


def to_json(value: object) -> str:
    return encode(value).decode()


def sse(value: object) -> bytes:
    return b"data: %b\n\n" % encode(value)


def encode_lazily(value: object) -> ReplyBytes:
    """Bytes, unless a part of the value is lazy."""
    try:
        return _encode_plain(value)
    except TypeError:
        return _encode_around_lazy_parts(value)


def sse_lazily(value: object) -> ReplyBytes:
    try:
        return b"data: %b\n\n" % _encode_plain(value)
    except TypeError:
        return b"data: " + _encode_around_lazy_parts(value) + b"\n\n"


def _encode_around_lazy_parts(value: object) -> LazyBytes:
    found: list[LazyBytes] = []

    def hold_place(part: Any) -> msgspec.Raw:
        if not isinstance(part, LazyBytes):
            return _made_now(part)
        found.append(part)
        return msgspec.Raw(_PLACEHOLDER)

    first, *rest = msgspec.json.encode(value, enc_hook=hold_place).split(_PLACEHOLDER)
    parts: list[Iterable[bytes]] = [[first]]
    for part, text in zip(found, rest, strict=True):
        parts += part.pieces(), [text]
    return LazyBytes(*parts)


def lazy_array(runs: Iterable[Sequence[object]]) -> LazyBytes:
    """One array of the items of all the runs."""
    return LazyBytes([b"["], _items(runs), [b"]"])


def _items(runs: Iterable[Sequence[object]]) -> Iterator[bytes]:
    comma = b""
    for run in filter(None, runs):
        if isinstance(text := encode_lazily(run), bytes):
            yield comma + text[1:-1]
        else:  # Its first and last parts are plain text, which holds the brackets.
            [opening], *inside, [closing] = text.parts
            yield from LazyBytes([comma + opening[1:]], *inside, [closing[:-1]]).pieces()
        comma = b","


def lazy_base64(pieces: Iterable[bytes]) -> LazyBytes:
    return LazyBytes([b'"'], map(b64encode, in_multiples(pieces, 3)), [b'"'])
