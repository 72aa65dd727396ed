"""Sessions on each kind of fleet, and through what goes wrong on a worker."""

import asyncio

import numpy as np
import pytest

from tests.pipeline.sessions.support import (
    ANSWERING,
    CALLING,
    QUESTION,
    Agent,
    result,
    rows_of,
    user,
)
from tests.support.clusters import Cluster
from tests.support.simulators import Fault, until
from tests.worker.checkpoints import log_softmax, reference_logits, write_checkpoint
from tokenway.config import RouterConfig
from tokenway.server import open_router
from tokenway_worker.engines.embedded.engine import EmbeddedModel
from tokenway_worker.serving import serve
from tokenway_worker.settings import WorkerSettings


def assert_right_rows(cluster, trajectory):
    expected = cluster.worker.expected_rows("routed_experts", trajectory["tokens"])[:-1]
    assert np.array_equal(rows_of(trajectory).ravel(), expected.ravel())
    assert len(rows_of(trajectory)) == len(expected)


@pytest.mark.parametrize("protocol", ["grpc", "http"])
async def test_an_episode_is_one_trajectory_on_any_fleet(start, model, layout, protocol):
    cluster = await start(layout, model=model, sim={"protocol": protocol})
    agent = await Agent.open(cluster, return_routed_experts=True)
    first = await agent.post([QUESTION], CALLING)
    assert "routed_experts" not in first.text and first.json["choices"][0]["logprobs"] is None
    reply = first.json["choices"][0]["message"]
    second = await agent.post([QUESTION, reply, result(reply)], logprobs=True)

    [one] = await agent.trajectories()
    bridge = "\n<|im_start|>tool\nsnow<|im_end|>\n<|im_start|>assistant\n"
    assert agent.shown(one).endswith(f"«{CALLING}»{bridge}«{ANSWERING}»")
    shown = [entry["logprob"] for entry in second.json["choices"][0]["logprobs"]["content"]]
    assert one["logprobs"][one["turns"][1]["start"] :] == shown
    assert_right_rows(cluster, one)
    if protocol == "grpc":
        starts = [options.routed_experts_start for options in cluster.worker.options]
        assert starts[-2:] == [0, one["turns"][0]["end"] - 1]


async def test_a_session_stays_with_its_cache(start, model):
    cluster = await start(model=model, count=3)
    agent, history = await Agent.open(cluster), [user("the red cat " * 200)]
    for _ in range(4):
        history += [await agent.ask(history), user("two")]
    assert sorted(len(worker.requests) for worker in cluster.workers) == [0, 0, 4]


async def test_a_weight_update_inside_a_call_does_not_reach_the_agent(start, model):
    cluster = await start(model=model, sim={"decode_step_seconds": 0.01, "weight_version": "1"})
    agent = await Agent.open(cluster, return_routed_experts=True)
    turn = asyncio.create_task(agent.ask([QUESTION], CALLING))
    await until(lambda: cluster.worker.tokens_generated > 35)
    await cluster.whole("/pause_generation", {"mode": "retract"})
    cluster.worker.set_weight_version("2")
    cluster.worker.settings.decode_step_seconds = 0
    await cluster.whole("/continue_generation", {})

    [call] = (await turn)["tool_calls"]
    assert call["function"] == {"name": "forecast", "arguments": '{"city": "Tromsø"}'}
    [one] = await agent.trajectories()
    assert agent.shown(one).endswith(f"«{CALLING}»")
    (old, new), [whole] = one["weight_versions"], one["turns"]
    cut = len(cluster.worker.requests[-1].tokenized.input_ids)
    assert old == {"version": "1", "start": whole["start"], "end": cut}
    assert new == {"version": "2", "start": cut, "end": whole["end"]}
    assert_right_rows(cluster, one)


async def test_a_turn_that_cannot_go_on_with_new_weights_starts_again(start, model):
    cluster = await start(model=model, sim={"decode_step_seconds": 0.01, "weight_version": "1"})
    agent = await Agent.open(cluster, sampling_params={"repetition_penalty": 1.1})
    turn = asyncio.create_task(agent.ask([QUESTION], CALLING))
    await until(lambda: cluster.worker.tokens_generated > 5)
    assert (await cluster.whole("/pause_generation", {"mode": "retract"}))["aborted"] == 0
    cluster.worker.set_weight_version("2")
    cluster.worker.settings.decode_step_seconds = 0
    await cluster.whole("/continue_generation", {})

    assert len((await turn)["tool_calls"]) == 1
    [one] = await agent.trajectories()
    assert agent.shown(one).endswith(f"«{CALLING}»")
    assert [span["version"] for span in one["weight_versions"]] == ["2"]


async def test_a_turn_that_is_aborted_before_its_first_token_is_not_recorded(router):
    agent = await Agent.open(router, return_routed_experts=True)
    await router.whole("/pause_generation", {})
    turn = asyncio.create_task(agent.post([QUESTION]))
    await until(lambda: router.router.pipeline.traffic.waiting)
    await router.whole("/abort_request", {"abort_all": True})
    assert (await turn).json["choices"][0]["finish_reason"] == "abort"
    assert await agent.trajectories() == []


@pytest.mark.parametrize("stream", [False, True])
async def test_a_workers_death_does_not_reach_the_agent(start, model, stream):
    cluster = await start(model=model, count=2, policy="round_robin")
    cluster.workers[0].settings.faults = [Fault("fail", after_tokens=30)]
    agent = await Agent.open(cluster, return_routed_experts=True)
    for number in range(2):
        answer = await agent.post([user(f"{number}")], CALLING, stream=stream)
        assert answer.status == 200 and '"error"' not in answer.text
    assert await cluster.metric("tokenway_retries_total") >= 1
    for one in await agent.trajectories():
        assert agent.shown(one).endswith(f"«{CALLING}»")
        assert_right_rows(cluster, one)


async def test_a_turn_that_fails_or_lacks_something_is_not_recorded(start, model):
    cluster = await start(model=model, disable_retries=True, disable_circuit_breaker=True)
    agent = await Agent.open(cluster, return_routed_experts=True)
    for fault, named in [
        (Fault("fail", after_tokens=3), None),
        (Fault("short_logprobs"), "output_token_logprobs"),
        (Fault("short_rows"), "routed_experts"),
        (Fault("drop_output"), "routed_experts"),
    ]:
        cluster.worker.settings.faults = [fault]
        answer = await agent.post([QUESTION])
        assert answer.status >= 500 and answer.error["param"] == named
    assert await agent.trajectories() == []


async def test_an_aborted_turn_is_kept_and_a_deleted_session_stops_its_turn(start, model):
    cluster = await start(model=model, sim={"decode_step_seconds": 0.01})
    agent = await Agent.open(cluster)

    async def begin_turn():
        done = cluster.worker.tokens_generated
        turn = asyncio.create_task(
            agent.post([QUESTION], " red" * 5000, max_tokens=5000, stop="never")
        )
        await until(lambda: cluster.worker.tokens_generated > done + 3)
        return turn

    turn = await begin_turn()
    await cluster.whole("/abort_request", {"abort_all": True})
    usage = (await turn).json["usage"]
    [one] = await agent.trajectories()
    assert one["turns"][0]["finish_reason"] == "abort"
    assert sum(one["loss_mask"]) == usage["completion_tokens"]

    turn = await begin_turn()
    assert (await cluster.call("DELETE", agent.path)).json["aborted_turns"] == 1
    assert (await turn).error["code"] == "session_not_found"
    await cluster.until_idle()


async def test_scoring_each_trajectory_afresh_gives_its_logprobs_back(single, tmp_path):
    weights = write_checkpoint(tmp_path)
    settings = WorkerSettings(model_path=str(tmp_path), port=0, random_seed=0)
    async with serve(EmbeddedModel(settings), settings) as worker:
        config = RouterConfig(port=0, prometheus_port=0, worker_urls=[worker.url])
        async with open_router(config) as router:
            await until(router.registry.is_ready)
            cluster = Cluster(router, [], single.session)
            agent = await Agent.open(
                cluster, sampling_params={"temperature": 1, "max_new_tokens": 9}
            )
            # Random weights write bytes that are no text, so no prompt could be made from the echo.
            history, plain = [QUESTION], {"custom_params": None, "tools": [], "temperature": 0}
            for _ in range(3):
                await agent.ask(history, **plain)
                history += [await agent.ask(history, **plain), user("two")]

            trajectories = await agent.trajectories()
            assert [len(one["turns"]) for one in trajectories] == [1, 2, 3, 3]
            for one in trajectories:
                tokens, mask = one["tokens"], np.array(one["loss_mask"], bool)
                recorded = np.array(one["logprobs"], float)[mask]
                asked = {"return_logprob": True, "logprob_start_len": 0}
                body = {"input_ids": tokens, "sampling_params": {"max_new_tokens": 1}, **asked}
                scored = (await cluster.whole("/generate", body))["meta_info"][
                    "input_token_logprobs"
                ]
                again = np.array([entry[0] for entry in scored], float)[mask]
                rows = log_softmax(reference_logits(weights, tokens[:-1]))
                assert mask.any()
                assert recorded == pytest.approx(again, abs=1e-4)
                assert recorded == pytest.approx(
                    rows[range(len(rows)), tokens[1:]][mask[1:]], abs=1e-4
                )
