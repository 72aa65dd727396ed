import asyncio
import json
import re
import subprocess
import time
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.clusters import CHAT, COMPLETIONS, HELLO, control
from tests.support.simulators import Fault, until
from tests.support.tools import program

ROOT = Path(__file__).parents[3]
TOKENS = "tokenway_tokens_total"
each_protocol = pytest.mark.parametrize("protocol", ["grpc", "http"])


def generate(prompt=(5,), tokens=3, **controls):
    params = {"max_new_tokens": tokens, **control(**controls)}
    return {"input_ids": list(prompt), "sampling_params": params}


async def until_metric(cluster, value, name, **labels):
    async with asyncio.timeout(10):
        while await cluster.metric(name, **labels) != value:
            await asyncio.sleep(0.01)


async def test_metrics_count_requests_tokens_and_time(single):
    await single.whole("/generate", {"input_ids": [5, 6], "sampling_params": {"max_new_tokens": 3}})
    await single.post(CHAT, {})
    assert await single.metric("tokenway_requests_total", route="/generate", status="200") == 1
    assert await single.metric("tokenway_requests_total", route=CHAT, status="400") == 1
    assert await single.metric("tokenway_tokens_total", kind="prompt") == 2
    assert await single.metric("tokenway_tokens_total", kind="completion") == 3
    assert await single.metric("tokenway_time_to_first_token_seconds_count") == 1
    for stage in ("preparation", "selection", "building", "dispatch", "processing"):
        assert await single.metric("tokenway_stage_seconds_sum", stage=stage) > 0


@each_protocol
async def test_an_open_stream_counts_and_no_token_counts_twice(start, protocol):
    cluster = await start(sim={"protocol": protocol})
    body = {**generate(tokens=20, fault={"kind": "hang", "after_tokens": 7}), "rid": "slow"}
    stream = asyncio.create_task(cluster.stream("/generate", body))
    await until_metric(cluster, 7, TOKENS, kind="completion")
    assert await cluster.metric("tokenway_open_requests") == 1
    await cluster.whole("/abort_request", {"rid": "slow"})
    await stream
    assert await cluster.metric(TOKENS, kind="completion") == 7


@each_protocol
@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, {"messages": HELLO, "max_tokens": 6}),
        (CHAT, {"messages": HELLO, "max_tokens": 3, "n": 2}),
        (CHAT, {"messages": HELLO, "max_tokens": 6, "stream_options": {"include_usage": True}}),
        (COMPLETIONS, {"prompt": "one", "max_tokens": 6}),
        ("/generate", {**generate(), "input_ids": [[5], [6]]}),
    ],
)
async def test_a_stream_counts_with_or_without_usage(start, protocol, path, body):
    cluster = await start(sim={"protocol": protocol})
    await cluster.stream(path, body)
    assert await cluster.metric(TOKENS, kind="completion") == 6


async def test_a_resumed_sample_counts_once(start):
    sims = [{"faults": [Fault("fail", after_tokens=5)]}, {}]
    cluster = await start(count=2, sim=sims, policy="round_robin", retry_initial_backoff_ms=1)
    for _ in range(2):
        await cluster.stream("/generate", generate([5, 6], 12))
    assert await cluster.metric("tokenway_retries_total", kind="resume") > 0
    assert await cluster.metric(TOKENS, kind="prompt") == 4
    assert await cluster.metric(TOKENS, kind="completion") == 24


@each_protocol
async def test_the_gaps_of_a_stream_add_up_to_what_follows_its_first_token(start, protocol):
    cluster = await start(sim={"protocol": protocol})
    await cluster.stream("/generate", generate(tokens=1))
    assert await cluster.metric("tokenway_time_between_tokens_seconds_count") == 0
    await cluster.stream("/generate", generate(tokens=11, step_seconds=0.02))
    assert await cluster.metric("tokenway_time_between_tokens_seconds_count") == 1
    gap, first, whole = [
        await cluster.metric(f"tokenway_{name}_seconds_sum")
        for name in ("time_between_tokens", "time_to_first_token", "request_duration")
    ]
    assert 0 < 10 * gap < whole - first


@each_protocol
async def test_hits_go_to_the_worker_that_prefilled_and_leave_with_it(start, layout, protocol):
    cluster = await start(layout, sim={"protocol": protocol})
    replies = [await cluster.whole("/generate", generate([5] * 40)) for _ in range(2)]
    cached, url = sum(r["meta_info"]["cached_tokens"] for r in replies), cluster.workers[0].url
    assert cached > 0
    assert await cluster.metric(TOKENS, kind="cached") == cached
    assert await cluster.metric("tokenway_worker_tokens_total", worker=url, kind="cached") == cached
    assert await cluster.metric("tokenway_worker_tokens_total", kind="prompt") == 80
    await cluster.whole("/remove_worker", {"url": url})
    assert url not in await scrape(cluster)


async def test_those_that_wait_or_are_turned_away_are_counted_by_reason(start):
    cluster = await start(max_concurrent_requests=1, queue_size=1)
    await cluster.whole("/pause_generation", {})
    waiting = []
    for reason in ("paused", "queued"):
        waiting.append(asyncio.create_task(cluster.whole("/generate", generate())))
        await until_metric(cluster, 1, "tokenway_waiting_requests", reason=reason)
    assert (await cluster.post("/generate", generate())).status == 429
    await cluster.whole("/continue_generation", {})
    await asyncio.gather(*waiting)
    assert await cluster.metric("tokenway_waiting_requests") == 0
    assert await cluster.metric("tokenway_queue_rejections_total", reason="full") == 1
    assert await cluster.metric("tokenway_wait_seconds_count", reason="queued") == 1


async def test_requests_held_for_full_workers_are_counted(start):
    cluster = await start(count=2)
    stuck = [cluster.whole("/generate", generate([i], fault={"kind": "hang"})) for i in (5, 6)]
    stuck = asyncio.gather(*stuck)
    await until(lambda: all(worker.running for worker in cluster.workers))
    [pool] = cluster.router.registry.pools.values()
    pool.prefill_speed.is_measured = True
    for worker in pool.workers:
        worker.backlog.busy_until += 1000
    held = asyncio.create_task(cluster.whole("/generate", generate()))
    await until_metric(cluster, 1, "tokenway_waiting_requests", reason="held")
    stuck.cancel()
    await held
    assert await cluster.metric("tokenway_waiting_requests") == 0
    assert await cluster.metric("tokenway_wait_seconds_count", reason="held") == 1


async def scrape(cluster):
    async with cluster.session.get(cluster.router.metrics_url) as response:
        return await response.text()


def promtool(*arguments, **options):
    done = subprocess.run(
        [program("promtool"), *arguments], text=True, capture_output=True, **options
    )
    assert done.returncode == 0, done.stdout + done.stderr


async def test_promtool_the_dashboard_and_the_docs_agree_with_a_scrape(start, tmp_path):
    cluster = await start(max_concurrent_requests=1)
    await asyncio.gather(*(cluster.stream("/generate", generate(step_seconds=0.01)) for _ in "ab"))
    text = await scrape(cluster)
    promtool("check", "metrics", input=text)
    samples = [s for family in text_string_to_metric_families(text) for s in family.samples]
    labels = {sample.name: {*sample.labels, "job", "instance"} for sample in samples}

    dashboard = json.loads((ROOT / "deploy" / "grafana-dashboard.json").read_text())
    targets = [target for panel in dashboard["panels"] for target in panel.get("targets", [])]
    queries = [target["expr"].replace("$__rate_interval", "1m") for target in targets]
    rules = [{"record": f"query{index}", "expr": query} for index, query in enumerate(queries)]
    (tmp_path / "rules.yml").write_text(json.dumps({"groups": [{"name": "a", "rules": rules}]}))
    promtool("check", "rules", tmp_path / "rules.yml")
    for target, query in zip(targets, queries, strict=True):
        names = re.findall(r"(\w+)\{", query)
        assert names and set(names) <= labels.keys(), query
        grouped = ", ".join(re.findall(r"by \((.*?)\)", query)).replace(",", " ").split()
        used = {*grouped, *re.findall(r'(\w+)[=!~]+"', query)}
        used |= set(re.findall(r"\{\{(\w+)", target["legendFormat"]))
        assert all(used <= labels[name] for name in names), query

    def own(text, pattern):
        return set(re.findall(pattern + r"(tokenway_\w+)", text))

    assert own((ROOT / "docs" / "observability.md").read_text(), "`") == own(text, "# TYPE ")


async def test_a_blocked_loop_shows_as_lag(single):
    name = "tokenway_event_loop_lag_seconds"
    time.sleep(0.5)
    async with asyncio.timeout(10):
        while await single.metric(f"{name}_sum") < 0.2:
            await asyncio.sleep(0.01)
