"""Finds the recorded turn that a request's history ends with.

Clients change what they echo: they drop reasoning, turn null into "", add keys, renumber calls and
write arguments anew. So each message is reduced to what it says, and a digest runs over those.
Turns are stored with their digests, so how these are made is part of the stored format.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec
import pydantic_core
from xxhash import xxh3_128, xxh3_128_digest

from tokenway_pipeline.base.errors import FieldError
from tokenway_pipeline.base.json import encode
from tokenway_pipeline.preparation.messages import reasoning_field
from tokenway_pipeline.sessions.records import Call, Reason, Root, Said, Turn
from tokenway_pipeline.sessions.tree import Session

Json = Mapping[str, Any]

_UNSAID_KEYS = frozenset({"role", "content", "tool_call_id", "cache_control"})
_sorted_json = msgspec.json.Encoder(order="sorted").encode
# JavaScript reads 1.0, and writes 1.
_read_json = msgspec.json.Decoder(
    float_hook=lambda text: int(number) if (number := float(text)).is_integer() else number
).decode


def digest_of(value: object) -> bytes:
    return xxh3_128_digest(_sorted_json(value))


class Echo(NamedTuple):
    """One of the assistant's messages in a request."""

    position: int
    asked: bytes  # the digest of the messages before it
    digest: bytes


class History:
    def __init__(self, messages: Sequence[Any], *, is_prefilled: bool) -> None:
        """A prefill is the start of the reply, and so no part of the history."""
        self._messages = messages
        self._prefill: Json = messages[-1] if is_prefilled and messages else {}
        self._running = running = xxh3_128()
        self.echoes: list[Echo] = []
        calls: list[object] = []
        for position, message in enumerate(messages[:-1] if is_prefilled else messages):
            if message["role"] == "assistant":
                asked, calls = running.digest(), _call_ids(message)
                running.update(_reply_gist(message, position))
                self.echoes.append(Echo(position, asked, running.digest()))
            else:
                running.update(_gist(message, position, calls))
        self.asked = running.digest()

    def answered(self, content: str, reasoning: str, calls: Sequence[tuple[Call, str]]) -> Said:
        """For the reply to this history. Each call comes with its arguments."""
        prefill = self._prefill
        if prefill:
            content = _text(prefill.get("content"), len(self._messages) - 1) + content
        functions = [{"function": {"name": c.name, "arguments": text}} for c, text in calls]
        running = self._running.copy()
        running.update(_reply_gist({"content": content, "tool_calls": functions}, 0))
        thought = _digest_of_thought(_thought(prefill) + reasoning)
        return Said(running.digest(), thought, [call for call, _ in calls])

    def last_turn(self, session: Session) -> Turn | None:
        """The turn that the assistant's last message echoes, behind the same history."""
        if not self.echoes:
            return None
        found = session.by_reply.get(self.echoes[-1].digest, ())
        fits = [(fit, n, t) for n, t in enumerate(found) if (fit := self._fit(session, t)) >= 0]
        # Of replies that the client cannot tell apart, it has most likely read the last.
        return max(fits)[2] if fits else None

    def why_unknown(self, session: Session) -> Root:
        """For a history that ends with no recorded turn."""
        if not self.echoes:
            return Root(Reason.NEW_CONVERSATION if session.turns else Reason.FIRST)
        known = [n for n, echo in enumerate(self.echoes) if echo.digest in session.by_reply]
        if not session.turns:
            return Root(Reason.FIRST)
        if known and known[-1] == len(self.echoes) - 1:
            return Root(Reason.REPLY_CHANGED, "a reply's reasoning is not what the model wrote")
        changed = self.echoes[known[-1] + 1 if known else 0]
        follows = session.by_reply[self.echoes[known[-1]].digest][-1].id if known else None
        if changed.asked in session.by_request:
            detail = f"message {changed.position} is not what the model wrote"
            return Root(Reason.REPLY_CHANGED, detail, follows)
        detail = f"no turn was asked for with the messages before message {changed.position}"
        return Root(Reason.HISTORY_CHANGED, detail, follows)

    def _fit(self, session: Session, turn: Turn) -> int:
        """How many thoughts and ids on its path are echoed too. Negative if a thought differs."""
        fit = 0
        for earlier, echo in zip(session.path(turn)[::-1], self.echoes[::-1], strict=False):
            message = self._messages[echo.position]
            if thought := _digest_of_thought(_thought(message)):
                if thought != earlier.said.reasoning:
                    return -1
                fit += 1
            fit += _call_ids(message) == [call.id for call in earlier.said.calls]
        return fit


def _gist(message: Json, position: int, calls: list[object]) -> bytes:
    role, answers = message["role"], message.get("tool_call_id")
    others = {k: v for k, v in message.items() if k not in _UNSAID_KEYS and v}
    if role == "tool":
        others.pop("name", None)
        answers = calls.index(answers) if answers in calls else answers
    text = _text(message.get("content"), position).encode()  # Most of a body, so it is not escaped.
    return _sorted_json((role, answers, others, xxh3_128_digest(text)))


def _reply_gist(message: Json, position: int) -> bytes:
    content = _text(message.get("content"), position) or message.get("refusal") or ""
    functions = [call["function"] for call in message.get("tool_calls") or ()]
    calls = [(function["name"], _arguments(function.get("arguments"))) for function in functions]
    return _sorted_json(("assistant", str(content).strip(), calls))


def _text(content: str | list[Json] | None, position: int) -> str:
    if not isinstance(content, list):
        return content or ""
    texts = []
    for index, part in enumerate(content):
        match part:
            case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
                texts.append(text)
            case {"type": str(kind)} if kind != "text":
                field = f"messages[{position}].content[{index}].{kind[:40]}"
                cause = "a session takes only text, since only the worker knows the ids of the rest"
                raise FieldError(field, cause, code="unsupported_parameter")
            case _:
                field = f"messages[{position}].content[{index}]"
                raise FieldError(field, 'must be like {"type": "text", "text": "…"}')
    return "\n".join(texts)


def _arguments(given: str | Json | None) -> bytes:
    """A digest of their values, however they are written."""
    text = (given.strip() if isinstance(given, str) else encode(given or {})) or "{}"
    with suppress(ValueError, RecursionError):
        return digest_of(_read_json(text) or {})
    with suppress(ValueError):  # Of a call that was cut off, clients keep the whole values.
        return digest_of(_read_json(encode(pydantic_core.from_json(text, allow_partial=True))))
    return digest_of(text)


def _call_ids(message: Json) -> list[object]:
    return [call.get("id") for call in message.get("tool_calls") or ()]


def _thought(message: Any) -> str:
    thought = message[name] if (name := reasoning_field(message)) else None
    return thought if isinstance(thought, str) else ""


def _digest_of_thought(text: str) -> bytes:
    """Clients join a reply's several thoughts with whitespace of their own."""
    letters = text.encode().translate(None, b" \t\r\n")
    return xxh3_128_digest(letters) if letters else b""
