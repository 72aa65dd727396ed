import asyncio
import base64
import json
import os
import re
import shlex
import subprocess
from pathlib import Path

import aiohttp
import pytest
import yaml

from tests.router.fleet.discovery.control_plane import Namespace
from tests.support.docs import example
from tests.support.processes import free_port, tokenway, wait_until_ready
from tests.support.tools import program
from tokenway.cli import router_parser
from tokenway.config import RouterConfig
from tokenway.config.options import read_flags
from tokenway.config.tenants import _FIELDS, key_digest

ROOT = Path(__file__).parents[4]
CHART = ROOT / "deploy/helm/tokenway"
DOCUMENTED_VALUES = yaml.safe_load(example("deployment.md", "prefillSelector"))
WITH_TENANTS = yaml.safe_load(example("deployment.md", "stateDir"))
DOCUMENTED_INSTALL = shlex.split(example("deployment.md", "helm install"))[1:]


@pytest.fixture
def helm(tmp_path):
    (tmp_path / "deploy").symlink_to(ROOT / "deploy")

    def run_helm(values, *arguments):
        (tmp_path / "values.yaml").write_text(json.dumps(values))
        command = [program("helm"), *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    return run_helm


@pytest.fixture
def render(helm):
    return lambda values: helm(values, "template", "tokenway", CHART, "--values", "values.yaml")


@pytest.fixture
def install(helm, plane, namespace):
    """Installs the chart as the docs say, in a new namespace that admits only restricted pods."""

    def install_chart(values):
        home = Namespace(plane, "restricted")
        result = helm(values, *DOCUMENTED_INSTALL, "--namespace", home.name)
        assert result.returncode == 0, result.stderr
        deployment = plane.call("GET", f"/apis/apps/v1/namespaces/{home.name}/deployments/tokenway")
        spec = deployment["spec"]["template"]["spec"]
        return home, home.create("pods", {"metadata": {"name": "router"}, "spec": spec})["spec"]

    return install_chart


def may(plane, home, verb, resource, where):
    asked = {"verb": verb, "resource": resource, "namespace": where}
    spec = {"user": f"system:serviceaccount:{home.name}:tokenway", "resourceAttributes": asked}
    path = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
    return plane.call("POST", path, {"spec": spec})["status"]["allowed"]


def settings_in(config_map, tmp_path):
    (tmp_path / "tokenway.yaml").write_text(config_map["data"]["tokenway.yaml"])
    arguments = ["--config", str(tmp_path / "tokenway.yaml")]
    config = read_flags(router_parser("tokenway", "").read(arguments), RouterConfig)
    config.check()
    return config


async def test_the_installed_router_finds_a_pod_serves_and_drains(
    install, plane, namespace, engine, pod_port, tmp_path
):
    ports = {"http": free_port(), "grpc": free_port(), "metrics": free_port()}
    values = {
        "host": "127.0.0.1",
        "port": ports["http"],
        "grpcPort": ports["grpc"],
        "metrics": {"port": ports["metrics"]},
        "processes": 2,
        "secretName": "keys",
        "discovery": {"selector": {"app": "llama"}, "namespace": namespace.name, "port": pod_port},
    }
    home, pod = install(values)
    [container] = pod["containers"]
    assert {port["name"]: port["containerPort"] for port in container["ports"]} == ports
    assert container["envFrom"] == [{"secretRef": {"name": "keys"}}]

    # What a kubelet would do: mount the file, set the Secret's variables, and give it a token.
    config = settings_in(plane.call("GET", f"{home.path}/configmaps/tokenway"), tmp_path)
    [mount] = [each["mountPath"] for each in container["volumeMounts"] if each["name"] == "config"]
    arguments = [word.replace(mount, str(tmp_path)) for word in container["args"]]
    token = home.token(pod["serviceAccountName"])
    env = os.environ | {"TOKENWAY_API_KEY": "hush"}
    env["KUBECONFIG"] = plane.write_kubeconfig(tmp_path / "own", token)
    delay = container["lifecycle"]["preStop"]["sleep"]["seconds"]
    assert pod["terminationGracePeriodSeconds"] > delay + config.shutdown_grace_period_secs

    worker, url = await engine("127.0.0.2", decode_step_seconds=0.02), f"http://{config.host}:"
    probes = {k: container[f"{k}Probe"]["httpGet"]["path"] for k in ("liveness", "readiness")}
    base = url + str(ports["http"])
    with tokenway(*arguments, env=env) as router:
        try:
            await asyncio.to_thread(wait_until_ready, base, router, path=probes["liveness"])
            async with aiohttp.ClientSession() as session:
                assert (await session.get(base + probes["readiness"])).status == 503
                namespace.add_pod("one", "127.0.0.2", {"app": "llama"})
                await asyncio.to_thread(wait_until_ready, base, router, path=probes["readiness"])
                assert (await session.get(f"{url}{ports['metrics']}/metrics")).status == 200
                body = {"text": "Hi", "sampling_params": {"max_new_tokens": 50, "ignore_eos": True}}
                assert (await session.post(base + "/generate", json=body)).status == 401
                reply = asyncio.ensure_future(
                    session.post(base + "/generate", json=body, headers={"X-Api-Key": "hush"})
                )
                await worker.until_running()
                router.terminate()
                assert len((await (await reply).json())["output_ids"]) == 50
        finally:
            router.terminate()
            await asyncio.to_thread(router.wait, 60)
    assert router.returncode == 0


def test_the_documented_values_give_a_pair_and_no_more_rights_than_it_needs(
    install, plane, namespace, tmp_path
):
    home, _ = install(DOCUMENTED_VALUES)
    config = settings_in(plane.call("GET", f"{home.path}/configmaps/tokenway"), tmp_path)
    assert config.prefill_selector == DOCUMENTED_VALUES["discovery"]["prefillSelector"]
    assert (config.pd_disaggregation, config.service_discovery_namespace) == (True, home.name)
    assert (config.processes, config.state_url) == (4, DOCUMENTED_VALUES["stateUrl"])
    assert config.max_payload_size == DOCUMENTED_VALUES["config"]["max_payload_size"]
    rights = {
        (verb, resource, where)
        for verb in ("get", "list", "watch", "create", "patch", "delete")
        for resource in ("pods", "secrets", "configmaps")
        for where in (home.name, namespace.name, "")
        if may(plane, home, verb, resource, where)
    }
    assert rights == {("list", "pods", home.name), ("watch", "pods", home.name)}


def test_only_discovery_brings_a_token_and_only_a_star_reaches_every_namespace(install, plane):
    home, pod = install({})
    assert not pod["automountServiceAccountToken"]
    assert not may(plane, home, "list", "pods", home.name)
    home, pod = install({"discovery": {"selector": {"app": "llama"}, "namespace": "*"}})
    assert pod["automountServiceAccountToken"] and may(plane, home, "watch", "pods", "")


def mounted_settings(plane, home, pod, root):
    """The router's settings, once its files lie under `root` as a kubelet would mount them."""
    [container], volumes = pod["containers"], {each["name"]: each for each in pod["volumes"]}
    for mount in container["volumeMounts"]:
        assert "subPath" not in mount
        folder, volume = root / mount["mountPath"].lstrip("/"), volumes[mount["name"]]
        folder.mkdir(parents=True, exist_ok=True)
        if secret := volume.get("secret"):
            files = plane.call("GET", f"{home.path}/secrets/{secret['secretName']}")["data"]
            for name, data in files.items():
                (folder / name).write_bytes(base64.b64decode(data))
    config_map = plane.call("GET", f"{home.path}/configmaps/tokenway")
    text = config_map["data"]["tokenway.yaml"].replace(": /", f": {root}/")
    return settings_in({"data": {"tokenway.yaml": text}}, root)


def test_tenants_change_in_place_and_the_store_gets_a_volume(install, helm, plane, tmp_path):
    def upgrade(values):
        result = helm(values, "upgrade", *DOCUMENTED_INSTALL[1:], "--namespace", home.name)
        assert result.returncode == 0, result.stderr
        path = f"/apis/apps/v1/namespaces/{home.name}/deployments/tokenway"
        return plane.call("GET", path)["spec"]

    home, _ = install({})
    deployment = upgrade(WITH_TENANTS)
    assert deployment["strategy"] == {"type": "Recreate"}
    body = {"metadata": {"name": "upgraded"}, "spec": deployment["template"]["spec"]}
    pod = home.create("pods", body)["spec"]
    config = mounted_settings(plane, home, pod, tmp_path)
    chat = config.read_tenants().by_digest[key_digest("k-chat")]
    assert (chat.name, chat.priority, chat.tokens_per_minute) == ("chat", "high", 5_000_000)

    [volume] = [each for each in pod["volumes"] if "persistentVolumeClaim" in each]
    [mount] = [m for m in pod["containers"][0]["volumeMounts"] if m["name"] == volume["name"]]
    assert config.state_dir.startswith(f"{tmp_path}{mount['mountPath']}/")
    assert "readOnly" not in mount and pod["securityContext"]["fsGroup"]
    claim = f"{home.path}/persistentvolumeclaims/{volume['persistentVolumeClaim']['claimName']}"
    assert plane.call("GET", claim)["spec"]["resources"]["requests"] == {"storage": "2Gi"}

    assert upgrade(WITH_TENANTS | {"tenants": {"list": []}}) == deployment
    assert mounted_settings(plane, home, pod, tmp_path).read_tenants().by_digest == {}
    assert upgrade({"replicas": 2})["strategy"]["rollingUpdate"]["maxUnavailable"] == 0
    assert "deletionTimestamp" not in plane.call("GET", claim)["metadata"]


def test_a_secret_and_a_claim_that_exist_are_used(install, plane, tmp_path):
    tenants, state = {"secretName": "teams", "key": "t.yml"}, {"existingClaim": "old", "fsGroup": 0}
    home, pod = install({"tenants": tenants, "stateDir": state})
    file = {"t.yml": "- {name: batch, keys: [k]}"}
    home.create("secrets", {"metadata": {"name": "teams"}, "stringData": file})
    assert "batch" in mounted_settings(plane, home, pod, tmp_path).read_tenants().by_name
    assert {"claimName": "old"} in [each.get("persistentVolumeClaim") for each in pod["volumes"]]
    assert plane.call("GET", f"{home.path}/persistentvolumeclaims")["items"] == []
    assert "fsGroup" not in pod["securityContext"]


def test_the_schema_knows_each_field_of_a_tenant():
    schema = json.loads((CHART / "values.schema.json").read_text())
    tenant = schema["properties"]["tenants"]["properties"]["list"]["items"]
    assert tenant["properties"].keys() == set(_FIELDS)


def test_the_probes_follow_tls(render):
    rendered = render({"config": {"tls-cert-path": "/tls/tls.crt"}}).stdout
    assert re.findall(r"scheme: (\w+)", rendered) == ["HTTPS"] * 3


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"config": {"api-key": "hush"}}, "put it in the Secret, as TOKENWAY_API_KEY"),
        ({"stateUrl": "redis://:hush@valkey"}, "put it in the Secret, as TOKENWAY_STATE_URL"),
        ({"config": {"port": 1}}, "config.port has a value of its own"),
        ({"replicaCount": 2}, "replicaCount"),
        ({"config": {"tenant_api_keys": ["a:hush"]}}, "put it in the Secret"),
        ({"tenants": {"list": [{"name": "a", "keys": ["hush"], "wieght": 2}]}}, "wieght"),
        ({"tenants": {"list": [], "secretName": "a"}}, "not both"),
        ({"stateDir": {"size": "1Gi"}, "replicas": 2}, "stateDir is for one replica"),
        ({"stateDir": {"existingClaim": "a"}, "stateUrl": "redis://v"}, "without a stateUrl"),
        ({"stateDir": {"existingClaim": "a", "size": "1Gi"}}, "does not go with"),
    ],
)
def test_a_wrong_value_is_named(render, values, named):
    result = render(values)
    assert result.returncode == 1 and named in result.stderr and "hush" not in result.stderr
