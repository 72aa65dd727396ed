"""Puts a worker on the network."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace

from tokenway.workers.engine import Engine
from tokenway.workers.grpc_face.servicer import Servicer
from tokenway.workers.listening import address, bind_server
from tokenway.workers.settings import WorkerSettings
from tokenway.workers.worker import Worker


@dataclass(frozen=True, slots=True)
class Serving:
    worker: Worker
    servicer: Servicer

    @property
    def url(self) -> str:
        return f"grpc://{address(self.worker.settings.host, self.worker.settings.port)}"


@asynccontextmanager
async def serve(engine: Engine, settings: WorkerSettings) -> AsyncIterator[Serving]:
    """Serves until the block ends. The worker's settings hold the ports that were really bound."""
    worker = Worker(engine, settings)
    async with AsyncExitStack() as stack:
        if settings.disaggregation_mode == "prefill":
            bootstrap, port = bind_server(settings.host, settings.disaggregation_bootstrap_port)
            worker.settings = replace(worker.settings, disaggregation_bootstrap_port=port)
            worker.rooms.add_to(bootstrap)
            await bootstrap.start()
            stack.push_async_callback(bootstrap.stop, None)

        server, port = bind_server(settings.host, settings.port)
        worker.settings = replace(worker.settings, port=port)
        servicer = Servicer(worker)
        await servicer.add_to(server)
        await server.start()
        stack.push_async_callback(server.stop, None)
        yield Serving(worker, servicer)
