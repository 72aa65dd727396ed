"""Sends work to a router over HTTP."""

from benchmark.bodies import path_and_body
from benchmark.errors import BenchmarkError
from benchmark.exchange import Ask, Recording, Reply, Target
from benchmark.http_client import HttpClient, unframe
from benchmark.replies import read_reply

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
