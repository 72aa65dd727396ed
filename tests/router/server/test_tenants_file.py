import asyncio
import os
import signal
import subprocess
from collections import Counter
from contextlib import asynccontextmanager
from types import SimpleNamespace

from tests.router.peers.one_router import ENDLESS, listed, was_aborted
from tests.support.mounts import until_loaded, until_refused
from tests.support.peers import eventually, has_ended, two_processes
from tests.support.routing import body
from tests.support.simulators import until


def chat(*keys):
    return f"- name: chat\n  keys: [{', '.join(keys)}]\n"


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


async def status(client, key):
    return (await client.post("/generate", body([5]), headers=bearer(key))).status


async def until_serving(client, key):
    async def serves():
        return await status(client, key) == 200

    await eventually(serves)


class Load:
    """Each client sends one request after another, with whatever `key` is by then."""

    def __init__(self, clients, key):
        self.key, self.statuses, self.is_over = key, Counter(), False
        self._sent = [0] * len(clients)
        self.running = asyncio.gather(*(self._send(*each) for each in enumerate(clients)))

    async def _send(self, number, client):
        while not self.is_over:
            answer = await status(client, self.key)
            self.statuses[answer] += 1
            self._sent[number] += 1
            await asyncio.sleep(0.001)  # A client with one connection has other users.

    async def goes_on(self):
        """Until every client has had the answer to a request that it sent after this call."""
        before = list(self._sent)
        await until(lambda: all(n >= b + 2 for n, b in zip(self._sent, before, strict=True)))


@asynccontextmanager
async def no_failures(clients, key):
    for client in clients:
        await until_serving(client, key)
    load = Load(clients, key)
    try:
        yield load
        await load.goes_on()
    finally:
        load.is_over = True
        await load.running
    assert list(load.statuses) == [200]


async def rotate_the_key(sides, workers, give):
    """`give` puts these keys in the file, and returns when the metrics say that all have it."""
    clients = [side.calls for side in sides]
    async with no_failures(clients, "old") as load:
        endless = body([5], ENDLESS, rid="long")
        stream = sides[0].waits.whole("/generate", endless, headers=bearer("old"))
        stream = asyncio.create_task(stream)
        await until(lambda: any(r.sampling_params.max_new_tokens > 1 for r in workers[0].requests))
        assert [await status(client, "new") for client in clients] == [401, 401]
        await give("old", "new")
        load.key = "new"
        await load.goes_on()
        await give("new")
        assert [await status(client, "old") for client in clients] == [401, 401]
    await clients[0].whole("/abort_request", {"rid": "long"}, headers=bearer("admin"))
    assert await was_aborted(stream)


async def test_a_key_is_rotated_under_load_on_two_replicas(serve, store, workers, tmp_path):
    files, sides = [tmp_path / "one.yaml", tmp_path / "other.yaml"], []
    for file in files:
        file.write_text(chat("old"))
        flags = ["--state-url", store.url, "--worker-urls", workers[0].url]
        client = await serve("--tenants-file", file, "--admin-api-key", "admin", *flags)
        sides.append(SimpleNamespace(calls=client, waits=client))

    async def give(*keys):
        for file, side in zip(files, sides, strict=True):
            file.with_suffix(".swp").write_text(chat(*keys))
            file.with_suffix(".swp").replace(file)
            await until_loaded(side.calls, "tenants", file)

    await rotate_the_key(sides, workers, give)


async def test_a_key_is_rotated_under_load_on_two_processes_and_a_new_one_has_it(mount, workers):
    first, second = workers
    mount.update(tenants=chat("old"), config=f"worker_urls: [{first.url}, grpc://127.0.0.1:1]")
    flags = ["--tenants-file", mount / "tenants", "--config", mount / "config"]
    options = {"stderr": subprocess.PIPE, "start_new_session": True}
    async with two_processes(*flags, "--admin-api-key", "admin", **options) as router:
        sides, anyone = await router.sides(), await router.client()

        async def give(*keys):
            mount.update(tenants=chat(*keys))
            os.killpg(router.process.pid, signal.SIGHUP)
            for side in sides:
                side.child.send_signal(signal.SIGHUP)
            await until_loaded(anyone, "tenants", mount / "tenants", processes=2)

        await rotate_the_key(sides, workers, give)
        assert not any(has_ended(side.child) for side in sides)

        await anyone.whole("/remove_worker", {"url": first.url}, headers=bearer("admin"))
        for urls in [second.url], [second.url, first.url]:
            mount.update(config=f"worker_urls: {urls}")
            router.process.send_signal(signal.SIGHUP)
            await until_loaded(anyone, "config", mount / "config", processes=2)
        good = await anyone.metric("tokenway_loaded_files")
        mount.update(tenants="- name: chat\n  keys: [hush, ", config="")
        for count in 1, 2:  # Only a signal has an unchanged file read again.
            router.process.send_signal(signal.SIGHUP)
            await until_refused(anyone, "tenants", count)
            await until_refused(anyone, "config", count)
        sides[1].child.kill()
        await until(lambda: len({*router.children} - {side.child for side in sides}) == 1)
        [newcomer] = {*router.children} - {sides[0].child}
        client = await router.client_of(newcomer)
        await until_serving(client, "new")
        assert await status(client, "old") == 401
        client.session.headers.update(bearer("admin"))
        assert await listed(client) == [second.url, first.url]
        assert await anyone.metric("tokenway_loaded_files") == good == 4

        router.process.terminate()
        log = await asyncio.to_thread(router.process.stderr.read)
        assert (log.count("not reloaded"), "hush" in log, "line 2" in log) == (4, False, True)


async def test_a_file_is_not_used_while_it_is_being_written(serve, workers, tmp_path):
    file = tmp_path / "tenants.yaml"
    file.write_text(chat("k"))
    client = await serve("--tenants-file", file, "--worker-urls", workers[0].url)
    async with no_failures([client], "k"):
        with file.open("w", buffering=1) as writing:
            for number in range(40):  # Each of these leaves a valid file, which lacks the key.
                await asyncio.sleep(0.004)
                writing.write(f"- {{name: t{number}, keys: [k{number}]}}\n")
                if number == 30:
                    client.router.reload()
            writing.write(chat("k"))
        await until_loaded(client, "tenants", file)
    assert await status(client, "k39") == 200
    assert await client.metric("tokenway_reload_failures_total") == 0


async def test_a_bad_file_is_logged_and_counted_once_and_the_tenants_stay(serve, tmp_path, caplog):
    file, other = tmp_path / "tenants.yaml", tmp_path / "config.yaml"
    file.write_text(chat("k"))
    other.write_text("#")
    client = await serve("--tenants-file", file, "--config", other)
    faults = {"is empty": "", "line 3": chat("k") + "  weight: hush\n", "cannot read": None}
    for count, (cause, text) in enumerate(faults.items(), 1):
        file.unlink() if text is None else file.write_text(text)
        await until_refused(client, "tenants", count)
        other.write_text(f"# {count}")  # By the time that this is loaded, both had more looks.
        await until_loaded(client, "config", other)
        errors = [record.getMessage() for record in caplog.records if record.levelname == "ERROR"]
        assert (len(errors), cause in errors[-1]) == (count, True)
        assert (await client.get("/v1/models", headers=bearer("k"))).status == 200
    assert "hush" not in caplog.text
    file.write_text("[]")
    await until_loaded(client, "tenants", file)
    assert (await client.get("/v1/models", headers=bearer("k"))).status == 401


async def test_keys_for_a_router_that_began_without_any_need_a_restart(serve, mount, caplog):
    mount.update(tenants="- name: chat")
    client = await serve("--tenants-file", mount / "tenants", "--trust-tenant-header")
    mount.update(tenants=chat("k"))
    await until_refused(client, "tenants")
    assert "needs a restart" in caplog.text
