"""Tells the caller of an admin route that other replicas may not have heard it."""

from aiohttp import web
from aiohttp.typedefs import Handler

from tokenway.api.warnings import WARNING_HEADER
from tokenway.peers import Peers

_WARNING = "the store of --state-url is away, so this reached no other replica"


def warning_if_cut_off(handler: Handler, peers: Peers) -> Handler:
    async def handle(request: web.Request) -> web.StreamResponse:
        response = await handler(request)
        if await peers.is_cut_off():
            earlier = response.headers.get(WARNING_HEADER)
            response.headers[WARNING_HEADER] = f"{earlier}; {_WARNING}" if earlier else _WARNING
        return response

    return handle
