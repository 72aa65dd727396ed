"""Asks the engine directly, then through the router in each way, with one engine at a time."""

import argparse
import json
import sys
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, get_args

import aiohttp
from benchmark.errors import BenchmarkError
from benchmark.processes import run_until_signalled

from sglang_check.asking import ask
from sglang_check.cases import Case, all_cases, generate
from sglang_check.comparing import Difference, differences
from sglang_check.deliberate import read_deliberate
from sglang_check.servers import ROOT, Setup, Way, serving
from sglang_check.tiny_experts import write_tiny_experts
from tokenway.hub import DEFAULT_MODEL, ModelNotFoundError, locate
from tokenway_pipeline.model.files import read_config
from tokenway_pipeline.model.tokenizer import Tokenizer

TINY_EXPERTS = "tiny-experts"
_ANSWER_SECONDS = 300
_LONGEST_EVENT_BYTES = 1 << 24


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--env", type=Path, default=ROOT / ".venv-sglang", help="what scripts/install_sglang built"
    )
    parser.add_argument(
        "--model",
        default=DEFAULT_MODEL,
        help=f"a folder, a hub name, or {TINY_EXPERTS} for a mixture with random weights",
    )
    parser.add_argument("--ways", nargs="+", choices=get_args(Way), default=get_args(Way))
    parser.add_argument("--pair", action="store_true", help="put pairs behind the router")
    parser.add_argument("--cases", default="*", help="a pattern of their names, such as 'chat/*'")
    args = parser.parse_args()
    if not (python := args.env / "bin" / "python").exists():
        parser.error(f"there is no {python}; run scripts/install_sglang")
    try:
        with TemporaryDirectory() as scratch:
            is_tiny = args.model == TINY_EXPERTS
            model = (
                write_tiny_experts(Path(scratch)) if is_tiny else locate(args.model, weights=True)
            )
            setup = Setup(python, model, "num_experts_per_tok" in read_config(model))
            failures = run_until_signalled(_run(setup, args))
    except (BenchmarkError, ModelNotFoundError) as error:
        sys.exit("\n".join([f"check_sglang: {error}", *getattr(error, "__notes__", ())]))
    except KeyboardInterrupt:
        return 130
    print("FAILED" if failures else "PASSED")
    return 1 if failures else 0


async def _run(setup: Setup, args: argparse.Namespace) -> int:
    async with aiohttp.ClientSession(
        timeout=aiohttp.ClientTimeout(_ANSWER_SECONDS),
        read_bufsize=_LONGEST_EVENT_BYTES,
        connector=aiohttp.TCPConnector(force_close=True),
    ) as session:
        failures, ways = 0, list(args.ways)
        async with serving(session, setup, "http", pair=False) as urls:
            expected = await _ask_engine(session, urls.engine, setup, args.cases)
            if "http" in ways and not args.pair:
                ways.remove("http")
                failures += await _check(session, urls.router, "http", expected)
        for way in ways:
            async with serving(session, setup, way, pair=args.pair) as urls:
                run = f"{way}-pair" if args.pair else way
                failures += await _check(session, urls.router, run, expected)
        return failures


async def _ask_engine(
    session: aiohttp.ClientSession, url: str, setup: Setup, pattern: str
) -> list[tuple[Case, Any]]:
    said = (await ask(session, url, Case("", "/generate", generate())))["reply"]["output_ids"]
    cases = all_cases(said, Tokenizer.load(setup.model), setup.has_experts)
    answers = [(c, await ask(session, url, c)) for c in cases if fnmatchcase(c.name, pattern)]
    if not answers:
        raise BenchmarkError(f"no case is named like {pattern}")
    for case, answer in answers:
        if (answer["status"] == 200) == case.name.startswith("error/"):
            raise BenchmarkError(f"{case.name} does not test what it should: {answer}")
    return answers


async def _check(
    session: aiohttp.ClientSession, url: str, run: str, expected: list[tuple[Case, Any]]
) -> int:
    """Prints the differences that are not deliberate, and counts the cases that have any."""
    deliberate, failures = read_deliberate(), 0
    for case, theirs in expected:
        found = {
            difference.field: difference
            for difference in _compare(run, case, theirs, await ask(session, url, case))
            if not any(row.covers(run, case.name, difference.field) for row in deliberate)
        }
        failures += bool(found)
        for field, engine, router in found.values():
            print(
                f"{run}, {case.name}, {field}\n  engine: {engine!r:.300}\n  router: {router!r:.300}"
            )
    print(f"{run}: {len(expected) - failures} of {len(expected)} cases agree", flush=True)
    return failures


def _compare(run: str, case: Case, theirs: Any, ours: Any) -> Iterator[Difference]:
    if not (field := case.field_to_refuse(run)):
        yield from differences(theirs, ours)
    elif ours["status"] != 400 or json.loads(ours["error"])["error"]["param"] != field:
        yield Difference("refusal", f"a 400 that names {field}", ours)
