"""Header blocks in both directions, arranged so that an ordinary call runs no HPACK code."""

from typing import NamedTuple
from urllib.parse import unquote

from grpc import StatusCode
from hpack import Decoder, HPACKError
from hpack.hpack import encode_integer

from tokenway.backends.address import Endpoint
from tokenway.backends.transports.http2.frames import (
    ErrorCode,
    ProtocolError,
    Status,
    status_of_plain_http,
)
from tokenway.backends.transports.interface import MAX_HEADER_BYTES, Metadata

_SET_TABLE_SIZE_TO_ZERO = b"\x20"
_NEVER_INDEXED_LITERAL = b"\x10"
_REMEMBERED_BLOCKS = 32
_REMEMBERED_BLOCK_BYTES = 512
_CODES = {str(code.value[0]): code for code in StatusCode}


def request_block(endpoint: Endpoint, method: str) -> bytes:
    """Encode a method's headers without the dynamic table.

    The block then suits any connection, whatever table size its server asks for. hpack's
    encoder is of no use here: at debug level it logs each block, and ours can hold a key.
    """
    fields = (
        (":method", "POST"),
        (":scheme", "https" if endpoint.tls else "http"),
        (":path", method),
        (":authority", endpoint.authority),
        ("content-type", "application/grpc"),
        ("te", "trailers"),
        ("grpc-accept-encoding", "identity"),
        *endpoint.metadata,
    )
    return _SET_TABLE_SIZE_TO_ZERO + encode_fields(fields)


def encode_fields(fields: Metadata) -> bytes:
    """These can follow any request block, since neither touches the table."""
    return b"".join(_NEVER_INDEXED_LITERAL + _string(name) + _string(text) for name, text in fields)


def _string(text: str) -> bytes:
    encoded = text.encode()
    return bytes(encode_integer(len(encoded), 7)) + encoded


class ResponseBlock(NamedTuple):
    """What a block of headers or trailers means to a call."""

    is_interim: bool
    starts_grpc: bool
    status: Status  # the call's, should this block be its last


class ResponseDecoder:
    """Decodes one connection's blocks, which must all pass through it in order.

    A block's meaning depends on nothing but its bytes and the dynamic table. So one that left
    the table as it was can be remembered until another changes it.
    """

    def __init__(self) -> None:
        self._decoder = Decoder(MAX_HEADER_BYTES)
        self._remembered: dict[bytes, ResponseBlock] = {}

    def decode(self, block: bytes) -> ResponseBlock:
        if known := self._remembered.get(block):
            return known
        table_before = self._table()
        try:
            fields = self._decoder.decode(block, raw=True)
        except HPACKError as error:
            message = f"the server sent an unusable header block ({type(error).__name__})"
            raise ProtocolError(message, ErrorCode.COMPRESSION_ERROR) from error
        meaning = _interpret({_text(name): _text(value) for name, value in fields})
        if self._table() != table_before or len(self._remembered) == _REMEMBERED_BLOCKS:
            self._remembered.clear()
        elif len(block) <= _REMEMBERED_BLOCK_BYTES:
            self._remembered[block] = meaning
        return meaning

    def _table(self) -> object:
        table = self._decoder.header_table
        return table.maxsize, tuple(table.dynamic_entries)


def _text(raw: bytes) -> str:
    return raw.decode(errors="replace")


def _interpret(fields: dict[str, str]) -> ResponseBlock:
    http_status = fields.get(":status", "")
    content_type = fields.get("content-type", "")
    starts_grpc = http_status == "200" and content_type.startswith("application/grpc")
    if "grpc-status" in fields:
        code = _CODES.get(fields["grpc-status"], StatusCode.UNKNOWN)
        status = code, unquote(fields.get("grpc-message", ""))
    elif http_status and not starts_grpc:
        status = status_of_plain_http(http_status, content_type)
    else:
        status = StatusCode.UNKNOWN, "the server sent no grpc-status"
    return ResponseBlock(http_status.startswith("1"), starts_grpc, status)
