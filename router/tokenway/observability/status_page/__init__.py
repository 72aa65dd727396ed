"""The status page, and the figures that it polls."""

import base64
import hashlib
from collections import defaultdict
from functools import cache
from importlib.resources import files

from aiohttp import web

from tokenway.api.http.bodies import json_response
from tokenway.api.http.workers import describe_worker
from tokenway.config import RouterConfig
from tokenway.fleet.registry import Registry
from tokenway.observability.metrics import Metrics


class StatusPage:
    def __init__(self, config: RouterConfig, registry: Registry, metrics: Metrics) -> None:
        self._has_one_key = bool(config.api_key) and config.admin_api_key in (None, config.api_key)
        self._registry = registry
        self._metrics = metrics

    async def page(self, _: web.Request) -> web.Response:
        """It holds no data, so it needs no key. It asks for one when a route does."""
        html, headers = _assemble()
        return web.Response(text=html, content_type="text/html", headers=headers)

    async def figures(self, _: web.Request) -> web.Response:
        sums: dict[tuple[str | None, ...], float] = defaultdict(float)
        for family in await self._metrics.gather():
            for sample in family.samples:
                labels = sample.labels
                sums[sample.name, labels.get("kind"), labels.get("worker")] += sample.value

        def total(name: str, kind: str | None = None, worker: str | None = None) -> float:
            return sums[f"tokenway_{name}", kind, worker]

        def timing(name: str) -> dict[str, float]:
            return {part: total(f"{name}_seconds_{part}") for part in ("sum", "count")}

        def hit_rate(name: str, worker: str | None = None) -> float | None:
            prompt = total(name, "prompt", worker)
            return total(name, "cached", worker) / prompt if prompt else None

        workers = [
            {
                **describe_worker(member),
                "load": total("worker_load", worker=member.worker.url),
                "hit_rate": hit_rate("worker_tokens_total", member.worker.url),
            }
            for member in self._registry.members
        ]
        figures = {
            "workers": workers,
            "is_ready": self._registry.is_ready(),
            "has_one_key": self._has_one_key,
            "open_requests": total("open_requests"),
            "waiting_requests": total("waiting_requests"),
            "hit_rate": hit_rate("tokens_total"),
            "completion_tokens": total("tokens_total", "completion"),
            "first_token": timing("time_to_first_token"),
            "between_tokens": timing("time_between_tokens"),
        }
        return json_response(figures, headers={"Cache-Control": "no-store"})


@cache
def _assemble() -> tuple[str, dict[str, str]]:
    """One document, under a policy that lets only its own script and style run."""

    def read(*names: str) -> str:
        return "\n".join(files(__name__).joinpath(name).read_text("utf-8") for name in names)

    def source(text: str) -> str:
        return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"

    style = read("page.css")
    script = read("common.js", "plot.js", "prompt.js", "sessions.js", "fleet.js")
    html = read("page.html").replace("/* style */", style).replace("/* script */", script)
    policy = (
        f"default-src 'none'; script-src {source(script)}; style-src {source(style)}; "
        "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; "
        "frame-ancestors 'none'; require-trusted-types-for 'script'"
    )
    return html, {"Content-Security-Policy": policy, "X-Content-Type-Options": "nosniff"}
