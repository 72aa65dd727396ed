import os
import threading

import pytest

from tests.router.peers.one_router import begin, listed, was_aborted
from tests.router.server.test_tenants_file import no_failures
from tests.support.mounts import until_loaded, until_refused
from tests.support.peers import eventually
from tests.support.routing import route
from tests.support.simulators import simulator, simulator_pair, until


async def until_listed(client, *urls):
    async def are_listed():
        return sorted(await listed(client)) == sorted(urls)

    await eventually(are_listed)


async def change(client, mount, text):
    mount.update(config=text)
    await until_loaded(client, "config", mount / "config")


async def test_one_worker_takes_anothers_place_and_no_request_fails(serve, mount, workers):
    old, new = workers
    mount.update(config=f"worker_urls: [{old.url}]")
    client = await serve("--config", mount / "config")
    async with no_failures([client], "any") as load:
        request = await begin(client, workers, rid="long")
        await until(lambda: any(r.sampling_params.max_new_tokens > 1 for r in old.requests))
        new.set_health("slow")
        await change(client, mount, f"worker_urls: [{new.url}]")
        await load.goes_on()
        assert await listed(client) == [old.url, new.url]
        new.set_health("healthy")
        await until_listed(client, new.url)
    [draining] = (await client.get("/workers")).json["draining"]
    assert (draining["url"], draining["load"]) == (old.url, 1)
    await client.whole("/abort_request", {"rid": "long"})
    assert await was_aborted(request)


async def test_only_the_differences_count_and_the_apis_workers_stay(serve, mount, workers):
    first, second = (worker.url for worker in workers)
    mount.update(config=f"worker_urls: [{first}]")
    client = await serve("--config", mount / "config")
    member = client.router.registry.find(first)
    await client.whole("/workers", {"url": second})
    await change(client, mount, f"worker_urls: [{first}/, {second}]")
    await change(client, mount, f"worker_urls: [{first}]")
    assert await listed(client) == [first, second]
    assert client.router.registry.find(first) is member

    await client.whole("/remove_worker", {"url": first})
    await change(client, mount, f"worker_urls: [{first}] # as before")
    assert await listed(client) == [second]
    await change(client, mount, "worker_urls: []")
    await change(client, mount, f"worker_urls: [{first}]")
    assert await listed(client) == [second, first]

    await client.whole("/workers", {"url": first})
    await change(client, mount, "# none")
    assert await listed(client) == [second, first]


async def test_pairs_change_and_the_command_lines_worker_stays(serve, mount, tiny_model, caplog):
    async with (
        simulator_pair(tiny_model) as (prefill, decode),
        simulator(tiny_model, disaggregation_mode="prefill") as other,
    ):
        mount.update(config=f"prefill: [{prefill.url} 1]")
        flags = "--pd-disaggregation", "--decode", decode.url
        client = await serve("--config", mount / "config", *flags)
        await change(client, mount, f"prefill: [{prefill.url} {prefill.bootstrap_port}]")

        async def has_the_port():
            return prefill.bootstrap_port in await listed(client, "bootstrap_port")

        await eventually(has_the_port)
        await change(client, mount, f"prefill: [{other.url}]\ndecode: [grpc://127.0.0.1:1]")
        await until_listed(client, decode.url, other.url)
        await until(client.router.registry.is_ready)
        assert (await route(client, [5]))["worker"] == other.url
    assert "the change to decode_urls has no effect" in caplog.text
    assert "restart" not in caplog.text


async def test_a_replica_keeps_to_its_own_file(serve, mount, store, workers):
    first, second = (worker.url for worker in workers)
    mount.update(config=f"worker_urls: [{first}]", other=f"worker_urls: [{first}]")
    one = await serve("--config", mount / "config", "--state-url", store.url)
    other = await serve("--config", mount / "other", "--state-url", store.url)
    await change(one, mount, f"worker_urls: [{second}]")
    await until_listed(one, second)
    assert await listed(other) == [first]
    assert store.client.hgetall("tokenway:v1:default:workers") == {}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("\nworker_urls: [grpc://nowhere]", "line 2): 'grpc://nowhere' is not like"),
        ("worker_urls: []\nqueue_size: many", "line 2): must be a whole number"),
        ("pd_disaggregation: true\ndecode: [grpc://127.0.0.1:1]", "needs a restart"),
    ],
)
async def test_a_bad_file_changes_no_worker(serve, mount, workers, caplog, text, cause):
    mount.update(config=f"worker_urls: [{workers[0].url}]")
    client = await serve("--config", mount / "config")
    mount.update(config=text)
    await until_refused(client, "config")
    [error] = [record.getMessage() for record in caplog.records if record.levelname == "ERROR"]
    assert (cause in error, await listed(client)) == (True, [workers[0].url])


async def test_a_setting_that_needs_a_restart_is_named_without_its_value(serve, mount, caplog):
    mount.update(config="queue_size: 5\nworker_api_key: hush\npolicy: random")
    client = await serve("--config", mount / "config")
    await change(client, mount, "policy: random\nworker_api_key: hush-hush\nmax_tree_size: 9")
    assert "to queue_size, worker_api_key, max_tree_size needs a restart" in caplog.text
    assert "hush" not in caplog.text


async def test_a_pipe_is_read_only_once(serve, tmp_path, workers):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_text, args=[f"worker_urls: [{workers[0].url}]"]).start()
    client = await serve("--config", pipe)
    assert await listed(client) == [workers[0].url]
    assert await client.metric("tokenway_loaded_files") == 0
