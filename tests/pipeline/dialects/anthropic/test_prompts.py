"""What a request puts before the model, and what it is told of the rest."""

import pytest

from tests.pipeline.dialects.anthropic.support import (
    ASK,
    COUNT,
    FORECAST,
    MESSAGES,
    assistant,
    text,
    user,
)
from tests.pipeline.dialects.chat.support import SCHEMA, WARNING, last_prompt, prompt_for, saying

CACHED = {"cache_control": {"type": "ephemeral"}}
BILLING = "x-anthropic-billing-header: cc_version=2; cch={};"
FUNCTION = {"name": "forecast", "description": "The weather.", "parameters": SCHEMA}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}


def call(number):
    return {"type": "tool_use", "id": f"c{number}", "name": "forecast", "input": {"days": number}}


def chat_call(number):
    return {"id": f"c{number}", "function": {"name": "forecast", "arguments": {"days": number}}}


def result(number, content, **fields):
    return {"type": "tool_result", "tool_use_id": f"c{number}", "content": content, **fields}


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


def thought(words, signature="x"):
    return {"type": "thinking", "thinking": words, "signature": signature}


def usage_total(usage):
    return sum(count for name, count in usage.items() if name.endswith("input_tokens"))


HI = said("user", "Hi")
DOCUMENT = {"type": "document", "title": "Notes", "source": {"type": "text", "data": "Rain."}}
FOUND = {"type": "search_result", "title": "Sky", "source": "wiki", "content": [text("Blue.")]}
# Each request, and the same one in chat.
TWINS = [
    ({"system": "Be brief.", "messages": [HI]}, {"messages": [said("system", "Be brief."), HI]}),
    (
        {"system": [text(BILLING.format(1)), text("A", **CACHED), text("B")], "messages": [HI]},
        {"messages": [said("system", [text("A"), text("B")]), HI]},
    ),
    ({"system": BILLING.format(2), "messages": [user(text("Hi", **CACHED))]}, {"messages": [HI]}),
    (
        {
            "tools": [FORECAST | CACHED],
            "messages": [
                HI,
                assistant(thought("Two days."), text("Wait."), call(1)),
                assistant(call(2)),
                user(text("Go on."), result(1, "Sun"), result(2, [text("No")], is_error=True)),
                said("system", [text("Mind the time.")]),
            ],
        },
        {
            "tools": [{"type": "function", "function": FUNCTION}],
            "messages": [
                HI,
                said(
                    "assistant",
                    "Wait.",
                    reasoning_content="Two days.",
                    tool_calls=[chat_call(1), chat_call(2)],
                ),
                said("tool", "Sun", tool_call_id="c1"),
                said("tool", "Error: No", tool_call_id="c2"),
                said("user", "Go on."),
                said("system", "Mind the time."),
            ],
        },
    ),
    (
        {"messages": [HI, said("assistant", "Well,")]},
        {"messages": [HI, said("assistant", "Well,")], "continue_final_message": True},
    ),
    ({"messages": [HI, said("assistant", "")]}, {"messages": [HI]}),
    *(
        ({"messages": [HI], "thinking": {"type": kind}}, {"messages": [HI], "enable_thinking": on})
        for kind, on in [("adaptive", True), ("disabled", False)]
    ),
    ({"messages": [HI], "tools": [FORECAST], "tool_choice": {"type": "none"}}, {"messages": [HI]}),
    (
        {"messages": [user(DOCUMENT, FOUND)]},
        {"messages": [said("user", "Notes\nRain.\nSky (wiki)\nBlue.")]},
    ),
    (
        {
            "messages": [
                *(HI, said("system", "Old", clear_at="next_user_message"), said("assistant", "A")),
                *(HI, said("system", "New", clear_at="next_user_message")),
            ]
        },
        {"messages": [HI, said("assistant", "A"), HI, said("system", "New")]},
    ),
    ({"messages": [HI], "tools": [FORECAST | {"defer_loading": True}]}, {"messages": [HI]}),
    (
        {
            "messages": [user({"type": "tool_reference", "tool_name": "forecast"})],
            "tools": [FORECAST | {"defer_loading": True}],
        },
        {
            "messages": [said("user", "forecast")],
            "tools": [{"type": "function", "function": FUNCTION}],
        },
    ),
    (  # A signature of the first format, which clients keep in their histories.
        {"messages": [HI, assistant(thought("", "tokenway.v1:SG3DuC4="), text("A")), HI]},
        {"messages": [HI, said("assistant", "A", reasoning_content="Hmø."), HI]},
    ),
    (
        {
            "messages": [HI],
            "metadata": {"user_id": "1"},
            "temperature": None,
            "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        },
        {"messages": [HI]},
    ),
]


async def test_a_conversation_makes_chats_prompt_and_is_counted_as_it_is_used(agent):
    for fields, chat in TWINS:
        body = {"max_tokens": 5, **fields}
        answer = await agent.post(MESSAGES + "?beta=true", body | saying(agent, "a"))
        assert answer.status == 200, answer.text
        ours, length = last_prompt(agent), len(agent.worker.requests[-1].tokenized.input_ids)
        assert (ours, answer.headers.get(WARNING, "")) == await prompt_for(agent, **chat)
        assert usage_total(answer.json["usage"]) == length
        assert await agent.whole(COUNT, fields) == {"input_tokens": length}


async def test_each_turn_of_an_agent_finds_the_last_one_cached(agent):
    messages, earlier = [HI], ""
    for turn in range(3):
        body = {"system": [text(BILLING.format(turn)), text("Work. " * 30)], "messages": messages}
        usage = (await agent.whole(MESSAGES, ASK | body | saying(agent, "a")))["usage"]
        assert last_prompt(agent).startswith(earlier)
        assert (usage["cache_read_input_tokens"] > usage["input_tokens"]) == (turn > 0)
        earlier = last_prompt(agent)
        messages += assistant(call(turn)), user(result(turn, "Sun")), said("system", "Go on.")


async def test_sampling_and_constraints_reach_the_worker_as_from_chat(agent):
    tools = {"tools": [{"type": "function", "function": FUNCTION}]}
    numbers = {"temperature": 0.5, "top_p": 0.25, "top_k": 3, "min_p": 0.125}
    form = {"type": "json_schema", "schema": SCHEMA}
    named = {"type": "function", "function": {"name": "forecast"}}
    one_call = {"type": "any", "disable_parallel_tool_use": True}
    seen = set()
    for fields, chat in [
        (numbers, numbers),
        ({"output_config": {"format": form}}, {"response_format": form}),
        ({"tool_choice": {"type": "any"}}, {"tool_choice": "required"}),
        ({"tool_choice": {"type": "tool", "name": "forecast"}}, {"tool_choice": named}),
        ({"tool_choice": one_call}, {"tool_choice": "required", "parallel_tool_calls": False}),
    ]:
        await agent.whole(MESSAGES, ASK | {"tools": [FORECAST]} | fields | saying(agent, "a"))
        await prompt_for(agent, max_tokens=ASK["max_tokens"], **tools, **chat)
        ours, chats = (request.sampling_params for request in agent.worker.requests[-2:])
        assert ours == chats
        seen.add(str(ours))
    assert len(seen) >= 4


def asking(*messages):
    return {"messages": list(messages)}


PDF = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf"}}
REFUSED = [
    ({"messages": []}, "messages"),
    ({"thread": {"id": "t"}}, "thread"),
    ({"mcp_servers": [{"url": "x"}]}, "mcp_servers"),
    ({"thinking": {"type": "between_tools"}}, "thinking.type"),
    ({"output_config": {"task_budget": {"total": 5}}}, "output_config.task_budget"),
    ({"context_management": {"edits": [{"type": "compact"}]}}, "context_management.edits[0]"),
    ({"system": [IMAGE]}, "system[0].type"),
    ({"tools": [FORECAST, FORECAST]}, "tools[1].name"),
    ({"tools": [{"name": "a"}]}, "tools[0].input_schema"),
    ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools[0].type"),
    ({"tools": [FORECAST], "tool_choice": {"type": "tool"}}, "tool_choice.name"),
    ({"tools": [FORECAST], "tool_choice": {"type": "tool", "name": "b"}}, "tool_choice"),
    ({"tool_choice": {"type": "any"}}, "tool_choice"),
    (asking({"role": "tool", "content": "a"}), "messages[0].role"),
    (asking({"role": "user"}), "messages[0].content"),
    (asking(user({"type": "text"})), "messages[0].content[0].text"),
    (asking(user({"type": []})), "messages[0].content[0].type"),
    (asking(user(text("a"), call(1))), "messages[0].content[1].type"),
    (asking(user(result(1, [PDF]))), "messages[0].content[0].content[0].source"),
    (asking(user(result(1, "", status="running"))), "messages[0].content[0].status"),
    (asking(user(DOCUMENT | {"citations": {"enabled": True}})), "messages[].content[].citations"),
    (asking(HI, assistant(thought("", "tokenway.v1:?"))), "messages[1].content[0].signature"),
    ({"system": "S", **asking(HI, assistant(call(1)))}, "messages[1]"),
]


@pytest.mark.parametrize("path", [MESSAGES, COUNT])
async def test_a_refusal_names_the_clients_own_field(agent, path):
    image = {"system": "S", **asking(HI, assistant(call(1)), user(result(1, [text("a"), IMAGE])))}
    for fields, name in [*REFUSED, (image, "messages[2].content[0].content[1].source")]:
        answer = await agent.post(path, ASK | fields)
        assert (answer.status, answer.json["type"]) == (400, "error"), name
        assert answer.error["type"] == "invalid_request_error"
        assert answer.error["message"].partition(": ")[0] == name
    assert not agent.worker.requests


@pytest.mark.parametrize("path", [MESSAGES, COUNT])
async def test_a_warning_names_the_clients_own_field(single, path):
    fields = {
        "thinking": {"type": "enabled", "budget_tokens": 1024},
        "output_config": {"effort": "high"},
        "parallel_tool_calls": False,
        **asking(HI, assistant(thought("Hm."), {"type": "redacted_thinking", "data": "x"}), HI),
    }
    warnings = (await single.post(path, ASK | fields)).headers[WARNING].split("; ")
    assert {warning.partition(": ")[0] for warning in warnings} - {"model"} == {
        *("thinking", "thinking.budget_tokens", "output_config.effort", "parallel_tool_calls"),
        *("messages[].content[].thinking", "messages[].content[].redacted_thinking"),
    }
