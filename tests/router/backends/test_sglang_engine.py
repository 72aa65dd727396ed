"""`--engine sglang` between a real router and a stand-in. `scripts/check_sglang` has the engine."""

import asyncio
import json
import re
import shlex
from contextlib import AsyncExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.router.backends.sglang_manager import ROW_SHAPES, Manager, expert_rows
from tests.support.routing import ids
from tests.support.simulators import until
from tokenway.cli import main
from tokenway_worker.core.model_card import read_model_card
from tokenway_worker.engines.sglang.engine import SglangEngine
from tokenway_worker.engines.sglang.launch import check_version, engine_arguments
from tokenway_worker.serving import serve
from tokenway_worker.settings import WorkerSettings

PROMPT = [11, 12, 13, 14]
DOC = (Path(__file__).parents[3] / "docs/engines.md").read_text()


def body(count=3, params=(), **fields):
    sampling = {"temperature": 0, "max_new_tokens": count, **dict(params)}
    return {"input_ids": PROMPT, "sampling_params": sampling, **fields}


@pytest.fixture
async def route_to(start, tiny_model):
    async with AsyncExitStack() as stack:

        async def route_to(*managers, row_shapes=ROW_SHAPES, **config):
            is_pair = len(managers) > 1
            cluster = await start(count=0, strict_outputs=True, pd_disaggregation=is_pair, **config)
            roles = ["null"] if len(managers) == 1 else ["prefill", "decode"]
            for manager, role in zip(managers, roles, strict=True):
                settings = WorkerSettings(
                    port=0, model_path=str(tiny_model), disaggregation_mode=role
                )
                card = read_model_card(tiny_model, settings)
                engine = SglangEngine(manager, dict, card, 4096, row_shapes, True)
                serving = await stack.enter_async_context(serve(engine, settings))
                kind = "regular" if role == "null" else role
                await cluster.post("/workers", {"url": serving.url, "worker_type": kind})
            await until(cluster.router.registry.is_ready)
            return cluster

        yield route_to


@pytest.fixture
def installed(tmp_path, monkeypatch):
    def install(version):
        (folder := tmp_path / f"sglang-{version}.dist-info").mkdir()
        (folder / "METADATA").write_text(f"Name: sglang\nVersion: {version}\n")
        monkeypatch.syspath_prepend(tmp_path)

    return install


@pytest.mark.parametrize("fields", [{}, {"return_logprob": True}])
@pytest.mark.parametrize("engine_says", [None, 4])
async def test_tokens_made_after_an_update_at_the_engine_have_its_version(
    route_to, fields, engine_says
):
    def spans(cut):
        return [{"version": "1", "start": 0, "end": cut}, {"version": "2", "start": cut, "end": 9}]

    manager = Manager(weight_version="1")
    manager.pause_at, manager.spans = 5, engine_says and spans(engine_says)
    cluster = await route_to(manager)
    whole = asyncio.create_task(cluster.whole("/generate", body(9, **fields)))
    await manager.paused.wait()
    manager.paused.clear()
    stream = asyncio.create_task(cluster.stream("/generate", body(9, **fields)))
    await manager.paused.wait()
    manager.settings["weight_version"] = "2"
    manager.unpaused.set()
    events = await stream
    for meta in (await whole)["meta_info"], events[-1]["meta_info"]:
        assert (meta["weight_version"], meta["weight_versions"]) == ("2", spans(engine_says or 5))
    labels = {len(event["output_ids"]): event["meta_info"]["weight_version"] for event in events}
    assert (labels[3], labels[7]) == ("1", "2")


async def test_an_abort_at_a_paused_engine_loses_no_token(route_to, monkeypatch):
    monkeypatch.setattr("tokenway_pipeline.dispatch.attempt._SECONDS_FOR_OWED_OUTPUTS", 0.3)
    manager = Manager()
    manager.pause_at = 20
    cluster = await route_to(manager)
    whole = asyncio.create_task(cluster.whole("/generate", body(200)))
    await manager.paused.wait()
    assert (await cluster.post("/abort_request", {"abort_all": True, "timeout": 0.1})).status == 504
    assert (await whole)["output_ids"] == list(range(100, 120))
    assert manager.requests[0]["sampling_params"]["stream_interval"] == 1
    manager.unpaused.set()


async def test_the_rl_outputs_arrive_as_the_engine_gave_them(route_to):
    cluster = await route_to(Manager())
    asked = body(
        return_logprob=True,
        logprob_start_len=2,
        return_routed_experts=True,
        routed_experts_start_len=1,
        return_hidden_states=True,
        return_sampling_mask=True,
    )
    whole = await cluster.whole("/generate", asked)
    for reply in whole, (await cluster.stream("/generate", asked))[-1]:
        meta = reply["meta_info"]
        assert (reply["output_ids"], meta["cached_tokens"]) == ([100, 101, 102], 1)
        assert meta["input_token_logprobs"] == [[None, 13, None], [-2.0, 14, None]]
        assert meta["output_token_logprobs"] == [[-0.5, token, None] for token in (100, 101, 102)]
        assert meta["routed_experts"] == expert_rows(1, 6)
        assert meta["hidden_states"] == [[[1, 1], [2, 2], [3, 3]], [4, 4], [5, 5]]
        assert meta["output_token_sampling_mask"] == [[100], [101], [102]]


async def test_scoring_gives_the_chosen_logprobs_without_a_token(route_to):
    cluster = await route_to(Manager())
    reply = await cluster.whole("/generate", body(0, return_logprob=True, token_ids_logprob=[7]))
    assert reply["output_ids"] == []
    assert reply["meta_info"]["output_token_ids_logprobs"] == [[[-3.0, 7, None]]]


async def test_only_what_the_engine_has_is_announced(route_to):
    plain = await route_to(Manager(), row_shapes={})
    seeded = body(params={"sampling_seed": 5})
    for asked in seeded, body(return_routed_experts=True), body(return_hidden_states=True):
        refusal = await plain.post("/generate", asked)
        assert refusal.status == 400
        assert refusal.error["param"].rpartition(".")[2] in json.dumps(asked)

    manager = Manager(enable_deterministic_inference=True)
    await (await route_to(manager)).whole("/generate", seeded)
    assert manager.requests[0]["sampling_params"]["sampling_seed"] == 5


async def test_an_abort_waits_for_the_rows_and_a_hang_up_ends_the_request(route_to):
    cluster = await route_to(manager := Manager())
    asked = body(2000, stream=True, rid="it", return_routed_experts=True)
    async with cluster.session.post(cluster.url + "/generate", json=asked) as response:
        await response.content.readuntil(b"\n\n")
        await cluster.whole("/abort_request", {"rid": "it"})
        last = json.loads((await response.text()).split("data: ")[-2])
    assert last["meta_info"]["finish_reason"]["type"] == "abort"
    assert last["meta_info"]["routed_experts"] == expert_rows(0, 3 + len(last["output_ids"]))

    manager.abort_request = lambda rid: None
    async with cluster.session.post(cluster.url + "/generate", json=asked) as response:
        await response.content.readuntil(b"\n\n")
        assert manager.running
    await until(lambda: not manager.running)


@pytest.mark.parametrize(
    ("failure", "status"),
    [
        (ValueError("it cannot be"), 400),
        ({"type": "abort", "message": "it cannot be", "status_code": 400}, 400),
        ({"type": "abort", "message": "it cannot be", "status_code": 500}, 502),
    ],
)
async def test_a_failure_keeps_its_message(route_to, failure, status):
    cluster = await route_to(manager := Manager())
    manager.failure = failure
    answer = await cluster.post("/generate", body())
    assert (answer.status, "it cannot be" in answer.error["message"]) == (status, True)


async def test_a_reply_names_the_weights_of_the_moment(route_to):
    cluster = await route_to(manager := Manager())
    manager.settings["weight_version"] = "step-7"
    assert (await cluster.whole("/generate", body()))["meta_info"]["weight_version"] == "step-7"


async def test_both_engines_of_a_pair_get_the_same_room(route_to):
    managers = Manager(), Manager()
    await (await route_to(*managers)).whole("/generate", body())
    prefill, decode = (
        [manager.requests[0][f"bootstrap_{name}"] for name in ("host", "port", "room")]
        for manager in managers
    )
    assert prefill == decode
    assert prefill[:2] == ["127.0.0.1", 8998]


async def test_an_adapter_is_found_by_name(route_to):
    manager = Manager(enable_lora=True)
    manager.adapters["poet"] = SimpleNamespace(lora_path="adapters/poet")
    cluster = await route_to(manager)
    await cluster.whole("/generate", body(lora_path="poet"))
    assert manager.requests[0]["lora_path"] == "poet"
    assert (await cluster.post("/generate", body(lora_path="cook"))).status in (400, 404)


async def test_each_rank_of_dp_attention_can_be_named(route_to):
    cluster = await route_to(manager := Manager(attn_dp_size=3), dp_aware=True)
    for seed in range(3):
        await cluster.whole("/generate", body() | {"input_ids": ids(seed, 50)})
    assert sorted(request["routed_dp_rank"] for request in manager.requests) == [0, 1, 2]


@pytest.mark.parametrize("version", ["0.5.23", "0.5.24.dev7+g1a2b", "1.0.1", "1.0.2.post1"])
def test_a_known_version_is_taken(version, installed):
    installed(version)
    assert check_version() is None


@pytest.mark.parametrize(
    "version", ["0.4.10", "0.5.9", "0.6.0", "1.1.0rc1", "10.0.1", "0.0.0.dev0"]
)
def test_an_unknown_version_is_refused_by_name(version, installed, capsys, monkeypatch):
    installed(version)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr("os.environ", {})
    assert main(["worker", "--engine", "sglang"]) == 1
    assert f"does not know SGLang {version}. It knows 0.5 from" in capsys.readouterr().err


def test_the_engine_gets_the_workers_flags_and_then_its_own():
    settings = WorkerSettings(model_path="m", skip_tokenizer_init=True, random_seed=0)
    arguments = engine_arguments(settings, ["--tp-size", "2"])
    assert {"--model-path=m", "--skip-tokenizer-init", "--random-seed=0"} < set(arguments)
    assert arguments[-2:] == ["--tp-size", "2"]
    assert not any(word.startswith("--api-key") for word in arguments)


@pytest.mark.parametrize(
    ("command", "named"),
    [
        (re.search("`tokenway (worker --engine sglang .+?)`", DOC)[1], "the sglang package"),
        ("worker --engine sglang -- --model-path=x", "--model-path"),
        ("worker --engine sglang -- --is-embedding", "--is-embedding"),
        ("worker --engine sglang -- --grpc-port 1", "--grpc-port"),
        ("worker --engine sglang --protocol http", "--engine-http-port"),
        ("worker --engine sglang --disaggregation-bootstrap-port 0", "bootstrap-port"),
        ("worker --engine sglang --page-size 4", "--page-size"),
        ("worker --engine sim -- --tp-size 2", "--tp-size"),
        ("worker --engine-http-port 1", "--engine-http-port"),
    ],
)
def test_a_command_that_cannot_work_says_why(command, named, capsys, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr("os.environ", {})
    assert main(shlex.split(command)) == 1
    assert named in capsys.readouterr().err
