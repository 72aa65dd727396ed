"""Learns the markers around a thought and around an answer."""

import re
from dataclasses import replace

from tokenway_pipeline.model.formats.layout import ReasoningFormat
from tokenway_pipeline.model.formats.learning.probes import (
    ANSWER,
    ARGUMENTS,
    NAMES,
    PREFIX,
    QUESTION,
    TAG,
    THOUGHT,
    Probes,
    Turn,
    atoms,
    markup_parts,
    shared_start,
)

LEARNED = "learned"
_EMPTY_BLOCK = re.compile(r"(?P<open>([<\[])([^\s<>]+[>\]]))\s*(?P<close>\2/\3)\s*$")


def learn_reasoning(probes: Probes, named: ReasoningFormat | None) -> ReasoningFormat | None:
    """A `named` format gives the markers of a thought, where the template shows none."""
    answered = probes.turn((), THOUGHT, ANSWER)
    if answered is None:
        return None
    called = probes.turn([(NAMES[0], ARGUMENTS)], THOUGHT)
    block = _shown_block(answered, called) or named or _prompted_block(probes)
    if block is None and not probes.writes_calls:
        return None
    block = block or ReasoningFormat(LEARNED, "", "")
    before, _, after = answered.output.partition(ANSWER)
    before = without_thought(before, block)
    if TAG.search(before):
        block = replace(block, answer_open=before.strip())
    if block.answer_open or (block.open and block is not named):
        ends = tuple(part for part in markup_parts(after) if TAG.search(part))
        headers = (probes.prompt.rpartition(QUESTION)[2], probes.prompt_after_result())
        starts = tuple(filter(None, {_turn_start(header, block) for header in headers}))
        return replace(block, name=LEARNED, answer_ends=ends, turn_starts=starts)
    return named


def without_thought(text: str, block: ReasoningFormat) -> str:
    """Even a turn with no thought may begin with its markers."""
    return text.rpartition(block.close)[2].replace(block.open, "") if block.open else text


def _shown_block(answered: Turn, called: Turn | None) -> ReasoningFormat | None:
    turns = [turn for turn in (answered, called) if turn and THOUGHT in turn.output]
    if not turns:
        return None
    before = turns[0].output.partition(THOUGHT)[0]
    # What stands after a thought closes it, as far as it is the same before an answer and a call.
    afters = [turn.output.partition(THOUGHT)[2].partition(PREFIX)[0] for turn in turns]
    parts = shared_start(atoms(afters[0]), atoms(afters[-1]))
    if (rest := afters[0].removeprefix("".join(parts)).strip()) and not TAG.match(rest):
        parts = shared_start(markup_parts(afters[0]), markup_parts(afters[-1]))
    if len(turns) == 1 and turns[0] is called:
        parts = [part for part in parts if not part.isspace()][:1]
    close = "".join(parts).strip()
    if not close:
        return None
    opener = before.strip() or _prompted_opener(close, turns[0].prompt.rpartition(QUESTION)[2])
    return ReasoningFormat(LEARNED, opener, close) if opener else None


def _prompted_opener(close: str, header: str) -> str:
    """The end of the prompt: a tag that shares a word with the close, or a line of plain words."""
    if not header.strip():
        return ""
    last, line = markup_parts(header.rstrip())[-1], header.strip().splitlines()[-1]
    if any(word in last for word in re.findall(r"[^\W_]{3,}", close)):
        return last
    return "" if TAG.search(line) else line


def _prompted_block(probes: Probes) -> ReasoningFormat | None:
    """Some templates drop every thought, but open one in the prompt, or put an empty one there."""
    if empty := _EMPTY_BLOCK.search(probes.prompt_without_thinking().rpartition(QUESTION)[2]):
        return ReasoningFormat(LEARNED, empty["open"], empty["close"])
    parts = markup_parts(probes.prompt.rstrip())
    if not parts or not TAG.fullmatch(opener := parts[-1]):
        return None
    close = f"{opener[0]}/{opener[1:]}"
    ends_turn = close in probes.ending
    return (
        ReasoningFormat(LEARNED, opener, close)
        if close in probes.source and not ends_turn
        else None
    )


def _turn_start(header: str, block: ReasoningFormat) -> str:
    """The last tag before the assistant's own text, with the words that follow it."""
    parts = markup_parts((header.partition(block.open)[0] if block.open else header).rstrip())
    tags = [at for at, part in enumerate(parts) if TAG.search(part)]
    return "".join(parts[tags[-1] :]) if tags else ""
