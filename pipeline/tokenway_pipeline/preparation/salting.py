"""Gives each tenant its own part of the workers' prefix caches, and of the router's index."""

from hashlib import sha256

from tokenway_pipeline.base.records import replace
from tokenway_pipeline.base.tenants import Tenant
from tokenway_pipeline.ports.engine import CacheKeys
from tokenway_pipeline.preparation.prepared import Sample

# What a refusal names, since no field of the request asks for the salt.
SALT_FLAG = "--isolate-tenant-caches"


def tenant_salt(tenant: Tenant, own_salt: str) -> str:
    """A digest, so that no salt or `extra_key` that a client sends adds up to another tenant's."""
    return sha256(f"{tenant.owner}/{own_salt}".encode(errors="surrogatepass")).hexdigest()[:32]


def salted(sample: Sample, tenant: Tenant) -> Sample:
    keys = sample.cache_keys or CacheKeys()
    keys = replace(keys, cache_salt=tenant_salt(tenant, keys.cache_salt))
    return replace(sample, cache_keys=keys)
