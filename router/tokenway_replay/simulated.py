"""Replays a trace in simulated time: the real selection code, over modelled workers."""

import asyncio
import itertools
import selectors
from collections.abc import AsyncIterator, Container, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import cast

from tokenway.config import RouterConfig
from tokenway.fleet.reports import take_report
from tokenway.peers.bus import MessageBus
from tokenway.peers.publisher import with_publisher
from tokenway.peers.subscriber import PlacementSubscriber
from tokenway.server.policies import make_selector
from tokenway_pipeline.base.records import replace
from tokenway_pipeline.base.tenants import DEFAULT_TENANT, Tenant
from tokenway_pipeline.dialects.sglang.generate import GenerateDialect
from tokenway_pipeline.fleet import LiveFleet, Pool, Profile, Role, Worker
from tokenway_pipeline.fleet.features import Feature
from tokenway_pipeline.fleet.health import Health
from tokenway_pipeline.ports.engine_http import RelayBackend
from tokenway_pipeline.ports.observer import Observer
from tokenway_pipeline.preparation.bodies import Payload
from tokenway_pipeline.preparation.prepared import Job, Request
from tokenway_pipeline.relay.preparing import prepare_relay
from tokenway_pipeline.selection import Selector
from tokenway_pipeline.traffic import Ticket, Traffic
from tokenway_pipeline.traffic.admission import Admission
from tokenway_pipeline.traffic.usage import Usage
from tokenway_replay.engine_model import EngineModel
from tokenway_replay.results import Outcome, Result
from tokenway_replay.settings import ReplaySettings
from tokenway_replay.trace import Record, packed_prompt, play


class _JumpingSelector(selectors.SelectSelector):
    now = 0.0

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if timeout is None:
            raise RuntimeError("the simulation waits for something that will never happen")
        self.now += timeout
        return []


class SimulatedLoop(asyncio.SelectorEventLoop):
    """Jumps to its next timer instead of waiting. It is also selection's `Clock`."""

    def __init__(self) -> None:
        self._jumps = _JumpingSelector()
        super().__init__(self._jumps)

    def time(self) -> float:
        return self._jumps.now


@dataclass(frozen=True, slots=True)
class _Fleet:
    pools: Mapping[str, Pool]


@dataclass(frozen=True, slots=True)
class _DelayedLink:
    """Models the store between replicas. All else that joins them is the peers' real code."""

    others: Sequence[MessageBus]
    seconds: float

    def reaches(self, to: str) -> bool:
        return True

    def send(self, data: bytes) -> None:
        for bus in self.others:
            asyncio.get_running_loop().call_later(self.seconds, bus.receive, data, bus.links[0])


@asynccontextmanager
async def as_replicas(
    selectors: Sequence[Selector], pools: Sequence[Pool], delay_seconds: float
) -> AsyncIterator[Sequence[Selector]]:
    if len(selectors) == 1:
        yield selectors
        return
    buses = [MessageBus(f"{number}/") for number in range(len(selectors))]
    replicas = []
    for bus, selector, pool in zip(buses, selectors, pools, strict=True):
        bus.links.append(_DelayedLink([m for m in buses if m is not bus], delay_seconds))
        replicas.append(with_publisher(selector, bus))
        PlacementSubscriber(bus, _Fleet({pool.name: pool}), replicas[-1])
    heartbeats = [asyncio.create_task(bus.send_heartbeats()) for bus in buses]
    try:
        await asyncio.gather(*(bus.join() for bus in buses))
        yield replicas
    finally:
        for heartbeat in heartbeats:
            heartbeat.cancel()


def replay_simulated(
    trace: Sequence[Record],
    policy: str,
    settings: ReplaySettings,
    tenants: Mapping[str, Tenant] | None = None,
    unawaited: Container[str | None] = (),
) -> Result:
    with asyncio.Runner(loop_factory=SimulatedLoop) as runner:
        return runner.run(_replay(trace, policy, settings, tenants or {}, unawaited))


def idle_pool(workers: int, cache_tokens: int, max_running: int | None = None) -> Pool:
    """Healthy workers that can be selected. Nothing can be sent to them."""
    pool, unconnected = Pool("replay"), cast(RelayBackend, None)
    members, features = [], frozenset({Feature.SGLANG_HTTP})
    for number in range(workers):
        worker = Worker(f"worker-{number}", "", Role.REGULAR, unconnected, True, Health(None))
        worker.profile = Profile(features, cache_tokens=cache_tokens, max_running=max_running)
        worker.health.set_probe_verdict(True)
        worker.cache.capacity = cache_tokens
        members.append(worker)
    pool.set_workers(members)
    return pool


def as_job(body: bytes, pool: Pool) -> Job:
    request = Request(GenerateDialect(), body, {}, 0.0)
    return prepare_relay(request, Payload(body), pool).jobs[0]


def _job_of(record: Record, block_size: int, pool: Pool) -> Job:
    """Writing and reading its ids as JSON would take most of a replay's time."""
    return replace(
        as_job(b'{"input_ids": [0]}', pool), long_prompt=packed_prompt(record, block_size)
    )


def new_ticket(tenant: Tenant = DEFAULT_TENANT) -> Ticket:
    """Of a request that has been admitted, and that nobody observes."""
    traffic = Traffic(cast(Admission, None), cast(LiveFleet, None))
    return Ticket(traffic, cast(Observer, None), tenant, Usage())


async def _report_loads(pools: Sequence[Pool], engines: Mapping[str, EngineModel]) -> None:
    while True:
        await asyncio.sleep(RouterConfig.load_monitor_interval)
        for worker in (worker for pool in pools for worker in pool.workers):
            load, now = engines[worker.url].load(), asyncio.get_running_loop().time()
            take_report(worker, [load], worker.load - worker.reserved, now)


async def _replay(
    trace: Sequence[Record],
    policy: str,
    settings: ReplaySettings,
    tenants: Mapping[str, Tenant],
    unawaited: Container[str | None],
) -> Result:
    clock = asyncio.get_running_loop()
    shape = settings.workers, settings.cache_tokens, settings.max_running_requests
    pools = [idle_pool(*shape) for _ in range(settings.replicas)]
    selectors = [make_selector(RouterConfig(policy=policy), clock) for _ in pools]
    engines = {worker.url: EngineModel(settings) for worker in pools[0].workers}

    async def send(record: Record) -> Outcome:
        selector, pool = next(turns)
        arrived, job = clock.time(), _job_of(record, settings.block_size, pool)
        tenant = tenants.get(record.tenant or DEFAULT_TENANT.name, DEFAULT_TENANT)
        with new_ticket(tenant) as ticket, await selector.select(job, ticket, {}) as placement:
            [worker] = placement.workers
            cached = await engines[worker.url].prefill(record)
            first_token = clock.time() - arrived
            placement.first_output(is_first_token=True)
            await engines[worker.url].decode(record)
            ticket.usage.completion_tokens = record.output_length
        return Outcome(record.input_length, cached, first_token, clock.time() - arrived, worker.url)

    # Only tenants are held for memory, which is all that the reports add here.
    reports = asyncio.create_task(_report_loads(pools if tenants else (), engines))
    async with as_replicas(selectors, pools, settings.replica_delay_seconds) as replicas:
        turns = itertools.cycle(zip(replicas, pools, strict=True))
        result = await play(policy, trace, settings.rate, send, unawaited)
    reports.cancel()
    result.workers = settings.workers
    return result
