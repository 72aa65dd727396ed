"""The formats that have names, which are those that SGLang, vLLM and SMG give them."""

from collections.abc import Mapping
from dataclasses import replace

from tokenway_pipeline.model.formats import harmony
from tokenway_pipeline.model.formats.layout import (
    PYTHON_QUOTES,
    ElementArguments,
    JsonArguments,
    JsonEnvelope,
    Layout,
    LiteralArguments,
    Maybe,
    Quote,
    ReasoningFormat,
    Slot,
    TaggedArguments,
    ToolFormat,
    kimi_call_id,
    mistral_call_id,
)
from tokenway_pipeline.model.formats.tools import ANY_TYPE, STRING


def _json_in_tags(tag: str) -> Layout:
    return Layout(
        openers=(f"<{tag}>",),
        head=(f"<{tag}>\n",),
        arguments=JsonEnvelope(),
        tail=(f"\n</{tag}>",),
        separator="\n",
    )


def _json_list(opener: str, *closer: str) -> Layout:
    return Layout(
        openers=(opener,),
        start=(opener, "["),
        arguments=JsonEnvelope(),
        separator=", ",
        end=("]", *closer),
    )


def _python_list(opener: str, closer: str) -> Layout:
    return replace(
        _PYTHONIC, openers=(opener,), bare_openers=(), start=(opener, "["), end=("]", closer)
    )


def _dsml(block: str, space: str = "", mark: str = "｜DSML｜") -> Layout:
    tag = mark + space
    return Layout(
        openers=(f"<{tag}{block}>",),
        bare_openers=(f"<{tag}invoke",),
        start=(f"<{tag}{block}>\n",),
        head=(f"<{tag}invoke", ' name="', Slot.NAME, '">\n'),
        arguments=TaggedArguments(
            key_open=f'<{tag}parameter name="',
            key_close='"',
            value_opens={'string="true">': STRING, 'string="false">': ANY_TYPE - STRING, ">": None},
            value_close=f"</{tag}parameter>",
            knows_json=True,
        ),
        tail=(f"\n</{tag}invoke>",),
        separator="\n",
        end=(f"\n</{tag}{block}>",),
    )


def _invokes(block: str) -> Layout:
    return Layout(
        openers=(f"<{block}>",),
        bare_openers=('<invoke name="',),
        start=(f"<{block}>\n",),
        head=('<invoke name="', Slot.NAME, '">\n'),
        arguments=TaggedArguments(
            key_open='<parameter name="', key_close='">', value_close="</parameter>"
        ),
        tail=("</invoke>",),
        separator="\n",
        end=(f"\n</{block}>",),
    )


def _functions(tag: str, padding: str) -> Layout:
    return Layout(
        openers=(f"<{tag}>",),
        bare_openers=("<function=",),
        head=(Maybe(f"<{tag}>\n"), "<function=", Slot.NAME, ">\n"),
        arguments=TaggedArguments(
            key_open="<parameter=",
            key_close=">",
            value_close="</parameter>",
            padding=padding,
            implied_closes=("\n<parameter=", f"\n</function>\n</{tag}>"),
        ),
        tail=("</function>", f"\n</{tag}>"),
        separator="\n",
    )


_LLAMA = Layout(
    bare_openers=("{",), leading=True, arguments=JsonEnvelope("parameters"), separator="; "
)
_LLAMA_TAGGED = replace(
    _LLAMA, openers=("<|python_tag|>",), bare_openers=(), leading=False, start=("<|python_tag|>",)
)

_PYTHONIC = Layout(
    bare_openers=("[",),
    start=("[",),
    head=(Slot.NAME, "("),
    arguments=LiteralArguments(PYTHON_QUOTES, keywords=True),
    tail=(")",),
    separator=", ",
    end=("]",),
)

_JSON_OBJECT = Layout(bare_openers=("{",), leading=True, arguments=JsonEnvelope(), separator=", ")
_JSON_ARRAY = replace(_JSON_OBJECT, bare_openers=("[",), start=("[",), end=("]",))

_MISTRAL_ARRAY = replace(_json_list("[TOOL_CALLS]"), openers=("[TOOL_CALLS][", "[TOOL_CALLS] ["))
_MISTRAL_COMPACT = Layout(
    openers=("[TOOL_CALLS]",),
    head=("[TOOL_CALLS]", Slot.NAME, Maybe("[CALL_ID]", Slot.ID), Maybe("[ARGS]")),
    arguments=JsonArguments(),
)

_DEEPSEEK_V31 = Layout(
    openers=("<｜tool▁calls▁begin｜>",),
    bare_openers=("<｜tool▁call▁begin｜>",),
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
    openers=("<|tool_calls_section_begin|>",),
    bare_openers=("<|tool_call_begin|>",),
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

_M3 = "]<]minimax[>["
_MINIMAX_M3 = Layout(
    openers=(f"{_M3}<tool_call>",),
    bare_openers=(f'{_M3}<invoke name="',),
    start=(f"{_M3}<tool_call>\n",),
    head=(f'{_M3}<invoke name="', Slot.NAME, '">'),
    arguments=ElementArguments(_M3),
    tail=(f"{_M3}</invoke>",),
    separator="\n",
    end=(f"\n{_M3}</tool_call>",),
)

_INTERNLM = Layout(
    openers=("<|action_start|>",),
    head=("<|action_start|>", "<|plugin|>\n"),
    arguments=JsonEnvelope("parameters"),
    tail=("<|action_end|>",),
)

_GEMMA4 = Layout(
    openers=("<|tool_call>",),
    head=("<|tool_call>", "call:", Slot.NAME),
    arguments=LiteralArguments((Quote('<|"|>', '<|"|>', has_escapes=False), Quote('"', '"'))),
    tail=("<tool_call|>",),
)

_PYTHON_TAGGED = _python_list("<|python_start|>", "<|python_end|>")
_LFM2 = _python_list("<|tool_call_start|>", "<|tool_call_end|>")

# Each format, with its other names.
_TOOL_NAMES: Mapping[ToolFormat, str] = {
    ToolFormat(
        "qwen", (_json_in_tags("tool_call"),), "\n"
    ): "qwen25 hermes trinity granite4 ernie45",
    ToolFormat("qwen3_coder", (_functions("tool_call", "\n"),), "\n"): (
        "qwen_coder qwen_xml qwen3_xml step3p5 nanbeige nemotron_3"
    ),
    ToolFormat("mimo", (_functions("tool_call", ""),), "\n"): "",
    ToolFormat("seed_oss", (_functions("seed:tool_call", ""),), "\n"): "",
    ToolFormat("llama3", (_LLAMA, _LLAMA_TAGGED)): "llama llama3_json llama4_json",
    ToolFormat("pythonic", (_PYTHONIC, _PYTHON_TAGGED)): "llama4_pythonic",
    ToolFormat("lfm2", (_LFM2,)): "",
    ToolFormat("mistral", (_MISTRAL_ARRAY, _MISTRAL_COMPACT), call_id=mistral_call_id): "",
    ToolFormat("deepseekv3", (_DEEPSEEK_V3,)): "deepseek deepseek_v3",
    ToolFormat("deepseekv31", (_DEEPSEEK_V31,)): "deepseek31 deepseek_v31",
    ToolFormat("deepseekv32", (_dsml("function_calls"),), "\n"): "deepseek32 deepseek_v32",
    ToolFormat("deepseekv4", (_dsml("tool_calls"),), "\n"): "deepseek_v4",
    ToolFormat("deepseekv41", (_dsml("calls", " "),), "\n"): "",
    ToolFormat("gigachat35", (_dsml("tool_calls", mark="｜GCML｜"),), "\n"): "",
    ToolFormat("glm", (_GLM45,), "\n"): "glm45 glm45_moe ling3 poolside_v1",
    ToolFormat("glm47", (_GLM47,), "\n"): "glm47_moe spark25",
    ToolFormat("kimi_k2", (_KIMI_K2,), call_id=kimi_call_id): "kimik2",
    ToolFormat("minimax-m2", (_invokes("minimax:tool_call"),), "\n"): "minimax_m2",
    ToolFormat("minimax-m3", (_MINIMAX_M3,), "\n"): "minimax_m3",
    ToolFormat("dots", (_invokes("dots_function_call"),), "\n"): "",
    ToolFormat("gpt-oss", channel_markers=harmony.MARKERS): "harmony openai",
    ToolFormat("gemma4", (_GEMMA4,)): "",
    ToolFormat("internlm", (_INTERNLM,)): "interns1",
    ToolFormat("longcat", (_json_in_tags("longcat_tool_call"),), "\n"): "",
    ToolFormat("granite", (_json_list("<|tool_call|>"), _JSON_ARRAY)): "",
    ToolFormat("jamba", (_json_list("<tool_calls>", "</tool_calls>"),), "\n"): "hunyuan_a13b",
    ToolFormat("json", (_JSON_OBJECT, _JSON_ARRAY)): "",
    ToolFormat("passthrough"): "",
}

_REASONING_NAMES: Mapping[ReasoningFormat, str] = {
    ReasoningFormat("qwen3"): (
        "dots mimo nanbeige interns1 poolside_v1 ling3 nemotron_3 nemotron_v3"
        " granite_thinking_parser"
    ),
    ReasoningFormat("qwen3-thinking", always_thinks=True): "qwen3_thinking",
    ReasoningFormat("deepseek-r1", always_thinks=True): (
        "deepseek_r1 step3 step3p5 gigachat35 iquest_q1"
    ),
    ReasoningFormat("deepseek-v3"): "deepseek_v3 deepseek_v31 base holo2 olmo3",
    ReasoningFormat("deepseek-v4"): "deepseek_v4 deepseekv4 deepseek-v41",
    ReasoningFormat("glm45"): "glm47",
    ReasoningFormat("kimi", "◁think▷", "◁/think▷"): "",
    ReasoningFormat("kimi_k2"): "kimi_k25",
    ReasoningFormat("kimi_thinking", always_thinks=True): "",
    ReasoningFormat("minimax", always_thinks=True): (
        "minimax-append-think minimax_m2 minimax_m2_append_think"
    ),
    ReasoningFormat("minimax-m3", "<mm:think>", "</mm:think>"): "minimax_m3",
    ReasoningFormat("seed_oss", "<seed:think>", "</seed:think>"): "",
    ReasoningFormat("apertus2509", "<|inner_prefix|>", "<|inner_suffix|>"): "",
    ReasoningFormat("mistral", "[THINK]", "[/THINK]", reopens=True): "",
    ReasoningFormat("gemma4", "<|channel>thought", "<channel|>", reopens=True): "",
    ReasoningFormat("gpt-oss", "", "", channel_markers=harmony.MARKERS): "harmony openai_gptoss",
    ReasoningFormat("passthrough", "", ""): "",
}

TOOL_FORMATS: Mapping[str, ToolFormat] = {
    name: entry for entry, others in _TOOL_NAMES.items() for name in (entry.name, *others.split())
}
REASONING_FORMATS: Mapping[str, ReasoningFormat] = {
    name: entry
    for entry, others in _REASONING_NAMES.items()
    for name in (entry.name, *others.split())
}

# The engines' other names stand for formats that the model's template shows, like `auto`.
_LEARNED = ("cohere_command3", "cohere_command4", "hunyuan", "hy_v3", "kimi_k3", "muse")
TOOL_PARSER_NAMES = frozenset(
    (*TOOL_FORMATS, *_LEARNED, "apertus", "apertus2509", "gigachat3", "minicpm5")
)
REASONING_PARSER_NAMES = frozenset((*REASONING_FORMATS, *_LEARNED))


def make_call_id(tool_format: ToolFormat | None, name: str, earlier_calls: int) -> str:
    """`earlier_calls` counts the calls in the history and those before this one in the reply."""
    return (tool_format or TOOL_FORMATS["json"]).call_id(name, earlier_calls)
