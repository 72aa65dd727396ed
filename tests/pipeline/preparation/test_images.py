"""Images and cache keys, from a request to a worker."""

import base64
import json
import random

import pytest

from tests.support.clusters import CHAT, COMPLETIONS, control
from tests.support.docs import example
from tests.support.replies import add_up_chat
from tests.support.routing import EXPLAIN, join, legs
from tests.support.simulators import Fault
from tests.support.vision_model import SHOWN, TEMPLATE, write_vision_model
from tests.support.vllm_worker import IMAGE_TOKENS, vllm_worker
from tokenway.config import RouterConfig
from tokenway.config.options import ConfigError
from tokenway_pipeline.model.tokenizer import Tokenizer

FIRST = "messages[0].content[1].image_url"
ADDED_BY_SIMULATOR = 15  # tokens, for each image


@pytest.fixture(scope="session")
def vision_model(tmp_path_factory):
    return write_vision_model(tmp_path_factory.mktemp("vision-model"))


@pytest.fixture
async def seeing(start, vision_model):
    return await start(model=vision_model)


def url_of(seed, size=30):
    return "data:image/png;base64," + base64.b64encode(random.Random(seed).randbytes(size)).decode()


def image(url, **options):
    return {"type": "image_url", "image_url": {"url": url, **options}}


def says(role, *parts, **fields):
    content = [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]
    return {"role": role, "content": content, **fields}


def asking(*parts, **fields):
    return {"messages": [says("user", "Look", *parts)], "max_tokens": 8, **fields}


def calling(*ids):
    calls = [{"id": i, "type": "function", "function": {"name": "look"}} for i in ids]
    return {"role": "assistant", "tool_calls": calls}


def last_prompt(cluster, model):
    ids = cluster.worker.requests[-1].tokenized.input_ids[:]
    return Tokenizer.load(model).decode(ids, skip_special_tokens=False)


def text_of(reply):
    return reply["choices"][0]["message"]["content"]


async def test_each_leg_gets_the_images_and_the_worker_counts_them(
    start, vision_model, layout, transport
):
    cluster = await start(layout, model=vision_model, grpc_transport=transport)
    urls = [url_of(1, 5_000_000), url_of(2)]
    body = asking(image(urls[0]), "and", image(urls[1]))
    reply = await cluster.whole(CHAT, body)
    assert f"user:Look{SHOWN}and{SHOWN}<|im_end|>" in last_prompt(cluster, vision_model)
    assert all(worker.options[-1].image_urls[:] == urls for worker in cluster.workers)
    sent = len(cluster.worker.requests[-1].tokenized.input_ids)
    assert reply["usage"]["prompt_tokens"] == sent + 2 * ADDED_BY_SIMULATOR

    events = await cluster.stream(CHAT, body | {"stream_options": {"continuous_usage_stats": True}})
    assert add_up_chat(events) == reply["choices"]
    assert {event["usage"]["prompt_tokens"] for event in events} == {sent + 2 * ADDED_BY_SIMULATOR}
    swapped = await cluster.whole(CHAT, asking(image(urls[1]), "and", image(urls[0])))
    assert text_of(swapped) != text_of(reply)


@pytest.mark.parametrize("fault", [Fault("refuse"), Fault("fail", after_tokens=3)])
async def test_images_outlast_a_worker(start, vision_model, layout, fault):
    flags = {"policy": "round_robin", "retry_initial_backoff_ms": 1}
    cluster = await start(layout, model=vision_model, count=2, **flags)
    body = asking(image(url_of(1)), **control(chunk_sizes=[1]))
    expected = await cluster.whole(CHAT, body)
    cluster.worker.settings.faults = [fault]
    for _ in range(2):
        events = await cluster.stream(CHAT, body | {"stream_options": {"include_usage": True}})
        assert add_up_chat(events) == expected["choices"]
        assert events[-1]["usage"]["prompt_tokens"] == expected["usage"]["prompt_tokens"]
    assert await cluster.metric("tokenway_retries_total") > 0


async def test_a_worker_that_sizes_images_otherwise_does_not_take_over(start, vision_model):
    flags = {"policy": "round_robin", "retry_initial_backoff_ms": 1, "retry_max_retries": 2}
    cluster = await start(count=0, **flags)
    async with (
        vllm_worker(vision_model, mm_processor="inprocess") as failing,
        vllm_worker(vision_model, mm_processor="inprocess") as other,
    ):
        await join(cluster, failing)
        await join(cluster, other)
        failing.trouble_after, failing.trouble = 3, "error"
        body = asking(image(url_of(1)), stream=True)
        assert (await cluster.post(CHAT, body)).events[-1] == "[DONE]"
        other.image_tokens += 1
        *events, ending = (await cluster.post(CHAT, body)).events
    assert "the worker that took over read" in ending["error"]["message"]
    assert len("".join(event["choices"][0]["delta"]["content"] for event in events)) == 3


async def test_an_overflow_that_only_the_worker_sees_is_one_that_agents_know(start, vision_model):
    cluster = await start(count=0)
    shot = {"type": "image", "source": {"type": "url", "url": url_of(1)}}
    async with vllm_worker(vision_model, mm_processor="inprocess") as worker:
        await join(cluster, worker)
        worker.image_tokens = 10**6
        chat = await cluster.post(CHAT, asking(image(url_of(1))))
        message = await cluster.post("/v1/messages", asking(shot, model="default", max_tokens=4))
    assert (chat.status, chat.error["code"]) == (400, "context_length_exceeded")
    assert message.error["message"].startswith("prompt is too long: ")


async def test_a_worker_that_ignores_the_images_does_not_answer(start, vision_model):
    cluster = await start(count=0)
    async with vllm_worker(vision_model, mm_processor="inprocess") as worker:
        await join(cluster, worker)
        worker.image_tokens = 1
        answer = await cluster.post(CHAT, asking(image(url_of(1))))
    assert (answer.status, "did not read" in answer.error["message"]) == (400, True)


async def test_vllm_gets_media_references(start, vision_model, layout):
    """Of two single workers, the first has no processor."""
    cluster, is_pair = await start(layout, count=0), layout == "pair"
    async with (
        vllm_worker(vision_model, mm_processor="inprocess" if is_pair else "") as first,
        vllm_worker(vision_model, mm_processor="inprocess") as second,
    ):
        for worker, role in (first, "prefill"), (second, "decode"):
            kind = role if is_pair else "regular"
            await cluster.whole("/workers", {"url": worker.url, "worker_type": kind})
        for _ in range(3):
            reply = await cluster.whole(CHAT, asking(image(url_of(1)), image(url_of(2))))
        salted = await cluster.post(CHAT, asking(cache_salt="a"))
    assert (salted.status, salted.error["param"]) == (400, "cache_salt")
    assert (len(first.requests), len(second.requests)) == (3 if is_pair else 0, 3)
    for request in first.requests + second.requests:
        items = [(item.modality, item.url) for item in request.media_refs.items]
        assert items == [(1, url_of(1)), (1, url_of(2))]
    sent = len(second.requests[-1].tokenized.input_ids)
    assert reply["usage"]["prompt_tokens"] == sent + 2 * (IMAGE_TOKENS - 1)


RESULTS = [
    says("user", "Look"),
    calling("a", "b"),
    says("tool", "one", image(url_of(1)), tool_call_id="a"),
    says("tool", image(url_of(2)), tool_call_id="b"),
    says("user", "and", image(url_of(3))),
]


@pytest.mark.parametrize("kind", ["image", "image_url"])
async def test_an_image_stays_in_a_result_that_shows_it(start, tmp_path, kind):
    model = write_vision_model(tmp_path, ["user", "tool"], kind)
    cluster = await start(model=model)
    await cluster.whole(CHAT, asking(messages=RESULTS))
    assert f"tool:one{SHOWN}<|im_end|><|im_start|>tool:{SHOWN}<" in last_prompt(cluster, model)
    assert cluster.worker.options[-1].image_urls[:] == [url_of(1), url_of(2), url_of(3)]


async def test_an_image_moves_out_of_a_result_that_hides_it(seeing, vision_model):
    await seeing.whole(CHAT, asking(messages=RESULTS))
    prompt = last_prompt(seeing, vision_model)
    assert prompt.replace("<|im_end|>", "").split("<|im_start|>")[3:-1] == [
        "tool:one[Image 1 is in the next user message.]",
        "tool:[Image 2 is in the next user message.]",
        f"user:Image 1 from the tool:{SHOWN}Image 2 from the tool:{SHOWN}",
        f"user:and{SHOWN}",
    ]
    assert seeing.worker.options[-1].image_urls[:] == [url_of(1), url_of(2), url_of(3)]
    later = [*RESULTS, calling("c"), says("tool", image(url_of(4)), tool_call_id="c")]
    await seeing.whole(CHAT, asking(messages=later))
    assert last_prompt(seeing, vision_model).startswith(prompt)


async def test_an_anthropic_tool_result_reaches_the_worker(seeing):
    source = {"type": "base64", "media_type": "image/png", "data": url_of(1).partition(",")[2]}
    shot = {"type": "image", "source": source}
    turns = [
        says("user", "Look"),
        says("assistant", {"type": "tool_use", "id": "a", "name": "look", "input": {}}),
        says("user", {"type": "tool_result", "tool_use_id": "a", "content": [shot]}),
    ]
    body = {"model": "default", "messages": turns, "max_tokens": 4}
    usage = (await seeing.whole("/v1/messages", body))["usage"]
    assert seeing.worker.options[-1].image_urls[:] == [url_of(1)]
    sent = len(seeing.worker.requests[-1].tokenized.input_ids)
    assert usage["input_tokens"] == sent + ADDED_BY_SIMULATOR
    counted = await seeing.post(
        "/v1/messages/count_tokens", {"model": "default", "messages": turns}
    )
    assert counted.status == 400, counted.text


async def test_a_responses_call_output_reaches_the_worker(seeing):
    shot = {"type": "input_image", "image_url": url_of(1), "detail": "high"}
    items = [
        {"role": "user", "content": "Look"},
        {"type": "function_call", "call_id": "a", "name": "look", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "a", "output": [shot]},
    ]
    body = {"input": items, "max_output_tokens": 16, "store": False}
    usage = (await seeing.whole("/v1/responses", body))["usage"]
    assert seeing.worker.options[-1].image_urls[:] == [url_of(1)]
    sent = len(seeing.worker.requests[-1].tokenized.input_ids)
    assert usage["input_tokens"] == sent + ADDED_BY_SIMULATOR


async def test_the_urls_follow_messages_that_are_reordered(start, tmp_path):
    one_call = TEMPLATE.replace("in m.tool_calls", "in (m.tool_calls or [])[:1]")
    cluster = await start(model=write_vision_model(tmp_path, ["user", "tool"], template=one_call))
    await cluster.whole(CHAT, asking(messages=[*RESULTS[:2], RESULTS[3], RESULTS[2]]))
    assert f"tool:one{SHOWN}" in last_prompt(cluster, tmp_path).split("assistant:")[1]
    assert cluster.worker.options[-1].image_urls[:] == [url_of(1), url_of(2)]


async def test_base64_is_sent_on_in_its_strict_form(seeing):
    data = random.Random(0).randbytes(400_000)
    clean = base64.b64encode(data).decode()
    wrapped = base64.encodebytes(data).decode().replace("\n", "\r\n")
    for part in (
        image("data:image/png;base64," + wrapped, detail="auto"),
        image("DATA:image/PNG;name=a.png;base64," + clean.rstrip("="), detail=None),
        {"type": "image_url", "image_url": "data:image/png;base64," + clean},
    ):
        answer = await seeing.post(CHAT, asking(part))
        assert (answer.status, answer.headers.get("X-Tokenway-Warning")) == (200, None)
        assert seeing.worker.options[-1].image_urls[:] == ["data:image/png;base64," + clean]
    answer = await seeing.post(CHAT, asking(image(url_of(1), detail="low")))
    assert "image_url.detail" in answer.headers["X-Tokenway-Warning"]


async def test_what_cannot_be_right_is_refused_by_name(start, vision_model):
    cluster = await start(model=vision_model, max_images=2, max_image_bytes=1000)
    one = image(url_of(1))
    refused = [
        (asking(image("http://127.0.0.1/a.png")), FIRST, "--allowed-image-hosts"),
        (asking(image("a.png")), FIRST, "data: URL"),
        (asking(image("data:image/png,abcd")), FIRST, "base64"),
        (asking(image("data:image/png;base64,ab*d")), FIRST, "not base64"),
        (asking(image("data:image/png;base64,abcé")), FIRST, "not base64"),
        (asking(image("data:image/png;base64,")), FIRST, "empty"),
        (asking(image("data:image/png;base64,abcde")), FIRST, "cut off"),
        (asking(image(5)), FIRST, "must be like"),
        (asking(image(url_of(1), max_pixels=5)), FIRST + ".max_pixels", "only"),
        (asking(image(url_of(1, 1000))), FIRST, "--max-image-bytes"),
        (asking(*[image(url_of(1, 400))] * 2), "messages[0].content[2].image_url", "bytes"),
        (asking(one, one, one), "messages[0].content[3].image_url", "--max-images"),
        (asking(one, "<image>"), "messages", "<image>"),
        (asking(messages=[says("system", one), says("user", one)]), "messages", "1 of their 2"),
        (asking(one, input_ids=[5]), "input_ids", "images"),
    ]
    rows = ("routed_experts", "indexer_topk", "hidden_states", "outputs_via_store")
    for name in (*rows, "token_ids", "prompt_token_ids"):
        refused.append((asking(one, **{f"return_{name}": True}), f"return_{name}", "images"))
    for body, field, cause in refused:
        answer = await cluster.post(CHAT, body)
        assert (answer.status, answer.error["param"]) == (400, field), answer.text
        assert cause in answer.error["message"]
    counted = await cluster.post("/v1/tokenize", {"messages": asking(one)["messages"]})
    assert (counted.status, counted.error["param"]) == (400, FIRST)
    assert not cluster.worker.requests


async def test_the_copies_for_many_samples_are_bounded(seeing):
    answer = await seeing.post(CHAT, asking(image(url_of(1, 1 << 20)), n=1000))
    assert (answer.status, answer.error["param"]) == (400, "n")


async def test_only_the_listed_hosts_pass(start, vision_model):
    # The simulator fetches nothing, so no address here is ever contacted.
    cluster = await start(model=vision_model, allowed_image_hosts=["A.test,b.test:9000"])
    for url in "https://a.test/x.png?y=%20@z", "http://A.TEST", "http://b.test:9000/x":
        await cluster.whole(CHAT, asking(image(url)))
        assert cluster.worker.options[-1].image_urls[:] == [url]
    others = ["a.test.c.test/x", "a.test@c.test/x", "a.test\\@c.test", "a.test:9000", "b.test/x"]
    for url in *(f"http://{rest}" for rest in others), "file://a.test/x", "http://a.test/x\n":
        answer = await cluster.post(CHAT, asking(image(url)))
        assert (answer.status, answer.error["param"]) == (400, FIRST), url
    with pytest.raises(ConfigError, match="--allowed-image-hosts"):
        RouterConfig(allowed_image_hosts=["https://a.test/"]).check()


async def test_a_stock_worker_is_never_sent_one(start, vision_model):
    sims = [{"stock_protocol": True}, {"protocol": "http"}]
    cluster = await start(model=vision_model, count=2, sim=sims, policy="round_robin")
    stock, http = cluster.workers
    for url in url_of(1), url_of(2), "http://a.test/x.png":
        await cluster.whole(CHAT, asking(image(url), **control(script=[5])))
        assert json.loads(http.bodies[-1])["messages"] == asking(image(url))["messages"]
    await cluster.call("DELETE", "/workers/" + cluster.router.registry.find(http.url).id)
    for body, field in (asking(image(url_of(1))), FIRST), (asking(extra_key="a"), "extra_key"):
        answer = await cluster.post(CHAT, body)
        assert (answer.status, answer.error["param"]) == (400, field)
    assert not stock.requests


async def test_the_router_expects_a_cached_prefix_where_the_worker_has_one(start, vision_model):
    cluster = await start(model=vision_model, count=2)

    async def cached(url, **fields):
        body = asking(" one" * 70, image(url), " two" * 70, **fields)
        answer = await cluster.post(CHAT, body, headers=EXPLAIN)
        [leg] = legs(answer)
        found = answer.json["usage"]["prompt_tokens_details"]["cached_tokens"]
        return leg["cached_tokens"] // 64, found // 64

    first, second = url_of(1), url_of(2)
    assert [await cached(url) for url in (first, first, second)] == [(0, 0), (2, 2), (1, 1)]
    for field in "cache_salt", "extra_key":
        keys = [f"{field} a", f"{field} a", f"{field} b"]
        assert [await cached(first, **{field: key}) for key in keys] == [(0, 0), (2, 2), (0, 0)]


async def test_each_prompt_of_a_batch_has_its_own_cache_keys(start, layout):
    cluster = await start(layout)
    keys = {"cache_salt": ["a", ""], "extra_key": "c"}
    await cluster.whole("/generate", {"text": ["one", "two"], **keys})
    await cluster.whole(COMPLETIONS, {"prompt": ["one", "two"], **keys})
    for worker in cluster.workers:
        got = sorted((options.cache_salt, options.extra_key) for options in worker.options)
        assert got == [("", "c"), ("", "c"), ("a", "c"), ("a", "c")]
    answer = await cluster.post("/generate", {"text": "one", **keys})
    assert (answer.status, answer.error["param"]) == (400, "cache_salt")


async def test_the_documented_request_is_served(seeing):
    await seeing.whole(CHAT, json.loads(example("images.md", '"image_url"')))
    assert len(seeing.worker.options[-1].image_urls) == 1
