import re

import pytest

from tests.support.docs import FENCED, PAGES, ROOT

FOLDERS = ".ci", "deploy", "docs", "pipeline", "proto", "router", "scripts", "tests"
PATHS = [f"/{path.relative_to(ROOT)}" for top in FOLDERS for path in (ROOT / top).rglob("*")]
PATHS += [f"/{top}" for top in FOLDERS]


def prose(page):
    return FENCED.sub("", page.read_text())


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_relative_link_leads_to_a_file_and_a_heading(page):
    links = re.findall(r"\]\((?!https?://)([^)\s]+)\)", prose(page))
    assert [link for link in links if not leads_somewhere(page, link)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_source_path_ends_the_path_of_a_file_or_folder(page):
    """A page may leave out the folders that a path starts with."""
    source = rf"(?:{'|'.join(map(re.escape, FOLDERS))})/[\w./-]*|\w+/[\w./]*(?:\.py|/)|\w+/"
    named = re.findall(rf"`(?:uv run )?({source})[` ]", prose(page))
    ends = {"/" + name.rstrip("/") for name in named}
    assert [end for end in ends if not any(path.endswith(end) for path in PATHS)] == []
