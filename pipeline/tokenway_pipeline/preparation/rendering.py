"""Makes the text of a chat's prompt."""

from typing import Any

from tokenway_pipeline.errors import FieldError
from tokenway_pipeline.model.chat_template import ChatTemplate
from tokenway_pipeline.preparation.audit import Audit
from tokenway_pipeline.preparation.messages import prepare_messages
from tokenway_pipeline.preparation.tools import Offer
from tokenway_pipeline.protocols.openai import Conversation

# Where the final message's text ends. The space shows whether the template trims that text.
_END_MARK = "TOKENWAY_CONTINUES_HERE "
_THINKING_SWITCHES = ("enable_thinking", "thinking")
_TOOL_DETAILS = {"description": "", "parameters": {"type": "object", "properties": {}}}
_UNREAD = "ignored, since the chat template does not read it"


def render_chat(
    chat: Conversation, offer: Offer, template: ChatTemplate | None, audit: Audit
) -> str:
    if template is None:
        raise FieldError(
            "messages", "the model has no chat template; start the router with --chat-template"
        )
    template = template.for_tools if offer.tools else template
    messages = prepare_messages(chat.messages, template.habits, audit)
    tools = prepare_tools(chat, template) if offer.tools else None
    variables = _variables(chat, template, audit)
    if chat.continue_final_message:
        text = _render_unfinished(template, messages, tools, variables)
    else:
        text = template.render(messages, tools, variables)
    if tools and ("tools" not in template.variables or offer.tools[0].name not in text):
        audit.warn("tools", "the chat template ignores them, so the model does not see them")
    if not text.isascii():
        _check_encodable(text)
    return text


def prepare_tools(chat: Conversation, template: ChatTemplate) -> list[dict[str, Any]]:
    """As the client wrote them, since most templates print each as JSON."""
    tools = []
    for tool in chat.tools:
        function = {key: value for key, value in tool["function"].items() if value is not None}
        if template.habits.needs_tool_details:
            function |= {key: blank for key, blank in _TOOL_DETAILS.items() if key not in function}
        tools.append({**tool, "function": function})
    return tools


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


def _render_unfinished(
    template: ChatTemplate,
    messages: list[dict[str, Any]],
    tools: list[dict[str, Any]] | None,
    variables: dict[str, Any],
) -> str:
    """The prompt up to the end of the final message's text, without what would close it."""
    field, final = "continue_final_message", messages[-1]
    if final["role"] != "assistant" or "tool_calls" in final:
        raise FieldError(field, "needs a final message from the assistant, without tool calls")
    if variables.get("add_generation_prompt"):
        raise FieldError(field, "cannot be combined with add_generation_prompt")
    if isinstance(final["content"], list):
        final["content"][-1]["text"] += _END_MARK
    else:
        final["content"] += _END_MARK
    text = template.render(messages, tools, variables | {"add_generation_prompt": False})
    before, found, after = text.rpartition(_END_MARK.rstrip())
    if not found:
        raise FieldError(field, "the chat template does not show the final message")
    return before if after.startswith(" ") else before.rstrip()


def _check_encodable(text: str) -> None:
    """An escape inside a call's arguments can spell half a surrogate pair."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise FieldError("messages", "hold an escape that is no Unicode character") from None
