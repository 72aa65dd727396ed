"""One suite for both stores."""

import asyncio
import random
import sqlite3
from contextlib import AsyncExitStack, closing
from types import SimpleNamespace

import pytest
from valkey import Valkey

from tests.support.peers import Store as Server
from tests.support.peers import eventually
from tokenway.config import RouterConfig
from tokenway.config.options import ConfigError
from tokenway.store import open_store
from tokenway.store.sqlite import FILE_NAME
from tokenway_pipeline.ports.store import RECORD_OVERHEAD, Fork, StoreError

DAY, MOMENT = 86400, 0.05
# Ten of these fill a store of 0.01 MB.
TENTH = b"x" * (1000 - RECORD_OVERHEAD)


@pytest.fixture(params=["sqlite", "valkey"])
async def place(request, tmp_path):
    """Opens stores that share their content, and shows all the bytes that are kept."""
    async with AsyncExitStack() as stack:
        flags, server = {"state_dir": str(tmp_path / "state")}, None
        if request.param == "valkey":
            server = Server(tmp_path)
            await server.start()
            stack.callback(server.kill)
            flags = {"state_url": server.url}

        def kept():
            if server is None:
                return b"".join(path.read_bytes() for path in (tmp_path / "state").iterdir())
            with Valkey.from_url(server.url) as client:
                return b"".join(client.hvals("tokenway:v1:default:logs"))

        def open_one(**more):
            return stack.enter_async_context(open_store(RouterConfig(**flags, **more)))

        yield SimpleNamespace(open=open_one, kept=kept, server=server)


async def until_unknown(store, key):
    async def is_unknown():
        return await store.read(key) is None

    await eventually(is_unknown)


async def test_a_log_is_read_from_any_offset_by_any_router(place):
    one, other = await place.open(), await place.open()
    records = [b"a", b"", b"\0\xff", b"d"]
    assert await one.append("é:k", records[:3], DAY) == 3
    assert await other.append("é:k", records[3:], DAY) == 4
    for start in range(-6, 7):
        assert await other.read("é:k", start) == records[start:]
    assert await one.read("unknown") is None
    assert [await other.delete("é:k"), await one.delete("é:k")] == [True, False]
    assert await one.read("é:k") is None


async def test_appends_at_once_lose_nothing(place):
    stores = [await place.open() for _ in range(3)]
    lengths = await asyncio.gather(
        *(stores[n % 3].append("k", [b"%d" % n], DAY) for n in range(60))
    )
    records = await stores[0].read("k")
    assert [records[length - 1] for length in lengths] == [b"%d" % n for n in range(60)]


async def test_only_what_a_fork_shares_outlives_its_log(place):
    store = await place.open()
    await store.append("root", [b"SHARED", b"PRIVATE"], DAY)
    for name in "left", "right":
        assert await store.append(name, [name.upper().encode()], DAY, Fork("root", 1)) == 2
    assert place.kept().count(b"PRIVATE") >= 1

    await store.delete("root")
    assert b"PRIVATE" not in place.kept()
    assert place.kept().count(b"SHARED") == 1
    assert await store.append("late", [b"x"], DAY, Fork("root", 1)) == 0
    assert await store.read("late") is None

    await store.delete("left")
    assert b"LEFT" not in place.kept()
    assert await store.read("right") == [b"SHARED", b"RIGHT"]
    await store.delete("right")
    assert b"SHARED" not in place.kept()


async def test_a_log_expires_unless_it_grows(place):
    store = await place.open()
    await store.append("grows", [b"a"], 5)
    await store.append("grows", [b"b"], DAY)
    await store.append("root", [b"SHARED", b"PRIVATE"], DAY)
    await store.append("fork", [b"c"], DAY, Fork("root", 1))
    for key in "root", "again":
        await store.append(key, [b"OLD"], MOMENT)
    await until_unknown(store, "again")

    assert (await store.read("root"), await store.delete("root")) == (None, False)
    assert await store.append("again", [b"new"], DAY) == 1
    await store.sweep()
    assert b"PRIVATE" not in place.kept()
    assert b"OLD" not in place.kept()
    assert await store.read("fork") == [b"SHARED", b"c"]
    assert await store.read("grows") == [b"a", b"b"]


async def test_a_full_store_drops_what_would_expire_first(place):
    store = await place.open(store_max_mb=0.01)
    await store.append("lasting", [TENTH], 2 * DAY)
    for number in range(12):
        await store.append(str(number), [TENTH], DAY)
    with pytest.raises(StoreError, match="--store-max-mb"):
        await store.append("huge", [TENTH] * 11, DAY)
    assert [n for n in range(12) if await store.read(str(n))] == list(range(3, 12))
    assert await store.read("lasting") == [TENTH]

    assert await store.append("growing", [TENTH] * 10, 1000) == 10
    with pytest.raises(StoreError, match="--store-max-mb"):
        await store.append("growing", [TENTH], DAY)
    assert await store.read("growing") == [TENTH] * 10
    assert await store.append("next", [TENTH] * 10, DAY) == 10


async def test_a_full_store_drops_no_pinned_log_until_it_expires(place):
    store = await place.open(store_max_mb=0.01)
    await store.append("pinned", [TENTH] * 6, 1000, pinned=True)
    for number in range(12):
        await store.append(str(number), [TENTH], DAY)
    assert [n for n in range(12) if await store.read(str(n))] == [8, 9, 10, 11]
    assert await store.append("brief", [TENTH] * 4, 1000, pinned=True) == 4
    for key, fork in ("pinned", None), ("new", None), ("fork", Fork("pinned", 2)):
        with pytest.raises(StoreError, match="--store-max-mb"):
            await store.append(key, [TENTH], DAY, fork, pinned=key == "pinned")
    assert [await store.read(key) for key in ("pinned", "new", "fork")] == [[TENTH] * 6, None, None]

    await store.append("brief", [], MOMENT, pinned=True)
    await until_unknown(store, "brief")
    assert await store.append("pinned", [TENTH] * 4, DAY, pinned=True) == 10


async def test_any_calls_act_as_on_copied_lists(place):
    store, lists, chance = await place.open(store_max_mb=0.1), {}, random.Random(1)
    for step in range(400):
        key, other = chance.choices("abcdefgh", k=2)
        records = [b"<%d.%d>" % (step, n) for n in range(chance.randint(1, 2))]
        if chance.random() < 0.4:
            assert await store.delete(key) == (lists.pop(key, None) is not None)
        else:
            fork = Fork(other, chance.randint(0, 5)) if chance.random() < 0.8 else None
            if key in lists or fork is None:
                lists[key] = lists.get(key, []) + records
            elif other in lists and len(lists[other]) >= fork.length:
                lists[key] = lists[other][: fork.length] + records
            assert await store.append(key, records, DAY, fork) == len(lists.get(key, ()))
        start = chance.randint(-4, 4)
        assert await store.read(other, start) == (lists[other][start:] if other in lists else None)

    # Nothing is left to count against the bound.
    await store.append("first", [TENTH], DAY)
    for key in lists:
        await store.delete(key)
    await store.append("rest", [TENTH] * 99, DAY)
    assert await store.read("first") == [TENTH]


async def test_the_file_is_private_and_its_first_format_opens(tmp_path):
    config = RouterConfig(state_dir=str(tmp_path / "new"))
    async with open_store(config) as store:
        await store.append("k", [b"a"], DAY)
        modes = {path.stat().st_mode & 0o777 for path in (tmp_path / "new").iterdir()}
        assert modes == {0o600}

    with closing(sqlite3.connect(tmp_path / FILE_NAME)) as file:
        file.executescript("""
            CREATE TABLE logs (
                id INTEGER PRIMARY KEY, key, expires, pinned, parent, shared, length);
            CREATE TABLE records (log, position, data);
            CREATE TABLE size (bytes);
            INSERT INTO logs VALUES (1, NULL, NULL, 0, NULL, 0, 2), (2, 'k', 9e9, 1, 1, 1, 2);
            INSERT INTO records VALUES (1, 0, x'61'), (2, 1, x'62');
            INSERT INTO size VALUES (514);
            PRAGMA user_version = 1""")
    async with open_store(RouterConfig(state_dir=str(tmp_path))) as store:
        assert await store.read("k") == [b"a", b"b"]


async def test_an_unusable_folder_stops_the_start(tmp_path):
    (tmp_path / "file").write_text("text")
    with closing(sqlite3.connect(tmp_path / FILE_NAME)) as file:
        file.execute("PRAGMA user_version = 2")
    for folder, cause in (tmp_path / "file", "File exists"), (tmp_path, "a later release"):
        with pytest.raises(ConfigError, match=f"--state-dir: .*{cause}"):
            async with open_store(RouterConfig(state_dir=str(folder))):
                pass


@pytest.mark.parametrize("place", ["valkey"], indirect=True)
async def test_valkeys_first_format_opens_and_an_outage_ends(place):
    store, client = await place.open(), place.server.client
    log = b"\x84\xa3key\xa1k\xa6shared\x00\xa6length\x01\xa5forks\x90"
    fields = {"k:k": "000000000001", "l:000000000001": log, "r:000000000001:0": "a", "size": 257}
    client.hset("tokenway:v1:default:logs", mapping=fields)
    client.zadd("tokenway:v1:default:log-expiries", {"000000000001": 9e12})
    assert await store.read("k") == [b"a"]

    client.delete("tokenway:v1:default:log-expiries")
    assert await store.read("k") is None

    place.server.kill()
    with pytest.raises(StoreError, match="--state-url") as failure:
        await store.read("k")
    assert str(place.server.port) not in failure.value.message
    await place.server.start()
    assert await store.append("k", [b"b"], DAY) == 1
    assert 0 < client.ttl("tokenway:v1:default:logs") <= DAY
