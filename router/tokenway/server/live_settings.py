"""The settings that can change while the router runs, as one process has them."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass

from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from tokenway.api.access import Tenants
from tokenway.config import RouterConfig
from tokenway.config.tenants import TenantList
from tokenway.config.tls import ClientPem, ClientTls, KeyPair, ServerTls
from tokenway.fleet.registry import Registry
from tokenway.peers.registry_sync import RegistrySync
from tokenway.server.listed_workers import ListFollower, WorkerList


@dataclass(frozen=True, slots=True)
class FileSettings:
    """What the files held when each was last good. A parent hands it to its processes."""

    tenants: TenantList
    server_tls: KeyPair | None
    worker_tls: ClientPem
    workers: WorkerList
    digests: dict[str, str]  # by the label `file`


class LiveSettings(Collector):
    def __init__(self, config: RouterConfig, first: FileSettings) -> None:
        self.first = self.current = first
        self.tenants = Tenants(config, first.tenants)
        self.server_tls = ServerTls(first.server_tls) if first.server_tls else None
        self.worker_tls = ClientTls(first.worker_tls)
        self._patience = config.worker_startup_timeout_secs
        self.at_change: list[Callable[[FileSettings], object]] = []

    def replace(self, settings: FileSettings) -> None:
        """It changes nothing if it raises `ConfigError`."""
        self.tenants.replace(settings.tenants)
        if self.server_tls and settings.server_tls:
            self.server_tls.pair = settings.server_tls
        self.worker_tls.pem = settings.worker_tls
        self.current = settings
        for changed in self.at_change:
            changed(settings)

    @contextmanager
    def applied_to(self, registry: Registry, sync: RegistrySync) -> Iterator[None]:
        """Keeps a registry, which began with the first list of workers, up with the files."""
        registry.watch_models_of(self.tenants.known.values())
        self.at_change.append(lambda _: registry.watch_models_of(self.tenants.known.values()))
        with closing(ListFollower(registry, sync, self.first.workers, self._patience)) as follower:
            follower.catch_up(self.current.workers)
            self.at_change.append(lambda settings: follower.follow(settings.workers))
            yield

    def collect(self) -> Iterator[Metric]:
        meaning = "The processes that use the file with this digest."
        family = GaugeMetricFamily("tokenway_loaded_files", meaning, labels=["file", "digest"])
        for labels in self.current.digests.items():
            family.add_metric(labels, 1)
        yield family
