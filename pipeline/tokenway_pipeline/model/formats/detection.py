"""Tells a model's formats from the source of its chat template."""

from collections.abc import Sequence

from tokenway_pipeline.model.formats.layout import ToolFormat
from tokenway_pipeline.model.formats.reasoning_formats import REASONING_FORMATS, ReasoningFormat
from tokenway_pipeline.model.formats.tool_formats import TOOL_FORMATS

# A format's name, then what its template must contain. The first row that fits wins, so a row
# stands above those that ask for less.
_TOOL_SIGNS = (
    ("gpt-oss", "<|channel|>", "<|message|>"),
    ("gemma4", "<|tool_call>"),
    ("kimi_k2", "<|tool_calls_section_begin|>"),
    ("minimax-m2", "<minimax:tool_call>"),
    ("deepseekv32", "｜DSML｜", "function_calls"),
    ("deepseekv3", "<｜tool▁calls▁begin｜>", "```json"),
    ("deepseekv31", "<｜tool▁calls▁begin｜>"),
    ("mistral", "[TOOL_CALLS]"),
    ("glm47", "{function-name}<arg_key>"),
    ("glm", "<tool_call>", "<arg_key>"),
    ("qwen3_coder", "<function=", "<parameter="),
    ("qwen", "<tool_call>"),
    ("pythonic", "<|python_start|>"),
    ("pythonic", "[func_name1("),
    ("llama3", "<|python_tag|>"),
    ("llama3", "<|start_header_id|>", '"parameters"'),
)

_REASONING_SIGNS = (
    ("gpt-oss", "<|channel|>", "<|message|>"),
    ("gemma4", "<|channel>"),
    ("mistral", "[THINK]"),
    ("kimi", "◁think▷"),
    ("kimi_k2", "think>", "<|im_middle|>"),
    ("minimax", "<think>", "<minimax:tool_call>"),
    ("glm45", "think>", "[gMASK]"),
    ("deepseek-v3", "think>", "<｜Assistant｜>"),
    ("qwen3", "<think>"),
    ("qwen3", "</think>"),
)


def detect_tool_format(template_source: str) -> ToolFormat | None:
    return TOOL_FORMATS.get(_first_fit(_TOOL_SIGNS, template_source))


def detect_reasoning_format(template_source: str) -> ReasoningFormat | None:
    return REASONING_FORMATS.get(_first_fit(_REASONING_SIGNS, template_source))


def _first_fit(rows: Sequence[tuple[str, ...]], source: str) -> str:
    return next((name for name, *signs in rows if all(sign in source for sign in signs)), "")
