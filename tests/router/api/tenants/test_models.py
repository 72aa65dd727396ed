"""A tenant's `models`, however a request names one."""

import anthropic
import grpc
import openai
import pytest

from tests.router.api.grpc.support import chat
from tests.router.backends.test_openai_workers import plain_worker
from tests.support.clusters import CHAT, COMPLETIONS, HELLO
from tests.support.mounts import until_loaded
from tests.support.routing import body
from tests.support.tenants import ADMIN, key_of, tenant_flags

ASK = {"messages": HELLO, "max_tokens": 1}
BODIES = {
    CHAT: ASK,
    COMPLETIONS: {"prompt": "a", "max_tokens": 1},
    "/generate": body([5]),
    "/v1/responses": {"input": "a"},
    "/v1/messages": ASK,
    "/v1/messages/count_tokens": {"messages": HELLO},
    "/v1/tokenize": {"prompt": "a"},
    "/v1/detokenize": {"tokens": [5]},
    "/v1/embeddings": {"input": "a"},
    "/v1/rerank": {"query": "a", "documents": ["b"]},
}


@pytest.fixture(params=["grpc", "http"])
def protocol(request):
    return {"protocol": request.param}


async def listed(cluster, tenant):
    return {card["id"] for card in (await cluster.get("/v1/models", **key_of(tenant))).json["data"]}


async def test_another_model_is_refused_on_every_route(open_door, tmp_path, protocol):
    flags = tenant_flags(
        tmp_path,
        a={"models": ["llama"]},
        by_alias={"models": ["small"]},
        free={},
        out={"models": []},
    )
    sims = [protocol | {"served_model_name": name} for name in ("llama", "secret")]
    aliases = {"small": "llama", "big": "secret"}
    cluster = await open_door(count=2, sim=sims, model_aliases=aliases, **flags)
    for path, fields in BODIES.items():
        for name in "secret", "big", "unknown":
            answer = await cluster.post(path, fields | {"model": name}, **key_of("a"))
            assert (answer.status, "whose models are: llama" in answer.text) == (403, True), path
            assert f"{name!r} is not available" in answer.text
    for path in "/v1/models/secret", "/v1/models/big", "/model_info?model=secret":
        assert (await cluster.get(path, **key_of("a"))).status == 403
    assert (await cluster.post(CHAT, ASK, **key_of("out"))).status == 403

    async with openai.AsyncOpenAI(base_url=cluster.url + "/v1", api_key="k-a") as client:
        with pytest.raises(openai.PermissionDeniedError) as raised:
            await client.chat.completions.create(model="secret", **ASK)
        assert (raised.value.code, raised.value.param) == ("model_not_allowed", "model")
    async with anthropic.AsyncAnthropic(base_url=cluster.url, api_key="k-a") as client:
        with pytest.raises(anthropic.PermissionDeniedError) as raised:
            await client.messages.create(model="secret", **ASK)
        assert raised.value.body["error"]["type"] == "permission_error"
    with pytest.raises(grpc.aio.AioRpcError) as raised:
        await cluster.door.Chat(chat(model="secret"), metadata=[("x-api-key", "k-a")])
    assert raised.value.code() == grpc.StatusCode.PERMISSION_DENIED
    assert [worker.tokens_generated for worker in cluster.workers] == [0, 0]

    for tenant in "a", "by_alias":
        assert await listed(cluster, tenant) == {"llama", "small"}
        for named in {"model": "llama"}, {"model": "small"}, {}:
            await cluster.whole(CHAT, ASK | named, **key_of(tenant))
    assert (await cluster.get("/model_info", **key_of("a"))).json["served_model_name"] == "llama"
    assert [worker.tokens_generated for worker in cluster.workers] == [6, 0]
    assert await listed(cluster, "free") == {"llama", "small", "secret", "big"}
    assert await listed(cluster, "out") == set()


async def test_the_only_model_stands_in_only_for_those_who_may_use_it(start, tmp_path, protocol):
    flags = tenant_flags(tmp_path, a={"models": ["llama"]}, b={"models": ["gpt"]})
    cluster = await start(sim=protocol | {"served_model_name": "llama"}, **flags)
    for name in "gpt", "default", "", None, 7, ["llama"]:
        assert (await cluster.post(CHAT, ASK | {"model": name}, **key_of("b"))).status == 403
    assert (await cluster.get("/model_info", **key_of("b"))).status == 403
    await cluster.whole(CHAT, ASK | {"model": "gpt"}, **key_of("a"))


async def test_an_adapter_is_a_model_of_its_own(start, tmp_path, protocol):
    lists = {"base": ["base"], "red": ["red"], "blue": ["base:blue"], "all": ["base:*"]}
    flags = tenant_flags(tmp_path, **{name: {"models": names} for name, names in lists.items()})
    sim = protocol | {"served_model_name": "base", "lora_paths": ["red=/r", "blue=/b"]}
    cluster = await start(sim=sim, **flags)

    async def users(path, fields):
        statuses = {t: (await cluster.post(path, fields, **key_of(t))).status for t in lists}
        assert set(statuses.values()) <= {200, 403}
        return {tenant for tenant, status in statuses.items() if status == 200}

    for fields in {}, {"model": "base"}:
        assert await users(CHAT, ASK | fields) == {"base"}
    for fields in {"model": "red"}, {"model": "base:red"}, {"model": "base", "lora_path": "red"}:
        assert await users(CHAT, ASK | fields) == {"red", "all"}
    assert await users("/generate", body([[5], [6]], lora_path=["red", "blue"])) == {"all"}
    assert await users("/generate", body([[5], [6]], lora_path=["red", None])) == set()
    shown = [await listed(cluster, tenant) for tenant in lists]
    assert shown == [{"base"}, {"red"}, {"blue"}, {"red", "blue"}]
    assert (await cluster.get("/v1/models/blue", **key_of("red"))).status == 403
    typo = await cluster.post(CHAT, ASK | {"model": "base:green"}, **key_of("red"))
    assert (typo.status, "blue" in typo.text) == (403, False)


async def test_an_alias_can_stand_before_an_adapter_in_the_list(start, tmp_path):
    flags = tenant_flags(tmp_path, red={"models": ["small:red"]}, all={"models": ["small:*"]})
    sim = {"served_model_name": "base", "lora_paths": ["red=/r", "blue=/b"]}
    cluster = await start(sim=sim, model_aliases={"small": "base"}, **flags)
    statuses = [
        (await cluster.post(CHAT, ASK | {"model": name}, **key_of(tenant))).status
        for tenant in ("red", "all")
        for name in ("small:red", "base:blue", "small")
    ]
    assert statuses == [200, 403, 403, 200, 200, 403]


async def test_an_alias_without_workers_is_an_outage_only_for_its_tenants(start, tmp_path):
    flags = tenant_flags(tmp_path, a={"models": ["llama"]}, b={"models": ["secret"]})
    aliases = {"big": "secret"}
    cluster = await start(sim={"served_model_name": "llama"}, model_aliases=aliases, **flags)
    for call in ("POST", CHAT, ASK | {"model": "big"}), ("GET", "/v1/models/big"):
        answer = await cluster.call(*call, **key_of("a"))
        assert (answer.status, "secret" in answer.text) == (403, False)
        assert (await cluster.call(*call, **key_of("b"))).status == 503


async def test_an_unserved_name_is_warned_of_also_after_a_reload(start, tmp_path, name_warnings):
    good = ["llama", "small", "red", "small:red", "llama:*"]
    flags = tenant_flags(tmp_path, a={"models": [*good, "lama"]})
    sim = {"served_model_name": "llama", "lora_paths": ["red=/r"]}
    cluster = await start(sim=sim, model_aliases={"small": "llama"}, **flags)
    tenant_flags(tmp_path, a={"models": [*good, "lama"]}, b={"models": ["qwen:*"]})
    cluster.router.reload()
    await until_loaded(cluster, "tenants", tmp_path / "tenants.yaml")
    assert name_warnings == [
        "the tenant a: models has 'lama', which is not served; did you mean 'llama'?",
        "the tenant b: models has 'qwen:*', which is not served",
    ]


async def test_a_relayed_body_hides_no_adapter(start, tmp_path):
    sim = {"protocol": "http", "served_model_name": "base", "lora_paths": ["red=/r", "blue=/b"]}
    cluster = await start(sim=sim, **tenant_flags(tmp_path, a={"models": ["base", "red"]}))
    for path, fields, status in [
        (CHAT, ASK | {"model": "any:blue", "lora_path": "red"}, 403),
        (CHAT, ASK | {"model": "base:blue" + " " * 2**20}, 400),
        ("/generate", body([5], lora_id="1"), 400),
    ]:
        assert (await cluster.post(path, fields, **key_of("a"))).status == status
    assert cluster.worker.tokens_generated == 0


async def test_a_servers_further_models_are_not_its_first(start, tmp_path):
    flags = tenant_flags(tmp_path, a={"models": ["base"]}, b={"models": ["other"]})
    cluster = await start(count=0, **flags)
    async with plain_worker("library") as worker:
        worker.cards.append({"id": "other"})
        await cluster.whole("/workers", {"url": worker.url}, **ADMIN)
        statuses = [
            (await cluster.post(CHAT, ASK | {"model": name}, **key_of(tenant))).status
            for tenant in "ab"
            for name in ("base", "other", None)
        ]
    assert statuses == [200, 403, 200, 403, 200, 403]
