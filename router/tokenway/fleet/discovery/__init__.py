"""Keeps the registry in step with the ready pods of a Kubernetes cluster."""

from contextlib import AbstractAsyncContextManager, nullcontext
from importlib.util import find_spec

from tokenway.config import RouterConfig
from tokenway.config.options import ConfigError
from tokenway.fleet.registry import Registry


def discover_workers(registry: Registry, config: RouterConfig) -> AbstractAsyncContextManager[None]:
    if not config.service_discovery:
        return nullcontext()
    if not find_spec("lightkube"):
        raise ConfigError("--service-discovery needs an extra: pip install '.[kubernetes]'")
    from tokenway.fleet.discovery.following import follow_pods

    return follow_pods(registry, config)
