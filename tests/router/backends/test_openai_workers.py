import asyncio
import json
from contextlib import asynccontextmanager

import pytest
from aiohttp import web

from tests.support.clusters import CHAT, COMPLETIONS, HELLO, parse_events
from tests.support.replies import add_up_chat
from tests.support.simulators import simulator, until
from tokenway.api.http.listening import listen

WARNING = "X-Tokenway-Warning"
VLLM_GENERATE = "/inference/v1/generate"
ROUTES = (CHAT, COMPLETIONS, "/v1/responses", VLLM_GENERATE, "/tokenize", "/detokenize")
VLLM_METRICS = """vllm:num_requests_running{engine="0",model_name="base"} 2.0
vllm:num_requests_running{engine="1",model_name="base"} 3.0
vllm:num_requests_waiting{engine="0",model_name="base"} 1.0
vllm:num_requests_waiting_by_reason{engine="0",reason="capacity"} 1.0
"""
LLAMA_METRICS = "llamacpp:requests_processing 5\nllamacpp:requests_deferred 1\n"


class PlainWorker:
    """Has only the routes that its owner's server has, and takes only its own models."""

    def __init__(self, owner, metrics):
        self.url = None
        self.cards = [{"id": "base", "owned_by": owner, "max_model_len": 99}]
        self.bodies = []
        self.running = 0
        self.hangs = False
        self.app = web.Application()
        self.app.add_routes([web.post(path, self.generate) for path in ROUTES])
        pages = {"/v1/models": lambda: json.dumps({"data": self.cards})}
        if metrics:
            pages |= {"/metrics": lambda: metrics, "/health": str}
        for path, page in pages.items():
            self.app.router.add_get(path, self._serving(page))
        if owner == "vllm":
            self.app.router.add_post("/reset_prefix_cache", self._serving(str))

    def _serving(self, page):
        async def handle(_):
            return web.Response(text=page())

        return handle

    async def generate(self, request):
        self.bodies.append(await request.read())
        body = json.loads(self.bodies[-1])
        if body["model"] not in [card["id"] for card in self.cards]:
            raise web.HTTPNotFound
        head = {"id": "theirs", "model": body["model"]}
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        if body.get("stream"):
            choice = {"index": 0, "delta": {"role": "assistant", "content": "Hi"}, "logprobs": None}
            await response.prepare(request)
            await response.write(f"data: {json.dumps(head | {'choices': [choice]})}\n\n".encode())
        self.running += 1
        try:
            await until(lambda: not self.hangs or request.transport is None)
        finally:
            self.running -= 1
        if not body.get("stream"):
            return web.json_response(head | {"choices": [{"token_ids": [5]}]})
        await response.write(b"data: [DONE]\n\n")
        return response


@asynccontextmanager
async def plain_worker(owner="vllm", metrics=VLLM_METRICS):
    worker = PlainWorker(owner, metrics)
    async with listen(worker.app, "127.0.0.1", 0, "port") as listener:
        worker.url = listener.url
        yield worker


@pytest.fixture
def start_plain(start, join):
    async def start_cluster(*args, **flags):
        cluster = await start(count=0, **flags)
        await join(cluster, plain_worker(*args))
        return cluster

    return start_cluster


@pytest.mark.parametrize("server", [("vllm",), ("llamacpp", LLAMA_METRICS), ("other", None)])
async def test_a_body_goes_as_it_came(start_plain, server):
    cluster = await start_plain(*server, dp_aware=True)
    (listed,) = (await cluster.get("/workers")).json["workers"]
    assert (listed["protocol"], listed["model_id"]) == ("openai-http", "base")
    assert (await cluster.get("/v1/models/base")).json["max_model_len"] == 99
    body = b'{"model": "base",  "prompt": "a", "return_meta_info": false, "regex": null}'
    answer = await cluster.post(COMPLETIONS, body)
    assert (answer.json["id"], WARNING in answer.headers) == ("theirs", False)
    assert cluster.worker.bodies == [body]


async def test_the_worker_gets_a_model_name_of_its_own(start_plain):
    cluster = await start_plain("llamacpp", health_check_interval_secs=0.05)
    for given in ({}, {"model": "gpt-4o", "rid": "mine"}):
        await cluster.whole(CHAT, {"messages": HELLO, **given})
        assert json.loads(cluster.worker.bodies[-1]) == {"messages": HELLO, "model": "base"}
    cluster.worker.cards += [{"id": "second"}, {"id": "tuned", "parent": "base"}]
    await until(lambda: cluster.router.registry.members[0].worker.profile.loras)
    for given, sent in [("second", "second"), ("tuned", "tuned"), ("base:tuned", "tuned")]:
        assert (await cluster.whole(CHAT, {"messages": HELLO, "model": given}))["model"] == sent


@pytest.mark.parametrize("owner", ["vllm", "vllm-frontend-rs"])
async def test_vllm_judges_a_name_that_it_does_not_list(start_plain, owner):
    cluster = await start_plain(owner, health_check_interval_secs=3600)
    worker, registry = cluster.worker, cluster.router.registry

    async def served_by(model, path=CHAT):
        answer = await cluster.post(path, {"messages": HELLO, "model": model, "min_tokens": 1})
        assert WARNING not in answer.headers
        return answer.json["model"] if answer.status == 200 else answer.status

    assert [await served_by(name) for name in (None, "default", "sql")] == ["base", "base", 404]
    assert await served_by("sql", "/v1/responses") == 404
    for name in "sql", "org:second":
        worker.cards.append({"id": name, "parent": "base"})
        assert await served_by(name) == await served_by(name, "/v1/responses") == name
        await registry.describe(registry.members[0])
    del worker.cards[1:]  # as after a restart
    await registry.describe(registry.members[0], anew=True)
    assert await served_by("sql") == 404
    assert json.loads(worker.bodies[-1])["model"] == "sql"


async def test_a_further_model_is_served_only_by_those_that_list_it(start_plain, join):
    cluster = await start_plain("other", None, policy="round_robin")
    both, registry = await join(cluster, plain_worker("other", None)), cluster.router.registry
    both.cards.insert(0, {"id": "second"})
    await registry.describe(registry.members[1])
    for given, sent in [("second", "second")] * 2 + [("base", "base"), (None, "base")] * 2:
        assert (await cluster.whole(CHAT, {"messages": HELLO, "model": given}))["model"] == sent
    await cluster.whole("/remove_worker", {"url": both.url})
    assert (await cluster.post(CHAT, {"messages": HELLO, "model": "second"})).status == 503


@pytest.mark.parametrize(
    "field",
    [
        {"return_routed_experts": True},
        {"return_meta_info": True},
        {"input_ids": [5] * 400_000},
        {"regex": "a+"},
        {"routed_dp_rank": 0},
        {"rid": ["a"]},
    ],
    ids=min,
)
async def test_what_only_sglang_takes_is_refused_by_name(start_plain, field):
    cluster = await start_plain()
    answer = await cluster.post(CHAT, {"messages": HELLO, **field})
    assert (answer.status, answer.error["param"], cluster.worker.bodies) == (400, min(field), [])


@pytest.mark.parametrize("protocol", ["http", "grpc"])
async def test_generate_waits_for_a_worker_that_has_it(start_plain, join, tiny_model, protocol):
    cluster = await start_plain(policy="round_robin")
    body = {"text": "a", "sampling_params": {"max_new_tokens": 1}}
    assert (await cluster.post("/generate", body)).error["param"] == "/generate"
    await join(cluster, simulator(tiny_model, protocol=protocol, served_model_name="base"))
    for _ in range(2):
        await cluster.whole("/generate", body)
        await cluster.whole(COMPLETIONS, {"prompt": "a", "return_meta_info": True})
    assert cluster.workers[0].bodies == []
    for _ in range(2):
        await cluster.whole(COMPLETIONS, {"prompt": "a"})
    assert len(cluster.workers[0].bodies) == 1


async def test_vllms_own_routes_go_only_to_vllm(start_plain, join, tiny_model):
    cluster = await start_plain("llamacpp", policy="round_robin")
    ids = {"token_ids": [1, 2], "sampling_params": {"logprobs": 1}, "cache_salt": "step 7"}
    for path in (VLLM_GENERATE, "/tokenize", "/detokenize"):
        assert (await cluster.post(path, ids)).error["param"] == path
    sglang = await join(cluster, simulator(tiny_model, protocol="http", served_model_name="base"))
    vllm = await join(cluster, plain_worker())
    for _ in range(3):
        assert (await cluster.whole(VLLM_GENERATE, ids))["choices"] == [{"token_ids": [5]}]
        await cluster.whole("/tokenize", {"prompt": "a", "return_token_strs": True})
    assert len(await cluster.stream(VLLM_GENERATE, ids)) == 1
    assert json.loads(vllm.bodies[0]) == ids | {"model": "base"}
    assert (len(vllm.bodies), sglang.bodies, cluster.workers[0].bodies) == (7, [], [])


async def test_vllms_fields_go_to_vllm_or_earn_a_warning(start_plain, join):
    cluster = await start_plain("llamacpp", policy="round_robin", strict_outputs=True)
    body = {"messages": HELLO, "min_tokens": 2}
    assert (await cluster.post(CHAT, body)).headers[WARNING].startswith("min_tokens: ")
    vllm = await join(cluster, plain_worker())
    for _ in range(2):
        answer = await cluster.post(CHAT, body | {"return_token_ids": True})
        assert (answer.status, WARNING in answer.headers) == (200, False)
    assert len(vllm.bodies) == 2


@pytest.mark.parametrize("abort", [{"rid": "mine"}, {"abort_all": True}])
@pytest.mark.parametrize("stream", [False, True])
async def test_an_abort_closes_the_connection(start_plain, abort, stream):
    cluster = await start_plain()
    cluster.worker.hangs = True
    body = {"messages": HELLO, "rid": "mine", "stream": stream}
    posting = asyncio.ensure_future(cluster.session.post(cluster.url + CHAT, json=body))
    first = await (await posting).content.readuntil(b"\n\n") if stream else b""
    await until(lambda: cluster.worker.running)
    await cluster.whole("/abort_request", abort)
    text = (first + await (await posting).content.read()).decode()
    if stream:
        *events, done = parse_events(text)
        assert ([event["id"] for event in events], done) == (["theirs"] * 2, "[DONE]")
    (choice,) = add_up_chat(events) if stream else json.loads(text)["choices"]
    assert choice["message"] == {"role": "assistant", "content": "Hi" if stream else ""}
    assert choice["finish_reason"] == "abort"
    await until(lambda: not cluster.worker.running)
    assert len(cluster.worker.bodies) == 1
    assert not cluster.router.registry.members[0].worker.health.failures


async def test_the_controls_do_what_each_server_allows(start_plain, join):
    cluster = await start_plain()
    llama = await join(cluster, plain_worker("llamacpp", LLAMA_METRICS))
    other = await join(cluster, plain_worker("other", None))
    counts = [{"dp_rank": 0, "num_running_reqs": 5, "num_waiting_reqs": 1}]
    loads = (await cluster.get("/get_loads")).json["workers"]
    assert [load["ranks"] for load in loads] == [counts, counts, None]
    assert "llamacpp_requests_processing{" in (await cluster.get("/engine_metrics")).text
    flushed = (await cluster.post("/flush_cache")).json
    assert {failure["worker"] for failure in flushed["failed"]} == {llama.url, other.url}


async def test_it_cannot_be_half_of_a_pair(start):
    cluster = await start("pair", count=0, worker_startup_timeout_secs=1)
    async with plain_worker() as worker:
        answer = await cluster.post("/workers", {"url": worker.url, "worker_type": "decode"})
    assert answer.error["message"].endswith("its protocol, openai-http, has no decode workers")
