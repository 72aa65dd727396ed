"""Reasoning and tool calls in the reply."""

import json
import random

import pytest

from tests.pipeline.dialects.chat.support import (
    CALL,
    TAGGED_CALL,
    TEMPLATE,
    THINKING,
    TOOLS,
    gist,
    prompt_for,
    reply_to,
    saying,
    tokenizer_of,
)
from tests.pipeline.model.formats.replies import TOOLS as SAMPLE_TOOLS
from tests.pipeline.model.formats.samples import CALLS, SAMPLES
from tests.pipeline.model.formats.templates import FAMILIES
from tests.support.clusters import CHAT, HELLO, control
from tests.support.replies import add_up_chat
from tests.support.simulators import Fault
from tests.support.tiny_model import write_tiny_model

FORECAST = [("forecast", '{"city": "Tromsø"}')]
EVERYTHING = f"<think>\nCold?\n</think>\n\nOne moment.\n{TAGGED_CALL}"


@pytest.mark.parametrize("fields", [{}, {"logprobs": True, "top_logprobs": 1}])
async def test_reasoning_content_and_calls(start, agent_model, layout, fields):
    cluster = await start(layout, model=agent_model)
    reply = await reply_to(cluster, f"{EVERYTHING}\n{TAGGED_CALL}", tools=TOOLS, **fields)
    assert reply == ("Cold?", "One moment.", FORECAST * 2, "tool_calls")


async def test_arguments_stream_as_they_are_generated(agent):
    body = {"messages": HELLO, "tools": TOOLS, **saying(agent, TAGGED_CALL, chunk_sizes=[1])}
    events = await agent.stream(CHAT, body)
    assert sum("tool_calls" in event["choices"][0]["delta"] for event in events) > 10


async def test_the_finish_reason_tells_the_truth(agent):
    length = len(tokenizer_of(agent).encode(TAGGED_CALL, add_special_tokens=False))
    cut = [("forecast", '{"city": "Tr')]
    assert (await reply_to(agent, TAGGED_CALL, tools=TOOLS, stop="oms"))[2:] == (cut, "stop")
    reply = await reply_to(agent, TAGGED_CALL + " and", tools=TOOLS, max_tokens=length)
    assert reply[2:] == (FORECAST, "length")
    assert await reply_to(agent, "<tool_call>no", tools=TOOLS) == (
        None,
        "<tool_call>no",
        [],
        "stop",
    )


async def test_a_call_in_a_thought_is_real_only_if_the_model_ends_its_turn(agent):
    text = f"<think>Hm. {TAGGED_CALL}"
    assert await reply_to(agent, text, tools=TOOLS) == ("Hm. ", "", FORECAST, "tool_calls")
    length = len(tokenizer_of(agent).encode(text, add_special_tokens=False))
    draft = (f"Hm. {TAGGED_CALL}", "", [])
    assert await reply_to(agent, text + "!", tools=TOOLS, max_tokens=length) == (*draft, "length")
    assert await reply_to(agent, text + "!", tools=TOOLS, stop="!") == (*draft, "stop")
    assert await reply_to(agent, text + "</think>", tools=TOOLS) == (*draft, "stop")
    reply = await reply_to(agent, text + "</think>No.", tools=TOOLS, separate_reasoning=False)
    assert reply == (None, text + "</think>No.", [], "stop")
    body = {"messages": HELLO, "tools": TOOLS, "max_tokens": length, **saying(agent, text + "!")}
    usage = (await agent.whole(CHAT, body))["usage"]
    assert usage["completion_tokens_details"]["reasoning_tokens"] == length


async def test_a_format_is_learned_and_its_special_tokens_are_kept(start, tmp_path, caplog):
    family, markers = FAMILIES["numbered list"], ["<muse>", "</muse>", "<|ACT|>", "<|DONE|>"]
    model = write_tiny_model(tmp_path, template=family.source, extra_special=markers)
    cluster = await start(model=model)
    reasoning, content, calls, reason = await reply_to(
        cluster, f"<muse>Cold?</muse>{family.written}", tools=TOOLS
    )
    assert (reasoning, content, reason) == ("Cold?", "", "tool_calls")
    assert [(tool, json.loads(arguments)) for tool, arguments in calls] == CALLS
    demanded = await reply_to(
        cluster, f"<muse>So.</muse>[{CALL}]", tools=TOOLS, tool_choice="required"
    )
    assert demanded == ("So.", "", FORECAST, "tool_calls")
    assert (await prompt_for(cluster, tools=TOOLS))[1] == ""
    assert "does not parse back" not in caplog.text

    cluster = await start(model=model, tool_call_parser="qwen3_xml", reasoning_parser="nemotron_3")
    assert "does not parse back: its call is not found" in caplog.text
    assert "does not parse back" in (await prompt_for(cluster, tools=TOOLS))[1]
    assert (await prompt_for(cluster))[1] == ""


async def test_only_the_special_tokens_of_formats_in_use_are_kept(agent):
    text = f"<think>a<|endoftext|>b</think>{TAGGED_CALL}"
    reasoning, content, calls, _ = await reply_to(agent, text, tools=TOOLS, tool_choice="none")
    assert (reasoning, calls) == ("ab", [])
    assert json.loads(content)["name"] == "forecast"
    assert await reply_to(agent, text, tools=TOOLS, separate_reasoning=False) == (
        None,
        "<think>ab</think>",
        FORECAST,
        "tool_calls",
    )


async def test_the_prompt_says_whether_the_reply_starts_as_reasoning(agent):
    def ids(text):
        return tokenizer_of(agent).encode(text, add_special_tokens=False)

    long_start = "<think>" + "one " * 100
    unfinished = [*HELLO, {"role": "assistant", "content": long_start}]
    for fields in (
        THINKING,
        {"input_ids": ids("<|im_start|>assistant\n<think>")},
        {"input_ids": ids("<|im_start|>assistant\n" + long_start)},
        {"messages": unfinished, "continue_final_message": True},
    ):
        reply = await reply_to(agent, f"Cold?</think>{TAGGED_CALL}", tools=TOOLS, **fields)
        assert reply == ("Cold?", "", FORECAST, "tool_calls")
    typed = [{"role": "user", "content": "<think>"}]
    assert await reply_to(agent, "Yes", messages=typed) == (None, "Yes", [], "stop")


async def test_content_beside_calls_is_null_except_for_trainers(agent):
    body = {"messages": HELLO, "tools": TOOLS, "n": 2, **saying(agent, TAGGED_CALL)}
    for fields, content in [({}, None), ({"return_meta_info": True}, ""), ({"input_ids": [5]}, "")]:
        messages = [c["message"] for c in (await agent.whole(CHAT, body | fields))["choices"]]
        assert [message["content"] for message in messages] == [content, content]
        assert len({message["tool_calls"][0]["id"] for message in messages}) == 2


async def test_ids_that_count_calls_go_on_from_the_history(start, agent_model):
    cluster = await start(model=agent_model, tool_call_parser="kimik2")
    earlier = {"role": "assistant", "tool_calls": [{"function": {"name": "forecast"}}]}
    says = saying(cluster, dict(SAMPLES)["kimi_k2"])
    reply = await cluster.whole(CHAT, {"messages": [*HELLO, earlier], "tools": TOOLS, **says})
    ids = [call["id"] for call in reply["choices"][0]["message"]["tool_calls"]]
    assert ids == ["functions.forecast:1", "functions.forecast_all:2"]


async def test_a_call_survives_its_worker(start, agent_model):
    cluster = await start(model=agent_model, count=2, policy="round_robin")
    opening, ending = TAGGED_CALL.split("oms")
    # A worker that takes over plays the script from its start, so the ending stands first.
    first_part = tokenizer_of(cluster).encode(f"{ending}\n{opening}oms", add_special_tokens=False)
    ending_ids = tokenizer_of(cluster).encode(ending, add_special_tokens=False)
    for worker in cluster.workers:
        worker.settings.faults = [Fault("fail", after_tokens=len(first_part))]
    body = {"messages": HELLO, "tools": TOOLS, "max_tokens": len(first_part) + len(ending_ids)}
    events = await cluster.stream(CHAT, body | control(script=first_part, chunk_sizes=[1]))
    assert gist(*add_up_chat(events))[2] == FORECAST
    assert [len(worker.requests) for worker in cluster.workers] == [1, 1]


@pytest.mark.parametrize(("name", "sample"), SAMPLES, ids=[name for name, _ in SAMPLES])
async def test_any_chunking_gives_one_reply_down_to_single_bytes(start, tmp_path, name, sample):
    model = write_tiny_model(tmp_path, template=TEMPLATE)
    cluster = await start(model=model, tool_call_parser=name)
    tokenizer, chance = tokenizer_of(cluster), random.Random(name)
    id_of_byte = {tokenizer.piece(i): i for i in range(tokenizer.size)}
    tools = [{"function": {"name": t.name, "parameters": t.parameters}} for t in SAMPLE_TOOLS]

    async def reply(data):
        script = [id_of_byte[bytes([byte])] for byte in data]
        body = {"messages": HELLO, "tools": tools}
        [whole] = (await cluster.whole(CHAT, body | control(script=script)))["choices"]
        for sizes in ([1], [chance.randint(1, 40) for _ in range(9)]):
            events = await cluster.stream(CHAT, body | control(script=script, chunk_sizes=sizes))
            assert gist(*add_up_chat(events)) == gist(whole), (data, sizes)
        return gist(whole)

    thought = "<|channel|>analysis<|message|>😀<|end|><|start|>assistant"
    data = ((thought if name == "gpt-oss" else "<think>😀</think>") + sample).encode()
    reasoning, content, calls, reason = await reply(data)
    assert (reasoning, content, reason) == ("😀", "", "tool_calls")
    assert [(tool, json.loads(arguments)) for tool, arguments in calls] == CALLS
    start_of_gap, end_of_gap = sorted(chance.sample(range(len(data)), 2))
    await reply(data[:start_of_gap] + chance.randbytes(2) + data[end_of_gap:])


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({}, ("one", "", [], "stop")),
        ({"stops_skip_reasoning": True}, ("one\ntwo", "red", [], "stop")),
    ],
)
async def test_a_stop_string_in_the_reasoning(start, agent_model, flags, expected):
    cluster = await start(model=agent_model, **flags)
    assert await reply_to(cluster, "<think>one\ntwo</think>\n\nred\nblue", stop="\n") == expected
