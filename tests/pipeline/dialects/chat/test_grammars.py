"""llguidance itself judges the grammars that hold calls in the model's own format."""

import json

import pytest
from llguidance import LLMatcher, LLTokenizer

from tests.pipeline.dialects.chat.support import (
    MARKERS,
    TEMPLATE,
    THINKING,
    prompt_for,
    report,
    tokenizer_of,
)
from tests.pipeline.model.formats.replies import FORECAST, TOOLS
from tests.pipeline.model.formats.samples import SAMPLES
from tests.pipeline.model.formats.templates import FAMILIES, HEADER
from tests.support.tiny_model import EOS_ID, write_tiny_model
from tokenway_pipeline.model.formats import GrammarEngine, Tool, constrain_calls
from tokenway_pipeline.model.tokenizer import Tokenizer


@pytest.mark.parametrize("name", ["qwen", "qwen3_coder", "glm47", "deepseekv31"])
async def test_reasoning_then_calls_or_json(start, tmp_path, name):
    # Many models add their markers as ordinary tokens, which llguidance still keeps apart.
    path = write_tiny_model(tmp_path, template=TEMPLATE, extra_special=MARKERS) / "tokenizer.json"
    content = json.loads(path.read_text())
    for token in content["added_tokens"]:
        token["special"] = token["content"] not in MARKERS
    path.write_text(json.dumps(content))
    cluster = await start(model=tmp_path, tool_call_parser=name)
    report(cluster, grammar_backend="llguidance")
    tools = [{"function": {"name": tool.name}} for tool in TOOLS]
    await prompt_for(cluster, tools=tools, response_format={"type": "json_object"}, **THINKING)
    grammar = cluster.worker.requests[-1].sampling_params.ebnf_grammar
    vocabulary = LLTokenizer(path.read_text(), eos_token=EOS_ID)

    def accepts(text):
        matcher = LLMatcher(vocabulary, grammar, log_level=0)
        ids = tokenizer_of(cluster).encode(text, add_special_tokens=False)
        return matcher.consume_tokens(ids) and matcher.is_accepting()

    assert accepts("Hm.</think>\n\n" + dict(SAMPLES)[name])
    assert accepts('Hm.</think>{"a": 1}')
    assert not accepts("Hm.</think>Prose")
    assert not accepts('{"a": 1}')


@pytest.fixture(scope="module")
def judge(tmp_path_factory):
    folder = write_tiny_model(
        tmp_path_factory.mktemp("muse"), extra_special=["<muse>", "</muse>", "<act>", "</act>"]
    )
    tokenizer = Tokenizer.load(folder)
    vocabulary = LLTokenizer((folder / "tokenizer.json").read_text(), eos_token=EOS_ID)
    engine = GrammarEngine("llguidance", True, {t: i for i, t in tokenizer.special_tokens.items()})

    def accepts(family, tools, text, prompt=HEADER, **demands):
        formats = family.formats()
        constraint = constrain_calls(
            formats.reasoning, formats.tools, tools, prompt, engine, **demands
        )
        assert not constraint.require_reasoning
        matcher = LLMatcher(vocabulary, constraint.text, log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        ids = tokenizer.encode(text, add_special_tokens=False)
        return matcher.consume_tokens(ids) and matcher.is_accepting()

    return accepts


@pytest.mark.parametrize("name", ["json in tags", "numbered list", "name as key", "id before name"])
def test_a_learned_format_is_held_to_a_strict_schema(judge, name):
    family = FAMILIES[name]
    tools = [Tool("forecast", FORECAST.parameters, strict=True), TOOLS[1]]
    assert judge(family, tools, f"<muse>Hm.</muse>One moment.{family.written}")
    assert not judge(family, tools, family.written.replace('"days": 3', '"days": "3"'))
    assert not judge(family, tools, family.written.replace("forecast_all", "fetch"))


@pytest.mark.parametrize(
    "name", ["wrapped functions", "keys and values", "stated types", "elements"]
)
def test_a_learned_format_is_held_to_one_call(judge, name):
    family = FAMILIES[name]
    head = family.formats().tools.layouts[0].before_name
    one = family.written.rpartition(head)[0].rstrip() + family.end
    assert judge(family, TOOLS, one, parallel=False)
    assert not judge(family, TOOLS, family.written, parallel=False)
    assert not judge(family, TOOLS, one.replace("forecast", "forecaster"), parallel=False)


def test_a_grammar_leaves_room_for_a_draft(judge):
    family = FAMILIES["json in tags"]
    thought = f"I might send {family.written} but no.</muse>I will leave it."
    assert judge(family, TOOLS, thought, prompt=f"{HEADER}<muse>", parallel=False)
