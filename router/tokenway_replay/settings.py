"""The flags of `tokenway replay`."""

from dataclasses import dataclass

from tokenway.config.options import bounded, option

_count = bounded(int, 1)
_rate = bounded(float, 1e-6)
TRACE, SIMULATED, LIVE = "Trace", "In simulated time", "Against a running router"


@dataclass
class ReplaySettings:
    limit: int | None = option(None, TRACE, "replay only so many", type=_count, metavar="N")
    rate: float = option(1.0, TRACE, "multiplies the rate of arrivals", type=_rate)
    block_size: int = option(512, TRACE, "tokens for each of a line's hash_ids", type=_count)
    tenants_file: str | None = option(
        None, TRACE, "the priorities, weights and keys of the lines' tenants", metavar="FILE"
    )
    plot: str | None = option(None, TRACE, "draw the results, as .png or .svg", metavar="FILE")

    policy: list[str] = option(
        [], SIMULATED, "those to compare (default: cost cache_aware round_robin)", metavar="NAME"
    )
    workers: int = option(8, SIMULATED, "how many", type=_count)
    replicas: int = option(1, SIMULATED, "routers that take the requests in turn", type=_count)
    replica_delay_seconds: float = option(0.001, SIMULATED, "for a message between them")
    cache_tokens: int = option(1_024_000, SIMULATED, "each worker's cache", type=_count)
    max_running_requests: int | None = option(
        None, SIMULATED, "that it runs at once (default: no limit)", type=_count, metavar="N"
    )
    prefill_tokens_per_second: float = option(10_000.0, SIMULATED, "its speed", type=_rate)
    decode_step_seconds: float = option(0.02, SIMULATED, "a step of its batch", type=_rate)
    decode_seconds_per_request: float = option(0.0004, SIMULATED, "what a request adds to a step")

    url: list[str] = option([], LIVE, "routers to replay against, in turn", metavar="URL")
    model: str | None = option(None, LIVE, "the model to ask for")
    api_key: str | None = option(None, LIVE, "the router's key", secret=True)
    speedup: float = option(
        1.0, LIVE, "how many times faster than real time the workers run", type=_rate
    )
