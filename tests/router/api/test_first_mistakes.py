"""What a newcomer gets wrong is answered with the way to put it right."""

import pytest

from tests.support.clusters import CHAT, COMPLETIONS
from tests.support.simulators import simulator, simulator_pair
from tokenway.cli import main
from tokenway.config.options import ConfigError


async def test_a_wrong_base_url_is_told_the_route(single):
    for path, ending in [
        ("/chat/completions", f"did you mean {CHAT}?"),
        ("/v1/v1/chat/completions/", f"did you mean {CHAT}?"),
        (CHAT + "/chat/completions", f"did you mean {CHAT}?"),
        ("/completions", f"did you mean {COMPLETIONS}?"),
        ("/v1/generate", "did you mean /generate?"),
        ("/metrics", "on --prometheus-port"),
        ("/v1/audio/speech", "Not Found"),
    ]:
        answer = await single.post(path, {})
        assert answer.status == 404
        assert answer.error["message"].endswith(ending)


async def test_a_wrong_key_is_told_apart_from_a_missing_one(start):
    cluster = await start(api_key="client-secret", admin_api_key="admin-secret")
    missing = await cluster.get("/workers")
    wrong = await cluster.get("/workers", headers={"Authorization": "Bearer client-secret"})
    assert (missing.status, wrong.status) == (401, 401)
    assert "Authorization: Bearer KEY" in missing.error["message"]
    assert "admin routes" in wrong.error["message"]
    assert "secret" not in wrong.text


async def test_a_grpc_worker_given_as_http_is_told_its_scheme(start, tiny_model):
    cluster = await start(count=0, worker_startup_timeout_secs=0.5)
    async with simulator(tiny_model) as worker:
        answer = await cluster.post("/workers", {"url": f"http://127.0.0.1:{worker.port}"})
    assert answer.status == 503
    assert "needs grpc://" in answer.error["message"]


async def test_half_of_a_pair_that_is_added_as_a_single_worker_is_warned_of(start, tiny_model):
    cluster = await start(count=0)
    async with simulator_pair(tiny_model) as (prefill, decode):
        wrong = await cluster.post("/workers", {"url": prefill.url})
        right = await cluster.post("/workers", {"url": decode.url, "worker_type": "decode"})
    warning = f"worker_type: {prefill.url} runs as prefill, not as regular"
    assert [answer.headers.get("X-Tokenway-Warning") for answer in (wrong, right)] == [
        warning,
        None,
    ]


async def test_a_policy_that_is_not_found_is_told_where_modules_are(start):
    with pytest.raises(ConfigError, match=r"without \.py.*PYTHONPATH"):
        await start(count=0, policy="mine.py:Mine")


def test_a_model_without_its_flag_is_told_the_flag(capsys):
    assert main(["up", "some/model"]) == 2
    assert "--model-path" in capsys.readouterr().err


@pytest.mark.parametrize("length", [2, 900])
async def test_ids_from_a_writer_without_integers_are_ids(start, length):
    cluster = await start(sim={"context_length": 1024})
    ids = [10 + place % 90 for place in range(length)]

    async def generate(number):
        prompt = [number(token) for token in ids]
        params = {"max_new_tokens": 3, "stop_token_ids": [number(7)]}
        return await cluster.post("/generate", {"input_ids": [prompt], "sampling_params": params})

    [expected], [reply] = (await generate(int)).json, (await generate(float)).json
    assert reply["output_ids"] == expected["output_ids"]
    assert (await generate(lambda token: token + 0.5)).error["param"] == "input_ids[0][0]"


async def test_a_key_for_a_known_worker_is_not_dropped_in_silence(single):
    answer = await single.post("/workers", {"url": single.worker.url, "api_key": "new"})
    assert answer.headers["X-Tokenway-Warning"].startswith("api_key: ignored")


async def test_sglang_routers_health_route_follows_readiness(start, single):
    assert (await single.get("/health_generate")).status == 200
    assert (await (await start(count=0)).get("/health_generate")).status == 503
