"""What a request's items, tools and fields become."""

import json

import pytest
from llguidance import LLMatcher, LLTokenizer

from tests.pipeline.dialects.chat.support import (
    CALL,
    TAGGED_CALL,
    TOOLS,
    WARNING,
    last_prompt,
    prompt_for,
    report,
    saying,
    tokenizer_of,
)
from tests.pipeline.dialects.responses.support import FORECAST, RESPONSES, gist, respond
from tests.support.scripted_worker import scripted_worker
from tests.support.tiny_model import EOS_ID
from tests.support.vision_model import write_vision_model

ALL = {"type": "function", "name": "forecast_all"}
GOALS = {"type": "namespace", "name": "goals", "description": "Aims.", "tools": [FORECAST]}
NOTE = {"type": "custom", "name": "note"}
LINES = {"type": "grammar", "syntax": "lark", "definition": 'start: ("+" /.+/ "\\n")+'}
SEARCH = {"type": "tool_search", "execution": "client"}
WEB = {"type": "web_search"}


def calling(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


async def prompt_of(cluster, items="Hello", **fields):
    """What the worker got, and the warnings."""
    answer = await cluster.post(RESPONSES, {"input": items, **saying(cluster, "a"), **fields})
    assert answer.status == 200, answer.text
    return last_prompt(cluster), answer.headers.get(WARNING, "")


async def test_a_conversation_has_the_prompt_that_it_has_in_chat(agent):
    arguments = ['{"city": "Oslo"}', '{"city": "Ro']
    items = [
        {"role": "developer", "content": [{"type": "input_text", "text": t} for t in "ab"]},
        {"type": "message", "id": "msg_1", "role": "user", "content": "Weather?"},
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm"}]},
        {"role": "assistant", "content": [{"type": "output_text", "text": "So"}], "phase": None},
        *(
            {"type": "function_call", "call_id": a, "name": "forecast", "arguments": a}
            for a in arguments
        ),
        *({"type": "function_call_output", "call_id": a, "output": "snow"} for a in arguments),
        {"role": "assistant", "content": "Snow."},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "No more."}]},
        {"role": "user", "content": "Why?"},
    ]
    calls = [{"id": a, "function": {"name": "forecast", "arguments": a}} for a in arguments]
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "developer", "content": [{"type": "text", "text": t} for t in "ab"]},
        {"role": "user", "content": "Weather?"},
        {"role": "assistant", "reasoning_content": "Hm", "content": "So", "tool_calls": calls},
        *({"role": "tool", "tool_call_id": a, "content": "snow"} for a in arguments),
        {"role": "assistant", "content": "Snow."},
        {"role": "assistant", "content": "No more."},
        {"role": "user", "content": "Why?"},
    ]
    fields = {"instructions": "Be brief.", "tools": [FORECAST, ALL]}
    prompt, warning = await prompt_of(agent, items, reasoning={"effort": "none"}, **fields)
    assert prompt == (await prompt_for(agent, messages, tools=TOOLS, reasoning_effort="none"))[0]
    assert warning.startswith("input[].arguments: some are cut off")
    forgetful, _ = await prompt_of(agent, items, reasoning={"context": "current_turn"}, **fields)
    assert ("Hm" in prompt, "Hm" in forgetful) == (True, False)


async def test_reasoning_comes_back_in_whichever_field_the_client_keeps(agent):
    response = await respond(agent, "<think>Hé</think>a", include=["reasoning.encrypted_content"])
    packed = response["output"][0]["encrypted_content"]
    summary = [{"type": "summary_text", "text": "Hé"}]
    for kept, warns in (
        ({"encrypted_content": packed}, False),
        ({"summary": summary, "content": None}, False),
        ({"summary": summary, "encrypted_content": "gAAAA"}, True),
    ):
        items = [
            {"role": "user", "content": "a"},
            {"type": "reasoning", **kept},
            response["output"][1],
        ]
        prompt, warning = await prompt_of(agent, [*items, items[0]])
        assert ("<think>Hé</think>a" in prompt, "encrypted_content" in warning) == (True, warns)


async def test_images_reach_the_worker_from_a_message_and_from_a_result(start, tmp_path):
    cluster = await start(model=write_vision_model(tmp_path))
    urls = [f"data:image/png;base64,{data}" for data in ("AAAA", "BBBB")]
    first, second = ({"type": "input_image", "image_url": url, "detail": "auto"} for url in urls)
    earlier = await respond(cluster, "a", **user(first))
    call = {"type": "function_call", "call_id": "c", "name": "look", "arguments": "{}"}
    items = [call, {"type": "function_call_output", "call_id": "c", "output": [second]}]
    response = await respond(cluster, "a", input=items, previous_response_id=earlier["id"])
    assert cluster.worker.options[-1].image_urls[:] == urls
    assert response["usage"]["input_tokens"] > len(cluster.worker.requests[-1].tokenized.input_ids)


async def test_what_codex_sends_earns_one_warning(agent):
    fields = {"tools": [FORECAST, WEB], "client_metadata": {"a": "b"}, "prompt_cache_key": "k"}
    fields |= {"reasoning": {"summary": "auto"}, "store": False, "text": None, "instructions": None}
    prompt, warning = await prompt_of(agent, **fields)
    assert warning == "tools[1]: 'web_search' is left out, since only its provider can run it"
    assert "web_search" not in prompt


async def test_a_namespaced_call_goes_out_and_comes_back(agent):
    for name in "goals__forecast", "goals.forecast", "forecast":
        response = await respond(agent, calling(name, "{}"), tools=[GOALS])
        assert gist(response) == [("function_call", "goals", "forecast", "{}")]
    assert gist(await respond(agent, calling("forecast", "{}"), tools=[GOALS, FORECAST])) == [
        ("function_call", "forecast", "{}")
    ]
    prompt, _ = await prompt_of(
        agent, [{"role": "user", "content": "a"}, *response["output"]], tools=[GOALS]
    )
    assert (prompt.count('"goals__forecast"'), "Aims." in prompt) == (2, True)


async def test_tools_can_arrive_among_the_items(agent):
    items = [{"type": "additional_tools", "role": "developer", "tools": [SEARCH]}]
    items.append({"role": "user", "content": "a"})
    response = await respond(agent, calling("tool_search", '{"query": "aims"}'), input=items)
    [call] = response["output"]
    assert (call["type"], call["arguments"]) == ("tool_search_call", {"query": "aims"})
    items += call, {"type": "tool_search_output", "call_id": call["call_id"], "tools": [GOALS]}
    response = await respond(agent, calling("goals__forecast", "{}"), input=items)
    assert gist(response) == [("function_call", "goals", "forecast", "{}")]
    assert '{"loaded_tools": ["goals__forecast"]}' in last_prompt(agent)


async def test_a_custom_tool_gets_plain_text(agent):
    text = 'a "b" \\ é😀\n\t}'
    for arguments, expected in (
        (json.dumps({"input": text}), text),
        (json.dumps({"input": text, "more": 1}, ensure_ascii=False), text),
        (json.dumps({"patch": text}), text),
        ('{"a": "b", "c": "d"}', '{"a": "b", "c": "d"}'),
        ("{}", ""),
    ):
        response = await respond(agent, calling("note", arguments), tools=[NOTE])
        assert gist(response) == [("custom_tool_call", "note", expected)]
    call = {"type": "custom_tool_call", "call_id": "c", "name": "note", "input": text}
    result = {"type": "custom_tool_call_output", "call_id": "c", "output": "kept"}
    prompt, _ = await prompt_of(agent, [{"role": "user", "content": "a"}, call, result])
    assert json.dumps({"input": text}, ensure_ascii=False) in prompt


@pytest.mark.parametrize("choice", ["auto", "required", {"type": "custom", "name": "note"}])
async def test_a_custom_tools_grammar_is_enforced(agent, agent_model, choice):
    report(agent, grammar_backend="llguidance")
    prompt, warning = await prompt_of(
        agent, tools=[ALL, NOTE | {"format": LINES}], tool_choice=choice
    )
    assert ("Lark grammar" in prompt, warning) == (True, "")
    grammar = agent.worker.requests[-1].sampling_params.ebnf_grammar
    vocabulary = LLTokenizer((agent_model / "tokenizer.json").read_text(), eos_token=EOS_ID)

    def accepts(text):
        call = calling("note", json.dumps({"input": text}))
        bare = call.split("\n")[1]
        reply = call if choice == "auto" else f"[{bare}]" if choice == "required" else bare
        matcher = LLMatcher(vocabulary, grammar, log_level=0)
        ids = tokenizer_of(agent).encode(reply, add_special_tokens=False)
        return matcher.consume_tokens(ids) and matcher.is_accepting()

    assert [accepts(text) for text in ('+a "b"\n+c\n', "+a\n-c\n", "+a")] == [True, False, False]


async def test_a_grammar_that_cannot_be_enforced_earns_a_warning(agent):
    nested = LINES | {"definition": 'start: "(" start? ")"'}
    _, warning = await prompt_of(agent, tools=[NOTE | {"format": nested}])
    assert (
        warning
        == "tools[0].format: shown to the model, but not enforced: its rule start is recursive"
    )
    report(agent, grammar_backend="none")
    _, warning = await prompt_of(agent, tools=[NOTE | {"format": LINES}])
    assert "not enforced: that takes a worker" in warning


async def test_tool_choice_narrows_the_calls(agent):
    tools = [FORECAST, ALL, WEB]
    usual, _ = await prompt_of(agent, tools=tools)
    named = {"type": "function", "name": "forecast"}
    for choice, says in (
        (named, CALL),
        ({"type": "allowed_tools", "tools": [named, WEB]}, TAGGED_CALL),
    ):
        response = await respond(agent, says, tools=tools, tool_choice=choice | {"mode": "auto"})
        assert (gist(response)[0][1], last_prompt(agent)) == ("forecast", usual)
        grammar = agent.worker.requests[-1].sampling_params.structural_tag
        assert ("forecast" in grammar, "forecast_all" in grammar) == (True, False)
    assert gist(await respond(agent, CALL, tools=tools, tool_choice="none")) == [("message", CALL)]


def user(*parts):
    return {"input": [{"role": "user", "content": list(parts)}]}


REFUSED = [
    ({"input": None}, "input"),
    ({"input": 3}, "input"),
    ({"input": ["a"]}, "input[0]"),
    ({"input": [{"role": "tool", "content": "a"}]}, "input[0].role"),
    ({"input": [{"role": "user"}]}, "input[0].content"),
    ({"input": [{"type": ["a"]}]}, "input[0].type"),
    ({"input": [{"type": "function_call", "name": "f", "arguments": "{}"}]}, "input[0].call_id"),
    ({"input": [{"type": "compaction", "encrypted_content": "a"}]}, "input[0].type"),
    ({"input": [{"id": "msg_1"}]}, "input[0].id"),
    (user({"type": "input_text"}), "input[0].content[0].text"),
    (user({"type": "input_file", "file_data": "a"}), "input[0].content[0].type"),
    (user({"type": "input_image", "file_id": "a"}), "input[0].content[0].file_id"),
    (
        user({"type": "input_image", "image_url": "data:,"}) | {"instructions": "a"},
        "input[0].content[0].image_url",
    ),
    ({"tools": TOOLS}, "tools[0].name"),
    ({"tools": [ALL, WEB, ALL]}, "tools[2].name"),
    ({"tools": [GOALS | {"tools": [ALL | {"parameters": 1}]}]}, "tools[0].tools[0].parameters"),
    ({"tools": [NOTE | {"format": {"type": "grammar"}}]}, "tools[0].format"),
    ({"tools": [WEB], "tool_choice": WEB}, "tool_choice"),
    ({"tools": [WEB], "tool_choice": "required"}, "tool_choice"),
    ({"tools": [FORECAST], "tool_choice": ALL}, "tool_choice"),
    ({"tools": [ALL], "tool_choice": {"type": "allowed_tools"}}, "tool_choice.tools"),
    ({"tool_choice": "any"}, "tool_choice"),
    ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
    ({"reasoning": {"effort": "some"}}, "reasoning.effort"),
    ({"max_output_tokens": 10**6}, "max_output_tokens"),
    ({"max_tokens": 3}, "max_tokens"),
    ({"n": 2}, "n"),
    ({"background": True}, "background"),
    ({"conversation": "conv_1"}, "conversation"),
    ({"context_management": [{"type": "compaction"}]}, "context_management"),
    ({"previous_response_id": "resp_1"}, "previous_response_id"),
]


async def test_a_refusal_names_the_field(agent):
    for fields, field in REFUSED:
        answer = await agent.post(RESPONSES, {"input": "a", "stream": True, **fields})
        assert (answer.status, answer.error["param"]) == (400, field), answer.text
    overflow = (await agent.post(RESPONSES, {"input": "é" * 5000})).error
    assert (overflow["param"], overflow["code"]) == ("input", "context_length_exceeded")
    assert agent.worker.requests == []

    for path, word in ("/compact", "compaction"), ("/resp_1/cancel", "background"):
        assert word in (await agent.post(RESPONSES + path, {})).error["message"]
    assert "conversations" in (await agent.get("/v1/conversations/c/items")).error["message"]
    upgrade = await agent.get(RESPONSES, headers={"Upgrade": "websocket"})
    assert (upgrade.status, "WebSocket" in upgrade.text) == (426, True)
    assert (await agent.get(RESPONSES)).status == 405


async def test_in_a_mixed_fleet_a_conversation_stays_where_it_is_stored(start):
    cluster = await start(policy="round_robin")
    async with scripted_worker() as http:
        name = (await cluster.get("/v1/models")).json["data"][0]["id"]
        await cluster.whole("/workers", {"url": http.url, "model_id": name})

        async def relayed(**fields):
            http.bodies.clear()
            body = json.dumps({"input": "a", "max_output_tokens": 2, **fields}).encode()
            await cluster.whole(RESPONSES, body)
            assert http.bodies in ([], [body])
            return bool(http.bodies)

        ours = (await respond(cluster, "a"))["id"]
        assert {await relayed(store=False) for _ in range(4)} == {True, False}
        for _ in range(2):
            assert not await relayed()
            assert not await relayed(previous_response_id=ours, store=False, tools=[WEB])
            assert await relayed(previous_response_id="resp_1")
            assert await relayed(tools=[WEB])
            assert await relayed(background=True)
        for fields in {"previous_response_id": ours[:-1] + "x"}, {"background": True}:
            answer = await cluster.post(
                RESPONSES, {"input": "a", "previous_response_id": ours, **fields}
            )
            assert (answer.status, answer.error["param"]) == (400, "previous_response_id")
