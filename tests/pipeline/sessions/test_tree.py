"""Which turn a request continues, and how the tree comes out as trajectories."""

import asyncio
import json

import anthropic
import numpy as np
import openai
import safetensors.numpy

from tests.pipeline.dialects.chat.support import SCHEMA, TAGGED_CALL, TOOLS
from tests.pipeline.sessions.support import (
    ANSWERING,
    CALLING,
    END,
    QUESTION,
    Agent,
    result,
    rows_of,
    user,
)


def with_call(reply, call_id=None, **function):
    [call] = reply["tool_calls"]
    changed = {"id": call_id or call["id"], "function": call["function"] | function}
    return reply | {"tool_calls": [call | changed]}


async def test_an_echo_may_change_its_form_but_not_what_it_says(router):
    agent = await Agent.open(router)
    reply = await agent.ask([QUESTION], CALLING.replace('"}}', '", "days": 2.0}}'))
    as_parts = QUESTION | {"content": [{"type": "text", "text": "one", "cache_control": {}}]}
    for question, echo, reason in [
        (as_parts, reply | {"content": "", "reasoning_content": None, "refusal": None}, None),
        (QUESTION, with_call(reply, arguments='{"days":2,"city":"Troms\\u00f8"}'), None),
        (QUESTION, with_call(reply, "1", arguments={"city": "Tromsø", "days": 2}), None),
        (QUESTION, with_call(reply, arguments='{"city": "Tromsø", "days": 3}'), "reply_changed"),
        (QUESTION, with_call(reply, arguments="[" * 999 + "]" * 999), "reply_changed"),
        (QUESTION, with_call(reply, name="forecast_all"), "reply_changed"),
        (QUESTION, reply | {"content": "Hello"}, "reply_changed"),
        (QUESTION, reply | {"reasoning_content": "the dog"}, "reply_changed"),
        (user("two"), reply, "history_changed"),
    ]:
        await agent.ask([question, echo, result(echo)])
        first, *_, last = (await router.get(agent.path)).json["turns"]
        expected = (None, reason) if reason else (first["id"], None)
        assert (last["parent"], last["root"] and last["root"]["reason"]) == expected, echo


async def test_other_tools_or_settings_start_a_root(router):
    agent = await Agent.open(router)
    history = [QUESTION, await agent.ask([QUESTION]), user("two")]
    await agent.ask(history, tools=TOOLS[:1])
    await agent.ask(history, chat_template_kwargs={"style": "terse"})
    await agent.ask([user("a sub-agent's task")])
    expected = ["first", "tools_changed", "settings_changed", "new_conversation"]
    assert await agent.reasons() == expected


async def test_the_sibling_that_is_echoed_goes_on(router):
    agent = await Agent.open(router)
    history = [QUESTION, await agent.ask([QUESTION], f"red{END}"), user("two")]
    # They differ only in their thoughts and in the ids of their calls.
    texts = [f"<think>{word}</think>{TAGGED_CALL}{END}" for word in ("cat", "dog", "ten")]
    siblings = [await agent.ask(history, text) for text in texts]
    echo = siblings[1] | {"reasoning_content": None}
    await agent.ask([*history, echo, result(echo)], f"blue{END}")

    trajectories = await agent.trajectories()
    assert [one["superseded"] for one in trajectories] == [True, True, False]
    trained = [
        [part.partition("»")[0] for part in agent.shown(t).split("«")[1:]] for t in trajectories
    ]
    assert trained == [[texts[0]], [texts[2]], [f"red{END}", texts[1], f"blue{END}"]]


async def test_turns_at_once_on_two_routers_are_all_recorded(start, model, tmp_path):
    routers = [await start(model=model, state_dir=str(tmp_path)) for _ in range(2)]
    await Agent.open(routers[0], session_id="shared", return_routed_experts=True)
    agents = [Agent(router, "shared") for router in routers]
    opening = [QUESTION, await agents[1].ask([QUESTION])]

    async def branch(number):
        history = opening.copy()
        for step in range(3):
            history.append(user(f"{number}"))
            history.append(await agents[(number + step) % 2].ask(history, f"{number}{END}"))

    await asyncio.gather(*map(branch, range(8)))
    trajectories = await agents[0].trajectories()
    assert trajectories == await agents[1].trajectories()
    assert [len(one["turns"]) for one in trajectories] == [4] * 8
    assert sum(sum(one["loss_mask"]) for one in trajectories) == len(agents[0].ids(ANSWERING)) + 48
    for one in trajectories:
        expected = routers[0].worker.expected_rows("routed_experts", one["tokens"])[:-1]
        assert np.array_equal(rows_of(one), expected)


async def test_safetensors_hold_what_the_json_does(router):
    options = {"return_routed_experts": True, "return_indexer_topk": True, "metadata": {"é": 2**70}}
    agent = await Agent.open(router, **options)
    await agent.ask([QUESTION, await agent.ask([QUESTION]), user("two")])
    [one] = await agent.trajectories()
    url = f"{router.url}{agent.path}/trajectories?format=safetensors"
    async with router.session.get(url) as response:
        tensors = safetensors.numpy.load(await response.read())

    rest = json.loads(tensors["json"].tobytes())
    assert rest["metadata"] == {"é": 2**70}
    assert rest["trajectories"][0].items() <= one.items()
    assert [tensors[f"0.{name}"].tolist() for name in ("tokens", "loss_mask")] == [
        one["tokens"],
        one["loss_mask"],
    ]
    np.testing.assert_array_equal(tensors["0.logprobs"], np.array(one["logprobs"], float))
    for name in "routed_experts", "indexer_topk":
        expected = router.worker.expected_rows(name, one["tokens"])[:-1]
        assert np.array_equal(tensors[f"0.{name}"], expected)
        assert np.array_equal(rows_of(one, name), expected)


async def test_the_vendors_clients_take_the_base_url_as_it_is(router):
    created = await router.whole("/sessions", {})
    agent, options = Agent(router, created["session_id"]), {"api_key": "none", "max_retries": 0}
    calling, answering = ({"extra_body": agent.saying(text)} for text in (CALLING, ANSWERING))

    async with openai.AsyncOpenAI(base_url=created["base_url"], **options) as client:
        [card] = (await client.models.list()).data
        tools = [{"type": "function", "name": "forecast", "parameters": SCHEMA, "strict": False}]
        asked = {"model": card.id, "tools": tools}
        first = await client.responses.create(input="one", **asked, **calling)
        output = {
            "type": "function_call_output",
            "call_id": first.output[-1].call_id,
            "output": "a",
        }
        second = await client.responses.create(
            previous_response_id=first.id, input=[output], **asked, **answering
        )
        assert (await client.responses.retrieve(second.id)).output_text == "Hello"

    async with anthropic.AsyncAnthropic(base_url=created["base_url"], **options) as client:
        asked = {"model": card.id, "tools": [{"name": "forecast", "input_schema": SCHEMA}]}
        history = [user("two")]
        counted = await client.messages.count_tokens(messages=history, **asked)
        async with client.messages.stream(
            messages=history, max_tokens=999, **asked, **calling
        ) as s:
            reply = await s.get_final_message()
        output = {"type": "tool_result", "tool_use_id": reply.content[-1].id, "content": "a"}
        history += [{"role": "assistant", "content": reply.content}, user([output])]
        await client.messages.create(messages=history, max_tokens=999, **asked, **answering)

    by_responses, by_messages = await agent.trajectories()
    assert [turn["reply_id"] for turn in by_responses["turns"]] == [first.id, second.id]
    assert [turn["finish_reason"] for turn in by_messages["turns"]] == ["tool_calls", "stop"]
    assert by_messages["turns"][0]["start"] == counted.input_tokens
