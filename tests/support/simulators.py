"""Simulators on free ports, in the test's own event loop.

async with simulator(folder, decode_step_seconds=0.01) as worker:
    worker.settings.faults = [Fault("fail", after_tokens=3)]
    ...  # Talk to worker.url.
    await worker.until_idle()
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
from smg_grpc_proto.generated.sglang_scheduler_pb2 import GenerateRequest

from tokenway.protos.worker_extension_pb2 import Options
from tokenway_worker.api.grpc.extension import read_options
from tokenway_worker.core.job import RowKind
from tokenway_worker.core.worker import HealthMode
from tokenway_worker.engines.simulator.engine import Simulator
from tokenway_worker.engines.simulator.extras import expected_rows, output_path
from tokenway_worker.engines.simulator.settings import Fault, SimulatorSettings
from tokenway_worker.serving import Serving, serve
from tokenway_worker.settings import WorkerSettings

__all__ = ["Fault", "RunningSimulator", "read_output", "simulator", "simulator_pair", "until"]


def read_output(ref, name):
    return np.load(output_path(ref, name))


class RunningSimulator:
    def __init__(self, serving: Serving, settings: SimulatorSettings, stack: AsyncExitStack):
        self.url = serving.url
        self.port = serving.worker.settings.port
        self.bootstrap_port = serving.worker.settings.disaggregation_bootstrap_port
        self.settings = settings
        """Its speeds and faults may be changed at any time."""
        self._serving = serving
        self._stack = stack

    @property
    def running(self) -> list[str]:
        """The ids of the requests that it is working on."""
        return [generation.job.id for generation in self._serving.worker.running]

    @property
    def requests(self) -> list[GenerateRequest]:
        """The latest gRPC requests, refused ones too, oldest first."""
        return list(self._serving.calls.requests)

    @property
    def bodies(self) -> list[bytes]:
        """The same over HTTP: the raw bodies sent to the inference routes."""
        return list(self._serving.calls.bodies)

    @property
    def headers(self) -> list[Mapping[str, str]]:
        """The headers of each of `bodies`, or the metadata of each of `requests`."""
        return list(self._serving.calls.headers)

    @property
    def options(self) -> list[Options]:
        """The RL extension of each of `requests`, empty where it had none."""
        return [read_options(request) for request in self.requests]

    @property
    def aborts(self) -> list[str]:
        """The ids in the latest aborts, oldest first. `abort_all` shows as an empty id."""
        return list(self._serving.calls.aborts)

    @property
    def tokens_generated(self) -> int:
        return self._serving.worker.tokens_generated

    @property
    def kv_subscribers(self) -> int:
        return len(self._serving.worker.engine.kv_events.subscribers)

    def expected_rows(self, kind: RowKind, tokens: list[int]):
        """A row for each token. A reply's rows are `[start:-1]` of its prompt and output's."""
        return expected_rows(kind, tokens, self.settings)

    def set_weight_version(self, version: str) -> None:
        self._serving.worker.set_weight_version(version)

    def set_health(self, mode: HealthMode) -> None:
        """While it is "slow", health checks wait for the next mode."""
        self._serving.worker.health.set(mode)

    def break_kv_streams(self) -> None:
        """Ends each subscription with DATA_LOSS."""
        events = self._serving.worker.engine.kv_events
        for subscriber in list(events.subscribers):
            events.cut_off(subscriber)

    async def until_running(self, count: int = 1) -> None:
        await until(lambda: len(self.running) >= count)

    async def until_idle(self) -> None:
        await until(lambda: not self.running)

    async def stop(self) -> None:
        """Stops before the block ends, and breaks the calls that are open."""
        await self._stack.aclose()


@asynccontextmanager
async def simulator(model: Path | str, **flags: Any) -> AsyncIterator[RunningSimulator]:
    """`flags` are fields of WorkerSettings and SimulatorSettings."""
    own = {f.name: flags.pop(f.name) for f in fields(SimulatorSettings) if f.name in flags}
    # Longer than `until` waits, so that a leg which times out does not pass for a cancelled one.
    defaults = {"port": 0, "disaggregation_bootstrap_port": 0, "disaggregation_timeout": 30.0}
    flags = {name: str(v) if isinstance(v, Path) else v for name, v in flags.items()}
    settings = WorkerSettings(model_path=str(model), **(defaults | flags))
    engine = Simulator(settings, SimulatorSettings(**own))
    async with AsyncExitStack() as stack:
        serving = await stack.enter_async_context(serve(engine, settings, calls_remembered=256))
        yield RunningSimulator(serving, engine.settings, stack)


@asynccontextmanager
async def simulator_pair(
    model: Path | str, **flags: Any
) -> AsyncIterator[tuple[RunningSimulator, RunningSimulator]]:
    """A prefill worker and a decode worker."""
    async with (
        simulator(model, disaggregation_mode="prefill", **flags) as prefill,
        simulator(model, disaggregation_mode="decode", **flags) as decode,
    ):
        yield prefill, decode


async def until(condition: Callable[[], object]) -> None:
    """Waits for the condition, and raises TimeoutError after ten seconds."""
    async with asyncio.timeout(10):
        while not condition():
            await asyncio.sleep(0.002)
