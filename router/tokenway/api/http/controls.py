"""The routes with which a trainer aborts, pauses, updates, flushes and watches the fleet."""

import asyncio
from collections.abc import Mapping
from typing import Annotated, Any

from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from pydantic import BeforeValidator, Field

from tokenway.api.http.bodies import json_response, read_body
from tokenway.fleet.broadcast import ask_all, join_metrics
from tokenway.fleet.engine_calls import call_engine
from tokenway.fleet.member import Member
from tokenway.fleet.registry import EVERY_MODEL, Registry
from tokenway.peers import Peers
from tokenway.peers.traffic_control import Action, Outcome, PauseMode, TrafficControl
from tokenway_pipeline.base.errors import FieldError, NoWorkerError
from tokenway_pipeline.preparation.schemas import Body
from tokenway_pipeline.run import Pipeline

ENGINE_CALLS = {
    "/update_weights_from_disk": "Have every worker load new weights",
    "/release_memory_occupation": "Have every worker free its GPU memory",
    "/resume_memory_occupation": "Have every worker take its GPU memory back",
}


def _as_text(value: object) -> object:
    """A trainer's version is often its step's number, and a query's digits are read as one."""
    return str(value) if type(value) is int else value


Text = Annotated[str, BeforeValidator(_as_text)]
Seconds = Annotated[float, Field(gt=0, le=86_400)]


class AbortBody(Body):
    rid: Text = ""
    rid_prefix: Text = ""
    prefix: bool = False  # whether `rid` is one
    abort_all: bool = False
    timeout: Seconds | None = None


class PauseBody(Body):
    mode: PauseMode = "abort"  # what becomes of the requests that are running
    timeout: Seconds | None = None


class ContinueBody(Body):
    INERT_FIELDS = frozenset({"torch_empty_cache"})  # for an engine that was paused itself

    weight_version: Annotated[Text, Field(min_length=1, max_length=1024)] | None = None
    model: Text | None = None


class EngineCallBody(Body):
    """Every other field goes to the engines as it is."""

    model: Text | None = None
    timeout: Seconds = 600


class ControlRoutes:
    def __init__(self, registry: Registry, pipeline: Pipeline, peers: Peers) -> None:
        self._registry = registry
        self._peers = peers
        self._control = TrafficControl(registry, pipeline, peers)

    async def abort(self, request: web.Request) -> web.Response:
        body, headers = await read_body(request, AbortBody)
        outcome = await self.abort_some(body)
        return await self._answer({"aborted": outcome.aborted}, outcome, headers)

    async def abort_some(self, body: AbortBody) -> Outcome:
        """For both doors."""
        if body.rid and body.rid_prefix:
            raise FieldError("rid_prefix", "cannot be given together with rid")
        if not (body.abort_all or body.rid or body.rid_prefix):
            raise FieldError("rid", "give the request's id, or rid_prefix, or abort_all")
        action: Action = "abort_prefix" if body.rid_prefix or body.prefix else "abort_id"
        action = "abort_all" if body.abort_all else action
        return await self._control.interrupt(action, body.rid or body.rid_prefix, body.timeout)

    async def pause(self, request: web.Request) -> web.Response:
        body, headers = await read_body(request, PauseBody)
        outcome = await self._control.pause(body.mode, body.timeout)
        counts = {"aborted": outcome.aborted, "retracted": outcome.retracted}
        return await self._answer({"status": "paused", **counts}, outcome, headers)

    async def is_unconfirmed(self, outcome: Outcome) -> bool:
        """Without its store, a replica answers for itself alone."""
        own = self._peers.bus.router
        if any(failure.get("process", own).startswith(own) for failure in outcome.failed):
            return True
        return bool(outcome.failed) and not await self._peers.is_cut_off()

    async def _answer(
        self, body: dict[str, Any], outcome: Outcome, headers: Mapping[str, str]
    ) -> web.Response:
        body |= {"failed": outcome.failed} if outcome.failed else {}
        return json_response(body, 504 if await self.is_unconfirmed(outcome) else 200, headers)

    async def resume(self, request: web.Request) -> web.Response:
        body, headers = await read_body(request, ContinueBody)
        required = {}
        if body.weight_version is not None or body.model is not None:
            model = self._model_of(body.model)
            earlier = self._peers.state.weight_versions if body.model else {}
            required = {name: earlier[name] for name in earlier if name not in (model, EVERY_MODEL)}
            required |= {model: body.weight_version} if body.weight_version else {}
        failures = await self._control.resume(required)
        members = self._registry.members
        failures += [
            {"worker": m.worker.url, "error": "it reports no weight version, and gets requests"}
            for m in members
            if {m.pool_name, EVERY_MODEL} & required.keys() and m.description
            if m.worker.profile.weight_version is None
        ]
        answer = {
            "status": "running",
            "weight_versions": {m.worker.url: m.worker.profile.weight_version for m in members},
            "behind": [m.worker.url for m in members if m.awaited_version is not None],
            "failed": failures,
        }
        return json_response(answer, headers=headers)

    async def call_engines(self, path: str, request: web.Request) -> web.Response:
        body, _ = await read_body(request, EngineCallBody, reviews_extras=False)
        model, fields = self._model_of(body.model), dict(body.model_extra or {})
        members = [m for m in self._registry.members if model in (EVERY_MODEL, m.pool_name)]
        if not members:
            raise NoWorkerError("no worker is registered")
        updates = path == "/update_weights_from_disk"
        if updates and not fields.get("model_path"):
            raise FieldError("model_path", "is required")
        if version := _as_text(fields.get("weight_version")):
            fields["weight_version"] = version
        # Shielded, or a client that hangs up would leave the workers with different weights.
        answer = await asyncio.shield(self._call_engines(members, path, fields, body.timeout))
        state = self._peers.state
        # The workers would otherwise be behind, for having newer weights than were required.
        if updates and answer["results"] and isinstance(version, str) and not state.paused:
            names = {EVERY_MODEL, *(member.pool_name or EVERY_MODEL for member in members)}
            if moved := dict.fromkeys(names & state.weight_versions.keys(), version):
                await self._control.resume(state.weight_versions | moved)
        return json_response(answer, 200 if answer["success"] else 502)

    async def _call_engines(
        self, members: list[Member], path: str, fields: dict[str, Any], seconds: float
    ) -> dict[str, Any]:
        results, failures = await ask_all(
            members, lambda member: call_engine(member, path, fields, seconds), seconds
        )
        await asyncio.gather(self._control.forget_prefixes(), self._control.read_versions())
        return {
            "success": not failures,
            "results": {member.worker.url: result for member, result in results.items()},
            "failed": failures,
        }

    def _model_of(self, name: str | None) -> str:
        """Weights belong to one model, so among several it must be named."""
        pools = self._registry.pools
        served = ", ".join(map(repr, pools))
        if name is None and len(pools) > 1:
            raise FieldError("model", f"is required, since several are served: {served}")
        if name is None or name in pools:
            return name or EVERY_MODEL
        if (meant := self._registry.catalog.model_aliases.get(name, name)) in pools:
            return meant
        raise FieldError("model", f"{name[:200]!r} is not among those served: {served}")

    async def flush_cache(self, _: web.Request) -> web.Response:
        flushed, failures = await ask_all(self._registry.members, lambda m: m.adapter.flush_cache())
        body = {
            "status": "failed" if failures else "success",
            "workers_flushed": len(flushed),
            "total_workers": len(flushed) + len(failures),
            "failed": failures + await self._control.forget_prefixes(),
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
