import pytest

from tests.support.tools import program

QUIET = [
    *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
    *("--disable-gpu", "--disable-quic", "--no-first-run"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@pytest.fixture
async def page():
    """A script's error, a breach of the content policy or a dialog fails the test."""
    from playwright.async_api import async_playwright

    faults = []
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=program("chromium"), args=QUIET)
        page = await browser.new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("dialog", lambda dialog: faults.append(dialog))
        page.on("console", lambda line: "Policy" in line.text and faults.append(line.text))
        yield page
        await browser.close()
    assert faults == []


@pytest.fixture
def name_warnings(monkeypatch):
    """What the router logs about names that do not fit its fleet."""
    lines = []
    monkeypatch.setattr(
        "tokenway.fleet.name_warnings.logger.warning", lambda form, text: lines.append(text)
    )
    return lines
