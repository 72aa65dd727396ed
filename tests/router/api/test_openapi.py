import json
import re

from openapi_schema_validator import OAS31Validator
from openapi_spec_validator import validate

from tests.support.clusters import CHAT, HELLO
from tokenway.api.http.openapi import OPERATIONS

KEY = {"headers": {"X-Api-Key": "client"}}


def is_valid(document, holder, value):
    schema = holder["content"]["application/json"]["schema"]
    return OAS31Validator({**schema, "components": document["components"]}).is_valid(value)


async def test_the_description_is_valid_and_has_every_route_with_its_key(start):
    cluster = await start(api_key="client", admin_api_key="admin")
    assert (await cluster.get("/openapi.json")).status == 401
    document = (await cluster.get("/openapi.json", **KEY)).json
    validate(document)
    described = {
        (method.upper(), path): operation
        for path, operations in document["paths"].items()
        for method, operation in operations.items()
    }
    served = {
        (route.method, "/" + route.resource.canonical.strip("/"))
        for route in cluster.router.listener.runner.app.router.routes()
        if route.method != "HEAD"
    }
    assert described.keys() == {
        (method, path.replace("/v1/v1/", "/v1/")) for method, path in served
    }
    assert {tuple(name.split()) for name in OPERATIONS} <= served
    assert "admin" not in json.dumps(described["POST", "/generate"])
    for (method, path), operation in described.items():
        schemes = {name for choice in operation["security"] for name in choice}
        path = re.sub(r"\{\w+\}", "x", path)
        assert ((await cluster.call(method, path)).status == 401) == bool(schemes), path
        if "adminHeader" in schemes:
            assert (await cluster.call(method, path, **KEY)).status == 401


async def test_the_schemas_agree_with_the_router(single):
    document = (await single.get("/openapi.json")).json
    cases = [
        ("/generate", {"text": "a", "sampling_params": {"stop": "b"}, "return_logprob": True}, 200),
        ("/generate", {"input_ids": [[5], [6]], "sampling_params": {"stop": ["b"]}}, 200),
        ("/generate", {"text": "a", "sampling_params": {"top_p": 2}}, 400),
        ("/generate", {"text": "a", "sampling_params": {"stream_interval": 0}}, 400),
        ("/generate", {"input_ids": [-1]}, 400),
        (CHAT, {"messages": HELLO, "max_tokens": 1, "user": "u"}, 200),
        (CHAT, {"messages": HELLO, "n": 0}, 400),
        (CHAT, {"messages": [{"role": "robot"}]}, 400),
        ("/v1/completions", {}, 400),
        ("/v1/tokenize", {"messages": HELLO}, 200),
        ("/workers", {"url": "x", "bootstrap_port": 0}, 400),
        ("/pause_generation", {"mode": "soon"}, 400),
    ]
    for path, body, status in cases:
        operation, answer = document["paths"][path]["post"], await single.post(path, body)
        assert answer.status == status, answer.text
        assert is_valid(document, operation["requestBody"], body) == (status == 200), body
        if status != 200 or path == "/generate":
            response = operation["responses"]["200" if status == 200 else "default"]
            assert is_valid(document, response, answer.json)
            assert not is_valid(document, response, {})
