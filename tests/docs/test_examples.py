"""Every example in the docs has a test. A command of a common kind gets it here, unasked.

Any other example needs a test that reads it with `example(page, words)`. The addresses in an
example are never called: simulators on loopback stand in for them.
"""

import argparse
import ast
import asyncio
import os
import re
import runpy
import shlex
import subprocess
import sys
import tomllib
from dataclasses import fields
from unittest.mock import MagicMock

import pytest

from tests.docs.test_guides import GUIDES
from tests.support.clusters import CHAT, HELLO
from tests.support.docs import EXAMPLES, FENCED, PAGES, ROOT, example, examples_in, find_example
from tests.support.processes import tokenway
from tests.support.tools import program
from tests.worker.checkpoints import write_checkpoint
from tokenway import cli
from tokenway.config import RouterConfig
from tokenway.launch_router import parse_router_args


def read_by_tests():
    for file in ROOT.glob("tests/**/test_*.py"):
        for call in re.findall(r"""\bexample(\("\S+\.md", (?:".+?"|'.+?')\))""", file.read_text()):
            yield find_example(*ast.literal_eval(call))


def split(command):
    """Its variables, and its words without what only starts it."""
    words = [word for word in shlex.split(command.text, comments=True) if word != "&"]
    variables = {}
    while "=" in words[0]:
        name, _, variables[name] = words.pop(0).partition("=")
    for starter in ["uv", "run"], ["--no-dev"], ["python"]:
        if words[: len(starter)] == starter:
            del words[: len(starter)]
    return variables, words


UNTESTED = {e for e in EXAMPLES if e.page not in GUIDES} - set(read_by_tests())


def each(pattern):
    """Gives the test each command that starts so, and that no other test reads."""
    commands = [e for e in EXAMPLES if e in UNTESTED and e.is_command]
    commands = [e for e in commands if re.match(pattern, " ".join(split(e)[1]))]
    UNTESTED.difference_update(commands)
    return pytest.mark.parametrize("words", commands, ids=str, indirect=True)


@pytest.fixture
def words(request, monkeypatch):
    variables, words = split(request.param)
    if folder := variables.pop("PYTHONPATH", None):
        monkeypatch.syspath_prepend(ROOT / folder)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    return words


def test_no_example_is_without_a_test():
    assert sorted(map(str, UNTESTED)) == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_command_hides_in_a_block_without_a_language(page):
    plain = "".join(text for language, text in FENCED.findall(page.read_text()) if not language)
    assert not re.search(r"^\W*(tokenway|uv|python|pip|curl|import|from) ", plain, re.MULTILINE)
    assert "```" not in FENCED.sub("", page.read_text())


def test_a_block_is_cut_into_its_commands(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("```sh\n# so\na 'b\nc' # it's\nd \\\n e\n```\n```text\nf\n```\n```ini\ng\n```")
    assert [e.text for e in examples_in(page)] == ["a 'b\nc' # it's", "d  e", "g\n"]


@each("tokenway serve")
async def test_a_router_answers_a_chat(words, start):
    given, defaults = parse_router_args(words[2:]), RouterConfig()
    flags = {f.name: getattr(given, f.name) for f in fields(RouterConfig)}
    RouterConfig(**flags).check()
    flags = {name: value for name, value in flags.items() if value != getattr(defaults, name)}
    beyond_this_process = {"processes", "state_url", "service_discovery", "enable_trace"}
    assert not (given.config or beyond_this_process & flags.keys()), "it needs a test of its own"
    urls = [*flags.pop("worker_urls", []), *flags.pop("decode_urls", [])]
    for replaced in "prefill_urls", "host", "port", "prometheus_port":
        flags.pop(replaced, None)
    layout = "pair" if given.pd_disaggregation else "single"
    sims = [{"protocol": "http" if url.startswith("http") else "grpc"} for url in urls]
    cluster = await start(layout, count=len(urls), sim=sims * (1 + (layout == "pair")), **flags)
    key = {"X-Api-Key": given.api_key} if given.api_key else {}
    reply = await cluster.whole(CHAT, {"messages": HELLO, "max_tokens": 3}, headers=key)
    assert reply["usage"]["completion_tokens"] == 3


@each("tokenway worker (?!.*--engine sglang)")
def test_a_worker_starts(words, tmp_path):
    write_checkpoint(tmp_path)
    model = [] if "--vocab-size" in words else ["--model-path", tmp_path]
    ports = ["--port", 0, "--disaggregation-bootstrap-port", 0]
    with tokenway(*words[1:], *model, *ports, stderr=subprocess.PIPE) as worker:
        assert any(" serving " in line for line in worker.stderr)
        worker.terminate()
        assert worker.wait(30) == 0


@each("tokenway replay")
async def test_a_replay_runs_on_the_documented_trace(words, start, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "docs").mkdir()
    (tmp_path / words[2]).write_text(example("routing.md", "hash_ids"))
    if "--url" in words:
        cluster = await start(sim={"context_length": 4096, "vocab_size": 150_000})
        words = [cluster.url if "://" in word else word for word in words]
    assert await asyncio.to_thread(cli.main, words[1:]) == 0
    assert "TTFT" in capsys.readouterr().out


@each("curl")
async def test_curl_gets_an_answer(words, single):
    [address] = [word for word in words if re.match(r"\S+:\d+/", word)]
    words[words.index(address)] = single.url + re.sub(r"^\S+?:\d+", "", address)
    curl = await asyncio.create_subprocess_exec(
        program("curl"), "--fail", *words[1:], stdout=subprocess.PIPE
    )
    output, _ = await curl.communicate()
    assert (curl.returncode, bool(output), b'"error"' in output) == (0, True, False)


@each("tokenway up")
def test_up_is_only_parsed(words, monkeypatch):
    """It loads a model. tests/e2e/test_up.py runs it, with and without --pair."""
    monkeypatch.setattr("tokenway.cli.up.run_up", lambda config, **_: config.check() or 17)
    assert cli.main(words[1:]) == 17


class ParsedError(Exception):
    pass


@each(r"scripts/|\.ci/")
def test_a_script_is_only_parsed(words, monkeypatch):
    """These take minutes, a download or a real engine. One without a parser must just exist."""
    script = ROOT / words[0]
    assert script.suffix == ".py" or os.access(script, os.X_OK)
    if not re.search(r"parse_args|import main", script.read_text()):
        assert words[1:] == []
        return
    parse = argparse.ArgumentParser.parse_args

    def parse_and_stop(parser):
        raise ParsedError(parse(parser))

    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
    monkeypatch.setattr(sys, "argv", words)
    monkeypatch.syspath_prepend(script.parent)
    for not_installed in "torch", "transformers":
        monkeypatch.setitem(sys.modules, not_installed, MagicMock())
    with pytest.raises(ParsedError):
        runpy.run_path(str(script), run_name="__main__")


@each("pytest")
def test_pytest_is_only_parsed(words, pytestconfig):
    for path in pytestconfig._parser.parse(words[1:]).file_or_dir:
        assert (ROOT / path.partition("::")[0]).exists()


@each("pip install")
def test_an_install_is_only_checked_for_its_extras(words):
    """scripts/check_install.py installs the package."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = re.fullmatch(r"\.(?:\[(.+)\])?", " ".join(words[2:]))[1] or ""
    assert set(re.findall(r"\w+", extras)) <= project["optional-dependencies"].keys()
