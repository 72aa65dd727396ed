"""Clients that stop sending or reading are let go, and those that are only slow are not."""

import asyncio
import json
import resource
import socket
from contextlib import AsyncExitStack, suppress

import aiohttp
import psutil
import pytest

from tests.router.api.test_http import STREAM, WHOLE, connect, head, post
from tests.support.clusters import COMPLETIONS
from tests.support.peers import eventually
from tests.support.processes import free_port, tokenway
from tests.support.scripted_worker import scripted_worker
from tests.support.simulators import simulator, until
from tokenway.aiohttp_internals import open_connections
from tokenway.api import uploads

LIMIT = 0.3


async def error_of(connection):
    status, body = await connection.reply()
    return status, json.loads(body)["error"]["message"]


async def is_closed(connection, seconds=10):
    try:
        return await asyncio.wait_for(connection.reader.read(), seconds) == b""
    except TimeoutError:
        return False


async def test_a_head_must_come_in_time_however_it_trickles(start):
    cluster = await start(header_read_timeout_secs=LIMIT, idle_connection_timeout_secs=0)
    async with AsyncExitStack() as stack:
        urls = [cluster.router.metrics_url, *[cluster.url] * 4]
        scraper, silent, trickling, again, idle = [
            await stack.enter_async_context(connect(url)) for url in urls
        ]
        for connection in again, idle:
            connection.send(post(WHOLE))
            assert await connection.text()
        again.send(b"POST /gener")
        trickling.send(b"GET / HTTP/1.1\r\nX: ")
        async with asyncio.timeout(10):
            while not (trickling.reader.at_eof() or trickling.reader.exception()):
                trickling.send(b"x")
                await asyncio.sleep(LIMIT / 5)
        assert all([await is_closed(each) for each in (scraper, silent, again)])
        idle.send(post(WHOLE))
        assert await idle.text()


async def test_only_a_connection_without_a_request_is_idle(start):
    names = "header_read", "idle_connection", "stream_body_stall", "reply_stall"
    limits = {f"{name}_timeout_secs": LIMIT for name in names}
    cluster = await start(sim={"decode_step_seconds": LIMIT}, **limits)
    async with connect(cluster.url) as connection:
        connection.send(post(WHOLE))
        assert await connection.text()
        assert await is_closed(connection)


async def test_a_body_may_be_slow_but_not_stall(start):
    cluster = await start(stream_body_stall_timeout_secs=2 * LIMIT)
    async with AsyncExitStack() as stack:
        slow, stalled, admin = [
            await stack.enter_async_context(connect(cluster.url)) for _ in range(3)
        ]
        stalled.send(post(WHOLE)[:-1])
        admin.send(post(b"{}", path="/abort_request")[:-1])
        slow.send(post(WHOLE)[:-15])
        for byte in WHOLE[-15:]:
            await asyncio.sleep(LIMIT / 5)
            slow.send(bytes([byte]))
        assert await slow.text()
        for connection in stalled, admin:
            status, message = await error_of(connection)
            assert (status, "--stream-body-stall-timeout-secs" in message) == (408, True)
            assert await is_closed(connection, seconds=5)


@pytest.mark.parametrize(
    ("lines", "path", "status"),
    [
        (["Content-Length: 5000000000", "X-Api-Key: key"], COMPLETIONS, 413),
        (["Content-Length: 5000000000", "X-Api-Key: key"], "/workers", 413),
        (["Content-Length: 5"], COMPLETIONS, 401),
    ],
)
async def test_a_request_that_its_head_condemns_is_not_told_to_go_on(start, lines, path, status):
    cluster = await start(count=0, api_key="key")
    async with connect(cluster.url) as connection:
        connection.send(head(*lines, "Expect: 100-continue", path=path))
        answer = await connection.reader.readuntil(b"\r\n\r\n")
        assert answer.startswith(b"HTTP/1.1 %d" % status)
        assert b"Connection: close" in answer


async def test_no_route_leaves_a_client_waiting_to_be_told_to_go_on(single):
    routes = single.router.listener.runner.app.router.routes()
    paths = {route.resource.canonical.strip("/") for route in routes if route.method == "POST"}
    for path in paths:
        async with connect(single.url) as connection:
            connection.send(head("Content-Length: 2", "Expect: 100-continue", path="/" + path))
            assert await asyncio.wait_for(connection.reader.readline(), 10), path


@pytest.mark.parametrize("together", [True, False])
async def test_a_bad_chunk_is_a_400(single, caplog, together):
    for bad in b"zz\r\n", b"2\r\nabcd\r\n":
        async with connect(single.url) as connection:
            connection.send(
                head("Transfer-Encoding: chunked") + b"%x\r\n%b\r\n" % (len(WHOLE), WHOLE)
            )
            if not together:
                await until(lambda: single.router.exchanges.clients)
            connection.send(bad)
            status, message = await error_of(connection)
            assert (status, "chunk" in message.lower()) == (400, True)
            assert await is_closed(connection)
    assert not single.worker.requests
    assert not [record for record in caplog.records if record.exc_info]


async def test_a_half_sent_body_does_not_hold_up_a_drain(start, monkeypatch):
    monkeypatch.setattr(uploads, "PRESSED_SECONDS", 2 * LIMIT)
    cluster = await start()
    async with connect(cluster.url) as stuck, connect(cluster.url) as prompt:
        for connection in stuck, prompt:
            connection.send(post(WHOLE)[:-1])
        await until(lambda: len(cluster.router.exchanges.clients) == 2)
        draining = asyncio.create_task(cluster.router.drain(None))
        prompt.send(WHOLE[-1:])
        assert await prompt.text()
        assert await error_of(stuck) == (503, "the router is shutting down")
        await asyncio.wait_for(draining, 10)


async def test_bodies_past_their_total_take_turns_and_a_stuck_one_loses_its_own(start, monkeypatch):
    monkeypatch.setattr(uploads, "PRESSED_SECONDS", 2 * LIMIT)
    megabyte, count = 1 << 20, 8
    cluster = await start(max_pending_body_bytes=megabyte)
    pending, request = cluster.router.exchanges.uploads, post(WHOLE.ljust(4 * megabyte))
    async with AsyncExitStack() as stack:
        stuck, *others = [
            await stack.enter_async_context(connect(cluster.url)) for _ in range(count + 1)
        ]
        stuck.send(request[:-1])
        await until(lambda: pending.size == 4 * megabyte - 1)
        for connection in others:
            connection.send(request)
        await cluster.whole(COMPLETIONS, WHOLE.ljust(200_000))
        refusal, most = asyncio.create_task(error_of(stuck)), 0
        while not refusal.done():
            most = max(most, pending.size)
            await asyncio.sleep(0.01)
        assert refusal.result()[0] == 408
        assert 4 * megabyte < most < (4 + count * 1.5) * megabyte
        assert all([await connection.text() for connection in others])
    assert pending.size == 0


@pytest.mark.parametrize(("stream", "persistence"), [(False, "close"), (True, "keep-alive")])
async def test_a_reader_may_be_slow_but_not_stop(start, stream, persistence):
    text = "long " * 200_000
    reply = json.dumps({"choices": [{"text": text}]}).encode()
    cluster = await start(count=0, reply_stall_timeout_secs=2 * LIMIT)
    async with scripted_worker() as worker:
        worker.content_type = "text/event-stream" if stream else "application/json"
        worker.script = lambda _: (
            [b"data: %b\n\n" % reply, b"data: [DONE]\n\n"] if stream else [reply]
        )
        await cluster.whole("/workers", {"url": worker.url})
        runner = cluster.router.listener.runner
        async with connect(cluster.url) as stopped, connect(cluster.url) as slow:
            await until(lambda: len(open_connections(runner)) == 3)
            for served in open_connections(runner):
                sock = served.wire.get_extra_info("socket")
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 16)
            for connection in stopped, slow:
                connection.send(post(STREAM if stream else WHOLE, f"Connection: {persistence}"))
            for _ in range(20):
                await slow.reader.readexactly(len(text) // 20)
                await asyncio.sleep(LIMIT / 6)
            await until(lambda: len(open_connections(runner)) == 1 + (persistence != "close"))
            with pytest.raises(ConnectionResetError):
                await stopped.reader.read()


async def test_a_router_out_of_descriptors_recovers_and_ejects_nobody(tiny_model):
    async def readiness():
        with suppress(aiohttp.ClientConnectionError):
            async with session.get("/workers") as response:
                return [worker["is_healthy"] for worker in (await response.json())["workers"]]

    async def are_ready():
        return await readiness() == [True, True]

    port = free_port()
    url = f"http://127.0.0.1:{port}"
    flags = ["--port", port, "--prometheus-port", 0, "--policy", "round_robin", "--disable-retries"]
    # One failed request or probe would put a worker out for the rest of the test.
    flags += ["--health-check-interval-secs", 0.05, "--health-failure-threshold", 1]
    flags += ["--health-success-threshold", 10_000]
    flags += ["--cb-failure-threshold", 1, "--cb-timeout-duration-secs", 600, "--worker-urls"]
    async with AsyncExitStack() as stack:
        for protocol in "grpc", "http":
            worker = simulator(tiny_model, protocol=protocol, decode_step_seconds=0.05)
            flags.append((await stack.enter_async_context(worker)).url)
        router = psutil.Process(stack.enter_context(tokenway("serve", *flags)).pid)
        connector = aiohttp.TCPConnector(force_close=True)
        session = await stack.enter_async_context(aiohttp.ClientSession(url, connector=connector))
        await eventually(are_ready, 90)
        early = [await stack.enter_async_context(connect(url)) for _ in range(12)]
        await readiness()  # By now it has accepted those.

        _, hard = router.rlimit(resource.RLIMIT_NOFILE)
        router.rlimit(resource.RLIMIT_NOFILE, (3, hard))
        for connection in early:
            connection.send(post(WHOLE))
        replies = [await connection.reply() for connection in early]
        failed = [json.loads(body)["error"]["code"] for status, body in replies if status != 200]
        assert len(failed) > 6 and set(failed) == {"router_failed"}

        router.rlimit(resource.RLIMIT_NOFILE, (100, hard))
        for _ in range(150):
            stack.enter_context(socket.create_connection(("127.0.0.1", port)))
        assert await eventually(readiness, 10) == [True, True]
