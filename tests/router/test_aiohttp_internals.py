"""What the router assumes of aiohttp. A release that passes these can go under the version cap."""

import asyncio
import gzip
import random
import ssl
from contextlib import AsyncExitStack
from itertools import pairwise

import aiohttp
import pytest
import trustme
from aiohttp import web

from tests.support.simulators import until
from tokenway import aiohttp_internals as internals

HEAD = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n"


@pytest.fixture
async def serve():
    """Gives the runner, and a connection to it. The handler is reached only past the routing."""
    async with AsyncExitStack() as stack:

        async def start(handler):
            runner = web.AppRunner(web.Application(client_max_size=100), shutdown_timeout=0.1)
            await runner.setup()
            stack.push_async_callback(runner.cleanup)
            internals.bypass_routing(runner, {"/": handler})
            internals.watch_connections(runner, lambda cause: web.Response(status=400, text=cause))
            await web.TCPSite(runner, "127.0.0.1", 0).start()
            reader, writer = await asyncio.open_connection(*runner.addresses[0])
            stack.callback(writer.close)
            return runner, reader, writer

        yield start


def post(body=b"", header=b""):
    return b"POST / HTTP/1.1\r\nHost: x\r\n%bContent-Length: %d\r\n\r\n%b" % (
        header,
        len(body),
        body,
    )


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        (post(), b"204"),
        (post(header=b"Expect: other\r\n"), b"417"),
        (b"GET / HTTP/1.1\r\nHost: x\r\n\r\n", b"404"),
    ],
)
async def test_only_a_plain_post_bypasses_the_routing(serve, sent, status):
    async def handle(_):
        return web.Response(status=204)

    runner, reader, writer = await serve(handle)
    writer.write(sent)
    assert (await reader.readline()).split()[1] == status
    [connection] = internals.open_connections(runner)
    assert connection.wire.get_extra_info("peername") == writer.get_extra_info("sockname")


@pytest.mark.parametrize(
    ("sent", "taken"),
    [
        (post(b"small"), b"small"),
        (post(b"small")[:-1], b""),
        (post(b"x" * 101), b""),
        (post(gzip.compress(b"small"), b"Content-Encoding: gzip\r\n"), b""),
    ],
    ids=["whole", "partial", "too large", "compressed"],
)
async def test_a_body_is_taken_without_waiting_only_if_it_is_whole_and_plain(serve, sent, taken):
    bodies = asyncio.Queue()

    async def handle(request):
        bodies.put_nowait(internals.body_if_arrived(request))
        return web.Response()

    _, _, writer = await serve(handle)
    writer.write(sent)
    assert await bodies.get() == taken


async def test_a_connection_shows_what_it_waits_for(serve):
    async def handle(_):
        await go_on.wait()
        return web.Response()

    async def reaches(*state):
        await until(
            lambda: (seen.requests, seen.is_between_requests, seen.has_partial_head) == state
        )

    go_on = asyncio.Event()
    runner, _, writer = await serve(handle)
    await until(lambda: internals.open_connections(runner))
    [seen] = internals.open_connections(runner)
    await reaches(0, True, False)
    writer.write(post())
    await reaches(1, False, False)
    go_on.set()
    await reaches(1, True, False)
    writer.write(b"POST")
    await reaches(1, True, True)


async def test_an_abandoned_body_is_not_logged_as_a_crash(serve, caplog):
    async def handle(request):
        with pytest.raises(web.RequestPayloadError):
            await request.read()
        internals.abandon_body(request)
        return web.Response(status=400)

    runner, reader, writer = await serve(handle)
    writer.write(post(b"not gzip at all", b"Content-Encoding: gzip\r\n"))
    assert (await reader.readline()).split()[1] == b"400"
    writer.close()
    await until(lambda: not internals.open_connections(runner))
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


async def test_aiohttp_adds_nothing_to_a_reply_that_is_already_sent(serve):
    async def say_goodbye(request):
        request.transport.write(b"bye")

    kept, closed = (
        internals.AlreadySent(keep_alive=keep, before_closing=say_goodbye) for keep in (True, False)
    )
    responses = [kept, kept, closed]

    async def handle(request):
        request.transport.write(HEAD + b"ok")
        return responses.pop(0)

    _, reader, writer = await serve(handle)
    writer.write(post() * 3)
    assert await asyncio.wait_for(reader.read(), 10) == (HEAD + b"ok") * 3 + b"bye"


async def test_writes_to_the_socket_pause_and_drain(serve):
    size, paused = 32 << 20, []

    async def handle(request):
        state = internals.write_state(request)
        paused.append(state.writing_paused)
        request.transport.write(bytes(size))
        paused.append(state.writing_paused)
        await internals.until_drained(request)
        paused.append(state.writing_paused)
        return web.Response()

    _, reader, writer = await serve(handle)
    writer.write(post())
    await reader.readexactly(size)
    await until(lambda: len(paused) == 3)
    assert paused == [False, True, False]


async def test_a_reply_is_pushed_from_the_parser_and_its_connection_serves_again(serve):
    taken, peers = [], set()

    async def handle(request):
        peers.add(request.transport.get_extra_info("peername"))
        response = web.StreamResponse()
        await response.prepare(request)
        for piece in b"early", b"one", b"two":
            await response.write(piece)
            await until(lambda piece=piece: taken and taken[-1][0] == piece)
        return response

    runner, _, _ = await serve(handle)
    async with aiohttp.ClientSession("http://{}:{}".format(*runner.addresses[0])) as session:
        for _ in range(2):
            taken.clear()
            async with session.post("/") as response:
                await internals.push_body(
                    response, lambda data: taken.append((data, asyncio.current_task()))
                )
            assert taken[0][0] == b"early"
            assert taken[1:] == [(b"one", None), (b"two", None)]  # in no task
    assert len(peers) == 1


def chunked(pieces):
    return [b"%x\r\n%b\r\n" % (len(piece), piece) for piece in (*pieces, b"")]


async def push_reads(reads, header=b"", secure=False):
    """What is pushed, and how many reads reach aiohttp's parser, when these come one by one."""
    taken, parsed, listening = [], [], asyncio.Event()

    async def answer(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n%b\r\n" % header)
        await listening.wait()
        for data in reads:
            writer.write(data)
            for _ in range(3):
                await asyncio.sleep(0)
        writer.close()

    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER) if secure else None
    if secure:
        trustme.CA().issue_cert("127.0.0.1").configure_cert(tls)
    server = await asyncio.start_server(answer, "127.0.0.1", 0, ssl=tls)
    url = "{}://{}:{}".format("https" if secure else "http", *server.sockets[0].getsockname())
    async with server, aiohttp.request("GET", url, ssl=False) as response:
        protocol = response.connection.protocol

        class Counting(type(protocol)):
            def data_received(self, data):
                parsed.append(data)
                super().data_received(data)

        protocol.__class__ = Counting
        listening.set()
        await internals.push_body(response, taken.append)
    return b"".join(taken), len(parsed)


@pytest.mark.parametrize("secure", [False, True])
async def test_whole_chunks_of_events_are_pushed_without_the_parser(secure):
    events = [b"data: %d\n\n" % number for number in range(20)]
    assert await push_reads(chunked(events), secure=secure) == (b"".join(events), 2)


@pytest.mark.parametrize("seed", range(40))
async def test_a_body_that_looks_like_chunks_is_pushed_whole_however_it_is_cut(seed):
    draw = random.Random(seed)
    lookalike = b"2\r\na\n\r\n"
    parts = b"data: 1\n\n", b"\n\r\n", lookalike
    pieces = [b"".join(draw.choices(parts, k=draw.randint(1, 3))) for _ in range(12)]
    wire = b"".join(chunked(pieces))
    cuts = [at for at in range(len(wire)) if wire[:at].endswith(b"\n") and draw.random() < 0.4]
    reads = [wire[start:end] for start, end in pairwise([0, *cuts, len(wire)])]
    assert (await push_reads(reads))[0] == b"".join(pieces)


async def test_a_compressed_body_is_never_pushed_as_it_came():
    text = b"data: 1\n\n" * 4
    stored = gzip.compress(text, compresslevel=0)  # which holds the text as it is
    start = stored.index(text)
    pieces = stored[:start], text[:9], text[9:18], text[18:], stored[start + len(text) :]
    assert (await push_reads(chunked(pieces), b"Content-Encoding: gzip\r\n"))[0] == text
