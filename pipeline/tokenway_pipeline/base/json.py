"""Writes JSON, and server-sent events of it."""

import msgspec

encode = msgspec.json.Encoder().encode


def to_json(value: object) -> str:
    return encode(value).decode()


def sse(value: object) -> bytes:
    return b"data: %b\n\n" % encode(value)
