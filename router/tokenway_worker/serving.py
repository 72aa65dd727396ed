"""Puts a worker on the network."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace

from tokenway.api.grpc.listening import address
from tokenway_worker.api.grpc.servicer import serve_grpc
from tokenway_worker.api.http.server import serve_http
from tokenway_worker.api.listening import CallLog, bind_server
from tokenway_worker.core.engine import Engine
from tokenway_worker.core.worker import Worker
from tokenway_worker.errors import StartupError
from tokenway_worker.settings import WorkerSettings


@dataclass(frozen=True, slots=True)
class Serving:
    worker: Worker
    calls: CallLog

    @property
    def url(self) -> str:
        settings = self.worker.settings
        scheme = settings.protocol + ("s" if settings.ssl_certfile else "")
        return f"{scheme}://{address(settings.host, settings.port)}"


@asynccontextmanager
async def serve(
    engine: Engine, settings: WorkerSettings, calls_remembered: int = 0
) -> AsyncIterator[Serving]:
    """Serves until the block ends. The worker's settings hold the ports that were really bound."""
    _check_flags_fit_protocol(engine, settings)
    worker, calls = Worker(engine, settings), CallLog(calls_remembered)
    async with AsyncExitStack() as stack:
        if settings.disaggregation_mode == "prefill" and not engine.has_own_bootstrap:
            bootstrap, port = bind_server(settings.host, settings.disaggregation_bootstrap_port)
            worker.settings = replace(worker.settings, disaggregation_bootstrap_port=port)
            worker.rooms.add_to(bootstrap)
            await bootstrap.start()
            stack.push_async_callback(bootstrap.stop, None)

        serve_api = serve_http if settings.protocol == "http" else serve_grpc
        port = await stack.enter_async_context(serve_api(worker, calls))
        worker.settings = replace(worker.settings, port=port)
        yield Serving(worker, calls)


def _check_flags_fit_protocol(engine: Engine, settings: WorkerSettings) -> None:
    needs = [
        ("--incremental-streaming-output", settings.incremental_streaming_output, "http"),
        ("--complete-repeats", settings.complete_repeats == "everything", "grpc"),
        ("--kv-events", engine.kv_events, "grpc"),
    ]
    for flag, is_given, protocol in needs:
        if is_given and settings.protocol != protocol:
            raise StartupError(f"{flag} needs --protocol {protocol}")
