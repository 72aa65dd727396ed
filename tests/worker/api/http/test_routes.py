"""The OpenAI routes through the `openai` client, and the routes that report and control."""

import asyncio
import math

import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.simulators import until
from tests.worker.client import PROMPT
from tests.worker.http_client import steer, unpack
from tokenway_pipeline.model.tokenizer import Tokenizer

CHAT = {"model": "m", "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 6}


@pytest.fixture
async def served(start_http):
    worker, http = await start_http()
    async with openai.AsyncOpenAI(base_url=f"{worker.url}/v1", api_key="-", max_retries=0) as api:
        yield worker, http, api


async def test_chat_whole_and_streamed(served, folder):
    worker, http, api = served
    asked = CHAT | {"logprobs": True, "top_logprobs": 2}
    experts = {"return_routed_experts": True}
    whole = await api.chat.completions.create(
        **asked, extra_body=experts | {"return_token_ids": True}
    )
    [choice] = whole.choices
    prompt = Tokenizer.load(folder).decode(choice.prompt_token_ids, skip_special_tokens=False)
    assert prompt == "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"
    assert choice.message.content == (await http.generate(text=prompt))["text"]
    read = choice.prompt_token_ids + choice.response_token_ids[:-1]
    rows = worker.expected_rows("routed_experts", read)
    assert unpack(whole.sglext["routed_experts"]) == rows.ravel().tolist()

    stream = await api.chat.completions.create(
        **asked, extra_body=experts, stream=True, stream_options={"include_usage": True}
    )
    first, *middle, end, extension, usage = [chunk async for chunk in stream]
    assert (first.choices[0].delta.role, end.choices[0].finish_reason) == ("assistant", "length")
    assert "".join(c.choices[0].delta.content for c in middle) == choice.message.content
    assert [e for c in middle for e in c.choices[0].logprobs.content] == choice.logprobs.content
    assert (extension.sglext, usage.usage) == (whole.sglext, whole.usage)


async def test_chat_takes_ids_and_returns_meta_info(http):
    body = CHAT | {"input_ids": PROMPT, "return_meta_info": True, "return_routed_experts": True}
    reply = await http.post("/v1/chat/completions", body | {"n": 2})
    expected = (await http.generate(return_routed_experts=True))["meta_info"]["routed_experts"]
    assert [c["meta_info"]["routed_experts"] for c in reply["choices"]] == [expected] * 2
    assert "sglext" not in reply and reply["usage"]["total_tokens"] == 5 + 2 * 6
    refusal = await http.post("/v1/chat/completions", body | {"stream": True}, 400)
    assert refusal["message"].startswith("return_meta_info:")


async def test_tools_are_taken_only_where_they_could_change_nothing(http):
    body = CHAT | {"tools": [{"type": "function", "function": {"name": "f"}}]}
    assert (await http.post("/v1/chat/completions", body, 400))["message"].startswith("tools:")
    for reason in {"input_ids": PROMPT}, steer(script=[7]):
        assert (await http.post("/v1/chat/completions", body | reason))["choices"]


@pytest.mark.filterwarnings("ignore:deprecated")
async def test_a_completion_echoes_and_scores_its_prompt(served):
    _, http, api = served
    asked = {"model": "m", "prompt": "the cat", "max_tokens": 6, "echo": True, "logprobs": 1}
    [choice] = (await api.completions.create(**asked)).choices
    expected = await http.generate(text="the cat", return_logprob=True, logprob_start_len=0)
    entries = [
        e for side in ("input", "output") for e in expected["meta_info"][f"{side}_token_logprobs"]
    ]
    assert choice.text == "".join(choice.logprobs.tokens) == "the cat" + expected["text"]
    assert choice.logprobs.token_logprobs == [entry[0] for entry in entries]
    chunks = [
        chunk.choices[0] async for chunk in await api.completions.create(**asked, stream=True)
    ]
    assert "".join(chunk.text for chunk in chunks) == choice.text
    assert [row for c in chunks for row in c.logprobs.top_logprobs] == choice.logprobs.top_logprobs


async def test_a_streams_failure_is_a_status_until_its_first_event(http):
    def failing(after):
        return CHAT | {"stream": True} | steer(fault={"kind": "fail", "after_tokens": after})

    await http.post("/v1/chat/completions", failing(0), 503)
    *_, error, done = await http.post("/v1/chat/completions", failing(2))
    assert (error["error"]["code"], done) == (503, "[DONE]")


async def test_embeddings_are_unit_vectors_of_the_text(served):
    reply = await served[2].embeddings.create(model="m", input=["a cat", "a dog", "a cat"])
    cat, dog, again = (item.embedding for item in reply.data)
    assert cat == again != dog and math.hypot(*cat) == pytest.approx(1)


async def test_reports(start_http):
    worker, http = await start_http(served_model_name="m", dp_size=2, decode_step_seconds=99)
    assert (await http.get("/v1/models"))["data"][0]["id"] == "m"
    info = await http.get("/get_server_info")
    assert (info["dp_size"], info["page_size"], info["max_req_input_len"]) == (2, 16, 8186)
    call = asyncio.create_task(http.generate(routed_dp_rank=1))
    await until(lambda: worker.tokens_generated)
    assert [load["num_used_tokens"] for load in (await http.get("/v1/loads"))["loads"]] == [0, 6]
    async with http.session.get("/metrics") as response:
        families = {
            f.name: f.samples for f in text_string_to_metric_families(await response.text())
        }
    assert [sample.value for sample in families["sglang:num_running_reqs"]] == [0, 1]

    await http.post("/flush_cache", status=400)
    await http.post("/update_weight_version", {"new_version": "7"})
    assert (await call)["meta_info"]["finish_reason"]["type"] == "abort"
    assert (await http.get("/model_info"))["weight_version"] == "7"
    await http.post("/flush_cache")


async def test_adapters_and_salts_keep_their_own_prefixes(start_http):
    _, http = await start_http(page_size=2, lora_paths=["a"])
    spaces = [{}, {"lora_path": "a"}, {"cache_salt": "a"}, {"cache_salt": "b"}, {"extra_key": "a"}]
    cached = [(await http.generate(**s))["meta_info"]["cached_tokens"] for s in spaces * 2]
    assert cached == [0] * 5 + [4] * 5
