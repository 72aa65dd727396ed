"""Reads what a trainer asks for beyond tokens and logprobs."""

from tokenway_pipeline.engine import Extras
from tokenway_pipeline.errors import FieldError
from tokenway_pipeline.features import Feature
from tokenway_pipeline.preparation.audit import Audit
from tokenway_pipeline.preparation.prepared import MetaForm
from tokenway_pipeline.protocols.common import SamplingFields, TrainerFields

_FEATURES = {
    "return_routed_experts": Feature.ROUTED_EXPERTS,
    "return_indexer_topk": Feature.INDEXER_TOPK,
    "return_hidden_states": Feature.HIDDEN_STATES,
    "return_sampling_mask": Feature.SAMPLING_MASK,
    "return_outputs_via_store": Feature.OUTPUT_STORE,
}
_FIELDS = frozenset({*_FEATURES, "sampling_logprobs_mode", "routed_experts_start_len"})


def read_extras(
    fields: TrainerFields, sampling: SamplingFields, prompt_length: int, audit: Audit
) -> Extras | None:
    if fields.model_fields_set.isdisjoint(_FIELDS):
        return None
    if fields.sampling_logprobs_mode and not fields.return_sampling_mask:
        raise FieldError("sampling_logprobs_mode", "needs return_sampling_mask to be true")
    if fields.routed_experts_start_len and not fields.return_routed_experts:
        audit.warn("routed_experts_start_len", "ignored without return_routed_experts")
    asked = [name for name in _FEATURES if getattr(fields, name)]
    if not asked:
        return None
    for name in asked:
        audit.need(name, _FEATURES[name])
    start = fields.routed_experts_start_len
    if fields.return_routed_experts and start == -1:
        audit.need("routed_experts_start_len", Feature.ENGINE_HTTP)
    elif fields.return_routed_experts:
        check_experts_start(start, prompt_length)
    if fields.return_outputs_via_store and sampling.ignore_eos and sampling.stop_token_ids:
        raise FieldError(
            "return_outputs_via_store",
            "cannot be combined with both ignore_eos and stop_token_ids: "
            "the worker would store rows past the stop",
        )
    mask = (fields.sampling_logprobs_mode or "selected") if fields.return_sampling_mask else None
    hidden = fields.return_hidden_states
    return Extras(
        routed_experts_start=start if fields.return_routed_experts else None,
        indexer_topk=fields.return_indexer_topk,
        hidden_states="last" if hidden == "last" else "all" if hidden else None,
        sampling_mask=mask,
        via_store=fields.return_outputs_via_store,
    )


def check_experts_start(start: int, prompt_length: int | None) -> None:
    if start < 0 or (prompt_length is not None and start > prompt_length):
        length = "length" if prompt_length is None else f"{prompt_length} tokens"
        raise FieldError(
            "routed_experts_start_len", f"{start} is outside 0 to the prompt's {length}"
        )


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
