"""The port that Prometheus scrapes."""

import logging
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack

from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, Metric, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from tokenway.api.http.listening import listen
from tokenway.config import DEFAULT_PROMETHEUS_PORT, RouterConfig
from tokenway.config.options import ConfigError
from tokenway.peers import Peers

logger = logging.getLogger(__name__)


async def serve_metrics(
    config: RouterConfig,
    gather: Callable[[], Awaitable[list[Metric]]],
    peers: Peers,
    stack: AsyncExitStack,
) -> str | None:
    """Gives their URL."""

    async def scrape(_: web.Request) -> web.Response:
        families = await gather()
        if store := peers.store:
            meaning = "1 while the store of --state-url answers."
            families.append(
                GaugeMetricFamily("tokenway_store_connected", meaning, store.is_connected)
            )
        headers = {"Content-Type": CONTENT_TYPE_PLAIN_0_0_4}
        return web.Response(body=generate_latest(_Gathered(families)), headers=headers)

    app = web.Application()
    app.add_routes([web.get("/metrics", scrape), web.get("/metrics/", scrape)])
    port = DEFAULT_PROMETHEUS_PORT if config.prometheus_port is None else config.prometheus_port
    try:
        site = listen(
            app, config.prometheus_host, port, "--prometheus-port", limits=config.client_limits()
        )
        return (await stack.enter_async_context(site)).url + "/metrics"
    except ConfigError as error:
        if config.prometheus_port is not None:
            raise
        logger.warning("serving no metrics: %s", error)
        return None


class _Gathered(Collector):
    def __init__(self, families: list[Metric]) -> None:
        self._families = families

    def collect(self) -> list[Metric]:
        return self._families
