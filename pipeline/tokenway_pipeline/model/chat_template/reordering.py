"""Puts a chat in an order of messages that its template shows whole.

A chat that the template already shows is left as it is. Each change depends only on the messages
around it, so a chat's earlier turns come out the same in each later request, and stay cached.
"""

import json

from tokenway_pipeline.model.chat_template.habits import Json
from tokenway_pipeline.model.chat_template.message_forms import join, take_call
from tokenway_pipeline.model.chat_template.turn_rules import LONGEST_OPENING, TurnRules

_INSTRUCTIONS = ("system", "developer")
_BLANK_USER = {"role": "user", "content": ""}
_BLANK_REPLY = {"role": "assistant", "content": ""}


def reorder(messages: list[Json], rules: TurnRules) -> list[Json]:
    if len(messages) == 1 and messages[0]["role"] == "user":
        return messages
    turns = [fitted for turn in _turns(messages, rules) for fitted in _fit_turn(turn, rules)]
    start = next((i for i, m in enumerate(turns) if m["role"] not in _INSTRUCTIONS), len(turns))
    later = _alternate(_place_instructions(turns[start:], rules), rules)
    return _open(turns[:start], later, rules)


def _turns(messages: list[Json], rules: TurnRules) -> list[list[Json]]:
    """Cuts before each of the assistant's messages."""
    turns: list[list[Json]] = []
    for message in messages:
        if not turns or message["role"] == "assistant":
            turns.append([])
        turns[-1].append(message)
    return turns if rules.shows_calls_apart else _gather_calls(turns)


def _gather_calls(turns: list[list[Json]]) -> list[list[Json]]:
    """A turn with more results than calls takes in the calls right before it."""
    gathered: list[list[Json]] = []
    for turn in turns:
        results = sum(message["role"] == "tool" for message in turn)
        while 0 < len(turn[0].get("tool_calls", ())) < results and gathered:
            if len(gathered[-1]) > 1 or "tool_calls" not in gathered[-1][0]:
                break
            turn[0] = _merge(gathered.pop()[0], turn[0])
        gathered.append(turn)
    return gathered


def _fit_turn(turn: list[Json], rules: TurnRules) -> list[Json]:
    reply, *rest = turn
    if reply["role"] != "assistant" or "tool_calls" not in reply:
        return turn if rules.shows_stray_results else [_result_as_user(m) for m in turn]
    must_split = len(reply["tool_calls"]) > 1 and not rules.shows_parallel_calls
    if must_split or not all(_may_precede_result(message["role"], rules) for message in rest):
        rest.sort(key=lambda message: message["role"] != "tool")
    if not rules.shows_calls:
        turn = [_calls_as_text(reply, rules), *rest]
    elif must_split:
        turn = _one_call_at_a_time(reply, rest)
    else:
        turn = [reply, *rest]
    if rules.shows_calls and reply["content"] and not rules.shows_content_with_calls:
        turn[:1] = _move_content(turn[0], rules)
    return turn if rules.shows_results else [_result_as_user(message) for message in turn]


def _may_precede_result(role: str, rules: TurnRules) -> bool:
    return role == "tool" or _role_in_place("call", role, rules) is not None


def _role_in_place(place: str, role: str, rules: TurnRules) -> str | None:
    if (place, role) in rules.in_place:
        return role
    return "system" if role == "developer" and (place, "system") in rules.in_place else None


def _result_as_user(message: Json) -> Json:
    return {"role": "user", "content": message["content"]} if message["role"] == "tool" else message


def _calls_as_text(reply: Json, rules: TurnRules) -> Json:
    lines = [json.dumps(call["function"], ensure_ascii=False) for call in reply["tool_calls"]]
    if rules.asks_for_call_tags:
        lines = [f"<tool_call>\n{line}\n</tool_call>" for line in lines]
    rest = {key: value for key, value in reply.items() if key != "tool_calls"}
    return rest | {"content": join(reply["content"], "\n".join(lines))}


def _one_call_at_a_time(reply: Json, rest: list[Json]) -> list[Json]:
    """Each result follows its own call, since such templates name a result by the last call."""
    unanswered, results, others = list(reply["tool_calls"]), {}, []
    for message in rest:
        if message["role"] == "tool" and (call := take_call(unanswered, message)):
            results[id(call)] = message
        else:
            others.append(message)
    turn: list[Json] = []
    for call in reply["tool_calls"]:
        turn.append((_BLANK_REPLY if turn else reply) | {"tool_calls": [call]})
        if id(call) in results:
            turn.append(results[id(call)])
    return turn + others


def _move_content(reply: Json, rules: TurnRules) -> list[Json]:
    """For a template that shows no content beside a call."""
    if rules.shows_reasoning_with_calls:
        reasoning = join(reply.get("reasoning_content", ""), reply["content"])
        return [reply | {"content": "", "reasoning_content": reasoning, "thinking": reasoning}]
    if rules.takes_replies_around_call:
        return [_BLANK_REPLY | {"content": reply["content"]}, reply | {"content": ""}]
    return [reply]


def _place_instructions(messages: list[Json], rules: TurnRules) -> list[Json]:
    """For those that come after the chat has begun."""
    placed: list[Json] = []
    place = "user"
    for message in messages:
        role = message["role"]
        if role not in _INSTRUCTIONS:
            place = "call" if "tool_calls" in message else "tool" if role == "function" else role
            placed.append(message)
        elif shown_as := _role_in_place(place, role, rules):
            placed.append(message | {"role": shown_as})
        elif place in ("user", "tool"):
            placed[-1] = _merge(placed[-1], message)
        else:
            place = "user"
            placed.append(message | {"role": "user"})
    return placed


def _alternate(messages: list[Json], rules: TurnRules) -> list[Json]:
    """Joins neighbours of one role, or puts a blank turn between, where the template demands it."""
    chat: list[Json] = []
    before = ""  # the last message's role, or `call`
    has_replied = False  # without a call, since the user last spoke
    for message in messages:
        role = "call" if "tool_calls" in message else message["role"]
        if role == "user":
            # Mistral's templates count the replies, and not the calls, between two users.
            lacks_reply = not has_replied or rules.takes_replies_around_call
            has_replied = False
            if before == "user" and not rules.takes_two_users:
                message = _merge(chat.pop(), message)
            elif lacks_reply and before in rules.needs_reply_after:
                chat.append(_BLANK_REPLY)
        elif role in ("assistant", "call"):
            may_follow = (
                rules.takes_reply_before_call if role == "call" else rules.takes_two_assistants
            )
            if not chat and not rules.takes_assistant_first:
                chat.append(_BLANK_USER)
            elif before == "assistant" and not may_follow:
                has_replied = False
                while chat and chat[-1]["role"] == "assistant":
                    message = _merge(chat.pop(), message)
            elif before == "call" and not rules.takes_reply_after_call:
                chat.append(_BLANK_USER)
            elif role == "assistant" and has_replied and before != "assistant":
                chat += [] if rules.takes_replies_around_call else [_BLANK_USER]
            has_replied = rules.shows_calls and (has_replied or role == "assistant")
        chat.append(message)
        before = role
    return chat


def _open(opening: list[Json], chat: list[Json], rules: TurnRules) -> list[Json]:
    """Puts the first instructions before the chat."""
    users = [index for index, message in enumerate(chat) if message["role"] == "user"]
    if not users and not rules.takes_no_user:
        chat, users = [_BLANK_USER, *chat], [0]
    if not opening:
        return chat
    roles = tuple(message["role"] for message in opening[:LONGEST_OPENING])
    is_kept = not (chat and users) or chat[-1]["role"] in (
        *rules.keeps_opening_after,
        *_INSTRUCTIONS,
    )
    if is_kept and roles in rules.openings and _knows_all(opening, rules):
        return opening + chat
    if is_kept and ("system",) * len(roles) in rules.openings:
        return [message | {"role": "system"} for message in opening] + chat
    whole = opening[0]
    for message in opening[1:]:
        whole = _merge(whole, message)
    if ("system",) in rules.openings:
        if is_kept or chat[-1]["role"] == "function":
            return [whole | {"role": "system"}, *chat]
        # Such a template writes them into the last user's message, if that one ends the chat.
        index = users[-1] if "user" in rules.keeps_opening_after else users[0]
    elif chat and chat[0]["role"] == "user":
        index = 0
    else:
        return [whole | {"role": "user"}, *chat]
    user = chat[index] | {"content": join(whole["content"], chat[index]["content"])}
    return [*chat[:index], user, *chat[index + 1 :]]


def _knows_all(opening: list[Json], rules: TurnRules) -> bool:
    return all((message["role"],) in rules.openings for message in opening[LONGEST_OPENING:])


def _merge(first: Json, second: Json) -> Json:
    merged = second | first
    for key in ("content", "reasoning_content", "thinking"):
        if key in first and key in second:
            merged[key] = join(first[key], second[key])
    if "tool_calls" in first and "tool_calls" in second:
        merged["tool_calls"] = first["tool_calls"] + second["tool_calls"]
    return merged
