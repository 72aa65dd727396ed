import asyncio
import signal
import subprocess
import sys
from types import SimpleNamespace

import aiohttp

from tests.router.peers.one_router import begin, listed, was_aborted
from tests.router.server.test_listed_workers import until_listed
from tests.support.clusters import Cluster
from tests.support.mounts import until_refused
from tests.support.processes import free_port, wait_until_ready
from tests.support.simulators import until
from tokenway.config import RouterConfig
from tokenway.server.lifecycle import serve_until_signalled

TRAINER = """
import sys, threading
from tokenway.launch_router import RouterArgs, launch_router
args = RouterArgs(port=int(sys.argv[1]), prometheus_port=0, config=sys.argv[2])
thread = threading.Thread(target=launch_router, args=[args])
thread.start()
thread.join()
"""


async def test_a_router_on_a_trainers_thread_follows_its_file(mount, workers):
    port, (first, second) = free_port(), workers
    mount.update(config=f"worker_urls: [{first.url}]")
    with subprocess.Popen([sys.executable, "-c", TRAINER, str(port), mount / "config"]) as trainer:
        try:
            router = SimpleNamespace(url=f"http://127.0.0.1:{port}")
            await asyncio.to_thread(wait_until_ready, router.url, trainer)
            async with aiohttp.ClientSession() as session:
                client = Cluster(router, [], session)
                assert await listed(client) == [first.url]
                mount.update(config=f"worker_urls: [{second.url}]")
                await until_listed(client, second.url)
        finally:
            trainer.kill()


async def test_sighup_neither_stops_a_router_nor_cuts_its_drain_short(serve, mount, workers):
    mount.update(config=f"worker_urls: [{workers[0].url}]")
    client, signals = await serve("--config", mount / "config"), asyncio.Queue()
    serving = asyncio.create_task(serve_until_signalled(client.router, signals, RouterConfig()))
    await until(client.router.registry.is_ready)
    request = await begin(client, workers)
    mount.update(config="")
    await until_refused(client, "config")
    for count, numbers in (2, [signal.SIGHUP]), (3, [signal.SIGTERM, signal.SIGHUP]):
        for number in numbers:
            signals.put_nowait(number)
        await until_refused(client, "config", count)
        assert not request.done()
    signals.put_nowait(signal.SIGTERM)
    await serving
    assert await was_aborted(request)
