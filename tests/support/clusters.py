"""A router and its simulators on loopback, in the test's own event loop."""

import json
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from tests.support.simulators import simulator, until
from tokenway.config import RouterConfig
from tokenway.server import open_router

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
HELLO = [{"role": "user", "content": "Hello"}]


def control(**controls):
    """Tells the simulator what to do with one request. Goes among the sampling parameters."""
    return {"custom_params": {"simulator": controls}}


def parse_events(text):
    """Each event's JSON, and "[DONE]" as it is."""
    blocks = [block for block in text.split("\n\n") if block and not block.startswith(":")]
    assert all(block.startswith("data: ") for block in blocks), text
    return [b[6:] if b == "data: [DONE]" else json.loads(b[6:]) for b in blocks]


@dataclass
class Answer:
    status: int
    headers: object
    text: str

    @property
    def json(self):
        return json.loads(self.text)

    @property
    def error(self):
        return self.json["error"]

    @property
    def events(self):
        return parse_events(self.text)


class Cluster:
    def __init__(self, router, workers, session):
        self.router = router
        self.url = router.url
        self.workers = workers
        self.session = session

    @property
    def worker(self):
        """The one that generates."""
        return self.workers[-1]

    async def call(self, method, path, body=None, **options):
        if body is not None:
            options["data"] = body if isinstance(body, bytes) else json.dumps(body)
        async with self.session.request(method, self.url + path, **options) as response:
            return Answer(response.status, response.headers, await response.text())

    async def get(self, path, **options):
        return await self.call("GET", path, **options)

    async def post(self, path, body=None, **options):
        return await self.call("POST", path, body, **options)

    async def whole(self, path, body, **options):
        answer = await self.post(path, body, **options)
        assert answer.status == 200, answer.text
        return answer.json

    async def stream(self, path, body):
        """The events of a stream that ended well."""
        answer = await self.post(path, {**body, "stream": True})
        assert answer.status == 200, answer.text
        assert answer.headers["Content-Type"].startswith("text/event-stream")
        *events, done = answer.events
        assert done == "[DONE]", done
        return events

    async def metric(self, name, **labels):
        async with self.session.get(self.router.metrics_url) as response:
            families = text_string_to_metric_families(await response.text())
        return sum(
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        )

    async def until_idle(self):
        """Nothing runs on any worker, and the router agrees."""
        for worker in self.workers:
            await worker.until_idle()
        await until(lambda: not any(m.load for m in self.router.registry.members))


@asynccontextmanager
async def open_cluster(model, layout, *, count=1, sim=None, **flags):
    """`sim` holds the simulators' settings: one dict for all of them, or a list with one each."""
    modes = {"single": ["null"], "pair": ["prefill", "decode"]}[layout]
    modes = [mode for mode in modes for _ in range(count)]
    sims = sim if isinstance(sim, list) else [sim or {}] * len(modes)
    async with AsyncExitStack() as stack:
        workers = [
            await stack.enter_async_context(simulator(model, disaggregation_mode=mode, **settings))
            for mode, settings in zip(modes, sims, strict=True)
        ]
        if layout == "pair":
            flags["pd_disaggregation"] = True
            flags["prefill_urls"] = [(w.url, w.bootstrap_port) for w in workers[:count]]
            flags["decode_urls"] = [w.url for w in workers[count:]]
        else:
            flags["worker_urls"] = [w.url for w in workers]
        config = RouterConfig(**{"port": 0, "prometheus_port": 0, **flags})
        router = await stack.enter_async_context(open_router(config))
        await until(lambda: all(member.worker.healthy for member in router.registry.members))
        connector = aiohttp.TCPConnector(limit=0)
        session = await stack.enter_async_context(aiohttp.ClientSession(connector=connector))
        yield Cluster(router, workers, session)
