"""What the processes of a router, and its replicas, have in common. See docs/scaling.md.

`bus` carries the `messages`, and `rpc` makes calls of them. On top of these, `state` holds what the
admin routes have set, which `registry_sync` and `traffic_control` act on. Routing estimates go from
`publisher` to `subscriber`, and `catch_up` gives them to a newcomer. `tenant_limits` shares what
each tenant has used.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from tokenway.config import RouterConfig
from tokenway.config.options import ConfigError
from tokenway.peers.bus import MessageBus, new_router_name
from tokenway.peers.messages import Gone, Method, microseconds
from tokenway.peers.rpc import Rpc
from tokenway.peers.state import SharedState

if TYPE_CHECKING:
    from tokenway.peers.valkey_link import ValkeyLink

# The process that starts the others, and serves no request.
PARENT = "parent"


def silent_process(peer: str) -> dict[str, Any]:
    """Its entry under `failed`, in the answer to a control."""
    return {"process": peer.strip("/"), "error": "this process of a router did not answer"}


class Peers:
    """A process's place among its peers. A lone router has one too, with no links or tasks."""

    def __init__(self, bus: MessageBus, router_started: int) -> None:
        self.bus = bus
        self.rpc = Rpc(bus)
        self.state = SharedState(bus, self.rpc)
        self.router_started = router_started  # as the shared state's stamps count
        self.store: ValkeyLink | None = None  # in the top process alone
        self.rpc.register(Method.IS_CUT_OFF, self.is_cut_off)

    @property
    def serving(self) -> list[str]:
        """The other peers that take requests."""
        return [peer for peer in self.bus.peers if not peer.endswith(f"/{PARENT}/")]

    def is_own(self, peer: str) -> bool:
        """Whether it is a process of this router."""
        return peer.startswith(self.bus.router)

    async def is_cut_off(self) -> bool:
        """Whether this router has a store, and cannot reach it."""
        if self.store:
            return not self.store.is_connected
        return any((await self.rpc.call(Method.IS_CUT_OFF, to=self.bus.router + PARENT)).values())

    async def readiness_of_processes(self) -> list[bool]:
        """Of this router's others, as far as they take connections."""
        return list((await self.rpc.call(Method.IS_READY, to=self.bus.router)).values())

    @asynccontextmanager
    async def joined(self, *, has_peers: bool) -> AsyncIterator[None]:
        heartbeats = asyncio.create_task(self.bus.send_heartbeats())
        try:
            if has_peers and (welcomer := await self.bus.join()):
                await self.state.copy_from(welcomer)
            yield
        finally:
            heartbeats.cancel()
            self.bus.send(Gone(self.bus.name))


@asynccontextmanager
async def open_peers(config: RouterConfig) -> AsyncIterator[Peers]:
    """For a router's top process, which is the one that talks to the store."""
    bus = MessageBus(new_router_name(), PARENT if config.processes > 1 else "only")
    peers, has_peers = Peers(bus, microseconds()), False
    async with AsyncExitStack() as stack:
        if config.state_url:
            if not find_spec("valkey"):
                raise ConfigError("--state-url needs the valkey extra: pip install '.[valkey]'")
            from tokenway.peers.valkey_link import ValkeyLink

            store = ValkeyLink(config.state_url, config.state_namespace, bus, peers.state)
            peers.store = store
            bus.links.append(store)
            has_peers = (await stack.enter_async_context(store)).found_peers.result()
        if config.state_url or config.processes > 1:
            await stack.enter_async_context(peers.joined(has_peers=has_peers))
        yield peers
