"""An alias is answered by the model that it stands for, or not at all."""

import json

import grpc
import pytest

from tests.pipeline.sessions.support import Agent
from tests.router.backends.test_openai_workers import plain_worker
from tests.router.fleet.test_model_names import BODIES, WARNING, ask, named, remove
from tests.support.clusters import CHAT, HELLO
from tests.support.routing import join
from tokenway.v1 import inference_pb2 as pb
from tokenway.v1.inference_pb2_grpc import InferenceStub

protocols = pytest.mark.parametrize("protocol", ["grpc", "http"])


async def listed(cluster):
    cards = (await cluster.get("/v1/models")).json["data"]
    return sorted((card["id"], card.get("alias_of")) for card in cards)


@protocols
async def test_it_serves_each_route_and_door_under_the_real_name(start, protocol):
    sims = [named("a", protocol=protocol), named("b", protocol=protocol)]
    flags = {"model_aliases": {"org/big": "b", "default": "b"}, "strict_model_names": True}
    cluster = await start(count=2, sim=sims, grpc_port=0, **flags)
    bodies = {path: BODIES[path] for path in list(BODIES)[: 5 if protocol == "grpc" else 3]}
    if protocol == "grpc":
        bodies["/v1/messages"] = BODIES[CHAT]
        bodies["/v1/responses"] = {"input": "a", "max_output_tokens": 16}
    for path, body in bodies.items():
        for name in flags["model_aliases"]:
            answer = await cluster.post(path, body | {"model": name})
            assert (answer.status, WARNING in answer.headers) == (200, False), answer.text
            assert answer.json.get("model", "b") == "b"
    long = {"messages": HELLO, "max_tokens": 2, "model": "org/big", "user": "u" * 300_000}
    assert {event["model"] for event in await cluster.stream(CHAT, long)} == {"b"}
    async with grpc.aio.insecure_channel(f"127.0.0.1:{cluster.router.grpc_port}") as channel:
        asked = pb.GenerateRequest(model="org/big", text="a", sampling_params={"max_new_tokens": 1})
        before = cluster.worker.tokens_generated
        await InferenceStub(channel).Generate(asked)
    assert [w.tokens_generated for w in cluster.workers] == [0, before + 1]
    assert all(json.loads(body)["model"] == "b" for body in cluster.worker.bodies)

    assert await listed(cluster) == [("a", None), ("b", None), ("default", "b"), ("org/big", "b")]
    card = (await cluster.get("/v1/models/b")).json
    assert (await cluster.get("/v1/models/org/big")).json == card | {
        "id": "org/big",
        "alias_of": "b",
    }
    assert (await cluster.get("/model_info?model=org/big")).json["served_model_name"] == "b"
    resumed = await cluster.whole("/continue_generation", {"model": "org/big", "weight_version": 9})
    assert resumed["behind"] == [cluster.worker.url]


@protocols
async def test_no_other_model_stands_in(start, protocol, name_warnings):
    sims = [named("a", protocol=protocol), named("llama", protocol=protocol)]
    cluster = await start(count=2, sim=sims, model_aliases={"left": "a", "typo": "lama"})
    assert name_warnings == [
        "--model-alias: 'typo' stands for 'lama', which is not served; did you mean 'llama'?"
    ]
    await remove(cluster, cluster.workers[0])
    for name in "left", "typo", "typo:sql":
        for path in *BODIES, "/v1/responses", "/sessions":
            assert (await ask(cluster, name, path)).status == 503, path
        assert (await cluster.get(f"/v1/models/{name}")).status == 503
    assert "'typo' stands for 'lama'" in (await ask(cluster, "typo")).error["message"]
    assert (await listed(cluster), cluster.worker.tokens_generated) == ([("llama", None)], 0)


async def test_it_outranks_a_served_name_with_a_warning(start, name_warnings):
    cluster = await start(count=2, sim=[named("old"), named("new")], model_aliases={"old": "new"})
    assert name_warnings == ["--model-alias: workers serve 'old', but its requests go to 'new'"]
    assert await listed(cluster) == [("new", None), ("old", "new")]
    assert (await ask(cluster, "old")).json["model"] == "new"
    resumed = await cluster.whole("/continue_generation", {"model": "old", "weight_version": 9})
    assert resumed["behind"] == [cluster.workers[0].url]
    await remove(cluster, cluster.workers[0])
    assert (await ask(cluster, "old")).json["model"] == "new"
    assert cluster.worker.tokens_generated == 2


@protocols
async def test_it_can_name_an_adapter_or_be_followed_by_one(start, protocol):
    sims = [named("a", lora_paths=["sql"], protocol=protocol), named("m:7b", protocol=protocol)]
    aliases = {"m": "a", "bare": "sql", "full": "a:sql"}
    cluster = await start(count=2, sim=sims, model_aliases=aliases)

    async def reply(name):
        body = {"messages": HELLO, "max_tokens": 8, "temperature": 0, "model": name}
        return (await cluster.whole(CHAT, body))["choices"][0]["message"]

    assert await reply("m") == await reply("a") != await reply("sql")
    for name in "m:sql", "bare", "full":
        assert await reply(name) == await reply("sql")
        card = (await cluster.get(f"/v1/models/{name}")).json
        assert (card["id"], card["alias_of"], card["parent"]) == (name, "sql", "a")
    assert (await ask(cluster, "m:other")).status in (400, 404)
    assert (await ask(cluster, "m:7b")).json["model"] == "m:7b"


async def test_vllm_gets_the_name_that_it_knows(start):
    cluster = await start(count=0, model_aliases={"gpt-4o": "base", "tuned": "sql"})
    async with plain_worker() as worker:
        worker.cards.append({"id": "sql", "parent": "base"})
        await join(cluster, worker)
        for alias, name in ("gpt-4o", "base"), ("tuned", "sql"):
            assert (await ask(cluster, alias)).json["model"] == name
            assert json.loads(worker.bodies[-1]) == BODIES[CHAT] | {"model": name}


@protocols
async def test_sessions_and_stored_responses_record_the_real_name(start, protocol):
    sims = [named("a", protocol=protocol), named("b", protocol=protocol)]
    flags = {"model_aliases": {"big": "b"}, "tokenize_in_router": protocol == "http"}
    cluster = await start(count=2, sim=sims, **flags)
    for options, name in ({"model": "big"}, "a"), ({}, "big"):
        agent = await Agent.open(cluster, **options)
        reply = await cluster.whole(agent.path + CHAT, BODIES[CHAT] | {"model": name})
        assert reply["model"] == "b"
        assert (await cluster.get(agent.path)).json["model"] == ("b" if options else None)
    body = {"model": "big", "input": "a", "max_output_tokens": 16}
    first = await cluster.whole("/v1/responses", body)
    second = await cluster.whole("/v1/responses", body | {"previous_response_id": first["id"]})
    assert (await cluster.get(f"/v1/responses/{second['id']}")).json["model"] == "b"
    assert cluster.workers[0].tokens_generated == 0
