"""HTTP/1.1 as clients other than aiohttp's speak it. h11, which is strict, reads the replies."""

import asyncio
import gzip
import json
import socket
import ssl
import zlib
from contextlib import asynccontextmanager

import h11
import pytest
import trustme
from yarl import URL

from tests.support.clusters import COMPLETIONS, parse_events
from tests.support.scripted_worker import scripted_worker
from tests.support.simulators import until

WHOLE = json.dumps({"prompt": "Hello", "max_tokens": 4, "ignore_eos": True}).encode()
STREAM = WHOLE[:-1] + b', "stream": true}'
JAVA_UPGRADE = ("Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AAEAAEAA")


def head(*lines, version="1.1", path=COMPLETIONS):
    return "\r\n".join([f"POST {path} HTTP/{version}", "Host: router", *lines, "", ""]).encode()


def post(body, *lines, **options):
    return head(f"Content-Length: {len(body)}", *lines, **options) + body


def chunked(body, *lines):
    chunks = (b"%x\r\n%b\r\n" % (len(part), part) for part in (body[:9], body[9:], b""))
    return head("Transfer-Encoding: chunked", *lines) + b"".join(chunks)


class Connection:
    def __init__(self, reader, writer):
        self.reader, self.send = reader, writer.write
        self._unread = b""

    async def reply(self):
        parser = h11.Connection(h11.CLIENT)
        parser.send(h11.Request(method="POST", target="/", headers=[("Host", "router")]))
        if self._unread:
            parser.receive_data(self._unread)
        body = []
        while not isinstance(event := parser.next_event(), h11.EndOfMessage):
            if event is h11.NEED_DATA:
                parser.receive_data(await asyncio.wait_for(self.reader.read(1 << 20), 10))
            elif isinstance(event, h11.Response):
                status, self.headers = event.status_code, dict(event.headers)
            elif isinstance(event, h11.Data):
                body.append(event.data)
        self._unread = parser.trailing_data[0]
        return status, b"".join(body)

    async def text(self):
        status, body = await self.reply()
        assert status == 200, body
        if not body.startswith(b"data:"):
            return json.loads(body)["choices"][0]["text"]
        *events, done = parse_events(body.decode())
        assert done == "[DONE]"
        return "".join(event["choices"][0]["text"] for event in events)


@asynccontextmanager
async def connect(url, **options):
    sock = socket.create_connection((URL(url).host, URL(url).port))
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)  # A reply cannot hide in it.
    reader, writer = await asyncio.open_connection(sock=sock, **options)
    try:
        yield Connection(reader, writer)
    finally:
        writer.transport.abort()


async def test_one_connection_carries_every_kind_of_request_in_order(single):
    requests = [
        request
        for body in (WHOLE, STREAM)
        for request in (
            post(body),
            chunked(body),
            post(gzip.compress(body), "Content-Encoding: gzip"),
            chunked(zlib.compress(body), "Content-Encoding: deflate"),
            post(body, "Content-Encoding: identity"),
            post(body, path=COMPLETIONS + "?api-version=1"),
        )
    ]
    async with connect(single.url) as connection:
        connection.send(b"".join([*requests, head(), post(WHOLE, "Connection: close")]))
        for _ in requests:
            assert await connection.text()
        status, body = await connection.reply()
        assert (status, json.loads(body)["error"]["code"]) == (400, "invalid_json")
        assert await connection.text()
        assert await connection.reader.read() == b""


@pytest.mark.parametrize("together", [True, False])
async def test_an_offer_to_upgrade_is_passed_over(single, together):
    async with connect(single.url) as connection:
        for request in (post(WHOLE, *JAVA_UPGRADE), chunked(STREAM, *JAVA_UPGRADE), post(WHOLE)):
            cut = len(request) if together else request.index(b"\r\n\r\n") + 4
            connection.send(request[:cut])
            await single.get("/health")
            connection.send(request[cut:])
            assert await connection.text()


async def test_headers_that_are_for_one_hop_do_not_reach_a_worker(start):
    cluster = await start(count=0)
    async with scripted_worker() as worker, connect(cluster.url) as connection:
        await cluster.whole("/workers", {"url": worker.url})
        connection.send(post(WHOLE, *JAVA_UPGRADE, "X-Mine: 1"))
        assert (await connection.reply())[0] == 200
    passed = [name for name in ("Upgrade", "HTTP2-Settings", "X-Mine") if name in worker.headers[0]]
    assert passed == ["X-Mine"]


async def test_http_1_0_gets_no_chunks(single):
    for body in (WHOLE, STREAM):
        async with connect(single.url) as connection:
            connection.send(post(body, "Connection: keep-alive", version="1.0"))
            assert await connection.text()
            assert b"transfer-encoding" not in connection.headers


async def test_a_client_that_expects_100_is_told_to_go_on(single):
    async with connect(single.url) as connection:
        for body in (WHOLE, STREAM):
            connection.send(head(f"Content-Length: {len(body)}", "Expect: 100-continue"))
            assert (await connection.reader.readuntil(b"\r\n\r\n")).startswith(b"HTTP/1.1 100")
            connection.send(body)
            assert await connection.text()


async def test_a_body_over_the_limit_is_refused_and_the_connection_lives_on(start):
    cluster = await start(max_payload_size=1000)
    large = WHOLE.ljust(1001)
    async with connect(cluster.url) as connection:
        for request in (
            post(large),
            chunked(large),
            post(gzip.compress(large), "Content-Encoding: gzip"),
        ):
            connection.send(request + post(WHOLE.ljust(1000)))
            assert (await connection.reply())[0] == 413
            assert await connection.text()


async def test_a_body_that_cannot_be_unpacked_ends_the_connection_with_notice(single, caplog):
    async with connect(single.url) as connection:
        connection.send(post(WHOLE, "Content-Encoding: gzip"))
        status, body = await connection.reply()
        assert (status, connection.headers.get(b"connection")) == (400, b"close")
        assert "gzip" in json.loads(body)["error"]["message"]
        assert await connection.reader.read() == b""
    assert not [record for record in caplog.records if record.exc_info]


async def test_a_draining_router_sends_a_pooled_connection_elsewhere(single):
    await single.router.drain(None)
    async with connect(single.url) as connection:
        connection.send(post(WHOLE))
        assert (await connection.reply())[0] == 503
        assert connection.headers.get(b"connection") == b"close"


@pytest.mark.parametrize("tls", [False, True])
@pytest.mark.parametrize("persistence", ["keep-alive", "close"])
async def test_a_drain_waits_for_a_slow_reader_of_a_whole_reply(start, tmp_path, tls, persistence):
    flags, options = {}, {}
    if tls:
        authority, pem = trustme.CA(), str(tmp_path / "pem")
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
        flags = {"server_cert_path": pem, "server_key_path": pem}
        options = {"ssl": ssl.create_default_context(), "server_hostname": "127.0.0.1"}
        authority.configure_trust(options["ssl"])
    text = "long " * 200_000
    async with scripted_worker() as worker:
        worker.script = lambda _: [json.dumps({"choices": [{"text": text}]}).encode()]
        cluster = await start(count=0, **flags)
        await cluster.whole("/workers", {"url": worker.url}, ssl=options.get("ssl", True))
        server = cluster.router.listener.runner.server
        others = set(server.connections)
        async with connect(cluster.url, **options) as connection:
            await until(lambda: set(server.connections) - others)
            (served,) = set(server.connections) - others
            sock = served.transport.get_extra_info("socket")
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 16)
            connection.send(post(WHOLE, f"Connection: {persistence}"))
            await until(lambda: worker.bodies and not cluster.router.exchanges.clients)

            draining = asyncio.create_task(cluster.router.drain(None))
            assert not (await asyncio.wait([draining], timeout=0.15))[0]
            # Closing would start the 30 seconds after which TLS gives up on the rest.
            assert not (tls and served.transport.is_closing())
            assert await connection.text() == text
            await draining
