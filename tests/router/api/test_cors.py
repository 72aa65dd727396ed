"""Which pages may call the router."""

import json
from contextlib import asynccontextmanager

import pytest
from aiohttp import web

from tests.pipeline.sessions.support import Agent
from tests.router.backends.test_openai_workers import PlainWorker
from tests.support.clusters import CHAT, HELLO, parse_events
from tests.support.replies import add_up_chat
from tests.support.routing import join
from tokenway.api.http.listening import listen
from tokenway.config import RouterConfig
from tokenway.config.options import ConfigError

APP, OTHER = "https://app.example.com", "https://app.example.com.other.example"
ALLOW = "Access-Control-Allow-Origin"
BODY = {"messages": HELLO, "max_tokens": 6, "temperature": 0}
# What the vendors' JavaScript SDKs send, beside the key.
SDK_HEADERS = {
    "Content-Type": "application/json",
    "X-Stainless-Retry-Count": "0",
    "Anthropic-Version": "2023-06-01",
    "Anthropic-Dangerous-Direct-Browser-Access": "true",
}
FETCH = """async ([url, options]) => {
    try {
        const reply = await fetch(url, options);
        const headers = Object.fromEntries(reply.headers);
        return {status: reply.status, headers, text: await reply.text()};
    } catch (error) {
        return error.name;
    }
}"""


@asynccontextmanager
async def site():
    async def home(_):
        return web.Response(text="<!doctype html>", content_type="text/html")

    app = web.Application()
    app.router.add_get("/", home)
    async with listen(app, "127.0.0.1", 0, "port") as listener:
        yield listener.url


async def preflight(cluster, path, origin=APP, method="POST"):
    headers = {"Origin": origin, "Access-Control-Request-Method": method}
    return await cluster.call("OPTIONS", path, headers=headers)


def cors_headers(answer):
    return {name for name in answer.headers if name.lower().startswith("access-control-")}


async def test_a_browser_chats_from_a_listed_origin_and_from_no_other(start, page):
    async def fetch(path, body=None, key="key"):
        options = {"headers": SDK_HEADERS | {"Authorization": f"Bearer {key}"} if key else {}}
        if body:
            options |= {"method": "POST", "body": json.dumps(body)}
        return await page.evaluate(FETCH, [cluster.url + path, options])

    async with site() as listed, site() as unlisted:
        cluster = await start(api_key="key", cors_allowed_origins=[listed.upper() + "/"])
        await page.goto(listed)
        whole = await fetch(CHAT, BODY | {"model": "gpt-4o"})
        [choice] = json.loads(whole["text"])["choices"]
        assert whole["headers"].keys() >= {"x-request-id", "x-tokenway-warning"}
        *events, done = parse_events((await fetch(CHAT, BODY | {"stream": True}))["text"])
        [streamed] = add_up_chat(events)
        assert (streamed["message"]["content"], done) == (choice["message"]["content"], "[DONE]")
        assert (await fetch("/v1/messages", BODY))["status"] == 200
        assert (await fetch(CHAT, BODY, key="wrong"))["status"] == 401
        assert (await fetch("/v1/nothing"))["status"] == 404
        assert await fetch("/workers") == await fetch("/workers", key=None) == "TypeError"

        generated = cluster.worker.tokens_generated
        await page.goto(unlisted)
        assert await fetch(CHAT, BODY) == await fetch("/health", key=None) == "TypeError"
        assert cluster.worker.tokens_generated == generated

        await page.goto(listed)
        await cluster.worker.stop()
        refused = await fetch(CHAT, BODY)
        assert (refused["status"], refused["headers"]["retry-after"]) == (503, "1")


async def test_every_kind_of_reply_names_a_listed_origin_and_no_other(start):
    flags = {"max_concurrent_requests": 1, "queue_size": 0}
    cluster = await start(sim={"num_layers": 48}, cors_allowed_origins=[APP], **flags)
    session = (await Agent.open(cluster)).path
    large = {"input_ids": [5] * 7000, "return_routed_experts": True}  # its reply is sent in pieces
    calls = [
        (200, "POST", path, BODY | {"stream": stream}, {})
        for path in (CHAT, CHAT + "/", session + CHAT)
        for stream in (False, True)
    ] + [
        (200, "POST", "/generate", large | {"sampling_params": {"max_new_tokens": 1}}, {}),
        (200, "POST", CHAT, BODY, {"expect100": True}),
        (200, "GET", "/v1/models", None, {}),
        (400, "POST", CHAT, b"{", {}),
        (404, "DELETE", "/v1/responses/resp_1", None, {}),
        (405, "GET", CHAT, None, {}),
    ]

    async def check(status, method, path, body, options):
        for origin, allowed in (APP, [APP]), (OTHER, []), (None, []):
            headers = {"Origin": origin} if origin else {}
            answer = await cluster.call(method, path, body, headers=headers, **options)
            assert (answer.status, answer.headers["Vary"]) == (status, "Origin"), answer.text
            assert answer.headers.getall(ALLOW, []) == allowed

    for call in calls:
        await check(*call)
    cluster.worker.settings.decode_step_seconds = 60
    async with cluster.session.post(cluster.url + CHAT, json=BODY | {"stream": True}):
        await check(429, "POST", CHAT, BODY, {})
    assert (await preflight(cluster, session + CHAT)).status == 204
    refused = await preflight(cluster, CHAT, OTHER)
    assert (refused.status, cors_headers(refused)) == (403, set())
    assert "--cors-allowed-origins" in refused.error["message"]


async def test_a_star_opens_all_but_the_admin_routes(start):
    cluster = await start(cors_allowed_origins=["*"])
    assert (await preflight(cluster, CHAT, "null")).headers[ALLOW] == "*"
    assert (await cluster.post(CHAT, BODY, headers={"Origin": OTHER})).headers[ALLOW] == "*"
    for path in "/workers", "/workers/", "//workers", "/workers/a", "/sessions/a", "/status":
        for method in "GET", "POST", "PUT":
            answer = await preflight(cluster, path, method=method)
            assert (answer.status, cors_headers(answer)) == (403, set())
        assert not cors_headers(await cluster.get(path, headers={"Origin": APP}))


@pytest.mark.parametrize("origins", [[], [APP]])
async def test_a_workers_own_allowance_does_not_pass(start, origins):
    async def allow_all(_, response):
        response.headers.update({ALLOW: "*", "Access-Control-Allow-Credentials": "true"})
        response.headers["Vary"] = "Accept-Encoding"

    worker, cluster = PlainWorker("vllm", None), await start(count=0, cors_allowed_origins=origins)
    worker.app.on_response_prepare.append(allow_all)
    async with listen(worker.app, "127.0.0.1", 0, "port") as listener:
        worker.url = listener.url
        await join(cluster, worker)
        for status, fields in (200, {}), (200, {"stream": True}), (404, {"model": "other"}):
            answer = await cluster.post(CHAT, BODY | fields, headers={"Origin": OTHER})
            assert (answer.status, cors_headers(answer)) == (status, set())
            answer = await cluster.post(CHAT, BODY | fields, headers={"Origin": APP})
            assert answer.headers.getall(ALLOW, []) == origins
            assert answer.headers.getall("Vary", []) == ["Origin"] * len(origins)
    assert (await preflight(cluster, CHAT)).status == (204 if origins else 405)


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ("HTTPS://App.Example.com:443/", {APP}),
        ("http://localhost:3000, http://[::1]:80", {"http://localhost:3000", "http://[::1]"}),
        ("https://bücher.example", {"https://xn--bcher-kva.example"}),
        ("tauri://localhost", {"tauri://localhost"}),
    ],
)
def test_an_origin_is_read_as_a_browser_writes_it(given, meant):
    assert RouterConfig(cors_allowed_origins=[given]).allowed_origins() == meant


@pytest.mark.parametrize(
    "given",
    [
        *("app.example.com", "localhost:3000", "null", "https://*.example.com", f"{APP}/chat"),
        *(f"{APP}:port", "https://me:hush@example.com", f"* {APP}"),
    ],
)
def test_what_no_browser_would_send_is_refused(given):
    with pytest.raises(ConfigError, match=r"^--cors-allowed-origins: ") as raised:
        RouterConfig(cors_allowed_origins=[given]).check()
    assert "hush" not in str(raised.value)
