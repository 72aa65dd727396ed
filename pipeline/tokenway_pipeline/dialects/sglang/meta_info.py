"""Writes SGLang's `meta_info` for one sample."""

import math
from array import array
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, repeat
from time import perf_counter
from types import MappingProxyType
from typing import Any

from msgspec import Raw
from pybase64 import b64encode

from tokenway_pipeline.base.errors import FieldError
from tokenway_pipeline.base.json import lazy_array, lazy_base64
from tokenway_pipeline.base.lazy_bytes import PIECE_BYTES, PIECE_NUMBERS, LazyBytes, cut, slices
from tokenway_pipeline.base.records import Record
from tokenway_pipeline.dialects.columns import JsonColumn, token_labels
from tokenway_pipeline.ports.engine import Finish, Logprobs, Row, Rows
from tokenway_pipeline.preparation.prepared import Sample
from tokenway_pipeline.preparation.schemas import TrainerFields
from tokenway_pipeline.processing.writers import SampleWriter
from tokenway_pipeline.relay.job import RelayJob

_DTYPES = {"f": "float32", "i": "int32"}


class MetaForm(Record):
    """How `meta_info` writes its logprobs and sampling masks."""

    text_in_logprobs: bool = False
    flat_input_top: bool = False
    flat_output_top: bool = False
    flat_top_as_base64: bool = False
    flat_masks: bool = False
    flat_masks_as_base64: bool = False


def read_meta_form(fields: TrainerFields, *, stream: bool, base64: bool, text: bool) -> MetaForm:
    """`base64` is this route's default for the flat forms."""
    for name in ("return_flat_raw_output_top_logprobs", "return_flat_raw_sampling_mask"):
        if stream and getattr(fields, name):
            raise FieldError(name, "comes only with a whole reply, so it cannot be streamed")
    if fields.return_flat_raw_sampling_mask and not fields.return_sampling_mask:
        raise FieldError("return_flat_raw_sampling_mask", "needs return_sampling_mask to be true")
    top, masks = fields.return_flat_raw_top_logprobs_b64, fields.return_flat_raw_sampling_mask_b64
    flat_top = fields.return_flat_raw_top_logprobs or fields.return_flat_raw_output_top_logprobs
    if top and not base64 and not flat_top:
        raise FieldError("return_flat_raw_top_logprobs_b64", "needs one of the flat forms")
    if masks and not base64 and not fields.return_flat_raw_sampling_mask:
        raise FieldError("return_flat_raw_sampling_mask_b64", "needs return_flat_raw_sampling_mask")
    return MetaForm(
        text_in_logprobs=text,
        flat_input_top=fields.return_flat_raw_top_logprobs,
        flat_output_top=fields.return_flat_raw_output_top_logprobs,
        flat_top_as_base64=base64 if top is None else top,
        flat_masks=fields.return_flat_raw_sampling_mask,
        flat_masks_as_base64=base64 if masks is None else masks,
    )


class MetaInfoWriter(SampleWriter):
    """For the APIs that give a trainer's tensors in SGLang's forms."""

    tensors: Mapping[str, Any] = MappingProxyType({})  # by their keys in `meta_info`
    last_state: list[float] | None = None  # the last token's hidden state

    def add_tensors(self, tensors: Mapping[str, Rows], store_ref: Mapping[str, Any] | None) -> None:
        assert self.sample.extras is not None
        fields: dict[str, Any] = {} if store_ref is None else {"output_store_ref": store_ref}
        for name, rows in tensors.items():
            if name != "hidden_states":
                fields |= _tensor_fields(name, rows)
                continue
            last_row = rows.data[-4 * math.prod(rows.shape[1:]) :]
            fields[name] = self.last_state = array("f", last_row).tolist()
            if self.sample.extras.hidden_states == "all":
                fields[name] = _hidden_states(rows, len(self.sample.prompt_ids))
        self.tensors = fields


class MetaColumns:
    def __init__(self, sample: Sample, form: MetaForm, arrived: float) -> None:
        self._form = form
        self._arrived = arrived
        self._texts = token_labels(sample.model.tokenizer).text if form.text_in_logprobs else None
        self._top = sample.logprobs.top if sample.logprobs else 0
        self._mask_mode = sample.extras and sample.extras.sampling_mask
        # Those that are flat or long. Set once the prompt's logprobs are in.
        self._prompt_fields: dict[str, Any] | None = None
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

    def take(self, writer: MetaInfoWriter, *, keep: bool) -> dict[str, Any]:
        """With `keep`, the logprobs stay for the next call too."""
        finish, form = writer.finish, self._form
        if self._prompt_fields is None and (writer.prompt_logprobs or finish):
            self._add_prompt(writer.prompt_logprobs or Logprobs([], []))
        meta: dict[str, Any] = {
            "id": writer.sample.id,
            "finish_reason": finish and _finish_reason(finish, writer.completion_tokens),
            "prompt_tokens": writer.prompt_tokens,
            "completion_tokens": writer.completion_tokens,
            "cached_tokens": writer.cached_tokens,
            "weight_version": writer.weight_version,
        }
        if writer.resumed:
            meta["resumed"] = writer.resumed
        for name, column in self._columns.items():
            meta[name] = column.take(keep=keep)
        if options := writer.sample.logprobs:
            meta["output_token_logprobs_length"] = self._logprob_count
            if options.token_ids and options.prompt_start is None:
                meta["input_token_ids_logprobs"] = []
        if self._prompt_fields:
            for name, value in self._prompt_fields.items():
                meta[name] = value.copy() if keep and isinstance(value, LazyBytes) else value
            self._prompt_fields = self._prompt_fields if keep else {}
        if self._mask_mode:
            meta["output_token_sampling_mask_length"] = self._mask_count
        if finish is not None:
            if self._top and form.flat_output_top:
                rows = self._flat_top_rows
                meta |= flat_top_logprobs("output", rows, self._top, form.flat_top_as_base64)
            if form.flat_masks:
                meta |= flat_masks(self._flat_mask_rows, form.flat_masks_as_base64)
            meta |= writer.tensors
            if spans := writer.weight_versions():
                meta["weight_versions"] = spans
            meta["e2e_latency"] = perf_counter() - self._arrived
        return meta

    def _add_prompt(self, logprobs: Logprobs) -> None:
        fields = self._prompt_fields = {}
        if len(logprobs.ids) * (1 + self._top) <= PIECE_NUMBERS:
            self._extend("input", logprobs)
        else:
            values, ids, top = logprobs.values, logprobs.ids, logprobs.top
            triples = (self._triples(values[run], ids[run]) for run in slices(len(ids)))
            fields["input_token_logprobs"] = lazy_array(triples)
            if "input_top_logprobs" in self._columns:
                rows = (self._rows(top[run]) for run in slices(len(top), self._top))
                fields["input_top_logprobs"] = lazy_array(rows)
        if self._top and self._form.flat_input_top:
            as_base64 = self._form.flat_top_as_base64
            fields |= flat_top_logprobs("input", logprobs.top, self._top, as_base64)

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

    def _rows(self, rows: Sequence[Row]) -> list[Any]:
        return [self._triples(values, ids) or None for values, ids in rows]


def _finish_reason(finish: Finish, completion_tokens: int) -> dict[str, Any]:
    match finish.reason:
        case "stop":
            return {"type": "stop", "matched": finish.matched}
        case "length":
            return {"type": "length", "length": completion_tokens}
        case "abort":
            return {"type": "abort", "message": "Aborted", "status_code": None, "err_type": None}


def flat_top_logprobs(side: str, rows: Sequence[Row], top: int, as_base64: bool) -> dict[str, Any]:
    name = f"{side}_top_logprobs"
    empty = next((index for index, (_, ids) in enumerate(rows) if ids), len(rows))
    count = len(rows) - empty
    width = len(rows[empty][1]) if count else top
    runs = [slice(empty + run.start, empty + run.stop) for run in slices(count, width)]
    values, ids = _numbers(rows, runs, 0), _numbers(rows, runs, 1)
    return {
        **_flat(f"{name}_val_flat", "f", values, as_base64, is_long=len(runs) > 1),
        **_flat(f"{name}_idx_flat", "i", ids, as_base64, is_long=len(runs) > 1),
        f"{name}_shape": [count, width],
        f"{name}_null_prefix": empty,
    }


def flat_masks(masks: list[Row], as_base64: bool) -> dict[str, Any]:
    name, lengths = "output_token_sampling", [len(ids) for _, ids in masks]
    runs = list(slices(len(masks), max(lengths, default=0)))
    values, ids = _numbers(masks, runs, 0), _numbers(masks, runs, 1)
    return {
        **_flat(f"{name}_mask_flat", "i", ids, as_base64, is_long=len(runs) > 1),
        **_flat(f"{name}_mask_row_lengths", "i", [lengths], as_base64, is_long=False),
        **_flat(f"{name}_logprobs_flat", "f", values, as_base64, is_long=len(runs) > 1),
    }


def _numbers(rows: Sequence[Any], runs: list[slice], column: int) -> Iterable[list[Any]]:
    return (list(chain.from_iterable(row[column] for row in rows[run])) for run in runs)


def _flat(
    name: str, code: str, runs: Iterable[list[Any]], as_base64: bool, *, is_long: bool
) -> dict[str, Any]:
    if not as_base64:
        return {name: lazy_array(runs) if is_long else list(chain.from_iterable(runs))}
    packed = (array(code, run).tobytes() for run in runs)
    encoded = lazy_base64(packed) if is_long else b64encode(b"".join(packed)).decode()
    return {f"{name}_b64": encoded, f"{name}_b64_dtype": _DTYPES[code]}


def _tensor_fields(name: str, rows: Rows) -> dict[str, Any]:
    size, fields = len(rows.data), dict[str, Any]()
    if size > PIECE_BYTES:
        fields[name] = lazy_base64(cut(rows.data, size))
    else:
        fields[name] = Raw(b'"%b"' % b64encode(rows.data))
    if name == "indexer_topk" and len(rows.shape) > 2:
        fields["indexer_topk_num_layers"] = rows.shape[1]
    return fields


def _hidden_states(rows: Rows, prompt_length: int) -> list[Any] | LazyBytes:
    """As SGLang has them: the prompt's rows in one block, then a row for each later step."""
    numbers, width = memoryview(rows.data).cast("f"), math.prod(rows.shape[1:])
    places, in_prompt = range(rows.shape[0]), max(0, prompt_length - rows.start)

    def vectors(some: range) -> list[Any]:
        return [numbers[row * width : (row + 1) * width].tolist() for row in some]

    def runs(some: range) -> Iterable[list[list[float]]]:
        return (vectors(some[run]) for run in slices(len(some), width))

    if len(numbers) <= PIECE_NUMBERS:
        return [vectors(places[:in_prompt]), *vectors(places[in_prompt:])]
    return lazy_array(chain([[lazy_array(runs(places[:in_prompt]))]], runs(places[in_prompt:])))


def aborted_meta_info(sample_id: str) -> dict[str, Any]:
    """Of a relayed sample that was aborted before any worker had answered."""
    return {
        "id": sample_id,
        "finish_reason": {"type": "abort", "message": "Aborted"},
        "prompt_tokens": 0,
        "completion_tokens": 0,
        "cached_tokens": 0,
        "weight_version": None,
        "output_token_logprobs": [],
    }


def relayed_sample_id(relay: RelayJob, index: int) -> str:
    if relay.part_ids:
        return relay.part_ids[index * len(relay.part_ids) // relay.count]
    return f"{relay.id}_{index}" if relay.is_batch or relay.count > 1 else relay.id
