import logging
import os
from contextlib import AsyncExitStack

import pytest

from tests.router.fleet.discovery.control_plane import ControlPlane, Namespace
from tests.support.processes import free_port
from tests.support.simulators import simulator


@pytest.fixture(autouse=True)
def no_other_cluster(monkeypatch, tmp_path):
    """The machine that runs the tests may itself be in a cluster, or have the keys to one."""
    for name in list(os.environ):
        if name.startswith(("KUBE", "HELM")) or name.upper().endswith("_PROXY"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "kubeconfig"))
    monkeypatch.setattr("tokenway.fleet.discovery.watching.SERVICE_ACCOUNT", tmp_path / "account")


@pytest.fixture(scope="session")
def plane(tmp_path_factory):
    with ControlPlane(tmp_path_factory.mktemp("control-plane")).running() as running:
        yield running


@pytest.fixture
def namespace(plane, tmp_path):
    plane.write_kubeconfig(tmp_path / "kubeconfig", plane.token)
    return Namespace(plane)


@pytest.fixture
def pod_port():
    return free_port()


@pytest.fixture
async def engine(tiny_model, pod_port):
    """Starts a simulator at a pod's address. All have one port, as pods do."""
    async with AsyncExitStack() as stack:

        async def start_engine(ip, **settings):
            running = simulator(tiny_model, host=ip, port=pod_port, **settings)
            return await stack.enter_async_context(running)

        yield start_engine


@pytest.fixture
def log(caplog):
    logger = logging.getLogger("tokenway.fleet.discovery")
    logger.addHandler(caplog.handler)
    with caplog.at_level(logging.DEBUG, logger.name):
        yield caplog
    logger.removeHandler(caplog.handler)
