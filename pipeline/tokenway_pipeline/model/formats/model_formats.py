"""Chooses the formats in which one model writes."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Self

from tokenway_pipeline.model.chat_template import ChatTemplate
from tokenway_pipeline.model.formats.families import REASONING_FORMATS, TOOL_FORMATS
from tokenway_pipeline.model.formats.layout import ReasoningFormat, ToolFormat
from tokenway_pipeline.model.formats.learning.calls import learn_calls
from tokenway_pipeline.model.formats.learning.probes import Probes
from tokenway_pipeline.model.formats.learning.thoughts import learn_reasoning

_OFF = "passthrough"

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
    # Set if the template's own turns do not parse back in these formats: what goes wrong.
    fault: str | None = None

    @classmethod
    def of(
        cls,
        template: ChatTemplate | None,
        tools: str | None = None,
        reasoning: str | None = None,
        stop_tokens: Collection[str] = (),
    ) -> Self:
        """The formats given by name, else those detected if they hold, else learned ones."""
        if template is None:
            return cls.choose("", tools, reasoning)
        source = template.source + template.for_tools.source
        named = cls.choose(source, tools, reasoning)
        calls, thoughts = named.tools, named.reasoning
        probes = Probes(template.for_tools, stop_tokens)
        # A parser that is turned off is at no fault, so the proof uses the one that would serve.
        reader = thoughts if reasoning != _OFF else detect_reasoning_format(source)
        is_given = reasoning in REASONING_FORMATS and reasoning != _OFF
        if not is_given and (reader is None or probes.reasoning_fault(reader)):
            learned = learn_reasoning(probes, reader)
            if learned and not probes.reasoning_fault(learned):
                reader = learned
        if tools not in TOOL_FORMATS and probes.call_fault(reader, calls):
            layout = learn_calls(probes, reader)
            if layout and not probes.call_fault(reader, layout):
                calls = layout
        fault = None if tools == _OFF else probes.call_fault(reader, calls)
        if reasoning == _OFF:
            return cls(calls, None, fault)
        if reader or probes.writes_calls:
            fault = fault or probes.reasoning_fault(reader)
        return cls(calls, reader, fault)

    @classmethod
    def choose(cls, source: str, tools: str | None, reasoning: str | None) -> Self:
        """Only among the named formats, by the signs in a template's source, and with no proof."""
        calls = TOOL_FORMATS.get(tools or "") or detect_tool_format(source)
        thoughts = REASONING_FORMATS.get(reasoning or "") or detect_reasoning_format(source)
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
