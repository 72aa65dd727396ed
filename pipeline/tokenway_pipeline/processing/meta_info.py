"""Writes SGLang's `meta_info` for one sample."""

from collections.abc import Sequence
from itertools import repeat
from time import perf_counter
from typing import Any

from tokenway_pipeline.engine import Finish, Logprobs, Row
from tokenway_pipeline.preparation.prepared import Sample
from tokenway_pipeline.processing.choice import Choice
from tokenway_pipeline.processing.json_column import JsonColumn
from tokenway_pipeline.processing.token_labels import token_labels


class MetaInfo:
    def __init__(self, sample: Sample, arrived: float, *, with_text: bool) -> None:
        self._arrived = arrived
        self._texts = token_labels(sample.pool.model.tokenizer).text if with_text else None
        self._has_prompt = False
        self._logprob_count = 0
        names = []
        if options := sample.logprobs:
            names += ["input_token_logprobs", "output_token_logprobs"]
            names += ["input_top_logprobs", "output_top_logprobs"] if options.top else []
            names += ["output_token_ids_logprobs"] if options.token_ids else []
        self._columns = {name: JsonColumn() for name in names}

    def add(self, logprobs: Logprobs) -> None:
        self._logprob_count += len(logprobs.values)
        self._extend("output", logprobs)

    def take(self, choice: Choice, *, keep: bool) -> dict[str, Any]:
        """With `keep`, the logprobs stay for the next call too."""
        if choice.prompt_logprobs is not None and not self._has_prompt:
            self._has_prompt = True
            self._extend("input", choice.prompt_logprobs)
        finish = choice.finish
        meta: dict[str, Any] = {
            "id": choice.sample.id,
            "finish_reason": finish and _finish_reason(finish, choice.completion_tokens),
            "prompt_tokens": len(choice.sample.prompt_ids),
            "completion_tokens": choice.completion_tokens,
            "cached_tokens": choice.cached_tokens,
            "weight_version": choice.weight_version,
        }
        if self._columns:
            meta |= {name: column.take(keep=keep) for name, column in self._columns.items()}
            meta["output_token_logprobs_length"] = self._logprob_count
        if finish is not None:
            meta["e2e_latency"] = perf_counter() - self._arrived
        return meta

    def _extend(self, side: str, logprobs: Logprobs) -> None:
        if column := self._columns.get(f"{side}_token_logprobs"):
            column.extend(self._triples(logprobs.values, logprobs.ids))
        if column := self._columns.get(f"{side}_top_logprobs"):
            column.extend(self._rows(logprobs.top))
        if column := self._columns.get(f"{side}_token_ids_logprobs"):
            column.extend(self._rows(logprobs.selected))

    def _triples(self, values: Sequence[float | None], ids: list[int]) -> list[Any]:
        texts = repeat(None) if self._texts is None else map(self._texts.__getitem__, ids)
        return list(zip(values, ids, texts, strict=False))

    def _rows(self, rows: list[Row]) -> list[Any]:
        return [self._triples(values, ids) or None for values, ids in rows]


def _finish_reason(finish: Finish, completion_tokens: int) -> dict[str, Any]:
    match finish.reason:
        case "stop":
            return {"type": "stop", "matched": finish.matched}
        case "length":
            return {"type": "length", "length": completion_tokens}
        case "abort":
            return {"type": "abort", "message": "Aborted"}
