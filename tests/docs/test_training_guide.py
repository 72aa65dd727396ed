"""The guide's example runs on `tokenway up`, and its batch is what the model sampled."""

import json
import subprocess
import sys
import urllib.request

import pytest

from tests.e2e.test_up import up
from tests.support.docs import ROOT, example


def logprobs_afresh(url, tokens):
    body = {"input_ids": tokens, "sampling_params": {"max_new_tokens": 1}}
    body |= {"return_logprob": True, "logprob_start_len": 0}
    with urllib.request.urlopen(url + "/generate", json.dumps(body).encode()) as response:
        return [entry[0] for entry in json.load(response)["meta_info"]["input_token_logprobs"]]


@pytest.mark.timeout(600)
def test_each_episode_is_one_trajectory_that_scores_as_recorded():
    *_, script, _ = example("training.md", "train_agent.py").split()
    with up() as (_, url, _):
        printed = subprocess.check_output([sys.executable, ROOT / script, url])
        batch = [json.loads(line) for line in printed.splitlines()]
        afresh = logprobs_afresh(url, batch[0]["tokens"])
        with urllib.request.urlopen(url + "/sessions") as response:
            assert json.load(response) == {"sessions": []}

    assert [len(sample["weight_versions"]) for sample in batch] == [3] * 4
    assert sum(sample["advantage"] for sample in batch) == pytest.approx(0)
    masked = zip(afresh, batch[0]["loss_mask"], strict=True)
    expected = [logprob if mask else None for logprob, mask in masked]
    assert batch[0]["logprobs"] == pytest.approx(expected, abs=1e-3)
