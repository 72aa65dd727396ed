"""The fields of vLLM, SGLang and OpenAI that the router honours itself, or refuses by name."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.pipeline.dialects.chat.support import (
    TAGGED_CALL,
    TEMPLATE,
    THINKING,
    TOOLS,
    WARNING,
    last_prompt,
    prompt_for,
    saying,
    tokenizer_of,
)
from tests.support.clusters import CHAT, COMPLETIONS, HELLO
from tests.support.tiny_model import write_tiny_model
from tokenway_pipeline.model.formats import harmony

CHECK_FIELDS = Path(__file__).parents[4] / "scripts/check_fields.py"
BODIES = {
    CHAT: {"messages": HELLO, "max_tokens": 4},
    COMPLETIONS: {"prompt": "Hi", "max_tokens": 4},
}
SCHEMA = '{"type":"integer"}'


async def test_vllms_constraints_reach_the_worker(single):
    cases = [
        ("json", json.loads(SCHEMA), "json_schema", SCHEMA),
        ("json", SCHEMA, "json_schema", SCHEMA),
        ("regex", "a+", "regex", "a+"),
        ("choice", ["c++", "a b|\\"], "regex", r"(c\+\+|a b\|\\)"),
        ("grammar", 'root ::= "a"', "ebnf_grammar", 'root ::= "a"'),
    ]
    for path, body in BODIES.items():
        for key, value, kind, expected in cases:
            for fields in {"structured_outputs": {key: value}}, {f"guided_{key}": value}:
                answer = await single.post(path, body | fields | saying(single, "a"))
                assert (answer.status, answer.headers.get(WARNING)) == (200, None), answer.text
                sent = getattr(single.worker.requests[-1].sampling_params, kind)
                assert sent.replace(": ", ":") == expected
    fields = {"structured_outputs": {"json_object": True}, **saying(single, "{}")}
    await single.whole(CHAT, BODIES[CHAT] | fields)
    assert (
        single.worker.requests[-1].sampling_params.json_schema.replace(" ", "")
        == '{"type":"object"}'
    )


async def test_a_field_that_would_change_the_output_is_refused_by_name(single):
    cases = [
        ({"allowed_token_ids": [0]}, "allowed_token_ids"),
        ({"bad_words": ["no"]}, "bad_words"),
        ({"prompt_logprobs": 0}, "prompt_logprobs"),
        ({"truncate_prompt_tokens": 1}, "truncate_prompt_tokens"),
        ({"guided_whitespace_pattern": " "}, "guided_whitespace_pattern"),
        ({"regex": "a", "guided_regex": "b"}, "regex"),
        ({"guided_choice": []}, "guided_choice"),
        (
            {"structured_outputs": {"json": SCHEMA, "disable_any_whitespace": True}},
            "structured_outputs.disable_any_whitespace",
        ),
    ]
    asked = [(path, body | fields, name) for path, body in BODIES.items() for fields, name in cases]
    asked += [
        ("/generate", {"text": "a", "guided_json": SCHEMA}, "guided_json"),
        (
            "/generate",
            {"text": "a", "sampling_params": {"bad_words": ["no"]}},
            "sampling_params.bad_words",
        ),
        ("/v1/tokenize", {"messages": HELLO, "chat_template": "x"}, "chat_template"),
        (CHAT, BODIES[CHAT] | {"thinking": {"budget_tokens": 9}}, "thinking.budget_tokens"),
    ]
    for path, body, name in asked:
        answer = await single.post(path, body)
        assert (answer.status, answer.error["param"]) == (400, name)
    assert not single.worker.requests
    defaults = {"bad_words": [], "use_beam_search": False, "length_penalty": 1.0, "priority": 3}
    answer = await single.post(CHAT, BODIES[CHAT] | defaults)
    assert (answer.status, re.findall(r"(\w+): ", answer.headers[WARNING])) == (200, ["priority"])


async def test_add_special_tokens(start, tmp_path):
    model = write_tiny_model(tmp_path / "model")
    tokenizer = json.loads((model / "tokenizer.json").read_text())
    first = "<|endoftext|>"
    pieces = [
        {"SpecialToken": {"id": first, "type_id": 0}},
        {"Sequence": {"id": "A", "type_id": 0}},
    ]
    tokenizer["post_processor"] = {
        "type": "TemplateProcessing",
        "single": pieces,
        "pair": [*pieces, {"Sequence": {"id": "B", "type_id": 0}}],
        "special_tokens": {first: {"id": first, "ids": [0], "tokens": [first]}},
    }
    (model / "tokenizer.json").write_text(json.dumps(tokenizer))
    cluster = await start(model=model)
    for path, by_default in (CHAT, False), (COMPLETIONS, True):
        for given, expected in (None, by_default), (True, True), (False, False):
            await cluster.whole(path, BODIES[path] | {"add_special_tokens": given})
            assert last_prompt(cluster).startswith("<|endoftext|>") is expected
    embedder = await start(model=model, sim={"is_embedding": True})
    replies = [
        await embedder.whole("/v1/embeddings", {"input": "Hi", "add_special_tokens": given})
        for given in (None, False)
    ]
    assert replies[0]["usage"]["prompt_tokens"] == replies[1]["usage"]["prompt_tokens"] + 1


async def test_include_stop_str_in_output(single):
    body = {"prompt": "Hi", "stop": "END", **saying(single, "one END two")}
    for include, text in (False, "one "), (True, "one END"):
        reply = await single.whole(COMPLETIONS, body | {"include_stop_str_in_output": include})
        assert reply["choices"][0]["text"] == text


@pytest.mark.parametrize("protocol", ["grpc", "http"])
async def test_zero_is_no_limit_for_top_k_and_the_likeliest_token_for_top_p(start, protocol):
    cluster = await start(sim={"protocol": protocol})
    for given, top_k in ({"top_k": 0}, -1), ({"top_p": 0}, 1), ({"top_p": 0.0, "top_k": 9}, 1):
        native = {"text": "Hi", "sampling_params": {"max_new_tokens": 1, **given}}
        for path, body in (CHAT, BODIES[CHAT] | given), ("/generate", native):
            await cluster.whole(path, body)
            if protocol == "grpc":
                sent = cluster.worker.requests[-1].sampling_params
                assert (sent.top_k, sent.top_p) == (top_k, 1)
            else:
                sent = json.loads(cluster.worker.bodies[-1])
                sent = sent.get("sampling_params", sent)
                assert (sent["top_k"], sent.get("top_p", 1)) == (top_k, 1)


async def test_an_overflow_has_the_words_that_litellm_looks_for(start):
    cluster = await start(sim={"context_length": 64})
    for path, body in BODIES.items():
        error = (await cluster.post(path, body | {"max_tokens": 64})).error
        assert "this model's maximum context length is 64 tokens" in error["message"]
        assert (error["param"], error["code"]) == ("max_tokens", "context_length_exceeded")


async def test_usage_comes_in_each_event(agent):
    options = {"stream_options": {"include_usage": True, "continuous_usage_stats": True}}
    for path, body in BODIES.items():
        body = body | saying(agent, "a b c d e f", chunk_sizes=[1]) | {"n": 2}
        usage = (await agent.whole(path, body))["usage"]
        *events, last = await agent.stream(path, body | options)
        assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 8)
        prompt = usage["prompt_tokens"]
        for index in 0, 1:
            seen = [event["usage"] for event in events if event["choices"][0]["index"] == index]
            counts = [one["completion_tokens"] for one in seen]
            assert (sorted(counts), set(counts)) == (counts, {1, 2, 3, 4})
            assert seen[-1] == {
                "prompt_tokens": prompt,
                "completion_tokens": 4,
                "total_tokens": prompt + 4,
            }


async def test_thinking_is_switched_from_the_top_level(agent):
    for fields, ending in [
        ({"enable_thinking": True}, "<think>"),
        ({"enable_thinking": False}, "<think></think>"),
        ({"enable_thinking": False, **THINKING}, "<think>"),
        ({"enable_thinking": False, "reasoning_effort": "none"}, "<think></think>"),
        ({"thinking": {"type": "disabled"}}, "<think></think>"),
        ({"reasoning": {"enabled": True}}, "<think>"),
        ({"reasoning": {"effort": "none"}}, "<think></think>"),
    ]:
        prompt, warning = await prompt_for(agent, **fields)
        assert (prompt.rpartition("assistant\n")[2], warning) == (ending, "")
        tokens = (await agent.whole("/v1/tokenize", {"messages": HELLO, **fields}))["tokens"]
        assert tokens == agent.worker.requests[-1].tokenized.input_ids[:]
    assert (await prompt_for(agent, verbosity="low"))[1].startswith("verbosity: ignored")


async def test_verbosity_and_documents_are_template_variables(start_with):
    cluster = await start_with("{{ verbosity }} {{ documents[0].text }} {{ messages[0].content }}")
    fields = {"verbosity": "low", "documents": [{"text": "facts"}]}
    assert await prompt_for(cluster, **fields) == ("low facts Hello", "")
    _, warning = await prompt_for(cluster, enable_thinking=False, **fields)
    assert warning.startswith("enable_thinking: ignored")


async def check_reasoning_tokens(cluster, parts, **fields):
    """Every other part, from the first on, is reasoning."""
    ids = [tokenizer_of(cluster).encode(part, add_special_tokens=False) for part in parts]
    expected = {"reasoning_tokens": 2 * min(sum(map(len, ids[::2])), fields.get("max_tokens", 999))}
    for sizes in [1], [3, 2], [500]:
        script = {"script": [one for part in ids for one in part], "chunk_sizes": sizes}
        body = {"messages": HELLO, "n": 2, "custom_params": {"simulator": script}, **fields}
        events = await cluster.stream(CHAT, body | {"stream_options": {"include_usage": True}})
        for reply in await cluster.whole(CHAT, body), events[-1]:
            assert reply["usage"]["completion_tokens_details"] == expected, parts


async def test_reasoning_tokens_are_the_same_whole_and_streamed(agent):
    await check_reasoning_tokens(agent, ["<think>\nTromsø 寒い?\n</think>", "\n\nYes. </think>"])
    await check_reasoning_tokens(agent, ["Hm.</think>", "Yes."], **THINKING)
    await check_reasoning_tokens(agent, ["", "Only <think>an answer</think>"])
    await check_reasoning_tokens(agent, ["<think>one two three four"], max_tokens=4)
    await check_reasoning_tokens(agent, ["<think>Use <tool_call> now.", TAGGED_CALL], tools=TOOLS)


async def test_reasoning_tokens_of_several_blocks(start, tmp_path):
    markers = [*harmony.MARKERS, "[THINK]", "[/THINK]"]
    model = write_tiny_model(tmp_path / "model", template=TEMPLATE, extra_special=markers)
    cluster = await start(model=model, reasoning_parser="mistral")
    await check_reasoning_tokens(cluster, ["[THINK]a[/THINK]", "So.", "[THINK]b c[/THINK]", "Yes."])
    cluster = await start(model=model, reasoning_parser="gpt-oss")
    thought, then = "<|channel|>analysis<|message|>Hm.<|end|>", "<|start|>assistant"
    answer = then + "<|channel|>final<|message|>Yes."
    await check_reasoning_tokens(cluster, [thought + then + thought, answer])


def test_every_field_of_the_openai_sdk_is_classed(tmp_path):
    def check(*paths):
        return subprocess.run(
            [sys.executable, CHECK_FIELDS, *paths], capture_output=True, text=True
        )

    installed = check()
    assert installed.returncode == 0, installed.stderr
    assert re.search(r"openai: \d\d+ fields", installed.stdout)
    assert re.search(r"anthropic: \d\d+ fields", installed.stdout)

    later = tmp_path / "openai"
    for folder in "chat", "responses":
        (later / "types" / folder).mkdir(parents=True)
    (later / "__init__.py").write_text("from .base import Base")
    (later / "base.py").write_text("class Base:\n    novelty: int")
    source = "from openai import Base\nclass {}(Base): ..."
    for file, name in {
        "chat/completion_create_params": "CompletionCreateParamsStreaming",
        "chat/chat_completion_stream_options_param": "ChatCompletionStreamOptionsParam",
        "completion_create_params": "CompletionCreateParamsStreaming",
        "embedding_create_params": "EmbeddingCreateParams",
        "responses/response_create_params": "ResponseCreateParamsStreaming",
    }.items():
        (later / f"types/{file}.py").write_text(source.format(name))
    failed = check(later)
    assert failed.returncode == 1
    assert "chat: novelty of openai is not classed" in failed.stderr
