"""The routes that describe the router and its fleet."""

import time
from typing import Any

from aiohttp import web

from tokenway.api.responses import json_response
from tokenway.fleet.member import Member
from tokenway.fleet.registry import Registry
from tokenway_pipeline.errors import NoWorkerError
from tokenway_pipeline.fleet import Pool
from tokenway_pipeline.preparation import find_pool


class StatusRoutes:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._started = int(time.time())

    async def alive(self, _: web.Request) -> web.Response:
        return json_response({"status": "alive"})

    async def readiness(self, _: web.Request) -> web.Response:
        members, ready = self._registry.members, self._registry.is_ready()
        body = {
            "status": "ready" if ready else "not ready",
            "healthy_workers": sum(member.worker.healthy for member in members),
            "total_workers": len(members),
        }
        return json_response(body, 200 if ready else 503)

    async def models(self, _: web.Request) -> web.Response:
        cards = [self._card(pool) for pool in self._registry.pools.values()]
        return json_response({"object": "list", "data": cards})

    async def model(self, request: web.Request) -> web.Response:
        name = request.match_info["name"].rstrip("/")
        return json_response(self._card(find_pool(self._registry.pools, name)))

    async def model_info(self, request: web.Request) -> web.Response:
        pool = find_pool(self._registry.pools, request.query.get("model"))
        members = [member for member in self._registry.members if member.worker in pool.workers]
        description = max(members, key=lambda member: member.worker.healthy).description
        if description is None:
            raise NoWorkerError("no worker is ready")
        model = pool.model
        return json_response(
            {
                "model_path": description.model_path,
                "tokenizer_path": description.tokenizer_path,
                "served_model_name": model.name,
                "is_generation": description.is_generation,
                "weight_version": description.profile.weight_version,
                "max_context_length": model.context_length,
                "max_req_input_len": model.max_prompt_length,
                "vocab_size": model.vocab_size,
                "eos_token_ids": sorted(model.eos_ids),
                "default_sampling_params": model.sampling_defaults,
            }
        )

    async def workers(self, _: web.Request) -> web.Response:
        workers = [describe_member(member) for member in self._registry.members]
        return json_response({"workers": workers, "total": len(workers)})

    def _card(self, pool: Pool) -> dict[str, Any]:
        return {
            "id": pool.model.name,
            "object": "model",
            "created": self._started,
            "owned_by": "tokenway",
            "max_model_len": pool.model.context_length,
        }


def describe_member(member: Member) -> dict[str, Any]:
    worker = member.worker
    return {
        "id": worker.id,
        "url": worker.url,
        "worker_type": worker.role,
        "is_healthy": worker.healthy,
        "load": worker.load,
        "model_id": member.description and member.description.model_name,
        "weight_version": worker.profile.weight_version,
        "bootstrap_port": worker.profile.bootstrap_port,
        "problem": member.problem,
    }
