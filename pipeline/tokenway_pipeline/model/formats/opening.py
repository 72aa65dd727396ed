"""Where in its reply the prompt leaves the model."""

from dataclasses import dataclass
from enum import Enum, auto

from tokenway_pipeline.model.formats import harmony
from tokenway_pipeline.model.formats.layout import ReasoningFormat, ToolFormat

# The assistant's own text begins after the last of these. A think marker before it belongs to
# an earlier turn, or was typed by the user.
_TURN_STARTS = (
    "<|im_start|>assistant",
    "<|im_middle|>",
    "<|assistant|>",
    "<|end_header_id|>",
    "<|header_end|>",
    "<｜Assistant｜>",
    "<｜tool▁output▁end｜>",
    "<｜tool▁outputs▁end｜>",
    "]~b]ai",
    "<|turn>model",
    "<tool_response|>",
    "[/INST]",
    "[/TOOL_RESULTS]",
)


class Phase(Enum):
    UNDECIDED = auto()
    THINKING = auto()
    ANSWERING = auto()


@dataclass(frozen=True, slots=True)
class Opening:
    phase: Phase
    # Whether the prompt ends in the middle of text, so that the first whitespace is no padding.
    continued: bool = False
    harmony: bool = False


def read_opening(
    reasoning: ReasoningFormat | None, tool_format: ToolFormat | None, prompt_tail: str
) -> Opening:
    if any(entry is not None and entry.channel_markers for entry in (reasoning, tool_format)):
        return _harmony_opening(prompt_tail)
    turn = _own_turn(reasoning, prompt_tail)
    if reasoning is None or not reasoning.open:
        return Opening(Phase.ANSWERING, continued=bool(turn))
    if turn is None:
        # In an unknown template, only a marker at the very end is surely the assistant's.
        tail = prompt_tail.rstrip()
        turn = next(
            (marker for marker in (reasoning.open, reasoning.close) if tail.endswith(marker)), ""
        )
    opened, closed = turn.rfind(reasoning.open), turn.rfind(reasoning.close)
    if opened > closed:
        return Opening(Phase.THINKING, continued=not turn.endswith(reasoning.open))
    if turn:
        return Opening(Phase.ANSWERING, continued=not turn.endswith(reasoning.close))
    return Opening(Phase.THINKING if reasoning.always_thinks else Phase.UNDECIDED)


def holds_turn_start(reasoning: ReasoningFormat | None, prompt_tail: str) -> bool:
    """Whether this much of a prompt is enough to read its opening from."""
    return harmony.START in prompt_tail or _own_turn(reasoning, prompt_tail) is not None


def _own_turn(reasoning: ReasoningFormat | None, prompt_tail: str) -> str | None:
    turn = prompt_tail
    for marker in _TURN_STARTS + (reasoning.turn_starts if reasoning else ()):
        turn = turn.rpartition(marker)[2]
    return turn.strip() if len(turn) < len(prompt_tail) else None


def _harmony_opening(prompt_tail: str) -> Opening:
    header, in_body, body = prompt_tail.rpartition(harmony.START)[2].rpartition(harmony.MESSAGE)
    if not in_body or body.endswith(harmony.ENDINGS):
        return Opening(Phase.UNDECIDED, harmony=True)
    thinking = harmony.CHANNEL + harmony.REASONING_CHANNEL in header
    return Opening(Phase.THINKING if thinking else Phase.ANSWERING, continued=True, harmony=True)
