"""The connections to one HTTP worker, whichever server it turns out to be."""

import json
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import aiohttp

from tokenway.backends.address import Endpoint
from tokenway.backends.background import BackgroundCalls
from tokenway.backends.http.call import RelayCall, connection_error, for_worker
from tokenway_pipeline.base.errors import WorkerError
from tokenway_pipeline.ports.engine_http import RelayListener, RelayRequest

_CONTROL_SECONDS = 30.0
# The engines close an idle connection after 5 s. A request sent just then would be lost.
_IDLE_SECONDS = 4.0


class HttpChannel:
    def __init__(self, endpoint: Endpoint, health_path: str, *, passes_credentials: bool) -> None:
        self.health_path = health_path
        self._has_answered = False
        self.unawaited = BackgroundCalls()
        self.endpoint = endpoint
        self._tls = endpoint.tls.context() if endpoint.tls else True
        self._passes_credentials = passes_credentials and not endpoint.metadata

    def relay(
        self,
        request: RelayRequest,
        listener: RelayListener,
        send_aborts: Callable[[Sequence[str]], None] | None,
    ) -> RelayCall:
        headers = for_worker(request.headers, with_credentials=self._passes_credentials)
        return RelayCall(self._session, request, headers, listener, send_aborts)

    async def first_answer(self, *paths: str) -> dict[str, Any]:
        """Routes were renamed between versions. Empty where the worker has none of them."""
        for path in paths:
            try:
                answer = json.loads(await self.call("GET", path))
            except WorkerError as error:
                if error.status not in (404, 405):
                    raise
            except ValueError:
                continue
            else:
                return answer if isinstance(answer, dict) else {}
        return {}

    async def metrics(self) -> str:
        return (await self.call("GET", "/metrics", follow=True)).decode(errors="replace")

    async def call(
        self,
        method: str,
        path: str,
        timeout: float = _CONTROL_SECONDS,
        *,
        json: object = None,
        follow: bool = False,
    ) -> bytes:
        status, body = await self.exchange(method, path, timeout, json=json)
        if follow and status == 307:  # To the same path with a slash, never elsewhere.
            return await self.call(method, path + "/", timeout)
        if status >= 300:
            raise WorkerError(status, f"{method} {path} gave status {status}")
        return body

    async def exchange(
        self, method: str, path: str, timeout: float, *, json: object = None
    ) -> tuple[int, bytes]:
        """Gives the status and the body. A POST is one of the engine's controls."""
        key = self.endpoint.admin_key if method == "POST" else None
        headers = {"authorization": f"Bearer {key}"} if key else None
        limit = aiohttp.ClientTimeout(total=timeout, sock_connect=self.endpoint.connect_timeout)
        try:
            async with self._session.request(
                method, path, json=json, headers=headers, timeout=limit, allow_redirects=False
            ) as response:
                body = await response.read()
        except (aiohttp.ClientError, OSError) as error:
            failure = connection_error(error)
            was_reached = not isinstance(error, aiohttp.ClientConnectorError | TimeoutError)
            if was_reached and not self._has_answered:
                hint = "a gRPC worker needs grpc://, and one with TLS https://"
                failure = WorkerError(failure.status, f"{failure}; {hint}")
            raise failure from None
        self._has_answered = True
        return response.status, body

    async def close(self) -> None:
        await self.unawaited.finish()
        await self._session.close()

    @cached_property
    def _session(self) -> aiohttp.ClientSession:
        endpoint = self.endpoint
        return aiohttp.ClientSession(
            f"{'https' if endpoint.tls else 'http'}://{endpoint.authority}",
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_IDLE_SECONDS, ssl=self._tls),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=endpoint.connect_timeout),
            cookie_jar=aiohttp.DummyCookieJar(),
            headers=endpoint.metadata,
            skip_auto_headers=["Accept-Encoding"],
        )


def listed_loras(answer: Mapping[str, Any]) -> dict[str, str]:
    """SGLang and vLLM list an adapter as a model with a parent. Requests call it by that name."""
    cards = answer.get("data")
    return {
        card["id"]: card["id"]
        for card in (cards if isinstance(cards, list) else ())
        if isinstance(card, dict) and isinstance(card.get("id"), str) and card.get("parent")
    }
