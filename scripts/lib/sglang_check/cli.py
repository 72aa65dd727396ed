"""Asks the engine directly, then through the router in each way, with one engine at a time."""

import argparse
import json
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, get_args

import aiohttp

from lib.harness.processes import BenchmarkError, run_until_signalled
from lib.sglang_check.asking import ask
from lib.sglang_check.cases import Case, all_cases, generate
from lib.sglang_check.comparing import Difference, differences
from lib.sglang_check.deliberate import read_deliberate
from lib.sglang_check.episodes import check_episodes
from lib.sglang_check.images import check_images
from lib.sglang_check.queueing import check_priority, check_queue
from lib.sglang_check.sampling import DEFAULTS, sampling_cases, with_model_defaults
from lib.sglang_check.scheduler_log import SchedulerLog
from lib.sglang_check.servers import ROOT, Setup, Urls, Way, serving
from lib.sglang_check.tiny_experts import write_tiny_experts
from lib.sglang_check.updating import check_updates
from tokenway.fleet.hub import DEFAULT_MODEL, ModelNotFoundError, locate
from tokenway_pipeline.model.files import read_config
from tokenway_pipeline.model.tokenizer import Tokenizer

TINY_EXPERTS = "tiny-experts"
_ANSWER_SECONDS = 300
_LONGEST_EVENT_BYTES = 1 << 24
_Answers = list[tuple[Case, Any]]


def main() -> int:
    args = _read_arguments()
    try:
        with TemporaryDirectory() as folder:
            scratch = Path(folder)
            is_tiny = args.model == TINY_EXPERTS
            source = write_tiny_experts(scratch) if is_tiny else locate(args.model, weights=True)
            model = with_model_defaults(source, scratch / "model")
            has_experts = "num_experts_per_tok" in read_config(model)
            setup = Setup(args.python, model, has_experts, SchedulerLog(scratch))
            failures = run_until_signalled(_run(setup, args))
    except (BenchmarkError, ModelNotFoundError) as error:
        sys.exit("\n".join([f"check_sglang: {error}", *getattr(error, "__notes__", ())]))
    except KeyboardInterrupt:
        return 130
    print("FAILED" if failures else "PASSED")
    return 1 if failures else 0


def _read_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--env", type=Path, default=ROOT / ".venv-sglang", help="what scripts/install_sglang built"
    )
    parser.add_argument(
        "--model",
        default=DEFAULT_MODEL,
        help=f"a folder, a hub name, or {TINY_EXPERTS} for a mixture with random weights",
    )
    parser.add_argument(
        "--ways", nargs="+", choices=get_args(Way), help="(default: all that this SGLang has)"
    )
    parser.add_argument(
        "--defaults",
        nargs="+",
        choices=DEFAULTS,
        default=list(DEFAULTS),
        help="where the engine takes its sampling defaults from (default: each in turn)",
    )
    parser.add_argument("--pair", action="store_true", help="put pairs behind the router")
    parser.add_argument("--cases", default="*", help="a pattern of their names, such as 'chat/*'")
    args = parser.parse_args()
    args.python = args.env / "bin" / "python"
    if not args.python.exists():
        parser.error(f"there is no {args.python}; run scripts/install_sglang")
    program = "from importlib.metadata import version; print(version('sglang'))"
    version = subprocess.check_output([args.python, "-c", program], text=True).strip()
    absent = "grpc-v1" if version.startswith("0.") else "grpc"
    if absent in (args.ways or ()):
        parser.error(f"--ways: SGLang {version} has no {absent}")
    args.ways = args.ways or [way for way in get_args(Way) if way != absent]
    print(f"SGLang {version}", flush=True)
    return args


async def _run(setup: Setup, args: argparse.Namespace) -> int:
    async with aiohttp.ClientSession(
        timeout=aiohttp.ClientTimeout(_ANSWER_SECONDS),
        read_bufsize=_LONGEST_EVENT_BYTES,
        connector=aiohttp.TCPConnector(force_close=True),
    ) as session:
        failures = [await _Round(session, setup, name, args).run() for name in args.defaults]
        if "grpc-v1" in args.ways and fnmatchcase("queue", args.cases) and not args.pair:
            failures.append(await check_queue(session, setup))
        if fnmatchcase("priority", args.cases) and not args.pair:
            ways = [way for way in args.ways if way in ("tokens", "grpc-v1", "extended")]
            failures += [await check_priority(session, setup, way) for way in ways]
        if fnmatchcase("images", args.cases):
            failures.append(await check_images(session, setup, args.ways, pair=args.pair))
        if not args.pair:
            failures.append(await check_updates(session, setup, args.ways, args.cases))
            failures.append(await check_episodes(session, setup, args.ways, args.cases))
        if failures.count(None) == len(failures):
            raise BenchmarkError(f"no case is named like {args.cases}")
        return sum(filter(None, failures))


class _Round:
    """Each way in turn, with the engines' sampling defaults set alike."""

    def __init__(
        self, session: aiohttp.ClientSession, setup: Setup, defaults: str, args: argparse.Namespace
    ) -> None:
        self._session = session
        self._setup = setup
        self._defaults = defaults
        self._args = args
        self._tokenizer = Tokenizer.load(setup.model)

    async def run(self) -> int | None:
        """Counts the cases that fail. None if the pattern names no case of this round."""
        # The cases' names do not depend on what the model says.
        if not self._cases(said=list(range(6))):
            return None
        session, setup, pair = self._session, self._setup, self._args.pair
        failures, ways, flags = 0, list(self._args.ways), DEFAULTS[self._defaults].flags
        # These two differ only in the router, so either one's engine can be the reference.
        first: Way = "tokens" if "tokens" in ways and "http" not in ways else "http"
        async with serving(session, setup, first, flags) as urls:
            expected = await self._ask_engine(urls)
            if first in ways and not pair:
                ways.remove(first)
                failures += await self._check(first, urls, expected)
        for way in ways:
            async with serving(session, setup, way, flags, pair=pair) as urls:
                failures += await self._check(f"{way}-pair" if pair else way, urls, expected)
                if way == "extended" and not pair:
                    sampled = [entry for entry in expected if entry[0].is_sampled]
                    failures += await self._check("engine-http-port", _direct(urls), sampled)
        return failures

    def _cases(self, said: list[int]) -> list[Case]:
        cases = list(sampling_cases())
        if self._defaults == "model":
            cases += all_cases(said, self._tokenizer, self._setup.has_experts)
        return [case for case in cases if fnmatchcase(case.name, self._args.cases)]

    async def _ask(self, urls: Urls, case: Case) -> dict[str, Any]:
        return await ask(self._session, urls, case, self._setup.scheduler_log)

    async def _ask_engine(self, urls: Urls) -> _Answers:
        first = await self._ask(_direct(urls), Case("", "/generate", generate()))
        cases = self._cases(first["reply"]["output_ids"])
        answers = [(case, await self._ask(_direct(urls), case)) for case in cases]
        for case, answer in answers:
            is_sound = (answer["status"] == 200) != case.name.startswith("error/")
            if (top_p := DEFAULTS[self._defaults].top_p.get(case.name)) is not None:
                print(f"{self._defaults} defaults, {case.name}: {answer.get('scheduler')}")
                is_sound = is_sound and [s["top_p"] for s in answer["scheduler"]] == [top_p]
            if not is_sound:
                raise BenchmarkError(f"{case.name} does not test what it should: {answer}")
        return answers

    async def _check(self, run: str, urls: Urls, expected: _Answers) -> int:
        """Prints the differences that are not deliberate, and counts the cases that have any."""
        deliberate, failures = read_deliberate(), 0
        expected = [entry for entry in expected if entry[0].applies_to(run)]
        for case, theirs in expected:
            found = {
                difference.field: difference
                for difference in _compare(run, case, theirs, await self._ask(urls, case))
                if not any(row.covers(run, case.name, difference.field) for row in deliberate)
            }
            failures += bool(found)
            for field, engine, router in found.values():
                print(f"{run}, {case.name}, {field}")
                print(f"  engine: {engine!r:.300}\n  router: {router!r:.300}")
        counts = f"{len(expected) - failures} of {len(expected)}"
        print(f"{run}, {self._defaults} defaults: {counts} cases agree", flush=True)
        return failures


def _direct(urls: Urls) -> Urls:
    return replace(urls, router=urls.engine, door=None)


def _compare(run: str, case: Case, theirs: Any, ours: Any) -> Iterator[Difference]:
    if not (field := case.field_to_refuse(run)):
        yield from differences(theirs, ours)
    elif ours["status"] != 400 or json.loads(ours["error"])["error"]["param"] != field:
        yield Difference("refusal", f"a 400 that names {field}", ours)
