"""Finds the pool that a request names."""

from tokenway_pipeline.errors import FieldError, NoWorkerError, TokenwayError
from tokenway_pipeline.fleet import PLACEHOLDER_MODEL, Catalog, Pool
from tokenway_pipeline.preparation.loras import lora_in_model


def find_pool(catalog: Catalog, name: object) -> Pool:
    """A LoRA adapter leads to its base model. A fleet with one model takes any other name too,
    unless that has meant something else."""
    pools = catalog.pools
    if not pools:
        raise NoWorkerError("no worker is ready")
    if isinstance(name, str) and name in pools:
        return pools[name]
    only = next(iter(pools.values())) if len(pools) == 1 else None
    if not _is_a_name(name) and only:
        return only
    if not name:
        raise FieldError("model", f"is required, since several are served: {_listed(catalog)}")
    if pool := _by_adapter_or_alias(catalog, name) or _as_it_was_served(catalog, str(name)):
        return pool
    if only and (not catalog.strict_names or lora_in_model(name, only, guesses=True)):
        return only
    raise _not_served(catalog, name)


def warn_of_stand_in(
    catalog: Catalog, name: object, pool: Pool, lora: str | None = None
) -> str | None:
    """The warning where `pool`, with this adapter, answers for a name that is not its own."""
    if name == pool.name or not _is_a_name(name) or name in pool.aliases:
        return None
    if lora_in_model(name, pool, guesses=False) or (lora and str(name).endswith(lora)):
        return None
    if catalog.strict_names:
        raise _not_served(catalog, name)
    return f"model: {pool.name!r} answered, since {str(name)[:60]!r} is not served"


def _is_a_name(name: object) -> bool:
    return isinstance(name, str) and name not in ("", PLACEHOLDER_MODEL)


def _by_adapter_or_alias(catalog: Catalog, name: object) -> Pool | None:
    pools = catalog.pools.values()
    loras = {pool: lora for pool in pools if (lora := lora_in_model(name, pool, guesses=False))}
    if len(loras) > 1:
        spellings = " or ".join(f"{pool.name}:{lora:.200}" for pool, lora in loras.items())
        raise FieldError("model", f"could be an adapter of several models; say {spellings}")
    if loras:
        return next(iter(loras))
    return next((pool for pool in pools if isinstance(name, str) and name in pool.aliases), None)


def _as_it_was_served(catalog: Catalog, name: str) -> Pool | None:
    """None for a name that is new. One that no worker lists now is an outage."""
    if not _is_a_name(name):
        return None
    models, variants = catalog.served_models, catalog.served_variants
    if name in variants:
        # Some engines reload an adapter on demand, or have just been given it again.
        pool = catalog.pools.get(variants.get(name, ""))
        if pool and lora_in_model(name, pool, guesses=True) and pool.workers_with({name}):
            return pool
    elif (base := models.get(name) or models.get(name.rpartition(":")[0])) is None:
        return None
    elif pool := catalog.pools.get(base):
        return pool
    raise NoWorkerError(f"no worker serves {name[:200]!r} at present")


def _not_served(catalog: Catalog, name: object) -> TokenwayError:
    message = f"model: {str(name)[:200]!r} is not served; these are: {_listed(catalog)}"
    return TokenwayError(404, message, param="model", code="model_not_found")


def _listed(catalog: Catalog) -> str:
    return ", ".join(sorted(catalog.pools))
