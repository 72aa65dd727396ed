"""Version 1 of the peers' messages. Every release must pass this with the samples as they stand."""

import pytest
from msgspec import msgpack

from tokenway.peers import messages as m
from tokenway.peers.bus import MessageBus
from tokenway_pipeline.fleet import Role

TARGET = "grpc://w:1#0"
WORKER = {
    "stamp": 5,
    "url": "grpc://w:1/",
    "worker_type": "prefill",
    "bootstrap_port": 8998,
    "has_api_key": True,
    "api_key": "key",
}
EVENTS = [
    (["charged", TARGET, 1, 64], m.PrefillQueued(target=TARGET, number=1, tokens=64)),
    (["cached", TARGET, [7, 8]], m.PrefixCached(target=TARGET, blocks=[7, 8])),
    (["discharged", 1, True], m.PrefillEnded(number=1, at_first_token=True)),
    (["assigned", TARGET, b"digest", 2], m.KeyAssigned(target=TARGET, digest=b"digest", moves=2)),
]
SAMPLES = [
    ("Hello", {}, m.Hello()),
    ("Welcome", {"peers": {"a/only/": 1}}, m.Welcome({"a/only/": 1})),
    ("Alive", {}, m.Heartbeat()),
    ("Gone", {"peer": "a/only/"}, m.Gone("a/only/")),
    ("Reconnected", {"seconds_away": 6.5}, m.Reconnected(6.5)),
    ("Started", {"problem": "no port"}, m.Started("no port")),
    (
        "Question",
        {"number": 3, "name": "abort", "arguments": ["id"]},
        m.RpcRequest(3, m.Method.ABORT, ["id"]),
    ),
    ("Answer", {"number": 3, "value": 1}, m.RpcReply(3, 1)),
    (
        "Entries",
        {"workers": {"a": WORKER, "b": {"stamp": 6, "removed": True}}, "pause": [7, True]},
        m.StateUpdate(
            {
                "a": m.WorkerEntry(5, False, "grpc://w:1/", Role.PREFILL, 8998, True, "key"),
                "b": m.WorkerEntry(6, True),
            },
            (7, True),
        ),
    ),
    ("Checksum", {"value": 9}, m.Checksum(9)),
    (
        "News",
        {"events": [raw for raw, _ in EVENTS], "loads": {TARGET: [1, 64]}, "has_every_load": True},
        m.RoutingUpdate([event for _, event in EVENTS], {TARGET: (1, 64)}, True),
    ),
    (
        "Entries",
        {"pause": [9, False], "weight_versions": {"": "7"}},
        m.StateUpdate(pause=(9, False), weight_versions={"": "7"}),
    ),
    ("Reloaded", {"settings": b"\x80"}, m.Reloaded(b"\x80")),
    (
        "Estimates",
        {"target": TARGET, "blocks": {7: 0}, "queued_tokens": 64},
        m.Estimates(TARGET, {7: 0}, 64),
    ),
    (
        "Tenants",
        {"uses": {"chat": [2, 4096, 900, 12.5]}, "has_every_tenant": True},
        m.TenantReport({"chat": m.TenantUse(open=2, held=4096, spent=900, debt=12.5)}, True),
    ),
]
METHODS = (
    "abort abort_all settle resume forget_prefixes ledger reach routable teach ready is_cut_off "
    "own_metrics all_metrics interrupt continue report_tenants draining"
)


class RecordingLink(list):
    send = list.append

    def reaches(self, to):
        return True


@pytest.mark.parametrize(("kind", "body", "message"), SAMPLES, ids=[kind for kind, *_ in SAMPLES])
def test_a_message_is_read_and_written_as_in_version_1(kind, body, message):
    bus, link, heard = MessageBus("new/", "only"), RecordingLink(), []
    bus.links.append(link)
    bus.on(type(message), lambda *what: heard.append(what))
    envelope = {"sender": "old/only/", "to": "", "kind": kind, "body": body}
    bus.receive(msgpack.encode(envelope), link)
    assert heard == [("old/only/", message)]
    bus.send(message)
    assert link == [msgpack.encode(envelope | {"sender": "new/only/"})]


def test_every_message_has_a_sample_and_the_methods_keep_their_names():
    assert {type(message) for *_, message in SAMPLES} == set(m.Message.__subclasses__())
    assert set(METHODS.split()) <= set(m.Method)
