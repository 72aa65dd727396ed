"""The routes that list, add and remove workers."""

import asyncio
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Literal

from aiohttp import web
from pydantic import Field, TypeAdapter, ValidationError

from tokenway.api.http.bodies import json_response, read_body
from tokenway.api.warnings import warning_headers
from tokenway.fleet.member import Member, worker_id
from tokenway.fleet.registry import Registry
from tokenway.peers import silent_process
from tokenway.peers.messages import Method
from tokenway.peers.registry_sync import RegistrySync
from tokenway_pipeline.base.errors import FieldError, TokenwayError
from tokenway_pipeline.fleet import Role
from tokenway_pipeline.preparation.schemas import Body, Count
from tokenway_pipeline.traffic import Traffic

# Trainers list the workers before they abort, so a frozen peer must not hold the list up for long.
_PEERS_SECONDS = 1.0


class WorkerSpec(Body):
    url: str
    worker_type: Literal["regular", "prefill", "decode"] = "regular"
    bootstrap_port: Annotated[Count, Field(ge=1, le=65535)] | None = None
    api_key: str | None = None


class WorkerRoutes:
    def __init__(
        self, registry: Registry, sync: RegistrySync, traffic: Traffic, startup_timeout: float
    ) -> None:
        self._registry = registry
        self._sync = sync
        self._startup_timeout = startup_timeout
        self._traffic = traffic
        sync.peers.rpc.register(Method.MOVE_REQUESTS, self._move_requests)
        sync.peers.rpc.register(Method.LIST_DRAINING, self._own_draining)

    async def list(self, _: web.Request) -> web.Response:
        """Trainers send their calls to all of `workers`, so the draining ones stand apart."""
        draining, late = await self.draining()
        workers = [describe_worker(member) for member in self._registry.members]
        listed = {"workers": workers, "total": len(workers), "draining": draining}
        return json_response(listed | self._unconfirmed(late))

    async def list_urls(self, _: web.Request) -> web.Response:
        return json_response({"urls": [member.worker.url for member in self._registry.members]})

    async def get(self, request: web.Request) -> web.Response:
        id_or_url = request.match_info["id"].rstrip("/")
        if not self._registry.find(id_or_url):
            for row in (await self.draining())[0]:
                if row["id"] == worker_id(id_or_url):
                    return json_response(row)
        return json_response(describe_worker(self._find(id_or_url)))

    async def draining(self) -> tuple[Sequence[dict[str, Any]], set[str]]:
        """The removed workers on which any peer has requests, and the peers that did not say."""
        theirs, late = await self._sync.peers.rpc.call_within(_PEERS_SECONDS, Method.LIST_DRAINING)
        merged: dict[str, dict[str, Any]] = {}
        for rows in (await self._own_draining(), *theirs.values()):
            for row in rows:
                merged.setdefault(row["id"], row | {"load": 0})["load"] += row["load"]
        return [row for row in merged.values() if not self._registry.find(row["url"])], late

    async def _own_draining(self) -> Sequence[dict[str, Any]]:
        """Peers send each other the result, so its keys keep their names."""
        removed = {"is_draining": True, "is_healthy": False, "problem": "it was removed"}
        return [
            describe_worker(member) | removed | {"load": member.local_load}
            for member in self._registry.removed
            if member.local_load
        ]

    async def add(self, request: web.Request) -> web.Response:
        spec, headers = await read_body(request, WorkerSpec)
        if spec.api_key:
            self._sync.drop_if_key_is_lost(spec.url)
        was_known = self._registry.find(spec.url) is not None
        try:
            role = Role(spec.worker_type)
            member = self._registry.add(spec.url, role, spec.bootstrap_port, spec.api_key)
        except ValueError as error:
            raise FieldError("url", str(error)) from None
        # Shielded, or a client that hangs up would leave the worker with this process alone.
        await asyncio.shield(self._admit(member, spec, was_known))
        warnings = [f"worker_type: {member.role_mismatch}"] if member.role_mismatch else []
        if was_known and spec.api_key:
            warnings.append("api_key: ignored for a known worker; to change it, remove that first")
        if warnings:
            headers = warning_headers(request.path, [*warnings, *headers.values()])
        added = {**describe_worker(member), "worker_id": member.id}
        return json_response(added | self._unconfirmed(), headers=headers)

    async def delete(self, request: web.Request) -> web.Response:
        return await self._remove(request.match_info["id"], request)

    async def delete_by_url(self, request: web.Request) -> web.Response:
        spec, _ = await read_body(request, WorkerSpec)
        return await self._remove(spec.url, request)

    async def _remove(self, id_or_url: str, request: web.Request) -> web.Response:
        if _is_forced(request):
            # Shielded, or a client that hangs up would leave some peers' requests where they are.
            return await asyncio.shield(self._remove_by_force(id_or_url.rstrip("/")))
        member = self._find(id_or_url)
        await self._sync.remove(member)
        removed = {"status": "removed", "id": member.id, "url": member.worker.url}
        return json_response(removed | self._unconfirmed())

    def _unconfirmed(self, late: Iterable[str] = ()) -> dict[str, Any]:
        """They take up a change when they are heard again."""
        silent = sorted({*self._sync.peers.bus.silent, *late})
        return {"failed": [*map(silent_process, silent)]} if silent else {}

    async def _remove_by_force(self, id_or_url: str) -> web.Response:
        """If it was removed before, only the peers that still wait for it know it."""
        member = self._registry.find(id_or_url)
        if member:
            await self._sync.remove(member)
        own = await self._move_requests(id_or_url)
        theirs = await self._sync.peers.rpc.call(Method.MOVE_REQUESTS, id_or_url)
        answers = [answer for answer in (own, *theirs.values()) if answer]
        if not (member or answers):
            raise _unknown(id_or_url)
        named = {"id": member.id, "url": member.worker.url} if member else answers[0]
        moved = sum(answer["moved"] for answer in answers)
        return json_response({"status": "removed", **named, "moved": moved})

    async def _move_requests(self, id_or_url: str) -> dict[str, Any] | None:
        """Peers send each other the result, so its keys keep their names."""
        if not (members := self._registry.find_removed(id_or_url)):
            return None
        removed = {member.worker.health for member in members}
        running = list(self._traffic.running.items())
        moved = {ticket for attempt, ticket in running if attempt.leave(removed)}
        return {"id": members[0].id, "url": members[0].worker.url, "moved": len(moved)}

    def _find(self, id_or_url: str) -> Member:
        member = self._registry.find(id_or_url.rstrip("/"))
        if member is None:
            raise _unknown(id_or_url)
        return member

    async def _admit(self, member: Member, spec: WorkerSpec, was_known: bool) -> None:
        if not await self._sync.becomes_routable(spec.url, self._startup_timeout):
            if not was_known:
                self._registry.remove(member)
            message = f"{spec.url} is not routable: {member.problem}"
            raise TokenwayError(503, message, param="url", code="worker_not_routable")
        await self._sync.share(member, None if was_known else spec.api_key, self._startup_timeout)


def _is_forced(request: web.Request) -> bool:
    try:
        return TypeAdapter(bool).validate_python(request.query.get("force", False))
    except ValidationError:
        raise FieldError("force", "must be true or false") from None


def _unknown(id_or_url: str) -> TokenwayError:
    return TokenwayError(404, f"no worker has the id or URL {id_or_url[:200]!r}")


def describe_worker(member: Member) -> dict[str, Any]:
    worker = member.worker
    ejected = "ejected after failed requests, until a trial succeeds"
    behind = member.awaited_version and f"it lacks weight version {member.awaited_version!r}"
    return {
        "id": member.id,
        "url": worker.url,
        "http_url": member.http_address and str(member.http_address),
        "worker_type": worker.role,
        "protocol": member.connection.protocol,
        "is_healthy": worker.healthy,
        "is_draining": False,
        "load": member.load,
        "model_id": member.pool_name,
        "weight_version": worker.profile.weight_version,
        "bootstrap_port": worker.profile.bootstrap_port,
        "problem": member.problem or (behind if worker.healthy else ejected),
    }
