"""The `tokenway worker` command. Nothing heavy is imported until it runs."""

import argparse
import logging
import os
import signal

from tokenway_worker.flags import SGLANG_FLAGS, SIMULATOR_FLAGS, WORKER_FLAGS

_LOG_LEVELS = ("debug", "info", "warn", "warning", "error", "critical")
_FLAG_GROUPS = {
    "worker": WORKER_FLAGS,
    "with --engine sglang": SGLANG_FLAGS,
    "with --engine sim": SIMULATOR_FLAGS,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--engine",
        choices=("embedded", "sim", "sglang"),
        default="embedded",
        help="a small model on the CPU, the simulator, or SGLang (default: embedded)",
    )
    add_engine_flags(parser)
    parser.add_argument("--log-level", choices=_LOG_LEVELS, default="info", type=str.lower)
    # A flag that is not given stays out of the namespace: the settings classes hold the defaults.
    for title, flags in _FLAG_GROUPS.items():
        group = parser.add_argument_group(title)
        for flag, options in flags.items():
            group.add_argument(flag, default=argparse.SUPPRESS, **options)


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
