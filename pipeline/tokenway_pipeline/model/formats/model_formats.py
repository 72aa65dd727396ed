"""Chooses the formats in which one model writes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from tokenway_pipeline.model.formats.families import REASONING_FORMATS, TOOL_FORMATS
from tokenway_pipeline.model.formats.layout import ReasoningFormat, ToolFormat

# A format's name, then what its template must contain. The first row that fits wins, so a row
# stands above those that ask for less.
_TOOL_SIGNS = (
    ("gpt-oss", "<|channel|>", "<|message|>"),
    ("gemma4", "<|tool_call>"),
    ("kimi_k2", "<|tool_calls_section_begin|>"),
    ("minimax-m2", "<minimax:tool_call>"),
    ("minimax-m3", "]<]minimax[>["),
    ("deepseekv32", "｜DSML｜", "function_calls"),
    ("deepseekv4", "｜DSML｜"),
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
    ("minimax-m3", "<mm:think>"),
    ("glm45", "think>", "[gMASK]"),
    ("deepseek-v3", "think>", "<｜Assistant｜>"),
    ("qwen3", "<think>"),
    ("qwen3", "</think>"),
)


@dataclass(frozen=True, slots=True)
class ModelFormats:
    tools: ToolFormat | None = None
    reasoning: ReasoningFormat | None = None

    @classmethod
    def choose(cls, template_source: str, tools: str | None, reasoning: str | None) -> Self:
        """A format that is not named is detected. `passthrough`, with no markers, is no format."""
        calls = TOOL_FORMATS[tools] if tools else detect_tool_format(template_source)
        thoughts = (
            REASONING_FORMATS[reasoning] if reasoning else detect_reasoning_format(template_source)
        )
        return cls(
            calls if calls and calls.markers else None,
            thoughts if thoughts and thoughts.markers else None,
        )

    @property
    def has_channels(self) -> bool:
        """Whether even a plain answer comes wrapped in markers, as in Harmony."""
        calls, thoughts = self.tools, self.reasoning
        return bool((calls and calls.channel_markers) or (thoughts and thoughts.channel_markers))


def detect_tool_format(template_source: str) -> ToolFormat | None:
    return TOOL_FORMATS.get(_first_fit(_TOOL_SIGNS, template_source))


def detect_reasoning_format(template_source: str) -> ReasoningFormat | None:
    return REASONING_FORMATS.get(_first_fit(_REASONING_SIGNS, template_source))


def _first_fit(rows: Sequence[tuple[str, ...]], source: str) -> str:
    return next((name for name, *signs in rows if all(sign in source for sign in signs)), "")
