import pytest

from tests.pipeline.model.formats.samples import HARMONY_SAMPLE, MARKED_SAMPLES
from tokenway_pipeline.model.formats import (
    REASONING_PARSER_NAMES,
    TOOL_PARSER_NAMES,
    detect_reasoning_format,
    detect_tool_format,
)

CHATML = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
# The two GLM formats differ only in whitespace, and a bare list of calls has no marker.
TELLING_SAMPLES = [
    s for s in [*MARKED_SAMPLES, HARMONY_SAMPLE] if s[0] not in ("glm47", "pythonic")
]


def test_plain_chatml_has_no_formats():
    assert detect_tool_format(CHATML) is None
    assert detect_reasoning_format(CHATML) is None


@pytest.mark.parametrize(
    ("name", "source"),
    [
        *TELLING_SAMPLES,
        ("deepseekv4", "<｜DSML｜tool_calls>"),
        ("glm47", "Write <tool_call>{function-name}<arg_key>{key}</arg_key>"),
        ("pythonic", "Answer with [func_name1(a=1)] after <|python_tag|>"),
        ("llama3", '<|start_header_id|>{"name": "{{ call.name }}", "parameters": '),
    ],
)
def test_tool_formats(name, source):
    assert detect_tool_format(CHATML + source).name == name


@pytest.mark.parametrize(
    ("name", "source"),
    [
        ("qwen3", CHATML + "<think>"),
        ("glm45", "[gMASK]<think></think>"),
        ("deepseek-v3", "<｜Assistant｜></think>"),
        ("kimi_k2", "<|im_middle|><think>"),
        ("minimax", "<think><minimax:tool_call>"),
        ("mistral", "[THINK]"),
        ("gemma4", "<|channel>thought"),
        ("gpt-oss", "<|channel|>analysis<|message|>"),
    ],
)
def test_reasoning_formats(name, source):
    assert detect_reasoning_format(source).name == name


def test_the_engines_names_are_known():
    names = {"deepseekv4", "seed_oss", "minimax-m3", "qwen3_xml", "llama3_json", "nemotron_3"}
    assert names | {"deepseek_v32", "openai", "cohere_command4"} <= TOOL_PARSER_NAMES
    names = {"deepseek-v4", "seed_oss", "minimax-m3", "nemotron_3", "openai_gptoss"}
    assert names <= REASONING_PARSER_NAMES
