"""LoRA adapters by name. The simulator gives each one an output of its own."""

import openai
import pytest

from tests.support.clusters import CHAT, COMPLETIONS, HELLO
from tests.support.routing import body, ids, join, route
from tests.support.simulators import Fault, simulator, until
from tokenway.backends.sglang.settings import launched_loras

BASE = {"served_model_name": "base"}
BOTH = BASE | {"lora_paths": ["red=/loras/r", "blue=/loras/b"]}
KINDS = {"grpc": {}, "stock": {"stock_protocol": True}, "http": {"protocol": "http"}}


@pytest.fixture(params=KINDS)
def kind(request):
    return KINDS[request.param]


async def output(cluster, **fields):
    return (await cluster.whole("/generate", body([5, 6], 6, **fields)))["output_ids"]


async def test_every_spelling_reaches_the_adapter(start, layout, kind):
    cluster = await start(layout, sim=BOTH | kind)
    async with openai.AsyncOpenAI(base_url=cluster.url + "/v1", api_key="-") as client:

        async def says(model, **extra):
            reply = await client.chat.completions.create(
                model=model, messages=HELLO, max_tokens=6, extra_body=extra
            )
            return reply.choices[0].message.content

        base, red, blue = [await says(model) for model in ("base", "red", "blue")]
        assert len({base, red, blue}) == 3
        assert await says("default") == await says("base", lora_path=None) == base
        assert await says("base:red") == await says("any", lora_path="red") == red
        cards = [(card.id, card.parent) for card in (await client.models.list()).data]
        assert cards == [("base", None), ("blue", "base"), ("red", "base")]
        assert (await client.models.retrieve("base:red")).id == "red"
    red = await output(cluster, lora_path="red")
    assert red == await output(cluster, model="red") == await output(cluster, model="base:red")
    assert red != await output(cluster)


async def test_a_batch_has_an_adapter_for_each_prompt(start, kind):
    cluster = await start(sim=BOTH | kind)
    names = ["red", None, "blue"]
    batch = await cluster.whole("/generate", body([[5, 6]] * 3, 6, lora_path=names))
    assert [one["output_ids"] for one in batch] == [
        await output(cluster, lora_path=name) for name in names
    ]
    texts = await cluster.whole(COMPLETIONS, {"prompt": ["a"] * 3, "lora_path": names})
    assert len({choice["text"] for choice in texts["choices"]}) == 3
    short = await cluster.post("/generate", body([[5, 6]] * 3, lora_path=names[:2]))
    assert (short.status, "lora_path" in short.text) == (400, True)


async def test_an_unknown_adapter_is_named_and_never_the_base_model(start, kind):
    with_some, with_none = await start(sim=BOTH | kind), await start(sim=BASE | kind)
    spellings = [{"lora_path": "green"}, {"lora_path": ["green"]}, {"model": "base:green"}]
    for cluster, more in (with_some, [{"model": "green"}]), (with_none, []):
        for fields in spellings + more:
            for path, asked in ("/generate", body([[5]])), (CHAT, {"messages": HELLO}):
                answer = await cluster.post(path, asked | fields)
                assert (answer.status in (400, 404), "'green'" in answer.text) == (True, True)
        assert cluster.worker.tokens_generated == 0
    assert (await with_some.get("/v1/models/green")).status == 404
    clash = await with_some.post(CHAT, {"messages": HELLO, "model": "red", "lora_path": "blue"})
    assert (clash.status, clash.error["param"]) == (400, "lora_path")


@pytest.mark.parametrize("other", ["grpc", "http"])
async def test_only_workers_with_the_adapter_are_chosen(start, kind, other):
    sims = [BASE | {"lora_paths": ["red"]} | kind, BASE | {"lora_paths": ["blue"]} | KINDS[other]]
    cluster = await start(count=2, sim=sims, policy="round_robin")
    for name, worker in zip(("red", "blue"), cluster.workers, strict=True):
        chosen = {(await route(cluster, [5], lora_path=name))["worker"] for _ in range(3)}
        assert chosen == {worker.url}


async def test_half_a_pair_is_not_enough(start):
    cluster = await start("pair", sim=[BOTH, BASE])
    answer = await cluster.post("/generate", body([5], lora_path="red"))
    assert (answer.status, "'red'" in answer.error["message"]) == (503, True)


async def test_an_http_worker_serves_an_adapter_at_once_and_lists_it_at_the_next_probe(start):
    cluster = await start(sim=BOTH | KINDS["http"], health_check_interval_secs=3600)
    cluster.worker._serving.worker.engine.card.loras["new"] = "/loras/n"
    assert await output(cluster, model="new") != await output(cluster)
    registry = cluster.router.registry
    await registry.describe(registry.members[0])
    assert (await cluster.get("/v1/models/new")).json["parent"] == "base"


async def test_a_route_without_adapters_refuses_one(start):
    cluster = await start(sim=BOTH | KINDS["http"])
    answer = await cluster.post("/v1/responses", {"model": "red", "input": "a"})
    assert (answer.status, answer.error["param"]) == (400, "model")


async def test_an_adapter_leads_to_its_own_model_among_several(start, tiny_model):
    cluster = await start(sim=BOTH)
    async with simulator(tiny_model, served_model_name="other", lora_paths=["red", "tan"]) as other:
        await join(cluster, other)
        for name, worker in ("blue", cluster.worker), ("tan", other), ("other:red", other):
            assert (await route(cluster, [5], model=name))["worker"] == worker.url
        unclear = await cluster.post("/generate", body([5], model="red"))
        assert (unclear.status, "base:red or other:red" in unclear.text) == (400, True)


async def test_a_resume_keeps_the_adapter(start):
    sims = [BOTH, BASE, BOTH]
    cluster = await start(count=3, sim=sims, policy="round_robin", retry_initial_backoff_ms=1)
    expected = await output(cluster, lora_path="red")
    for worker in cluster.workers:
        worker.settings.faults = [] if worker.requests else [Fault("fail", after_tokens=3)]
    reply = await cluster.whole("/generate", body([5, 6], 6, lora_path="red"))
    assert (reply["output_ids"], reply["meta_info"]["resumed"]) == (expected, 1)
    assert cluster.workers[1].requests == []


async def test_adapters_keep_their_prefixes_apart_in_every_spelling(start, kind):
    cluster = await start(count=2, sim=BOTH | kind)
    asked = [{"lora_path": "red"}, {}, {"model": "blue"}, {"model": "base:red"}, {"model": "red"}]
    cached = [(await route(cluster, ids(1), **fields))["cached_tokens"] for fields in asked]
    assert cached == [0, 0, 0, 256, 256]


async def test_kv_events_credit_the_adapter_alone(start):
    cluster = await start(count=2, sim=BOTH | {"kv_events": True})
    worker, other_router = cluster.workers[0], await start(count=0)
    await join(other_router, worker)
    await until(lambda: worker.kv_subscribers)
    await route(other_router, ids(1), lora_path="red")
    await until(lambda: cluster.router.registry.find(worker.url).worker.cache.tokens)
    assert (await route(cluster, ids(1)))["cached_tokens"] == 0
    assert (await route(cluster, ids(1), lora_path="red"))["cached_tokens"] == 256


def test_each_form_of_reported_lora_paths_gives_the_engines_id():
    """SGLang 0.5.23 served `--lora-paths red=red` under this id."""
    known = "e3af61a97d3456d4948ee70f0a05d2a8"
    for entry in (
        "red=red",
        "red",
        {"lora_name": "red", "lora_path": "red"},
        {"lora_name": "red", "lora_path": "elsewhere", "lora_id": known},
        f"LoRARef(lora_id={known}, lora_name=red, lora_path=elsewhere, pinned=False)",
    ):
        assert launched_loras([entry]) == {"red": known}
