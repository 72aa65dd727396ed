"""The routes on which a worker describes itself."""

import time
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from tokenway_worker.api.http.replying import json_response
from tokenway_worker.core import description
from tokenway_worker.core.description import LoadMeter
from tokenway_worker.core.worker import Worker
from tokenway_worker.errors import RefusalError

_GAUGES = {
    "num_running_reqs": "num_running_reqs",
    "num_queue_reqs": "num_waiting_reqs",
    "num_used_tokens": "num_used_tokens",
    "max_total_num_tokens": "max_total_num_tokens",
    "token_usage": "token_usage",
    "gen_throughput": "gen_throughput",
    "cache_hit_rate": "cache_hit_rate",
}


class Reports(Collector):
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._load_meter = LoadMeter(worker)
        self._registry = CollectorRegistry()
        self._registry.register(self)

    def routes(self) -> list[web.RouteDef]:
        return [
            *(web.get(path, self._health) for path in ("/health", "/health_generate")),
            *(web.get(path, self._model_info) for path in ("/model_info", "/get_model_info")),
            *(web.get(path, self._server_info) for path in ("/server_info", "/get_server_info")),
            web.get("/v1/models", self._models),
            web.get("/v1/loads", self._loads),
            web.get("/metrics", self._metrics),
        ]

    def collect(self) -> Iterator[Metric]:
        worker, loads = self._worker, self._load_meter.read()
        model = {"model_name": description.names(worker)["served_model_name"]}
        for name, key in _GAUGES.items():
            gauge = Metric(f"sglang:{name}", f"The rank's {key.replace('_', ' ')}.", "gauge")
            for rank, load in enumerate(map(dict[str, Any], loads)):
                gauge.add_sample(gauge.name, model | {"dp_rank": str(rank)}, load[key])
            yield gauge
        counts = {
            "prompt": sum(totals.prompt for totals in worker.totals),
            "cached": sum(totals.cached for totals in worker.totals),
            "generation": worker.tokens_generated,
        }
        for kind, count in counts.items():
            counter = Metric(f"sglang:{kind}_tokens", f"The {kind} tokens so far.", "counter")
            counter.add_sample(f"{counter.name}_total", model, count)
            yield counter

    async def _health(self, _: web.Request) -> web.Response:
        return web.Response(status=200 if await self._worker.health.check() else 503)

    async def _model_info(self, _: web.Request) -> web.Response:
        senses = {"has_image_understanding": False, "has_audio_understanding": False}
        role = {"disaggregation_mode": self._worker.settings.disaggregation_mode}
        return json_response(description.model_facts(self._worker) | senses | role)

    async def _server_info(self, _: web.Request) -> web.Response:
        info = description.server_args(self._worker) | description.scheduler_info(self._worker)
        return json_response(info | {"version": description.VERSION})

    async def _models(self, _: web.Request) -> web.Response:
        name = description.names(self._worker)["served_model_name"]
        card = {
            "id": name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "sglang",  # Routers tell the engines apart by this.
            "root": name,
            "parent": None,
            "max_model_len": self._worker.engine.card.context_length,
        }
        loras = [
            card | {"id": lora, "root": path, "parent": name, "max_model_len": None}
            for lora, path in self._worker.engine.card.loras.items()
        ]
        return json_response({"object": "list", "data": [card, *loras]})

    async def _loads(self, request: web.Request) -> web.Response:
        rank = request.query.get("dp_rank")
        if rank is not None and not rank.isdecimal():
            raise RefusalError("dp_rank", "must be a rank's number")
        return json_response(
            {
                "timestamp": datetime.now(UTC).isoformat(),
                "version": description.VERSION,
                "process_start_time": self._worker.start_time,
                "loads": self._load_meter.read(None if rank is None else int(rank)),
            }
        )

    async def _metrics(self, _: web.Request) -> web.Response:
        body = generate_latest(self._registry)
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})
