"""Requests that end early: stops, hang-ups, failed legs and slow readers."""

import asyncio
import json
import socket

import pytest

from tests.support.clusters import CHAT, HELLO, control, parse_events
from tests.support.simulators import until

ENDLESS = {"max_new_tokens": 8000}


async def send_raw(cluster, path, body, version="1.1", receive_buffer=None):
    sock = socket.socket()
    if receive_buffer:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
    sock.connect(("127.0.0.1", int(cluster.url.rpartition(":")[2])))
    reader, writer = await asyncio.open_connection(sock=sock)
    data = json.dumps(body).encode()
    head = f"POST {path} HTTP/{version}\r\nHost: test\r\nContent-Length: {len(data)}\r\n\r\n"
    writer.write(head.encode() + data)
    return reader, writer


@pytest.mark.parametrize("stream", [False, True])
async def test_a_stop_string_ends_the_request_on_the_worker(cluster, tokenizer, stream):
    script = tokenizer.encode("one STOP" + " two" * 2000, add_special_tokens=False)
    params = {**ENDLESS, "stop": "STOP", **control(script=script, step_seconds=0.01)}
    answer = await cluster.post(
        "/generate", {"text": "a", "stream": stream, "sampling_params": params}
    )
    assert (answer.events[-2] if stream else answer.json)["text"] == "one "
    await cluster.until_idle()
    if stream:  # Else the worker has stopped by itself.
        await until(lambda: cluster.worker.aborts == [cluster.worker.requests[0].request_id])
    assert cluster.worker.tokens_generated < 100


@pytest.mark.parametrize("stream", [False, True])
async def test_a_hang_up_stops_every_sample_on_every_worker(cluster, stream):
    params = {**ENDLESS, "n": 3, **control(step_seconds=0.02)}
    body = {"text": "a", "stream": stream, "sampling_params": params}
    _, writer = await send_raw(cluster, "/generate", body)
    await cluster.worker.until_running(3)
    assert (await cluster.get("/workers")).json["workers"][-1]["load"] == 3
    writer.close()
    await cluster.until_idle()
    assert await cluster.metric("tokenway_requests_total", status="499") == 1


async def test_a_hang_up_during_prefill_stops_both_legs(start, transport):
    cluster = await start("pair", grpc_transport=transport, sim={"prefill_tokens_per_second": 0.01})
    _, writer = await send_raw(cluster, CHAT, {"messages": HELLO})
    await until(lambda: all(worker.running for worker in cluster.workers))
    writer.close()
    await cluster.until_idle()


@pytest.mark.parametrize("kind", ["fail", "truncate"])
async def test_a_broken_stream_ends_with_an_error_and_no_finish_reason(cluster, layout, kind):
    fault = {"kind": kind, "after_tokens": 3, "role": "decode" if layout == "pair" else None}
    body = {"messages": HELLO, **control(fault=fault)}
    *events, last = (await cluster.post(CHAT, {**body, "stream": True})).events
    assert last["error"]["type"] == "server_error"
    assert {event["choices"][0]["finish_reason"] for event in events} == {None}
    assert (await cluster.post(CHAT, body)).status >= 502
    await cluster.until_idle()


@pytest.mark.parametrize("role", ["prefill", "decode"])
async def test_a_failed_leg_cancels_the_other(start, transport, role):
    cluster = await start("pair", grpc_transport=transport)
    fault = {"kind": "refuse", "code": "INTERNAL", "role": role}
    answer = await cluster.post(CHAT, {"messages": HELLO, **control(fault=fault)})
    assert (answer.status, "simulated fault" in answer.error["message"]) == (502, True)
    await cluster.until_idle()


async def test_a_failed_sample_cancels_the_rest_of_its_batch(cluster):
    params = [ENDLESS | control(step_seconds=0.02), control(fault={"kind": "refuse"})]
    answer = await cluster.post("/generate", {"text": ["a", "b"], "sampling_params": params})
    assert answer.status == 503
    await cluster.until_idle()


async def test_both_legs_get_the_same_bootstrap_and_each_sample_a_new_room(start):
    cluster = await start("pair")
    body = {"text": "a b", "return_logprob": True, "logprob_start_len": 0}
    await cluster.whole("/generate", {**body, "sampling_params": {"n": 4}})
    prefill, decode = cluster.workers

    def bootstraps(worker):
        params = [sent.disaggregated_params for sent in worker.requests]
        return {(p.bootstrap_host, p.bootstrap_port, p.bootstrap_room) for p in params}

    assert bootstraps(prefill) == bootstraps(decode)
    assert len(bootstraps(prefill)) == 4
    assert {entry[:2] for entry in bootstraps(decode)} == {("127.0.0.1", prefill.bootstrap_port)}
    assert {sent.logprob_start_len for sent in prefill.requests} == {0}
    assert {sent.logprob_start_len for sent in decode.requests} == {-1}


async def test_the_first_event_of_a_pair_has_the_prompts_logprobs(start):
    cluster = await start("pair")
    body = {"input_ids": [5, 6], "return_logprob": True, "logprob_start_len": 0}
    first, *_ = await cluster.stream("/generate", body)
    assert len(first["meta_info"]["input_token_logprobs"]) == 2


async def test_a_slow_reader_holds_back_only_its_own_stream(start, transport):
    cluster = await start(grpc_transport=transport)
    body = {"messages": HELLO, "stream": True, "max_tokens": 2000, "logprobs": True}
    reader, writer = await send_raw(cluster, CHAT, {**body, "top_logprobs": 128}, "1.0", 4096)
    await reader.readuntil(b"data: ")
    for _ in range(10):
        await cluster.whole(CHAT, {"messages": HELLO, "max_tokens": 50})
        await asyncio.sleep(0.02)
    assert (await cluster.get("/workers")).json["workers"][0]["load"] == 1

    rest = await reader.read()
    writer.close()
    assert rest.count(b'"top_logprobs"') == 2000
    assert rest.endswith(b"data: [DONE]\n\n")


async def test_a_stream_over_http_1_0_is_not_chunked(single):
    body = {"messages": HELLO, "stream": True, "max_tokens": 2}
    reader, writer = await send_raw(single, CHAT, body, "1.0")
    _, _, text = (await reader.read()).decode().partition("\r\n\r\n")
    writer.close()
    assert len(parse_events(text)) == 5


async def test_a_connection_is_used_again_after_a_stream(single):
    body = {"messages": HELLO, "stream": True, "max_tokens": 1}
    reader, writer = await send_raw(single, CHAT, body)
    await reader.readuntil(b"\r\n0\r\n\r\n")
    writer.write(b"GET /health HTTP/1.1\r\nHost: test\r\n\r\n")
    assert await reader.readline() == b"HTTP/1.1 200 OK\r\n"
    writer.close()
