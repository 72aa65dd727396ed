"""How a request's worker is chosen."""

from dataclasses import dataclass

from tokenway.config.options import COUNT, bounded, option

ROUTING = "Routing"


@dataclass
class RoutingFlags:
    policy: str = option("cost", ROUTING, "how a worker is chosen; see docs/routing.md")
    prefill_policy: str | None = option(None, ROUTING, "for prefill workers; else --policy")
    decode_policy: str | None = option(None, ROUTING, "for decode workers; else --policy")
    load_monitor_interval: float = option(
        10.0, ROUTING, "seconds between the workers' load reports; 0 for none"
    )
    max_tree_size: int = option(
        2**26, ROUTING, "most tokens in the prefix index for one worker", type=COUNT
    )
    eviction_interval_secs: int | None = option(
        None, ROUTING, "has no effect: the index evicts as it fills", type=int, metavar="N"
    )
    cache_threshold: float = option(
        0.3, ROUTING, "share of a prompt that cache_aware calls a match", type=bounded(float, 0, 1)
    )
    balance_abs_threshold: int = option(64, ROUTING, "gap in requests at which it balances instead")
    balance_rel_threshold: float = option(1.5, ROUTING, "ratio that the loads must also exceed")
    dp_aware: bool = option(False, ROUTING, "choose among each worker's data-parallel ranks")
    assignment_mode: str = option(
        "random",
        ROUTING,
        "where the manual policy puts a new routing key",
        choices=["random", "min_load", "min_group"],
    )
    routing_key_headers: list[str] = option(
        [], ROUTING, "headers that hold a routing key, ahead of the usual ones", metavar="NAME"
    )
    max_idle_secs: float = option(14400.0, ROUTING, "how long it remembers an unused key")
