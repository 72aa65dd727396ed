import asyncio
import re
import shutil
import sys

import pytest

from tests.router.fleet.discovery.control_plane import Namespace
from tests.support.simulators import until
from tokenway.config import RouterConfig
from tokenway.config.options import ConfigError
from tokenway.server import open_router

ONE, TWO, THREE = "127.0.0.2", "127.0.0.3", "127.0.0.4"
LLAMA = {"app": "llama"}
PREFILL, DECODE = LLAMA | {"role": "prefill"}, LLAMA | {"role": "decode"}


def generate(tokens=4):
    return {"text": "Hi", "sampling_params": {"max_new_tokens": tokens, "ignore_eos": True}}


@pytest.fixture
def discover(start, namespace, pod_port):
    async def start_router(layout="single", **flags):
        given = {"service_discovery_namespace": namespace.name, "service_discovery_port": pod_port}
        return await start(layout, count=0, service_discovery=True, **(given | flags))

    return start_router


async def until_workers(cluster, *hosts):
    def seen():
        return {m.address.host: m.worker.healthy for m in cluster.router.registry.members}

    async with asyncio.timeout(60):
        while seen() != dict.fromkeys(hosts, True):
            await asyncio.sleep(0.01)


async def test_workers_follow_readiness_and_labels(discover, namespace, engine, plane):
    grpc, http = await engine(ONE), await engine(TWO, protocol="http")
    await engine(THREE)
    namespace.add_pod("one", ONE, LLAMA)
    namespace.add_pod("two", TWO, LLAMA, ready=False)
    namespace.add_pod("other", THREE, {"app": "qwen"})
    Namespace(plane).add_pod("elsewhere", THREE, LLAMA)
    cluster = await discover(selector=LLAMA, policy="round_robin")
    await until_workers(cluster, ONE)

    namespace.set_ready("two", True)
    await until_workers(cluster, ONE, TWO)
    assert (await cluster.get("/list_workers")).json["urls"] == [grpc.url, http.url]
    for _ in range(2):
        await cluster.whole("/generate", generate())
    assert (grpc.tokens_generated, http.tokens_generated) == (4, 4)

    namespace.set_ready("one", False)
    await until_workers(cluster, TWO)
    namespace.patch_pod("other", {"metadata": {"labels": LLAMA}})
    namespace.patch_pod("two", {"metadata": {"labels": {"app": "retired"}}})
    await until_workers(cluster, THREE)
    namespace.delete_pod("other")
    await until_workers(cluster)


@pytest.mark.parametrize("protocol", ["grpc", "http"])
async def test_a_terminating_pod_finishes_its_streams(discover, namespace, engine, protocol):
    worker = await engine(ONE, protocol=protocol, decode_step_seconds=0.2)
    namespace.add_pod("one", ONE, LLAMA)
    cluster = await discover(selector=LLAMA, service_discovery_protocol=protocol)
    await until_workers(cluster, ONE)
    stream = asyncio.create_task(cluster.stream("/generate", generate(300)))
    await worker.until_running()

    namespace.delete_pod("one", grace=600)
    await until_workers(cluster)
    assert worker.running and (await cluster.get("/readiness")).status == 503
    worker.settings.decode_step_seconds = 0.002
    assert (await stream)[-1]["meta_info"]["completion_tokens"] == 300


@pytest.mark.parametrize("protocol", ["grpc", "http"])
async def test_a_pair_meets_at_the_annotated_port(discover, namespace, engine, protocol, log):
    prefill = await engine(ONE, protocol=protocol, disaggregation_mode="prefill")
    decode = await engine(TWO, protocol=protocol, disaggregation_mode="decode")
    namespace.add_pod("p", ONE, PREFILL, annotations={"sglang.ai/bootstrap-port": "1234"})
    namespace.add_pod("d", TWO, DECODE)
    cluster = await discover("pair", prefill_selector=PREFILL, decode_selector=DECODE)
    await until_workers(cluster, ONE, TWO)
    workers = (await cluster.get("/workers")).json["workers"]
    assert {(w["url"], w["worker_type"], w["bootstrap_port"]) for w in workers} == {
        (prefill.url, "prefill", 1234),
        (decode.url, "decode", None),
    }

    namespace.patch_pod("p", {"metadata": {"annotations": {"sglang.ai/bootstrap-port": "soon"}}})
    await until(lambda: "sglang.ai/bootstrap-port is 'soon', which is no port" in log.text)
    await until_workers(cluster, ONE, TWO)
    assert len((await cluster.whole("/generate", generate()))["output_ids"]) == 4


async def test_an_address_outlives_the_pod_that_had_it_first(discover, namespace, engine):
    by_hand = await engine(TWO)
    await engine(ONE)
    await engine(THREE)
    cluster = await discover(selector=LLAMA)
    await cluster.whole("/workers", {"url": by_hand.url})
    for name, ip in ("twin", TWO), ("old", ONE), ("new", ONE):
        namespace.add_pod(name, ip, LLAMA)
    await until_workers(cluster, ONE, TWO)
    namespace.delete_pod("old")
    namespace.delete_pod("twin")
    namespace.add_pod("last", THREE, LLAMA)
    await until_workers(cluster, ONE, TWO, THREE)


async def test_a_pod_removed_by_hand_returns_with_the_next_listing(
    discover, namespace, engine, monkeypatch
):
    monkeypatch.setattr("tokenway.fleet.discovery.watching._WATCH_SECONDS", 0.1)
    await engine(ONE)
    namespace.add_pod("one", ONE, LLAMA)
    cluster = await discover(selector=LLAMA)
    await until_workers(cluster, ONE)
    [first] = cluster.router.registry.members
    assert (await cluster.call("DELETE", f"/workers/{first.id}")).status == 200
    await until_workers(cluster, ONE)
    assert cluster.router.registry.members != [first]
    namespace.delete_pod("one")
    await until_workers(cluster)


async def test_a_pod_that_is_ready_before_it_listens_joins_later(discover, namespace, engine, log):
    late = await engine(TWO)
    await late.stop()
    namespace.add_pod("late", TWO, LLAMA)
    cluster = await discover(selector=LLAMA)
    await until(lambda: "check --service-discovery-port" in log.text)
    await engine(TWO)
    await until_workers(cluster, TWO)


async def test_an_expired_watch_is_replaced(discover, namespace, engine, plane, log):
    await engine(ONE)
    await engine(TWO)
    namespace.add_pod("one", ONE, LLAMA)
    cluster = await discover(selector=LLAMA)
    await until_workers(cluster, ONE)
    [member] = cluster.router.registry.members
    plane.forget_history()
    await until(lambda: "has expired" in log.text)
    namespace.add_pod("two", TWO, LLAMA)
    await until_workers(cluster, ONE, TWO)
    assert cluster.router.registry.members[0] is member


async def test_it_serves_without_the_api_server_and_catches_up(
    discover, namespace, engine, plane, log
):
    for name, ip in ("one", ONE), ("two", TWO):
        await engine(ip)
        namespace.add_pod(name, ip, LLAMA)
    cluster = await discover(selector=LLAMA)
    await until_workers(cluster, ONE, TWO)

    plane.stop_server()
    try:
        await until(lambda: "will retry" in log.text)
        plane.etcdctl("del", f"/registry/pods/{namespace.name}/one")
        assert len((await cluster.whole("/generate", generate()))["output_ids"]) == 4
        assert len(cluster.router.registry.members) == 2
    finally:
        await asyncio.to_thread(plane.start_server)
    await until_workers(cluster, TWO)
    await engine(THREE)
    namespace.add_pod("three", THREE, LLAMA)
    await until_workers(cluster, TWO, THREE)


async def test_in_a_pod_it_uses_its_account_and_the_next_token(
    discover, namespace, engine, plane, log, tmp_path, monkeypatch
):
    account = tmp_path / "account"
    account.mkdir()
    shutil.copy(plane.ca, account)
    (account / "namespace").write_text(namespace.name)
    (account / "token").write_text("expired")
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(plane.port))
    monkeypatch.delenv("KUBECONFIG")
    await engine(ONE)
    namespace.add_pod("one", ONE, LLAMA)
    cluster = await discover(selector=LLAMA)
    await until(lambda: "Unauthorized" in log.text)

    (account / "token").write_text(namespace.token("default"))
    await until(lambda: "it needs `list` and `watch` on pods" in log.text)
    binding = {
        "metadata": {"name": "late"},
        "roleRef": {"kind": "ClusterRole", "name": "cluster-admin"},
        "subjects": [{"kind": "ServiceAccount", "name": "default"}],
    }
    path = f"/apis/rbac.authorization.k8s.io/v1/namespaces/{namespace.name}/rolebindings"
    plane.call("POST", path, binding)
    await until_workers(cluster, ONE)


PAIR = {"pd_disaggregation": True}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({}, "--service-discovery needs --selector"),
        ({"service_discovery": False, "selector": LLAMA}, "--selector needs --service-discovery"),
        ({"decode_selector": DECODE}, "need --pd-disaggregation"),
        ({**PAIR, "selector": LLAMA}, "not --selector"),
        ({**PAIR, "prefill_selector": LLAMA, "decode_selector": DECODE}, "that the other lacks"),
        ({"selector": LLAMA, "service_discovery_namespace": "a/b"}, "'a/b' is no namespace name"),
        ({"selector": LLAMA}, "kubeconfig does not exist"),
    ],
)
async def test_discovery_that_cannot_work_stops_the_start(flags, message):
    config = RouterConfig(**{"service_discovery": True, "port": 0, "prometheus_port": 0} | flags)
    with pytest.raises(ConfigError, match=re.escape(message)):
        async with open_router(config):
            pass


async def test_the_missing_extra_is_named(start, monkeypatch):
    monkeypatch.setitem(sys.modules, "lightkube", None)
    with pytest.raises(ConfigError, match=re.escape("pip install '.[kubernetes]'")):
        await start(count=0, service_discovery=True, selector=LLAMA)


async def test_a_broken_kubeconfig_is_named_and_not_quoted(start, tmp_path):
    (tmp_path / "kubeconfig").write_text("users: [{token: hush\n")
    with pytest.raises(ConfigError, match=r"cannot use .*kubeconfig") as raised:
        await start(count=0, service_discovery=True, selector=LLAMA)
    assert "hush" not in str(raised.value)
