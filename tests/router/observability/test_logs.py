"""Request ids, and the log of a real process."""

import asyncio
import json
import re
import signal
import socket
import subprocess

import aiohttp
import pytest

from tests.support.clusters import CHAT, HELLO, control
from tests.support.processes import free_port, tokenway, wait_until_ready
from tests.support.simulators import simulator

SHORT = {"messages": HELLO, "max_tokens": 2}


@pytest.mark.parametrize("protocol", ["grpc", "http"])
async def test_every_kind_of_reply_names_its_request(start, protocol):
    cluster = await start(sim={"protocol": protocol}, api_key="key", disable_retries=True)
    keyed = {"X-Api-Key": "key"}
    for path, body, headers, status in [
        (CHAT, SHORT, keyed, 200),
        (CHAT, {**SHORT, "stream": True}, keyed, 200),
        (CHAT, {**SHORT, **control(fault={"kind": "refuse"})}, keyed, 503),
        (CHAT, b"{", keyed, 400),
        (CHAT, SHORT, {}, 401),
        # Without a tokenizer it is relayed, and the simulator lacks the route.
        ("/v1/tokenize", {"prompt": "one"}, keyed, 200 if protocol == "grpc" else 404),
        ("/nowhere", {}, {}, 404),
    ]:
        made = await cluster.post(path, body, headers=headers)
        assert made.status == status, made.text
        assert re.fullmatch("[0-9a-f]{32}", made.headers["X-Request-Id"])
        given = await cluster.post(path, body, headers={**headers, "x-request-id": "run-7/a.b"})
        assert given.headers.getall("X-Request-Id") == ["run-7/a.b"]


async def test_an_id_that_is_not_plain_text_is_replaced(single):
    for given in ("", "a b", 'a"b', "<b>", "é", "a" * 129):
        answer = await single.post(CHAT, SHORT, headers={"X-Request-Id": given})
        assert re.fullmatch("[0-9a-f]{32}", answer.headers["X-Request-Id"])


async def test_json_lines_have_the_request_id_and_neither_prompt_nor_key(tiny_model):
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    refusal = {"kind": "refuse", "message": "I cannot read 'secret prompt'"}
    bodies = {
        "fine": {},
        "failing": {"sampling_params": control(fault=refusal)},
        "short": {
            "return_logprob": True,
            "sampling_params": control(fault={"kind": "short_logprobs"}),
        },
    }
    async with simulator(tiny_model) as worker, aiohttp.ClientSession() as session:
        flags = ["--port", port, "--prometheus-port", 0, "--worker-urls", worker.url]
        flags += ["--log-json", "--log-level", "debug", "--retry-max-retries", 2]
        with tokenway("serve", *flags, "--api-key", "secret-key", stderr=subprocess.PIPE) as router:
            await asyncio.to_thread(wait_until_ready, url, router)
            for name, body in bodies.items():
                headers = {"X-Request-Id": name, "Authorization": "Bearer secret-key"}
                body = {"text": "secret prompt", **body}
                async with session.post(url + "/generate", json=body, headers=headers) as response:
                    await response.read()
            # A key that was pasted with a stray control character.
            with socket.create_connection(("127.0.0.1", port)) as raw:
                raw.sendall(b"GET / HTTP/1.1\r\nAuthorization: Bearer secret-key\x16\r\n\r\n")
                assert b" 400 " in raw.recv(100)
            router.send_signal(signal.SIGTERM)
            log = await asyncio.to_thread(router.stderr.read)

    assert "secret" not in log
    lines = [json.loads(line) for line in log.splitlines()]
    finished = {line["request_id"]: line["status"] for line in lines if "status" in line}
    assert finished == {"fine": 200, "failing": 503, "short": 200}
    fine = next(line for line in lines if "status" in line)
    assert (fine["tenant"], fine["worker"], fine["cached_tokens"]) == ("default", worker.url, 0)
    for words, name in [("moves on", "failing"), ("failed with", "failing"), ("mismatch", "short")]:
        assert {line["request_id"] for line in lines if words in line["message"]} == {name}


async def test_a_text_line_has_the_usage_and_stays_one_line(tiny_model):
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    async with (
        simulator(tiny_model, served_model_name="a b\nc") as worker,
        aiohttp.ClientSession(headers={"X-Request-Id": "one"}) as session,
    ):
        flags = ["--port", port, "--prometheus-port", 0, "--worker-urls", worker.url]
        with tokenway("serve", *flags, "--log-level", "debug", stderr=subprocess.PIPE) as router:
            await asyncio.to_thread(wait_until_ready, url, router)
            async with session.post(url + CHAT, json=SHORT) as response:
                prompt = (await response.json())["usage"]["prompt_tokens"]
            router.send_signal(signal.SIGTERM)
            log = await asyncio.to_thread(router.stderr.read)
    usage = rf'tenant=default model="a b\nc" worker={worker.url} prompt_tokens={prompt} '
    usage += "cached_tokens=0 completion_tokens=2 first_token_seconds="
    assert re.search(rf"{CHAT} 200 in \S+ s {re.escape(usage)}\S+ \[one\]$", log, re.MULTILINE)
