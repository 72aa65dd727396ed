"""The transport over sockets, against the h2 library, which also checks all that it is sent."""

import asyncio
import socket

import pytest
from grpc import StatusCode
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.errors import ErrorCodes
from h2.events import DataReceived, RequestReceived, StreamEnded, StreamReset
from h2.settings import SettingCodes, Settings
from hyperframe.frame import GoAwayFrame

from tests.router.backends.transports.recorder import start, until
from tokenway.backends.transports.http2.connection import STREAM_WINDOW
from tokenway.backends.transports.interface import MAX_ATTEMPTS

HEAD = [(":status", "200"), ("content-type", "application/grpc")]


class Peer(asyncio.Protocol):
    """The server's side of one connection. It does nothing that a test does not ask for."""

    def __init__(self, settings, on_request):
        self.h2 = H2Connection(H2Configuration(client_side=False, header_encoding="ascii"))
        self.h2.local_settings = Settings(client=False, initial_values=settings)
        self.headers, self.bodies, self.complete = {}, {}, []
        self.lost, self.resets = False, []
        self._on_request = on_request

    def connection_made(self, transport):
        self.socket = transport
        self.h2.initiate_connection()
        self.flush()

    def connection_lost(self, exc):
        self.lost = True

    def data_received(self, data):
        for event in self.h2.receive_data(data):
            if isinstance(event, RequestReceived):
                self.headers[event.stream_id] = dict(event.headers)
                self.bodies[event.stream_id] = b""
            elif isinstance(event, DataReceived):
                self.bodies[event.stream_id] += event.data
            elif isinstance(event, StreamReset):
                self.resets.append(event.stream_id)
            elif isinstance(event, StreamEnded):
                self.complete.append(event.stream_id)
                if self._on_request:
                    self._on_request(self, event.stream_id)
        self.flush()

    def flush(self):
        self.socket.write(self.h2.data_to_send())

    def echo(self, stream_id):
        self.h2.send_headers(stream_id, HEAD)
        self.h2.send_data(stream_id, self.bodies[stream_id])
        self.finish(stream_id)

    def finish(self, stream_id):
        self.h2.send_headers(stream_id, [("grpc-status", "0")], end_stream=True)
        self.flush()

    def go_away(self, last_stream_id, **fields):
        # Behind h2's back, since it would send nothing more after a GOAWAY.
        self.socket.write(GoAwayFrame(last_stream_id=last_stream_id, **fields).serialize())


@pytest.fixture
def transport_name():
    return "http2"


@pytest.fixture
def listen(cleanup):
    async def listen(protocol_factory):
        server = await asyncio.get_running_loop().create_server(protocol_factory, "127.0.0.1", 0)
        cleanup.callback(server.close)
        return server.sockets[0].getsockname()[1]

    return listen


@pytest.fixture
def script(listen, connect):
    async def script(on_request=None, settings=None, **endpoint):
        peers = []

        def accept():
            peers.append(Peer(settings, on_request))
            return peers[-1]

        return connect(await listen(accept), **endpoint), peers

    return script


async def requests_arrive(peers, count):
    await until(lambda: sum(len(peer.complete) for peer in peers) == count)


async def assert_echoed(calls):
    for request, call in calls.items():
        await call.closed()
        assert (call.messages, call.code) == ([request], StatusCode.OK)


def start_all(transport, *requests):
    return {request: start(transport, "Echo", request) for request in requests}


async def test_goaway_keeps_earlier_calls_and_moves_later_ones(script):
    transport, peers = await script()
    calls = start_all(transport, b"kept", b"moved")
    await requests_arrive(peers, 2)
    peers[0].go_away(2**31 - 1)
    peers[0].go_away(1)
    await requests_arrive(peers, 3)
    calls |= start_all(transport, b"new")
    await requests_arrive(peers, 4)
    old, new = peers
    old.echo(1)
    new.echo(1)
    new.echo(3)
    await assert_echoed(calls)
    await until(lambda: old.lost)
    assert not new.lost


async def test_goaway_s_reason_reaches_the_calls_that_it_cuts_off(script):
    def give_up(peer, stream_id):
        peer.go_away(stream_id, error_code=11, additional_data=b"too_many_pings")
        peer.socket.close()

    transport, peers = await script(give_up)
    call = await start(transport, "Echo").closed()
    assert (call.code, len(peers)) == (StatusCode.UNAVAILABLE, 1)
    assert "too_many_pings" in call.details


REFUSALS = [
    lambda peer, stream_id: peer.h2.reset_stream(stream_id, ErrorCodes.REFUSED_STREAM),
    lambda peer, stream_id: peer.go_away(0),
]


@pytest.mark.parametrize("refuse", REFUSALS, ids=["reset", "goaway"])
async def test_a_refused_call_is_sent_again_on_a_new_connection(script, refuse):
    transport, peers = await script(lambda *args: (Peer.echo if peers[1:] else refuse)(*args))
    await assert_echoed(start_all(transport, b"again"))
    assert [peer.complete for peer in peers] == [[1], [1]]


@pytest.mark.parametrize("refuse", REFUSALS, ids=["reset", "goaway"])
async def test_a_call_that_is_always_refused_is_given_up(script, refuse):
    transport, peers = await script(refuse)
    call = await start(transport, "Echo").closed()
    assert (call.code, len(peers)) == (StatusCode.UNAVAILABLE, MAX_ATTEMPTS)
    await until(lambda: all(peer.lost for peer in peers))


@pytest.mark.parametrize("transport_name", ["http2", "grpcio"])
async def test_both_transports_outlast_several_refusals(script):
    def refuse_until_the_last_attempt(peer, stream_id):
        attempts = sum(len(each.complete) for each in peers)
        (Peer.echo if attempts == MAX_ATTEMPTS else REFUSALS[0])(peer, stream_id)

    transport, peers = await script(refuse_until_the_last_attempt)
    await assert_echoed(start_all(transport, b"persistent"))


async def test_resets_map_to_statuses_and_spare_the_connection(script):
    transport, peers = await script(lambda peer, i: peer.h2.reset_stream(i, peer.bodies[i][-1]))
    for error_code, expected in [
        (ErrorCodes.NO_ERROR, StatusCode.INTERNAL),
        (ErrorCodes.INTERNAL_ERROR, StatusCode.INTERNAL),
        (ErrorCodes.CANCEL, StatusCode.CANCELLED),
        (ErrorCodes.ENHANCE_YOUR_CALM, StatusCode.RESOURCE_EXHAUSTED),
        (ErrorCodes.INADEQUATE_SECURITY, StatusCode.PERMISSION_DENIED),
        (200, StatusCode.INTERNAL),
    ]:
        assert (await start(transport, "Echo", bytes([error_code])).closed()).code is expected
    assert len(peers) == 1


async def test_plain_http_answers_map_to_statuses(script):
    def answer(peer, stream_id):
        status = peer.bodies[stream_id][5:]
        peer.h2.send_headers(stream_id, [(":status", status), ("content-type", "text/html")])
        peer.h2.send_data(stream_id, b"<html>", end_stream=True)

    transport, _ = await script(answer)
    for status, expected in [
        ("200", StatusCode.UNKNOWN),
        ("401", StatusCode.UNAUTHENTICATED),
        ("404", StatusCode.UNIMPLEMENTED),
        ("500", StatusCode.UNKNOWN),
        ("503", StatusCode.UNAVAILABLE),
    ]:
        call = await start(transport, "Echo", status.encode()).closed()
        assert (call.messages, call.code) == ([], expected)
        assert f"HTTP status {status}" in call.details


async def test_calls_past_the_stream_limit_get_connections_that_are_let_go_after(script):
    transport, peers = await script(settings={SettingCodes.MAX_CONCURRENT_STREAMS: 2})
    calls = start_all(transport, *(bytes([number]) for number in range(7)))
    await requests_arrive(peers, 7)
    assert [len(peer.complete) for peer in peers] == [2, 2, 2, 1]
    for peer in peers:
        for stream_id in peer.complete:
            peer.echo(stream_id)
    await assert_echoed(calls)
    await until(lambda: sum(peer.lost for peer in peers) == 3)


async def test_a_stream_limit_of_zero_is_waited_out_on_one_connection(script):
    no_streams = {SettingCodes.MAX_CONCURRENT_STREAMS: 0}
    transport, peers = await script(Peer.echo, no_streams, connect_timeout=0.1)
    call = await start(transport, "Echo").closed()
    assert (call.code, len(peers)) == (StatusCode.UNAVAILABLE, 1)
    assert "not ready within 0.1 s" in call.details
    await until(lambda: peers[0].lost)


async def test_a_connection_that_runs_out_of_stream_ids_is_replaced(script):
    transport, peers = await script(Peer.echo)
    await assert_echoed(start_all(transport, b"first"))
    transport._links[0].connection.next_stream_id = 2**31 - 1
    await assert_echoed(start_all(transport, b"last on the old one", b"first on a new one"))
    assert [peer.complete for peer in peers] == [[1, 2**31 - 1], [1]]
    await until(lambda: peers[0].lost)


async def test_a_stalled_send_window_holds_back_only_its_call(script):
    transport, peers = await script(Peer.echo, {SettingCodes.INITIAL_WINDOW_SIZE: 100})
    stalled = start_all(transport, bytes(range(200)))
    await assert_echoed(start_all(transport, b"small"))
    (peer,) = peers
    assert len(peer.bodies[1]) == 100
    peer.h2.increment_flow_control_window(105, 1)
    peer.flush()
    await assert_echoed(stalled)


async def test_pause_withholds_the_stream_s_window_and_never_the_connection_s(script):
    transport, peers = await script()
    paused, neighbour = start(transport, "Echo"), start_all(transport, b"neighbour")
    paused.stream.pause()
    await requests_arrive(peers, 2)
    (peer,) = peers
    peer.h2.send_headers(1, HEAD)
    while peer.h2.local_flow_control_window(1):
        peer.h2.send_data(1, b"\0" + (1019).to_bytes(4) + bytes(1019))
    peer.echo(3)
    await assert_echoed(neighbour)
    # A later request follows on the wire any update that the client might have sent.
    start(transport, "Echo")
    await requests_arrive(peers, 3)
    assert len(paused.messages) * 1024 == STREAM_WINDOW
    assert peer.h2.local_flow_control_window(1) == 0

    paused.stream.resume()
    paused.stream.resume()
    start(transport, "Echo")
    await requests_arrive(peers, 4)
    assert peer.h2.local_flow_control_window(1) == STREAM_WINDOW


async def test_long_headers_cross_in_continuation_frames_and_data_can_be_padded(script):
    def answer(peer, stream_id):
        peer.h2.send_headers(stream_id, HEAD)
        peer.h2.send_data(stream_id, peer.bodies[stream_id], pad_length=200)
        trailers = [("grpc-status", "3"), ("grpc-message", peer.headers[stream_id]["key"])]
        peer.h2.send_headers(stream_id, trailers, end_stream=True)

    transport, _ = await script(answer, metadata=(("key", "Z" * 17_000),))
    call = await start(transport, "Echo", b"padded").closed()
    assert call.messages == [b"padded"]
    assert call.closes == [(StatusCode.INVALID_ARGUMENT, "Z" * 17_000)]


async def test_the_server_can_shrink_its_header_table(script):
    transport, peers = await script(Peer.echo)
    await assert_echoed(start_all(transport, b"before"))
    peers[0].h2.update_settings({SettingCodes.HEADER_TABLE_SIZE: 0})
    peers[0].flush()
    await until(lambda: peers[0].h2.decoder.max_allowed_table_size == 0)
    await assert_echoed(start_all(transport, b"after"))


async def test_a_protocol_error_ends_the_calls_and_the_next_one_reconnects(script):
    transport, peers = await script()
    call = start(transport, "Echo")
    await requests_arrive(peers, 1)
    peers[0].socket.write(b"\xff" * 9)
    assert (await call.closed()).code is StatusCode.UNAVAILABLE
    assert "sent a frame of" in call.details
    calls = start_all(transport, b"next")
    await requests_arrive(peers, 2)
    peers[1].echo(1)
    await assert_echoed(calls)


async def test_an_http_1_server_is_named_as_such(listen, connect):
    class Http1(asyncio.Protocol):
        def connection_made(self, transport):
            self.socket = transport

        def data_received(self, data):
            self.socket.write(b"HTTP/1.1 400 Bad Request\r\n\r\n")
            self.socket.close()

    call = await start(connect(await listen(Http1)), "Echo").closed()
    assert call.code is StatusCode.UNAVAILABLE
    assert "does not speak HTTP/2: it began with b'HTTP/1.1 '" in call.details


async def test_the_socket_probes_a_silent_host(script):
    transport, _ = await script(Peer.echo)
    await assert_echoed(start_all(transport, b"hello"))
    sock = transport._links[0]._socket.get_extra_info("socket")
    assert sock.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
    assert sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)


@pytest.mark.parametrize("transport_name", ["http2", "grpcio"])
async def test_a_stalled_server_finds_no_reset_behind_the_calls_that_it_has_not_read(script):
    transport, peers = await script()
    survivor = start_all(transport, b"survivor")
    await requests_arrive(peers, 1)
    [peer] = peers
    peer.socket.pause_reading()
    batch = [start(transport, "Echo") for _ in range(32)]
    await asyncio.sleep(0.1)
    for call in batch:
        call.stream.cancel()
    await asyncio.sleep(0.2)
    peer.socket.resume_reading()
    await requests_arrive(peers, 33)
    assert not peer.resets
    await until(lambda: len(peer.resets) == 32)
    peer.echo(1)
    await assert_echoed(survivor)
