"""A worker that serves OpenAI's routes, and none of SGLang's own."""

import re
from typing import Any

from tokenway.backends.adapter import Description, positive
from tokenway.backends.http.channel import HttpChannel, listed_loras
from tokenway_pipeline.base.errors import WorkerError
from tokenway_pipeline.fleet import Profile, Role
from tokenway_pipeline.fleet.features import Feature
from tokenway_pipeline.ports.engine import EngineCall
from tokenway_pipeline.ports.engine_http import RelayListener, RelayRequest

_FEATURES = frozenset({Feature.OPENAI_HTTP, Feature.ENGINE_HTTP, Feature.SINGLE_HTTP})
_VLLM_OWNERS = ("vllm", "vllm-frontend-rs")
_NO_SUCH_ROUTE = (404, 405, 501)
_GAUGES = {
    "num_running_reqs": "vllm:num_requests_running|llamacpp:requests_processing",
    "num_waiting_reqs": "vllm:num_requests_waiting|llamacpp:requests_deferred",
}
_REFUSED_FLUSH = re.compile(rb'"success"\s*:\s*false')


class OpenAIHttpAdapter:
    def __init__(self, channel: HttpChannel) -> None:
        self._channel = channel

    async def is_spoken(self) -> bool:
        cards = _base_models(await self._channel.first_answer("/v1/models"))
        if not cards or (owner := cards[0].get("owned_by")) == "sglang":
            return False
        if owner in (*_VLLM_OWNERS, "llamacpp"):
            return True
        # Another router in front of SGLang has its routes too.
        return "model_path" not in await self._channel.first_answer(
            "/model_info", "/get_model_info"
        )

    def relay(self, request: RelayRequest, listener: RelayListener) -> EngineCall:
        return self._channel.relay(request, listener, send_aborts=None)

    def abort_one(self, engine_id: str) -> None:
        """Never asked: a batch with an id for each prompt goes only to SGLang."""

    async def abort_all(self) -> None:
        """Each request's connection has been closed."""

    async def describe(self, known: Description | None) -> Description:
        listing = await self._channel.first_answer("/v1/models")
        if not (cards := _base_models(listing)):
            raise WorkerError(503, "GET /v1/models lists no model")
        card = cards[0]
        path, meta = str(card.get("root") or card["id"]), card.get("meta")
        context = card.get("max_model_len") or (isinstance(meta, dict) and meta.get("n_ctx"))
        is_vllm = card.get("owned_by") in _VLLM_OWNERS
        return Description(
            model_name=card["id"],
            model_path=path,
            tokenizer_path=path,
            is_generation=True,  # The list does not tell, so the worker refuses what it cannot do.
            vocab_size=None,
            sampling_defaults={},
            role=Role.REGULAR,
            profile=Profile(
                features=_FEATURES | {Feature.SGLANG_OR_VLLM_HTTP, Feature.VLLM_HTTP}
                if is_vllm
                else _FEATURES,
                context_length=positive(context),
                # vLLM does not say whether LoRA is on, and can find an adapter on demand.
                loras=listed_loras(listing) or ({} if is_vllm else None),
                model_names=tuple(card["id"] for card in cards),
            ),
        )

    async def check_health(self, timeout: float) -> None:
        try:
            await self._channel.call("GET", self._channel.health_path, timeout)
        except WorkerError as error:
            if error.status not in _NO_SUCH_ROUTE:  # Then its list of models is the sign of life.
                raise

    async def flush_cache(self) -> None:
        try:
            answer = await self._channel.call("POST", "/reset_prefix_cache")
        except WorkerError as error:
            if error.status not in _NO_SUCH_ROUTE:
                raise
            cause = "the worker has no /reset_prefix_cache; vLLM has with VLLM_SERVER_DEV_MODE=1"
            raise WorkerError(501, cause) from None
        if _REFUSED_FLUSH.search(answer):
            raise WorkerError(409, "the worker did not flush its cache")

    async def loads(self) -> list[dict[str, Any]]:
        """As one rank, since a request cannot name one."""
        page = await self.metrics()
        samples = {
            name: re.findall(rf"\n(?:{gauges})(?:{{.*}})? (\d+)", "\n" + page)
            for name, gauges in _GAUGES.items()
        }
        if not any(samples.values()):
            raise WorkerError(501, "the worker's /metrics has no count of requests that is known")
        return [{"dp_rank": 0} | {name: sum(map(int, found)) for name, found in samples.items()}]

    async def metrics(self) -> str:
        return await self._channel.metrics()


def _base_models(listing: dict[str, Any]) -> list[dict[str, Any]]:
    cards = listing.get("data")
    return [
        card
        for card in (cards if isinstance(cards, list) else ())
        if isinstance(card, dict) and isinstance(card.get("id"), str) and not card.get("parent")
    ]
