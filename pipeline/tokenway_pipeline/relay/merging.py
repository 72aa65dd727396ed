"""Adds to a decode worker's reply what only the prefill worker knows."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from msgspec import Raw

from tokenway_pipeline.base.errors import TokenwayError
from tokenway_pipeline.processing.checks import Fault
from tokenway_pipeline.relay.documents import SGLEXT_INDEX, Part, parts_of
from tokenway_pipeline.relay.tensors import TENSOR_KEYS, TensorShelf

if TYPE_CHECKING:
    from tokenway_pipeline.relay.job import RelayJob

_COLUMNS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")


class PairMerger:
    def __init__(self, relay: "RelayJob", shelf: TensorShelf) -> None:
        self._relay = relay
        self._shelf = shelf
        self._prefill: dict[int, dict[str, Any]] = {}  # by index, the fields to carry over
        self._prompt_tokens: dict[int, int] = {}
        self._echoed: set[int] = set()
        self.placed: set[str] = set()  # the keys that prefill's reply has filled

    @property
    def has_sglext(self) -> bool:
        return SGLEXT_INDEX in self._prefill

    def learn(self, documents: Iterable[Any]) -> None:
        """From prefill's whole reply, or from each of its events."""
        for part in (part for document in documents for part in parts_of(document)):
            known = self._prefill.setdefault(part.index, {})
            for key, value in part.meta.items():
                if key in TENSOR_KEYS or (key.startswith("input_") and not known.get(key)):
                    known[key] = self._shelf.keep(value) if isinstance(value, Raw) else value
            if isinstance(columns := part.body.get("logprobs"), dict) and columns.get("tokens"):
                known.setdefault("logprobs", columns)
            if part.prompt_tokens is not None:
                self._prompt_tokens[part.index] = part.prompt_tokens

    def merge(self, document: Any) -> list[Fault]:
        faults = []
        for part in parts_of(document):
            known = self._prefill.get(part.index, {})
            if self._relay.wants_prompt_logprobs:
                self._merge_logprobs(part, known)
            for key in TENSOR_KEYS:
                if key in self._relay.outputs and (fault := self._merge_rows(part, known, key)):
                    faults.append((key, fault))
        return faults

    def _merge_logprobs(self, part: Part, known: dict[str, Any]) -> None:
        # A cumulative stream repeats them in each event. One of deltas has them in its first.
        ids = part.body.get("output_ids")
        if not isinstance(ids, list) or part.completion_tokens in (None, len(ids)):
            inputs = {key: value for key, value in known.items() if key.startswith("input_")}
            part.meta.update(inputs)
            self.placed.update(inputs)
        columns, prompt = part.body.get("logprobs"), known.get("logprobs")
        if isinstance(columns, dict) and prompt and part.index not in self._echoed:
            self._echoed.add(part.index)
            if (columns.get("token_logprobs") or [0])[0] is not None:
                # Prefill's last entry is the first output token, which decode has too.
                for name in _COLUMNS:
                    if isinstance(prompt.get(name), list):
                        columns[name] = prompt[name][:-1] + (columns.get(name) or [])

    def _merge_rows(self, part: Part, known: dict[str, Any], key: str) -> str | None:
        shelf, label = self._shelf, part.meta.get(key)
        own_size, prefill_size = shelf.size(label), shelf.size(known.get(key))
        if own_size is None:
            is_last = part.finish["type"] or part.index == SGLEXT_INDEX
            if prefill_size is not None and part.completion_tokens == 1 and is_last:
                part.meta[key] = known[key]  # Decode fed no token to the model.
                self.placed.add(key)
            return None
        if prefill_size is None:
            starts_after_prompt = key == "routed_experts" and (
                self._relay.experts_start == part.prompt_tokens
            )
            if starts_after_prompt or (not own_size and part.finish["type"] == "abort"):
                return None
            # Passing on decode's alone would give the trainer garbage, or rows out of place.
            cause = "the prefill worker did not return the prompt's rows"
            raise TokenwayError(502, f"{key}: {cause}", param=key, code="output_mismatch")
        repeats = self._repeats_prompt(part, key, prefill_size, own_size)
        [(own, _)], [(prefill, _)] = shelf.parts[label], shelf.parts[known[key]]  # type: ignore[index]
        part.meta[key] = shelf.label([(prefill, 0), (own, prefill_size if repeats else 0)])
        return "its size fits neither layout" if repeats is None else None

    def _repeats_prompt(
        self, part: Part, key: str, prefill_size: int, own_size: int
    ) -> bool | None:
        """Older engines return garbage rows for the prompt from decode too. The sizes tell."""
        prompt_tokens = part.prompt_tokens or self._prompt_tokens.get(part.index)
        if not prefill_size:
            return False
        if prompt_tokens is None or part.completion_tokens is None:
            return False if own_size < prefill_size else None
        start = self._relay.experts_start if key == "routed_experts" else 0
        prompt_rows = 1 if start == -1 else prompt_tokens - start
        output_rows = max(0, part.completion_tokens - 1)
        if own_size * prompt_rows == prefill_size * output_rows:
            return False
        return (
            True if own_size * prompt_rows == prefill_size * (prompt_rows + output_rows) else None
        )
