"""Who may call which route."""

import hashlib
import hmac
import ipaddress
import logging
from collections.abc import Mapping

from aiohttp import web
from aiohttp.typedefs import Handler

from tokenway.config import RouterConfig
from tokenway_pipeline.base.errors import TokenwayError

logger = logging.getLogger(__name__)


def guarded(handler: Handler, key: str | None) -> Handler:
    if not key:
        return handler

    async def check_then_handle(request: web.Request) -> web.StreamResponse:
        check_key(request.headers, key)
        return await handler(request)

    return check_then_handle


def check_key(headers: Mapping[str, str], key: str) -> None:
    scheme, _, token = headers.get("Authorization", "").partition(" ")
    given = token if scheme.lower() == "bearer" else headers.get("X-Api-Key", "")
    # Digests are compared, so that not even the key's length shows in the time taken.
    if not hmac.compare_digest(_digest(given.strip()), _digest(key)):
        message = "this route needs its key, as `Authorization: Bearer KEY`"
        if given:
            message = "this is not the route's key; the admin routes can have one of their own"
        raise TokenwayError(401, message, code="invalid_api_key")


def warn_if_exposed(config: RouterConfig) -> None:
    try:
        is_loopback = ipaddress.ip_address(config.host.strip("[]")).is_loopback
    except ValueError:
        is_loopback = config.host == "localhost"
    if not is_loopback and not (config.admin_api_key or config.api_key):
        logger.warning(
            "THE ADMIN ROUTES ARE OPEN on %s: anyone who can reach this port can make the router "
            "call any URL, and send prompts there. Set --admin-api-key.",
            config.host,
        )


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="surrogateescape")).digest()
