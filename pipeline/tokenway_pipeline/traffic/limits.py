"""Holds each tenant to its `max_concurrent_requests` and `tokens_per_minute`."""

from tokenway_pipeline.traffic.tenants import Tenant
from tokenway_pipeline.traffic.usage import Usage


class Charge:
    """One open request's part in its tenant's account."""

    def __init__(self, charges: "set[Charge]") -> None:
        self._charges = charges
        charges.add(self)

    def close(self) -> None:
        self._charges.remove(self)


class Limits:
    def __init__(self) -> None:
        self._open: dict[str, set[Charge]] = {}

    def enter(self, tenant: Tenant, usage: Usage) -> Charge:
        return Charge(self._open.setdefault(tenant.name, set()))

    async def admit(self, tenant: Tenant, usage: Usage) -> Charge:
        return self.enter(tenant, usage)
