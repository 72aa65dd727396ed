"""What to say of the flags of sglang-router and SMG that Tokenway lacks.

One that only tunes how they work inside is ignored, with a warning. One that a deployment relies
on for what it serves, or to whom, stops the start. docs/deployment.md has the same rows.
"""

from dataclasses import dataclass
from fnmatch import fnmatch

RENAMED = {
    "model": "model-path",
    "cache-match-threshold": "cache-threshold",
    "spill-abs-threshold": "balance-abs-threshold",
    "spill-rel-threshold": "balance-rel-threshold",
    "sticky-key-idle-secs": "max-idle-secs",
}

IGNORED = {
    "enable-igw": "A fleet of several models is always routed by `model`",
    "backend": "The router finds out which engine each worker runs",
    "tokenizer-cache-*": (
        "The ids of a chat's earlier turns are always kept, in a cache of a fixed size"
    ),
    "disable-tokenizer-autoload": "A tokenizer is loaded only where a worker needs token ids",
    "block-size kv-index cache-boundaries cache-index cache-ttl-secs": (
        "The prefix index has one setting, `--max-tree-size`"
    ),
    "prefix-token-count prefix-hash-* least-load-* power-of-two-load-metric "
    "bucket-adjust-interval-secs balance-token-usage-threshold overload-token-usage-threshold "
    "overlap-decay selection-* worker-warmup-* dp-minimum-tokens-scheduler "
    "worker-overload-protection worker-overload-token-usage worker-overload-waiting-requests "
    "disable-worker-overload-protection": "The `cost` policy weighs cache against load by itself",
    "disable-load-monitoring": "Give `--load-monitor-interval 0`",
    "worker-stall-secs worker-wedge-secs worker-stale-secs": (
        "Give `--first-token-timeout-secs` and `--inter-token-timeout-secs`"
    ),
    "worker-startup-delay remove-unhealthy-workers no-remove-unhealthy-workers "
    "worker-auto-recovery no-worker-auto-recovery": "A worker is probed until it answers",
    "job-queue-* upstream-* max-buffered-request-bytes pd-admission-wait-secs jemalloc-prof-dir "
    "mini-lb parser": "Tokenway has no such part",
    "log-dir": "Logs go to standard error",
    "prometheus-duration-buckets": "The buckets are fixed",
    "enable-rl rl-*": "The trainer's controls are always served, at SGLang's own paths",
}

REFUSED = {
    "enable-mesh mesh-* router-selector": "Replicas share their state through `--state-url`",
    "discovery-provider discovery-file discovery-check-interval-secs": (
        "Give `--service-discovery`, or call `POST /workers`"
    ),
    "model-id-from": "Name the model on the worker, with `--served-model-name`",
    "health-check-port": "Probe `/liveness` and `/readiness` on `--port`",
    "routing-key-override sticky-sessions": (
        "Give `--policy manual`, and send `X-SMG-Routing-Key`"
    ),
    "worker-overload-shed prefill-max-inflight-requests-per-worker prefill-queue-*": (
        "Give `--max-concurrent-requests` and `--queue-size`"
    ),
    "control-plane-* jwt-*": "Give `--admin-api-key`, or check tokens at the ingress",
    "tenant-rate-limit-* priority-scheduler-*": "Give limits and priorities in `--tenants-file`",
    "history-* oracle-* postgres-* redis-* schema-config storage-* max-background-responses": (
        "Give `--state-dir`, `--state-url` or `--disable-response-store`"
    ),
    "mcp-config-path enable-wasm": "Clients run their own tools and hooks",
    "epd-disaggregation encode encode-* mm-* multimodal-* rdma-* log-mm-timing": (
        "The router reads no media: send it to HTTP workers"
    ),
    "zmq-engine-count": "Reach workers over gRPC or HTTP",
    "kv-connector-annotation kv-engine-id-annotation": "Pods give only their bootstrap port",
    "request-id-headers": "Send `X-Request-Id`",
}


@dataclass(frozen=True, slots=True)
class MissingFlag:
    message: str
    is_harmless: bool = False


def find_missing_flag(name: str) -> MissingFlag | None:
    flag = name.replace("_", "-")
    if flag in RENAMED:
        return MissingFlag(f"Tokenway calls it --{RENAMED[flag]}")
    for rows, verdict in (IGNORED, "has no effect"), (REFUSED, "is not supported"):
        for patterns, advice in rows.items():
            if any(fnmatch(flag, pattern) for pattern in patterns.split()):
                return MissingFlag(f"{verdict}. {advice}", is_harmless=rows is IGNORED)
    return None
