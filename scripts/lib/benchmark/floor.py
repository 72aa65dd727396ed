"""The least that a Python router can do for a token: read the worker's message, write an event.

It runs as a program of its own, with a router's flags. A request's body is the worker's request.
"""

import argparse
import asyncio
import json
import re
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import uvloop
from grpc import StatusCode
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from tokenway.backends.address import Endpoint
from tokenway.backends.transports.http2.transport import Http2Transport
from tokenway_pipeline.model.tokenizer import Tokenizer, TokenTable

_GENERATE = f"/{pb.DESCRIPTOR.services_by_name['SglangScheduler'].full_name}/Generate"
_READY = b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n"
_STREAM_HEAD = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"


class _Client(asyncio.Protocol):
    def __init__(self, worker: Http2Transport, events: TokenTable[bytes]) -> None:
        self._worker, self._events = worker, events
        self._received = b""

    def connection_made(self, transport: Any) -> None:
        self._write = transport.write

    def data_received(self, data: bytes) -> None:
        self._received += data
        head, found, body = self._received.partition(b"\r\n\r\n")
        length = re.search(rb"Content-Length: (\d+)", head)
        if found and len(body) == (int(length[1]) if length else 0):
            self._received = b""
            self._write(_STREAM_HEAD if body else _READY)
            if body:
                self._worker.open(_GENERATE, body, self)

    def on_message(self, message: bytes) -> None:
        response = pb.GenerateResponse.FromString(message)
        if ids := response.chunk.token_ids:
            for id_ in ids:
                self._write(self._events[id_])
        else:
            end = response.complete
            usage = {"prompt_tokens": end.prompt_tokens, "completion_tokens": end.completion_tokens}
            self._write(_event({"delta": {}, "finish_reason": end.finish_reason}, usage=usage))

    def on_close(self, code: StatusCode, details: str) -> None:
        self._write(_chunk("[DONE]" if code is StatusCode.OK else details) + b"0\r\n\r\n")


def _event(choice: dict[str, Any], **more: Any) -> bytes:
    return _chunk(json.dumps({"choices": [choice], **more}))


def _chunk(data: str) -> bytes:
    event = f"data: {data}\n\n".encode()
    return b"%x\r\n%b\r\n" % (len(event), event)


async def _serve() -> None:
    parser = argparse.ArgumentParser()
    for flag in "--host", "--port", "--worker-urls", "--tokenizer-path":
        parser.add_argument(flag, required=True)
    args, _ = parser.parse_known_args()
    address, tokenizer = urlsplit(args.worker_urls), Tokenizer.load(Path(args.tokenizer_path))
    worker = Http2Transport(Endpoint(address.hostname, address.port))
    events = TokenTable(lambda id_: _event({"delta": {"content": tokenizer.piece(id_).decode()}}))
    loop = asyncio.get_running_loop()
    server = await loop.create_server(lambda: _Client(worker, events), args.host, int(args.port))
    await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(_serve())
