"""Gives the tenants of a trace their priorities, or the headers that name them to a router."""

from collections.abc import Sequence

import yaml

from tokenway.config import RouterConfig
from tokenway.config.options import ConfigError
from tokenway.config.sources.file import read_documents, value_of
from tokenway.config.tenants import TenantList, key_digest, read_tenants
from tokenway_pipeline.base.tenants import Tenant
from tokenway_replay.trace import Record


def simulated_tenants(trace: Sequence[Record], path: str | None) -> dict[str, Tenant]:
    """Without a file, the router knows of none."""
    return _listed(trace, path).by_name if path else {}


def live_headers(trace: Sequence[Record], path: str | None) -> dict[str, dict[str, str]]:
    """A tenant is sent with its key, and one without any is named in the tenant header."""
    names = {record.tenant for record in trace if record.tenant}
    headers = {name: {RouterConfig.tenant_header_name: name} for name in names}
    if path:
        listed, keys = _listed(trace, path), {}
        for key in _plain_keys(path):
            if tenant := listed.by_digest.get(key_digest(key)):
                keys[tenant.name] = key
        for name in names & {tenant.name for tenant in listed.by_digest.values()}:
            if name not in keys:
                raise ConfigError(f"{path}: {name} has only hashed keys, which cannot be sent")
            headers[name] = {"Authorization": f"Bearer {keys[name]}"}
    return headers


def _listed(trace: Sequence[Record], path: str) -> TenantList:
    listed = read_tenants(path, (), None, None)
    for record in trace:
        if record.tenant and record.tenant not in listed.by_name:
            raise ConfigError(f"{path} does not list the trace's tenant {record.tenant}")
    return listed


def _plain_keys(path: str) -> list[str]:
    """The router's reader keeps only their digests. It has checked the file's shape."""
    return [
        str(value_of(key, path))
        for document in read_documents(path, "--tenants-file", "")
        for entry in document.value
        for label, node in entry.value
        if label.value.lower() == "keys"
        for key in (node.value if isinstance(node, yaml.SequenceNode) else [node])
    ]
