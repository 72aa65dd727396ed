"""A request's own `priority`, which means what it means to the pool's engine."""

from collections.abc import Sequence

from tokenway_pipeline.base.tenants import DEFAULT_TENANT, Tenant
from tokenway_pipeline.fleet import Pool, Worker
from tokenway_pipeline.fleet.features import Feature
from tokenway_pipeline.preparation.audit import Audit

FIELD = "priority"
_OPERATOR = (DEFAULT_TENANT.name, DEFAULT_TENANT.priority)
_ONLY_IN_THE_ROUTER = "orders the request only while it waits in the router, since "


def read_priority(value: object) -> int | None:
    """None for anything but a 64-bit whole number."""
    if type(value) is float and value.is_integer():
        value = int(value)
    return value if type(value) is int and -(2**63) <= value < 2**63 else None


def rank_of(value: object, pool: Pool) -> int:
    """The lowest goes first, and a request without a priority has 0."""
    priority = read_priority(value) or 0
    is_reversed = any(worker.profile.highest_priority_first for worker in pool.workers[:1])
    return -priority if is_reversed else priority


def may_pass_on(tenant: Tenant, audit: Audit) -> bool:
    """An engine compares the numbers of all tenants, so only the trusted ones may give it one."""
    if tenant.priority == "high" or (tenant.owner, tenant.priority) == _OPERATOR:
        return True
    audit.warn(FIELD, _ONLY_IN_THE_ROUTER + "the tenant's priority is not high")
    return False


def for_samples(
    value: object, tenant: Tenant, workers: Sequence[Worker], audit: Audit
) -> int | None:
    """What goes with token ids to the workers that take a priority."""
    if (priority := read_priority(value)) is None:
        audit.warn(FIELD, "ignored, since it is not a 64-bit whole number")
    elif not may_pass_on(tenant, audit):
        return None
    elif not all(Feature.PRIORITY in w.profile.features and not w.profile.embeds for w in workers):
        audit.warn(FIELD, _ONLY_IN_THE_ROUTER + "a worker does not schedule by it")
    return priority
