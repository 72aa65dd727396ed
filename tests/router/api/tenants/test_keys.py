"""Whose request it is, and which routes a tenant's key opens."""

import asyncio
from collections import defaultdict

import grpc
import pytest
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc
from playwright.async_api import expect

from tests.router.api.grpc.support import generate
from tests.support.routing import body
from tests.support.scripted_worker import scripted_worker
from tests.support.simulators import until
from tests.support.tenants import ADMIN, key_of, tenant_flags
from tokenway.api.access import Tenants
from tokenway.config import RouterConfig
from tokenway.config.options import ConfigError
from tokenway.v1 import inference_pb2 as pb


async def tenant_of(cluster, call):
    """The tenant that the pipeline gets for this request."""
    traffic = cluster.router.pipeline.traffic
    traffic.pause()
    answer = asyncio.ensure_future(call)
    await until(lambda: traffic.tickets)
    [ticket] = traffic.tickets
    traffic.resume()
    assert getattr(await answer, "status", 200) == 200
    await until(lambda: not traffic.tickets)
    return ticket.tenant


async def at_both_doors(cluster, headers):
    metadata = [(name.lower(), value) for name, value in headers.items()]
    tenant = await tenant_of(cluster, cluster.post("/generate", body([5]), headers=headers))
    assert tenant == await tenant_of(cluster, cluster.door.Generate(generate(), metadata=metadata))
    return tenant


async def code_of(call):
    await asyncio.gather(call, return_exceptions=True)
    return await call.code()


async def test_a_key_names_its_tenant_whatever_the_header_says(open_door, tmp_path, caplog):
    flags = tenant_flags(tmp_path, chat={"priority": "high"})
    cluster = await open_door(
        **flags, api_key="k", tenant_api_keys=["batch:k-batch"], trust_tenant_header=True
    )
    claim = {"X-SMG-Tenant-Id": "chat"}
    assert (await at_both_doors(cluster, {"X-Api-Key": "k-chat"})).priority == "high"
    assert (await at_both_doors(cluster, key_of("batch")["headers"] | claim)).owner == "batch"
    assert (await at_both_doors(cluster, {"X-Api-Key": "k"} | claim)).owner == "default"
    for headers in claim, ADMIN["headers"], key_of("nobody")["headers"]:
        assert (await cluster.post("/generate", body([5]), headers=headers)).status == 401
    assert await code_of(cluster.door.Generate(generate())) == grpc.StatusCode.UNAUTHENTICATED
    assert "not one of the clients' keys" in (await cluster.get("/v1/models", **ADMIN)).text
    assert "admin routes" in (await cluster.get("/workers", **key_of("chat"))).text
    assert "--trust-tenant-header has no effect" in caplog.text


async def test_a_trusted_header_adds_no_names(open_door, tmp_path):
    (path := tmp_path / "t.yaml").write_text("[{name: chat}, {name: default, priority: low}]")
    flags = {"tenants_file": str(path), "trust_tenant_header": True, "tenant_header_name": "X-Team"}
    cluster = await open_door(**flags)
    for headers, expected in [
        ({"X-Team": "chat"}, ("chat", "chat", "normal")),
        ({"X-Team": "new"}, ("default", "new", "low")),
        ({"X-SMG-Tenant-Id": "chat"}, ("default", "default", "low")),
    ]:
        tenant = await at_both_doors(cluster, headers)
        assert (tenant.name, tenant.owner, tenant.priority) == expected
    refused = await cluster.post("/generate", body([5]), headers={"X-Team": 'a"} 1'})
    assert (refused.status, refused.error["message"][:7]) == (400, "X-Team:")

    config = RouterConfig(**flags)
    tenants = Tenants(config, config.read_tenants())
    with pytest.raises(ConfigError, match="restart"):
        tenants.replace(RouterConfig(tenant_api_keys=["a:k"]).read_tenants())


async def test_the_header_is_not_trusted_unasked(open_door, caplog):
    cluster = await open_door(tenant_header_name="X-Team")
    assert (await at_both_doors(cluster, {"X-Team": "a"})).owner == "default"
    assert "--tenant-header-name has no effect" in caplog.text


async def test_a_file_without_tenants_lets_nobody_in(start, tmp_path):
    cluster = await start(count=0, **tenant_flags(tmp_path))
    assert (await cluster.get("/v1/models")).status == 401


@pytest.mark.parametrize(
    ("flags", "status"), [({"admin_api_key": "k"}, 401), ({"api_key": "k"}, 401), ({}, 403)]
)
async def test_a_tenants_key_opens_no_admin_route(open_door, flags, status):
    cluster = await open_door(count=0, tenant_api_keys=["a:k-a", "default:k-default"], **flags)
    described = (await cluster.get("/openapi.json", **key_of("a"))).json["paths"]
    admin = [
        (method, path.format_map(defaultdict(lambda: "x")))
        for path, methods in described.items()
        for method, operation in methods.items()
        if operation["tags"] == ["admin"]
    ]
    assert {("get", "/status"), ("post", "/workers"), ("post", "/sessions")} < set(admin)
    for method, path in admin:
        for options in key_of("a"), key_of("default"), {}:
            assert (await cluster.call(method, path, **options)).status == status, path
    assert (await cluster.get("/workers", headers={"X-Api-Key": "k"})).status == (
        200 if flags else 403
    )
    assert (await cluster.get("/openapi.json")).status == 401

    key, codes = [("x-api-key", "k-a")], grpc.StatusCode
    abort = cluster.door.Abort(pb.AbortRequest(abort_all=True), metadata=key)
    assert await code_of(abort) == (codes.UNAUTHENTICATED if flags else codes.PERMISSION_DENIED)
    reflect = reflection_pb2_grpc.ServerReflectionStub(cluster.channel).ServerReflectionInfo
    asked = [reflection_pb2.ServerReflectionRequest(list_services="")]
    assert (await reflect(iter(asked), metadata=key).read()).list_services_response.service
    assert await reflect(iter(asked)).code() == codes.UNAUTHENTICATED


async def test_a_tenants_key_reaches_no_worker(start, tmp_path):
    for flags in tenant_flags(tmp_path, a={}), {"tenant_api_keys": ["a:k-a"]}:
        cluster = await start(count=0, **flags | {"admin_api_key": "k-admin"})
        async with scripted_worker() as worker:
            await cluster.whole("/workers", {"url": worker.url}, **ADMIN)
            await cluster.whole("/generate", {}, **key_of("a"))
            await cluster.whole("/generate", {}, headers={"X-Api-Key": "k-a"})
        assert len(worker.headers) == 2
        assert "k-a" not in str(worker.headers)


async def test_the_status_page_says_why_it_is_closed(start, page):
    cluster = await start(count=0, tenant_api_keys=["a:k-a"])
    await page.goto(cluster.url)
    await expect(page.locator("#state")).to_contain_text("--admin-api-key", timeout=30_000)
    await expect(page.locator("#unreachable")).to_be_hidden()
