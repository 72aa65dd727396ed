"""Finds the ids between the end of a sampled turn and the start of the next reply.

The sampled turn is never rendered again. The template renders a short chat twice: once so that it
ends with a stand-in for that turn, and once with the new messages behind the stand-in. A mark is
the stand-in's last text. The first rendering shows how the model's own text ends, and what the
second has after that is the bridge. It is used only if these hold:

- The new messages change nothing before the user's last words, and add nothing before the mark.
- The stand-in ends with the same ids both times.
- The model's turn is closed: by its own stop token, or by the template's close in the bridge.
"""

import re
from array import array
from bisect import bisect_right
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, takewhile
from typing import Any

from tokenway_pipeline.base.errors import FieldError
from tokenway_pipeline.base.ids import new_id
from tokenway_pipeline.base.records import Record
from tokenway_pipeline.model import Model
from tokenway_pipeline.model.chat_template import ChatTemplate
from tokenway_pipeline.model.chat_template.habits import BLANK_DETAILS, PROBE_NAME, probe_tools
from tokenway_pipeline.model.formats.learning.probes import TAG, atoms
from tokenway_pipeline.model.packed_ids import PackedIds
from tokenway_pipeline.model.tokenizer.tekken import EncodedText
from tokenway_pipeline.preparation.audit import Audit
from tokenway_pipeline.preparation.conversation import Conversation
from tokenway_pipeline.preparation.prompts import encode_text
from tokenway_pipeline.preparation.rendering import render_chat, render_within_context
from tokenway_pipeline.preparation.tools import Offer, read_offer
from tokenway_pipeline.sessions.records import Call, Reason, Root

Json = dict[str, Any]

# Random, so that no client's text holds one.
_QUESTION, _MARK = (f"tokenway{new_id()[:12]}{word}" for word in ("question", "mark"))
_USER = {"role": "user", "content": _QUESTION}
_INSTRUCTIONS = ("system", "developer")
_CLOSE_TOKENS = 32  # These hold the markup with which a model ends its text.
_ID_LEAD_ATOMS = 7  # as in `}, "id": "`
_MESSAGE_INDEX = re.compile(r"(?<=messages\[)\d+")


class Bridge(Record):
    replaces_stop: bool  # whether it begins in the place of the turn's last token
    ids: PackedIds
    text: str  # from the stand-in's mark on


class NoBridgeError(Exception):
    def __init__(self, detail: str, reason: Reason = Reason.NO_BRIDGE) -> None:
        self.root = Root(reason, detail)


def find_bridge(
    chat: Conversation,
    offer: Offer,
    position: int,
    calls: Sequence[Call],
    output: PackedIds,
    model: Model,
    audit: Audit,
) -> Bridge:
    """`position` is that of the turn among the messages. `calls` and `output` are as sampled."""
    template = model.chat_template
    if template is None:
        raise NoBridgeError("the model has no chat template")
    messages: list[Any] = chat.messages
    new = _with_sampled_ids(messages[position + 1 :], messages[position], calls)
    if not new or new[0]["role"] == "assistant":
        raise NoBridgeError("no message follows the last reply")
    before = list(takewhile(lambda message: message["role"] in _INSTRUCTIONS, messages))
    is_counted = _depends_on_history(template.for_tools if offer.tools else template)
    before += map(_outline, messages[len(before) : position]) if is_counted else [_USER]
    before.append(_stand_in(calls))
    findings = Audit()
    try:
        ended = render_chat(_ending_with(before, chat), offer, template, Audit())
        continued = render_within_context(_with(before + new, chat), offer, model, findings)
    except FieldError:
        raise NoBridgeError("the chat template refuses the stand-in for the last reply") from None
    if calls and (written := _as_written(calls, ended, output, model)) != calls:
        return find_bridge(chat, offer, position, written, output, model, audit)
    ended_at, continued_at = _find_marks(ended, continued)
    ending = _ids_from(ended, ended_at, model)
    own = array("I", takewhile(lambda token: token not in model.eos_ids, ending))
    ids = _ids_from(continued, continued_at, model)
    if ids[: len(own)] != own or len(ids) == len(own):
        raise NoBridgeError("the chat template ends a reply in another way once a message follows")
    shift = position + 1 - len(before)
    for name, cause in findings.warnings.items():
        audit.warn(name, _MESSAGE_INDEX.sub(lambda index: str(int(index[0]) + shift), cause))
    ids, text, stop = ids[len(own) :], continued[continued_at:], output[-1]
    has_stopped = stop in model.eos_ids
    if has_stopped and stop == ids[0]:
        return Bridge(False, ids[1:], text)
    if lacking := _lacking_close(own, output[:-1] if has_stopped else output, model):
        if not calls:
            ids = encode_text(lacking, "messages", model, False) + ids
        elif ids[0] not in model.eos_ids and len(own) == len(ending):
            raise NoBridgeError(
                "the reply ends inside a call, and the template has no close for it"
            )
    return Bridge(has_stopped, ids, text)


def _as_written(
    calls: Sequence[Call], ended: str, output: PackedIds, model: Model
) -> Sequence[Call]:
    """A model may write a call's id last. By then the client has been given another."""
    before, is_shown, _ = ended.rpartition(_QUESTION)[2].rpartition(calls[-1].id)
    if not is_shown:
        return calls
    text = model.tokenizer.decode(output, skip_special_tokens=False)
    if all(call.id in text for call in calls):
        return calls
    lead = [atom for atom in atoms(before) if atom.strip()]
    lead = lead[-1:] if lead and TAG.fullmatch(lead[-1]) else lead[-_ID_LEAD_ATOMS:]
    ids = re.findall(r"\s*".join([*map(re.escape, lead), r"([\w.:-]+)"]), text)
    if ids and len(ids) != len(calls):
        raise NoBridgeError("the ids that the model gave its calls cannot be told apart")
    return [Call(own, call.name) for own, call in zip(ids, calls, strict=False)] or calls


def _with_sampled_ids(new: list[Json], echo: Json, calls: Sequence[Call]) -> list[Json]:
    """Some templates show a call's id in its result, and the model knows only its own."""
    echoed = [call.get("id") for call in echo.get("tool_calls") or ()]
    ids = [call.id for call in calls]
    if echoed == ids:
        return new
    renamed = []
    for message in new:
        if message["role"] == "tool" and (given := message.get("tool_call_id")) in echoed:
            at = echoed.index(given)
            del echoed[at]  # A client may give all its calls one id, or none.
            message = message | {"tool_call_id": ids.pop(at)}
        renamed.append(message)
    return renamed


def _stand_in(calls: Sequence[Call]) -> Json:
    """It has the real calls, since templates look a result's name up by its id."""
    if not calls:
        return {"role": "assistant", "content": _MARK}
    written = [{"id": c.id, "function": {"name": c.name, "arguments": {}}} for c in calls[:-1]]
    last = {"id": calls[-1].id, "function": {"name": calls[-1].name, "arguments": {"a": _MARK}}}
    return {"role": "assistant", "content": "", "tool_calls": [*written, last]}


def _outline(message: Json) -> Json:
    """An earlier message without its texts."""
    role = message["role"]
    if role == "assistant" and (calls := message.get("tool_calls")):
        bare = [call | {"function": {"name": call["function"]["name"]}} for call in calls]
        return {"role": role, "content": "", "tool_calls": bare}
    kept: Json = {key: message[key] for key in ("tool_call_id", "name") if key in message}
    return _USER if role == "user" else {"role": role, "content": "text", **kept}


def _with(messages: list[Json], chat: Conversation) -> Conversation:
    return chat.model_copy(update={"messages": messages})


def _ending_with(messages: list[Json], chat: Conversation) -> Conversation:
    closed = {"add_generation_prompt": False, "continue_final_message": False}
    return chat.model_copy(update={"messages": messages, **closed})


def _find_marks(ended: str, continued: str) -> tuple[int, int]:
    """Where each has the mark, if the new messages have left all before it alone."""
    if not ended.count(_MARK) == continued.count(_MARK) == 1:
        raise NoBridgeError("the chat template does not show the last reply once")
    ended_at, continued_at = ended.index(_MARK), continued.index(_MARK)
    shared = max(0, ended.rfind(_QUESTION, 0, ended_at))
    if not continued.startswith(ended[:shared]):
        detail = "the chat template changes the start of the prompt for these messages"
        raise NoBridgeError(detail, Reason.REWRITTEN)
    # Templates take the markup of reasoning out of earlier turns, so text may go but not come.
    was, now = ended[shared:ended_at], continued[shared:continued_at]
    remaining = iter(was)
    if was != now and not all(character in remaining for character in now):
        detail = "the chat template puts text before the end of the last reply for these messages"
        raise NoBridgeError(detail, Reason.REWRITTEN)
    return ended_at, continued_at


def _ids_from(text: str, start: int, model: Model) -> PackedIds:
    """They begin with the mark, so that a tokenizer's way to begin a text touches only that."""
    if not isinstance(text, EncodedText):
        return encode_text(text[start:], "messages", model, False)
    ends = list(accumulate(map(len, map(model.tokenizer.pieces.__getitem__, text.ids))))
    return text.ids[bisect_right(ends, len(text[:start].encode())) :]


def _lacking_close(own: PackedIds, output: PackedIds, model: Model) -> str:
    """What the template has between a reply's text and its stop token, unless the model has it."""
    decode = model.tokenizer.decode
    close = decode(own, skip_special_tokens=False).rpartition(_MARK)[2]
    tail = decode(output[-_CLOSE_TOKENS:], skip_special_tokens=False)
    if markup := close.strip():
        if not tail.rstrip().endswith(atoms(markup)[-1]):
            return close
        close = close[len(close.rstrip()) :]
    return "" if tail.endswith(close) else close


@lru_cache(maxsize=64)
def _depends_on_history(template: ChatTemplate) -> bool:
    """Whether earlier turns change a bridge, as where a template numbers the calls of a chat."""

    def calling(*ids: str) -> list[Json]:
        reply = _stand_in([Call(call_id, PROBE_NAME) for call_id in ids])
        return [reply, *({"role": "tool", "content": "text", "tool_call_id": i} for i in ids)]

    def bridge(messages: list[Any], thinks: bool) -> str | None:
        chat = Conversation.model_construct(
            messages=messages,
            tools=probe_tools(**BLANK_DETAILS),
            chat_template_kwargs={"enable_thinking": thinks, "thinking": thinks},
        )
        try:
            return render_chat(chat, read_offer(chat), template, Audit()).partition(_MARK)[2]
        except FieldError:
            return None

    reply, user = _stand_in(()), {"role": "user", "content": "text"}
    earlier = [user, *calling("probe0001"), reply, user, *calling("probe0002", "probe0003")]
    outline = list(map(_outline, earlier))
    return any(
        bridge([_USER, *ending], thinks) != bridge([*start, *ending], thinks)
        for start in (outline, outline[:5])
        for ending in (calling("probe0004"), [reply, user])
        for thinks in (False, True)
    )
