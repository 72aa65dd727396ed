"""Checks a relayed reply: cheaply on its bytes, or in full once it is parsed."""

import re
from collections.abc import Iterable, Iterator
from functools import cache
from typing import TYPE_CHECKING

from tokenway_pipeline.processing.checks import MISSING, Fault
from tokenway_pipeline.relay.cutting import outline
from tokenway_pipeline.relay.documents import Part
from tokenway_pipeline.relay.rules import RelayRules
from tokenway_pipeline.relay.tensors import TENSOR_KEYS, TensorShelf

if TYPE_CHECKING:
    from tokenway_pipeline.relay.job import RelayJob

# A quote inside a JSON string is escaped, so generated text can match none of these.
_ABORT = re.compile(rb'"(?:type|finish_reason)"\s*:\s*"abort"')
_COUNT = re.compile(rb'_tokens"\s*:\s*(\d+)')
_COMPLETION_COUNT = re.compile(rb'"completion_tokens"\s*:\s*(\d+)')
_USAGE_BYTES = 1024


class OutputSearch:
    """Looks for each output that was asked for, without parsing."""

    __slots__ = ("_aborted", "_counts", "_due", "_each")

    def __init__(self, relay: "RelayJob", *, stream: bool) -> None:
        each = self._each = relay.count if relay.rules.counts_each_sample and not stream else 1
        # The others can be asked for by some prompts of a batch alone.
        self._due = {key: each if key in TENSOR_KEYS else 1 for key in relay.outputs}
        self._aborted = False
        self._counts: list[int] = []  # of the tokens of each sample, from the first abort on

    @property
    def is_looking(self) -> bool:
        return bool(self._due)

    def scan(self, piece: bytes) -> None:
        if self._due:
            piece = outline(piece)
            for key in list(self._due):
                self._due[key] -= len(_present(key).findall(piece))
                if self._due[key] <= 0:
                    del self._due[key]
            self._aborted = self._aborted or (b'"abort"' in piece and bool(_ABORT.search(piece)))
            if self._aborted:
                self._counts += map(int, _COMPLETION_COUNT.findall(piece))

    def faults(self) -> list[Fault]:
        """A sample that was aborted before its first token has nothing to show."""
        missing = sorted(self._due)
        if self._aborted:
            empty = self._counts.count(0) if self._each > 1 else 0
            rows = missing if any(self._counts) else ()
            missing = [key for key in rows if key in TENSOR_KEYS and self._due[key] > empty]
        return [(key, MISSING) for key in missing]


@cache
def _present(key: str) -> re.Pattern[bytes]:
    name = key.replace("response_", "(?:response_)?")  # vLLM's chats say `token_ids`.
    return re.compile(rb'"%b(?:_(?:val_)?flat(?:_b64)?)?"\s*:\s*[^\sn]' % name.encode())


def token_counts(rules: RelayRules, pieces: Iterable[bytes]) -> list[int]:
    """The prompt, cached and completion tokens that these pieces report."""
    pieces = [outline(piece) for piece in pieces if b'"' in piece]
    if not rules.counts_each_sample:  # A choice's `meta_info` would count them again.
        starts = [(i, piece.rfind(b'"usage"')) for i, piece in enumerate(pieces)]
        i, at = max((start for start in starts if start[1] >= 0), default=(len(pieces), 0))
        pieces = [b"".join(pieces[i : i + 2])[at : at + _USAGE_BYTES]]
    totals = [0, 0, 0]
    for piece in pieces:
        for key, places in rules.usage_keys:
            at = -1
            while (at := piece.find(key, at + 1)) >= 0:
                if count := _COUNT.match(piece, at + len(key) - len(b'_tokens"')):
                    for place in places:
                        totals[place] += int(count[1])
    return totals


def check_part(
    relay: "RelayJob", part: Part, shelf: TensorShelf, *, whole: bool
) -> Iterator[Fault]:
    """`whole` is false for an event that may hold only the newest tokens."""
    count, ids = part.completion_tokens, part.body.get("output_ids")
    ids = part.body.get("response_token_ids") if ids is None else ids
    if isinstance(ids, list) and whole and count not in (None, len(ids)):
        yield "output_ids", f"there are {len(ids)}, and completion_tokens is {count}"
    expected = len(ids) if isinstance(ids, list) else count
    for key in ("output_token_logprobs", "output_top_logprobs", "output_token_sampling_mask"):
        column = part.meta.get(key)
        if isinstance(column, list) and expected not in (None, len(column)):
            yield key, f"{len(column)} entries came with {expected} tokens"
    entries = part.meta.get("output_token_logprobs")
    if isinstance(ids, list) and isinstance(entries, list) and len(ids) == len(entries):
        scored = [entry[1] for entry in entries if isinstance(entry, list) and len(entry) > 1]
        if scored != ids:
            yield "output_token_logprobs", "their ids are not the output's"
    if part.prompt_tokens is not None and count:
        yield from _check_rows(relay, part, part.prompt_tokens, count, shelf)


def _check_rows(
    relay: "RelayJob", part: Part, prompt_tokens: int, count: int, shelf: TensorShelf
) -> Iterator[Fault]:
    for key in relay.outputs.intersection(TENSOR_KEYS):
        start = relay.experts_start if key == "routed_experts" else 0
        rows = max(0, count if start == -1 else prompt_tokens + count - 1 - start)
        match part.meta:
            case {"output_store_ref": {"fields": dict(stored)}} if isinstance(
                stored.get(key), dict
            ):
                is_right = (stored[key].get("shape") or [None])[0] == rows
            case _ if (size := shelf.size(part.meta.get(key))) is not None:
                is_right = _holds(size, rows)
            case _:
                continue
        if not is_right:
            yield key, f"it does not hold {rows} rows"


def _holds(size: int, rows: int) -> bool:
    """The reply gives no shape, so all that can be known is that the rows divide it evenly."""
    if not rows or not size:
        return rows == size
    return size % (4 * rows) == 0
