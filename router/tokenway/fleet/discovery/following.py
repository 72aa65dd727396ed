"""Registers each ready pod as a worker, for as long as it is ready."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing

from lightkube import AsyncClient

from tokenway.config import RouterConfig
from tokenway.fleet.discovery.watching import PodWatch, ReadyPod, connect
from tokenway.fleet.member import Member
from tokenway.fleet.registry import Registry
from tokenway_pipeline.fleet import Role

logger = logging.getLogger(__name__)

# A server that speaks HTTP/1.1 answers in kind. A gRPC server opens with a frame of HTTP/2.
_QUESTION = b"HEAD / HTTP/1.1\r\nHost: worker\r\nConnection: close\r\n\r\n"
_SETTINGS_FRAME = 4


@asynccontextmanager
async def follow_pods(registry: Registry, config: RouterConfig) -> AsyncIterator[None]:
    client = connect()
    follower = _Follower(client, registry, config)
    try:
        yield
    finally:
        await follower.stop()
        await client.close()


class _Follower:
    def __init__(self, client: AsyncClient, registry: Registry, config: RouterConfig) -> None:
        self._registry = registry
        self._config = config
        selectors = {
            Role.REGULAR: config.selector,
            Role.PREFILL: config.prefill_selector,
            Role.DECODE: config.decode_selector,
        }
        self._watches = {
            role: PodWatch(client, labels, config, self._reconcile)
            for role, labels in selectors.items()
            if labels
        }
        self._watching = [asyncio.create_task(watch.run()) for watch in self._watches.values()]
        self._joins: dict[tuple[ReadyPod, Role], asyncio.Task[str]] = {}  # Each gives the URL.
        self._members: dict[ReadyPod, Member] = {}

    async def stop(self) -> None:
        tasks = [*self._watching, *self._joins.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _reconcile(self) -> None:
        # One worker to an address. A new pod can have the address of one whose end is not yet seen.
        by_address = {
            pod.ip: (pod, role)
            for role, watch in self._watches.items()
            for pod in watch.ready.values()
        }
        wanted = set(by_address.values())
        for pod, role in self._joins.keys() - wanted:
            self._joins.pop((pod, role)).cancel()
            if member := self._members.pop(pod, None):
                logger.info("pod %s gets no more requests as %s", pod.name, member.worker.url)
                self._registry.remove(member)
        for pod, role in wanted:
            join = self._joins.get((pod, role))
            # The cluster has the last word, so that all processes and replicas come to agree.
            if not join or (join.done() and not self._registry.find(join.result())):
                self._joins[pod, role] = asyncio.create_task(self._join(pod, role))

    async def _join(self, pod: ReadyPod, role: Role) -> str:
        config = self._config
        scheme, port = config.service_discovery_protocol, config.service_discovery_port
        if scheme == "auto":
            scheme = await detect_protocol(
                pod.ip, port, config.connect_timeout_secs, config.worker_startup_check_interval
            )
        url = f"{scheme}://[{pod.ip}]:{port}" if ":" in pod.ip else f"{scheme}://{pod.ip}:{port}"
        if self._registry.find(url):
            logger.info("pod %s was registered by hand as %s, and is left so", pod.name, url)
            return url
        bootstrap_port = self._bootstrap_port(pod) if role is Role.PREFILL else None
        logger.info("pod %s joins as %s", pod.name, url)
        self._members[pod] = self._registry.add(url, role, bootstrap_port)
        return url

    def _bootstrap_port(self, pod: ReadyPod) -> int | None:
        text = (pod.bootstrap_port or "").strip()
        if text.isdecimal() and len(text) <= 5 and 0 < int(text) < 2**16:
            return int(text)
        if text:
            logger.warning(
                "pod %s: %s is %r, which is no port; the worker's own report is used",
                pod.name,
                self._config.bootstrap_port_annotation,
                text[:40],
            )
        return None


async def detect_protocol(host: str, port: int, timeout: float, longest_pause: float) -> str:
    """Asks until it gets an answer."""
    pause, has_warned = 0.05, False
    while True:
        try:
            async with asyncio.timeout(timeout):
                return await _ask(host, port)
        except (OSError, EOFError) as error:
            if not has_warned:
                logger.warning(
                    "%s, port %d, answers neither gRPC nor HTTP (%r); check "
                    "--service-discovery-port, and for TLS give --service-discovery-protocol",
                    host,
                    port,
                    error,
                )
            has_warned = True
        await asyncio.sleep(pause)
        pause = min(pause * 2, longest_pause)


async def _ask(host: str, port: int) -> str:
    reader, writer = await asyncio.open_connection(host, port)
    with closing(writer):
        writer.write(_QUESTION)
        opening = await reader.readexactly(5)
    if opening == b"HTTP/":
        return "http"
    if opening[3] == _SETTINGS_FRAME:
        return "grpc"
    raise ConnectionError(f"it opened with {opening!r}")
