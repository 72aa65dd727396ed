"""The `tokenway worker` command. Nothing heavy is imported until it runs."""

import argparse
import logging
import os
import signal
from dataclasses import fields

from tokenway.config.options import add_flags
from tokenway_worker.engines.simulator.settings import SimulatorSettings
from tokenway_worker.settings import WorkerSettings

_LOG_LEVELS = ("debug", "info", "warn", "warning", "error", "critical")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--engine",
        choices=("embedded", "sim", "sglang"),
        default="embedded",
        help="a small model on the CPU, the simulator, or SGLang (default: embedded)",
    )
    add_engine_flags(parser)
    parser.add_argument("--log-level", choices=_LOG_LEVELS, default="info", type=str.lower)
    for settings in WorkerSettings, SimulatorSettings:
        add_flags(parser, settings)
        # None stands for "not given", so that another engine's flag is refused even at its default.
        parser.set_defaults(**{field.name: None for field in fields(settings)})


def add_engine_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "engine_flags", nargs="*", metavar="-- FLAG", help="with --engine sglang, SGLang's own"
    )


def run(args: argparse.Namespace) -> int:
    logging.basicConfig(
        level=args.log_level.upper(), format="%(asctime)s %(levelname)s %(message)s"
    )
    # gRPC's core would print its own account of a port that is taken.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    # NumPy's BLAS threads spin while they wait for each other. With one on every core, any other
    # busy process, such as the other leg of a pair, makes each step several times slower.
    if args.engine != "sglang":
        os.environ.setdefault("OMP_NUM_THREADS", str(min(max((os.cpu_count() or 1) // 2, 1), 4)))
    # Until the event loop takes the signals over, both interrupt the loading of the model.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        from tokenway_worker.process import run_worker

        return run_worker(args)
    except KeyboardInterrupt:
        return 0
