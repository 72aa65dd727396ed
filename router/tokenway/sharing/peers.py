"""A process's place among its peers. A lone router has one too, with no links and no tasks."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from importlib.util import find_spec
from typing import TYPE_CHECKING

from tokenway.config import RouterConfig
from tokenway.options import ConfigError
from tokenway.sharing.ledger import Ledger, microseconds
from tokenway.sharing.mesh import Gone, Mesh, new_router_name
from tokenway.sharing.questions import Questions

if TYPE_CHECKING:
    from tokenway.sharing.store import Store

# The process that starts the others, and serves no request.
PARENT = "parent"


class Peers:
    def __init__(self, mesh: Mesh, router_started: int) -> None:
        self.mesh = mesh
        self.questions = Questions(mesh)
        self.ledger = Ledger(mesh, self.questions)
        self.router_started = router_started  # as the ledger's stamps count
        self.store: Store | None = None  # in the top process alone
        self.questions.answer("is_cut_off", self.is_cut_off)

    @property
    def serving(self) -> list[str]:
        """The other peers that take requests."""
        return [peer for peer in self.mesh.peers if not peer.endswith(f"/{PARENT}/")]

    async def is_cut_off(self) -> bool:
        """Whether this router has a store, and cannot reach it."""
        if self.store:
            return not self.store.is_connected
        return any((await self.questions.ask("is_cut_off", to=self.mesh.router + PARENT)).values())

    async def readiness_of_processes(self) -> list[bool]:
        """Of this router's others, as far as they take connections."""
        return list((await self.questions.ask("ready", to=self.mesh.router)).values())

    @asynccontextmanager
    async def joined(self, *, has_company: bool) -> AsyncIterator[None]:
        beating = asyncio.create_task(self.mesh.beat())
        try:
            if has_company and (welcomer := await self.mesh.join()):
                await self.ledger.copy_from(welcomer)
            yield
        finally:
            beating.cancel()
            self.mesh.tell(Gone(self.mesh.name))


@asynccontextmanager
async def open_peers(config: RouterConfig) -> AsyncIterator[Peers]:
    """For a router's top process, which is the one that talks to the store."""
    mesh = Mesh(new_router_name(), PARENT if config.processes > 1 else "only")
    peers, has_company = Peers(mesh, microseconds()), False
    async with AsyncExitStack() as stack:
        if config.state_url:
            if not find_spec("valkey"):
                raise ConfigError("--state-url needs the valkey extra: pip install '.[valkey]'")
            from tokenway.sharing.store import Store

            store = Store(config.state_url, config.state_namespace, mesh, peers.ledger)
            peers.store = store
            mesh.links.append(store)
            has_company = (await stack.enter_async_context(store)).had_company.result()
        if config.state_url or config.processes > 1:
            await stack.enter_async_context(peers.joined(has_company=has_company))
        yield peers
