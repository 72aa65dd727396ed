"""Sends a streamed chat in another API's words, and reads the reply back into chat's."""

from typing import Any

import msgspec

from lib.benchmark.exchange import Ask, Content, Recording, Reply
from lib.benchmark.targets.http_client import unframe
from lib.benchmark.targets.replies import timed_events
from lib.benchmark.targets.router import RouterTarget
from lib.harness.servers import MODEL_NAME


class ResponsesTarget(RouterTarget):
    def encode(self, ask: Ask) -> bytes:
        # Nothing is stored, as with Codex.
        body = _body(input=ask.messages, max_output_tokens=ask.output_tokens, store=False)
        return self._http.frame("/v1/responses", body, {})

    def decode(self, ask: Ask, recording: Recording) -> Reply:
        events = _events(recording)
        texts = [(at, e["delta"]) for at, e in events if e["type"] == "response.output_text.delta"]
        response = events[-1][1]["response"]
        reason = (response["incomplete_details"] or {"reason": response["status"]})["reason"]
        usage = response["usage"]
        return _reply(texts, usage["input_tokens"], usage["output_tokens"], reason)


class MessagesTarget(RouterTarget):
    def encode(self, ask: Ask) -> bytes:
        body = _body(messages=ask.messages, max_tokens=ask.output_tokens)
        return self._http.frame("/v1/messages", body, {})

    def decode(self, ask: Ask, recording: Recording) -> Reply:
        events = _events(recording)
        texts = [(at, e["delta"]["text"]) for at, e in events if e["type"] == "content_block_delta"]
        [ending] = [event for _, event in events if event["type"] == "message_delta"]
        usage = ending["usage"]
        prompt_tokens = usage["input_tokens"] + usage["cache_read_input_tokens"]
        return _reply(texts, prompt_tokens, usage["output_tokens"], ending["delta"]["stop_reason"])


# By the name of the run.
API_TARGETS: dict[str, type[RouterTarget]] = {
    "responses": ResponsesTarget,
    "messages": MessagesTarget,
}


def _body(**fields: object) -> bytes:
    return msgspec.json.encode({"model": MODEL_NAME, "stream": True, **fields})


def _events(recording: Recording) -> list[tuple[float, Any]]:
    events = timed_events(unframe(recording))
    return [(at, msgspec.json.decode(data)) for at, data in events if data != b"[DONE]"]


def _reply(texts: list[tuple[float, str]], prompt: int, output: int, reason: str) -> Reply:
    reason = "length" if reason in ("max_tokens", "max_output_tokens") else reason
    content = Content(prompt, output, reason, "".join(text for _, text in texts))
    return Reply(content, [at for at, _ in texts])
