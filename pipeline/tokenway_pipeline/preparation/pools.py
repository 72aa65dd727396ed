"""Finds the pool, and the LoRA adapters, that a request names in any of the engines' spellings."""

from collections.abc import Sequence
from typing import Any

from tokenway_pipeline.base.errors import FieldError, NoWorkerError, TokenwayError
from tokenway_pipeline.base.records import Record
from tokenway_pipeline.base.settings import RequestSettings
from tokenway_pipeline.fleet import PLACEHOLDER_MODEL, Catalog, Pool, Worker
from tokenway_pipeline.fleet.features import Feature
from tokenway_pipeline.model import Model

# One adapter for all prompts, or one for each. None is the base model; so is the empty tuple.
Loras = tuple[str | None, ...]
_MOST_NAMES_SHOWN = 20


class Target(Record):
    """Where a request's samples are headed."""

    pool: Pool
    model: Model
    routing_key: str | None
    loras: Loras = ()
    settings: RequestSettings = RequestSettings()
    over_http: bool = False  # whether HTTP workers get them too
    cache_owner: str = ""  # the tenant, where each has caches of its own

    @property
    def workers(self) -> list[Worker]:
        return self.pool.sample_takers(over_http=self.over_http)


def expand_alias(catalog: Catalog, name: str) -> str | None:
    """The name that an alias, or `alias:adapter`, stands for. None for any other name."""
    aliases = catalog.model_aliases
    if name in aliases:
        return aliases[name]
    alias, _, lora = name.rpartition(":")
    # Some servers have colons in their models' names.
    if alias not in aliases or name in catalog.served_models or name in catalog.served_variants:
        return None
    return f"{aliases[alias]}:{lora}"


def resolve_alias(catalog: Catalog, name: object) -> str | None:
    """As `expand_alias`, for a request: what the alias stands for must be served."""
    if not isinstance(name, str) or (meant := expand_alias(catalog, name)) is None:
        return None
    # `find_pool` would let the only model answer for a name that is new.
    pool = catalog.pools.get(meant) or _by_other_name(catalog, meant)
    if pool or _as_it_was_served(catalog, meant):
        return meant
    raise NoWorkerError(f"{name[:200]!r} stands for {meant[:200]!r}, which no worker serves")


def served_names(catalog: Catalog) -> dict[str, Pool]:
    """Each name by which a request reaches a model or an adapter, aliases aside."""
    names: dict[str, Pool] = {}
    for pool in catalog.pools.values():
        loras = pool.lora_names()
        qualified = (f"{pool.name}:{lora}" for lora in loras)
        names |= dict.fromkeys([*pool.aliases, *loras, *qualified], pool)
    return names | dict(catalog.pools)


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
        raise FieldError("model", f"is required, since several are served: {_model_names(catalog)}")
    if pool := _by_other_name(catalog, name) or _as_it_was_served(catalog, str(name)):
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


def _by_other_name(catalog: Catalog, name: object) -> Pool | None:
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
    message = f"model: {str(name)[:200]!r} is not served; these are: {_model_names(catalog)}"
    return TokenwayError(404, message, param="model", code="model_not_found")


def _model_names(catalog: Catalog) -> str:
    return ", ".join(sorted(catalog.pools))


class UnknownLoraError(FieldError):
    names_the_unknown = True

    def __init__(self, field: str, name: str, pool: Pool) -> None:
        known = pool.lora_names()
        shown = ", ".join(known[:_MOST_NAMES_SHOWN]) + ", ..." * (len(known) > _MOST_NAMES_SHOWN)
        cause = f"no worker of {pool.name!r} that can take this request has a LoRA adapter named "
        cause += f"{name[:200]!r}; " + (f"these are loaded: {shown}" if known else "none is loaded")
        super().__init__(field, cause, code="model_not_found")
        self.name = name
        if field == "model":
            self.status = 404


def read_loras(model: object, lora_path: object, pool: Pool, workers: list[Worker]) -> Loras:
    """Refuses adapters that none of these workers has."""
    if not lora_path and (not model or model == pool.name):
        return ()
    loras, field = _listed(lora_path), "lora_path"
    if named := lora_in_model(model, pool, guesses=not loras):
        if any(lora != named for lora in loras):
            raise FieldError(field, f"differs from the adapter that model names, {named[:200]!r}")
        loras, field = loras or (named,), "model"
    for lora in filter(None, dict.fromkeys(loras)):
        if set(workers).isdisjoint(pool.workers_with({lora})):
            raise UnknownLoraError(field, lora, pool)
    return loras


def lora_in_model(model: object, pool: Pool, *, guesses: bool) -> str | None:
    """With `guesses`, a name that is not known is taken for an adapter's where LoRA is turned
    on, so that a typing error is not answered by the base model."""
    if not isinstance(model, str) or model in ("", pool.name):
        return None
    listed = [loras for worker in pool.workers if (loras := worker.profile.loras) is not None]
    if any(model in loras for loras in listed):
        return model
    for base in (pool.name, PLACEHOLDER_MODEL):
        if model.startswith(base + ":"):
            return model[len(base) + 1 :].strip() or None
    if guesses and listed and model != PLACEHOLDER_MODEL and model not in pool.aliases:
        if all(Feature.OPENAI_HTTP in worker.profile.features for worker in pool.workers):
            return model  # Only SGLang reads a colon.
        return model.split(":", 1)[-1].strip() or None
    return None


def for_each_prompt(loras: Loras, count: int) -> Sequence[str | None]:
    if len(loras) <= 1:
        return (loras or (None,)) * count
    if len(loras) != count:
        raise FieldError("lora_path", f"has {len(loras)} entries for {count} prompts")
    return loras


def _listed(lora_path: object) -> Loras:
    names: list[Any] = lora_path if isinstance(lora_path, list) else [lora_path]
    if not all(name is None or isinstance(name, str) for name in names):
        raise FieldError("lora_path", "must be an adapter's name, or a list of names and nulls")
    return tuple(name or None for name in names) if any(names) else ()
