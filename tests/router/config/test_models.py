"""Aliases, and each model's own tokenizer, template and parsers."""

import argparse
import json

import pytest

from tests.pipeline.dialects.chat.support import MARKERS, TAGGED_CALL, TEMPLATE, TOOLS, gist
from tests.support.clusters import CHAT, HELLO, control
from tests.support.docs import example
from tests.support.peers import two_processes
from tests.support.simulators import simulator
from tests.support.tiny_model import write_tiny_model
from tokenway.config.options import ConfigError
from tokenway.launch_router import RouterArgs
from tokenway.server import open_router
from tokenway_pipeline.model.tokenizer import Tokenizer

EXAMPLE = example("configuration.md", "model_settings")


def values(choices):
    return {name: choice.value for name, choice in choices.items()}


def test_aliases_come_from_each_source_and_from_a_trainers_parser(read):
    parser = argparse.ArgumentParser()
    RouterArgs.add_cli_args(parser, use_router_prefix=True)
    args = parser.parse_args(["--router-model-alias", "a=x/y", "--router-model-alias", "b=x:z"])
    for config in (
        read("--model-alias a=x/y --model-alias=b=x:z --model-alias a=x/y"),
        read(MODEL_ALIAS="a=x/y,b=x:z"),
        read(file="model_alias:\n  a: x/y\n  b: x:z"),
        read(file="model_aliases: [a = x/y, 'b=x:z']"),
        RouterArgs.from_cli_args(args, use_router_prefix=True),
    ):
        assert config.model_aliases == {"a": "x/y", "b": "x:z"}


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("a", "takes NAME=MODEL, not 'a'"),
        ("=a", "takes NAME=MODEL, not '=a'"),
        ("a=b a=c", "'a' cannot stand for both 'b' and 'c'"),
        ("a=a", "'a' stands for itself"),
        ("a=b b=c", "'a' stands for 'b', which is an alias too"),
        ("a=b b=a", "'a' stands for 'b', which is an alias too"),
    ],
)
def test_an_alias_has_one_meaning(read, given, cause):
    with pytest.raises(ConfigError, match=f"^--model-alias: {cause}"):
        read(f"--model-alias {given}").check()


def test_an_entry_outranks_the_flags_which_fill_in_the_rest(read):
    entries = {"a": {"Tool-Call-Parser": "qwen", "chat_template": None}, "b": None}
    entries["c"] = {"tokenizer_path": "auto"}
    flags, text = ["--model-path", "m", "--chat-template", "t"], json.dumps(entries)
    for config in (
        read(flags, f"model_settings: {text}"),
        read(flags, MODEL_SETTINGS=text),
        read([*flags, "--model-settings", text]),
        RouterArgs(model_path="m", chat_template="t", model_settings=entries),
    ):
        assert {name: values(own) for name, own in config.choices_by_model().items()} == {
            "a": {"tokenizer_path": "m", "chat_template": "t", "tool_call_parser": "qwen"},
            "b": {"tokenizer_path": "m", "chat_template": "t"},
            "c": {"chat_template": "t"},
        }


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("  b:\n    chat_templat: t", r"b: chat_templat \(t.yaml, line 5\).*mean chat_template\?"),
        ("  b:\n    tool_call_parser: qwn", r"\(t.yaml, line 5\): 'qwn' is unknown"),
        ("  b:\n    chat_template: gone.jinja", r"chat_template \(t.yaml, line 5\).*gone.jinja"),
        ("  b:\n    tokenizer_path: ./", r"b: tokenizer_path \(t.yaml, line 5\)"),
        ("  b:\n    chat_template: [t]", r"\(t.yaml, line 5\): takes one value"),
        ("  chat_template: t", r"chat_template \(t.yaml, line 4\): takes a model's settings"),
        ("  a: {}", "t.yaml, line 4: this key is already set at t.yaml, line 2"),
        ("    reasoning-parser: qwen3", r"\(t.yaml, line 4\): is set twice"),
        ("model_alias: {a: b}", r"a \(t.yaml, line 2\): is an alias; write 'b' here"),
    ],
)
async def test_a_mistake_stops_the_start_with_its_line(read, lines, message):
    file = f"model_settings:\n  a:\n    reasoning_parser: qwen3\n{lines}"
    with pytest.raises(ConfigError, match=message):
        async with open_router(read("--port 0 --prometheus-port 0", file)):
            pass


async def test_an_entry_without_effect_is_warned_about(start, name_warnings):
    sims = [{"served_model_name": name} for name in ("llama", "used", "relayed")]
    sims[2]["protocol"] = "http"
    entries = {name: {"tool_call_parser": "qwen"} for name in ("Llama", "used", "relayed")}
    await start(count=3, sim=sims, model_settings=entries)
    relayed, missing = sorted(name_warnings)
    assert relayed.startswith("model_settings: 'relayed' has http:// workers")
    assert missing == "model_settings: no served model is named 'Llama'; did you mean 'llama'?"


async def test_the_documented_file_gives_each_model_its_own_in_each_process(tmp_path):
    """The workers share one folder, so only the file can tell their models apart."""
    shared = write_tiny_model(tmp_path / "shared", template=TEMPLATE, extra_special=MARKERS)
    other = write_tiny_model(tmp_path / "tokenizers/llama", sentencepiece=True)
    (tmp_path / "house.jinja").write_text("House: {{ messages[0].content }} {{ tools | length }}")
    (tmp_path / "llama.jinja").write_text("Llama: {{ messages[0].content }} {{ tools | length }}")
    (tmp_path / "t.yaml").write_text(EXAMPLE)
    pythonic, call = '[forecast(city="Tromsø")]', [("forecast", '{"city": "Tromsø"}')]
    async with (
        simulator(shared, served_model_name="llama", vocab_size=1000) as llama,
        simulator(shared, served_model_name="qwen") as qwen,
        simulator(shared, served_model_name="plain") as plain,
        two_processes("--config", "t.yaml", cwd=tmp_path) as router,
    ):
        for worker in llama, qwen, plain:
            await (await router.client()).whole("/workers", {"url": worker.url})
        cases = [
            ("chat", llama, other, "Llama: Hello 2", pythonic),
            ("qwen", qwen, shared, "Tools: [", TAGGED_CALL),
            ("plain", plain, shared, "House: Hello 2", None),
        ]
        for child in router.children:
            client = await router.client_of(child)
            for name, worker, folder, prompt, its_call in cases:
                tokenizer = Tokenizer.load(folder)
                for said in pythonic, TAGGED_CALL:
                    script = control(script=tokenizer.encode(said, add_special_tokens=False))
                    body = {"model": name, "messages": HELLO, "tools": TOOLS, **script}
                    [choice] = (await client.whole(CHAT, body))["choices"]
                    assert gist(choice)[2] == (call if said == its_call else []), (name, said)
                ids = worker.requests[-1].tokenized.input_ids[:]
                assert tokenizer.decode(ids, skip_special_tokens=False).startswith(prompt)
