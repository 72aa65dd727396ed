"""The status page, and the figures that it polls."""

import base64
import hashlib
from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from importlib.resources import files

from aiohttp import web
from prometheus_client import Metric

from tokenway.api.access import Tenants
from tokenway.api.http.bodies import json_response
from tokenway.api.http.workers import WorkerRoutes, describe_worker
from tokenway.config import RouterConfig
from tokenway.fleet.registry import Registry
from tokenway.observability.metrics import Metrics
from tokenway_pipeline.base.tenants import DEFAULT_TENANT

_USED = ("prompt", "completion")
_SHOWN_SETTINGS = ("name", "priority", "max_concurrent_requests", "tokens_per_minute")


class _Sums:
    """The metrics, summed over every label but `kind` or `state`, for all or for one owner."""

    def __init__(self, families: Iterable[Metric]) -> None:
        self._sums: dict[tuple[str | None, ...], float] = defaultdict(float)
        for sample in (sample for family in families for sample in family.samples):
            labels = sample.labels
            kind = labels.get("kind") or labels.get("state")
            for owner in {None, labels.get("worker") or labels.get("tenant")}:
                self._sums[sample.name, kind, owner] += sample.value

    def total(self, name: str, kind: str | None = None, of: str | None = None) -> float:
        return self._sums[f"tokenway_{name}", kind, of]

    def timing(self, name: str, of: str | None = None) -> dict[str, float]:
        return {part: self.total(f"{name}_seconds_{part}", of=of) for part in ("sum", "count")}

    def hit_rate(self, name: str, of: str | None = None) -> float | None:
        prompt = self.total(name, "prompt", of)
        return self.total(name, "cached", of) / prompt if prompt else None


class StatusPage:
    def __init__(
        self,
        config: RouterConfig,
        registry: Registry,
        metrics: Metrics,
        workers: WorkerRoutes,
        tenants: Tenants,
    ) -> None:
        self._has_one_key = bool(config.api_key) and config.admin_api_key in (None, config.api_key)
        self._registry = registry
        self._metrics = metrics
        self._workers = workers
        self._tenants = tenants

    async def page(self, _: web.Request) -> web.Response:
        """It holds no data, so it needs no key. It asks for one when a route does."""
        html, headers = _assemble()
        return web.Response(text=html, content_type="text/html", headers=headers)

    async def figures(self, _: web.Request) -> web.Response:
        draining, _late = await self._workers.draining()
        sums = _Sums(await self._metrics.gather())
        workers = [
            {
                **describe_worker(member),
                "load": sums.total("worker_load", of=member.worker.url),
                "hit_rate": sums.hit_rate("worker_tokens_total", member.worker.url),
            }
            for member in self._registry.members
        ]
        figures = {
            "workers": workers + [worker | {"hit_rate": None} for worker in draining],
            "tenants": self._describe_tenants(sums),
            "is_ready": self._registry.is_ready(),
            "has_one_key": self._has_one_key,
            "open_requests": sums.total("open_requests"),
            "waiting_requests": sums.total("waiting_requests"),
            "hit_rate": sums.hit_rate("tokens_total"),
            "completion_tokens": sums.total("tokens_total", "completion"),
            "first_token": sums.timing("time_to_first_token"),
            "between_tokens": sums.timing("time_between_tokens"),
        }
        return json_response(figures, headers={"Cache-Control": "no-store"})

    def _describe_tenants(self, sums: _Sums) -> list[dict[str, object]]:
        """A plain `default` shows only beside others, and once it is used."""
        known, rows = self._tenants.known, list[dict[str, object]]()
        for name, tenant in known.items():
            counts = {
                "running": sums.total("tenant_open_requests", "running", name),
                "waiting": sums.total("tenant_open_requests", "waiting", name),
                "requests": sums.total("requests_total", of=name),
                "refusals": sums.total("refusals_total", of=name),
                "tokens": sum(sums.total("tokens_total", kind, name) for kind in _USED),
            }
            if tenant != DEFAULT_TENANT or (len(known) > 1 and any(counts.values())):
                settings = {field: getattr(tenant, field) for field in _SHOWN_SETTINGS}
                first_token = sums.timing("time_to_first_token", name)
                rows.append({**settings, **counts, "first_token": first_token})
        return rows


@cache
def _assemble() -> tuple[str, dict[str, str]]:
    """One document, under a policy that lets only its own script and style run."""

    def read(*names: str) -> str:
        return "\n".join(files(__name__).joinpath(name).read_text("utf-8") for name in names)

    def source(text: str) -> str:
        return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"

    style = read("page.css")
    script = read("common.js", "plot.js", "prompt.js", "sessions.js", "tenants.js", "fleet.js")
    html = read("page.html").replace("/* style */", style).replace("/* script */", script)
    policy = (
        f"default-src 'none'; script-src {source(script)}; style-src {source(style)}; "
        "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; "
        "frame-ancestors 'none'; require-trusted-types-for 'script'"
    )
    return html, {"Content-Security-Policy": policy, "X-Content-Type-Options": "nosniff"}
