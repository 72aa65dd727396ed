"""Turns what a chat demands of its reply into one constraint that the pool's workers can take."""

from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache

from tokenway_pipeline.base.errors import FieldError
from tokenway_pipeline.fleet import can_serve
from tokenway_pipeline.fleet.features import Feature
from tokenway_pipeline.model.formats import (
    ConstraintError,
    GrammarEngine,
    ModelFormats,
    ReplyConstraint,
    constrain_answer,
    constrain_calls,
)
from tokenway_pipeline.model.formats.opening import Phase, read_opening
from tokenway_pipeline.model.tokenizer import Tokenizer
from tokenway_pipeline.ports.engine import Constraint
from tokenway_pipeline.preparation.audit import Audit
from tokenway_pipeline.preparation.pools import Target
from tokenway_pipeline.preparation.sampling import only_constraint_field
from tokenway_pipeline.preparation.tools import Offer

_LIBRARIES = {"xgrammar": Feature.XGRAMMAR, "llguidance": Feature.LLGUIDANCE}


def settle_constraint(
    given: dict[str, Constraint],
    offer: Offer,
    parallel: bool,
    prompt_tail: str,
    target: Target,
    audit: Audit,
) -> tuple[str, ReplyConstraint] | None:
    """`given` holds the constraints on the answer. The result names the field that it serves."""
    field = only_constraint_field(given)
    if field is None and not _restricts_calls(offer, parallel):
        return None
    if field and offer.required:
        raise FieldError(field, "cannot be combined with a tool_choice that demands a call")
    engine = _grammar_engine(target)
    reasoning, tool_format = target.model.formats.reasoning, target.model.formats.tools
    answer = given[field] if field else None
    field = field or _calls_field(offer, parallel)
    try:
        if answer is None:
            constraint = _constrain_calls(
                offer, parallel, prompt_tail, target.model.formats, engine
            )
        elif answer.kind == "structural_tag":
            # The client's own grammar, which may well describe calls.
            if offer.tools and (not parallel or any(tool.strict for tool in offer.tools)):
                raise ConstraintError("cannot be combined with strict tools or parallel_tool_calls")
            thinks = read_opening(reasoning, tool_format, prompt_tail).phase is Phase.THINKING
            deferred = thinks and engine.defers
            constraint = ReplyConstraint(answer.kind, answer.text, deferred, tool_format)
        else:
            constraint = constrain_answer(
                reasoning,
                tool_format,
                prompt_tail,
                engine,
                answer.kind,
                answer.text,
                offer.tools,
                parallel=parallel,
            )
    except ConstraintError as error:
        raise FieldError(field, str(error)) from None
    if constraint is None:
        return None
    if offer.tools and constraint.tool_format is None and answer is not None:
        audit.warn("tools", f"none can be called, since {field} governs the whole reply")
    if constraint.kind in ("ebnf", "structural_tag") and (
        answer is None or answer.text != constraint.text
    ):
        audit.need(f"the grammar for {field}", _LIBRARIES[engine.library])
    if constraint.require_reasoning:
        audit.need(f"reasoning before {field}", Feature.DEFERRED_GRAMMAR)
    return field, constraint


def _restricts_calls(offer: Offer, parallel: bool) -> bool:
    demands = offer.required or offer.is_partial or not parallel
    return bool(offer.tools) and (demands or any(tool.strict for tool in offer.tools))


def _constrain_calls(
    offer: Offer, parallel: bool, prompt_tail: str, formats: ModelFormats, engine: GrammarEngine
) -> ReplyConstraint | None:
    """An agent's next turn most often needs the same grammar."""
    reasoning, tool_format = formats.reasoning, formats.tools
    opening = read_opening(reasoning, tool_format, prompt_tail)
    # Only Harmony's grammars read more of the prompt than its opening.
    start = prompt_tail if opening.harmony else opening
    demands = (offer.tools, offer.required, offer.name, offer.is_partial, parallel)
    inputs = (demands, start, reasoning, tool_format, engine)
    last_inputs, constraint = offer.listed.last_constraint
    if inputs != last_inputs:
        constraint = constrain_calls(
            reasoning,
            tool_format,
            offer.tools,
            prompt_tail,
            engine,
            required=offer.required,
            name=offer.name,
            parallel=parallel,
            only_these=offer.is_partial,
        )
        offer.listed.last_constraint = (inputs, constraint)
    return constraint


def with_patterns(offer: Offer, patterns: Mapping[str, str], target: Target, audit: Audit) -> Offer:
    """Makes those tools strict, where a constraint can reach their calls."""
    if not any(tool.name in patterns for tool in offer.tools):
        return offer
    native, workers = target.model.formats.tools, target.workers
    if not any(can_serve(workers, [library]) for library in _LIBRARIES.values()):
        cause = f"that takes {Feature.XGRAMMAR.value}"
    elif not (offer.required or (native and native.markers)):
        cause = "this model's calls begin with no marker"
    else:
        tools = [
            replace(tool, strict=True, pattern=patterns[tool.name])
            if tool.name in patterns
            else tool
            for tool in offer.tools
        ]
        return replace(offer, tools=tuple(tools))
    audit.warn("tools[].format", f"shown to the model, but not enforced: {cause}")
    return offer


def _calls_field(offer: Offer, parallel: bool) -> str:
    if offer.required or offer.is_partial:
        return "tool_choice"
    return "tools" if parallel else "parallel_tool_calls"


def _grammar_engine(target: Target) -> GrammarEngine:
    """Where workers differ, the request's needs then keep it to those of the kind chosen here."""

    def serves(*features: Feature, healthy: bool = True) -> bool:
        return can_serve(target.workers, features, healthy=healthy)

    if not serves(Feature.XGRAMMAR) and serves(Feature.LLGUIDANCE, healthy=False):
        defers = serves(Feature.LLGUIDANCE, Feature.DEFERRED_GRAMMAR)
        return GrammarEngine("llguidance", defers, _opaque_tokens(target.model.tokenizer))
    return GrammarEngine("xgrammar", serves(Feature.XGRAMMAR, Feature.DEFERRED_GRAMMAR))


@lru_cache(maxsize=32)
def _opaque_tokens(tokenizer: Tokenizer) -> dict[str, int]:
    """llguidance also takes any added token in angle brackets for a special one."""
    return {
        text: token_id
        for token_id, text in tokenizer.added_tokens.items()
        if token_id in tokenizer.special_tokens or (text.startswith("<") and text.endswith(">"))
    }
