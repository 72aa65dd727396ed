"""llguidance itself judges the grammar that lets calls stand in for a formatted answer."""

import json

import pytest
from llguidance import LLMatcher, LLTokenizer

from tests.chat.support import MARKERS, TEMPLATE, THINKING, prompt_for, report, tokenizer_of
from tests.formats.replies import TOOLS
from tests.formats.samples import SAMPLES
from tests.support.tiny_model import EOS_ID, write_tiny_model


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
