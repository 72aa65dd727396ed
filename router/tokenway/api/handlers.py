"""What answers the routes. The HTTP server and the gRPC door share it."""

from tokenway.api.access import Tenants
from tokenway.api.exchanges import InferenceRoute, OpenExchanges
from tokenway.api.http.controls import ControlRoutes
from tokenway.api.http.sessions import SessionRoutes
from tokenway.api.http.status import StatusRoutes
from tokenway.api.http.stored_responses import StoredResponseRoutes
from tokenway.api.http.workers import WorkerRoutes
from tokenway.config import RouterConfig
from tokenway.fleet.registry import Registry
from tokenway.observability.exporting import Tracing
from tokenway.observability.metrics import Metrics
from tokenway.observability.status_page import StatusPage
from tokenway.observability.status_page.sessions import SessionView
from tokenway.peers.registry_sync import RegistrySync
from tokenway_pipeline.dialects import DIALECTS
from tokenway_pipeline.dialects.responses import ResponsesDialect
from tokenway_pipeline.dialects.responses.storing import ResponseStore
from tokenway_pipeline.ports.store import Store
from tokenway_pipeline.run import Pipeline
from tokenway_pipeline.sessions import Sessions


class Handlers:
    def __init__(
        self,
        config: RouterConfig,
        pipeline: Pipeline,
        sync: RegistrySync,
        registry: Registry,
        metrics: Metrics,
        exchanges: OpenExchanges,
        tracing: Tracing | None,
        store: Store,
        tenants: Tenants,
    ) -> None:
        self.tenants = tenants
        self.peers = sync.peers
        self.uploads = exchanges.uploads
        kept = ResponseStore(
            None if config.disable_response_store else store, config.response_ttl_secs
        )
        self.dialects = {**DIALECTS, ResponsesDialect.path: ResponsesDialect(kept)}
        self.responses = StoredResponseRoutes(kept)
        settings = config.request_settings()
        self.inference = {
            path: InferenceRoute(path, pipeline, metrics, exchanges, tracing, settings)
            for path in DIALECTS
        }
        self.controls = ControlRoutes(registry, pipeline, sync.peers)
        sessions = Sessions(store, config.session_limits(), metrics.session_roots.counts)
        defaults = config.default_session_fields()
        self.sessions = SessionRoutes(sessions, registry, self.controls, tenants, defaults)
        self.status = StatusRoutes(registry, exchanges, sync.peers)
        self.workers = WorkerRoutes(
            registry, sync, pipeline.traffic, config.worker_startup_timeout_secs
        )
        self.page = StatusPage(config, registry, metrics, self.workers, tenants)
        self.session_view = SessionView(sessions, registry)
