"""Every tool-call format, under the names that SGLang and SMG give it."""

from collections.abc import Mapping
from dataclasses import replace

from tokenway_pipeline.model.formats import harmony
from tokenway_pipeline.model.formats.call_ids import kimi_call_id, mistral_call_id
from tokenway_pipeline.model.formats.layout import (
    JsonArguments,
    JsonEnvelope,
    Layout,
    LiteralArguments,
    Maybe,
    Quote,
    Slot,
    TaggedArguments,
    ToolFormat,
)
from tokenway_pipeline.model.formats.scanners.literals import PYTHON_QUOTES
from tokenway_pipeline.model.formats.tools import ANY_TYPE, STRING

_HERMES = Layout(
    openers=("<tool_call>",),
    head=("<tool_call>\n",),
    arguments=JsonEnvelope(),
    tail=("\n</tool_call>",),
    separator="\n",
)

_QWEN3_CODER = Layout(
    openers=("<tool_call>", "<function="),
    head=(Maybe("<tool_call>\n"), "<function=", Slot.NAME, ">\n"),
    arguments=TaggedArguments(
        key_open="<parameter=",
        key_close=">",
        value_close="</parameter>",
        padding="\n",
        implied_closes=("\n<parameter=", "\n</function>\n</tool_call>"),
    ),
    tail=("</function>", "\n</tool_call>"),
    separator="\n",
)

_LLAMA = Layout(openers=("{",), leading=True, arguments=JsonEnvelope("parameters"), separator="; ")
_LLAMA_TAGGED = replace(
    _LLAMA, openers=("<|python_tag|>",), leading=False, start=("<|python_tag|>",)
)

_PYTHONIC = Layout(
    openers=("[",),
    start=("[",),
    head=(Slot.NAME, "("),
    arguments=LiteralArguments(PYTHON_QUOTES, keywords=True),
    tail=(")",),
    separator=", ",
    end=("]",),
)
_PYTHONIC_TAGGED = replace(
    _PYTHONIC,
    openers=("<|python_start|>",),
    start=("<|python_start|>", "["),
    end=("]", "<|python_end|>"),
)

_JSON_OBJECT = Layout(openers=("{",), leading=True, arguments=JsonEnvelope(), separator=", ")
_JSON_ARRAY = replace(_JSON_OBJECT, openers=("[",), start=("[",), end=("]",))

_MISTRAL_ARRAY = Layout(
    openers=("[TOOL_CALLS][", "[TOOL_CALLS] ["),
    start=("[TOOL_CALLS]", "["),
    arguments=JsonEnvelope(),
    separator=", ",
    end=("]",),
)
_MISTRAL_COMPACT = Layout(
    openers=("[TOOL_CALLS]",),
    head=("[TOOL_CALLS]", Slot.NAME, Maybe("[CALL_ID]", Slot.ID), Maybe("[ARGS]")),
    arguments=JsonArguments(),
)

_DEEPSEEK_V31 = Layout(
    openers=("<｜tool▁calls▁begin｜>", "<｜tool▁call▁begin｜>"),
    start=("<｜tool▁calls▁begin｜>",),
    head=("<｜tool▁call▁begin｜>", Slot.NAME, "<｜tool▁sep｜>"),
    arguments=JsonArguments(),
    tail=("<｜tool▁call▁end｜>",),
    end=("<｜tool▁calls▁end｜>",),
)
_DEEPSEEK_V3 = replace(
    _DEEPSEEK_V31,
    head=("<｜tool▁call▁begin｜>", "function", "<｜tool▁sep｜>", Slot.NAME, "\n```json\n"),
    tail=("\n```", "<｜tool▁call▁end｜>"),
    separator="\n",
)
_DEEPSEEK_V32 = Layout(
    openers=("<｜DSML｜function_calls>", "<｜DSML｜invoke"),
    start=("<｜DSML｜function_calls>\n",),
    head=("<｜DSML｜invoke", ' name="', Slot.NAME, '">\n'),
    arguments=TaggedArguments(
        key_open='<｜DSML｜parameter name="',
        key_close='"',
        value_opens={'string="true">': STRING, 'string="false">': ANY_TYPE - STRING, ">": None},
        value_close="</｜DSML｜parameter>",
        knows_json=True,
    ),
    tail=("\n</｜DSML｜invoke>",),
    separator="\n",
    end=("\n</｜DSML｜function_calls>",),
)

_GLM47 = Layout(
    openers=("<tool_call>",),
    head=("<tool_call>", Slot.NAME),
    arguments=TaggedArguments(
        key_open="<arg_key>",
        key_close="</arg_key>",
        value_opens={"<arg_value>": None},
        value_close="</arg_value>",
    ),
    tail=("</tool_call>",),
)
_GLM45 = replace(_GLM47, head=("<tool_call>", Slot.NAME, "\n"), separator="\n")

_KIMI_K2 = Layout(
    openers=("<|tool_calls_section_begin|>", "<|tool_call_begin|>"),
    start=("<|tool_calls_section_begin|>",),
    head=(
        "<|tool_call_begin|>",
        Maybe("functions."),
        Slot.NAME,
        Maybe(":", Slot.COUNTER),
        "<|tool_call_argument_begin|>",
    ),
    arguments=JsonArguments(),
    tail=("<|tool_call_end|>",),
    end=("<|tool_calls_section_end|>",),
)

_MINIMAX_M2 = Layout(
    openers=("<minimax:tool_call>", '<invoke name="'),
    start=("<minimax:tool_call>\n",),
    head=('<invoke name="', Slot.NAME, '">\n'),
    arguments=TaggedArguments(
        key_open='<parameter name="', key_close='">', value_close="</parameter>"
    ),
    tail=("</invoke>",),
    separator="\n",
    end=("\n</minimax:tool_call>",),
)

_GEMMA4 = Layout(
    openers=("<|tool_call>",),
    head=("<|tool_call>", "call:", Slot.NAME),
    arguments=LiteralArguments((Quote('<|"|>', '<|"|>', has_escapes=False), Quote('"', '"'))),
    tail=("<tool_call|>",),
)

_ALIASES: Mapping[ToolFormat, tuple[str, ...]] = {
    ToolFormat("qwen", (_HERMES,), padding="\n"): ("qwen25", "hermes"),
    ToolFormat("qwen3_coder", (_QWEN3_CODER,), padding="\n"): ("qwen_coder", "qwen_xml"),
    ToolFormat("llama3", (_LLAMA, _LLAMA_TAGGED)): ("llama",),
    ToolFormat("pythonic", (_PYTHONIC, _PYTHONIC_TAGGED)): (),
    ToolFormat("mistral", (_MISTRAL_ARRAY, _MISTRAL_COMPACT), call_id=mistral_call_id): (),
    ToolFormat("deepseekv3", (_DEEPSEEK_V3,)): ("deepseek",),
    ToolFormat("deepseekv31", (_DEEPSEEK_V31,)): ("deepseek31",),
    ToolFormat("deepseekv32", (_DEEPSEEK_V32,), padding="\n"): ("deepseek32",),
    ToolFormat("glm", (_GLM45,), padding="\n"): ("glm45", "glm45_moe"),
    ToolFormat("glm47", (_GLM47,), padding="\n"): ("glm47_moe",),
    ToolFormat("kimi_k2", (_KIMI_K2,), call_id=kimi_call_id): ("kimik2",),
    ToolFormat("minimax-m2", (_MINIMAX_M2,), padding="\n"): ("minimax_m2",),
    ToolFormat("gpt-oss", channel_markers=harmony.MARKERS): ("harmony",),
    ToolFormat("gemma4", (_GEMMA4,)): (),
    ToolFormat("json", (_JSON_OBJECT, _JSON_ARRAY)): (),
    ToolFormat("passthrough"): (),
}

TOOL_FORMATS: Mapping[str, ToolFormat] = {
    name: entry for entry, aliases in _ALIASES.items() for name in (entry.name, *aliases)
}


def make_call_id(tool_format: ToolFormat | None, name: str, earlier_calls: int) -> str:
    """`earlier_calls` counts the calls in the history and those before this one in the reply."""
    return (tool_format or TOOL_FORMATS["json"]).call_id(name, earlier_calls)
