"""The status page, in Chromium."""

import asyncio
import re

from playwright.async_api import expect

from tests.pipeline.rl.test_retracting import hang_after, until_made, update
from tests.pipeline.sessions.support import CALLING, END, QUESTION, Agent, result, user
from tests.pipeline.sessions.templates import TEMPLATES, write_model
from tests.router.observability.test_metrics import generate
from tests.support.clusters import CHAT, open_cluster
from tests.support.simulators import simulator
from tests.support.tenants import ADMIN, key_of, tenant_flags

MARKUP = "<img src=x onerror=alert(1)><b>"
expect.set_options(timeout=30_000)


async def unlock(page, form, key):
    await page.fill(f"#{form} input", key)
    await page.press(f"#{form} input", "Enter")


async def ask(page, prompt, max_tokens):
    await page.fill("#prompt", prompt)
    await page.fill("#max-tokens", str(max_tokens))
    await page.click("#send")


async def test_each_key_opens_its_own_part_and_text_stays_text(start, page):
    sim = {"served_model_name": MARKUP}
    cluster = await start("pair", sim=sim, api_key="serving-secret", admin_api_key="admin-secret")
    urls = []
    page.on("request", lambda request: urls.append(request.url))
    await page.goto(cluster.url)
    await expect(page.locator("#state")).to_have_text("Locked")
    assert cluster.worker.url not in await page.content()
    await unlock(page, "admin-key", "serving-secret")
    await expect(page.locator("#admin-key .error")).to_contain_text("refused")

    await unlock(page, "serving-key", "serving-secret")
    await expect(page.locator("#model")).to_have_value(MARKUP)
    prompt = "one two three " * 10
    await ask(page, prompt, 9)
    await expect(page.locator("#receipt")).to_contain_text("9 tokens")
    body = {"messages": [{"role": "user", "content": prompt}], "max_tokens": 9}
    reply = await cluster.whole(CHAT, body, headers={"X-Api-Key": "serving-secret"})
    assert await page.text_content("#text") == reply["choices"][0]["message"]["content"]

    await unlock(page, "admin-key", "admin-secret")
    usage = reply["usage"]
    hit_rate = usage["prompt_tokens_details"]["cached_tokens"] / (2 * usage["prompt_tokens"])
    prefill, decode = (worker.url for worker in cluster.workers)
    await expect(page.locator("tbody td")).to_have_text(
        [
            *(prefill, MARKUP, "prefill", "healthy", "0", f"{hit_rate:.0%}"),
            *(decode, MARKUP, "decode", "healthy", "0", "–"),
        ]
    )
    assert hit_rate > 0
    assert await page.locator("img, b").count() == 0
    assert all(url.startswith(cluster.url) and "secret" not in url for url in urls)


async def test_it_follows_a_router_from_empty_to_busy_to_gone(tiny_model, page):
    flags = {"api_key": "one-key", "health_check_interval_secs": 0.1}
    async with open_cluster(tiny_model, "single", count=0, **flags) as cluster:
        await page.goto(cluster.url)
        await unlock(page, "admin-key", "one-key")
        await expect(page.locator("#no-workers")).to_be_visible()
        await ask(page, "Hello", 4)
        await expect(page.locator("#failure")).to_contain_text("503")

        async with simulator(tiny_model, decode_step_seconds=0.02) as worker:
            await cluster.whole("/workers", {"url": worker.url}, headers={"X-Api-Key": "one-key"})
            await expect(page.locator("#state")).to_have_text("Ready")
            await page.select_option("#form", "completion")
            await ask(page, "Hello", 2000)
            # All this shows while the stream is open.
            await expect(page.locator("#text")).not_to_be_empty()
            await expect(page.locator("#tokens output")).to_have_text(re.compile("^[1-9]"))
            await expect(page.locator("#first-token output")).to_contain_text("s")
            await expect(page.locator("tbody td").nth(4)).to_have_text("1")
            await page.click("#stop")
            await worker.until_idle()
            await expect(page.locator("#between-tokens circle")).to_be_visible()
        await expect(page.locator("tbody .badge")).to_have_text("unhealthy")
    await expect(page.locator("#unreachable")).to_be_visible()


async def test_it_shows_use_by_tenant_and_a_draining_worker(start, page, tmp_path):
    limits = {"priority": "high", "max_concurrent_requests": 1, "tokens_per_minute": 5000}
    cluster = await start(**tenant_flags(tmp_path, batch={}, chat=limits))
    await page.goto(cluster.url)
    await unlock(page, "admin-key", "k-admin")
    cells = page.locator("#tenants td")
    await expect(cells).to_have_count(18)

    await cluster.whole("/generate", generate([5, 6], 5), **key_of("batch"))
    hanging = generate([5, 6], 9, fault={"kind": "hang", "after_tokens": 4}) | {"stream": True}
    running = asyncio.create_task(cluster.post("/generate", hanging, **key_of("chat")))
    await cluster.worker.until_running()
    await cluster.post("/generate", hanging, **key_of("chat"))
    time = re.compile(r"\d m?s")
    await expect(cells).to_have_text(
        [
            *("batch", "normal", "0", "0", "7", time, "1", "0", "7"),
            *("chat", "high", "1 of 1", "0", "4 of 5K", time, "1", "1", "4"),
        ]
    )
    await cluster.whole("/remove_worker", {"url": cluster.worker.url}, **ADMIN)
    await expect(page.locator("#workers .badge")).to_have_text("draining")
    running.cancel()
    await expect(page.locator("#no-workers")).to_be_visible()


async def test_it_shows_a_session_as_text(start, page, tmp_path):
    model = write_model(tmp_path, TEMPLATES["newline"])
    cluster = await start(model=model, sim={"weight_version": "6"}, admin_api_key="admin")
    assert (await cluster.get("/status/sessions/any")).status == 401
    cluster.session.headers["X-Api-Key"] = "admin"
    await Agent.open(cluster, session_id="idle")
    agent = await Agent.open(cluster, session_id="task:7", metadata={"task": MARKUP})
    calling = await agent.ask([QUESTION], CALLING)
    chat = [QUESTION, calling, result(calling, MARKUP)]
    await agent.ask(chat, f"dropped{END}")
    hang_after(cluster, 2)
    made, said = cluster.worker.tokens_generated, f"one two {MARKUP} ø{END}"
    asking = asyncio.create_task(agent.ask(chat, said))
    await until_made(cluster, made + 2)
    await update(cluster, MARKUP)
    await agent.ask([*chat, await asking, user("two")], tools=[])
    records = await agent.trajectories()

    await page.goto(cluster.url)
    await expect(page.locator("#state")).to_have_text("Locked")
    assert "task:7" not in await page.content()
    await unlock(page, "admin-key", "admin")
    await expect(page.locator("#session-list code")).to_have_text(["task:7", "idle"])
    await page.fill("#session-filter", "task")
    await page.click("#session-list button")
    await expect(page.locator("#trajectories small")).to_have_text(
        [
            re.compile(r"^Root \(first\)"),
            "Branches after turn 1 of trajectory 1",
            "Root after turn 2 of trajectory 2 (tools_changed): the tools changed",
        ]
    )
    await expect(page.locator("#trajectories button:has(.badge)")).to_contain_text("Trajectory 1")
    await expect(page.locator("#session-metadata")).to_contain_text(MARKUP)
    await expect(page.locator("#trajectory .shared")).to_have_text(CALLING)
    await expect(page.locator("#trajectory .trained")).to_have_text(f"dropped{END}")

    await page.click("#trajectories .branch")
    before = agent.text(agent.ids(said)[:2])
    trained = page.locator("#trajectory .trained")
    await expect(trained).to_have_text([CALLING, before, said.removeprefix(before)])
    assert await page.text_content("#trajectory") == agent.text(records[1]["tokens"])
    looks = "spans => spans.map(s => [s.dataset.label, getComputedStyle(s).backgroundColor])"
    labels, colours = zip(*await trained.evaluate_all(looks), strict=True)
    assert labels == ("turn 1 · weights 6", "turn 2 · weights 6", f"turn 2 · weights {MARKUP}")
    assert colours[0] == colours[1] != colours[2]
    assert await page.locator("img, b").count() == 0

    await cluster.call("DELETE", agent.path)
    await page.click("#session-refresh")
    await expect(page.locator("#session-note")).to_contain_text("there is no session 'task:7'")
    await expect(page.locator("#trajectory")).to_be_hidden()
