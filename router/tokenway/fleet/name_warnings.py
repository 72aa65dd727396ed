"""Warns of settings whose model names do not fit the fleet, which only its workers can show."""

import logging
from collections.abc import Iterable, Iterator

from tokenway.config import RouterConfig
from tokenway.config.options import did_you_mean
from tokenway_pipeline.base.tenants import Tenant
from tokenway_pipeline.fleet import Catalog
from tokenway_pipeline.preparation.allowed_models import EVERY_ADAPTER
from tokenway_pipeline.preparation.pools import expand_alias, served_names

logger = logging.getLogger(__name__)


class NameWarnings:
    def __init__(self, config: RouterConfig) -> None:
        self._config = config
        self._given: set[str] = set()
        self._tenants: list[Tenant] = []

    def watch(self, tenants: Iterable[Tenant]) -> None:
        self._tenants = [tenant for tenant in tenants if tenant.models]

    def review(self, catalog: Catalog, *, all_have_answered: bool) -> None:
        """Each warning is logged once."""
        if not (self._config.model_aliases or self._config.model_settings or self._tenants):
            return
        warnings = list(self._about_the_served(catalog))
        if all_have_answered and catalog.pools:
            warnings += self._about_the_missing(catalog)
        for warning in warnings:
            if warning not in self._given:
                self._given.add(warning)
                logger.warning("%s", warning)

    def _about_the_served(self, catalog: Catalog) -> Iterator[str]:
        aliases = catalog.model_aliases
        for name in aliases.keys() & served_names(catalog):
            yield f"--model-alias: workers serve {name!r}, but its requests go to {aliases[name]!r}"
        for name in self._config.model_settings.keys() & catalog.pools.keys():
            if catalog.pools[name].relay_workers and not self._config.tokenize_in_router:
                yield (
                    f"model_settings: {name!r} has http:// workers, which use their own tokenizer, "
                    "template and parsers for the requests that are relayed to them"
                )

    def _about_the_missing(self, catalog: Catalog) -> Iterator[str]:
        served = served_names(catalog)
        for alias, model in catalog.model_aliases.items():
            if model not in served:
                hint = did_you_mean(model, served, repr)
                yield f"--model-alias: {alias!r} stands for {model!r}, which is not served{hint}"
        for name in self._config.model_settings.keys() - catalog.pools.keys():
            hint = did_you_mean(name, catalog.pools, repr)
            yield f"model_settings: no served model is named {name!r}{hint}"
        allowable = {*served, *(f"{name}:{EVERY_ADAPTER}" for name in catalog.pools)}
        for tenant in self._tenants:
            for name in sorted(tenant.models or ()):
                if (expand_alias(catalog, name) or name) not in allowable:
                    hint = did_you_mean(name, [*served, *catalog.model_aliases], repr)
                    cause = f"models has {name!r}, which is not served{hint}"
                    yield f"the tenant {tenant.name}: {cause}"
