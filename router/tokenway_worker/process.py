"""A worker process, from its parsed flags to its exit status."""

import argparse
import asyncio
import gc
import logging
import signal
import sys
from contextlib import AbstractAsyncContextManager, ExitStack, nullcontext
from dataclasses import fields
from tempfile import TemporaryDirectory

import uvloop

from tokenway.config.options import read_flags
from tokenway.fleet.hub import ModelNotFoundError
from tokenway_pipeline.model.files import ModelFileError
from tokenway_worker.core.engine import Engine
from tokenway_worker.engines.embedded.engine import EmbeddedModel
from tokenway_worker.engines.sglang.launch import launch, running
from tokenway_worker.engines.simulator.engine import Simulator
from tokenway_worker.engines.simulator.settings import SimulatorSettings
from tokenway_worker.errors import StartupError
from tokenway_worker.serving import serve
from tokenway_worker.settings import SGLANG, SIMULATOR, WorkerSettings

logger = logging.getLogger(__name__)


def run_worker(args: argparse.Namespace) -> int:
    settings = read_flags(args, WorkerSettings)
    try:
        with ExitStack() as stack:
            _check_flags_fit_engine(args)
            engine: Engine
            beside: AbstractAsyncContextManager[None] = nullcontext()
            if args.engine == "sglang":
                engine, native = launch(settings, args.engine_flags, stack)
                beside = running(native, settings)
            else:
                engine = _load_engine(args, settings, stack)
            uvloop.run(_serve_until_signalled(engine, settings, beside))
    except (StartupError, ModelNotFoundError, ModelFileError) as error:
        print(f"tokenway worker: {error}", file=sys.stderr)
        return 1
    return 0


def _load_engine(args: argparse.Namespace, settings: WorkerSettings, stack: ExitStack) -> Engine:
    if args.engine == "sim":
        given = read_flags(args, SimulatorSettings)
        if given.output_store_dir is None:
            given.output_store_dir = stack.enter_context(TemporaryDirectory(prefix="tokenway-"))
        elif given.output_store_dir == "none":
            given.output_store_dir = None
        return Simulator(settings, given)
    return EmbeddedModel(settings)


def _check_flags_fit_engine(args: argparse.Namespace) -> None:
    if args.engine_flags and args.engine != "sglang":
        raise StartupError(f"{args.engine_flags[0]} is for SGLang, which needs --engine sglang")
    owners = {SIMULATOR: ("sim", "the simulator"), SGLANG: ("sglang", "SGLang")}
    for field in *fields(SimulatorSettings), *fields(WorkerSettings):
        if (group := field.metadata["group"]) in owners and getattr(args, field.name) is not None:
            engine, owner = owners[group]
            if args.engine != engine:
                flag = (field.metadata["flag"] or field.name).replace("_", "-")
                raise StartupError(f"--{flag} is for {owner}, which needs --engine {engine}")


async def _serve_until_signalled(
    engine: Engine, settings: WorkerSettings, beside: AbstractAsyncContextManager[None]
) -> None:
    signalled = asyncio.Event()
    async with beside, serve(engine, settings) as serving:
        gc.freeze()  # Else each full collection holds up every stream, to walk the imports.
        for number in signal.SIGINT, signal.SIGTERM:
            asyncio.get_running_loop().add_signal_handler(number, signalled.set)
        if settings.disaggregation_mode == "prefill":
            logger.info("bootstrap port %d", serving.worker.settings.disaggregation_bootstrap_port)
        logger.info("serving %s at %s", settings.model_path, serving.url)
        await signalled.wait()
