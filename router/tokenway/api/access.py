"""Who a request belongs to, and who may call which route."""

import hmac
import ipaddress
import logging
from collections.abc import Awaitable, Mapping
from functools import partial
from typing import Protocol

from aiohttp import web
from aiohttp.typedefs import Handler
from msgspec.structs import replace

from tokenway.config import RouterConfig
from tokenway.config.access import TENANT_HEADER
from tokenway.config.options import ConfigError
from tokenway.config.tenants import TenantList, key_digest
from tokenway_pipeline.base.errors import TokenwayError
from tokenway_pipeline.base.tenants import DEFAULT_TENANT, NAME, NAME_RULE, Tenant

logger = logging.getLogger(__name__)


class Tenants:
    """The tenants as they are now. Whether clients need keys is settled at the start."""

    def __init__(self, config: RouterConfig, first: TenantList) -> None:
        self.current = first
        self._header = config.tenant_header_name if config.trust_tenant_header else None
        self._admin_key = config.admin_api_key or config.api_key
        self.need_keys = bool(self.current.by_digest or (config.tenants_file and not self._header))
        self.are_told_apart = self.need_keys or config.trust_tenant_header
        self.guard_admin = self.need_keys or bool(self._admin_key)

    @property
    def known(self) -> Mapping[str, Tenant]:
        """By name. Every request's tenant has one of these names."""
        return self.current.by_name

    def replace(self, tenants: TenantList) -> None:
        """Requests that have begun keep the tenant that they had."""
        if tenants.by_digest and not self.need_keys:
            raise ConfigError("--tenants-file: a router that began without keys needs a restart")
        self.current = tenants

    def identify(self, headers: Mapping[str, str]) -> Tenant:
        if self.need_keys:
            # Only digests are compared, so the time taken says nothing of a key.
            key = _key_in(headers)
            if tenant := self.current.by_digest.get(key_digest(key)):
                return tenant
            raise _wrong_key(key, "this is not one of the clients' keys")
        name = headers.get(self._header, "").strip() if self._header else ""
        if tenant := self.named(name or DEFAULT_TENANT.name):
            return tenant
        raise TokenwayError(400, f"{self._header}: {NAME_RULE}", code="invalid_tenant")

    def named(self, name: str) -> Tenant | None:
        """None if no request can be its."""
        if tenant := self.known.get(name):
            return tenant
        if self._header and not self.need_keys and NAME.fullmatch(name):
            return replace(self.known[DEFAULT_TENANT.name], unlisted_name=name)
        return None

    def check_admin(self, headers: Mapping[str, str]) -> None:
        if self._admin_key:
            key = _key_in(headers)
            if not hmac.compare_digest(key_digest(key), key_digest(self._admin_key)):
                raise _wrong_key(key, "this is not the key of the admin routes")
        elif self.need_keys:
            raise TokenwayError(403, _ADMIN_CLOSED, code="admin_routes_closed")


_ADMIN_CLOSED = "the admin routes are closed, because tenants have keys; set --admin-api-key"


class TenantHandler(Protocol):
    def __call__(
        self, request: web.Request, /, tenant: Tenant
    ) -> Awaitable[web.StreamResponse]: ...


def for_tenants(handler: TenantHandler, tenants: Tenants) -> Handler:
    if not tenants.are_told_apart:
        return partial(handler, tenant=DEFAULT_TENANT)

    async def identify_then_handle(request: web.Request) -> web.StreamResponse:
        return await handler(request, tenants.identify(request.headers))

    return identify_then_handle


def for_admin(handler: Handler, tenants: Tenants) -> Handler:
    async def check_then_handle(request: web.Request) -> web.StreamResponse:
        tenants.check_admin(request.headers)
        return await handler(request)

    return check_then_handle


def _key_in(headers: Mapping[str, str]) -> str:
    scheme, _, token = headers.get("Authorization", "").partition(" ")
    return (token if scheme.lower() == "bearer" else headers.get("X-Api-Key", "")).strip()


def _wrong_key(key: str, cause: str) -> TokenwayError:
    message = cause if key else "this route needs its key, as `Authorization: Bearer KEY`"
    return TokenwayError(401, message, code="invalid_api_key")


def warn_of_access(config: RouterConfig, tenants: Tenants) -> None:
    try:
        is_loopback = ipaddress.ip_address(config.host.strip("[]")).is_loopback
    except ValueError:
        is_loopback = config.host == "localhost"
    if not is_loopback and not tenants.guard_admin:
        logger.warning(
            "THE ADMIN ROUTES ARE OPEN on %s: anyone who can reach this port can make the router "
            "call any URL, and send prompts there. Set --admin-api-key.",
            config.host,
        )
    if not config.trust_tenant_header and config.tenant_header_name != TENANT_HEADER:
        logger.warning("--tenant-header-name has no effect without --trust-tenant-header")
    if not tenants.need_keys:
        return
    if not (config.admin_api_key or config.api_key):
        logger.warning(_ADMIN_CLOSED)
    if config.trust_tenant_header:
        logger.warning("--trust-tenant-header has no effect: clients have keys, which name them")
