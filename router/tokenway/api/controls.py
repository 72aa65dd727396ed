"""The routes with which a trainer aborts, pauses, flushes and watches the fleet."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Literal, TypeVar

from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from tokenway.api.responses import json_response, read_body
from tokenway.fleet.engine_metrics import join_metrics
from tokenway.fleet.member import Member
from tokenway.fleet.registry import Registry
from tokenway_pipeline.errors import FieldError, WorkerError
from tokenway_pipeline.protocols.common import Body
from tokenway_pipeline.run import Pipeline

T = TypeVar("T")


class AbortBody(Body):
    rid: str = ""
    abort_all: bool = False
    prefix: Literal[False] = False  # The workers know a request by another id than the client's.


class PauseBody(Body):
    # What becomes of the requests that are running.
    mode: Literal["abort", "wait", "in_place"] = "abort"


class ControlRoutes:
    def __init__(self, registry: Registry, pipeline: Pipeline) -> None:
        self._registry = registry
        self._traffic = pipeline.traffic
        self._selector = pipeline.selector

    async def abort(self, request: web.Request) -> web.Response:
        body, headers = await read_body(request, AbortBody)
        return json_response({"aborted": await self.abort_some(body)}, headers=headers)

    async def abort_some(self, body: AbortBody) -> int:
        """For both doors. Gives the number of requests."""
        if not body.abort_all and not body.rid:
            raise FieldError("rid", "give the request's id, or abort_all")
        return await self._abort_all() if body.abort_all else self._traffic.abort(body.rid)

    async def pause(self, request: web.Request) -> web.Response:
        body, headers = await read_body(request, PauseBody)
        was_paused = self._traffic.paused
        self._traffic.pause()
        if body.mode == "abort" and not was_paused:
            await self._abort_all()
        while body.mode == "wait" and any(member.load for member in self._registry.members):
            await asyncio.sleep(0.02)
        return json_response({"status": "paused"}, headers=headers)

    async def resume(self, _: web.Request) -> web.Response:
        _described, failures = await self._ask_all(self._registry.describe, only_alive=True)
        self._selector.forget_prefixes()
        self._traffic.resume()
        members = self._registry.members
        versions = {member.worker.url: member.worker.profile.weight_version for member in members}
        return json_response({"status": "running", "weight_versions": versions, "failed": failures})

    async def flush_cache(self, _: web.Request) -> web.Response:
        flushed, failures = await self._ask_all(lambda member: member.adapter.flush_cache())
        self._selector.forget_prefixes()
        body = {
            "status": "failed" if failures else "success",
            "workers_flushed": len(flushed),
            "total_workers": len(flushed) + len(failures),
            "failed": failures,
        }
        return json_response(body, 502 if failures else 200)

    async def loads(self, _: web.Request) -> web.Response:
        members = self._registry.members
        loads, failures = await self._ask_all(lambda member: member.adapter.loads())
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
        pages, _failures = await self._ask_all(lambda m: m.adapter.metrics(), only_alive=True)
        by_url = {member.worker.url: page for member, page in pages.items()}
        body = await asyncio.to_thread(join_metrics, by_url)
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})

    async def _abort_all(self) -> int:
        tickets = self._traffic.abort_all()
        busy = [member for member in self._registry.members if member.load]
        await asyncio.gather(*(m.adapter.abort_all() for m in busy), return_exceptions=True)
        for ticket in tickets:
            await ticket.ended()
        return len(tickets)

    async def _ask_all(
        self, ask: Callable[[Member], Awaitable[T]], *, only_alive: bool = False
    ) -> tuple[dict[Member, T], list[dict[str, str]]]:
        answers: dict[Member, T] = {}
        failures = []

        async def ask_one(member: Member) -> None:
            try:
                answers[member] = await ask(member)
            except WorkerError as error:
                failures.append({"worker": member.worker.url, "error": error.message})

        members = self._registry.members
        asked = [m for m in members if m.worker.health.answers_probes or not only_alive]
        await asyncio.gather(*map(ask_one, asked))
        return answers, failures


def _tokens_in_use(ranks: list[dict[str, object]]) -> int:
    counts = (rank.get("num_used_tokens") for rank in ranks)
    return sum(count for count in counts if isinstance(count, int))
