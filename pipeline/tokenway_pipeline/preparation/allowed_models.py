"""Keeps a tenant to the models that its entry lists.

A name can reach a model in many ways, so the list is compared with what the name turns out to mean.
"""

from collections.abc import Sequence

from tokenway_pipeline.base.errors import FieldError, NoWorkerError, TokenwayError
from tokenway_pipeline.base.tenants import Tenant
from tokenway_pipeline.fleet import PLACEHOLDER_MODEL, Catalog, Pool
from tokenway_pipeline.preparation.bodies import Payload
from tokenway_pipeline.preparation.pools import (
    expand_alias,
    find_pool,
    lora_in_model,
    resolve_alias,
)
from tokenway_pipeline.preparation.prepared import Job, Relay

EVERY_ADAPTER = "*"


class AllowedModels:
    def __init__(self, tenant: Tenant, catalog: Catalog) -> None:
        self._tenant = tenant
        self._catalog = catalog
        self._is_limited = tenant.models is not None
        self._names = {expand_alias(catalog, name) or name for name in tenant.models or ()}

    def resolve_alias(self, name: object) -> str | None:
        """No error tells what an alias of another's model stands for."""
        try:
            meant = resolve_alias(self._catalog, name)
        except NoWorkerError:
            own = {part for listed in self._names for part in listed.split(":")}
            meant = expand_alias(self._catalog, str(name))
            if self._is_limited and own.isdisjoint(str(meant).split(":")):
                raise self.refusal(name) from None
            raise
        if meant and self._is_limited and not self.reaches(find_pool(self._catalog, meant)):
            raise self.refusal(name)
        return meant

    def find_pool(self, name: object) -> Pool:
        """One of which the tenant may use some part. No error tells what else is served."""
        if not self._is_limited:
            return find_pool(self._catalog, name)
        if name in (None, "", PLACEHOLDER_MODEL):
            own = list(filter(self.reaches, self._catalog.pools.values()))
            if len(own) == 1:
                return own[0]
        try:
            pool = find_pool(self._catalog, name)
        except TokenwayError as error:
            raise error if error.status >= 500 else self.refusal(name) from None
        if not self.reaches(pool):
            raise self.refusal(name)
        return pool

    def reaches(self, pool: Pool) -> bool:
        return not self._is_limited or any(
            name == pool.name or name in pool.aliases or lora_in_model(name, pool, guesses=False)
            for name in self._names
        )

    def allows(self, pool: Pool, lora: str | None = None, name: object = None) -> bool:
        """`name` is the request's, which can pick one of a server's several models."""
        if not self._is_limited:
            return True
        if lora is not None:
            spellings = {lora, f"{pool.name}:{lora}", f"{pool.name}:{EVERY_ADAPTER}"}
            return not self._names.isdisjoint(spellings)
        if isinstance(name, str) and name in pool.aliases - _own_names(pool):
            return name in self._names
        return not self._names.isdisjoint(_own_names(pool))

    def check(self, jobs: Sequence[Job], payload: Payload) -> None:
        first, name = jobs[0], payload.get("model")
        for lora in dict.fromkeys(lora for job in jobs for lora in job.loras or [None]):
            if not self.allows(first.pool, lora, name if isinstance(first, Relay) else None):
                raise self.refusal(lora or name)
        if isinstance(first, Relay):
            self._check_relayed(first.pool, payload)
        elif first.relay:
            self.check([first.relay], payload)

    def _check_relayed(self, pool: Pool, payload: Payload) -> None:
        """The worker reads the body itself, and could find an adapter that the router did not."""
        fields = payload.fields()
        for field in "model", "lora_path":
            if fields.is_set(field) and fields[field] is None:
                raise FieldError(field, "is too long to be a name")
        if fields.is_on("lora_id"):
            cause = "a tenant with a list of models must give an adapter's name"
            raise FieldError("lora_id", cause, code="unsupported_parameter")
        name = fields["model"]
        lora = lora_in_model(name, pool, guesses=":" in str(name))
        if lora and not self.allows(pool, lora):
            raise self.refusal(name)

    def refusal(self, name: object) -> TokenwayError:
        listed = ", ".join(sorted(self._tenant.models or ())) or "none"
        meant = repr(str(name)[:200]) if name else "what this request would use"
        message = (
            f"model: {meant} is not available to the tenant {self._tenant.name}, "
            f"whose models are: {listed}"
        )
        return TokenwayError(403, message, param="model", code="model_not_allowed")


def _own_names(pool: Pool) -> set[str]:
    """A further name that a server lists can be another model."""
    further = {name for worker in pool.workers for name in worker.profile.model_names}
    return {pool.name, *(pool.aliases - further)}
