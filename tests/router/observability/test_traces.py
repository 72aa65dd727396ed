"""Traces, as a collector on loopback receives them."""

import asyncio
import sys

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from tests.support.clusters import control, open_cluster
from tests.support.simulators import Fault
from tokenway.config import RouterConfig
from tokenway.config.options import ConfigError

TRACE, PARENT = "0123456789abcdef" * 2, "fedcba9876543210"
CONTEXT = {"traceparent": f"00-{TRACE}-{PARENT}-01", "tracestate": "trainer=step:7"}
BODY = {"text": "secret prompt", "sampling_params": {"max_new_tokens": 8}}
STAGES = ["building", "dispatch", "processing", "selection"]
each_way = pytest.mark.parametrize(
    ("protocol", "transport"), [("grpc", "http2"), ("grpc", "grpcio"), ("http", "http2")]
)


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans = []
        self.services = set()

    async def Export(self, request, context):
        for batch in request.resource_spans:
            self.services.add(attributes(batch.resource)["service.name"].string_value)
            self.spans += [span for scope in batch.scope_spans for span in scope.spans]
        return trace_service_pb2.ExportTraceServiceResponse()

    def children(self, span_id):
        found = [span for span in self.spans if span.parent_span_id == span_id]
        return sorted(found, key=lambda span: (span.name, span.start_time_unix_nano))


def attributes(owner):
    return {pair.key: pair.value for pair in owner.attributes}


def context_at(worker):
    headers = worker.headers[-1].items()
    return [(name.lower(), value) for name, value in headers if name.lower() in CONTEXT]


@pytest.fixture
async def collector():
    collector, server = Collector(), grpc.aio.server()
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(collector, server)
    collector.address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    await server.start()
    yield collector
    await server.stop(None)


@pytest.fixture
def traced(tiny_model, collector):
    """The collector has every span once the router has stopped."""

    def open_traced(layout="single", **flags):
        flags |= {"enable_trace": True, "otlp_traces_endpoint": collector.address}
        return open_cluster(tiny_model, layout, **flags)

    return open_traced


@each_way
async def test_a_trace_runs_from_client_to_workers(traced, collector, protocol, transport):
    async with traced("pair", sim={"protocol": protocol}, grpc_transport=transport) as cluster:
        headers = {name.title(): value for name, value in CONTEXT.items()}
        answer = await cluster.post("/generate", BODY, headers=headers)

    [request] = collector.children(bytes.fromhex(PARENT))
    assert (request.name, collector.services) == ("/generate", {"tokenway"})
    assert attributes(request)["tokenway.request_id"].string_value == answer.headers["X-Request-Id"]
    assert attributes(request)["tokenway.tenant"].string_value == "default"
    attempt, preparation = collector.children(request.span_id)
    assert (attempt.name, preparation.name) == ("attempt", "preparation")
    assert [span.name for span in collector.children(attempt.span_id)] == STAGES
    urls = attributes(attempt)["tokenway.workers"].array_value.values
    assert [url.string_value for url in urls] == [worker.url for worker in cluster.workers]
    passed_on = {**CONTEXT, "traceparent": f"00-{TRACE}-{attempt.span_id.hex()}-01"}
    for worker in cluster.workers:
        assert sorted(context_at(worker)) == sorted(passed_on.items())
    assert {span.trace_id.hex() for span in collector.spans} == {TRACE}
    assert "secret" not in str(collector.spans)


async def test_each_attempt_has_its_stages(traced, collector, monkeypatch):
    monkeypatch.setenv("OTEL_SERVICE_NAME", "rollouts")
    async with traced(count=2, policy="round_robin", retry_initial_backoff_ms=1) as cluster:
        for worker in cluster.workers:
            worker.settings.faults = [Fault("fail", after_tokens=5, message="secret prompt")]
        await cluster.stream("/generate", BODY)

    [request] = collector.children(b"")
    failed, resumed, _ = collector.children(request.span_id)
    assert [span.status.code for span in (failed, resumed, request)] == [2, 0, 0]
    for attempt in (failed, resumed):
        assert [span.name for span in collector.children(attempt.span_id)] == STAGES
    assert [event.name for event in request.events] == ["first token", "resume"]
    assert collector.services == {"rollouts"}
    assert "secret" not in str(collector.spans)


async def test_a_hang_up_ends_its_spans_and_an_unsampled_trace_has_none(traced, collector):
    async with traced() as cluster:
        await cluster.whole("/generate", BODY, headers={"traceparent": f"00-{TRACE}-{PARENT}-00"})
        stuck = {**BODY, "sampling_params": control(fault={"kind": "hang"})}
        asking = asyncio.create_task(cluster.post("/generate", stuck))
        await cluster.worker.until_running()
        asking.cancel()
        await cluster.until_idle()

    [request] = collector.children(b"")
    assert attributes(request)["http.response.status_code"].int_value == 499
    names = {"/generate", "preparation", "attempt", "selection", "building", "dispatch"}
    assert sorted(span.name for span in collector.spans) == sorted(names)


@each_way
async def test_without_tracing_the_clients_context_reaches_the_worker(start, protocol, transport):
    cluster = await start(sim={"protocol": protocol}, grpc_transport=transport)
    await cluster.whole("/generate", BODY, headers=CONTEXT)
    assert sorted(context_at(cluster.worker)) == sorted(CONTEXT.items())
    await cluster.whole("/generate", BODY)
    assert context_at(cluster.worker) == []


async def test_a_malformed_context_fails_no_request(start, transport):
    cluster = await start(grpc_transport=transport)
    for parent in ("", "é", f"00-{'0' * 32}-{PARENT}-01", f"00-{TRACE}-{PARENT}"):
        await cluster.whole("/generate", BODY, headers={**CONTEXT, "traceparent": parent})
        assert context_at(cluster.worker) == []
    await cluster.whole("/generate", BODY, headers={**CONTEXT, "tracestate": "a=é"})
    assert context_at(cluster.worker) == [("traceparent", CONTEXT["traceparent"])]


@pytest.mark.parametrize("endpoint", ["", "a:b", "a:0", "ftp://a", "http://a:1/v1/traces", "u@a:1"])
def test_a_wrong_endpoint_is_named(endpoint):
    with pytest.raises(ConfigError, match="--otlp-traces-endpoint must be"):
        RouterConfig(enable_trace=True, otlp_traces_endpoint=endpoint).check()


async def test_a_missing_extra_is_named(monkeypatch, traced):
    monkeypatch.setitem(sys.modules, "opentelemetry.sdk.trace", None)
    with pytest.raises(ConfigError, match=r"--enable-trace needs .*\[tracing\]"):
        async with traced(count=0):
            pass
