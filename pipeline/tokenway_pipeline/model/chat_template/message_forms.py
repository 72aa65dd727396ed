"""Gives each message the keys, the ids and the kind of content that its template reads."""

import hashlib
from collections import Counter
from collections.abc import Iterator

from tokenway_pipeline.model.chat_template.habits import CALL_ID_LENGTH, Habits, Json

Content = str | list[Json]


def as_parts(content: Content) -> list[Json]:
    if isinstance(content, list):
        return content
    return [{"type": "text", "text": content}] if content else []


def as_text(content: Content) -> Content:
    """A string, unless a part is no text."""
    if isinstance(content, str) or any(part["type"] != "text" for part in content):
        return content
    return "\n".join(part["text"] for part in content)


def join(first: Content, second: Content) -> Content:
    first, second = as_text(first), as_text(second)
    if not (first and second):
        return first or second
    if isinstance(first, str) and isinstance(second, str):
        return f"{first}\n\n{second}"
    return [*as_parts(first), *as_parts("\n\n"), *as_parts(second)]


def take_call(unanswered: list[Json], result: Json) -> Json | None:
    """Takes out the call that has the result's id, or else the first."""
    wanted = result.get("tool_call_id")
    index = next((i for i, call in enumerate(unanswered) if call.get("id") == wanted), 0)
    return unanswered.pop(index) if unanswered else None


def give_form(messages: list[Json], habits: Habits, *, unique_ids: bool = False) -> list[Json]:
    """Like every step here, this leaves the given messages unchanged."""
    if unique_ids or habits.needs_call_ids or habits.needs_short_call_ids:
        messages = _with_ids(messages, habits.needs_short_call_ids, unique_ids)
    if habits.needs_result_names:
        messages = _with_result_names(messages)
    formed = []
    for message in messages:
        role, content = message["role"], message["content"]
        if habits.needs_parts:
            message = message | {"content": as_parts(content)}
        elif isinstance(content, list) and role not in habits.roles_with_parts:
            message = message | {"content": as_text(content)}
        formed.append(_reply(message, habits) if role == "assistant" else message)
    return formed


def _reply(message: Json, habits: Habits) -> Json:
    content, reasoning = message["content"], message.get("reasoning_content")
    has_calls = "tool_calls" in message
    if has_calls and content and habits.refuses_content_with_calls:
        message, content = message | {"content": ""}, ""
    if reasoning is not None:
        message = message | {k: reasoning for k in habits.reasoning_keys if k not in message}
    if reasoning and habits.wants_reasoning_as_part:
        thought = {"type": "thinking", "thinking": reasoning}
        return message | {"content": [thought, *as_parts(content)]}
    if reasoning and content and has_calls and habits.takes_one_text_with_calls:
        both = dict.fromkeys(habits.reasoning_keys, join(reasoning, content))
        return message | both | {"content": ""}
    if not content and has_calls and habits.wants_null_beside_calls:
        return message | {"content": None}
    if not content and not has_calls and habits.blank_reply:
        return message | {"content": habits.blank_reply}
    return message


def _with_calls_of_results(messages: list[Json]) -> Iterator[tuple[Json, Json | None]]:
    """Each message, and for a result the call that it answers."""
    unanswered: list[Json] = []
    by_id: dict[str, Json] = {}
    for message in messages:
        call = None
        if message["role"] == "assistant":
            unanswered = list(message.get("tool_calls", ()))
            by_id.update((call["id"], call) for call in unanswered if "id" in call)
        elif message["role"] == "tool":
            wanted = message.get("tool_call_id")
            if wanted in by_id and all(call.get("id") != wanted for call in unanswered):
                call = by_id[wanted]
            else:
                call = take_call(unanswered, message)
        yield message, call


def _with_ids(messages: list[Json], short: bool, unique: bool) -> list[Json]:
    """A new id depends only on what came before it, so each later request gives the same."""
    uses: Counter[str] = Counter()
    new_ids: dict[int, str] = {}

    def fitting(old: str) -> str:
        earlier = uses[old]
        uses[old] += 1
        if old and not (short and len(old) != CALL_ID_LENGTH) and not (unique and earlier):
            return old
        return hashlib.sha256(f"{earlier}:{old}".encode()).hexdigest()[:CALL_ID_LENGTH]

    renewed = []
    for message, answered in _with_calls_of_results(messages):
        if calls := message.get("tool_calls"):
            new_ids.update((id(call), fitting(call.get("id", ""))) for call in calls)
            message = message | {"tool_calls": [c | {"id": new_ids[id(c)]} for c in calls]}
        elif message["role"] == "tool":
            given = message.get("tool_call_id", "")
            if answered and (not given or answered.get("id", given) == given):
                message = message | {"tool_call_id": new_ids[id(answered)]}
            else:
                message = message | {"tool_call_id": fitting(given)}
        renewed.append(message)
    return renewed


def _with_result_names(messages: list[Json]) -> list[Json]:
    return [
        {"name": call["function"]["name"] if call else "unknown"} | message
        if message["role"] == "tool"
        else message
        for message, call in _with_calls_of_results(messages)
    ]
