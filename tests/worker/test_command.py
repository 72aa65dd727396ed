"""The worker as a process."""

import argparse
import asyncio
import signal
import sys

import grpc
import pytest

from tests.worker.checkpoints import write_checkpoint
from tests.worker.client import Client, read_rest, request
from tokenway_worker.cli import add_arguments

MAIN = """
import argparse, sys
from tokenway_worker import cli
parser = argparse.ArgumentParser()
cli.add_arguments(parser)
assert not {"grpc", "numpy", "tokenizers"} & set(sys.modules), "--help would be slow"
sys.exit(cli.run(parser.parse_args()))
"""
SIMULATOR = ("--engine", "sim", "--vocab-size", "100")


@pytest.fixture
def launch(stack):
    async def end(process):
        if process.returncode is None:
            process.kill()
        await process.communicate()

    async def launch(*flags):
        process = await asyncio.create_subprocess_exec(
            sys.executable,
            "-c",
            MAIN,
            "--port",
            "0",
            *map(str, flags),
            stderr=asyncio.subprocess.PIPE,
        )
        stack.push_async_callback(end, process)
        return process

    return launch


async def connect(process):
    line = (await process.stderr.readline()).decode()
    assert "grpc://127.0.0.1:" in line
    return Client(int(line.rpartition(":")[2]))


async def one_line_failure(process):
    _, errors = await process.communicate()
    assert process.returncode == 1
    [line] = errors.decode().splitlines()
    return line


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT])
async def test_a_signal_ends_a_busy_worker_cleanly(launch, tmp_path, signal_number):
    write_checkpoint(tmp_path)
    process = await launch("--model-path", tmp_path)
    async with await connect(process) as client:
        call = client.Generate(request(ignore_eos=True))
        await call.read()
        process.send_signal(signal_number)
        assert (await read_rest(call)).error.code() == grpc.StatusCode.UNAVAILABLE
    assert (await process.communicate(), process.returncode) == ((None, b""), 0)


async def test_the_exit_fault_ends_the_process_after_its_tokens(launch):
    process = await launch(*SIMULATOR, "--fault", "exit,after_tokens=3")
    async with await connect(process) as client:
        reply = await client.attempt()
    assert (len(reply.ids), reply.error.code()) == (3, grpc.StatusCode.UNAVAILABLE)
    assert await process.wait() == 1


async def test_a_port_that_another_worker_has_is_refused(launch, start):
    first, _ = await start()
    second = await launch(*SIMULATOR, "--port", first.port, "--log-level", "warn")
    assert f"127.0.0.1:{first.port}: the port is taken" in await one_line_failure(second)


async def test_the_embedded_engine_refuses_a_simulator_flag(launch, folder):
    process = await launch("--model-path", folder, "--decode-step-seconds", 0)
    assert "--decode-step-seconds is for the simulator" in await one_line_failure(process)


async def test_a_folder_without_weights_is_named(launch, tmp_path):
    write_checkpoint(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    assert "model.safetensors" in await one_line_failure(await launch("--model-path", tmp_path))


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--fault", "melt"], "melt"),
        (["--fault", "fail,after=3"], "after"),
        (["--fault", "fail,rate=2"], "rate"),
        (["--fault", "refuse,after_tokens=3"], "after_tokens"),
        (["--decode-step-seconds", "nan"], "nan"),
        (["--page-size", "0"], "--page-size"),
    ],
)
def test_a_bad_value_is_named(flags, named):
    parser = argparse.ArgumentParser(exit_on_error=False)
    add_arguments(parser)
    with pytest.raises(argparse.ArgumentError, match=named):
        parser.parse_args(flags)
