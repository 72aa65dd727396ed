"""The RL extension, which travels as an unknown field of the stock messages."""

import json
from collections.abc import Iterable, Iterator

import numpy as np
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from tokenway.protos import worker_extension_pb2 as ext
from tokenway_worker.core.job import ROW_KINDS, Ability, ExtrasWanted, MaskMode
from tokenway_worker.core.outputs import Extras, Row, VersionSpan
from tokenway_worker.errors import RefusalError

_MASK_MODES: dict[int, MaskMode | None] = {
    ext.SAMPLING_MASK_MODE_OFF: None,
    ext.SAMPLING_MASK_MODE_SELECTED: "selected",
    ext.SAMPLING_MASK_MODE_SUPPORT: "support",
}


def announce(info: pb.GetModelInfoResponse, abilities: Iterable[Ability]) -> None:
    announcement = ext.Announcement(abilities=[f"ABILITY_{a.upper()}" for a in sorted(abilities)])
    info.MergeFromString(ext.ModelInfoExtension(announcement=announcement).SerializeToString())


def read_options(request: pb.GenerateRequest) -> ext.Options:
    options = ext.Options()
    for field in UnknownFieldSet(request):  # type: ignore[attr-defined]
        if field.field_number == ext.GenerateRequestExtension.OPTIONS_FIELD_NUMBER:
            try:
                options.MergeFromString(field.data)
            except (DecodeError, TypeError):
                raise RefusalError("options", "this is not the extension's message") from None
    return options


def read_extras_wanted(options: ext.Options) -> ExtrasWanted:
    if options.sampling_mask not in _MASK_MODES:
        raise RefusalError("sampling_mask", f"there is no mode {options.sampling_mask}")
    given = {field.name: value for field, value in options.ListFields()}
    return ExtrasWanted(
        row_starts={kind: given[f"{kind}_start"] for kind in ROW_KINDS if f"{kind}_start" in given},
        sampling_mask=_MASK_MODES[options.sampling_mask],
        via_store=options.outputs_via_store,
    )


def row_pieces(request_id: str, extras: Extras, piece_bytes: int) -> Iterator[pb.GenerateResponse]:
    for kind, (_, values) in extras.rows.items():
        if 0 < piece_bytes < values.nbytes:
            data = np.ravel(values).view(np.uint8)
            for start in range(0, len(data), piece_bytes):
                extension = ext.GenerateResponseExtension()
                getattr(extension.outputs, kind).data = data[start : start + piece_bytes].tobytes()
                response = pb.GenerateResponse(request_id=request_id)
                response.MergeFromString(extension.SerializeToString())
                yield response


def attach_outputs(
    response: pb.GenerateResponse,
    weight_version: str,
    masks: list[Row],
    extras: Extras | None,
    spans: Iterable[VersionSpan] = (),
    piece_bytes: int = 0,
) -> None:
    """With `piece_bytes`, a larger tensor has gone ahead in `row_pieces`."""
    if not (weight_version or masks or extras):
        return
    extension = ext.GenerateResponseExtension()
    outputs = extension.outputs
    outputs.weight_version = weight_version
    for span in spans:
        outputs.weight_versions.add(version=span.version, start=span.start, end=span.end)
    for mask in masks:
        outputs.sampling_masks.add(token_ids=mask.ids, logprobs=mask.values)
    if extras:
        for kind, (start, values) in extras.rows.items():
            rows: ext.Rows = getattr(outputs, kind)
            rows.start, rows.shape[:] = start, values.shape
            if not 0 < piece_bytes < values.nbytes:
                rows.data = values.tobytes()
        if extras.store_ref:
            outputs.output_store_ref_json = json.dumps(extras.store_ref)
    response.MergeFromString(extension.SerializeToString())
