"""Makes the text of a chat's prompt."""

from functools import partial
from typing import Any

from tokenway_pipeline.base.allowance import spend
from tokenway_pipeline.base.errors import FieldError
from tokenway_pipeline.model import Model
from tokenway_pipeline.model.chat_template import ChatTemplate
from tokenway_pipeline.model.chat_template.omissions import find_omissions
from tokenway_pipeline.model.tokenizer.overflow import TooManyTokensError
from tokenway_pipeline.preparation.audit import Audit
from tokenway_pipeline.preparation.conversation import Conversation
from tokenway_pipeline.preparation.images import ChatImages
from tokenway_pipeline.preparation.messages import prepare_messages, reasoning_field
from tokenway_pipeline.preparation.prompts import PromptTooLongError
from tokenway_pipeline.preparation.tools import Offer

# Where the final message's text ends. The space shows whether the template trims that text.
_END_MARK = "TOKENWAY_CONTINUES_HERE "
_THINKING_SWITCHES = ("enable_thinking", "thinking")
_UNREAD = "ignored, since the chat template does not read it"


def render_chat(
    chat: Conversation,
    offer: Offer,
    template: ChatTemplate | None,
    audit: Audit,
    images: ChatImages | None = None,
    most_tokens: int | None = None,
) -> str:
    """Without `images`, as for counting tokens, a chat that has any needs an HTTP worker."""
    if template is None:
        raise FieldError(
            "messages", "the model has no chat template; start the router with --chat-template"
        )
    calls = 0
    for message in chat.messages:
        calls += len(message.get("tool_calls") or ())
    spend(
        (len(chat.messages) + calls) ** 2
    )  # Some templates go through the whole chat for each part of it.
    template = template.for_tools if offer.tools else template
    read_image = partial(images.read, template) if images else None
    messages = prepare_messages(chat.messages, template.habits, audit, read_image)
    tools = prepare_tools(offer, template, audit) if offer.tools else None
    variables = _variables(chat, template, audit)
    if chat.continue_final_message:
        _mark_end(messages[-1], variables)
    fit = partial(images.fit, template) if images else template.fit
    text = template.render(fit(messages, has_tools=bool(tools)), tools, variables, most_tokens)
    _warn_of_omissions(chat, messages, text, audit)
    rules = template.turn_rules(has_tools=bool(tools)) if calls else None
    if rules and not rules.shows_calls and any("tool_calls" in message for message in messages):
        audit.warn("messages[].tool_calls", "shown as text: the chat template has no form for them")
    if tools and ("tools" not in template.variables or offer.tools[0].name not in text):
        audit.warn("tools", "the chat template ignores them, so the model does not see them")
    if not text.isascii():
        _check_encodable(text)
    return template.cut(text, _find_end(text)) if chat.continue_final_message else text


def render_within_context(
    chat: Conversation,
    offer: Offer,
    model: Model,
    audit: Audit,
    images: ChatImages | None = None,
    field: str = "messages",
) -> str:
    """For a prompt. A renderer that also tokenizes stops once it is too long."""
    try:
        return render_chat(chat, offer, model.chat_template, audit, images, model.max_prompt_length)
    except TooManyTokensError as error:
        raise PromptTooLongError(field, str(error), model) from None


def prepare_tools(offer: Offer, template: ChatTemplate, audit: Audit) -> list[dict[str, Any]]:
    shown = offer.listed.shown_by(template)
    for field in shown.omitted:
        audit.warn(f"tools[].function.{field}", "the chat template does not show all of it")
    return shown.tools


def _warn_of_omissions(
    chat: Conversation, messages: list[dict[str, Any]], text: str, audit: Audit
) -> None:
    for field, index in find_omissions(messages, text).items():
        if field == "reasoning_content":
            field = reasoning_field(chat.messages[index]) or field
        if (name := f"messages[].{field}") not in audit.warnings:
            audit.warn(name, f"the chat template leaves some out, first in messages[{index}]")


def _variables(chat: Conversation, template: ChatTemplate, audit: Audit) -> dict[str, Any]:
    variables = dict(chat.chat_template_kwargs)
    for name in variables:
        if name in ("messages", "tools"):
            raise FieldError(f"chat_template_kwargs.{name}", f"give it as the request's {name}")
        if name not in template.variables:
            audit.warn(f"chat_template_kwargs.{name}", _UNREAD)
    if (effort := chat.reasoning_effort) is not None:
        switches = [name for name in _THINKING_SWITCHES if name in template.variables]
        if "reasoning_effort" not in template.variables:
            if not switches:
                audit.warn("reasoning_effort", _UNREAD)
            elif effort != "none":
                audit.warn(
                    "reasoning_effort", "it only turns reasoning on: this model has no levels"
                )
        implied = {"reasoning_effort": effort, **dict.fromkeys(switches, effort != "none")}
        if not variables.keys().isdisjoint(switches):
            implied = {"reasoning_effort": effort}
        variables = implied | variables
    if chat.add_generation_prompt is not None:
        variables["add_generation_prompt"] = chat.add_generation_prompt
    return variables


def _mark_end(final: dict[str, Any], variables: dict[str, Any]) -> None:
    field = "continue_final_message"
    if final["role"] != "assistant" or "tool_calls" in final:
        raise FieldError(field, "needs a final message from the assistant, without tool calls")
    if variables.get("add_generation_prompt"):
        raise FieldError(field, "cannot be combined with add_generation_prompt")
    variables["add_generation_prompt"] = False
    if isinstance(final["content"], list):
        if "text" not in final["content"][-1]:
            raise FieldError(field, "needs a final message that ends in text")
        final["content"][-1]["text"] += _END_MARK
    else:
        final["content"] += _END_MARK


def _find_end(text: str) -> int:
    """Where the final message's text ends, before what would close it."""
    before, found, after = text.rpartition(_END_MARK.rstrip())
    if not found:
        cause = "the chat template does not show the final message"
        raise FieldError("continue_final_message", cause)
    return len(before if after.startswith(" ") else before.rstrip())


def _check_encodable(text: str) -> None:
    """A template that decodes a call's arguments can meet half a surrogate pair."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise FieldError("messages", "hold an escape that is no Unicode character") from None
