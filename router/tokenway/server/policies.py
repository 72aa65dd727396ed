"""The routing policies, by the names that `--policy` takes."""

import logging
from collections.abc import Callable, Mapping
from importlib.metadata import entry_points
from pkgutil import resolve_name

from tokenway.config import RouterConfig
from tokenway.config.options import ConfigError, did_you_mean
from tokenway_pipeline.base.clock import Clock, WallClock
from tokenway_pipeline.fleet import Role
from tokenway_pipeline.selection import NamedPolicy, Selector
from tokenway_pipeline.selection.cost import Cost
from tokenway_pipeline.selection.policies import (
    CacheAware,
    Chooser,
    LeastLoad,
    Policy,
    PowerOfTwo,
    Random,
    RoundRobin,
)
from tokenway_pipeline.selection.sticky import ConsistentHashing, Manual

logger = logging.getLogger(__name__)

ENTRY_POINT_GROUP = "tokenway.policies"
_POLICIES: Mapping[str, Callable[[RouterConfig], Chooser]] = {
    "cost": lambda _: Cost(),
    "cache_aware": lambda config: CacheAware(
        config.cache_threshold, config.balance_abs_threshold, config.balance_rel_threshold
    ),
    "power_of_two": lambda _: PowerOfTwo(),
    "round_robin": lambda _: RoundRobin(),
    "random": lambda _: Random(),
    "least_load": lambda _: LeastLoad(),
    "manual": lambda config: Manual(config.assignment_mode, config.max_idle_secs),
    "consistent_hashing": lambda _: ConsistentHashing(),
}
_IMPORT_HINT = "; a module is named without .py, and is installed or in a folder on PYTHONPATH"
_CACHE_AWARE_SETTINGS = ("cache_threshold", "balance_abs_threshold", "balance_rel_threshold")


def make_selector(config: RouterConfig, clock: Clock | None = None) -> Selector:
    main = _load("--policy", config.policy, config)
    policies = dict.fromkeys(Role, main)
    for role, name in (Role.PREFILL, config.prefill_policy), (Role.DECODE, config.decode_policy):
        if name:
            policies[role] = _load(f"--{role}-policy", name, config)
    _warn_of_idle_flags(config, {policy.name for policy in policies.values()})
    return Selector(policies, clock or WallClock())


def _load(flag: str, name: str, config: RouterConfig) -> NamedPolicy:
    if name in _POLICIES:
        return NamedPolicy(name, _POLICIES[name](config))
    installed = {point.name: point.value for point in entry_points(group=ENTRY_POINT_GROUP)}
    if name not in installed and ":" not in name:
        known = [*_POLICIES, *installed]
        wrong = f"{flag}: {name!r} is neither module:name nor one of {', '.join(known)}"
        raise ConfigError(wrong + did_you_mean(name, known))
    try:
        policy = resolve_name(installed.get(name, name))()
    except Exception as error:  # The user's code can raise anything.
        hint = _IMPORT_HINT if isinstance(error, ModuleNotFoundError) else ""
        raise ConfigError(f"{flag}: cannot load {name!r}: {error!r}{hint}") from error
    if not isinstance(policy, Policy):
        raise ConfigError(f"{flag}: {name!r} is not a subclass of tokenway.Policy")
    return NamedPolicy(name, policy)


def _warn_of_idle_flags(config: RouterConfig, in_use: set[str]) -> None:
    if config.eviction_interval_secs is not None:
        logger.warning("--eviction-interval-secs has no effect: the index evicts as it fills")
    for setting in _CACHE_AWARE_SETTINGS:
        is_given = getattr(config, setting) != getattr(RouterConfig, setting)
        if is_given and "cache_aware" not in in_use:
            logger.warning("--%s affects only the cache_aware policy", setting.replace("_", "-"))
