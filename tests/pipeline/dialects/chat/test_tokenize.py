from aiohttp import web
from aiohttp.test_utils import TestServer

from tests.pipeline.dialects.chat.support import THINKING, TOOLS, WARNING, prompt_for
from tests.support.clusters import HELLO

TOKENIZE, DETOKENIZE = "/v1/tokenize", "/v1/detokenize"


async def test_messages_give_the_ids_that_the_worker_gets(agent):
    fields = {"messages": HELLO, "tools": TOOLS, **THINKING}
    prompt, _ = await prompt_for(agent, **fields)
    ids = agent.worker.requests[-1].tokenized.input_ids[:]
    reply = await agent.whole(TOKENIZE, fields)
    assert reply == {"tokens": ids, "count": len(ids), "max_model_len": 8192}
    back = await agent.whole(DETOKENIZE, {"tokens": ids, "skip_special_tokens": False})
    assert back == {"text": prompt}
    closed = await agent.whole(TOKENIZE, {**fields, "add_generation_prompt": False})
    assert 0 < closed["count"] < len(ids) and closed["tokens"] == ids[: closed["count"]]


async def test_the_routes_without_v1_answer_sglangs_and_vllms_clients(single):
    prompt = "Hello world<|im_end|>"
    reply = await single.whole("/tokenize", {"prompt": prompt})
    assert reply == await single.whole(TOKENIZE, {"prompt": prompt})
    ids = {"tokens": reply["tokens"]}
    assert await single.whole("/detokenize", ids) == {"text": "Hello world", "prompt": prompt}
    skipped = await single.whole("/detokenize", ids | {"skip_special_tokens": True})
    assert skipped["prompt"] == "Hello world"


async def test_texts_and_batches(single):
    answer = await single.post(TOKENIZE, {"prompt": ["Hello world<|im_end|>", ""], "colour": 1})
    assert answer.json["count"] == [3, 0]
    assert answer.headers[WARNING].startswith("colour: ")
    back = await single.whole(DETOKENIZE, {"tokens": answer.json["tokens"]})
    assert back == {"text": ["Hello world", ""]}
    assert (await single.whole(TOKENIZE, {"prompt": "a " * 9000}))["count"] > 8192


async def test_bad_input_is_refused_by_name(single):
    sound = [{"role": "user", "content": [{"type": "input_audio"}]}]
    for path, body, param in [
        (TOKENIZE, {}, "prompt"),
        (TOKENIZE, {"prompt": "a", "messages": HELLO}, "prompt"),
        (TOKENIZE, {"prompt": [1]}, "prompt[0]"),
        (TOKENIZE, {"messages": sound}, "messages[0].content[0].input_audio"),
        (DETOKENIZE, {"tokens": [[1], [-1]]}, "tokens[1][0]"),
        (DETOKENIZE, {"tokens": [2**70]}, "tokens"),
    ]:
        answer = await single.post(path, body)
        assert (answer.status, answer.error["param"]) == (400, param)


async def test_they_need_the_key(start):
    cluster = await start(api_key="k")
    for path, body in [(TOKENIZE, {"prompt": "a"}), (DETOKENIZE, {"tokens": [5]})]:
        assert (await cluster.post(path, body)).status == 401
        await cluster.whole(path, body, headers={"Authorization": "Bearer k"})


async def test_an_http_worker_answers_for_itself(start, caplog):
    async def answer(request):
        return web.json_response({"path": request.path, "model_path": "m"})

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", answer)
    async with TestServer(app) as worker:
        cluster = await start(count=0, tool_call_parser="qwen")
        await cluster.whole("/workers", {"url": f"http://127.0.0.1:{worker.port}"})
        assert "parses its own output" in caplog.text
        for path in (TOKENIZE, DETOKENIZE):
            assert (await cluster.whole(path, {"prompt": "a"}))["path"] == path


async def test_both_routes_are_admitted_and_counted_like_any_other(start):
    for path, body in (TOKENIZE, {"prompt": "a"}), (DETOKENIZE, {"tokens": [1]}):
        cluster = await start(rate_limit_tokens_per_second=0.001, queue_size=0)
        for status in 200, 429:
            assert (await cluster.post(path, body)).status == status
            labels = {"route": path, "status": str(status)}
            assert await cluster.metric("tokenway_requests_total", **labels) == 1
