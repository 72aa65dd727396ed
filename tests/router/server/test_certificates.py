import asyncio
import ssl

import aiohttp
import grpc
import pytest
import trustme
from grpc_health.v1.health_pb2 import HealthCheckRequest
from grpc_health.v1.health_pb2_grpc import HealthStub

from tests.router.peers.one_router import ENDLESS, SLOW, begin, was_aborted
from tests.support.mounts import until_loaded, until_refused
from tests.support.peers import eventually
from tests.support.routing import body, route
from tests.support.simulators import simulator, until
from tokenway.config import RouterConfig
from tokenway.config.options import ConfigError

OLD, NEW = trustme.CA(), trustme.CA()


def issue(authority):
    leaf = authority.issue_cert("127.0.0.1")
    return {"cert": leaf.cert_chain_pems[0].bytes(), "key": leaf.private_key_pem.bytes()}


def trusting(authority):
    return ssl.create_default_context(cadata=authority.cert_pem.bytes().decode())


async def doors_trusted_by(authority, client):
    """Whether a new connection to each of the two doors succeeds."""
    credentials = grpc.ssl_channel_credentials(authority.cert_pem.bytes())
    async with grpc.aio.secure_channel(f"127.0.0.1:{client.router.grpc_port}", credentials) as line:
        calls = (
            client.get("/health", ssl=trusting(authority)),
            HealthStub(line).Check(HealthCheckRequest()),
        )
        answers = await asyncio.gather(*calls, return_exceptions=True)
    return [not isinstance(a, aiohttp.ClientSSLError | grpc.aio.AioRpcError) for a in answers]


async def test_both_doors_take_a_new_certificate_once_its_key_has_come(serve, mount, workers):
    mount.update(**issue(OLD))
    files, new = (mount / "cert", mount / "key"), issue(NEW)
    flags = "--grpc-port", 0, "--worker-urls", workers[0].url
    client = await serve("--tls-cert-path", files[0], "--tls-key-path", files[1], *flags)
    await until(client.router.registry.is_ready)
    earlier = {"ssl": trusting(OLD)}
    stream = client.whole("/generate", body([5], ENDLESS, rid="long"), **earlier)
    stream = asyncio.create_task(stream)
    await workers[0].until_running()

    mount.update(cert=new["cert"])
    await until_refused(client, "server_tls")
    assert await doors_trusted_by(OLD, client) == [True, True]
    mount.update(key=new["key"])
    await until_loaded(client, "server_tls", *files)
    assert await doors_trusted_by(NEW, client) == [True, True]
    assert await doors_trusted_by(OLD, client) == [False, False]
    await client.whole("/abort_request", {"rid": "long"}, ssl=trusting(NEW))
    assert await was_aborted(stream)


@pytest.mark.parametrize("kind", ["http2", "grpcio", "http"])
async def test_a_worker_that_returns_under_a_new_authority_is_reached(
    serve, mount, tiny_model, kind
):
    def worker_under(authority, port=0):
        own = issue(authority)
        mount.update(own_cert=own["cert"], own_key=own["key"], own_ca=authority.cert_pem.bytes())
        files = {"ssl_certfile": "own_cert", "ssl_keyfile": "own_key", "ssl_ca_certs": "own_ca"}
        flags = {flag: mount / name for flag, name in files.items()}
        protocol = "http" if kind == "http" else "grpc"
        return simulator(tiny_model, protocol=protocol, port=port, **flags, **SLOW)

    mount.update(ca=OLD.cert_pem.bytes(), **issue(OLD))
    files = mount / "ca", mount / "cert", mount / "key"
    async with worker_under(OLD) as worker:
        client = await serve(
            *("--ca-cert-paths", files[0], "--client-cert-path", files[1]),
            *("--client-key-path", files[2], "--worker-urls", worker.url),
            *("--grpc-transport", "grpcio" if kind == "grpcio" else "http2"),
            *("--health-check-interval-secs", 0.05, "--disable-retries"),
        )
        await until(client.router.registry.is_ready)
        mount.update(ca=NEW.cert_pem.bytes()[:-100])
        await until_refused(client, "worker_tls")
        await route(client, [5])

        request = await begin(client, [worker], rid="long")
        mount.update(ca=b"# \xc3\xa9\r\n" + OLD.cert_pem.bytes() + NEW.cert_pem.bytes())
        await until_loaded(client, "worker_tls", *files)
        await route(client, [5])
        await client.whole("/abort_request", {"rid": "long"})
        assert await was_aborted(request)

    mount.update(ca=NEW.cert_pem.bytes(), **issue(NEW))
    await until_loaded(client, "worker_tls", *files)
    async with worker_under(NEW, worker.port):

        async def is_served():
            return (await client.post("/generate", body([5]))).status == 200

        await eventually(is_served)


def test_a_file_that_cannot_be_used_is_named_at_the_start(tmp_path):
    (empty := tmp_path / "empty.pem").touch()
    with pytest.raises(ConfigError, match=r"--ca-cert-paths.*absent\.pem"):
        RouterConfig(ca_cert_paths=[str(tmp_path / "absent.pem")]).check()
    with pytest.raises(ConfigError, match=r"empty\.pem must hold whole PEM"):
        RouterConfig(ca_cert_paths=[str(empty)]).check()
    with pytest.raises(ConfigError, match=r"--tls-cert-path.*empty\.pem must hold a whole PEM"):
        RouterConfig(server_cert_path=str(empty)).read_server_tls()


@pytest.mark.parametrize("key", [b"", issue(NEW)["key"]], ids=["empty", "another's"])
def test_a_wrong_key_is_explained(mount, key):
    mount.update(cert=issue(OLD)["cert"], key=key)
    config = RouterConfig(server_cert_path=str(mount / "cert"), server_key_path=str(mount / "key"))
    with pytest.raises(ConfigError, match="certificate with its own key") as caught:
        config.read_server_tls()
    assert "seek" not in str(caught.value)
