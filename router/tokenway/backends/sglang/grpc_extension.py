"""Our additions to the stock messages, as proto/tokenway/protos/worker_extension.proto has them."""

from contextlib import suppress
from io import BytesIO

import msgspec

from tokenway.backends.grpc.call import nested
from tokenway.protos import worker_extension_pb2 as ext
from tokenway_pipeline.base.records import replace
from tokenway_pipeline.fleet.features import Feature
from tokenway_pipeline.ports.engine import EngineRequest, Finish, Row, Rows, VersionSpan

PIECE_BYTES = 2 << 20
_FEATURES = {
    ext.ABILITY_SEED: Feature.SEED,
    ext.ABILITY_ROUTED_EXPERTS: Feature.ROUTED_EXPERTS,
    ext.ABILITY_INDEXER_TOPK: Feature.INDEXER_TOPK,
    ext.ABILITY_SAMPLING_MASK: Feature.SAMPLING_MASK,
    ext.ABILITY_HIDDEN_STATES: Feature.HIDDEN_STATES,
    ext.ABILITY_OUTPUT_STORE: Feature.OUTPUT_STORE,
    ext.ABILITY_IMAGES: Feature.IMAGES,
    ext.ABILITY_CACHE_KEYS: Feature.CACHE_KEYS,
    ext.ABILITY_PRIORITY: Feature.PRIORITY,
}
_IMAGE_URLS = (
    ext.GenerateRequestExtension.OPTIONS_FIELD_NUMBER,
    ext.Options.IMAGE_URLS_FIELD_NUMBER,
)
_MASK_MODES = {
    None: ext.SAMPLING_MASK_MODE_OFF,
    "selected": ext.SAMPLING_MASK_MODE_SELECTED,
    "support": ext.SAMPLING_MASK_MODE_SUPPORT,
}


def read_announcement(model_info: bytes) -> frozenset[Feature] | None:
    """None for a stock worker."""
    extension = ext.ModelInfoExtension.FromString(model_info)
    if not extension.HasField("announcement"):
        return None
    return frozenset(_FEATURES[a] for a in extension.announcement.abilities if a in _FEATURES)


def encode_options(request: EngineRequest) -> list[bytes]:
    """Empty unless something is asked for, so that a stock worker gets a stock message."""
    extras, seed, keys = request.extras, request.sampling.seed, request.cache_keys
    if (
        extras is None
        and seed is None
        and keys is None
        and request.priority is None
        and not request.images
    ):
        return []
    options = ext.Options(seed=seed)
    if extras is not None:
        hidden_starts = {None: None, "all": 0, "last": len(request.prompt_ids) - 1}
        options = ext.Options(
            seed=seed,
            routed_experts_start=extras.routed_experts_start,
            indexer_topk_start=0 if extras.indexer_topk else None,
            hidden_states_start=hidden_starts[extras.hidden_states],
            sampling_mask=_MASK_MODES[extras.sampling_mask],
            outputs_via_store=extras.via_store,
            piece_bytes=PIECE_BYTES if extras.has_rows else 0,
        )
    if request.priority is not None:
        options.priority = request.priority
    if keys is not None:
        options.cache_salt, options.extra_key = keys.cache_salt, keys.extra_key
    parts = [ext.GenerateRequestExtension(options=options).SerializeToString()]
    for image in request.images:
        parts += nested([image.url], *_IMAGE_URLS)
    return parts


def read_outputs(response: bytes) -> ext.Outputs:
    return ext.GenerateResponseExtension.FromString(response).outputs


def read_masks(outputs: ext.Outputs) -> list[Row]:
    return [(mask.logprobs[:], mask.token_ids[:]) for mask in outputs.sampling_masks]


def add_pieces(pieces: dict[str, BytesIO], outputs: ext.Outputs) -> None:
    for field, value in outputs.ListFields():
        if isinstance(value, ext.Rows):
            pieces.setdefault(field.name, BytesIO()).write(value.data)


def with_outputs(finish: Finish, outputs: ext.Outputs, pieces: dict[str, BytesIO]) -> Finish:
    """`pieces` holds the rows that came before these outputs."""
    for field, value in outputs.ListFields():
        if isinstance(value, ext.Rows):
            (data := pieces.setdefault(field.name, BytesIO())).write(value.data)
            rows = {field.name: Rows(value.start, value.shape[:], data.getvalue())}
            finish = replace(finish, rows={**(finish.rows or {}), **rows})
        elif field.name == "weight_versions":
            spans = [VersionSpan(span.version, span.start, span.end) for span in value]
            finish = replace(finish, weight_versions=spans)
        elif field.name == "output_store_ref_json":
            # Where one was asked for, the checks report an unreadable one as missing.
            with suppress(ValueError):
                finish = replace(finish, store_ref=msgspec.json.decode(value, type=dict))
    return finish
