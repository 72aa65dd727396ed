"""A chat tenant's traffic beside a flood from a batch tenant."""

import itertools
import random
from collections.abc import Sequence
from statistics import fmean

from msgspec.structs import replace

from tokenway.config.options import ConfigError
from tokenway_pipeline.base.tenants import Tenant
from tokenway_replay.settings import ReplaySettings
from tokenway_replay.simulated import replay_simulated
from tokenway_replay.trace import Record

TENANTS = {"chat": Tenant("chat", "high"), "batch": Tenant("batch", "low")}
# The fewest and the most tokens of a prompt, and the mean of an output.
MADE_UP = {
    "short": (200, 2000, 200),
    "medium": (1000, 4000, 100),
    "long": (8000, 32_000, 200),
    "long outputs": (200, 2000, 600),
}
_BLOCK = 512
_PACINGS = itertools.count()


def made_up(name: str, tenant: str, count: int = 10_000) -> list[Record]:
    """They arrive at random, and share no prefix."""
    fewest, most, output = MADE_UP[name]
    chance, ids, time, trace = random.Random(tenant), itertools.count(), 0.0, []
    for _ in range(count):
        time += chance.expovariate(1)
        length = chance.randint(fewest, most)
        blocks = list(itertools.islice(ids, -(-length // _BLOCK)))
        trace.append(Record(time, length, chance.randint(output // 2, output * 3 // 2), blocks))
    return trace


def capacity(trace: Sequence[Record], settings: ReplaySettings) -> float:
    """The requests a second that the modelled fleet serves, when they all come at once."""
    flood = [replace(record, timestamp=0) for record in trace[: 150 * settings.workers]]
    outcomes = replay_simulated(flood, "cost", settings).outcomes
    outcomes.sort(key=lambda outcome: outcome.first_token_seconds)
    # At first the batches are empty, and at the end some workers are.
    steady = outcomes[len(outcomes) // 4 : -len(outcomes) // 10]
    seconds = steady[-1].first_token_seconds - steady[0].first_token_seconds
    tokens_per_second = sum(outcome.prompt_tokens for outcome in steady) / seconds
    return tokens_per_second / fmean(record.input_length for record in flood)


def paced(trace: Sequence[Record], tenant: str, per_second: float, seconds: float) -> list[Record]:
    """The trace's start, stretched to that rate. It shares no prefix with any other."""
    count, first_id = round(per_second * seconds), next(_PACINGS) << 32
    if len(trace) < count:
        raise ConfigError(f"{tenant} needs {count} requests, and its trace has {len(trace)}")
    start, end = trace[0].timestamp, trace[count - 1].timestamp
    return [
        replace(
            record,
            timestamp=(record.timestamp - start) / (end - start) * seconds * 1000,
            hash_ids=[first_id + hash_id for hash_id in record.hash_ids],
            tenant=tenant,
        )
        for record in trace[:count]
    ]


def merged(*traces: Sequence[Record]) -> list[Record]:
    return sorted(itertools.chain(*traces), key=lambda record: record.timestamp)
