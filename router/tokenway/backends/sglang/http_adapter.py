"""A worker that serves SGLang's HTTP routes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tokenway.backends.adapter import Description, positive
from tokenway.backends.http.channel import HttpChannel, listed_loras
from tokenway.backends.sglang import settings
from tokenway_pipeline.base.errors import WorkerError
from tokenway_pipeline.fleet import Profile
from tokenway_pipeline.fleet.features import Feature
from tokenway_pipeline.ports.engine import EngineCall
from tokenway_pipeline.ports.engine_http import RelayListener, RelayRequest


class SglangHttpAdapter:
    def __init__(self, channel: HttpChannel) -> None:
        self._channel = channel

    async def is_spoken(self) -> bool:
        return True

    def relay(self, request: RelayRequest, listener: RelayListener) -> EngineCall:
        return self._channel.relay(request, listener, self._send_aborts)

    def abort_one(self, engine_id: str) -> None:
        self._send_aborts([engine_id])

    async def abort_all(self) -> None:
        # The samples of a request with `n` above 1 run under ids that only the engine knows.
        await self._channel.call("POST", "/abort_request", json={"abort_all": True})

    async def describe(self, known: Description | None) -> Description:
        info = await self._channel.first_answer("/model_info", "/get_model_info")
        version = info.get("weight_version")
        version = None if version is None else str(version)
        # The server's settings take a trip to its scheduler.
        if known is not None and _is_same_model(known, info):
            loras = None if known.profile.loras is None else await self._loras()
            profile = replace(known.profile, weight_version=version, loras=loras)
            return replace(known, profile=profile)
        args = await self._channel.first_answer("/server_info", "/get_server_info") | info
        path = str(args.get("model_path") or "")
        max_prompt = positive(args.get("max_req_input_len"))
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
                features=frozenset(Feature) - {Feature.VLLM_HTTP, Feature.OPENAI_HTTP},
                pairing="sglang http",
                weight_version=version,
                context_length=settings.context_length(args, max_prompt, None),
                max_prompt_length=max_prompt,
                bootstrap_port=positive(args.get("disaggregation_bootstrap_port")),
                dp_size=settings.dp_ranks(args),
                cache_tokens=settings.cache_tokens(args),
                prefill_batch=positive(args.get("chunked_prefill_size")),
                loras=await self._loras() if settings.takes_loras(args) else None,
            ),
        )

    async def check_health(self, timeout: float) -> None:
        await self._channel.call("GET", self._channel.health_path, timeout)

    async def flush_cache(self) -> None:
        await self._channel.call("POST", "/flush_cache")

    async def loads(self) -> list[dict[str, Any]]:
        loads = (await self._channel.first_answer("/v1/loads")).get("loads")
        if not isinstance(loads, list):
            raise WorkerError(404, "the worker has no /v1/loads")
        return [load for load in loads if isinstance(load, dict)]

    async def metrics(self) -> str:
        return await self._channel.metrics()

    def _send_aborts(self, engine_ids: Sequence[str]) -> None:
        async def abort_each() -> None:
            for engine_id in engine_ids:
                await self._channel.call("POST", "/abort_request", json={"rid": engine_id})

        if engine_ids:
            self._channel.unawaited.start(abort_each())

    async def _loras(self) -> dict[str, str]:
        return listed_loras(await self._channel.first_answer("/v1/models"))

    async def _listed_model(self) -> str:
        match await self._channel.first_answer("/v1/models"):
            case {"data": [{"id": str(name)}, *_]}:
                return name
        return ""


def _is_same_model(known: Description, info: dict[str, Any]) -> bool:
    names = {"model_path": known.model_path, "served_model_name": known.model_name}
    return all(info.get(field) in (None, "", name) for field, name in names.items())
