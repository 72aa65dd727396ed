"""Receives the zip archive that a gRPC worker's `GetTokenizer` streams."""

import asyncio
import hashlib

from google.protobuf.message import DecodeError
from grpc import StatusCode
from smg_grpc_proto.generated.common_pb2 import GetTokenizerChunk

from tokenway.backends.transports.interface import Transport
from tokenway_pipeline.model.files import ModelFileError

MAX_ARCHIVE_BYTES = 128 << 20
_SECONDS = 120.0


async def download_tokenizer(transport: Transport, method: str) -> bytes:
    receiver = _Receiver()
    stream = transport.open(method, b"", receiver)
    try:
        async with asyncio.timeout(_SECONDS):
            await receiver.ended.wait()
    except TimeoutError:
        raise ModelFileError(f"GetTokenizer took over {_SECONDS:.0f} s") from None
    finally:
        stream.cancel()
    if receiver.failure:
        raise ModelFileError(f"GetTokenizer {receiver.failure}")
    if hashlib.sha256(receiver.data).hexdigest() != receiver.sha256.lower():
        raise ModelFileError("GetTokenizer sent an archive that does not match its sha256")
    return bytes(receiver.data)


class _Receiver:
    def __init__(self) -> None:
        self.data = bytearray()
        self.sha256 = ""
        self.failure: str | None = None
        self.ended = asyncio.Event()

    def on_message(self, message: bytes) -> None:
        try:
            chunk = GetTokenizerChunk.FromString(message)
        except DecodeError:
            return self._end("sent a malformed message")
        if len(self.data) + len(chunk.data) > MAX_ARCHIVE_BYTES:
            return self._end(f"sent more than {MAX_ARCHIVE_BYTES} bytes")
        self.data += chunk.data
        self.sha256 = chunk.sha256 or self.sha256
        return None

    def on_close(self, code: StatusCode, details: str) -> None:
        self._end(None if code is StatusCode.OK else f"failed with {code.name}: {details}")

    def _end(self, failure: str | None) -> None:
        self.failure = self.failure or failure
        self.ended.set()
