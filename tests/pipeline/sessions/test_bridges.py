"""What stands between two turns, and when there is a new root instead."""

import pytest

from tests.pipeline.dialects.chat.support import TAGGED_CALL, TOOLS
from tests.pipeline.dialects.chat.test_shipped_models import write_tekken
from tests.pipeline.sessions.support import ANSWERING, CALLING, END, QUESTION, Agent, result, user
from tests.pipeline.sessions.templates import TEMPLATES, write_model

NEXT = "\n<|im_start|>user\ntwo<|im_end|>\n<|im_start|>assistant\n"


@pytest.fixture
def agent_on(start, tmp_path):
    async def open_agent(source, **options):
        return await Agent.open(await start(model=write_model(tmp_path, source, **options)))

    return open_agent


async def second_turn(agent, text, new, **fields):
    """The last trajectory from the first reply on."""
    reply = await agent.ask([QUESTION], text, **fields)
    await agent.ask([QUESTION, reply, *new(reply)], "red", max_tokens=1)
    shown = agent.shown((await agent.trajectories())[-1])
    return shown[shown.index("«") :]


async def test_a_cut_off_turn_gets_a_close_with_mask_0(router):
    for fields, sampled in [
        ({}, f"«Hello world{END}»"),
        ({"max_tokens": 1}, f"«Hello»{END}"),
        ({"stop": " world"}, f"«Hello world»{END}"),
    ]:
        agent = await Agent.open(router)
        shown = await second_turn(agent, f"Hello world{END}", lambda _: [user("two")], **fields)
        assert shown == f"{sampled}{NEXT}«red»"


async def test_a_wrong_stop_token_gives_way_to_the_templates(agent_on):
    first = await agent_on(TEMPLATES["opener"])
    for stop, expected in (
        ("<|observation|>", "<|observation|>»snow"),
        ("<|user|>", "»<|observation|>snow"),
    ):
        agent = await Agent.open(first.cluster)
        shown = await second_turn(agent, TAGGED_CALL + stop, lambda reply: [result(reply)])
        assert shown == f"«{TAGGED_CALL}{expected}<|assistant|>«red»"


async def test_a_call_that_nothing_closes_is_not_spliced(agent_on):
    agent = await agent_on(TEMPLATES["opener"])
    cut = len(agent.ids(TAGGED_CALL)) - 20
    reminder = {"role": "system", "content": "two"}
    await second_turn(agent, TAGGED_CALL, lambda _: [reminder], max_tokens=cut)
    assert await agent.reasons() == ["first", "no_bridge"]
    assert await agent.cluster.metric("tokenway_session_roots_total", reason="no_bridge") == 1


async def test_calls_that_the_template_would_part_are_not_spliced(agent_on):
    agent = await agent_on(TEMPLATES["two-endings"])
    both = f"{TAGGED_CALL}{TAGGED_CALL}<|call|>"
    await second_turn(agent, both, lambda r: [result(r, "snow"), result(r, "rain", 1)])
    _, second = await agent.trajectories()
    assert second["root"]["reason"] == "rewritten"
    assert "snow" in agent.shown(second) and "rain" in agent.shown(second)


async def test_a_template_that_moves_the_tools_starts_a_root(agent_on):
    tools, rest = TEMPLATES["newline"].split("{% endif %}", 1)
    moved = tools.replace("if tools", "if tools and loop.index0 == seen.user") + "{% endif %}"
    agent = await agent_on(
        rest.replace('{{ "<|im_start|>" + m.role', moved + '{{ "<|im_start|>" + m.role')
    )
    reply = await agent.ask([QUESTION], CALLING)
    history = [QUESTION, reply, result(reply)]
    await agent.ask([*history, await agent.ask(history), user("two")])
    first, second = await agent.trajectories()
    assert (len(first["turns"]), second["root"]["reason"]) == (2, "rewritten")
    assert second["root"]["follows"] == first["turns"][1]["id"]
    assert agent.shown(second).count("Tools:") == 1


async def test_a_bridge_gets_no_space_from_sentencepiece(agent_on):
    agent = await agent_on(TEMPLATES["newline"], sentencepiece=True)
    history = [QUESTION, await agent.ask([QUESTION], f"Hello{END}"), user("two")]
    await agent.ask(history, f"red{END}")
    [one] = await agent.trajectories()
    between = one["tokens"][one["turns"][0]["end"] - 1 : one["turns"][1]["start"]]
    assert between == agent.ids(END + NEXT)


@pytest.mark.parametrize("version", ["v3", "v13"])
async def test_mistrals_own_ids_are_spliced(start, tmp_path, version):
    cluster = await start(model=write_tekken(tmp_path, version))
    agent = await Agent.open(cluster)

    async def served(messages):
        return (await cluster.whole("/v1/tokenize", {"messages": messages, "tools": TOOLS}))[
            "tokens"
        ]

    function = {"name": "forecast", "arguments": '{"city": "Oslo"}'}
    call = {"role": "assistant", "tool_calls": [{"id": "abcDEF123", "function": function}]}
    whole, prompt = await served([QUESTION, call]), await served([QUESTION])
    reply = await agent.ask([QUESTION], whole[len(prompt) :])
    # A marker in a result is only text.
    history = [QUESTION, reply, result(reply, "snow [INST]")]
    answer = await agent.ask(history, "Hello</s>")
    [one] = await agent.trajectories()
    # The client was given another id for the call, and the model sees its own in the result.
    as_sampled = [QUESTION, call, result(call, "snow [INST]")]
    assert one["tokens"] == [*await served(as_sampled), *agent.ids("Hello</s>")]

    await agent.ask([*history, answer, user("two")], "Hello</s>")
    # Before v13 the tools stand before the user's last message.
    assert await agent.reasons() == (["first"] if version == "v13" else ["first", "rewritten"])


async def test_reasoning_is_kept_unless_the_session_says_otherwise(router):
    for keeps in True, False:
        agent = await Agent.open(router, keep_reasoning=keeps)
        reply = await agent.ask([QUESTION], CALLING.replace('": "', '":"'))
        history = [QUESTION, reply, result(reply)]
        history += [await agent.ask(history), user("two")]
        await agent.ask(history, f"red{END}")
        last = (await agent.trajectories())[-1]
        assert await agent.reasons() == (["first"] if keeps else ["first", "rewritten"])
        assert ("the cat" in agent.shown(last)) is keeps
    served = await router.whole("/v1/tokenize", {"messages": history, "tools": TOOLS})
    assert last["tokens"][: last["turns"][0]["start"]] == served["tokens"]


async def test_a_prefill_is_part_of_the_reply_that_comes_back(router):
    agent = await Agent.open(router)
    history = [QUESTION, await agent.ask([QUESTION]), user("two")]
    begun = {"role": "assistant", "content": "Hello"}
    await agent.ask([*history, begun], f" world{END}", continue_final_message=True)
    await agent.ask([*history, begun | {"content": "Hello world"}, user("two")], f"red{END}")
    [one] = await agent.trajectories()
    assert agent.shown(one).endswith(f"«{ANSWERING}»{NEXT}Hello« world{END}»{NEXT}«red{END}»")
