"""The samples that Miles's client collects. scripts/check_miles runs that client itself."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load

from tests.pipeline.sessions.support import ANSWERING, CALLING, QUESTION, Agent, result, user
from tokenway.config import RouterConfig
from tokenway.config.options import ConfigError


async def collect(agent, **body):
    cluster = agent.cluster
    async with cluster.session.post(f"{cluster.url}{agent.path}/samples", json=body) as answer:
        assert answer.status == 200, await answer.text()
        tensors = load(await answer.read())
    reply = json.loads(tensors.pop("_samples_meta").tobytes())
    for key, values in tensors.items():
        name, number = key.split(".")
        reply["samples"][int(number)][name] = values
    return reply


def trained(agent, sample):
    response = sample["tokens"][-sample["response_length"] :]
    return agent.text(response[sample["loss_mask"] == 1].tolist())


@pytest.mark.parametrize("protocol", ["grpc", "http"])
async def test_an_episode_is_one_sample_that_max_seq_len_cuts(start, model, protocol, tmp_path):
    model = shutil.copytree(model, tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 3}))
    sim = {"protocol": protocol, "num_layers": 3, "weight_version": "7"}
    defaults = '{"return_routed_experts": true, "metadata": {"run": 1}}'
    cluster = await start(model=model, sim=sim, session_defaults=defaults)
    agent = await Agent.open(cluster, metadata={"run": 2}, return_routed_experts=None)
    empty = {"samples": [], "session_metadata": {"run": 2}, "empty_reason": "no_records"}
    assert await collect(agent) == empty
    reply = await agent.ask([QUESTION], CALLING)
    await agent.ask([QUESTION, reply, result(reply)])
    [whole] = await agent.trajectories()
    first, second = whole["turns"]

    [one] = (await collect(agent, max_seq_len=None, metadata={"reward": 0.5}))["samples"]
    assert one["tokens"].tolist() == whole["tokens"] and one["tokens"].dtype == np.int64
    assert trained(agent, one) == CALLING + ANSWERING and one["loss_mask"].dtype == np.uint8
    assert one["response"] == agent.text(whole["tokens"][first["start"] :])
    logprobs = [value or 0 for value in whole["logprobs"][first["start"] :]]
    assert one["rollout_log_probs"].tolist() == logprobs
    rows = cluster.worker.expected_rows("routed_experts", whole["tokens"])[:-1]
    assert np.array_equal(one["rollout_routed_experts"], rows)
    assert (one["status"], one["reward"], one["weight_versions"]) == ("completed", 0.5, ["7", "7"])
    assert one["nulls"] == ["rollout_indexer_topk"]
    assert one["prefix_cache_info"]["total_prompt_tokens"] == first["start"] + second["start"]

    for most, length, status in [
        (second["end"], second["end"], "completed"),
        (second["start"] + 1, second["start"] + 1, "truncated"),
        (second["start"], first["end"], "completed"),
    ]:
        [cut] = (await collect(agent, max_seq_len=most))["samples"]
        assert (cut["tokens"].tolist(), cut["status"]) == (whole["tokens"][:length], status)
        assert len(cut["rollout_routed_experts"]) == length - 1
    assert (await collect(agent, max_seq_len=first["start"]))["empty_reason"] == "all_truncated"
    assert "max_seq_len" in (await cluster.post(f"{agent.path}/samples", {"max_seq_len": 0})).text


async def test_a_retry_is_left_out_and_a_reply_that_is_cut_off_ends_the_sample(router):
    agent = await Agent.open(router)
    await agent.ask([QUESTION], "lost")
    chat = [QUESTION, await agent.ask([QUESTION]), user("two")]
    await agent.ask(chat, "lost")
    await agent.ask(chat)
    other = [user("three"), await agent.ask([user("three")], "the red cat", max_tokens=1)]
    await agent.ask([*other, user("four")])

    cut_off, retried = (await collect(agent))["samples"]
    assert (cut_off["status"], cut_off["response_length"]) == ("truncated", 1)
    assert trained(agent, retried) == ANSWERING * 2


async def test_branches_train_once_on_what_they_share(router):
    agent = await Agent.open(router)
    shared = [QUESTION, await agent.ask([QUESTION])]
    for question in user("two"), user("three"):
        await agent.ask([*shared, question, await agent.ask([*shared, question]), user("four")])

    later, earlier = (await collect(agent))["samples"]
    assert (trained(agent, earlier), trained(agent, later)) == (ANSWERING * 3, ANSWERING * 2)
    assert later["rollout_log_probs"][0] == earlier["rollout_log_probs"][0] < 0


async def test_flat_rows_that_cannot_be_divided_are_refused(start, model):
    agent = await Agent.open(
        await start(model=model, sim={"protocol": "http"}), return_routed_experts=True
    )
    await agent.ask([QUESTION])
    answer = await agent.cluster.post(f"{agent.path}/samples", {})
    assert (answer.status, answer.error["param"]) == (422, "routed_experts")


def test_wrong_defaults_fail_the_start():
    for text, named in [
        ("{", "JSON"),
        ('{"keep_reasoning": 3}', "keep_reasoning"),
        ('{"keep": true}', "keep is not"),
        ('{"session_id": "a"}', "session_id"),
    ]:
        with pytest.raises(ConfigError, match=f"--session-defaults: .*{named}"):
            RouterConfig(session_defaults=text).check()
