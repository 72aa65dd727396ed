"""A worker that serves SGLang's HTTP routes."""

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import aiohttp

from tokenway.backends import sglang_settings as settings
from tokenway.backends.adapter import Description
from tokenway.backends.background import BackgroundCalls
from tokenway.backends.sglang_http.call import RelayCall, connection_error
from tokenway.backends.sglang_http.headers import for_worker
from tokenway.backends.transports.endpoint import Endpoint
from tokenway_pipeline.engine import EngineCall
from tokenway_pipeline.engine_http import RelayListener, RelayRequest
from tokenway_pipeline.errors import WorkerError
from tokenway_pipeline.features import Feature
from tokenway_pipeline.fleet import Profile

_CONTROL_SECONDS = 30.0
# The engine closes an idle connection after 5 s. A request sent just then would be lost.
_IDLE_SECONDS = 4.0


class SglangHttpAdapter:
    def __init__(self, endpoint: Endpoint, health_path: str, *, passes_credentials: bool) -> None:
        self._endpoint = endpoint
        self._tls = endpoint.tls.context() if endpoint.tls else True
        self._health_path = health_path
        self._passes_credentials = passes_credentials and not endpoint.metadata
        self._aborts = BackgroundCalls()

    def relay(self, request: RelayRequest, listener: RelayListener) -> EngineCall:
        headers = for_worker(request.headers, with_credentials=self._passes_credentials)
        return RelayCall(self._session, request, headers, listener, self._send_aborts)

    def abort_one(self, engine_id: str) -> None:
        self._send_aborts([engine_id])

    async def abort_all(self) -> None:
        # The samples of a request with `n` above 1 run under ids that only the engine knows.
        await self._call("POST", "/abort_request", json={"abort_all": True})

    async def describe(self, known: Description | None) -> Description:
        info = await self._first_answer("/model_info", "/get_model_info")
        version = info.get("weight_version")
        version = None if version is None else str(version)
        if known is not None:  # The server's settings take a trip to its scheduler.
            return replace(known, profile=replace(known.profile, weight_version=version))
        args = await self._first_answer("/server_info", "/get_server_info") | info
        path = str(args.get("model_path") or "")
        max_prompt = settings.positive(args.get("max_req_input_len"))
        return Description(
            model_name=str(args.get("served_model_name") or path or await self._listed_model()),
            model_path=path,
            tokenizer_path=str(args.get("tokenizer_path") or path),
            is_generation=args.get("is_generation") is not False,
            vocab_size=None,
            sampling_defaults={},
            role=settings.role(args),
            profile=Profile(
                # Whether this build has the output store shows only in its replies.
                features=frozenset(Feature),
                weight_version=version,
                context_length=settings.context_length(args, max_prompt, None),
                max_prompt_length=max_prompt,
                bootstrap_port=settings.positive(args.get("disaggregation_bootstrap_port")),
                dp_size=settings.positive(args.get("dp_size")) or 1,
                cache_tokens=settings.cache_tokens(args),
                prefill_batch=settings.positive(args.get("chunked_prefill_size")),
            ),
        )

    async def check_health(self, timeout: float) -> None:
        await self._call("GET", self._health_path, timeout)

    async def flush_cache(self) -> None:
        await self._call("POST", "/flush_cache")

    async def loads(self) -> list[dict[str, Any]]:
        loads = (await self._first_answer("/v1/loads")).get("loads")
        if not isinstance(loads, list):
            raise WorkerError(404, "the worker has no /v1/loads")
        return [load for load in loads if isinstance(load, dict)]

    async def metrics(self) -> str:
        return (await self._call("GET", "/metrics", follow=True)).decode(errors="replace")

    async def close(self) -> None:
        await self._aborts.finish()
        await self._session.close()

    @cached_property
    def _session(self) -> aiohttp.ClientSession:
        endpoint = self._endpoint
        return aiohttp.ClientSession(
            f"{'https' if endpoint.tls else 'http'}://{endpoint.authority}",
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_IDLE_SECONDS, ssl=self._tls),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=endpoint.connect_timeout),
            cookie_jar=aiohttp.DummyCookieJar(),
            headers=endpoint.metadata,
            skip_auto_headers=["Accept-Encoding"],
        )

    def _send_aborts(self, engine_ids: Sequence[str]) -> None:
        async def abort_each() -> None:
            for engine_id in engine_ids:
                await self._call("POST", "/abort_request", json={"rid": engine_id})

        if engine_ids:
            self._aborts.start(abort_each())

    async def _listed_model(self) -> str:
        match await self._first_answer("/v1/models"):
            case {"data": [{"id": str(name)}, *_]}:
                return name
        return ""

    async def _first_answer(self, *paths: str) -> dict[str, Any]:
        """Routes were renamed between versions. Empty where the worker has none of them."""
        for path in paths:
            try:
                answer = json.loads(await self._call("GET", path))
            except WorkerError as error:
                if error.status not in (404, 405):
                    raise
            except ValueError:
                continue
            else:
                return answer if isinstance(answer, dict) else {}
        return {}

    async def _call(
        self,
        method: str,
        path: str,
        timeout: float = _CONTROL_SECONDS,
        *,
        json: object = None,
        follow: bool = False,
    ) -> bytes:
        limit = aiohttp.ClientTimeout(total=timeout, sock_connect=self._endpoint.connect_timeout)
        try:
            async with self._session.request(
                method, path, json=json, timeout=limit, allow_redirects=False
            ) as response:
                body = await response.read()
        except (aiohttp.ClientError, OSError) as error:
            raise connection_error(error) from None
        if follow and response.status == 307:  # To the same path with a slash, never elsewhere.
            return await self._call(method, path + "/", timeout)
        if response.status >= 300:
            raise WorkerError(response.status, f"{method} {path} gave status {response.status}")
        return body
