"""The routes that describe the router and its fleet."""

import time
from typing import Any

from aiohttp import web

from tokenway.api.exchanges import OpenExchanges
from tokenway.api.http.bodies import json_response
from tokenway.fleet.registry import Registry
from tokenway.peers import Peers
from tokenway_pipeline.base.tenants import Tenant
from tokenway_pipeline.fleet import Pool
from tokenway_pipeline.preparation.allowed_models import AllowedModels
from tokenway_pipeline.preparation.pools import UnknownLoraError, lora_in_model, served_names


class StatusRoutes:
    def __init__(self, registry: Registry, exchanges: OpenExchanges, peers: Peers) -> None:
        self._peers = peers
        self._exchanges = exchanges
        self._registry = registry
        self._started = int(time.time())

    def is_ready(self) -> bool:
        return self._registry.is_ready() and not self._exchanges.draining

    async def alive(self, _: web.Request) -> web.Response:
        return json_response({"status": "alive"})

    async def readiness(self, _: web.Request) -> web.Response:
        members = self._registry.members
        ready = self.is_ready() and all(await self._peers.readiness_of_processes())
        body = {
            "status": "ready" if ready else "not ready",
            "healthy_workers": sum(member.worker.healthy for member in members),
            "total_workers": len(members),
        }
        return json_response(body, 200 if ready else 503)

    async def models(self, _: web.Request, tenant: Tenant) -> web.Response:
        catalog = self._registry.catalog
        pools, aliases = catalog.pools.values(), catalog.model_aliases
        allows = AllowedModels(tenant, catalog).allows
        cards = [self._card(pool) for pool in pools if allows(pool)]
        cards += [
            self._card(pool, lora)
            for pool in pools
            for lora in pool.lora_names()
            if allows(pool, lora)
        ]
        cards = [card for card in cards if card["id"] not in aliases]
        served = served_names(catalog)
        for alias, name in aliases.items():
            if pool := served.get(name):
                lora = lora_in_model(name, pool, guesses=False)
                if allows(pool, lora, name):
                    cards.append(self._card(pool, lora, alias))
        return json_response({"object": "list", "data": cards})

    async def model(self, request: web.Request, tenant: Tenant) -> web.Response:
        asked, catalog = request.match_info["name"].rstrip("/"), self._registry.catalog
        allowed = AllowedModels(tenant, catalog)
        name = allowed.resolve_alias(asked) or asked
        pool = allowed.find_pool(name)
        lora = lora_in_model(name, pool, guesses=True)
        is_unknown = lora is not None and lora not in pool.lora_names()
        if not allowed.allows(pool, lora, name) or (is_unknown and tenant.models is not None):
            raise allowed.refusal(asked)
        if lora and is_unknown:
            raise UnknownLoraError("model", lora, pool)
        return json_response(self._card(pool, lora, None if name == asked else asked))

    async def model_info(self, request: web.Request, tenant: Tenant) -> web.Response:
        name, allowed = request.query.get("model"), AllowedModels(tenant, self._registry.catalog)
        pool = allowed.find_pool(allowed.resolve_alias(name) or name)
        members = [member for member in self._registry.members if member.pool_name == pool.name]
        description = max(members, key=lambda member: member.worker.healthy).description
        assert description is not None
        info: dict[str, Any] = {
            "model_path": description.model_path,
            "tokenizer_path": description.tokenizer_path,
            "served_model_name": pool.name,
            "is_generation": description.is_generation,
            "weight_version": description.profile.weight_version,
            "max_context_length": _context_length(pool),
        }
        if model := pool.model:
            info |= {
                "max_req_input_len": model.max_prompt_length,
                "vocab_size": model.vocab_size,
                "eos_token_ids": sorted(model.eos_ids),
                "default_sampling_params": model.sampling_defaults,
            }
        return json_response(info)

    def _card(
        self, pool: Pool, lora: str | None = None, alias: str | None = None
    ) -> dict[str, Any]:
        card = {
            "id": lora or pool.name,
            "object": "model",
            "created": self._started,
            "owned_by": "tokenway",
            "parent": lora and pool.name,
            "max_model_len": _context_length(pool),
        }
        return card | {"id": alias, "alias_of": card["id"]} if alias else card


def _context_length(pool: Pool) -> int | None:
    if pool.model is not None:
        return pool.model.context_length
    return max(
        filter(None, (worker.profile.context_length for worker in pool.workers)), default=None
    )
