import signal
import socket
import subprocess

import openai
import pytest

from tests.support.clusters import HELLO
from tests.support.processes import TOKENWAY, free_port, tokenway, wait_until_ready


def test_an_sglang_router_launch_line_serves_a_pair_that_starts_late(tiny_model, transport):
    port, prefill, decode, bootstrap = (free_port() for _ in range(4))
    line = (
        f"serve --host 127.0.0.1 --port {port} --pd-disaggregation --policy round_robin "
        f"--prefill grpc://127.0.0.1:{prefill} {bootstrap} --decode grpc://127.0.0.1:{decode}/ "
        f"--log-level warn --prometheus-port 0 --grpc-transport {transport}"
    )
    worker = ["worker", "--engine", "sim", "--model-path", tiny_model, "--disaggregation-mode"]
    bootstrap_flag = ["--disaggregation-bootstrap-port", bootstrap]
    with (
        tokenway(*line.split(), stderr=subprocess.PIPE) as router,
        tokenway(*worker, "prefill", "--port", prefill, *bootstrap_flag),
        tokenway(*worker, "decode", "--port", decode),
    ):
        wait_until_ready(f"http://127.0.0.1:{port}", router)
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="-")
        asked = {"model": client.models.list().data[0].id, "messages": HELLO, "max_tokens": 5}
        whole = client.chat.completions.create(**asked).choices[0].message.content
        chunks = client.chat.completions.create(**asked, stream=True)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole != ""
        router.send_signal(signal.SIGTERM)
        assert (router.wait(20), router.stderr.read()) == (0, "")


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--worker-urls 127.0.0.1:1", "--worker-urls"),
        ("--decode grpc://127.0.0.1:1", "--pd-disaggregation"),
        ("--pd-disaggregation --prefill grpc://127.0.0.1:1 x", "--prefill"),
        ("--policy fastest", "round_robin"),
        ("--tokenizer-path ./nowhere", "--tokenizer-path"),
        ("--chat-template nowhere.jinja", "--chat-template"),
        ("--enable-mesh", "--enable-mesh"),
        ("--port {taken}", "--port"),
    ],
)
def test_a_wrong_flag_is_named(flags, named):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flags = flags.format(taken=taken.getsockname()[1]).split()
        result = subprocess.run(
            [*TOKENWAY, "serve", *flags], capture_output=True, text=True, timeout=60
        )
    assert result.returncode == 2
    assert named in result.stderr.splitlines()[-1]
    assert "Traceback" not in result.stderr
