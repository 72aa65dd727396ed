"""The routes of RL sessions: a trainer's, and those under which an agent finds its APIs."""

import asyncio
from collections.abc import Sequence
from typing import Any, Literal

from aiohttp import web

from tokenway.api.access import TenantHandler, Tenants
from tokenway.api.exchanges import InferenceRoute
from tokenway.api.http.bodies import json_response, read_body, read_bytes
from tokenway.api.http.controls import AbortBody, ControlRoutes
from tokenway.api.http.exchange import HttpExchange
from tokenway.api.http.wire import WriteBatch
from tokenway.api.warnings import warning_headers
from tokenway_pipeline.base.errors import FieldError, TokenwayError
from tokenway_pipeline.base.tenants import Tenant
from tokenway_pipeline.dialects.dialect import Dialect
from tokenway_pipeline.fleet import LiveFleet, Pool
from tokenway_pipeline.preparation.allowed_models import AllowedModels
from tokenway_pipeline.preparation.audit import Audit
from tokenway_pipeline.preparation.bodies import as_utf8, parse_object, validate
from tokenway_pipeline.preparation.pools import (
    find_pool,
    lora_in_model,
    resolve_alias,
    warn_of_stand_in,
)
from tokenway_pipeline.preparation.schemas import Body
from tokenway_pipeline.sessions import Sessions
from tokenway_pipeline.sessions.miles import SamplesBody, as_samples
from tokenway_pipeline.sessions.options import SessionOptions
from tokenway_pipeline.sessions.trajectories import (
    as_json,
    as_safetensors,
    read_trajectories,
    summarize,
)
from tokenway_pipeline.sessions.turns import SessionDialect, turn_alias

SESSION = "/sessions/{session_id}"
AGENT_PATHS = (
    "/v1/chat/completions",
    "/v1/responses",
    "/v1/messages",
    "/v1/messages/count_tokens",
    "/v1/tokenize",
)
_FORMATS = {
    "json": (as_json, "application/json"),
    "safetensors": (as_safetensors, "application/octet-stream"),
}


class TrajectoriesQuery(Body):
    format: Literal["json", "safetensors"] = "json"


class SessionRoutes:
    def __init__(
        self,
        sessions: Sessions,
        fleet: LiveFleet,
        controls: ControlRoutes,
        tenants: Tenants,
        defaults: dict[str, Any],
    ) -> None:
        self.sessions = sessions
        self._fleet = fleet
        self._controls = controls
        self._tenants = tenants
        self._defaults = defaults

    async def create(self, request: web.Request) -> web.Response:
        content, audit, catalog = as_utf8(await read_bytes(request)), Audit(), self._fleet.catalog
        fields = parse_object(content) if content.strip() else {}
        unset = {name: value for name, value in self._defaults.items() if fields.get(name) is None}
        # The session keeps its model, should the alias be given to another.
        if meant := resolve_alias(catalog, fields.get("model")):
            fields["model"] = meant
        options = validate(SessionOptions, fields | unset)
        audit.review_extras(options)
        pools, failures = options.pools(catalog), []
        if options.tenant:
            pools = self._open_to(options.tenant, pools, options.model)
        for pool in pools:
            try:
                await self._fleet.load_model(pool)
            except TokenwayError as error:
                failures.append(error)
        if len(failures) == len(pools):
            raise failures[0]
        options.check(pools, audit)
        stand_in = warn_of_stand_in(catalog, options.model, pools[0])
        warnings = [*filter(None, [stand_in]), *audit.warning_texts()]
        header = await self.sessions.create(options)
        base_url = f"{request.scheme}://{request.host}/sessions/{header.id}/v1"
        created = {"session_id": header.id, "base_url": base_url, "expires_at": header.expires}
        return json_response(created, headers=warning_headers(request.path, warnings))

    def _open_to(self, name: str, pools: Sequence[Pool], model: str | None) -> Sequence[Pool]:
        if (tenant := self._tenants.named(name)) is None:
            raise FieldError("tenant", f"{name[:80]!r} is not one of this router's tenants")
        allowed = AllowedModels(tenant, self._fleet.catalog)
        pools = list(filter(allowed.reaches, pools))
        if not pools or (
            model and not allowed.allows(pools[0], lora_in_model(model, pools[0], guesses=True))
        ):
            raise allowed.refusal(model)
        return pools

    async def list(self, _: web.Request) -> web.Response:
        listed = [
            {"session_id": one.id, "created_at": one.created, "expires_at": one.expires}
            for one in await self.sessions.open_sessions()
        ]
        return json_response({"sessions": listed})

    async def get(self, request: web.Request) -> web.Response:
        return json_response(summarize(await self.sessions.load(_id_in(request))))

    async def trajectories(self, request: web.Request) -> web.Response:
        query, warnings = await read_body(request, TrajectoriesQuery)
        write, media_type = _FORMATS[query.format]
        session = await self.sessions.snapshot(_id_in(request))
        rows = await self.sessions.read_rows(session)
        body = await asyncio.to_thread(lambda: write(session, read_trajectories(session, rows)))
        return web.Response(body=body, content_type=media_type, headers=warnings)

    async def samples(self, request: web.Request) -> web.Response:
        asked, warnings = await read_body(request, SamplesBody)
        session = await self.sessions.snapshot(_id_in(request))
        rows = await self.sessions.read_rows(session)
        models = {
            name: await self._fleet.load_model(find_pool(self._fleet.catalog, name))
            for name in {turn.setup.model for turn in session.turns}
        }
        body = await asyncio.to_thread(as_samples, session, rows, models, asked)
        return web.Response(body=body, content_type="application/octet-stream", headers=warnings)

    async def delete(self, request: web.Request) -> web.Response:
        # Shielded, or a client that hangs up could leave a turn running for nobody.
        return json_response(await asyncio.shield(self._end(_id_in(request))))

    async def _end(self, session_id: str) -> dict[str, Any]:
        await self.sessions.delete(session_id)
        outcome = await self._controls.abort_some(AbortBody(rid=turn_alias(session_id)))
        return {"session_id": session_id, "deleted": True, "aborted_turns": outcome.aborted}

    def turn(self, api: Dialect[Any], inference: InferenceRoute) -> TenantHandler:
        batch = WriteBatch()

        async def handle(request: web.Request, tenant: Tenant) -> web.StreamResponse:
            dialect = SessionDialect(api, self.sessions, _id_in(request))
            return await inference.answer(HttpExchange(request, dialect, batch), tenant)

        return handle

    def within(self, handler: TenantHandler) -> TenantHandler:
        """For a route that answers as it does outside a session."""

        async def handle(request: web.Request, tenant: Tenant) -> web.StreamResponse:
            await self.sessions.load_for(tenant.owner, _id_in(request))
            return await handler(request, tenant)

        return handle


def _id_in(request: web.Request) -> str:
    return request.match_info["session_id"]
