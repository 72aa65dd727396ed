"""Real processes, ended by signals."""

import json
import signal
import urllib.error
import urllib.request

import psutil
import pytest

from tests.support.processes import free_port, tokenway, wait_until_ready


def get(url):
    with urllib.request.urlopen(url) as response:
        return json.load(response)


def stream(url, **params):
    body = {"text": "Once upon a time", "stream": True, "sampling_params": params}
    with urllib.request.urlopen(url + "/generate", json.dumps(body).encode()) as response:
        yield from (json.loads(line[6:]) for line in response if line.startswith(b"data: {"))


@pytest.mark.timeout(600)
def test_the_embedded_model_is_killed_in_a_greedy_stream_and_the_text_is_the_same():
    port, *ports = (free_port() for _ in range(3))
    url, urls = f"http://127.0.0.1:{port}", [f"grpc://127.0.0.1:{p}" for p in ports]
    with (
        tokenway("worker", "--port", ports[0]) as one,
        tokenway("worker", "--port", ports[1]) as two,
        tokenway("serve", "--port", port, "--prometheus-port", 0, "--worker-urls", *urls) as router,
    ):
        wait_until_ready(url, router, seconds=500)
        *_, expected = stream(url, temperature=0, max_new_tokens=20)
        for worker_url in urls:  # Answers once that worker is routable.
            urllib.request.urlopen(f"{url}/add_worker?url={worker_url}", b"").close()

        events = stream(url, temperature=0, max_new_tokens=20)
        next(events), next(events)
        loads = [worker["load"] for worker in get(url + "/workers")["workers"]]
        (one, two)[loads.index(1)].kill()
        *_, last = events
    assert (last["text"], last["meta_info"]["resumed"]) == (expected["text"], 1)


@pytest.mark.parametrize(("grace", "tokens", "finish"), [(60, 60, "length"), (0.3, 5000, "abort")])
def test_sigterm_turns_readiness_off_and_finishes_open_requests(tiny_model, grace, tokens, finish):
    port, worker_port = free_port(), free_port()
    url = f"http://127.0.0.1:{port}"
    sim = ["--engine", "sim", "--model-path", tiny_model, "--decode-step-seconds", 0.03]
    flags = [
        "--worker-urls",
        f"grpc://127.0.0.1:{worker_port}",
        "--shutdown-grace-period-secs",
        grace,
    ]
    with (
        tokenway("worker", "--port", worker_port, *sim),
        tokenway("serve", "--port", port, "--prometheus-port", 0, *flags) as router,
    ):
        wait_until_ready(url, router)
        soft, hard = psutil.Process(router.pid).rlimit(psutil.RLIMIT_NOFILE)
        assert soft == hard
        events = stream(url, max_new_tokens=tokens)
        next(events)
        router.send_signal(signal.SIGTERM)
        if finish == "length":
            with pytest.raises(urllib.error.HTTPError, match="503"):
                for _ in events:
                    get(url + "/readiness")
        *_, last = events
        assert (last["meta_info"]["finish_reason"]["type"], router.wait(30)) == (finish, 0)
