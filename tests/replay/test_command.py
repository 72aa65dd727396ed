import asyncio
import json
import random
from pathlib import Path

import pytest

from tests.support.tenants import tenant_flags
from tokenway.cli import main
from tokenway_replay.trace import read_trace

GOOD = {"timestamp": 0, "input_length": 1100, "output_length": 11, "hash_ids": [1, 2, 3]}


def write(tmp_path, *lines):
    path = tmp_path / "trace.jsonl"
    path.write_text(
        "\n".join(line if isinstance(line, str) else json.dumps(line) for line in lines)
    )
    return str(path)


def rows(output):
    """By name: hit rate, mean, p50, p90, p99, whole reply, balance."""
    lines = output.replace(" s", "").replace("%", "").replace(",", "").splitlines()[1:]
    return {name: [float(f) for f in figures] for name, *figures in map(str.split, lines)}


def test_the_figures_are_those_of_the_worker_model(tmp_path, capsys):
    flags = ["--workers", "1", "--prefill-tokens-per-second", "1000", "--policy", "cost"]
    assert main(["replay", write(tmp_path, GOOD, GOOD), *flags]) == 0
    # 1,100 tokens, then the 76 beyond two whole blocks; ten steps of just over 20 ms.
    assert rows(capsys.readouterr().out) == {"cost": [46.5, 1.14, 1.10, 1.18, 1.18, 1.34, 1.0]}


def test_the_default_wins_on_conversations_and_is_drawn(tmp_path, capsys):
    chance, lines, turns = random.Random(0), [], [0] * 30
    for number in range(150):
        chat = chance.randrange(30)
        turns[chat] += chance.choice([1, 1, 1, 12])
        blocks = [chat * 1000 + block for block in range(turns[chat])]
        lengths = {"input_length": 512 * len(blocks), "output_length": chance.randrange(300)}
        lines.append({"timestamp": number * 70, "hash_ids": blocks, **lengths})
    plot = tmp_path / "plot.svg"
    assert main(["replay", write(tmp_path, *lines), "--workers", "4", "--plot", str(plot)]) == 0
    figures = rows(capsys.readouterr().out)
    assert figures["cost"][1] < figures["cache_aware"][1] < figures["round_robin"][1]
    assert "cache_aware" in plot.read_text()


def test_a_byte_order_mark_and_blank_lines_are_fine(tmp_path):
    path = tmp_path / "trace.jsonl"
    path.write_bytes(f"\ufeff{json.dumps(GOOD)}\r\n\r\n  \r\n{json.dumps(GOOD)}".encode())
    assert main(["replay", str(path)]) == 0


def test_a_whole_number_may_be_written_as_a_float(tmp_path):
    floats = {"input_length": 1100.0, "output_length": 11.0, "hash_ids": [1.0, 2.0, 3.0]}
    one, other = read_trace(Path(write(tmp_path, GOOD, GOOD | floats)), 512)
    assert repr(other) == repr(one)


WRONG = [{"input_length": 0}, {"input_length": 1100.5}, {"hash_ids": [1]}, {"timestamp": "inf"}]
WRONG += [{"tenant": "a b"}, {"tenant": 1}]


@pytest.mark.parametrize("bad", ["{", "[]", {"timestamp": 1}, *(GOOD | one for one in WRONG)])
def test_a_bad_line_is_reported_with_its_number(tmp_path, capsys, bad):
    assert main(["replay", write(tmp_path, GOOD, "", bad)]) == 2
    assert "trace.jsonl, line 3: " in capsys.readouterr().err


@pytest.mark.parametrize("flags", [["--speedup", "2"], ["--plot", "a.txt"], ["--policy", "best"]])
def test_a_flag_that_cannot_be_honoured_is_named(tmp_path, capsys, flags):
    assert main(["replay", write(tmp_path, GOOD), *flags]) == 2
    assert flags[0] in capsys.readouterr().err


async def test_a_live_replay_reports_the_workers_hits_and_failures(start, tmp_path, capsys):
    sim = {"vocab_size": 20_000, "context_length": 2048, "page_size": 512, "protocol": "http"}
    cluster = await start(count=2, sim=sim)
    too_long = GOOD | {"input_length": 2560, "hash_ids": [5, 6, 7, 8, 9]}
    trace = write(tmp_path, GOOD, GOOD | {"timestamp": 50}, too_long)
    assert await asyncio.to_thread(main, ["replay", trace, "--url", cluster.url]) == 1
    output = capsys.readouterr()
    assert rows(output.out)[cluster.url][0] == 46.5
    assert "1 of 3 requests failed; the first: " in output.err


def test_four_replicas_route_bursts_about_as_well_as_one_router(tmp_path, capsys):
    chance, lines, turns = random.Random(0), [], [0] * 100
    for number in range(240):
        chat = chance.randrange(100)
        turns[chat] += chance.randrange(1, 20)
        blocks = [chat * 1000 + block for block in range(turns[chat])]
        lengths = {"input_length": 512 * len(blocks), "output_length": 50}
        lines.append({"timestamp": number // 8 * 700, "hash_ids": blocks, **lengths})
    trace = write(tmp_path, *lines)

    def replay(*flags):
        assert main(["replay", trace, "--policy", "cost", *flags]) == 0
        return rows(capsys.readouterr().out)["cost"]

    one, four = replay(), replay("--replicas", "4")
    far_apart = replay("--replicas", "4", "--replica-delay-seconds", "2")
    assert four[0] > one[0] - 2
    assert four[1] < 1.15 * one[1] < far_apart[1]


def test_a_tenants_file_orders_the_lines_tenants_and_each_has_a_row(tmp_path, capsys):
    lines = [
        GOOD | {"hash_ids": [n, n + 100, n + 200], "timestamp": 10 * n, "tenant": name}
        for n, name in enumerate(["batch"] * 30 + ["chat"])
    ]
    command = ["replay", write(tmp_path, *lines), "--policy", "cost", "--workers", "1"]
    assert main(command) == 0
    unordered = rows(capsys.readouterr().out)
    file = tenant_flags(tmp_path, chat={"priority": "high"}, batch={})["tenants_file"]
    assert main([*command, "--tenants-file", file]) == 0
    assert rows(capsys.readouterr().out)["chat"][1] < 1 < 3 < unordered["chat"][1]
    tenant_flags(tmp_path, chat={})
    assert main([*command, "--tenants-file", file]) == 2
    assert "does not list the trace's tenant batch" in capsys.readouterr().err


async def test_a_live_replay_sends_each_tenants_key(start, tmp_path, capsys):
    flags = tenant_flags(tmp_path, chat={}, batch={})
    cluster = await start(sim={"vocab_size": 20_000, "protocol": "http"}, **flags)
    trace = write(tmp_path, GOOD | {"tenant": "chat"}, GOOD | {"tenant": "batch"})
    command = ["replay", trace, "--url", cluster.url, "--tenants-file", flags["tenants_file"]]
    assert await asyncio.to_thread(main, command) == 0
    assert list(rows(capsys.readouterr().out)) == [cluster.url, "batch", "chat"]
    tenant_flags(tmp_path, chat={"keys": ["sha256:" + "0" * 64]}, batch={})
    assert main(command) == 2
    assert "chat has only hashed keys" in capsys.readouterr().err
