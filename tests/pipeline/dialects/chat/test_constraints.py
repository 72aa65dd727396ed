"""What the worker is asked to enforce, and how the constrained reply is read."""

import json

import pytest

from tests.pipeline.dialects.chat.support import (
    CALL,
    SCHEMA,
    TAGGED_CALL,
    THINKING,
    TOOLS,
    last_prompt,
    prompt_for,
    reply_to,
    report,
    saying,
)
from tests.support.clusters import CHAT, HELLO

FORECAST = [("forecast", '{"city": "Tromsø"}')]
NAMED = {"type": "function", "function": {"name": "forecast"}}
NO_THINKING = {"reasoning_effort": "none"}
BACKWARDS = {"type": "object", "properties": {"z": {"type": "integer"}, "a": {"type": "integer"}}}
FORMAT = {"response_format": {"type": "json_schema", "json_schema": {"schema": BACKWARDS}}}


def sent(cluster):
    request = cluster.worker.requests[-1]
    kind = request.sampling_params.WhichOneof("constraint")
    return kind, kind and getattr(request.sampling_params, kind), request.require_reasoning


async def test_a_demanded_call_comes_as_plain_json(agent):
    for choice, text in [("required", f"[{CALL}]"), (NAMED, CALL)]:
        reply = await reply_to(agent, text, tools=TOOLS, tool_choice=choice, **NO_THINKING)
        assert reply == (None, "", FORECAST, "tool_calls")
        kind, schema, _ = sent(agent)
        assert (kind, json.loads(schema)["$defs"]["tool0"]) == ("json_schema", SCHEMA)
        assert ("forecast_all" in schema) == (choice == "required")


async def test_auto_is_constrained_only_to_keep_a_promise(agent):
    await prompt_for(agent, tools=TOOLS)
    assert sent(agent)[0] is None
    reply = await reply_to(agent, TAGGED_CALL, tools=TOOLS, parallel_tool_calls=False)
    assert reply[2] == FORECAST
    assert "forecast" in sent(agent)[1]


@pytest.mark.parametrize(
    ("server_args", "kind", "deferred"),
    [
        ({}, "structural_tag", False),
        ({"grammar_backend": "llguidance"}, "ebnf_grammar", False),
        ({"constrained_decoding_start": "after_reasoning"}, "json_schema", True),
    ],
)
async def test_reasoning_has_room_before_the_answer(agent, server_args, kind, deferred):
    report(agent, **server_args)
    reply = await reply_to(agent, 'Hm.</think>{"z": 1}', **FORMAT, **THINKING)
    assert reply == ("Hm.", '{"z": 1}', [], "stop")
    assert sent(agent)[::2] == (kind, deferred)
    assert json.dumps(BACKWARDS) in sent(agent)[1]


async def test_a_grammar_that_the_worker_cannot_read_is_refused(agent):
    report(agent, grammar_backend="outlines")
    answer = await agent.post(CHAT, {"messages": HELLO, **FORMAT, **THINKING})
    assert answer.status == 400
    assert "response_format" in answer.error["param"] and "xgrammar" in answer.error["message"]


async def test_tools_stay_callable_beside_a_response_format(agent):
    fields = {"tools": TOOLS, **FORMAT, **NO_THINKING}
    assert (await reply_to(agent, TAGGED_CALL, **fields))[2] == FORECAST
    assert await reply_to(agent, '{"z": 1}', **fields) == (None, '{"z": 1}', [], "stop")
    assert "forecast" in sent(agent)[1] and json.dumps(BACKWARDS) in sent(agent)[1]
    _, warnings = await prompt_for(agent, tools=TOOLS, ebnf='root ::= "a"', **NO_THINKING)
    assert warnings.startswith("tools: none can be called")


async def test_conflicts_are_refused(agent):
    for fields, names in [
        ({"regex": "a", **FORMAT}, ("regex", "response_format")),
        ({"tool_choice": "required", **FORMAT}, ("response_format", "tool_choice")),
        ({"tool_choice": NAMED, "ebnf": 'root ::= "a"'}, ("ebnf", "tool_choice")),
        ({"parallel_tool_calls": False, "structural_tag": "{}"}, ("structural_tag", "parallel")),
        ({"json_schema": "{"}, ("json_schema", "not valid JSON")),
    ]:
        answer = await agent.post(CHAT, {"messages": HELLO, "tools": TOOLS, **fields})
        assert answer.status == 400
        assert all(name in answer.error["message"] for name in names)


def allowing(mode, *names):
    tools = [{"type": "function", "function": {"name": name}} for name in names]
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}


@pytest.mark.parametrize(("mode", "says"), [("auto", TAGGED_CALL), ("required", f"[{CALL}]")])
async def test_allowed_tools_narrow_the_grammar_and_leave_the_prompt(agent, mode, says):
    usual, _ = await prompt_for(agent, tools=TOOLS)
    choice = allowing(mode, "forecast")
    _, _, [(name, _)], ending = await reply_to(agent, says, tools=TOOLS, tool_choice=choice)
    assert (name, ending, last_prompt(agent)) == ("forecast", "tool_calls", usual)
    grammar = agent.worker.requests[-1].sampling_params.structural_tag
    assert "forecast" in grammar
    assert "forecast_all" not in grammar


async def test_a_tool_that_is_not_allowed_is_never_called(agent):
    body = {"messages": HELLO, "tools": TOOLS, **saying(agent, TAGGED_CALL, chunk_sizes=[1])}
    body["tool_choice"] = allowing("auto", "forecast_all")
    assert (await agent.post(CHAT, body)).error["code"] == "tool_not_allowed"
    streamed = await agent.post(CHAT, body | {"stream": True})
    assert streamed.events[-1]["error"]["code"] == "tool_not_allowed"
    assert "tool_calls" not in streamed.text
    await agent.until_idle()

    for choice, field in (
        (allowing("auto", "other"), ".tools[0]"),
        (allowing("required"), ".tools"),
        (allowing("any", "forecast"), ".mode"),
        ({"type": "allowed_tools"}, ""),
    ):
        answer = await agent.post(CHAT, body | {"tool_choice": choice})
        assert (answer.status, answer.error["param"]) == (400, f"tool_choice.allowed_tools{field}")
