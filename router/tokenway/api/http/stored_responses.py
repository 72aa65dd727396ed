"""The routes of the Responses API that need no worker."""

from typing import Annotated, ClassVar, Literal

from aiohttp import web
from pydantic import Field

from tokenway.api.http.bodies import json_response, read_body
from tokenway_pipeline.base.errors import FieldError
from tokenway_pipeline.base.tenants import Tenant
from tokenway_pipeline.dialects.responses.storing import ResponseStore
from tokenway_pipeline.preparation.schemas import Body


class _Query(Body):
    # All that was stored is always included.
    INERT_FIELDS: ClassVar[frozenset[str]] = frozenset(
        {"include", "include[]", "include_obfuscation"}
    )


class _ResponseQuery(_Query):
    stream: str = "false"


class _ItemsQuery(_Query):
    after: str | int | None = None
    limit: Annotated[int, Field(ge=1, le=100)] = 20
    order: Literal["asc", "desc"] = "desc"


class StoredResponseRoutes:
    def __init__(self, store: ResponseStore) -> None:
        self._store = store

    async def get(self, request: web.Request, tenant: Tenant) -> web.Response:
        query, warnings = await read_body(request, _ResponseQuery)
        if query.stream != "false":
            cause = "only a background response can be streamed again, and those are not supported"
            raise FieldError("stream", cause, code="unsupported_parameter")
        return json_response(
            await self._store.response(tenant, request.match_info["id"]), headers=warnings
        )

    async def delete(self, request: web.Request, tenant: Tenant) -> web.Response:
        await self._store.delete(tenant, response_id := request.match_info["id"])
        return json_response({"id": response_id, "object": "response.deleted", "deleted": True})

    async def input_items(self, request: web.Request, tenant: Tenant) -> web.Response:
        query, warnings = await read_body(request, _ItemsQuery)
        items = await self._store.input_items(tenant, request.match_info["id"])
        if query.order == "desc":
            items.reverse()
        if query.after is not None:
            ids = [item["id"] for item in items]
            if str(query.after) not in ids:
                raise FieldError("after", "is not the id of one of this response's input items")
            items = items[ids.index(str(query.after)) + 1 :]
        page = items[: query.limit]
        first, last = (page[0]["id"], page[-1]["id"]) if page else (None, None)
        listing = {"object": "list", "data": page, "first_id": first, "last_id": last}
        return json_response(listing | {"has_more": len(items) > len(page)}, headers=warnings)
