"""The routing policies, by the names that `--policy` takes."""

from collections.abc import Callable, Mapping

from tokenway.config import RouterConfig
from tokenway.options import ConfigError
from tokenway_pipeline.selection import Selector
from tokenway_pipeline.selection.policies import LeastLoad, Policy, Random, RoundRobin
from tokenway_pipeline.selection.sticky import ConsistentHashing, Manual

_POLICIES: Mapping[str, Callable[[RouterConfig], Policy]] = {
    "round_robin": lambda _: RoundRobin(),
    "random": lambda _: Random(),
    "least_load": lambda _: LeastLoad(),
    "manual": lambda config: Manual(config.assignment_mode, config.max_idle_secs),
    "consistent_hashing": lambda _: ConsistentHashing(),
}


def make_selector(config: RouterConfig) -> Selector:
    if config.policy not in _POLICIES:
        raise ConfigError(f"--policy: {config.policy!r} is not one of {', '.join(_POLICIES)}")
    return Selector(_POLICIES[config.policy](config))
