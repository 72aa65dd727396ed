"""Decides how a chat's output is parsed."""

from tokenway_pipeline.model import Model
from tokenway_pipeline.model.formats import ModelFormats, ReplyConstraint
from tokenway_pipeline.model.formats.opening import holds_turn_start
from tokenway_pipeline.preparation.audit import Audit
from tokenway_pipeline.preparation.generation import ChatPrompt
from tokenway_pipeline.preparation.prepared import Parsing
from tokenway_pipeline.preparation.prompts import Prompt
from tokenway_pipeline.preparation.tools import Offer

# These hold the assistant's header, unless the prompt goes on into the reply.
_TAIL_TOKENS = 32


def read_prompt_tail(prompt: Prompt, model: Model) -> str:
    """The prompt from the assistant's header on, or from earlier."""
    if model.formats.reasoning is None and model.formats.tools is None:
        return ""
    tail = model.tokenizer.decode(prompt.ids[-_TAIL_TOKENS:], skip_special_tokens=False)
    if holds_turn_start(model.formats.reasoning, tail):
        return tail
    return prompt.text or model.tokenizer.decode(prompt.ids, skip_special_tokens=False)


def plan_parsing(
    chat: ChatPrompt,
    offer: Offer,
    prompt_tail: str,
    constraint: ReplyConstraint | None,
    model: Model,
    audit: Audit,
) -> Parsing | None:
    """None where the output is all content."""
    reasoning, native = model.formats.reasoning, model.formats.tools
    calls = constraint.tool_format if constraint else native
    if offer.tools and (cause := _doubt(model.formats, offer)):
        audit.warn("tools", "; ".join(filter(None, [audit.warnings.get("tools"), cause])))
    finds_calls = bool(offer.tools) and calls is not None
    has_channels = model.formats.has_channels
    if not chat.separate_reasoning:
        if finds_calls and (has_channels or (reasoning and offer.required)):
            audit.warn(
                "separate_reasoning", "ignored, since the calls are found after the reasoning"
            )
        else:
            # The parser must still know a thought, or it would send the calls drafted there.
            reasoning = reasoning.in_content if reasoning and finds_calls else None
            has_channels = False
    if not (finds_calls or reasoning or has_channels):
        return None
    return Parsing(
        reasoning=reasoning,
        tool_format=native,
        tools=offer.tools if finds_calls else (),
        prompt_tail=prompt_tail,
        constraint=constraint,
        earlier_calls=sum(
            len(message.get("tool_calls") or ()) for message in chat.conversation.messages
        ),
        only_these_tools=offer.is_partial,
    )


def _doubt(formats: ModelFormats, offer: Offer) -> str | None:
    if formats.tools is None and not offer.required:
        return "calls stay in the content, since no format is known; give --tool-call-parser"
    if formats.tools and formats.fault:
        return (
            "calls may be missed or markup may leak, since the chat template's own turn does not"
            " parse back; see the router's log"
        )
    return None


def markers_to_keep(parsing: Parsing | None, model: Model) -> tuple[str, ...]:
    """Reasoning keeps its markers even where it stays in the content, for the client to find."""
    formats = model.formats
    markers = formats.reasoning.markers if formats.reasoning else ()
    has_calls = parsing is not None and parsing.tools
    if formats.tools and (has_calls or formats.has_channels):
        markers += formats.tools.markers
    return markers
