"""Chat and completions, through the official client."""

import openai
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.support.clusters import CHAT, COMPLETIONS, HELLO, control
from tests.support.tiny_model import write_tiny_model
from tokenway_pipeline.model.tokenizer import Tokenizer


@pytest.fixture
async def client(cluster):
    async with openai.AsyncOpenAI(base_url=cluster.url + "/v1", api_key="-", max_retries=0) as it:
        yield it


@pytest.fixture
def says(tokenizer):
    return lambda text: control(script=tokenizer.encode(text, add_special_tokens=False))


async def test_chat_whole_and_streamed(client, cluster, tokenizer, says):
    asked = {"model": "any", "messages": HELLO, "extra_body": says("Hello 😀 world")}
    whole = await client.chat.completions.create(**asked)
    stream = await client.chat.completions.create(
        **asked, stream=True, stream_options={"include_usage": True}
    )
    *chunks, last = [chunk async for chunk in stream]

    ChatCompletion.model_validate(whole.model_dump())
    ChatCompletionChunk.model_validate(chunks[-1].model_dump())
    assert whole.choices[0].message.content == "Hello 😀 world"
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "Hello 😀 world"
    assert chunks[0].choices[0].delta.role == "assistant"
    assert whole.choices[0].finish_reason == chunks[-1].choices[0].finish_reason == "stop"
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    sent = cluster.worker.requests[0]
    prompt = tokenizer.decode(sent.tokenized.input_ids[:], skip_special_tokens=False)
    assert prompt == "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"
    assert not sent.sampling_params.HasField("max_new_tokens")


async def test_completions_whole_and_streamed(client, says):
    asked = {"model": "any", "prompt": "one", "stop": "four", "extra_body": says(" two three four")}
    whole = await client.completions.create(**asked)
    chunks = [chunk async for chunk in await client.completions.create(**asked, stream=True)]
    Completion.model_validate(whole.model_dump())
    assert whole.choices[0].text == "".join(c.choices[0].text for c in chunks) == " two three "


async def test_the_client_raises_on_a_refusal_and_on_a_broken_stream(client):
    with pytest.raises(openai.BadRequestError) as refusal:
        await client.chat.completions.create(model="any", messages=HELLO, top_p=7)
    assert refusal.value.param == "top_p"
    fault = control(fault={"kind": "fail", "after_tokens": 2, "role": None})
    with pytest.raises(openai.APIError, match="simulated fault"):
        async for _ in await client.completions.create(
            model="any", prompt="a", stream=True, extra_body=fault
        ):
            pass


async def test_usage_counts_the_prompt_once_for_any_n(cluster):
    body = {"messages": [{"role": "user", "content": "one " * 40}], "max_tokens": 5}
    prompt = (await cluster.whole(CHAT, body))["usage"]["prompt_tokens"]
    reply = await cluster.whole(CHAT, {**body, "n": 3})
    assert [choice["index"] for choice in reply["choices"]] == [0, 1, 2]
    assert reply["usage"] == {
        "prompt_tokens": prompt,
        "completion_tokens": 15,
        "total_tokens": prompt + 15,
        "prompt_tokens_details": {"cached_tokens": (prompt - 1) // 16 * 16},
    }


async def test_chat_logprobs_give_the_bytes_of_part_of_a_character(single, says):
    body = {"messages": HELLO, "logprobs": True, "top_logprobs": 128, "max_tokens": 2}
    [choice] = (await single.whole(CHAT, {**body, **says("é")}))["choices"]
    entries = choice["logprobs"]["content"]
    assert [entry["bytes"] for entry in entries] == [[0xC3], [0xA9]]
    assert [len(entry["top_logprobs"]) for entry in entries] == [128, 128]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("é", "length")


async def test_max_completion_tokens_outranks_max_tokens(single):
    body = {"messages": HELLO, "max_tokens": 9, "max_completion_tokens": 2}
    assert (await single.whole(CHAT, body))["usage"]["completion_tokens"] == 2


async def test_completions_default_to_16_tokens(single):
    assert (await single.whole(COMPLETIONS, {"prompt": [5]}))["usage"]["completion_tokens"] == 16


async def test_echo_scores_the_prompt(cluster, says):
    body = {"prompt": "<|im_start|>one é", "echo": True, "logprobs": 1, "max_tokens": 1}
    [choice] = (await cluster.whole(COMPLETIONS, {**body, **says(" two")}))["choices"]
    logprobs = choice["logprobs"]
    assert choice["text"] == "<|im_start|>one é two"
    assert logprobs["tokens"] == ["<|im_start|>", "one", " ", "bytes:\\xc3", "bytes:\\xa9", " two"]
    assert logprobs["text_offset"] == [0, 12, 15, 16, 17, 17]
    assert [value is None for value in logprobs["token_logprobs"]] == [True] + [False] * 5
    assert [top and len(top) for top in logprobs["top_logprobs"]] == [None] + [1] * 5


@pytest.mark.parametrize("as_ids", [False, True])
async def test_echo_leaves_out_the_space_that_sentencepiece_adds(start, tmp_path, as_ids):
    folder = write_tiny_model(tmp_path, sentencepiece=True)
    ids = Tokenizer.load(folder).encode("a be cat", add_special_tokens=False)
    body = {"prompt": ids if as_ids else "a be cat", "add_special_tokens": False, "max_tokens": 0}
    reply = await (await start(model=folder)).whole(
        COMPLETIONS, {**body, "echo": True, "logprobs": 0}
    )
    [choice] = reply["choices"]
    assert (choice["text"], choice["logprobs"]["text_offset"]) == ("a be cat", [0, 1, 4])


async def test_echo_of_ids_shows_their_text(single, tokenizer):
    prompt = tokenizer.encode("one two", add_special_tokens=False)
    reply = await single.whole(COMPLETIONS, {"prompt": prompt, "echo": True, "max_tokens": 0})
    assert reply["choices"][0]["text"] == "one two"


async def test_a_chat_template_can_be_given(start, tmp_path, tokenizer):
    (tmp_path / "t.jinja").write_bytes(b"\xef\xbb\xbf{{ messages[0].content }}{{ eos_token }}\r\n")
    cluster = await start(chat_template=str(tmp_path / "t.jinja"))
    await cluster.whole(CHAT, {"messages": HELLO})
    ids = cluster.worker.requests[0].tokenized.input_ids[:]
    assert tokenizer.decode(ids, skip_special_tokens=False) == "Hello<|im_end|>"
