"""Writes SGLang's `meta_info` for one sample."""

from collections.abc import Sequence
from itertools import repeat
from time import perf_counter
from typing import Any

from tokenway_pipeline.engine import Finish, Logprobs, Row
from tokenway_pipeline.preparation.prepared import MetaForm, Sample
from tokenway_pipeline.processing.choice import Choice
from tokenway_pipeline.processing.flat_forms import flat_masks, flat_top_logprobs
from tokenway_pipeline.processing.json_column import JsonColumn
from tokenway_pipeline.processing.token_labels import token_labels


class MetaInfo:
    def __init__(self, sample: Sample, form: MetaForm, arrived: float) -> None:
        self._form = form
        self._arrived = arrived
        self._texts = token_labels(sample.model.tokenizer).text if form.text_in_logprobs else None
        self._top = sample.logprobs.top if sample.logprobs else 0
        self._mask_mode = sample.extras and sample.extras.sampling_mask
        self._flat_input: dict[str, Any] | None = None  # set once the prompt's logprobs are in
        self._flat_top_rows: list[Row] = []
        self._flat_mask_rows: list[Row] = []
        self._logprob_count = self._mask_count = 0
        wanted = {
            "input_token_logprobs": sample.logprobs,
            "output_token_logprobs": sample.logprobs,
            "input_top_logprobs": self._top and not form.flat_input_top,
            "output_top_logprobs": self._top and not form.flat_output_top,
            "output_token_ids_logprobs": sample.logprobs and sample.logprobs.token_ids,
            "output_token_sampling_mask": self._mask_mode and not form.flat_masks,
            "output_token_sampling_logprobs": self._mask_mode and not form.flat_masks,
        }
        self._columns = {name: JsonColumn() for name, is_wanted in wanted.items() if is_wanted}

    def add(self, logprobs: Logprobs) -> None:
        self._logprob_count += len(logprobs.values)
        self._extend("output", logprobs)
        if self._form.flat_output_top:
            self._flat_top_rows += logprobs.top
        if logprobs.masks:
            self._add_masks(logprobs.masks)

    def take(self, choice: Choice, *, keep: bool) -> dict[str, Any]:
        """With `keep`, the logprobs stay for the next call too."""
        finish, form = choice.finish, self._form
        if self._flat_input is None and (choice.prompt_logprobs or finish):
            self._add_prompt(choice.prompt_logprobs or Logprobs([], []))
        meta: dict[str, Any] = {
            "id": choice.sample.id,
            "finish_reason": finish and _finish_reason(finish, choice.completion_tokens),
            "prompt_tokens": len(choice.sample.prompt_ids),
            "completion_tokens": choice.completion_tokens,
            "cached_tokens": choice.cached_tokens,
            "weight_version": choice.weight_version,
        }
        if choice.resumed:
            meta["resumed"] = choice.resumed
        for name, column in self._columns.items():
            meta[name] = column.take(keep=keep)
        if options := choice.sample.logprobs:
            meta["output_token_logprobs_length"] = self._logprob_count
            if options.token_ids and options.prompt_start is None:
                meta["input_token_ids_logprobs"] = []
        if self._flat_input:
            meta |= self._flat_input
            self._flat_input = self._flat_input if keep else {}
        if self._mask_mode:
            meta["output_token_sampling_mask_length"] = self._mask_count
        if finish is not None:
            if self._top and form.flat_output_top:
                rows = self._flat_top_rows
                meta |= flat_top_logprobs("output", rows, self._top, form.flat_top_as_base64)
            if form.flat_masks:
                meta |= flat_masks(self._flat_mask_rows, form.flat_masks_as_base64)
            meta |= choice.extras
            meta["e2e_latency"] = perf_counter() - self._arrived
        return meta

    def _add_prompt(self, logprobs: Logprobs) -> None:
        self._extend("input", logprobs)
        self._flat_input = {}
        if self._top and self._form.flat_input_top:
            as_base64 = self._form.flat_top_as_base64
            self._flat_input = flat_top_logprobs("input", logprobs.top, self._top, as_base64)

    def _add_masks(self, masks: list[Row]) -> None:
        self._mask_count += len(masks)
        if self._form.flat_masks:
            self._flat_mask_rows += masks
        elif self._mask_mode:
            whole = self._mask_mode == "support"
            logprobs = [values if whole else next(iter(values), None) for values, _ in masks]
            self._columns["output_token_sampling_mask"].extend([ids for _, ids in masks])
            self._columns["output_token_sampling_logprobs"].extend(logprobs)

    def _extend(self, side: str, logprobs: Logprobs) -> None:
        if column := self._columns.get(f"{side}_token_logprobs"):
            column.extend(self._triples(logprobs.values, logprobs.ids))
        if logprobs.top and (column := self._columns.get(f"{side}_top_logprobs")):
            column.extend(self._rows(logprobs.top))
        if logprobs.selected and (column := self._columns.get(f"{side}_token_ids_logprobs")):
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
            return {"type": "abort", "message": "Aborted", "status_code": None, "err_type": None}
