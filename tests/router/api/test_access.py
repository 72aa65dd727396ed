import logging
import ssl
from collections import defaultdict

import pytest
import trustme

from tests.support.clusters import CHAT
from tests.support.scripted_worker import scripted_worker
from tests.support.simulators import Fault, simulator
from tokenway.api.access import Tenants, warn_of_access
from tokenway.config import RouterConfig

SHORT = {"input_ids": [5], "sampling_params": {"max_new_tokens": 1}}
KEYS = {"api_key": "client-secret", "admin_api_key": "admin-secret"}
# The probes, and the status page's shell at `/`, which holds no data.
OPEN = {"health", "liveness", "readiness", "health_generate", ""}
AUTHORITY = trustme.CA()


def bearer(key):
    return {"headers": {"Authorization": f"Bearer {key}"}}


async def test_no_route_but_the_probes_and_the_page_is_open_without_its_key(start):
    cluster = await start(**KEYS)
    opened_by = {}
    for route in cluster.router.listener.runner.app.router.routes():
        path = route.resource.canonical.format_map(defaultdict(lambda: "x"))
        keys = set()
        for key in (None, "client-secret-", *KEYS.values()):
            answer = await cluster.call(route.method, path, **(bearer(key) if key else {}))
            if answer.status != 401:
                keys.add(key)
        opened_by.setdefault(path.strip("/"), set()).update(keys)
        await cluster.post("/continue_generation", **bearer("admin-secret"))

    assert {path for path, keys in opened_by.items() if len(keys) != 1} == OPEN
    assert opened_by["generate"] == opened_by["v1/models"] == {"client-secret"}
    assert opened_by["workers"] == opened_by["abort_request"] == {"admin-secret"}


async def test_one_key_guards_the_admin_routes_too(start):
    cluster = await start(api_key="only")
    assert (await cluster.get("/workers")).status == 401
    assert (await cluster.get("/workers", headers={"X-Api-Key": "only"})).status == 200


@pytest.mark.parametrize("protocol", ["grpc", "http"])
async def test_no_key_or_prompt_is_logged_or_shown(start, protocol, caplog):
    caplog.set_level(logging.DEBUG, "tokenway")
    caplog.set_level(logging.DEBUG, "tokenway_pipeline")
    sim = {"protocol": protocol, "api_key": "worker-secret"}
    cluster = await start(
        sim=sim, worker_api_key="worker-secret", retry_initial_backoff_ms=0, **KEYS
    )
    body = {"messages": [{"role": "user", "content": "prompt-secret"}], "max_tokens": 1}
    shown = [str(await cluster.whole(CHAT, body, **bearer("client-secret")))]
    cluster.worker.settings.faults = [Fault("refuse", message="cannot do prompt-secret")]
    assert (await cluster.post(CHAT, body, **bearer("client-secret"))).status == 503
    for path in ("/workers", "/get_loads", "/engine_metrics", "/get_model_info"):
        shown += [(await cluster.get(path, **bearer(key))).text for key in KEYS.values()]
    async with cluster.session.get(cluster.router.metrics_url) as metrics:
        shown.append(await metrics.text())
    logged = [r.getMessage() for r in caplog.records if not r.name.startswith("tokenway_worker")]
    assert logged
    assert "-secret" not in "".join(shown + logged)


@pytest.mark.parametrize(("flags", "sent"), [({}, "Bearer k"), ({"api_key": "k"}, None)])
async def test_a_key_meant_for_the_router_stays_there(start, flags, sent):
    cluster = await start(count=0, **flags)
    async with scripted_worker() as worker:
        await cluster.whole("/workers", {"url": worker.url}, **bearer("k"))
        await cluster.whole("/generate", {}, **bearer("k"))
    assert worker.headers[0].get("Authorization") == sent


@pytest.mark.parametrize(
    ("flags", "warns"),
    [({"host": "0.0.0.0"}, True), ({"host": "0.0.0.0", "admin_api_key": "k"}, False), ({}, False)],
)
def test_open_admin_routes_on_a_public_address_are_warned_of(caplog, flags, warns):
    config = RouterConfig(**flags)
    warn_of_access(config, Tenants(config, config.read_tenants()))
    assert ("--admin-api-key" in caplog.text) == warns


@pytest.fixture
def pem(tmp_path):
    leaf = AUTHORITY.issue_cert("127.0.0.1")
    blobs = {"ca": AUTHORITY.cert_pem, "cert": leaf.cert_chain_pems[0], "key": leaf.private_key_pem}
    for name, blob in blobs.items():
        blob.write_to_path(tmp_path / name)
    return {name: str(tmp_path / name) for name in blobs}


async def test_clients_are_served_over_tls(start, pem):
    cluster = await start(server_cert_path=pem["cert"], server_key_path=pem["key"])
    trusting = ssl.create_default_context(cafile=pem["ca"])
    answer = await cluster.post("/generate", {**SHORT, "stream": True}, ssl=trusting)
    assert (cluster.url[:6], answer.events[-1]) == ("https:", "[DONE]")


@pytest.mark.parametrize("kind", ["http2", "grpcio", "http"])
@pytest.mark.parametrize("mutual", [False, True])
async def test_workers_are_reached_over_tls(start, tiny_model, pem, kind, mutual):
    sim = {"ssl_certfile": pem["cert"], "ssl_keyfile": pem["key"]}
    sim |= {"protocol": "http"} if kind == "http" else {}
    sim |= {"ssl_ca_certs": pem["ca"]} if mutual else {}
    flags = {"count": 0, "grpc_transport": "grpcio" if kind == "grpcio" else "http2"}
    trust = {"ca_cert_paths": [pem["ca"]]}
    identity = {"client_cert_path": pem["cert"], "client_key_path": pem["key"]}
    async with simulator(tiny_model, **sim) as worker:
        lacking = await start(**flags, **(trust if mutual else {}), worker_startup_timeout_secs=0.3)
        assert (await lacking.post("/workers", {"url": worker.url})).status == 503
        cluster = await start(**flags, **trust, **(identity if mutual else {}))
        await cluster.whole("/workers", {"url": worker.url})
        assert (await cluster.stream("/generate", SHORT))[-1]["output_ids"]
