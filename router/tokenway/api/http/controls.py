"""The routes with which a trainer aborts, pauses, flushes and watches the fleet."""

import asyncio
from typing import Literal

from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from tokenway.api.http.bodies import json_response, read_body
from tokenway.fleet.broadcast import ask_all, join_metrics
from tokenway.fleet.registry import Registry
from tokenway.peers import Peers
from tokenway.peers.traffic_control import TrafficControl
from tokenway_pipeline.base.errors import FieldError
from tokenway_pipeline.preparation.schemas import Body
from tokenway_pipeline.run import Pipeline


class AbortBody(Body):
    rid: str = ""
    abort_all: bool = False
    prefix: Literal[False] = False  # The workers know a request by another id than the client's.


class PauseBody(Body):
    # What becomes of the requests that are running.
    mode: Literal["abort", "wait", "in_place"] = "abort"


class ControlRoutes:
    def __init__(self, registry: Registry, pipeline: Pipeline, peers: Peers) -> None:
        self._registry = registry
        self._control = TrafficControl(registry, pipeline, peers)

    async def abort(self, request: web.Request) -> web.Response:
        body, headers = await read_body(request, AbortBody)
        return json_response({"aborted": await self.abort_some(body)}, headers=headers)

    async def abort_some(self, body: AbortBody) -> int:
        """For both doors. Gives the number of requests."""
        if not body.abort_all and not body.rid:
            raise FieldError("rid", "give the request's id, or abort_all")
        control = self._control
        return sum(await (control.abort_all() if body.abort_all else control.abort(body.rid)))

    async def pause(self, request: web.Request) -> web.Response:
        body, headers = await read_body(request, PauseBody)
        await self._control.pause(body.mode)
        return json_response({"status": "paused"}, headers=headers)

    async def resume(self, _: web.Request) -> web.Response:
        failures = await self._control.resume()
        members = self._registry.members
        versions = {member.worker.url: member.worker.profile.weight_version for member in members}
        return json_response({"status": "running", "weight_versions": versions, "failed": failures})

    async def flush_cache(self, _: web.Request) -> web.Response:
        flushed, failures = await ask_all(self._registry.members, lambda m: m.adapter.flush_cache())
        await self._control.forget_prefixes()
        body = {
            "status": "failed" if failures else "success",
            "workers_flushed": len(flushed),
            "total_workers": len(flushed) + len(failures),
            "failed": failures,
        }
        return json_response(body, 502 if failures else 200)

    async def loads(self, _: web.Request) -> web.Response:
        members = self._registry.members
        loads, failures = await ask_all(members, lambda member: member.adapter.loads())
        workers = [
            {
                "worker": member.worker.url,
                "worker_type": member.worker.role,
                "load": _tokens_in_use(loads[member]) if member in loads else -1,
                "in_flight": member.load,
                "ranks": loads.get(member),
            }
            for member in members
        ]
        return json_response({"workers": workers, "failed": failures})

    async def engine_metrics(self, _: web.Request) -> web.Response:
        members = self._registry.members
        pages, _failures = await ask_all(members, lambda m: m.adapter.metrics(), only_alive=True)
        by_url = {member.worker.url: page for member, page in pages.items()}
        body = await asyncio.to_thread(join_metrics, by_url)
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})


def _tokens_in_use(ranks: list[dict[str, object]]) -> int:
    counts = (rank.get("num_used_tokens") for rank in ranks)
    return sum(count for count in counts if isinstance(count, int))
