"""What the command lines of the benchmark and the stress runs have in common."""

import argparse
import sys
from collections.abc import Coroutine
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from benchmark.errors import BenchmarkError
from benchmark.processes import bytecode_cached, run_until_signalled
from tokenway.fleet.hub import ModelNotFoundError

T = TypeVar("T")


def run_or_exit(program: str, main: Coroutine[Any, Any, T]) -> T:
    try:
        with bytecode_cached():
            return run_until_signalled(main)
    except (BenchmarkError, ModelNotFoundError) as error:
        sys.exit("\n".join([f"{program}: {error}", *getattr(error, "__notes__", ())]))
    except KeyboardInterrupt:
        sys.exit(130)


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return number


def write_json(file: Path, figures: object) -> None:
    file.write_bytes(msgspec.json.format(msgspec.json.encode(figures)) + b"\n")
