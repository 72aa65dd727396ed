"""A request is answered by the model that it names, or is told that it was not."""

from dataclasses import replace

import grpc
import pytest

from tests.support.clusters import CHAT, COMPLETIONS, HELLO
from tests.support.peers import two_processes
from tests.support.routing import body, join
from tests.support.simulators import Fault, simulator, until
from tokenway.fleet.models import NameHistory
from tokenway.v1 import inference_pb2 as pb
from tokenway.v1.inference_pb2_grpc import InferenceStub

WARNING = "X-Tokenway-Warning"
NO_PROBES = {"health_check_interval_secs": 3600}
BODIES = {
    "/generate": body("a"),
    CHAT: {"messages": HELLO, "max_tokens": 1},
    COMPLETIONS: {"prompt": "a", "max_tokens": 1},
    "/v1/tokenize": {"prompt": "a"},
    "/v1/detokenize": {"tokens": [5]},
}


@pytest.fixture(params=["grpc", "http"])
def protocol(request):
    return {"protocol": request.param}


def named(name, **settings):
    return {"served_model_name": name, **settings}


async def ask(cluster, model, path=CHAT):
    fields = {} if model is None else {"model": model}
    return await cluster.post(path, BODIES.get(path, {"input": "a"}) | fields)


async def remove(cluster, worker):
    await cluster.whole("/remove_worker", {"url": worker.url})


def load_weights_from(worker, path):
    """SGLang then takes the path for its name, and keeps its tokenizer."""
    engine = worker._serving.worker
    tokenizer = engine.settings.tokenizer_path or engine.settings.model_path
    names = {"model_path": path, "served_model_name": path, "tokenizer_path": tokenizer}
    engine.settings = replace(engine.settings, **names)


async def test_a_name_that_was_served_is_never_another_models(start, protocol):
    sims = [named("a", lora_paths=["sql"], **protocol), named("b", **protocol)]
    cluster = await start(count=2, sim=sims, grpc_port=0)
    a, b = cluster.workers
    await remove(cluster, a)
    for name in "a", "sql", "a:sql":
        for path in *BODIES, "/v1/embeddings", "/v1/responses", "/v1/messages":
            answer = await ask(cluster, name, path)
            assert (answer.status, repr(name) in answer.error["message"]) == (503, True), path
        for path in f"/v1/models/{name}", f"/model_info?model={name}":
            assert (await cluster.get(path)).status == 503
    async with grpc.aio.insecure_channel(f"127.0.0.1:{cluster.router.grpc_port}") as channel:
        with pytest.raises(grpc.aio.AioRpcError) as failure:
            await InferenceStub(channel).Generate(pb.GenerateRequest(model="a", text="a"))
    assert failure.value.code() == grpc.StatusCode.UNAVAILABLE
    assert b.tokens_generated == 0
    assert [(await ask(cluster, name)).status for name in ("b", None, "default")] == [200] * 3
    await join(cluster, a)
    assert [(await ask(cluster, name)).status for name in ("a", "sql")] == [200] * 2


async def test_the_base_model_does_not_answer_for_an_adapter_that_left(start, protocol):
    sims = [named("a", lora_paths=["sql"], **protocol), named("a", **protocol)]
    cluster = await start(count=2, sim=sims)
    await remove(cluster, cluster.workers[0])
    assert (await ask(cluster, "sql")).status == 503


async def test_another_name_earns_a_warning_or_a_404(start, protocol):
    lax = await start(sim=named("a", **protocol))
    strict = await start(sim=named("a", **protocol), strict_model_names=True)
    for path in BODIES if protocol["protocol"] == "grpc" else ("/generate", CHAT, COMPLETIONS):
        answer = await ask(lax, "gpt-4o", path)
        warning = "model: 'a' answered, since 'gpt-4o' is not served"
        assert (answer.status, answer.headers[WARNING]) == (200, warning)
        answer = await ask(strict, "gpt-4o", path)
        assert (answer.status, answer.error["code"]) == (404, "model_not_found")
        for cluster in lax, strict:
            for name in "a", None, "", "default":
                answer = await ask(cluster, name, path)
                assert (answer.status, WARNING in answer.headers) == (200, False)
    assert (await strict.get("/v1/models/gpt-4o")).status == 404


async def test_strict_names_take_adapters_and_no_made_up_base(start, protocol):
    cluster = await start(sim=named("a", lora_paths=["sql"], **protocol), strict_model_names=True)
    assert [(await ask(cluster, name)).status for name in ("sql", "a:sql")] == [200, 200]
    answer = await cluster.post(CHAT, BODIES[CHAT] | {"model": "other", "lora_path": "sql"})
    assert answer.status == 404


async def test_a_port_that_is_taken_over_changes_pool_at_a_probe(start, protocol):
    sims = [named("a", **protocol), named("b", **protocol)]
    cluster = await start(count=2, sim=sims, health_check_interval_secs=0.05)
    # No probe finds the port closed.
    engine = cluster.workers[0]._serving.worker
    engine.settings = replace(engine.settings, served_model_name="b")
    await until(lambda: list(cluster.router.registry.pools) == ["b"])
    assert [w["model_id"] for w in (await cluster.get("/workers")).json["workers"]] == ["b", "b"]
    assert (await ask(cluster, "a")).status == 503


@pytest.mark.parametrize("stream", [False, True])
async def test_no_retry_or_resume_goes_to_a_port_taken_over(start, tiny_model, protocol, stream):
    cluster = await start(count=3, sim=named("a", **protocol), policy="round_robin", **NO_PROBES)
    failing, replaced, sound = cluster.workers
    asked = body([5, 6], 8, model="a", stream=stream)
    # A relayed stream can only restart, so it fails before its first token.
    relayed = protocol["protocol"] == "http"
    failing.settings.faults = [Fault("refuse") if relayed else Fault("fail", after_tokens=3)]
    await replaced.stop()
    async with simulator(tiny_model, port=replaced.port, **named("b", **protocol)) as other:
        answer = await cluster.post("/generate", asked)
        assert (other.requests, other.bodies) == ([], [])
        assert cluster.router.registry.find(other.url).pool_name == "b"
    assert len((answer.events[-2] if stream else answer.json)["output_ids"]) == 8
    assert sound.tokens_generated == (8 if relayed else 5)


async def test_a_worker_that_failed_is_asked_before_its_next_request(start, tiny_model, protocol):
    flags = {"disable_retries": True, **NO_PROBES}
    cluster = await start(sim=named("a", **protocol), **flags)
    await cluster.worker.stop()
    assert (await ask(cluster, "a")).status == 503
    async with simulator(tiny_model, port=cluster.worker.port, **named("b", **protocol)) as other:
        assert (await ask(cluster, "a")).status == 503
        assert other.tokens_generated == 0


async def test_new_weights_from_disk_keep_the_name(start, tiny_model):
    cluster = await start(count=2, sim={"protocol": "http"}, health_check_interval_secs=0.05)
    first, second = cluster.workers
    registry, name = cluster.router.registry, str(tiny_model)
    load_weights_from(first, "/steps/1")
    await until(lambda: registry.find(first.url).description.model_name == "/steps/1")
    assert [len(pool.workers) for pool in registry.pools.values()] == [2]
    # A trainer can also take the workers out while it updates them.
    for worker in first, second:
        await remove(cluster, worker)
        load_weights_from(worker, "/steps/2")
    for worker in first, second:
        await join(cluster, worker)
    assert list(registry.pools) == [name]
    for model in name, "/steps/2", None:
        answer = await ask(cluster, model)
        assert (answer.status, WARNING in answer.headers) == (200, False)
    assert [(await ask(cluster, model)).status for model in ("/steps/1", "policy")] == [200, 200]


@pytest.mark.parametrize("began_with_it", [True, False])
async def test_the_tokenizers_folder_keeps_the_name_only_for_its_own_model(
    start, tiny_model, began_with_it
):
    cluster = await start(sim=named("a", protocol="http"), health_check_interval_secs=0.05)
    worker, registry, folder = cluster.worker, cluster.router.registry, str(tiny_model)
    if not began_with_it:
        await remove(cluster, worker)
        load_weights_from(worker, "/tuned")
        engine = worker._serving.worker
        engine.settings = replace(engine.settings, served_model_name="a")
        await join(cluster, worker)
    for path in "/steps/1", folder:
        load_weights_from(worker, path)
        await until(lambda path=path: registry.find(worker.url).description.model_name == path)
    assert (await ask(cluster, "a")).status == (200 if began_with_it else 503)


async def test_a_process_that_starts_later_knows_the_names(tiny_model):
    async with (
        simulator(tiny_model, **named("a", protocol="http")) as a,
        simulator(tiny_model, **named("b", protocol="http")) as b,
        two_processes() as router,
    ):
        client = await router.client()
        for worker in a, b:
            await client.whole("/workers", {"url": worker.url})
        await remove(client, a)
        kept, killed = router.children
        await router.client_of(killed)  # A process that dies while it starts ends the router.
        killed.kill()
        await until(lambda: len(children := router.children) == 2 and killed not in children)
        [new] = [child for child in router.children if child != kept]
        client = await router.client_of(new)
        assert [(await ask(client, name)).status for name in ("a", "b")] == [503, 200]


def test_the_first_version_of_the_shared_names_is_read():
    history, seen = NameHistory(), {"http://w:1": ["a", "/t"]}
    history.learn([{"version": 1, "models": {"a": "a"}, "variants": {"x": "a"}, "last_seen": seen}])
    assert history == NameHistory(1, {"a": "a"}, {"x": "a"}, {"http://w:1": ("a", "/t")})
