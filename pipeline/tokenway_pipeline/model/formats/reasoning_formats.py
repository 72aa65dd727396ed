"""Every reasoning format, under the names that SGLang and SMG give it."""

from collections.abc import Mapping
from dataclasses import dataclass

from tokenway_pipeline.model.formats import harmony


@dataclass(frozen=True, eq=False)
class ReasoningFormat:
    name: str
    open: str = "<think>"
    close: str = "</think>"
    # Whether a reply starts as reasoning even if neither the prompt nor the model opens a block.
    always_thinks: bool = False
    # Whether a block may open in mid-answer. `<think>` may not: answers mention it as text.
    reopens: bool = False
    # A tool call that begins with this marker ends a block that the model left open.
    ended_by: str | None = None
    # Set where reasoning is a message on a channel of its own, as in Harmony, and not a block.
    channel_markers: tuple[str, ...] = ()

    @property
    def markers(self) -> tuple[str, ...]:
        """The literals that the parser must see, even where they are special tokens."""
        return (self.open, self.close) if self.open else self.channel_markers


_TOOL_CALL = "<tool_call>"
_KIMI_CALLS = "<|tool_calls_section_begin|>"

_ALIASES: Mapping[ReasoningFormat, tuple[str, ...]] = {
    ReasoningFormat("qwen3", ended_by=_TOOL_CALL): (),
    ReasoningFormat("qwen3-thinking", always_thinks=True, ended_by=_TOOL_CALL): ("qwen3_thinking",),
    ReasoningFormat("deepseek-r1", always_thinks=True): ("deepseek_r1",),
    ReasoningFormat("deepseek-v3"): ("deepseek_v31", "base"),
    ReasoningFormat("glm45", ended_by=_TOOL_CALL): (),
    ReasoningFormat("kimi", "◁think▷", "◁/think▷"): (),
    ReasoningFormat("kimi_k2", ended_by=_KIMI_CALLS): ("kimi_k25",),
    ReasoningFormat("kimi_thinking", always_thinks=True, ended_by=_KIMI_CALLS): (),
    ReasoningFormat("minimax", always_thinks=True, ended_by="<minimax:tool_call>"): (
        "minimax-append-think",
    ),
    ReasoningFormat("mistral", "[THINK]", "[/THINK]", reopens=True): (),
    ReasoningFormat("gemma4", "<|channel>thought", "<channel|>", reopens=True): (),
    ReasoningFormat("gpt-oss", "", "", channel_markers=harmony.MARKERS): ("harmony",),
    ReasoningFormat("passthrough", "", ""): (),
}

REASONING_FORMATS: Mapping[str, ReasoningFormat] = {
    name: entry for entry, aliases in _ALIASES.items() for name in (entry.name, *aliases)
}
