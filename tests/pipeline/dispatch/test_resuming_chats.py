"""Chats as agents send them resume too: with the model's default penalty, and with strict tools."""

import asyncio
import json

import pytest
from llguidance import LLMatcher, LLTokenizer

from tests.pipeline.dialects.chat.support import (
    MARKERS,
    SCHEMA,
    TAGGED_CALL,
    TEMPLATE,
    THINKING,
    gist,
    saying,
    tokenizer_of,
)
from tests.pipeline.dispatch.test_resuming import FAST, fail_next
from tests.pipeline.model.formats.replies import TOOLS
from tests.pipeline.model.formats.samples import SAMPLES
from tests.pipeline.rl.test_retracting import hang_after, until_made, update
from tests.support.clusters import CHAT, HELLO
from tests.support.replies import add_up_chat
from tests.support.tiny_model import EOS_ID, write_tiny_model
from tokenway_pipeline.model.formats import (
    REASONING_FORMATS,
    TOOL_FORMATS,
    GrammarEngine,
    constrain_calls,
    harmony,
)
from tokenway_pipeline.model.tokenizer import Tokenizer

STRICT = [{"function": {"name": "forecast", "parameters": SCHEMA, "strict": True}}]
REPLY = "Let me think.</think>I will look it up.\n" + TAGGED_CALL


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("everyday")
    write_tiny_model(folder, template=TEMPLATE, extra_special=[*MARKERS, *harmony.MARKERS])
    defaults = {"eos_token_id": EOS_ID, "repetition_penalty": 1.05}
    (folder / "generation_config.json").write_text(json.dumps(defaults))
    return folder


def chat(cluster):
    script = saying(cluster, REPLY, continues=True)
    return {"messages": HELLO, "tools": STRICT, **THINKING, **script}


def tokens_before(cluster, text):
    return len(tokenizer_of(cluster).encode(REPLY.partition(text)[0], add_special_tokens=False))


async def test_a_stream_resumes_until_its_call_begins(start, model):
    cluster = await start(count=2, model=model, **FAST)
    [expected] = (await cluster.whole(CHAT, chat(cluster)))["choices"]
    assert expected["finish_reason"] == "tool_calls"
    for text in " think", "I will", " it up", "<tool_call>":
        fail_next(cluster, after_tokens=tokens_before(cluster, text))
        [choice] = add_up_chat(await cluster.stream(CHAT, chat(cluster)))
        assert gist(choice) == gist(expected)
    assert await cluster.metric("tokenway_retries_total", kind="resume") == 4
    for request in (request for worker in cluster.workers for request in worker.requests):
        assert request.sampling_params.repetition_penalty == pytest.approx(1.05)
        assert "forecast" in request.sampling_params.structural_tag

    fail_next(cluster, after_tokens=tokens_before(cluster, "arguments"))
    *_, last = (await cluster.post(CHAT, {**chat(cluster), "stream": True})).events
    assert "cannot be resumed, because a tool call may have begun" in last["error"]["message"]


@pytest.mark.parametrize(("text", "reason"), [(" it up", "tool_calls"), ("arguments", "abort")])
async def test_a_retraction_follows_the_same_rule(start, model, text, reason):
    cluster = await start(model=model)
    hang_after(cluster, made := tokens_before(cluster, text))
    running = asyncio.create_task(cluster.whole(CHAT, chat(cluster)))
    await until_made(cluster, made)
    await update(cluster, "2")
    assert (await running)["choices"][0]["finish_reason"] == reason


async def test_a_relayed_stream_says_why_it_ends(start):
    cluster = await start(count=2, sim={"protocol": "http"}, **FAST)
    fail_next(cluster, "truncate")
    *_, last = (await cluster.post(CHAT, {"messages": HELLO, "stream": True})).events
    assert "relayed from an HTTP worker" in last["error"]["message"]


HARMONY = "<|channel|>analysis<|message|>Hm, so.<|end|><|start|>assistant<|channel|>"
HARMONY_CALL = 'commentary to=functions.forecast <|constrain|>json<|message|>{"days": 3}'


@pytest.mark.parametrize(
    ("reasoning", "calls", "tail", "reply"),
    [
        ("qwen3", "qwen", "", "<think>Hm, so.</think>\n\nI look.\n" + dict(SAMPLES)["qwen"]),
        ("qwen3", "qwen", "<think>", "Hm, so.</think>\n\nI look.\n" + dict(SAMPLES)["qwen"]),
        ("qwen3", "qwen3_coder", "", "I look.\n" + dict(SAMPLES)["qwen3_coder"]),
        ("qwen3", "llama3", "", '<think>Hm, so.</think>{"name": "forecast", "parameters": {}}'),
        ("gpt-oss", "gpt-oss", "<|start|>assistant", HARMONY + HARMONY_CALL),
    ],
)
def test_the_rest_of_a_grammar_takes_what_the_whole_takes(model, reasoning, calls, tail, reply):
    """llguidance judges, at every cut, a good reply and one that calls an unknown tool."""
    tokenizer = Tokenizer.load(model)
    vocabulary = LLTokenizer((model / "tokenizer.json").read_text(), eos_token=EOS_ID)
    engine = GrammarEngine("llguidance", True, {t: i for i, t in tokenizer.special_tokens.items()})
    formats = REASONING_FORMATS[reasoning], TOOL_FORMATS[calls]
    prompt = "<|im_start|>assistant\n" + tail
    whole = constrain_calls(*formats, TOOLS, prompt, engine, only_these=True)

    def accepts(constraint, ids):
        matcher = LLMatcher(vocabulary, constraint.text, log_level=0)
        return matcher.consume_tokens(ids) and matcher.is_accepting()

    for text, is_good in (reply, True), (reply.replace("forecast", "unknown"), False):
        ids, resumed = tokenizer.encode(text, add_special_tokens=False), 0
        assert accepts(whole, ids) == is_good
        for cut in range(1, len(ids)):
            if rest := whole.after(tokenizer.decode(ids[:cut], skip_special_tokens=False)):
                resumed += 1
                assert accepts(rest, ids[cut:]) == is_good, ids[:cut]
        assert resumed > 3
