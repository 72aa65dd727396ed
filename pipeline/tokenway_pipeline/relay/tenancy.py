"""Changes a relayed body where the worker, which knows no tenants, would mix them up."""

from typing import Any

from tokenway_pipeline.base.errors import FieldError
from tokenway_pipeline.base.tenants import Tenant
from tokenway_pipeline.fleet import Pool
from tokenway_pipeline.fleet.features import Feature
from tokenway_pipeline.preparation.audit import Audit
from tokenway_pipeline.preparation.bodies import Fields
from tokenway_pipeline.preparation.prepared import Request
from tokenway_pipeline.preparation.salting import SALT_FLAG, tenant_salt

_SHARED_IDS = "ignored, since the worker would not keep two tenants' ids apart"


def tenant_fields(request: Request, fields: Fields, pool: Pool, audit: Audit) -> dict[str, Any]:
    """New values for the body's fields. None takes one out."""
    rules, changes = request.dialect.relay, dict[str, Any]()
    # On the other routes the router sends a `rid` of its own anyway.
    if not rules.generates and fields.is_on("rid"):
        audit.warn("rid", _SHARED_IDS)
        changes["rid"] = None
    if stored_id := rules.id_to_store_under(request.tenant):
        if fields.is_on("request_id"):
            audit.warn("request_id", _SHARED_IDS)
        # Another server might refuse the field.
        engine = Feature.SGLANG_OR_VLLM_HTTP
        is_read = all(engine in worker.profile.features for worker in pool.relay_workers)
        changes["request_id"] = stored_id if is_read else None
    if request.settings.isolates_caches and rules.runs_the_model:
        audit.need(SALT_FLAG, Feature.SGLANG_OR_VLLM_HTTP if rules.generates else rules.reads_salt)
        changes["cache_salt"] = _salts(request.tenant, fields["cache_salt"] or "")
    return changes


def _salts(tenant: Tenant, own: object) -> str | list[str]:
    if isinstance(own, str):
        return tenant_salt(tenant, own)
    if isinstance(own, list) and all(one is None or isinstance(one, str) for one in own):
        return [tenant_salt(tenant, one or "") for one in own]
    raise FieldError("cache_salt", "must be a string, or a list with one for each prompt")
