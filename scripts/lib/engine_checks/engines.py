"""Starts the real engines, on loopback, with one thread each."""

import json
import os
import signal
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.support.processes import TOKENWAY, free_port
from tokenway.fleet.hub import locate

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT = 1024
_START_SECONDS = 900
_VLLM_ENVIRONMENT = {
    "PYTHONPATH": str(Path(__file__).parents[2]),
    "PYTHONDONTWRITEBYTECODE": "",
    "SMG_VLLM_SERVICER_WARMUP": "off",
    "SMG_VLLM_MM_PROCESSOR": "inprocess",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_SERVER_DEV_MODE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "UCX_NET_DEVICES": "lo",
    "UCX_TLS": "tcp,self",
}


def embedded(logs):
    return _running("grpc", logs, [*TOKENWAY, "worker", "--model-path", MODEL])


def llama_cpp(logs):
    folder = Path(os.environ["ENGINE_FOLDER"])
    command = [folder / "bin/llama-server", "--model", folder / "model.gguf", "--alias", MODEL]
    flags = ["--metrics", "--threads", 1, "--parallel", 2, "--ctx-size", 2 * CONTEXT]
    return _running("http", logs, command + flags)


def vllm(scheme, logs, *, connector=None, model=None, flags=()):
    python = Path(os.environ["ENGINE_FOLDER"], "bin/python")
    command = [python, "-m", "lib.vllm_on_cpu.serve", model or locate(MODEL, weights=True), *flags]
    command += ["--served-model-name", MODEL, "--max-model-len", CONTEXT, "--max-num-seqs", 8]
    command += ["--kv-cache-memory-bytes", 300_000_000, "--block-size", 32]
    if scheme == "grpc":
        events = {"enable_kv_cache_events": True, "endpoint": f"ipc://{logs}/events"}
        command += ["--grpc", "--kv-events-config", json.dumps(events | {"publisher": "zmq"})]
    if connector:
        command += ["--kv-transfer-config", json.dumps(connector | {"kv_buffer_device": "cpu"})]
    side_channel = {"VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port())}
    return _running(scheme, logs, command, _VLLM_ENVIRONMENT | side_channel)


@contextmanager
def _running(scheme, logs, command, environment=None):
    port, log = free_port(), logs / "engine.log"
    with log.open("w") as output:
        process = subprocess.Popen(
            [*map(str, command), "--host", "127.0.0.1", "--port", str(port)],
            env=os.environ | {"OMP_NUM_THREADS": "1"} | (environment or {}),
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        deadline = time.monotonic() + _START_SECONDS
        while not _listens(port):
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()[-4000:]
            time.sleep(0.2)
        yield f"{scheme}://127.0.0.1:{port}"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
