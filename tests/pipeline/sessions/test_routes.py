"""What a session takes and refuses, its limits, and how it lasts."""

import asyncio
import struct
import time

import msgspec
import pytest

from tests.pipeline.sessions.support import END, QUESTION, Agent, rows_of, user
from tests.support.clusters import open_cluster
from tests.support.peers import Store as Valkey
from tests.support.peers import eventually
from tests.support.simulators import until
from tokenway.config import RouterConfig
from tokenway.store import open_store

IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}


async def test_what_a_session_cannot_give_is_refused_when_it_is_created(start, model):
    cluster = await start(model=model, sim={"stock_protocol": True})
    for body, field in [
        ({"return_routed_experts": True}, "return_routed_experts"),
        ({"return_indexer_topk": True}, "return_indexer_topk"),
        ({"sampling_params": {"sampling_seed": 1}}, "sampling_params.sampling_seed"),
        ({"sampling_params": {"n": 2}}, "sampling_params.n"),
        ({"sampling_params": {"max_tokens": 2}}, "sampling_params.max_tokens"),
        ({"sampling_params": {"stop_regex": "a"}}, "sampling_params.stop_regex"),
        ({"sampling_params": {"stop_token_ids": [10**6]}}, "sampling_params.stop_token_ids"),
        ({"session_id": "a/b"}, "session_id"),
        ({"session_id": ".."}, "session_id"),
        ({"session_id": "a\n"}, "session_id"),
        ({"max_seq_len": 0}, "max_seq_len"),
    ]:
        answer = await cluster.post("/sessions", body)
        assert (answer.status, answer.error["param"]) == (400, field)
    assert (await cluster.get("/sessions")).json == {"sessions": []}
    assert (await cluster.post("/sessions")).status == 200


async def test_what_cannot_be_recorded_is_refused_by_name(router):
    agent = await Agent.open(router)
    reply = await agent.ask([QUESTION])
    for fields, field in [
        ({"n": 2}, "n"),
        ({"input_ids": [5, 6]}, "input_ids"),
        ({"return_routed_experts": True}, "return_routed_experts"),
        ({"return_hidden_states": True}, "return_hidden_states"),
        ({"new": user([IMAGE])}, "messages[2].content[0].image_url"),
        ({"new": user(None)}, "messages[2].content"),
    ]:
        answer = await agent.post([QUESTION, reply, fields.pop("new", user("two"))], **fields)
        assert (answer.status, answer.error["param"]) == (400, field)
    answer = await router.post(f"{agent.path}/v1/completions", {"prompt": "one"})
    assert answer.status == 404 and "a session serves chat" in answer.text
    assert len(router.worker.requests) == 1


async def test_the_sessions_choices_outrank_the_agents(start, model):
    cluster = await start(model=model, sim={"lora_paths": ["tuned=/none"]})
    sampling = {"temperature": 0.5, "max_new_tokens": 3}
    agent = await Agent.open(cluster, model="tuned", sampling_params=sampling)
    answer = await agent.post(
        [QUESTION], model="gpt-5", temperature=0, top_p=0.25, max_tokens=10**6
    )
    assert answer.json["usage"]["completion_tokens"] == 3
    sent = cluster.worker.requests[-1].sampling_params
    assert (sent.temperature, sent.top_p) == (0.5, 0.25)
    assert (await agent.trajectories())[0]["lora"] == "tuned"
    assert (await cluster.get(agent.path)).json["sampling_params"] == sampling


async def test_an_agents_key_does_not_open_its_record(start, model):
    cluster = await start(model=model, api_key="agent", admin_api_key="trainer")
    agent, trainer = ({"headers": {"X-Api-Key": key}} for key in ("agent", "trainer"))
    await cluster.whole("/sessions", {"session_id": "s"}, **trainer)
    for method, path in [
        ("POST", ""),
        ("GET", ""),
        ("GET", "/s"),
        ("GET", "/s/trajectories"),
        ("DELETE", "/s"),
    ]:
        assert (await cluster.call(method, f"/sessions{path}", **agent)).status == 401
    body = {"messages": [QUESTION], "max_tokens": 1}
    refused = await cluster.post("/sessions/s/v1/v1/messages", body)
    assert (refused.status, refused.error["type"]) == (401, "authentication_error")
    await cluster.whole("/sessions/s/v1/messages", body, **agent)
    unknown = await cluster.post("/sessions/other/v1/messages", body, **agent)
    assert (unknown.status, unknown.error["type"]) == (404, "not_found_error")


async def test_no_trajectory_passes_max_seq_len(router):
    agent = await Agent.open(router, max_seq_len=40)
    reply = await agent.ask([QUESTION], " red" * 99, tools=[])
    [one] = await agent.trajectories()
    assert (len(one["tokens"]), one["turns"][0]["finish_reason"]) == (40, "length")
    answer = await agent.post([QUESTION, reply, user("two")], tools=[])
    assert answer.error["code"] == "context_length_exceeded" and "max_seq_len" in answer.text
    assert await agent.trajectories() == [one]


async def test_passing_a_limit_is_an_error_and_shortens_nothing(start, model):
    cluster = await start(model=model, max_sessions=3, session_max_mb=0.005)
    answers = await asyncio.gather(*(cluster.post("/sessions", {}) for _ in range(6)))
    assert sorted(answer.status for answer in answers) == [200] * 3 + [429] * 3
    first, *others = (await cluster.get("/sessions")).json["sessions"]

    agent = Agent(cluster, first["session_id"])
    history = [QUESTION, await agent.ask([QUESTION]), user("x" * 2000)]
    before = await agent.trajectories()
    answer = await agent.post(history)
    assert (answer.status, answer.error["code"]) == (413, "session_too_large")
    assert "session_too_large" in (await agent.post(history, stream=True)).text
    assert await agent.trajectories() == before

    await cluster.call("DELETE", agent.path)
    assert (await cluster.get("/sessions")).json["sessions"] == others
    taken = await cluster.post("/sessions", {"session_id": others[0]["session_id"]})
    assert taken.status == 409
    assert (await cluster.post("/sessions", {})).status == 200


async def test_a_session_ends_with_age(start, model):
    cluster = await start(model=model, max_sessions=1, session_max_age_secs=0.2)
    agent = await Agent.open(cluster)

    async def has_ended():
        return (await cluster.get(agent.path)).status == 404

    await eventually(has_ended)
    assert "--session-max-age-secs" in (await agent.post([QUESTION])).error["message"]
    await Agent.open(cluster)


@pytest.mark.parametrize("kind", ["folder", "valkey"])
async def test_a_session_outlasts_its_router(start, model, tmp_path, request, kind):
    flags = {"state_dir": str(tmp_path)}
    if kind == "valkey":
        await (server := Valkey(tmp_path)).start()
        request.addfinalizer(server.kill)
        flags = {"state_url": server.url}
    async with open_cluster(model, "single", **flags) as first:
        agent = await Agent.open(first, session_id="s", return_routed_experts=True)
        history = [QUESTION, await agent.ask([QUESTION]), user("two")]
    async with open_cluster(model, "single", **flags) as second:
        await (agent := Agent(second, "s")).ask(history)
        [one] = await agent.trajectories()
        assert (len(one["turns"]), len(rows_of(one))) == (2, len(one["tokens"]) - 1)
        assert [one["session_id"] for one in (await second.get("/sessions")).json["sessions"]] == [
            "s"
        ]


async def test_deleting_a_session_stops_its_turn_on_another_replica(
    start, model, tmp_path, request
):
    await (server := Valkey(tmp_path)).start()
    request.addfinalizer(server.kill)
    options = {"model": model, "state_url": server.url, "sim": {"decode_step_seconds": 0.01}}
    here, there = [await start(**options) for _ in range(2)]
    agent = await Agent.open(here, session_id="s")
    turn = asyncio.create_task(Agent(there, "s").post([QUESTION], " red" * 5000, stream=True))
    await until(lambda: there.worker.tokens_generated > 3)
    assert (await here.call("DELETE", agent.path)).json["aborted_turns"] == 1
    assert "session_not_found" in (await turn).text
    await there.until_idle()


async def test_an_id_that_is_used_again_names_a_new_session_everywhere(start, model, tmp_path):
    here, there = [await start(model=model, state_dir=str(tmp_path)) for _ in range(2)]
    for word in "red", "blue":
        await Agent.open(here, session_id="s")
        await Agent(here, "s").ask([QUESTION], word + END)
        [one] = await (agent := Agent(there, "s")).trajectories()
        assert agent.shown(one).endswith(f"«{word}{END}»")
        await here.call("DELETE", "/sessions/s")


async def test_the_first_stored_format_is_read_and_continued(start, model, tmp_path):
    header = {
        "type": "header",
        "id": "s",
        "nonce": "n",
        "created": 1.0,
        "expires": 4e9,
        "model": None,
        "sampling_params": "{}",
        "metadata": '{"task":7}',
        "tensors": [],
        "keep_reasoning": True,
        "max_seq_len": None,
    }
    setup = {
        "model": str(model),
        "lora": None,
        "tools": bytes.fromhex("39347ff402b6c53d831154110e30ac6a"),
        "settings": bytes.fromhex("dcdf7f988788320f22059d25fcc69f7a"),
    }
    turn = {
        "type": "turn",
        "id": "t",
        "nonce": "n",
        "reply_id": "r",
        "created": 2.0,
        "parent": None,
        "root": {"reason": "first"},
        "setup": setup,
        "asked": b"",
        "said": {
            "digest": bytes.fromhex("28010f39567ecaf43c8e1a32a6334c8b"),
            "reasoning": b"",
            "calls": [],
        },
        "kept": 0,
        "prompt": struct.pack("<2I", 1, 9),
        "output": struct.pack("<2I", 70, 2),
        "logprobs": struct.pack("<2d", -0.4, -0.1),
        "versions": [{"version": "7", "start": 0, "end": 2}],
        "finish_reason": "stop",
        "cached_tokens": 0,
        "rows_bytes": 0,
    }
    rows = {"dtype": "|u1", "shape": [3, 1], "data": b"\1\2\3"}
    listing = {"id": "s", "nonce": "n", "created": 1.0, "expires": (expires := time.time() + 600)}
    logs = {
        "session:s": [header, turn],
        "session:rows": [header | {"id": "rows", "tensors": ["routed_experts"]}, turn],
        "session:owned": [header | {"id": "owned", "tenant": "a"}, turn, turn | {"tenant": "a"}],
        "session-rows:n": [{"turn": "t", "tensors": {"routed_experts": rows}}],
        f"session-index:{expires // 86400:.0f}": [listing],
    }
    async with open_store(RouterConfig(state_dir=str(tmp_path))) as store:
        for key, records in logs.items():
            await store.append(key, [b"\1" + msgspec.msgpack.encode(r) for r in records], 600)
        await store.append("session:later", [b"\2"], 600)

    cluster = await start(model=model, state_dir=str(tmp_path))
    [one] = await Agent(cluster, "rows").trajectories()
    assert (one["tokens"], one["loss_mask"]) == ([1, 9, 70, 2], [0, 0, 1, 1])
    assert one["logprobs"] == [None, None, -0.4, -0.1]
    assert one["weight_versions"] == [{"version": "7", "start": 2, "end": 4}]
    assert rows_of(one).tolist() == [[1], [2], [3]]
    assert (await cluster.get("/sessions")).json["sessions"][0]["session_id"] == "s"
    owned = (await cluster.get("/sessions/owned")).json
    assert (owned["tenant"], len(owned["turns"])) == ("a", 1)
    assert "a later release" in (await cluster.get("/sessions/later")).text

    agent = Agent(cluster, "s")
    await agent.ask([QUESTION, {"role": "assistant", "content": "Hello"}, user("two")], tools=[])
    [longer] = await agent.trajectories()
    assert longer["tokens"][:4] == one["tokens"]


async def test_a_full_store_refuses_a_turn_and_drops_no_session(start, model):
    cluster = await start(model=model, store_max_mb=0.03)
    first, second = [await Agent.open(cluster, return_routed_experts=True) for _ in range(2)]
    await first.ask([QUESTION, await first.ask([QUESTION]), user("two")])
    for turn in range(100):
        if (answer := await second.post([user(str(turn))])).status != 200:
            break
    assert (answer.status, answer.error["code"]) == (503, "store_failed")
    assert "--store-max-mb" in answer.error["message"]
    kept = [
        (await cluster.get(f"{a.path}/trajectories")).json["trajectories"] for a in (first, second)
    ]
    assert (len(kept[0][0]["turns"]), len(kept[1])) == (2, turn)
