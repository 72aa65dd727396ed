"""A worker that serves SGLang's HTTP routes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tokenway.backends.adapter import Description, positive, sampling_defaults, sampling_values
from tokenway.backends.http.channel import HttpChannel, listed_loras
from tokenway.backends.sglang import settings
from tokenway.backends.sglang.http_call import GenerateCall
from tokenway_pipeline.base.errors import WorkerError
from tokenway_pipeline.fleet import Profile
from tokenway_pipeline.fleet.features import Feature
from tokenway_pipeline.ports.engine import EngineCall, EngineListener, EngineRequest, RequestKind
from tokenway_pipeline.ports.engine_http import RelayListener, RelayRequest

# Whether its build and flags allow a trainer's outputs shows only in its replies.
_FEATURES = frozenset(
    {Feature.ENGINE_HTTP, Feature.SGLANG_HTTP, Feature.SGLANG_OR_VLLM_HTTP, Feature.SINGLE_HTTP}
    | {Feature.SGLANG, Feature.SEED, Feature.LORA_PATH, Feature.CACHE_KEYS}
    | {Feature.ROUTED_EXPERTS, Feature.INDEXER_TOPK, Feature.SAMPLING_MASK}
    | {Feature.HIDDEN_STATES, Feature.OUTPUT_STORE}
)


class SglangHttpAdapter:
    def __init__(self, channel: HttpChannel) -> None:
        self._channel = channel
        self._is_cumulative = True
        self._context_length: int | None = None
        self._being_aborted: set[str] = set()

    async def is_spoken(self) -> bool:
        return True

    def relay(self, request: RelayRequest, listener: RelayListener) -> EngineCall:
        return self._channel.relay(request, listener, self._send_aborts)

    def generate(self, request: EngineRequest, listener: EngineListener) -> EngineCall:
        return GenerateCall(
            request, listener, self.relay, self._context_length, is_cumulative=self._is_cumulative
        )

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
        self._is_cumulative = not args.get("incremental_streaming_output")
        self._context_length = settings.context_length(args, max_prompt, None)
        is_generation = args.get("is_generation") is not False
        uses_files = args.get("sampling_defaults") != "openai"
        return Description(
            model_name=str(args.get("served_model_name") or path or await self._listed_model()),
            model_path=path,
            tokenizer_path=str(args.get("tokenizer_path") or path),
            is_generation=is_generation,
            vocab_size=None,
            sampling_defaults={RequestKind.NATIVE: _preferred_sampling(args)},
            chat_defaults_in_files=settings.MODEL_DEFAULTS if uses_files else (),
            role=settings.role(args),
            profile=Profile(
                features=_FEATURES | _tokenizer_features(args) | settings.priority_features(args),
                # Any server that is not recognized is taken for SGLang, and has no path to give.
                takes_samples=is_generation and bool(path),
                pairing="sglang http",
                weight_version=version,
                takes_stops=settings.takes_stops(args),
                context_length=self._context_length,
                max_prompt_length=max_prompt,
                bootstrap_port=positive(args.get("disaggregation_bootstrap_port")),
                dp_size=settings.dp_ranks(args),
                cache_tokens=settings.cache_tokens(args),
                prefill_batch=positive(args.get("chunked_prefill_size")),
                max_running=settings.max_running(args),
                highest_priority_first=settings.highest_priority_first(args),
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
        """An abort is repeated until its request ends, and must not pile up at a slow worker."""
        due = [engine_id for engine_id in engine_ids if engine_id not in self._being_aborted]

        async def abort_each() -> None:
            try:
                for engine_id in due:
                    await self._channel.call("POST", "/abort_request", json={"rid": engine_id})
            finally:
                self._being_aborted.difference_update(due)

        if due:
            self._being_aborted.update(due)
            self._channel.unawaited.start(abort_each())

    async def _loras(self) -> dict[str, str]:
        return listed_loras(await self._channel.first_answer("/v1/models"))

    async def _listed_model(self) -> str:
        match await self._channel.first_answer("/v1/models"):
            case {"data": [{"id": str(name)}, *_]}:
                return name
        return ""


def _tokenizer_features(args: dict[str, Any]) -> set[Feature]:
    if args.get("skip_tokenizer_init"):
        return set()
    images = {Feature.IMAGES} if args.get("has_image_understanding") else set()
    return {Feature.CONSTRAINT, Feature.MIN_TOKENS, *settings.grammar_features(args), *images}


def _preferred_sampling(args: dict[str, Any]) -> dict[str, float]:
    """--preferred-sampling-params, as the operator's JSON or already parsed."""
    given = args.get("preferred_sampling_params") or {}
    return sampling_values(given) if isinstance(given, dict) else sampling_defaults(str(given))


def _is_same_model(known: Description, info: dict[str, Any]) -> bool:
    names = {"model_path": known.model_path, "served_model_name": known.model_name}
    return all(info.get(field) in (None, "", name) for field, name in names.items())
