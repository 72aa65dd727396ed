"""What one tenant cannot see of another, or do to it."""

import asyncio
import json

import anthropic
import openai
import pytest

from tests.router.api.grpc.support import generate
from tests.router.backends.test_openai_workers import plain_worker
from tests.support.clusters import CHAT, HELLO
from tests.support.routing import EXPLAIN, body, ids, legs
from tests.support.scripted_worker import scripted_worker
from tests.support.simulators import until
from tests.support.tenants import ADMIN, key_of, tenant_flags

RESPONSES = "/v1/responses"
ASK = {"messages": HELLO, "max_tokens": 1}
BRIEF = {"model": "m", "max_output_tokens": 2}
FLAG = "--isolate-tenant-caches"


@pytest.fixture
def flags(tmp_path):
    return tenant_flags(tmp_path, a={}, b={}, limited={"models": ["other"]})


async def tries(cluster, response_id, item_id, **options):
    """Every use of a stored response, with the ids taken out of the answers."""
    path = f"{RESPONSES}/{response_id}"
    reference = [{"type": "item_reference", "id": item_id}, *HELLO]
    follow = {"input": "a", "previous_response_id": response_id}
    answers = [
        await cluster.get(path, **options),
        await cluster.get(path + "/input_items", **options),
        await cluster.post(RESPONSES, BRIEF | follow, **options),
        await cluster.post(RESPONSES, BRIEF | {"input": reference}, **options),
        await cluster.call("DELETE", path, **options),
    ]
    return [(one.status, one.text.replace(response_id[-32:], "")) for one in answers]


async def test_anothers_response_is_an_unknown_one(start, flags):
    cluster = await start(**flags, api_key="k-default")
    async with openai.AsyncOpenAI(base_url=cluster.url + "/v1", api_key="k-a") as client:
        first = await client.responses.create(input="one", **BRIEF)
        made = await client.responses.create(input="two", previous_response_id=first.id, **BRIEF)
        assert len((await client.responses.input_items.list(made.id)).data) == 3
    both = made.id, made.output[0].id
    unknown = [one.replace(made.id[-32:], "0" * 32) for one in both]
    for other in key_of("b"), key_of("default"):
        seen = await tries(cluster, *both, **other)
        assert [status for status, _ in seen] == [404, 404, 400, 400, 404]
        assert seen == await tries(cluster, *unknown, **other)
    assert {status for status, _ in await tries(cluster, *both, **key_of("a"))} == {200}


async def test_what_was_stored_without_tenants_is_defaults(start, flags, tmp_path):
    before = await start(state_dir=str(tmp_path))
    made = await before.whole(RESPONSES, BRIEF | {"input": "one"})
    session = "/sessions/" + (await before.whole("/sessions", {}))["session_id"]
    await before.whole(session + CHAT, ASK)
    after = await start(state_dir=str(tmp_path), api_key="k-default", **flags)
    for path in f"{RESPONSES}/{made['id']}", f"{session}/v1/models":
        assert (await after.get(path, **key_of("a"))).status == 404
        assert (await after.get(path, **key_of("default"))).status == 200


async def test_names_in_a_trusted_header_have_their_own_responses(start):
    cluster = await start(trust_tenant_header=True)
    x, y = ({"headers": {"X-SMG-Tenant-Id": name}} for name in "xy")
    path = f"{RESPONSES}/{(await cluster.whole(RESPONSES, BRIEF | {'input': 'a'}, **x))['id']}"
    assert [(await cluster.get(path, **who)).status for who in (x, y, {})] == [200, 404, 404]


async def test_a_response_that_a_worker_stores_is_its_tenants(start, flags):
    cluster = await start(count=0, **flags)
    async with scripted_worker() as worker:
        worker.script = lambda asked: [json.dumps({"id": asked["request_id"]}).encode()]
        await cluster.whole("/workers", {"url": worker.url}, **ADMIN)
        made = (await cluster.whole(RESPONSES, {"input": "a"}, **key_of("a")))["id"]
        follow = {"input": "b", "previous_response_id": made}
        refused = await cluster.post(RESPONSES, follow, **key_of("b"))
        assert (refused.status, refused.error["code"]) == (400, "previous_response_not_found")
        assert len(worker.bodies) == 1
        await cluster.whole(RESPONSES, follow, **key_of("a"))
        same = await cluster.post(RESPONSES, {"input": "a", "request_id": made}, **key_of("b"))
        assert same.json["id"] != made
        assert "request_id: ignored" in same.headers["X-Tokenway-Warning"]

        worker.script = lambda _: [b"{}"]
        await cluster.whole("/encode", {"text": "a", "rid": "r"}, **key_of("a"))
        assert json.loads(worker.bodies[-1]) == {"text": "a"}


async def in_session(cluster, name, tenant):
    path, options = f"/sessions/{name}", key_of(tenant)
    answers = [
        await cluster.get(path + "/v1/models", **options),
        await cluster.post(path + "/v1/messages/count_tokens", {"messages": HELLO}, **options),
        await cluster.post(path + "/v1/messages", ASK, **options),
        await cluster.post(path + RESPONSES, BRIEF | {"input": "a"}, **options),
        await cluster.post(path + CHAT, ASK, **options),
    ]
    return [(one.status, one.text.replace(name, "")) for one in answers]


async def test_anothers_session_is_an_unknown_one(start, flags):
    cluster = await start(**flags)
    await cluster.whole("/sessions", {"session_id": "NAMED", "tenant": "a"}, **ADMIN)
    await cluster.whole("/sessions", {"session_id": "CLAIMED"}, **ADMIN)
    async with anthropic.AsyncAnthropic(
        base_url=cluster.url + "/sessions/CLAIMED/v1", api_key="k-a"
    ) as client:
        await client.messages.create(model="m", **ASK)
    unknown = await in_session(cluster, "UNKNOWN", "b")
    assert {status for status, _ in unknown} == {404}
    for name in "NAMED", "CLAIMED":
        assert await in_session(cluster, name, "b") == unknown
        assert {status for status, _ in await in_session(cluster, name, "a")} == {200}
        assert (await cluster.get(f"/sessions/{name}", **ADMIN)).json["tenant"] == "a"

    for tenant, status, param in ("nobody", 400, "tenant"), ("limited", 403, "model"):
        refused = await cluster.post("/sessions", {"tenant": tenant}, **ADMIN)
        assert (refused.status, refused.error["param"]) == (status, param)
    await cluster.whole("/sessions", {"session_id": "FIXED", "model": "m"}, **ADMIN)
    assert (await cluster.post("/sessions/FIXED" + CHAT, ASK, **key_of("limited"))).status == 403


async def test_of_two_first_turns_only_one_tenants_is_recorded(start, flags):
    cluster = await start(**flags)
    await cluster.whole("/sessions", {"session_id": "s"}, **ADMIN)
    traffic = cluster.router.pipeline.traffic
    traffic.pause()
    both = asyncio.gather(*(cluster.post("/sessions/s" + CHAT, ASK, **key_of(t)) for t in "ab"))
    await until(lambda: traffic.waiting == 2)
    traffic.resume()
    by_status = dict(zip((answer.status for answer in await both), "ab", strict=True))
    session = (await cluster.get("/sessions/s", **ADMIN)).json
    assert by_status.keys() == {200, 404}
    assert (session["tenant"], len(session["turns"])) == (by_status[200], 1)


@pytest.mark.parametrize("protocol", ["grpc", "http"])
async def test_the_same_rid_and_routing_key_do_not_meet(start, flags, protocol):
    sim = {"protocol": protocol, "decode_step_seconds": 0.002}
    cluster = await start(count=2, sim=sim, policy="manual", assignment_mode="min_group", **flags)

    async def ask(tenant, tokens, key):
        headers = key_of(tenant)["headers"] | EXPLAIN | {"X-SMG-Routing-Key": key}
        return await cluster.post("/generate", body([5], tokens, rid="same"), headers=headers)

    assert len({legs(await ask(tenant, 1, "k"))[0]["worker"] for tenant in "ab"}) == 2
    await ask("b", 1, "next")  # One of b's two keys is now on a's worker.
    staying, *leaving = (
        asyncio.create_task(ask(*asked))
        for asked in (("a", 100, "k"), ("b", 400, "k"), ("b", 400, "next"))
    )
    await until(lambda: len(cluster.router.pipeline.traffic.running) == 3)
    for task in leaving:
        task.cancel()
    assert len((await staying).json["output_ids"]) == 100


KINDS = {
    "grpc": {},
    "relayed": {"sim": {"protocol": "http"}},
    "http-samples": {"sim": {"protocol": "http"}, "tokenize_in_router": True},
}


@pytest.mark.parametrize("kind", KINDS)
async def test_each_tenant_has_its_own_cache(open_door, flags, kind):
    shared = await open_door(**flags, **KINDS[kind])
    apart = await open_door(count=2, isolate_tenant_caches=True, **flags, **KINDS[kind])

    async def is_cached(cluster, tenant, **fields):
        headers = key_of(tenant)["headers"] | EXPLAIN
        answer = await cluster.post("/generate", body(ids(1), **fields), headers=headers)
        was_cached = answer.json["meta_info"]["cached_tokens"] > 0
        if cluster is apart:
            assert (legs(answer)[0]["cached_tokens"] > 0) == was_cached
        return was_cached

    assert [await is_cached(shared, tenant) for tenant in "ab"] == [False, True]
    for fields in {}, {"cache_salt": "x"}, {"extra_key": "x"}:
        hits = [await is_cached(apart, tenant, **fields) for tenant in "abab"]
        assert hits == [False, False, True, True]
    batch = body([ids(1)] * 2, cache_salt=["x", "new"])
    single = await open_door(isolate_tenant_caches=True, **flags, **KINDS[kind])
    await is_cached(single, "a", cache_salt="x")
    replies = await single.whole("/generate", batch, **key_of("a"))
    assert [one["meta_info"]["cached_tokens"] > 0 for one in replies] == [True, False]
    request = generate(input_ids=ids(1), extra_json='{"cache_salt": "x"}')
    for key, was_cached in ("k-a", True), ("k-b", False):
        reply = await single.door.Generate(request, metadata=[("x-api-key", key)])
        assert (reply.usage.cached_tokens > 0) == was_cached


async def test_a_worker_that_takes_no_salt_gets_no_request(start, flags):
    flags |= {"isolate_tenant_caches": True}
    mixed = await start(count=2, sim=[{"stock_protocol": True}, {}], policy="round_robin", **flags)
    for _ in range(2):
        await mixed.whole(CHAT, ASK, **key_of("a"))
    assert [worker.tokens_generated for worker in mixed.workers] == [0, 2]

    for sim, path, fields in [
        ({"stock_protocol": True}, CHAT, ASK),
        ({"is_embedding": True}, "/v1/embeddings", {"input": "a"}),
        ({"is_embedding": True, "protocol": "http"}, "/v1/embeddings", {"input": "a"}),
        ({"protocol": "http"}, "/v1/messages", ASK),
    ]:
        cluster = await start(sim=sim, **flags)
        refused = await cluster.post(path, fields, **key_of("a"))
        assert (refused.status, FLAG in refused.text) == (400, True), sim


@pytest.mark.parametrize(("owner", "status"), [("vllm", 200), ("llamacpp", 400)])
async def test_of_other_servers_only_vllm_takes_a_salt(start, flags, owner, status):
    cluster = await start(count=0, isolate_tenant_caches=True, **flags)
    async with plain_worker(owner) as worker:
        await cluster.whole("/workers", {"url": worker.url}, **ADMIN)
        for tenant in "ab":
            for path, fields in (CHAT, ASK), (RESPONSES, {"input": "a"}):
                assert (await cluster.post(path, fields, **key_of(tenant))).status == status
    salts = {json.loads(sent)["cache_salt"] for sent in worker.bodies}
    assert len(salts) == (2 if status == 200 else 0)
