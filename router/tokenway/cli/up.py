"""`tokenway up`: the router in this process, and workers as its children."""

import asyncio
import json
import os
import shlex
import socket
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import replace
from pathlib import Path

import uvloop

from tokenway.config import RouterConfig
from tokenway.config.options import ConfigError
from tokenway.config.sources.raw import ROUTER_PREFIX
from tokenway.config.sources.rereading import ConfigFile
from tokenway.fleet.hub import DEFAULT_MODEL, ModelNotFoundError, locate
from tokenway.server import open_service
from tokenway.server.lifecycle import Service, catch_signals, serve_until_signalled
from tokenway.server.tuning import set_up_process

DEFAULT_TEMPLATE = Path(__file__).with_name("default_template.jinja")

# The child's standard input closes when this process ends, even by SIGKILL. It then stops itself.
_WORKER_MAIN = """
import os, signal, sys, threading
signal.signal(signal.SIGHUP, signal.SIG_IGN)  # It is meant for the router.
from tokenway.cli import main
def follow_parent():
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGTERM)
threading.Thread(target=follow_parent, daemon=True).start()
sys.exit(main())
"""


def run_up(
    config: RouterConfig,
    *,
    file: ConfigFile | None = None,
    pair: bool,
    engine: str = "embedded",
    engine_flags: Sequence[str] = (),
) -> int:
    config.check()
    is_embedded = engine == "embedded"
    model = config.model_path or DEFAULT_MODEL
    try:
        folder = locate(model, weights=is_embedded)
    except ModelNotFoundError as error:
        raise ConfigError(f"--model-path: {error}") from None
    # SGLang downloads the weights itself, with whatever other files its loader needs.
    common = ["--engine", engine, "--model-path", str(folder) if is_embedded else model]
    common += ["--served-model-name", model, "--log-level", "warn"]
    first, second, bootstrap = _free_ports(3)
    if pair or config.pd_disaggregation:
        bootstrap_flags = ["--disaggregation-bootstrap-port", str(bootstrap)]
        workers = [
            [*common, "--port", str(first), "--disaggregation-mode", "prefill", *bootstrap_flags],
            [*common, "--port", str(second), "--disaggregation-mode", "decode"],
        ]
        config = replace(
            config,
            pd_disaggregation=True,
            prefill_urls=[*config.prefill_urls, (f"grpc://127.0.0.1:{first}", bootstrap)],
            decode_urls=[*config.decode_urls, f"grpc://127.0.0.1:{second}"],
        )
    else:
        workers = [[*common, "--port", str(first)]]
        config = replace(config, worker_urls=[*config.worker_urls, f"grpc://127.0.0.1:{first}"])
    if engine_flags:
        workers = [[*flags, "--", *engine_flags] for flags in workers]
    if model == DEFAULT_MODEL and not config.chat_template:
        config = replace(config, chat_template=str(DEFAULT_TEMPLATE))
    set_up_process(config)
    return uvloop.run(_run(replace(config, model_path=str(folder)), file, workers, model))


async def _run(
    config: RouterConfig, file: ConfigFile | None, workers: list[list[str]], model: str
) -> int:
    async with AsyncExitStack() as stack:
        signals = stack.enter_context(catch_signals())
        children = [await stack.enter_async_context(_worker(flags)) for flags in workers]
        router = await stack.enter_async_context(open_service(config, file))
        greeting = asyncio.create_task(_greet(router, model, has_key=config.may_have_client_keys))
        serving = asyncio.create_task(serve_until_signalled(router, signals, config))
        exits = [asyncio.create_task(child.wait()) for child in children]
        done, _ = await asyncio.wait([serving, *exits], return_when=asyncio.FIRST_COMPLETED)
        for task in (greeting, serving, *exits):
            task.cancel()
        if serving not in done:
            print("tokenway up: a worker has exited, so everything stops", file=sys.stderr)
        return 0 if serving in done else 1


@asynccontextmanager
async def _worker(flags: list[str]) -> AsyncIterator[asyncio.subprocess.Process]:
    command = [sys.executable, "-c", _WORKER_MAIN, "worker", *flags]
    # A worker's own variables could move it away from where the router looks for it.
    env = {name: text for name, text in os.environ.items() if not name.startswith(ROUTER_PREFIX)}
    # Its own session keeps Ctrl-C from it, so that it outlives the router's last request.
    child = await asyncio.create_subprocess_exec(
        *command, stdin=asyncio.subprocess.PIPE, env=env, start_new_session=True
    )
    try:
        yield child
    finally:
        with suppress(ProcessLookupError):
            child.terminate()
            try:
                await asyncio.wait_for(child.wait(), 5)
            except TimeoutError:
                child.kill()
                await child.wait()


async def _greet(router: Service, model: str, *, has_key: bool) -> None:
    while not await router.is_ready():
        await asyncio.sleep(0.05)
    body = {"messages": [{"role": "user", "content": "Why is the sky blue?"}], "max_tokens": 64}
    key = ' -H "Authorization: Bearer $KEY"' if has_key else ""
    print(
        f"\nReady. Try this, and stop with Ctrl-C:\n\n"
        f"  curl {router.url}/v1/chat/completions{key} -d '{json.dumps(body)}'\n\n"
        "These lines point the OpenAI and Anthropic SDKs, Claude Code and Codex at it:\n",
        *(f"  {line}" for line in agent_lines(router.url, model, has_key=has_key)),
        sep="\n",
        end="\n\n",
        flush=True,
    )


def agent_lines(url: str, model: str, *, has_key: bool) -> list[str]:
    key = '"$KEY"' if has_key else "none"  # The clients insist on one.
    provider = f'{{name="Tokenway",base_url="{url}/v1",env_key="OPENAI_API_KEY"}}'
    url, model = shlex.quote(url), shlex.quote(model)
    return [
        f"export OPENAI_BASE_URL={url}/v1 OPENAI_API_KEY={key}",
        f"export ANTHROPIC_BASE_URL={url} ANTHROPIC_AUTH_TOKEN={key}",
        f"claude --model {model}",
        f"codex -m {model} -c model_provider=tokenway -c 'model_providers.tokenway={provider}'",
    ]


def _free_ports(count: int) -> list[int]:
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [held.getsockname()[1] for held in sockets]
    for held in sockets:
        held.close()
    return ports
