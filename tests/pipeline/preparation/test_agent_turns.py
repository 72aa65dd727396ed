"""What is kept from an agent's earlier turns saves work, and changes nothing that a worker gets."""

import json
import threading

import pytest

from tests.pipeline.dialects.chat.support import (
    MARKERS,
    TEMPLATE,
    THINKING,
    TOOLS,
    last_prompt,
    prompt_for,
    report,
    tokenizer_of,
)
from tests.support.clusters import CHAT, HELLO
from tests.support.tenants import key_of, tenant_flags
from tests.support.tiny_model import write_tiny_model
from tokenway_pipeline.base.sized_cache import SizedCache
from tokenway_pipeline.model.tokenizer.tokenizer_json import JsonVocabulary
from tokenway_pipeline.preparation import tools

FUNCTION = TOOLS[0]["function"]
BODIES = {
    CHAT: lambda turns: {"messages": turns, "tools": TOOLS, "max_tokens": 1},
    "/v1/responses": lambda turns: {
        "input": turns,
        "tools": [{"type": "function", **FUNCTION}],
        "max_output_tokens": 16,
        "store": False,
    },
    "/v1/messages": lambda turns: {
        "messages": turns,
        "tools": [{"name": FUNCTION["name"], "input_schema": FUNCTION["parameters"]}],
        "max_tokens": 1,
    },
}


def history(turns, last="Hello"):
    roles = ["user", "assistant"] * turns
    said = [{"role": role, "content": f"{at}{' the cat' * 125}"} for at, role in enumerate(roles)]
    return [*said, {"role": "user", "content": last}]


@pytest.fixture
def encoded(monkeypatch):
    """The length of each text that reaches the library, and whether the loop was held for it."""
    calls, encode, loop = [], JsonVocabulary.encode, threading.current_thread()

    def noting(self, text, add_special_tokens):
        calls.append((len(text), threading.current_thread() is loop))
        return encode(self, text, add_special_tokens)

    monkeypatch.setattr(JsonVocabulary, "encode", noting)
    return calls


@pytest.fixture
async def agent(start, tmp_path, encoded):
    write_tiny_model(tmp_path, template=TEMPLATE, extra_special=MARKERS)
    return await start(model=tmp_path, sim={"context_length": 200_000})


@pytest.mark.parametrize("path", BODIES)
async def test_a_turn_encodes_what_it_adds_and_needs_a_thread_only_for_much(agent, encoded, path):
    async def send(turns, **fields):
        """How many characters were encoded on the loop, and how many on a thread."""
        encoded.clear()
        await agent.whole(path, {"model": model_name, **BODIES[path](turns), **fields})
        counts = [sum(size for size, held in encoded if held is each) for each in (True, False)]
        prompt = last_prompt(agent)
        assert turns[-1]["content"] in prompt
        expected = tokenizer_of(agent).encode(prompt, add_special_tokens=False)
        assert agent.worker.requests[-1].tokenized.input_ids == expected
        return counts

    [model_name] = agent.router.registry.pools
    assert sum(await send(history(20))) > 40_000
    on_loop, on_thread = await send(history(21))
    assert 2000 < on_loop < 2500
    assert not on_thread
    on_loop, on_thread = await send(history(21, "a dog " * 14_000))
    assert not on_loop
    assert 84_000 < on_thread < 85_000
    on_loop, on_thread = await send(history(21, "a, " * 4100))  # It could be as many values.
    assert not on_loop
    assert sum(await send(history(21), cache_salt="another")) > 42_000


@pytest.mark.parametrize("isolates", [False, True])
async def test_tenants_with_caches_of_their_own_share_no_ids(start, tmp_path, encoded, isolates):
    model, flags = write_tiny_model(tmp_path), tenant_flags(tmp_path, a={}, b={})
    cluster = await start(model=model, isolate_tenant_caches=isolates, **flags)
    was_encoded = []
    for tenant in "aba":
        encoded.clear()
        await cluster.whole(CHAT, {"messages": history(1), "max_tokens": 1}, **key_of(tenant))
        was_encoded.append(bool(encoded))
    assert was_encoded == [True, isolates, False]


async def test_a_short_body_that_is_slow_to_render_leaves_the_loop(agent, encoded):
    arguments = json.dumps({str(number): f"word {number}" for number in range(600)})
    call = {"function": {"name": "f", "arguments": arguments}}
    far_from_its_call = {"role": "assistant", "content": "a" * 17_000, "tool_calls": [call]}
    for messages in HELLO * 200, [*HELLO, far_from_its_call, *HELLO]:
        encoded.clear()
        await agent.whole(CHAT, {"messages": messages, "max_tokens": 1})
        assert {held for _, held in encoded} == {False}


async def test_tools_that_python_finds_equal_are_told_apart(agent):
    schemas = [{"const": 1}, {"const": True}, {"const": 1.0}, {"a": 0, "b": 0}, {"b": 0, "a": 0}]
    for schema in schemas * 2:
        offered = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
        prompt, _ = await prompt_for(agent, tools=offered)
        assert prompt.startswith(f"Tools: {json.dumps(offered)}")


async def test_each_template_shows_the_same_tools_in_its_own_way_each_time(start, tmp_path):
    sources = {
        "{{ tools | tojson }}{{ tools | tojson(indent=1) }}{{ tools and tools._json }}": (
            json.dumps(TOOLS) + json.dumps(TOOLS, indent=1),
            "",
        ),
        "{% for tool in tools or [] %}{{ tool.function.name }}{{ tool['_json'] }};{% endfor %}": (
            "forecast;forecast_all;",
            "tools[].function.parameters",
        ),
    }
    for at, (source, (shown, warning)) in enumerate(sources.items()):
        model = write_tiny_model(tmp_path / str(at), template=source + "{{ messages[0].content }}")
        cluster = await start(model=model, tool_call_parser="qwen")
        for _ in range(2):
            prompt, warnings = await prompt_for(cluster, tools=TOOLS)
            assert (prompt, warnings.partition(":")[0]) == (shown + "Hello", warning)


async def test_a_kept_grammar_is_the_one_that_would_be_made(agent, monkeypatch):
    async def grammar(fields):
        report(agent, grammar_backend=fields.get("user", "xgrammar"))
        await prompt_for(agent, tools=strict, **fields)
        params = agent.worker.requests[-1].sampling_params
        return getattr(params, params.WhichOneof("constraint"))

    strict = [{"function": tool["function"] | {"strict": True}} for tool in TOOLS]
    named = {"type": "function", "function": {"name": "forecast"}}
    variants = [
        {"parallel_tool_calls": False},
        {"tool_choice": "required"},
        {"tool_choice": named},
        {"tool_choice": {"type": "allowed_tools", "allowed_tools": {"tools": [named]}}},
        {"user": "llguidance"},
        THINKING,
    ]
    requests = [fields for variant in variants for fields in ({}, variant, variant)]
    kept = [await grammar(fields) for fields in requests]
    assert len(set(kept)) == len(variants) + 1
    monkeypatch.setattr(tools, "_kept_lists", SizedCache(0))
    assert kept == [await grammar(fields) for fields in requests]


def test_only_so_many_tools_are_kept():
    def read(number):
        return tools._read_list([{"function": {"name": str(number), "description": "a" * 50_000}}])

    first = read(0)
    assert read(0) is first
    for number in range(tools.KEPT_JSON_BYTES // 50_000):
        read(number + 1)
    assert read(0) is not first
