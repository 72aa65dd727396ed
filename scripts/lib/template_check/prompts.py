"""Compares the router's prompts with those that transformers makes of the same messages."""

import os
from typing import Any

from lib.template_check.conversations import CONVERSATIONS
from tokenway_pipeline.base.errors import FieldError
from tokenway_pipeline.model.chat_template import ChatTemplate
from tokenway_pipeline.model.tokenizer import Tokenizer
from tokenway_pipeline.preparation.audit import Audit
from tokenway_pipeline.preparation.conversation import Conversation
from tokenway_pipeline.preparation.messages import prepare_messages
from tokenway_pipeline.preparation.rendering import prepare_tools, render_chat
from tokenway_pipeline.preparation.tools import read_offer


def compare_prompts(
    template: ChatTemplate, tokenizer: Tokenizer, reference: Any
) -> tuple[int, int, list[str]]:
    """How many are equal, how many transformers refuses, and how the others differ."""
    same, refused, faults = 0, 0, []
    for name, fields in CONVERSATIONS.items():
        chat = Conversation.model_validate(fields)
        try:
            text = render_chat(chat, read_offer(chat), template, Audit())
        except FieldError:
            text = None
        expected = _reference_prompt(chat, template, reference, tokenize=False)
        if text is None or expected is None:
            refused += expected is None
            if expected is not None:
                faults.append(f"{name}: only the router refuses")
        elif text != expected:
            at = len(os.path.commonprefix([text, expected]))  # noqa: RUF071 (these are no paths)
            faults.append(f"{name}: at {at}, {text[at:][:40]!r} for {expected[at:][:40]!r}")
        elif tokenizer.encode(text, add_special_tokens=False) != _reference_prompt(
            chat, template, reference, tokenize=True
        ):
            faults.append(f"{name}: the text is equal, and the ids are not")
        else:
            same += 1
    return same, refused, faults


def _reference_prompt(
    chat: Conversation, template: ChatTemplate, reference: Any, *, tokenize: bool
) -> Any:
    messages = prepare_messages(chat.messages, template.habits, Audit())
    tools = prepare_tools(read_offer(chat), template, Audit())
    try:
        return reference.apply_chat_template(
            template.fit(messages, has_tools=bool(tools)),
            tools=tools or ([] if template.habits.needs_tool_list else None),
            chat_template=template.source,
            add_generation_prompt=not chat.continue_final_message,
            continue_final_message=chat.continue_final_message,
            tokenize=tokenize,
            return_dict=False,
            **chat.chat_template_kwargs,
        )
    except Exception:  # Whatever the template raises.
        return None
