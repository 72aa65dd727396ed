"""Random conversations on several streams, whole and damaged, cut anywhere."""

from grpc import StatusCode
from hyperframe import frame as wire

from tests.router.backends.transports.http2.test_connection import (
    HEAD,
    OK,
    Client,
    message,
    raw,
    serialized,
)
from tests.support.fuzzing import cut, damage, fuzz
from tokenway.backends.transports.http2.frames import ProtocolError

ASIDES = [
    wire.PingFrame(opaque_data=b"12345678"),
    wire.WindowUpdateFrame(0, 1000),
    wire.WindowUpdateFrame(1, 1000),
    wire.SettingsFrame(settings={3: 100, 4: 70_000}),
    wire.PriorityFrame(1),
    raw(0xEE, 0xFF, 1, b"unknown"),
]


def padding(random):
    return random.choice([{"flags": []}] * 3 + [{"flags": ["PADDED"], "pad_length": 5}])


def header_frames(stream_id, block, random, *flags):
    first, *rest = cut(block, random, most=2)
    frames = [wire.HeadersFrame(stream_id, first, **padding(random))]
    frames += [wire.ContinuationFrame(stream_id, piece) for piece in rest]
    for flag in flags:
        frames[0].flags.add(flag)
    frames[-1].flags.add("END_HEADERS")
    return frames


def conversation(answers, random):
    """The server's bytes, with the streams' frames mixed."""
    encoder, frames, steps = Client().encoder, [], {}
    for index, bodies in enumerate(answers):
        messages = [message(body) for body in bodies]
        pieces = random.choice([messages, cut(b"".join(messages), random)])
        steps[2 * index + 1] = [HEAD, *pieces, [*OK, ("grpc-message", str(index))]]
    while steps:
        stream_id = random.choice(list(steps))
        step = steps[stream_id].pop(0)
        if isinstance(step, bytes):
            frames.append(wire.DataFrame(stream_id, step, **padding(random)))
        else:
            block = encoder.encode(step, huffman=random.random() < 0.5)
            ends = [] if steps[stream_id] else ["END_STREAM"]
            frames += header_frames(stream_id, block, random, *ends)
        if not steps[stream_id]:
            del steps[stream_id]
        frames += random.choices(ASIDES, k=random.random() < 0.2)
    return serialized(frames)


def hear(pieces, cancels):
    """Call i is cancelled from inside its listener at message `cancels[i]`. At 0, before any."""
    client = Client()
    calls = [client.open() for _ in cancels]
    for call, count in zip(calls, cancels, strict=True):

        def on_message(body, call=call, count=count, record=call.on_message):
            record(body)
            if len(call.messages) == count:
                call.stream.cancel()

        call.on_message = on_message
        if count == 0:
            call.stream.cancel()
    try:
        for piece in pieces:
            client.receive(piece)
    except ProtocolError:
        assert isinstance(client.sent()[-1], wire.GoAwayFrame)
    client.connection.end_calls("lost")
    client.sent()  # All that it wrote is HTTP/2.
    assert not client.connection.calls
    for call, count in zip(calls, cancels, strict=True):
        endings = len(call.closes) + client.refused.count(call) + (len(call.messages) == count)
        assert (endings, call.messages_after_close) == (1, 0)
    return [(call.messages, call.closes) for call in calls]


def test_fuzz_the_reader():
    def check(random):
        answers = [
            [
                random.randbytes(random.choice([0, 1, 5, 60, 300]))
                for _ in range(random.randrange(5))
            ]
            for _ in range(random.randint(1, 4))
        ]
        cancels = [random.choice([None, None, None, 0, 1, 2]) for _ in answers]
        data = conversation(answers, random)
        for index, (messages, closes) in enumerate(hear(cut(data, random), cancels)):
            assert messages == answers[index][: cancels[index]]
            is_cancelled = len(messages) == cancels[index]
            assert closes == ([] if is_cancelled else [(StatusCode.OK, str(index))])
        for _ in range(4):
            damaged = damage(data, random)
            assert hear(cut(damaged, random), cancels) == hear([damaged], cancels)

    fuzz(check, rounds=300)
