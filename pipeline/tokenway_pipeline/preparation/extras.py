"""Checks the outputs that are asked for beside the tokens: logprobs, and a trainer's tensors."""

from tokenway_pipeline.base.errors import FieldError
from tokenway_pipeline.base.records import replace
from tokenway_pipeline.fleet.features import Feature
from tokenway_pipeline.model import Model
from tokenway_pipeline.ports.engine import Extras, LogprobOptions
from tokenway_pipeline.preparation.audit import Audit
from tokenway_pipeline.preparation.generation import SampleOptions
from tokenway_pipeline.preparation.prompts import check_ids
from tokenway_pipeline.preparation.schemas import SamplingFields, TrainerFields

_FEATURES = {
    "return_routed_experts": Feature.ROUTED_EXPERTS,
    "return_indexer_topk": Feature.INDEXER_TOPK,
    "return_hidden_states": Feature.HIDDEN_STATES,
    "return_sampling_mask": Feature.SAMPLING_MASK,
    "return_outputs_via_store": Feature.OUTPUT_STORE,
}
_FIELDS = frozenset({*_FEATURES, "sampling_logprobs_mode", "routed_experts_start_len"})


def settle_logprobs(
    asked: SampleOptions, prompt_length: int, model: Model, audit: Audit
) -> LogprobOptions | None:
    if (options := asked.logprobs) is None:
        return None
    check_ids(options.token_ids, "token_ids_logprob", model)
    if len(options.token_ids) > model.vocab_size:
        raise FieldError(
            "token_ids_logprob", f"has more ids than the vocabulary's {model.vocab_size}"
        )
    if options.top > model.vocab_size:
        raise FieldError("top_logprobs_num", f"is above the vocabulary of {model.vocab_size}")
    if asked.ignores_logprobs:
        return None
    start = options.prompt_start
    if start is not None and start > prompt_length:
        raise FieldError("logprob_start_len", f"is past the prompt's {prompt_length} tokens")
    if start == prompt_length:
        options = replace(options, prompt_start=None)
    if options.token_ids:
        audit.need("token_ids_logprob", Feature.SGLANG)
        if options.prompt_start is not None:
            audit.warn("token_ids_logprob", "only a relayed request has them for the prompt too")
    return options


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
