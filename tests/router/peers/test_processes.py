import asyncio
import signal
import socket
import subprocess
import sys
from contextlib import suppress

import aiohttp
import grpc
import psutil
import pytest

from tests.router.peers import one_router
from tests.router.peers.one_router import begin, listed, loads_are, was_aborted
from tests.support.peers import eventually, has_ended, two_processes
from tests.support.processes import TOKENWAY, free_port, wait_until_ready
from tests.support.routing import body, route
from tests.support.simulators import until
from tokenway.v1.inference_pb2 import AbortRequest
from tokenway.v1.inference_pb2_grpc import InferenceStub


async def test_two_processes_are_one_router_also_after_one_is_killed(workers):
    grpc_port = free_port()
    async with two_processes("--grpc-port", grpc_port) as router:
        one, other = await router.sides()
        await one_router.share_the_worker_list(one, other, workers)
        await one_router.share_aborts_and_loads(one, other, workers)
        await one_router.share_a_drain(one, other, workers)
        await one_router.share_a_forced_removal(one, other, workers)
        await one_router.share_the_pause(one, other, workers)
        await one_router.share_retractions_and_versions(one, other, workers)
        await one_router.share_prefixes(one, other)

        for side in one, other:
            listening = [c for c in side.child.net_connections() if c.status == psutil.CONN_LISTEN]
            assert grpc_port in [connection.laddr.port for connection in listening]
        request = await begin(one.waits, workers, rid="wanted")
        async with grpc.aio.insecure_channel(f"127.0.0.1:{grpc_port}") as channel:
            await InferenceStub(channel).Abort(AbortRequest(rid_prefix="want"))
        assert await was_aborted(request)

        request = await begin(other.waits, workers)
        other.child.suspend()
        try:
            answer = await one.calls.post("/pause_generation", {"timeout": 0.1})
            [late] = (await one.calls.get("/workers")).json["failed"]
        finally:
            other.child.resume()
        [failure] = answer.json["failed"]
        assert (answer.status, answer.json["aborted"], "process" in failure) == (504, 0, True)
        assert late["process"] == failure["process"]
        assert await was_aborted(request)
        assert (await one.calls.whole("/continue_generation", {}))["failed"] == []

        anyone = await router.client()
        served = await anyone.metric("tokenway_requests_total")
        for side in one, other:
            await route(side.calls, [1])
        assert await anyone.metric("tokenway_requests_total") == served + 2
        assert await anyone.metric("tokenway_worker_healthy") == 2

        lost = await begin(other.waits, workers)
        await loads_are(one.calls, 1)
        assert await anyone.metric("tokenway_worker_load") == 1
        await one.calls.whole("/pause_generation", {"mode": "in_place"})
        other.child.kill()
        await asyncio.gather(lost, return_exceptions=True)
        await loads_are(one.calls, 0)
        assert await anyone.metric("tokenway_requests_total") == served + 2

        # About half of these connect to the dead one's socket, and wait there for the next.
        newcomers = [await router.client() for _ in range(12)]
        lists = await asyncio.gather(*(listed(client, "is_healthy") for client in newcomers))
        assert lists == [[True, True]] * 12
        [child] = [child for child in router.children if child != one.child]
        held = asyncio.create_task(route(await router.client_of(child), [1]))
        await one_router.until_paused(one.calls)
        await one.calls.whole("/continue_generation", {})
        await held
        assert await anyone.metric("tokenway_requests_total") == served + 3

        # Nothing that was registered is lost with both.
        for process in one.child, child:
            process.kill()
        await until(lambda: has_ended(one.child) and has_ended(child))
        assert (await route(await router.client(), [1]))["candidates"] == 2


async def test_the_limits_hold_for_all_processes_and_sigterm_drains_them(workers):
    limits = ["--max-concurrent-requests", 2, "--queue-size", 1, "--worker-urls", workers[0].url]
    async with two_processes(*limits, "--log-level", "warn", stderr=subprocess.PIPE) as router:
        await asyncio.to_thread(wait_until_ready, router.url, router.process)
        one, other = await router.sides()
        spare = await router.client_of(one.child)
        # One process can take every place.
        running = [await begin(client, workers, rid="first") for client in (one.waits, spare)]
        queued = asyncio.create_task(other.waits.whole("/generate", body([1])))
        await one_router.until_paused(one.calls)
        for side in one, other:
            assert (await side.calls.post("/generate", body([1]))).status == 429
        await other.calls.whole("/abort_request", {"rid": "first"})
        await asyncio.gather(queued, *running)
        await workers[0].until_idle()

        open_requests = [await begin(side.waits, workers) for side in (one, other)]
        # A service manager signals every process.
        for process in router.process, one.child, other.child:
            process.send_signal(signal.SIGTERM)

        async def are_draining():
            answers = [await side.calls.get("/readiness") for side in (one, other)]
            return all(answer.status == 503 for answer in answers)

        await eventually(are_draining)
        made = workers[0].tokens_generated
        await until(lambda: workers[0].tokens_generated > made + 20)
        assert len(workers[0].running) == 2
        with suppress(aiohttp.ClientError):  # It can exit before it has answered.
            await one.calls.post("/abort_request", {"abort_all": True})
        assert all([await was_aborted(request) for request in open_requests])
        assert await asyncio.to_thread(router.process.wait, 30) == 0
        assert has_ended(one.child) and has_ended(other.child)
        assert router.process.stderr.read() == ""


async def test_a_hung_process_is_replaced_and_a_sound_one_is_not():
    async with two_processes("--process-hang-timeout-secs", 2) as router:
        hung, sound = router.children
        await router.client_of(hung)
        hung.suspend()
        try:
            await until(lambda: has_ended(hung))
        finally:
            with suppress(psutil.NoSuchProcess):
                hung.kill()
        # About half of these connect to its socket.
        clients = [await router.client() for _ in range(12)]
        answers = await asyncio.gather(*(client.get("/health") for client in clients))
        assert {answer.status for answer in answers} == {200}
        assert sound in router.children


TRAINER = """
import multiprocessing, sys
from tokenway.launch_router import RouterArgs, launch_router
args = RouterArgs(port=int(sys.argv[1]), prometheus_port=0, processes=2)
context = multiprocessing.get_context("fork")
router = context.Process(target=launch_router, args=(args,), daemon=True)
router.start()
router.join()
"""


async def test_a_daemon_can_start_processes_and_they_end_when_it_is_killed():
    port = free_port()
    with subprocess.Popen([sys.executable, "-c", TRAINER, str(port)]) as trainer:
        try:
            wait_until_ready(f"http://127.0.0.1:{port}", trainer, path="/health")
        finally:
            [daemon] = psutil.Process(trainer.pid).children()
            children = daemon.children()
            daemon.kill()
    assert len(children) == 2
    await until(lambda: all(map(has_ended, children)))


@pytest.mark.parametrize(
    ("flags", "named"), [("--port {taken}", "--port"), ("--port 0 --policy best", "--policy")]
)
def test_a_start_that_fails_names_the_flag_once(flags, named):
    # As another router of several processes holds its port.
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        flags = flags.format(taken=taken.getsockname()[1]).split()
        command = [*TOKENWAY, "serve", "--processes", "2", "--prometheus-port", "0", *flags]
        result = subprocess.run(command, capture_output=True, text=True, timeout=90)
    [line] = result.stderr.splitlines()
    assert (result.returncode, named in line) == (2, True)


TWO_SIGTERMS = """
import asyncio, signal, uvloop
from tokenway.server.processes.child import _stop_signals

async def main():
    signals = _stop_signals()
    for number in signal.SIGTERM, signal.SIGTERM, signal.SIGINT:
        signal.raise_signal(number)
    print(*[signal.Signals(await signals.get()).name for _ in range(2)])

uvloop.run(main())
"""


def test_two_sigterms_in_one_turn_of_the_loop_count_as_one():
    heard = subprocess.check_output([sys.executable, "-c", TWO_SIGTERMS], text=True)
    assert heard.split() == ["SIGTERM", "SIGINT"]
