"""The router's settings. Flags keep the names that sglang-router and SMG give them.

Each base of `RouterConfig` declares one group of flags, so that it has them all as flat fields.
"""

from dataclasses import dataclass

from tokenway.config.access import AccessFlags
from tokenway.config.images import ImageFlags
from tokenway.config.models import ModelFlags
from tokenway.config.observing import DEFAULT_PROMETHEUS_PORT, ObservingFlags
from tokenway.config.reliability import HealthFlags, LimitFlags, RetryFlags
from tokenway.config.routing import RoutingFlags
from tokenway.config.serving import ListeningFlags, SharingFlags, StoringFlags
from tokenway.config.sessions import SessionFlags
from tokenway.config.workers import DiscoveryFlags, WorkerFlags
from tokenway_pipeline.base.settings import ROUTING_KEY_HEADERS, RequestSettings

__all__ = ["DEFAULT_PROMETHEUS_PORT", "RouterConfig"]


# A dataclass takes its fields from its last base first, so --help lists these from the bottom up.
@dataclass
class RouterConfig(
    ObservingFlags,
    AccessFlags,
    LimitFlags,
    HealthFlags,
    RetryFlags,
    ImageFlags,
    ModelFlags,
    RoutingFlags,
    DiscoveryFlags,
    WorkerFlags,
    SessionFlags,
    StoringFlags,
    SharingFlags,
    ListeningFlags,
):
    def request_settings(self) -> RequestSettings:
        given = [name.strip() for names in self.routing_key_headers for name in names.split(",")]
        headers = (*given, *ROUTING_KEY_HEADERS)
        return RequestSettings(
            headers,
            self.stops_skip_reasoning,
            self.image_settings(),
            self.tokenize_in_router,
            self.has_tenants,
            self.isolate_tenant_caches,
        )

    def check(self) -> None:
        """Refuse settings that contradict each other, or that name unusable files."""
        for subject in reversed(RouterConfig.__bases__):
            if check := vars(subject).get("check"):
                check(self)
