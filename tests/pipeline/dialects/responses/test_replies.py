"""What the model writes, as items and as events."""

import asyncio
import json

import openai
import pydantic
import pytest

from tests.pipeline.dialects.chat.support import CALL, TAGGED_CALL, saying, tokenizer_of
from tests.pipeline.dialects.responses.support import (
    FORECAST,
    RESPONSES,
    add_up,
    gist,
    read_events,
    respond,
    stream,
)
from tests.support.clusters import CHAT, HELLO, control
from tests.support.simulators import Fault, until
from tests.support.tiny_model import write_tiny_model
from tokenway_worker.engines.simulator.engine import Simulator

TROMSO = ("function_call", "forecast", '{"city": "Tromsø"}')
MUSING = "Let me look that up. " * 3


def sdk(cluster):
    return openai.AsyncOpenAI(base_url=f"{cluster.url}/v1", api_key="-", max_retries=0)


async def test_each_kind_of_output_is_an_item(agent):
    text = f"<think>Hm 100%</think>\n\nSo %d é{TAGGED_CALL}\n{TAGGED_CALL}Done"
    for sizes in [1], [3, 7], [500]:
        response = await respond(agent, text, sizes, tools=[FORECAST])
        thought, said = ("reasoning", "Hm 100%"), ("message", "So %d é")
        assert gist(response) == [thought, said, TROMSO, TROMSO, ("message", "Done")]
    assert len({item["id"] for item in response["output"]}) == 5
    assert {item["status"] for item in response["output"]} == {response["status"]} == {"completed"}

    chat = await agent.whole(CHAT, {"messages": HELLO, **saying(agent, "<think>a b</think>c")})
    usage = (await respond(agent, "<think>a b</think>c"))["usage"]
    assert usage["total_tokens"] == chat["usage"]["total_tokens"]
    assert usage["output_tokens_details"]["reasoning_tokens"] == usage["output_tokens"] - 2
    again = await respond(agent, "a", input="one two " * 40)
    assert again["usage"]["input_tokens_details"]["cached_tokens"] >= 80
    assert gist(await respond(agent, "")) == [("message", "")]


async def test_a_limit_leaves_the_last_item_incomplete(agent):
    for text, most, items in (
        ("one two three", 2, [("message", "one two")]),
        ("<think>one two three", 3, [("reasoning", "one two")]),
        (f"So{TAGGED_CALL}", 48, [("message", "So"), (*TROMSO[:2], '{"city": "Trom')]),
        ("one", 0, []),
    ):
        response = await respond(agent, text, tools=[FORECAST], max_output_tokens=most)
        assert (gist(response), response["status"]) == (items, "incomplete")
        assert response["incomplete_details"] == {"reason": "max_output_tokens"}
        assert all(item["status"] == "incomplete" for item in response["output"][-1:])


async def test_logprobs_are_those_of_the_messages_own_tokens(agent):
    text = f"<think>t think</think>\n\nt Hello 😀{TAGGED_CALL}"
    fields = {"tools": [FORECAST], "top_logprobs": 2}
    for sizes in [1], [4]:
        response = await respond(agent, text, sizes, **fields)
    scored = response["output"][1]["content"][0]["logprobs"]
    assert bytes(byte for entry in scored for byte in entry["bytes"]).decode() == "t Hello 😀"

    function = {key: value for key, value in FORECAST.items() if key != "type"}
    fields = {"tools": [{"type": "function", "function": function}], "top_logprobs": 2}
    chat = await agent.whole(
        CHAT, {"messages": HELLO, "logprobs": True, **fields, **saying(agent, text)}
    )
    start = len(tokenizer_of(agent).encode(text.split("t Hello")[0], add_special_tokens=False))
    assert scored == chat["choices"][0]["logprobs"]["content"][start : start + len(scored)]


async def test_a_response_shows_the_sampling_that_the_worker_got(start, tmp_path):
    (write_tiny_model(tmp_path) / "generation_config.json").write_text('{"top_p": 0.5}')
    cluster = await start(model=tmp_path)
    response = await respond(cluster, "a", temperature=0.25, top_k=3)
    sent = cluster.worker.requests[-1].sampling_params
    assert (response["temperature"], response["top_p"]) == (sent.temperature, sent.top_p)
    assert (sent.temperature, sent.top_p, sent.top_k) == (0.25, 0.5, 3)


async def test_a_failure_ends_the_stream_with_what_there_was(start):
    cluster = await start(retry_max_retries=1, disable_circuit_breaker=True)
    body = {
        "input": "Hello",
        **saying(cluster, "one two three", fault={"kind": "fail", "after_tokens": 2}),
    }
    *events, error, failed = await stream(cluster, body)
    response = add_up([*events, failed])
    assert (gist(response), response["status"]) == ([("message", "one two")], "failed")
    assert (error["error"]["code"], response["error"]["code"]) == ("worker_failed", "server_error")
    assert (await cluster.get(f"{RESPONSES}/{response['id']}")).status == 404
    async with sdk(cluster) as client:
        with pytest.raises(openai.APIError, match="simulated fault"):
            async for _ in await client.responses.create(stream=True, extra_body=body):
                pass

    body = {"input": "Hello", "stream": True, **control(fault={"kind": "refuse"})}
    assert (await cluster.post(RESPONSES, body)).status == 503


async def test_a_stream_that_was_only_kept_alive_fails_in_order(start):
    cluster = await start(
        sse_keepalive_secs=0.02, first_token_timeout_secs=0.2, retry_max_retries=1
    )
    events = await stream(cluster, {"input": "Hello", **control(fault={"kind": "hang"})})
    kinds = ["response.created", "response.in_progress", "error", "response.failed"]
    assert [event["type"] for event in events] == kinds


async def test_an_abort_by_its_id_leaves_it_incomplete(single):
    body = {"input": "Hello", "stream": True, **control(fault={"kind": "hang", "after_tokens": 2})}
    async with single.session.post(single.url + RESPONSES, json=body) as reply:
        text = (await reply.content.readuntil(b"\n\n")).decode()
        created = json.loads(text.partition("data: ")[2])
        await single.whole("/abort_request", {"rid": created["response"]["id"]})
        response = add_up(read_events(text + (await reply.content.read()).decode()))
    assert response["incomplete_details"] == {"reason": "aborted"}


@pytest.fixture
def scripts_resume(monkeypatch):
    """A simulator that takes over in the middle of its script goes on from there."""
    admit = Simulator.admit

    def resuming(self, generation):
        controls, prompt = generation.job.custom_params["simulator"], generation.job.prompt
        script = controls["script"]
        done = max(n for n in range(len(script)) if prompt[len(prompt) - n :] == script[:n])
        controls["script"] = script[done:]
        return admit(self, generation)

    monkeypatch.setattr(Simulator, "admit", resuming)


@pytest.mark.usefixtures("scripts_resume")
@pytest.mark.parametrize("is_streamed", [False, True])
async def test_the_sdk_runs_a_tool_loop_through_a_workers_death(
    start, agent_model, layout, is_streamed
):
    cluster = await start(layout, model=agent_model, count=2, retry_initial_backoff_ms=1)
    decoders = cluster.workers[-2:]

    async def kill_in_the_middle_of_the_call(says):
        ids = tokenizer_of(cluster).encode(says, add_special_tokens=False)
        before = sum(worker.tokens_generated for worker in decoders)
        for worker in decoders:
            worker.settings.faults = [Fault("hang", after_tokens=len(ids) - 8)]
        await until(lambda: sum(w.tokens_generated for w in decoders) >= before + len(ids) - 9)
        await asyncio.sleep(0.05)  # Its tokens reach the router.
        [busy] = [worker for worker in decoders if worker.running]
        for worker in decoders:
            worker.settings.faults = []
        await busy.stop()

    async def create(client, **fields):
        if not is_streamed:
            return await client.responses.create(**fields)
        async with client.responses.stream(**fields) as events:
            return await events.get_final_response()

    # It sends the whole history in the second turn, and only what is new in the third.
    history, new, counts = [{"role": "user", "content": "Weather?"}], [], []
    async with sdk(cluster) as client, asyncio.TaskGroup() as group:
        response = None
        for turn, ending in enumerate([TAGGED_CALL, TAGGED_CALL, "It is sunny."]):
            says = f"<think>{MUSING}{turn}</think>{ending}"
            if turn == 1:
                group.create_task(kill_in_the_middle_of_the_call(says))
            given = (
                {"input": new, "previous_response_id": response.id}
                if turn == 2
                else {"input": history}
            )
            fields = {"model": "any", "tools": [FORECAST], "extra_body": saying(cluster, says)}
            response = await create(client, **given, **fields)
            last = TROMSO if turn < 2 else ("message", ending)
            assert gist(response.to_dict()) == [("reasoning", f"{MUSING}{turn}"), last]
            counts.append(response.usage.input_tokens)
            new = [
                {"type": "function_call_output", "call_id": item.call_id, "output": "Sunny"}
                for item in response.output
                if item.type == "function_call"
            ]
            history += [*response.output, *new]
    assert counts[2] - counts[1] == counts[1] - counts[0] > len(CALL) / 2
    assert await cluster.metric("tokenway_retries_total", kind="resume") == 1


async def test_the_sdk_parses_a_formatted_answer(agent):
    class Report(pydantic.BaseModel):
        sky: str

    async with sdk(agent) as client:
        script = saying(agent, '{"sky": "snow"}')
        response = await client.responses.parse(input="Sky?", text_format=Report, extra_body=script)
    assert response.output_parsed == Report(sky="snow")
    assert '"sky"' in agent.worker.requests[-1].sampling_params.structural_tag
