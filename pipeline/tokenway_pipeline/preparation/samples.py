"""Turns a `Generation` into samples. Every `Sample` is made here."""

from tokenway_pipeline.base.errors import FieldError
from tokenway_pipeline.base.records import replace
from tokenway_pipeline.fleet import can_serve
from tokenway_pipeline.fleet.features import Feature
from tokenway_pipeline.model import Model
from tokenway_pipeline.model.formats.opening import read_opening
from tokenway_pipeline.model.tokenizer.kept_ids import Recurring
from tokenway_pipeline.ports.engine import CacheKeys, Constraint
from tokenway_pipeline.preparation.audit import Audit
from tokenway_pipeline.preparation.chat_constraints import settle_constraint, with_patterns
from tokenway_pipeline.preparation.chat_output import (
    markers_to_keep,
    plan_parsing,
    read_prompt_tail,
)
from tokenway_pipeline.preparation.conversation import with_template_fields
from tokenway_pipeline.preparation.extras import read_extras, settle_logprobs
from tokenway_pipeline.preparation.generation import (
    ChatPrompt,
    Generation,
    RawPrompt,
    SampleOptions,
)
from tokenway_pipeline.preparation.images import ChatImages, check_beside_images, refuse_beside_ids
from tokenway_pipeline.preparation.pools import Target, for_each_prompt
from tokenway_pipeline.preparation.prepared import Parsing, Sample, Stops
from tokenway_pipeline.preparation.prompts import Prompt, read_prompt
from tokenway_pipeline.preparation.rendering import render_within_context
from tokenway_pipeline.preparation.sampling import for_sample, read_sampling, read_stops
from tokenway_pipeline.preparation.tools import read_offer


def make_samples(
    generation: Generation, target: Target, audit: Audit, *, embeds: bool
) -> list[Sample]:
    model, trainer, session = target.model, generation.trainer_fields, generation.session
    loras = for_each_prompt(target.loras, len(generation.prompts))
    samples: list[Sample] = []
    settled = None
    for prompt_index, asked in enumerate(generation.prompts):
        options, parsing = generation.options[prompt_index], None
        # The prompts of a batch often share these, and reading them can be most of the work.
        is_shared = options.sampling is settled
        if isinstance(asked, ChatPrompt):
            prompt, options, parsing, stops = _prepare_chat(
                asked, options, target, generation, audit
            )
        else:
            prompt = _read_raw(asked, model)
            stops = stops if is_shared else read_stops(options, model)
        if prompt.images:
            check_beside_images(prompt.images, options, trainer)
        length = len(prompt.ids)
        logprobs = settle_logprobs(options, length, model, audit)
        bounds = options.length
        if bounds.yields_to_context and length + (bounds.most or 0) > model.context_length:
            options = replace(options, length=replace(bounds, most=None))
        options.length.check(length, model)
        extras = read_extras(trainer, options.sampling, length, audit) if trainer else None
        if stops.skipped_reasoning and extras and extras.via_store:
            cause = "makes the worker match the stop strings, and it cannot skip the reasoning"
            raise FieldError("return_outputs_via_store", cause)
        if not is_shared:
            settled = options.sampling
            seeded = _with_possible_seed(options, target, audit)
            sampling = read_sampling(seeded, generation.kind, model, audit)
        cache_keys = _cache_keys(generation, prompt_index, audit)
        first, ids = len(samples), generation.sample_ids
        samples += [
            Sample(
                id=ids[first + index] if ids else generation.id,
                index=first + index,
                prompt_index=prompt_index,
                pool=target.pool,
                model=model,
                routing_key=target.routing_key,
                prompt_ids=prompt.ids,
                prompt_text=prompt.text,
                sampling=for_sample(sampling, index),
                stops=stops,
                logprobs=logprobs,
                extras=extras,
                stream_interval=options.stream_interval,
                needs=audit.needs,
                lora=loras[prompt_index],
                embeds=embeds,
                parsing=parsing,
                images=prompt.images,
                cache_keys=cache_keys,
                over_http=target.over_http,
            )
            for index in range(options.sampling.n)
        ]
    return list(map(session.complete, samples)) if session else samples


def _cache_keys(generation: Generation, prompt_index: int, audit: Audit) -> CacheKeys | None:
    fields, count = generation.cache_fields, len(generation.prompts)
    if fields is None or not (fields.cache_salt or fields.extra_key):
        return None
    keys = {}
    for name, given in ("cache_salt", fields.cache_salt), ("extra_key", fields.extra_key):
        if given and isinstance(given, list) and len(given) != count:
            raise FieldError(name, f"has {len(given)} entries for {count} prompts")
        if key := given and (given if isinstance(given, str) else given[prompt_index]):
            audit.need(name, Feature.CACHE_KEYS)
            keys[name] = key
    return CacheKeys(**keys) if keys else None


def _read_raw(raw: RawPrompt, model: Model, recurring: Recurring | None = None) -> Prompt:
    return read_prompt(
        raw.given, raw.field, model, add_special_tokens=raw.add_special_tokens, recurring=recurring
    )


def _recurring(chat: ChatPrompt, generation: Generation, target: Target) -> Recurring | None:
    """A lone message repeats no history and no instructions, so it is spared the search."""
    conversation, fields = chat.conversation, generation.cache_fields
    template = target.model.chat_template
    if template is None or (len(conversation.messages) == 1 and not conversation.tools):
        return None
    keys = fields and (fields.cache_salt, fields.extra_key)
    return Recurring(template.source, salt=repr((target.cache_owner, keys)))


def _prepare_chat(
    chat: ChatPrompt,
    options: SampleOptions,
    target: Target,
    generation: Generation,
    audit: Audit,
) -> tuple[Prompt, SampleOptions, Parsing | None, Stops]:
    """The options come back with the one constraint that the chat's tools and format make."""
    model, conversation = target.model, chat.conversation
    offer, raw = read_offer(conversation), chat.rendered
    images = ChatImages(model.tokenizer, target.settings.images, audit)
    if chat.argument_patterns:
        offer = with_patterns(offer, chat.argument_patterns, target, audit)
    if raw is None:
        conversation = with_template_fields(conversation, model, audit)
    else:
        refuse_beside_ids(conversation, raw.field)
    if session := generation.session:
        prompt = session.prompt(conversation, offer, target, audit)
    elif raw is None:
        text = render_within_context(conversation, offer, model, audit, images, chat.field)
        raw = RawPrompt(text, chat.field, conversation.add_special_tokens)
        prompt = images.attach_to(_read_raw(raw, model, _recurring(chat, generation, target)))
    else:
        prompt = _read_raw(raw, model)
    tail, parallel, constraint = read_prompt_tail(prompt, model), chat.parallel_tool_calls, None
    if settled := settle_constraint(options.constraints, offer, parallel, tail, target, audit):
        field, constraint = settled
        options = replace(
            options,
            constraints={field: Constraint(constraint.kind, constraint.text)},
            require_reasoning=constraint.require_reasoning,
        )
    parsing = plan_parsing(chat, offer, tail, constraint, model, audit)
    stops, reasoning = (
        read_stops(options, model, markers_to_keep(parsing, model)),
        model.formats.reasoning,
    )
    skips = options.stops_skip_reasoning or target.settings.stops_skip_reasoning
    if skips and stops.strings and reasoning:
        opening = read_opening(reasoning, model.formats.tools, tail)
        stops = replace(stops, skipped_reasoning=(reasoning, opening))
    return prompt, options, parsing, stops


def _with_possible_seed(options: SampleOptions, target: Target, audit: Audit) -> SampleOptions:
    if options.seed is None or not options.seed_is_optional:
        return options
    if can_serve(target.workers, [Feature.SEED, *audit.needs.values()], healthy=True):
        audit.need("seed", Feature.SEED)
        return options
    audit.warn("seed", "ignored, since the worker takes no seed")
    return replace(options, seed=None)
