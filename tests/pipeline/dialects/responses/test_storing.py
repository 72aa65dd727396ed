"""Stored responses, and the conversations that they make."""

import asyncio
import json
import os
import signal

import openai
import pytest

from tests.pipeline.dialects.chat.support import TAGGED_CALL, WARNING, last_prompt, saying
from tests.pipeline.dialects.responses.support import FORECAST, RESPONSES, add_up, stream
from tests.support.clusters import open_cluster
from tests.support.docs import example
from tests.support.peers import Store, eventually, has_ended, two_processes
from tests.support.simulators import simulator
from tokenway.config import RouterConfig
from tokenway.store import open_store


async def create(cluster, text, previous=None, says="ok", **fields):
    fields["previous_response_id"] = previous and previous["id"]
    return await cluster.whole(RESPONSES, {"input": text, **saying(cluster, says), **fields})


def path_of(response):
    return f"{RESPONSES}/{response['id']}"


def on_disk(folder):
    return b"".join(path.read_bytes() for path in folder.iterdir())


async def test_the_documented_example_continues_its_response(single, capsys):
    program = example("responses.md", "previous_response_id")
    await asyncio.to_thread(exec, program.replace("http://127.0.0.1:30000", single.url), {})
    assert capsys.readouterr().out.strip()
    assert "Name a colour." in last_prompt(single)


async def test_a_chain_has_the_prompt_of_its_whole_history(agent):
    tools = {"tools": [FORECAST]}
    first = await create(
        agent, "Sky?", None, f"<think>Hm</think>{TAGGED_CALL}", instructions="Old", **tools
    )
    result = {
        "type": "function_call_output",
        "call_id": first["output"][1]["call_id"],
        "output": "snow",
    }
    body = {"input": [result], "previous_response_id": first["id"], **saying(agent, "Snow.")}
    second = add_up(await stream(agent, body))
    assert (await agent.get(path_of(second))).json == second
    await create(agent, "Another branch", first)
    third = await create(agent, "Why?", second, instructions="New", **tools)
    chained = last_prompt(agent)

    asked = [{"role": "user", "content": text} for text in ("Sky?", "Why?")]
    history = [asked[0], *first["output"], result, *second["output"], asked[1]]
    references = [{"id": item["id"]} if "id" in item else item for item in history]
    async with openai.AsyncOpenAI(base_url=f"{agent.url}/v1", api_key="-") as client:
        pages = client.responses.input_items.list(third["id"], order="asc", limit=4)
        listed = [item.to_dict() async for item in pages]
        newest = (await client.responses.input_items.list(third["id"], limit=1)).data
        assert (await client.responses.retrieve(third["id"])).output_text == "ok"
    assert [item.to_dict() for item in newest] == listed[-1:]
    for items in history, references, listed:
        await create(agent, items, instructions="New", **tools)
        assert last_prompt(agent) == chained
    assert "Old" not in chained
    for query, field in ("?stream=true", "stream"), ("/input_items?after=x", "after"):
        assert (await agent.get(path_of(third) + query)).error["param"] == field


async def test_a_chain_is_stored_once_and_erased_with_its_last_response(start, tmp_path):
    cluster = await start(state_dir=str(tmp_path))
    chain = [await create(cluster, "SHARED", instructions="PRIVATE")]
    for _ in range(5):
        chain.append(await create(cluster, "More", chain[-1]))
    await create(cluster, "UNSTORED", chain[-1], store=False)

    for response in chain[:-1]:
        assert (await cluster.call("DELETE", path_of(response))).json["deleted"]
    assert [on_disk(tmp_path).count(word) for word in (b"SHARED", b"PRIVATE", b"UNSTORED")] == [
        1,
        0,
        0,
    ]
    await create(cluster, "Still", chain[-1], store=False)
    assert "SHARED" in last_prompt(cluster)

    await cluster.call("DELETE", path_of(chain[-1]))
    assert b"SHARED" not in on_disk(tmp_path)
    for method, path in ("GET", ""), ("DELETE", ""), ("GET", "/input_items"):
        answer = await cluster.call(method, path_of(chain[0]) + path)
        assert (answer.status, answer.error["code"]) == (404, "response_not_found")


async def test_a_response_keeps_its_history_if_that_is_deleted_meanwhile(single):
    first = await create(single, "Earlier")
    await single.whole("/pause_generation", {})
    second = asyncio.create_task(create(single, "Later", first))

    async def has_read_it():
        return await single.metric("tokenway_stage_seconds_count", stage="preparation") == 2

    await eventually(has_read_it)
    await single.call("DELETE", path_of(first))
    await single.whole("/continue_generation", {})
    await create(single, "Last", await second)
    assert "Earlier" in last_prompt(single)


async def test_an_expired_id_is_an_error_that_says_so(start):
    cluster = await start(response_ttl_secs=0.05)
    response = await create(cluster, "a")

    async def refusal():
        body = {"input": "b", "previous_response_id": response["id"], "max_output_tokens": 1}
        return (await cluster.post(RESPONSES, body)).json["error"]

    error = await eventually(refusal)
    assert (error["code"], "expired" in error["message"]) == ("previous_response_not_found", True)


async def test_a_response_that_is_not_stored_says_so(start):
    off, small = await start(disable_response_store=True), await start(store_max_mb=0.001)
    for cluster in off, small:
        response = await create(cluster, "a")
        assert (response["store"], (await cluster.get(path_of(response))).status) == (False, 404)
    answer = await off.post(RESPONSES, {"input": "a", "store": True})
    assert "--disable-response-store" in answer.headers[WARNING]
    assert "--disable-response-store" in (await off.get(path_of(answer.json))).text


async def test_it_lasts_through_a_restart_only_with_a_state_dir(tiny_model, tmp_path):
    for flags, status in ({"state_dir": str(tmp_path)}, 200), ({}, 404):
        async with open_cluster(tiny_model, "single", **flags) as cluster:
            response = await create(cluster, "a")
        async with open_cluster(tiny_model, "single", **flags) as cluster:
            assert (await cluster.get(path_of(response))).status == status


async def test_the_first_format_of_a_response_opens(start, tmp_path):
    key = "resp_tw" + "0" * 32
    said = {"id": "m", "type": "message", "role": "assistant", "content": "Said"}
    turn = {
        "version": 1,
        "id": key,
        "input": [{"role": "user", "content": "Asked"}],
        "output": [said],
    }
    records = [turn, {"version": 1, "response": {"id": key, "output": None}}]
    async with open_store(RouterConfig(state_dir=str(tmp_path))) as store:
        for log in key, f"team/{key}":
            await store.append(log, [json.dumps(record).encode() for record in records], 60)
    cluster = await start(state_dir=str(tmp_path), trust_tenant_header=True)
    for headers in {"X-SMG-Tenant-Id": "team"}, {}:
        response = (await cluster.get(f"{RESPONSES}/{key}", headers=headers)).json
        assert response == {"id": key, "output": [said]}
    await create(cluster, "More", response)
    assert "Asked<|im_end|>\n<|im_start|>assistant\nSaid" in last_prompt(cluster)


async def test_another_replica_finds_it_and_an_outage_costs_only_the_copy(start, tmp_path):
    valkey = Store(tmp_path)
    await valkey.start()
    try:
        one, other = [await start(state_url=valkey.url) for _ in range(2)]
        first = await create(one, "Earlier")
        second = await create(other, "Later", first)
        assert "Earlier" in last_prompt(other)
        assert (await one.get(path_of(second))).json == second
    finally:
        valkey.kill()
    assert (await create(one, "a"))["store"] is False
    answer = await one.post(RESPONSES, {"input": "a", "previous_response_id": first["id"]})
    assert (answer.status, answer.error["code"]) == (503, "store_failed")


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
async def test_another_process_finds_it_and_the_file_goes_with_the_router(
    tiny_model, tmp_path, ending
):
    variables = os.environ | {"TMPDIR": str(tmp_path)}
    async with (
        simulator(tiny_model) as worker,
        two_processes(
            "--worker-urls", worker.url, "--model-path", tiny_model, env=variables
        ) as router,
    ):
        children = router.children
        one, other = [await router.client_of(child) for child in children]
        body = {"input": "a", "max_output_tokens": 2}

        async def is_ready():
            return (await one.post(RESPONSES, body | {"store": False})).status == 200

        await eventually(is_ready)
        assert not list(tmp_path.glob("tokenway-store-*"))
        response = await one.whole(RESPONSES, body)
        assert (await other.get(path_of(response))).json == response
        [folder] = tmp_path.glob("tokenway-store-*")
        assert {path.stat().st_mode & 0o077 for path in (folder, *folder.iterdir())} == {0}

        async def has_stopped():
            return router.process.poll() is not None and all(map(has_ended, children))

        router.process.send_signal(ending)
        await eventually(has_stopped)
        assert not folder.exists()
