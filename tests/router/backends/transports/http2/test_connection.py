"""The state machine alone. The server's bytes are made by hyperframe and hpack."""

import hpack
import pytest
from grpc import StatusCode
from hyperframe import frame as wire
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.router.backends.transports.recorder import Recorder
from tokenway.backends.address import Endpoint
from tokenway.backends.transports.http2.call import Call
from tokenway.backends.transports.http2.connection import (
    CONNECTION_WINDOW,
    STREAM_WINDOW,
    Connection,
)
from tokenway.backends.transports.http2.frames import PREFACE, ProtocolError
from tokenway.backends.transports.http2.headers import request_block
from tokenway.backends.transports.interface import MAX_HEADER_BYTES, MAX_MESSAGE_BYTES

HEAD = [(":status", "200"), ("content-type", "application/grpc")]
OK = [("grpc-status", "0")]
HEADER_BLOCK = request_block(Endpoint("worker", 1), "/test.Service/Method")
FUZZING = settings(derandomize=True, database=None, deadline=None, max_examples=400)


class Client:
    """Owns a connection, and keeps what it writes."""

    def __init__(self, greeting=None):
        self.writes, self.refused = [], []
        self.encoder = hpack.Encoder()  # the server's
        self.connection = Connection(self)
        self.connection.start()
        assert self.writes.pop().startswith(PREFACE)
        if greeting is not False:
            self.receive(wire.SettingsFrame(settings=greeting))
            self.writes.clear()

    def write(self, data):
        self.writes.append(data)

    def on_refused(self, call, details):
        self.refused.append(call.listener)

    def call_later(self, seconds, callback):
        callback()

    def on_settings(self): ...

    def on_idle(self): ...

    def open(self, request=b"request"):
        recorder = Recorder()
        recorder.stream = Call(HEADER_BLOCK, request, recorder)
        self.connection.open(recorder.stream)
        return recorder

    def answered(self):
        recorder = self.open()
        self.receive(self.headers(recorder.stream.stream_id, HEAD))
        self.writes.clear()
        return recorder

    def receive(self, *frames):
        self.connection.receive(serialized(frames))

    def headers(self, stream_id, fields, *flags):
        block = self.encoder.encode(fields, huffman=False)
        return wire.HeadersFrame(stream_id, block, flags=["END_HEADERS", *flags])

    def sent(self):
        data, frames = memoryview(b"".join(self.writes)), []
        self.writes.clear()
        while data:
            frame, size = wire.Frame.parse_frame_header(data[:9])
            frame.parse_body(data[9 : 9 + size])
            frames.append(frame)
            data = data[9 + size :]
        return frames


def serialized(frames):
    return b"".join(each if isinstance(each, bytes) else each.serialize() for each in frames)


def raw(kind, flags, stream_id, payload=b""):
    return len(payload).to_bytes(3) + bytes([kind, flags]) + stream_id.to_bytes(4) + payload


def message(body):
    return b"\0" + len(body).to_bytes(4) + body


def data_frames(stream_id, data):
    return [wire.DataFrame(stream_id, data[at : at + 16_384]) for at in range(0, len(data), 16_384)]


def conversation():
    """Every kind of frame, on streams 1, 3 and 5."""
    encode = hpack.Encoder().encode
    head = encode(HEAD)
    body = message(b"one") + message(b"") + message(b"two" * 20) + message(b"three")
    ends = ["END_HEADERS", "END_STREAM"]
    return serialized(
        [
            wire.SettingsFrame(settings={1: 0, 3: 10, 4: 70_000, 5: 20_000, 0xFE: 1}),
            wire.SettingsFrame(flags=["ACK"]),
            wire.HeadersFrame(1, head[:4], flags=["PADDED", "PRIORITY"], pad_length=3),
            wire.ContinuationFrame(1, b""),
            wire.ContinuationFrame(1, head[4:], flags=["END_HEADERS"]),
            wire.HeadersFrame(3, encode([(":status", "103")]), flags=["END_HEADERS"]),
            wire.HeadersFrame(3, encode(HEAD), flags=["END_HEADERS"]),
            wire.DataFrame(1, body[:15]),
            wire.PingFrame(opaque_data=b"12345678"),
            wire.DataFrame(3, message(b"other"), flags=["PADDED"], pad_length=7),
            wire.DataFrame(1, body[15:30], flags=["PADDED"], pad_length=0),
            raw(0xEE, 0xFF, 1, b"unknown"),
            wire.PriorityFrame(3),
            wire.DataFrame(1, b""),
            raw(0, 0, 1 | 1 << 31, body[30:]),  # the reserved bit means nothing
            wire.WindowUpdateFrame(0, 1000),
            wire.GoAwayFrame(last_stream_id=3),
            wire.RstStreamFrame(3, 8),
            wire.HeadersFrame(1, encode([*OK, ("grpc-message", "%E2%9C%93")]), flags=ends),
        ]
    )


CONVERSATION = conversation()


def replay(pieces):
    client = Client(greeting=False)
    calls = [client.open() for _ in range(3)]
    client.writes.clear()
    try:
        for piece in pieces:
            client.receive(piece)
    except ProtocolError:
        assert isinstance(client.sent()[-1], wire.GoAwayFrame)
    return client, calls


def test_a_conversation_means_the_same_at_every_split_point():
    splits = [[CONVERSATION[:at], CONVERSATION[at:]] for at in range(len(CONVERSATION))]
    for pieces in [*splits, [bytes([byte]) for byte in CONVERSATION]]:
        client, (first, second, third) = replay(pieces)
        assert first.messages == [b"one", b"", b"two" * 20, b"three"]
        assert first.closes == [(StatusCode.OK, "✓")]
        assert (second.messages, second.code) == ([b"other"], StatusCode.CANCELLED)
        assert (client.refused, third.closes) == ([third], [])
        assert client.writes == [raw(4, 1, 0), raw(6, 1, 0, b"12345678")]
        assert not client.connection.has_room


@settings(FUZZING, max_examples=150)
@given(st.lists(st.binary(max_size=20), max_size=6), st.lists(st.integers(0, 150)))
def test_any_cutting_into_frames_gives_the_same_messages(bodies, cuts):
    client = Client()
    call = client.answered()
    data, cuts = b"".join(map(message, bodies)), sorted(cuts)
    for start, stop in zip([0, *cuts], [*cuts, None], strict=True):
        client.receive(wire.DataFrame(1, data[start:stop]))
    client.receive(client.headers(1, OK, "END_STREAM"))
    assert (call.messages, call.code) == (bodies, StatusCode.OK)


@pytest.mark.parametrize(("body", "cut"), [(message(b"inner"), 5), (b"\0\0\0\xfc" + bytes(252), 4)])
def test_the_rest_of_a_message_is_not_mistaken_for_a_whole_one(body, cut):
    client = Client()
    call = client.answered()
    data = message(body)
    client.receive(wire.DataFrame(1, data[:cut]), wire.DataFrame(1, data[cut:]))
    assert call.messages == [body]


def test_a_long_stream_of_tokens_never_runs_out_of_window():
    client = Client()
    call = client.answered()
    token, window, updates = wire.DataFrame(1, message(bytes(59))).serialize(), STREAM_WINDOW, []
    for _ in range(5000):
        client.receive(token)
        increments = [frame.window_increment for frame in client.sent()]
        window += sum(increments) - 64
        updates += increments
        assert STREAM_WINDOW // 2 <= window <= STREAM_WINDOW
    assert (len(call.messages), len(updates)) == (5000, 4)


def assert_ends_cleanly(pieces):
    client, calls = replay(pieces)
    client.connection.end_calls("lost")
    for call in calls:
        assert len(call.closes) + client.refused.count(call) == 1
        assert not call.messages_after_close
    assert not client.connection.calls


@FUZZING
@given(
    st.lists(
        st.tuples(st.integers(0, len(CONVERSATION)), st.integers(0, 2), st.binary(max_size=2)),
        max_size=4,
    )
)
def test_a_damaged_conversation_gives_only_clean_errors(edits):
    data = bytearray(CONVERSATION)
    for at, removed, inserted in edits:
        data[at : at + removed] = inserted
    assert_ends_cleanly([bytes(data)])


def test_one_wrong_byte_gives_only_clean_errors():
    for at, byte in enumerate(CONVERSATION):
        for wrong in (0, 0xFF, byte ^ 1, byte ^ 4, byte ^ 8):
            assert_ends_cleanly([CONVERSATION[:at], bytes([wrong]), CONVERSATION[at + 1 :]])


PAYLOADS = st.binary(max_size=12) | st.sampled_from(
    [hpack.Encoder().encode(fields) for fields in (HEAD, OK)]
    + [message(b"x"), bytes(8), (7).to_bytes(4), b"\0\4" + bytes(4)]
)
FLAGS = st.sampled_from([0, 1, 4, 5, 8, 0x2C])
FRAMES = st.builds(raw, st.integers(0, 10), FLAGS, st.sampled_from([1, 3, 0, 5, 7]), PAYLOADS)


@FUZZING
@given(st.lists(FRAMES, max_size=8))
def test_arbitrary_frames_give_only_clean_errors(frames):
    assert_ends_cleanly([raw(4, 0, 0), raw(1, 4, 1, hpack.Encoder().encode(HEAD)), *frames])


@pytest.mark.parametrize(
    ("data", "complaint"),
    [
        (raw(0, 0, 1, bytes(16_385))[:9], "frame of 16385 bytes"),
        (raw(0, 0, 0), "never opened"),
        (raw(1, 4, 3), "never opened"),
        (raw(0, 8, 1, b"\2a"), "padding"),
        (raw(1, 0x24, 1, b"abc"), "HEADERS frame of the wrong size"),
        (raw(1, 4, 1, b"\xff\x7f"), "unusable header block"),
        (raw(1, 0, 1) + raw(0, 0, 1, message(b"x")), "out of order"),
        (raw(1, 0, 1) + raw(9, 4, 3), "out of order"),
        (raw(9, 4, 0), "out of order"),
        (raw(1, 0, 1) + raw(9, 0, 1, bytes(1024)) * (MAX_HEADER_BYTES // 1024 + 1), "of headers"),
        (raw(1, 4, 1, b"\x41\x7f\xff\x10" + bytes(2302) + b"\xbe" * 500), "Oversized"),
        (raw(3, 0, 1, b"\0"), "RST_STREAM frame of the wrong size"),
        (raw(4, 0, 0, b"\0"), "SETTINGS frame of the wrong size"),
        (raw(4, 0, 0, b"\0\4\x80\0\0\0"), "window of"),
        (raw(4, 0, 0, b"\0\5\0\0\0\0"), "frame size of 0"),
        (raw(5, 4, 1, bytes(4)), "pushed"),
        (raw(6, 0, 1, bytes(8)), "on a stream"),
        (raw(8, 0, 0, b"\x7f\xff\xff\xff"), "overfilled"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_rule_ends_the_connection(data, complaint):
    client = Client()
    client.answered()
    with pytest.raises(ProtocolError, match=complaint) as error:
        client.receive(data)
    assert client.sent()[-1].error_code == error.value.code
    assert not client.connection.has_room


@pytest.mark.parametrize(
    ("frames", "code", "complaint"),
    [
        ([raw(0, 0, 1, b"\1\0\0\0\1x")], "INTERNAL", "compressed"),
        ([raw(0, 0, 1, b"\0" + (MAX_MESSAGE_BYTES + 1).to_bytes(4))], "RESOURCE_EXHAUSTED", "over"),
        ([raw(0, 1, 1)], "INTERNAL", "without trailers"),
        ([raw(1, 4, 1)], "INTERNAL", "do not end"),
        ([raw(1, 5, 1)], "UNKNOWN", "no grpc-status"),
        ([raw(1, 5, 1, b"\0\x0bgrpc-status\x0299")], "UNKNOWN", ""),
        ([raw(0, 0, 1, b"\0\0"), raw(1, 5, 1, b"\0\x0bgrpc-status\x010")], "INTERNAL", "inside"),
        (
            [raw(0, 0, 1, message(b"ab")[:6]), raw(1, 5, 1, b"\0\x0bgrpc-status\x010")],
            "INTERNAL",
            "inside",
        ),
        ([raw(3, 0, 1, (7).to_bytes(4))], "UNAVAILABLE", "reset"),
        ([raw(7, 0, 0, bytes(8))], "UNAVAILABLE", "went away"),
    ],
)
def test_a_bad_answer_ends_its_call_and_is_not_sent_again(frames, code, complaint):
    client = Client()
    call = client.answered()
    client.receive(*frames)
    assert (call.messages, call.code.name) == ([], code)
    assert complaint in call.details
    assert not client.connection.calls
    assert not client.refused


def test_data_before_headers_ends_the_call():
    client = Client()
    call = client.open()
    client.receive(wire.DataFrame(1, message(b"early")))
    assert (call.messages, call.code) == ([], StatusCode.INTERNAL)


def test_a_short_call_is_one_write():
    client = Client()
    client.open(b"abc")
    assert len(client.writes) == 1
    headers, data = client.sent()
    assert (":path", "/test.Service/Method") in hpack.Decoder().decode(headers.data)
    assert (data.data, set(data.flags)) == (message(b"abc"), {"END_STREAM"})
    tokens = [wire.DataFrame(1, message(bytes(60)))] * 1000
    client.receive(client.headers(1, HEAD), *tokens, client.headers(1, OK, "END_STREAM"))
    assert not client.writes


def test_an_upload_follows_both_windows_and_changed_settings():
    def sizes():
        return [len(frame.data) for frame in client.sent() if isinstance(frame, wire.DataFrame)]

    client = Client({4: 100})
    client.open(bytes(100_000 - 5))
    assert sizes() == [100]
    client.receive(wire.SettingsFrame(settings={4: 40}), wire.WindowUpdateFrame(1, 60))
    assert sizes() == []
    client.receive(wire.WindowUpdateFrame(1, 35))
    assert sizes() == [35]
    client.receive(wire.SettingsFrame(settings={4: 1_000_000, 5: 40_000}))
    assert sizes() == [40_000, 25_400]
    client.receive(wire.WindowUpdateFrame(0, 1_000_000))
    assert sizes() == [100_000 - 65_535]


def test_an_early_answer_stops_the_upload():
    client = Client({4: 0})
    call = client.open()
    client.writes.clear()
    client.receive(client.headers(1, [*HEAD, ("grpc-status", "16")], "END_STREAM"))
    client.receive(wire.SettingsFrame(settings={4: 100}))
    assert call.code is StatusCode.UNAUTHENTICATED
    assert [type(frame) for frame in client.sent()] == [wire.RstStreamFrame, wire.SettingsFrame]


def test_the_window_opens_for_all_of_a_large_message():
    client = Client()
    call = client.answered()
    frames = data_frames(1, message(bytes(3_000_000)))
    client.receive(*frames[:8])
    (update,) = client.sent()
    assert update.stream_id == 1
    assert 0 <= update.window_increment - 3_000_000 < STREAM_WINDOW
    client.receive(*frames[8:])
    assert [len(each) for each in call.messages] == [3_000_000]


def test_padding_counts_against_the_window():
    client = Client()
    client.answered()
    client.receive(*[wire.DataFrame(1, b"", flags=["PADDED"], pad_length=255)] * 257)
    assert [frame.window_increment for frame in client.sent()] == [257 * 256]


def test_a_server_that_ignores_a_pause_loses_the_call():
    client = Client()
    call = client.answered()
    call.stream.pause()
    client.receive(*data_frames(1, message(bytes(1019)) * 1000))
    assert (len(call.messages) * 1024, call.code) == (STREAM_WINDOW, StatusCode.INTERNAL)
    assert [type(frame) for frame in client.sent()] == [wire.RstStreamFrame]


def test_a_reset_waits_until_the_server_has_answered_or_read_the_call():
    def sent():
        return [(type(frame), frame.stream_id) for frame in client.sent()]

    client, acknowledgement = Client({3: 4}), wire.SettingsFrame(flags=["ACK"])
    client.receive(acknowledgement)
    calls = [client.open() for _ in range(4)]
    client.writes.clear()
    for call in calls:
        call.stream.cancel()
    assert (sent(), client.connection.has_room) == ([(wire.SettingsFrame, 0)], False)
    client.receive(client.headers(3, HEAD), wire.RstStreamFrame(5))
    assert not sent()
    client.receive(wire.DataFrame(3, message(b"token")))
    assert sent() == [(wire.RstStreamFrame, 3)]
    client.receive(acknowledgement)
    assert sent() == [(wire.RstStreamFrame, 1), (wire.SettingsFrame, 0)]
    client.receive(acknowledgement)
    assert sent() == [(wire.RstStreamFrame, 7)]
    assert not any(call.closes for call in calls)


def test_frames_for_a_cancelled_call_still_count():
    client = Client()
    cancelled, other = client.answered(), client.answered()
    cancelled.stream.cancel()
    client.receive(wire.DataFrame(1, b""))  # Its reset goes now.
    client.writes.clear()
    size = CONNECTION_WINDOW // 32
    client.receive(wire.DataFrame(1, bytes(16_384)).serialize() * (size // 16_384))
    assert [(frame.stream_id, frame.window_increment) for frame in client.sent()] == [(0, size)]

    trailers = [("grpc-status", "5"), ("grpc-message", "second time, only an index")]
    client.receive(*(client.headers(each, trailers, "END_STREAM") for each in (1, 3)))
    assert other.closes == [(StatusCode.NOT_FOUND, "second time, only an index")]
    assert (cancelled.messages, cancelled.closes) == ([], [])


@settings(FUZZING, max_examples=100)
@given(
    st.lists(
        st.tuples(st.sampled_from([0, 5, 14]), st.sampled_from([None] * 4 + [0, 100, 4096])),
        min_size=10,
    )
)
def test_the_same_header_bytes_are_read_by_the_table_of_the_moment(answers):
    client = Client()
    for code, table_size in answers:
        if table_size not in (None, client.encoder.header_table_size):
            client.encoder.header_table_size = table_size
        call = client.open()
        trailers = [("grpc-status", str(code))]
        client.receive(client.headers(call.stream.stream_id, trailers, "END_STREAM"))
        assert call.code.value[0] == code
