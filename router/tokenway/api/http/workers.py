"""The routes that list, add and remove workers."""

import asyncio
from typing import Annotated, Any, Literal

from aiohttp import web
from pydantic import Field

from tokenway.api.http.bodies import json_response, read_body
from tokenway.api.warnings import warning_headers
from tokenway.fleet.member import Member
from tokenway.fleet.registry import Registry
from tokenway.peers.registry_sync import RegistrySync
from tokenway_pipeline.base.errors import FieldError, TokenwayError
from tokenway_pipeline.fleet import Role
from tokenway_pipeline.preparation.schemas import Body, Count


class WorkerSpec(Body):
    url: str
    worker_type: Literal["regular", "prefill", "decode"] = "regular"
    bootstrap_port: Annotated[Count, Field(ge=1, le=65535)] | None = None
    api_key: str | None = None


class WorkerRoutes:
    def __init__(self, registry: Registry, sync: RegistrySync, startup_timeout: float) -> None:
        self._registry = registry
        self._sync = sync
        self._startup_timeout = startup_timeout

    async def list(self, _: web.Request) -> web.Response:
        workers = [describe_worker(member) for member in self._registry.members]
        return json_response({"workers": workers, "total": len(workers)})

    async def list_urls(self, _: web.Request) -> web.Response:
        return json_response({"urls": [member.worker.url for member in self._registry.members]})

    async def get(self, request: web.Request) -> web.Response:
        return json_response(describe_worker(self._find(request.match_info["id"])))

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
        return json_response({**describe_worker(member), "worker_id": member.id}, headers=headers)

    async def delete(self, request: web.Request) -> web.Response:
        return await self._remove(request.match_info["id"])

    async def delete_by_url(self, request: web.Request) -> web.Response:
        spec, _ = await read_body(request, WorkerSpec)
        return await self._remove(spec.url)

    async def _remove(self, id_or_url: str) -> web.Response:
        member = self._find(id_or_url)
        await self._sync.remove(member)
        return json_response({"status": "removed", "id": member.id, "url": member.worker.url})

    def _find(self, id_or_url: str) -> Member:
        member = self._registry.find(id_or_url.rstrip("/"))
        if member is None:
            raise TokenwayError(404, f"no worker has the id or URL {id_or_url[:200]!r}")
        return member

    async def _admit(self, member: Member, spec: WorkerSpec, was_known: bool) -> None:
        if not await self._sync.becomes_routable(spec.url, self._startup_timeout):
            if not was_known:
                self._registry.remove(member)
            message = f"{spec.url} is not routable: {member.problem}"
            raise TokenwayError(503, message, param="url", code="worker_not_routable")
        await self._sync.share(member, None if was_known else spec.api_key, self._startup_timeout)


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
        "load": member.load,
        "model_id": member.pool_name,
        "weight_version": worker.profile.weight_version,
        "bootstrap_port": worker.profile.bootstrap_port,
        "problem": member.problem or (behind if worker.healthy else ejected),
    }
