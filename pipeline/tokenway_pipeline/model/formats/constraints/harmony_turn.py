"""The grammar of a Harmony turn, where even a constrained answer needs its header."""

from collections.abc import Mapping

from tokenway_pipeline.model.formats.constraints.grammar import Node, OneOf, Repeat, Until
from tokenway_pipeline.model.formats.harmony import (
    CHANNEL,
    CONSTRAIN,
    END,
    MESSAGE,
    REASONING_CHANNEL,
    START,
    STOP_TOKENS,
    TOOL_NAMESPACE,
)
from tokenway_pipeline.model.formats.opening import Phase

_NEXT_HEADER = START + "assistant"
# A header inside a message would open another one, which the grammar does not cover.
_REST_OF_MESSAGE = (Until(END, without=(START, CHANNEL, MESSAGE, *STOP_TOKENS)), _NEXT_HEADER)


def harmony_turn(phase: Phase, answer: Node | None, arguments: Mapping[str, Node]) -> Node:
    """Reasoning, then the answer or one call. The model ends its turn at a call."""
    if phase is Phase.ANSWERING and answer is not None:
        return answer
    endings: list[Node] = [] if answer is None else [(f"{CHANNEL}final{MESSAGE}", answer)]
    if arguments:
        calls = tuple(
            (f"{name} {CONSTRAIN}json{MESSAGE}", body) for name, body in arguments.items()
        )
        endings.append(
            (
                _optional_message("commentary"),
                f"{CHANNEL}commentary to={TOOL_NAMESPACE}",
                OneOf(calls),
            )
        )
    before = _optional_message(REASONING_CHANNEL) if phase is Phase.UNDECIDED else _REST_OF_MESSAGE
    return (before, OneOf(tuple(endings)))


def _optional_message(channel: str) -> Node:
    return Repeat((CHANNEL + channel + MESSAGE, _REST_OF_MESSAGE), once=True)
