"""Sends work to a router over HTTP. Each router gets the same bytes."""

from typing import Any

import msgspec

from lib.benchmark.exchange import Ask, Recording, Reply, Target
from lib.benchmark.targets.http_client import HttpClient, unframe
from lib.benchmark.targets.replies import read_reply
from lib.harness.processes import BenchmarkError
from lib.harness.servers import MODEL_NAME

_ROUTING_KEY = "X-SMG-Routing-Key"
_MOST_KEYS = 200


class RouterTarget:
    def __init__(self, port: int) -> None:
        self._http = HttpClient(port)
        self._headers_for_worker: dict[int | None, dict[str, str]] = {}

    async def aclose(self) -> None:
        self._http.close()

    async def find_routing_keys(self, weight_versions: list[str]) -> None:
        """Under consistent hashing, learns a key for each worker, which its version gives away."""
        for key in range(_MOST_KEYS):
            headers = {_ROUTING_KEY: str(key)}
            probe = self._http.frame(*path_and_body(Ask([1], output_tokens=1)), headers)
            reply = unframe(await self._http.send(probe)).body
            for worker, version in enumerate(weight_versions):
                if version.encode() in reply:
                    self._headers_for_worker[worker] = headers
            if len(self._headers_for_worker) == len(weight_versions):
                return
        raise BenchmarkError(f"{_MOST_KEYS} routing keys did not reach every worker")

    def encode(self, ask: Ask) -> bytes:
        return self._http.frame(*path_and_body(ask), self._headers_for_worker.get(ask.worker, {}))

    async def send(self, ask: Ask, request: bytes) -> Recording:
        return await self._http.send(request)

    def decode(self, ask: Ask, recording: Recording) -> Reply:
        return read_reply(ask, unframe(recording))


class FloorTarget(RouterTarget):
    """The floor prepares nothing, so it is handed the worker's own request."""

    def __init__(self, port: int, direct: Target) -> None:
        super().__init__(port)
        self._direct = direct

    def encode(self, ask: Ask) -> bytes:
        return self._http.frame("/", self._direct.encode(ask), {})


def path_and_body(ask: Ask) -> tuple[str, bytes]:
    path = "/v1/chat/completions" if ask.is_chat else "/generate"
    body = _chat_body(ask) if ask.is_chat else _generate_body(ask)
    return path, msgspec.json.encode({"model": MODEL_NAME, "stream": ask.stream, **body})


def _chat_body(ask: Ask) -> dict[str, Any]:
    body: dict[str, Any] = {
        "messages": ask.messages,
        "max_tokens": ask.output_tokens,
    }
    if ask.stop:
        body["stop"] = [ask.stop]
    if ask.tools:
        body["tools"] = ask.tools
    if ask.logprobs:
        body |= {"logprobs": True, "top_logprobs": ask.top_logprobs}
    if ask.stream:
        body["stream_options"] = {"include_usage": True}
    return body


def _generate_body(ask: Ask) -> dict[str, Any]:
    return {
        "input_ids": ask.prompt,
        "sampling_params": {"max_new_tokens": ask.output_tokens},
        "return_logprob": ask.logprobs,
        **({"return_routed_experts": True} if ask.routed_experts else {}),
    }
