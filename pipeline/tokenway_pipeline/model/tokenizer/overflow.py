"""Finds that a text has too many tokens, without making them all.

A tokenizer can take a hundred bytes of memory for each character, and cannot be stopped half-way.
"""

import re
from collections.abc import Callable, Iterable, Sized

# Prose takes about four. So a text that fits is seldom longer, and is then tokenized only once.
_USUAL_BYTES_PER_TOKEN = 8
_LONGEST_CHARACTER_BYTES = 4
_STEP_CHARS = 32_768
# A cut can break a token, or a long word, into this many more than the whole text has there.
_TOKENS_AT_A_CUT = 1024
_NOT_SPACE = re.compile(r"\S")


class TooManyTokensError(Exception):
    def __init__(self, at_least: int) -> None:
        super().__init__(f"at least {at_least} tokens")


def check_overflow(
    text: str, most: int, encode: Callable[[str], Sized], added_tokens: Iterable[str] = ()
) -> None:
    """Raises only if the text is certain to have more than `most` tokens."""
    usual = max(_STEP_CHARS, _USUAL_BYTES_PER_TOKEN * most)
    if len(text) * _LONGEST_CHARACTER_BYTES <= usual:
        return
    if len(text) <= usual and len(text.encode()) <= usual:
        return
    # The sum over parts is only an estimate: a part can begin out of step with a run of digits,
    # say. It finds the place, and the text's own beginning up to there is the proof.
    estimate, enough = 0, most + 2 * _TOKENS_AT_A_CUT
    for end in range(_STEP_CHARS, len(text), _STEP_CHARS):
        estimate += len(encode(text[end - _STEP_CHARS : end]))
        if estimate > enough:
            at_least = len(encode(_beginning(text, end, added_tokens))) - _TOKENS_AT_A_CUT
            if at_least > most:
                raise TooManyTokensError(at_least)
            enough = 2 * estimate


def _beginning(text: str, end: int, added_tokens: Iterable[str]) -> str:
    """An added token can swallow any amount of space before it, even one that the cut splits."""
    following = _NOT_SPACE.search(text, end)
    at = following.start() if following else len(text)
    for token in added_tokens:
        if (found := text.find(token, max(0, at - len(token) + 1), at + len(token))) >= 0:
            return text[: min(found, end)].rstrip()
    return text[:end]
