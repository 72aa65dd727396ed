"""Replies, events and errors, as the `anthropic` SDK reads them."""

import asyncio
import json

import anthropic
import pytest
from anthropic.types import Message

from tests.pipeline.dialects.anthropic.support import (
    ASK,
    COUNT,
    FORECAST,
    MESSAGES,
    events_of,
    sdk,
    user,
)
from tests.pipeline.dialects.chat.support import TAGGED_CALL, saying, tokenizer_of
from tests.support.scripted_worker import scripted_worker
from tests.support.simulators import Fault

THINKS = {"thinking": {"type": "adaptive"}}
OMITS = {"thinking": {"type": "adaptive", "display": "omitted"}}
TOOLS = {"tools": [FORECAST]}
TROMSO = ("forecast", {"city": "Tromsø"})


async def create(client, stream, **fields):
    if not stream:
        return await client.messages.create(**fields)
    async with client.messages.stream(**fields) as events:
        return await events.get_final_message()


def gist(message):
    Message.model_validate(message.to_dict())
    blocks = [
        (b.name, b.input) if b.type == "tool_use" else (b.type, getattr(b, b.type))
        for b in message.content
    ]
    return [*blocks, message.stop_sequence or message.stop_reason]


async def test_a_stream_adds_up_to_the_whole_reply(agent):
    cut = '<tool_call>\n{"name": "forecast", "arguments": {"days": 2, "city": "Tro'
    cut_length = len(tokenizer_of(agent).encode(cut, add_special_tokens=False))
    stops = {"stop_sequences": ["END"]}
    async with sdk(agent) as client:
        for script, fields, expected in [
            ('A "b"\nø', {}, [("text", 'A "b"\nø'), "end_turn"]),
            ("", {}, ["end_turn"]),
            ("Hm.</think>So.", THINKS, [("thinking", "Hm."), ("text", "So."), "end_turn"]),
            ("Hm.</think>So.", OMITS, [("thinking", ""), ("text", "So."), "end_turn"]),
            ("END?</think>AENDB", THINKS | stops, [("thinking", "END?"), ("text", "A"), "END"]),
            ("See." + TAGGED_CALL * 2, TOOLS, [("text", "See."), TROMSO, TROMSO, "tool_use"]),
            (
                cut + 'msø"}}',
                TOOLS | {"max_tokens": cut_length},
                [("forecast", {"days": 2}), "max_tokens"],
            ),
        ]:
            asked = ASK | fields | {"extra_body": saying(agent, script)}
            whole, streamed = [await create(client, stream, **asked) for stream in (False, True)]
            assert gist(whole) == gist(streamed) == expected
            assert whole.usage.output_tokens == streamed.usage.output_tokens > 0
            assert whole.usage.output_tokens_details == streamed.usage.output_tokens_details
            assert (whole.usage.output_tokens_details.thinking_tokens > 0) == ("thinking" in fields)


async def test_blocks_open_and_close_in_order(agent):
    script = saying(agent, "Hm.</think>So." + TAGGED_CALL)
    answer = await agent.post(MESSAGES, ASK | THINKS | TOOLS | script | {"stream": True})
    steps = [(e.get("index"), e.get("delta", {}).get("type", e["type"])) for e in events_of(answer)]
    deltas = [["thinking_delta", "signature_delta"], ["text_delta"], ["input_json_delta"]]
    blocks = [
        (index, step)
        for index, kinds in enumerate(deltas)
        for step in ("content_block_start", *kinds, "content_block_stop")
    ]
    ending = (None, "message_delta"), (None, "message_stop")
    assert list(dict.fromkeys(steps)) == [(None, "message_start"), *blocks, *ending]


@pytest.mark.parametrize("stream", [False, True])
async def test_the_sdk_runs_a_tool_loop_through_a_workers_death(start, agent_model, layout, stream):
    cluster = await start(layout, model=agent_model, count=2)
    messages, earlier, musing = list(ASK["messages"]), "", "Let me look that up. " * 4 + "Now."

    async def kill_the_busy_worker():
        for worker in cluster.workers:
            worker.settings.decode_step_seconds = 0.002
        before = {worker: worker.tokens_generated for worker in cluster.workers[-2:]}
        while not (busy := [w for w, count in before.items() if w.tokens_generated > count + 8]):
            await asyncio.sleep(0.001)
        await busy[0].stop()
        for worker in cluster.workers:
            worker.settings.decode_step_seconds = 0

    async with sdk(cluster) as client, asyncio.TaskGroup() as group:
        for turn, says in enumerate([TAGGED_CALL, TAGGED_CALL, "It is sunny."]):
            if turn == 1:
                group.create_task(kill_the_busy_worker())
            script = saying(cluster, f"{musing}</think>{says}")
            fields = ASK | OMITS | TOOLS | {"messages": messages, "extra_body": script}
            reply = await create(client, stream, **fields)
            ending = [TROMSO, "tool_use"] if turn < 2 else [("text", says), "end_turn"]
            assert gist(reply) == [("thinking", ""), *ending]
            prompt = max((last_prompt_of(cluster, w) for w in cluster.workers), key=len)
            assert prompt.startswith(earlier) and prompt.count("Sunny") == turn
            # A resumed prompt ends with the output so far, and the simulator's script starts anew.
            earlier = f"{prompt}{musing}</think>"
            calls = [block for block in reply.content if block.type == "tool_use"]
            results = [
                {"type": "tool_result", "tool_use_id": c.id, "content": "Sunny"} for c in calls
            ]
            messages += {"role": "assistant", "content": reply.content}, user(*results)
    assert await cluster.metric("tokenway_retries_total") >= 1


@pytest.mark.parametrize("stream", [False, True])
async def test_the_sdks_own_runner_goes_on_without_a_thread(agent, stream):
    @anthropic.beta_async_tool
    async def forecast(city: str) -> str:
        """The weather."""
        return f"Sun in {city}"

    script = saying(agent, "Hm.</think>" + TAGGED_CALL)
    fields = ASK | THINKS | {"tools": [forecast], "stream": stream, "extra_body": script}
    async with sdk(agent) as client:
        await client.beta.messages.tool_runner(**fields, max_iterations=3).until_done()
    prompt = last_prompt_of(agent, agent.worker)
    assert [prompt.count(words) for words in ("Hello", "Hm.", "Sun in Tromsø")] == [1, 2, 2]


def last_prompt_of(cluster, worker):
    ids = worker.requests[-1].tokenized.input_ids[:] if worker.requests else []
    return tokenizer_of(cluster).decode(ids, skip_special_tokens=False)


async def test_the_context_ends_a_long_output_and_refuses_a_long_prompt(start):
    cluster = await start(sim={"context_length": 64})
    reply = await cluster.whole(MESSAGES, ASK | {"max_tokens": 32_000, "ignore_eos": True})
    assert reply["stop_reason"] == "model_context_window_exceeded"
    assert 60 <= reply["usage"]["input_tokens"] + reply["usage"]["output_tokens"] <= 64
    long = ASK | {"system": "Many words. " * 30}
    count = (await cluster.whole(COUNT, long))["input_tokens"]
    [pool] = cluster.router.registry.pools.values()
    words = f"prompt is too long: {count} tokens > {pool.model.max_prompt_length} maximum"
    assert (await cluster.post(MESSAGES, long)).error["message"] == words


async def test_an_idle_stream_is_pinged_and_an_aborted_turn_is_paused(start):
    cluster = await start(sse_keepalive_secs=0.04)
    cluster.worker.settings.faults = [Fault("hang", after_tokens=2)]
    body = ASK | {"stream": True, "ignore_eos": True}
    async with cluster.session.post(cluster.url + MESSAGES, json=body) as response:
        await response.content.readuntil(b'event: ping\ndata: {"type":"ping"}\n\n')
        await cluster.whole("/abort_request", {"abort_all": True})
        assert '"stop_reason":"pause_turn"' in await response.text()


async def test_a_failure_in_a_stream_is_an_error_event(start):
    cluster = await start(disable_retries=True)
    cluster.worker.settings.faults = [Fault("fail", after_tokens=3, code="INTERNAL")]
    async with sdk(cluster) as client:
        with pytest.raises(anthropic.APIStatusError, match="simulated fault") as raised:
            await create(client, True, **ASK, extra_body={"ignore_eos": True})
    assert (raised.value.status_code, raised.value.body["error"]["type"]) == (200, "api_error")


@pytest.mark.parametrize("protocol", ["grpc", "http"])
async def test_the_routers_own_errors_have_anthropics_shape(start, protocol):
    cluster = await start(sim={"protocol": protocol}, api_key="k", max_payload_size=2000)

    async def error_of(path, body, key="k", method="POST"):
        answer = await cluster.call(method, path, body, headers={"X-Api-Key": key})
        assert (answer.json["type"], list(answer.error)[:2]) == ("error", ["type", "message"])
        return answer.status, answer.error["type"]

    for path in MESSAGES, COUNT:
        assert await error_of(path, ASK, key="j") == (401, "authentication_error")
        assert await error_of(path, ASK | {"system": "a" * 2000}) == (413, "request_too_large")
        assert await error_of(path, b"{") == (400, "invalid_request_error")
        assert await error_of(path, ASK | {"thread": {"id": "t"}}) == (400, "invalid_request_error")
        assert await error_of(path + "/", None, method="GET") == (405, "invalid_request_error")
    await cluster.call("DELETE", f"/workers/{cluster.worker.url}", headers={"X-Api-Key": "k"})
    assert await error_of(MESSAGES, ASK) == (503, "overloaded_error")


async def test_a_mixed_fleet_relays_what_only_an_http_worker_may_know(single):
    hosted = json.dumps(ASK | {"tools": [{"type": "web_search_20250305"}], "top_k": 0}).encode()
    [name] = single.router.registry.pools
    async with scripted_worker() as http:
        await single.whole("/workers", {"url": http.url, "model_id": name})
        for path in MESSAGES, COUNT:
            await single.whole(path, hosted)
        assert (http.bodies, single.worker.requests) == ([hosted] * 2, [])
        for _ in range(4):  # No HTTP worker would read this one.
            assert (await single.whole(MESSAGES, ASK | {"min_p": 0.5}))["type"] == "message"
        assert (len(http.bodies), len(single.worker.requests)) == (2, 4)


async def test_the_billing_line_does_not_part_a_relayed_agent_from_its_worker(start):
    cluster = await start(count=0)
    async with scripted_worker() as one, scripted_worker() as other:
        for worker in one, other:
            await cluster.whole("/workers", {"url": worker.url})
        for turn in range(12):
            system = f"x-anthropic-billing-header: cch={turn};\n" + "Work with care. " * 200
            await cluster.whole(MESSAGES, ASK | {"system": system})
    assert sorted([len(one.bodies), len(other.bodies)]) == [0, 12]
