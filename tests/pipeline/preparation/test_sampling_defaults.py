"""A request is sampled as the chosen worker's own HTTP server would sample it."""

import json
import shutil
from dataclasses import replace

import pytest

from tests.support.clusters import CHAT, COMPLETIONS, HELLO
from tests.support.simulators import Fault, simulator
from tests.support.vllm_worker import vllm_worker
from tokenway_worker.core.worker import Worker

NEUTRAL = {"temperature": 1, "top_p": 1, "top_k": -1, "repetition_penalty": 1}
OF_MODEL = {"temperature": 0.5, "top_p": 0.75, "top_k": 20, "repetition_penalty": 1.25}
PATHS = ("/generate", COMPLETIONS, CHAT)
IN_TURN = {"policy": "round_robin", "retry_initial_backoff_ms": 1}


def model_with(defaults, tiny_model, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    (model / "generation_config.json").write_text(json.dumps(defaults))
    return model


@pytest.fixture
def model(tiny_model, tmp_path):
    return model_with(OF_MODEL, tiny_model, tmp_path)


@pytest.fixture
def sampled(monkeypatch):
    """The settings of each job that a simulator starts, over either protocol."""
    seen = []

    def record(worker, job, generate=Worker.generate):
        seen.append({name: getattr(job.sampling, name) for name in NEUTRAL})
        return generate(worker, job)

    monkeypatch.setattr(Worker, "generate", record)
    return seen


async def ask(cluster, path, **params):
    body = {
        "/generate": {"text": "Hi", "sampling_params": {"max_new_tokens": 8, **params}},
        COMPLETIONS: {"prompt": "Hi", "max_tokens": 8, **params},
        CHAT: {"messages": HELLO, "max_tokens": 8, **params},
    }
    return await cluster.whole(path, body[path])


@pytest.mark.parametrize("protocol", ["grpc", "http"])
@pytest.mark.parametrize(("source", "in_chat"), [("model", OF_MODEL), ("openai", NEUTRAL)])
async def test_sglang_gives_the_models_defaults_only_to_a_chat(
    start, model, sampled, protocol, source, in_chat
):
    cluster = await start(model=model, sim={"protocol": protocol, "sampling_defaults": source})
    for path in PATHS:
        await ask(cluster, path)
    await ask(cluster, CHAT, top_p=1, temperature=None)
    assert sampled == [NEUTRAL, NEUTRAL, in_chat, in_chat | {"top_p": 1}]


@pytest.mark.parametrize(("source", "in_chat"), [("model", OF_MODEL), ("openai", NEUTRAL)])
async def test_preferred_values_are_only_for_generate(start, model, sampled, source, in_chat):
    cluster = await start(model=model, count=0)
    async with simulator(model, sampling_defaults=source) as worker:
        engine = worker._serving.worker.engine
        engine.card = replace(engine.card, preferred_sampling={"top_k": 7})
        await cluster.whole("/workers", {"url": worker.url})
        for path in PATHS:
            await ask(cluster, path)
    assert sampled == [NEUTRAL | {"top_k": 7}, NEUTRAL, in_chat]


async def test_each_engine_of_a_pool_has_its_own_defaults(start, model, sampled):
    cluster = await start(model=model, **IN_TURN)
    async with vllm_worker(model) as vllm:
        await cluster.whole("/workers", {"url": vllm.url})
        for path in PATHS:
            await ask(cluster, path)
            await ask(cluster, path)
    assert sampled == [NEUTRAL, NEUTRAL, OF_MODEL]
    sent = [request.sampling_params for request in vllm.requests]
    assert [(one.top_p, one.top_k) for one in sent] == [(1, 0), (0.5, 0), (0.5, 0)]


async def test_both_legs_of_a_pair_sample_alike(start, model, sampled):
    await ask(await start("pair", model=model, sim=[{"sampling_defaults": "openai"}, {}]), CHAT)
    assert sampled == [OF_MODEL, OF_MODEL]


@pytest.mark.parametrize(
    ("defaults", "fault", "second"),
    [
        ({"top_k": 20}, Fault("refuse"), {}),
        ({"top_k": 20}, Fault("fail", after_tokens=3), {"top_k": 20}),
        ({"repetition_penalty": 1.25}, Fault("fail", after_tokens=3), {"repetition_penalty": 1.25}),
    ],
)
async def test_a_retry_takes_the_new_workers_defaults_and_a_resume_keeps_the_old(
    start, tiny_model, tmp_path, defaults, fault, second
):
    model = model_with(defaults, tiny_model, tmp_path)
    sims = [{"faults": [fault]}, {"sampling_defaults": "openai"}]
    cluster = await start(model=model, count=2, sim=sims, **IN_TURN)
    cluster.router.registry.find(cluster.workers[1].url).worker.last_picked = 1
    await ask(cluster, CHAT, stop="never")
    sent = [worker.requests[0].sampling_params for worker in cluster.workers]
    assert [{name: getattr(one, name) for name in NEUTRAL} for one in sent] == [
        NEUTRAL | defaults,
        NEUTRAL | second,
    ]
