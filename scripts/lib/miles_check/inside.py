"""Runs in Miles's environment, so it imports nothing of ours.

`serve MODEL BACKEND` is Miles's session server. `play MODEL ROUTER PLAN RESULTS` runs each
episode of the plan through `agentic_tool_call.generate`, on that server and then on the router.
"""

import asyncio
import importlib.util
import json
import socket
import sys
from argparse import Namespace
from contextlib import asynccontextmanager
from pathlib import Path
from types import ModuleType, SimpleNamespace

import httpx
import uvicorn

LOOPBACK = "127.0.0.1"
# Miles imports DeepSeek V4's encoder, which not every SGLang has. Qwen3 does not use it.
ENCODER = "sglang.srt.entrypoints.openai.encoding_dsv4"


def arguments(model, **changes):
    """What Miles's command line makes of `--use-session-server --tito-model qwen3`."""
    from miles.utils.chat_template_utils import resolve_fixed_chat_template

    template, variables = resolve_fixed_chat_template("qwen3")
    hooks = "miles.rollout.session.v2"
    usual = {
        "hf_checkpoint": model,
        "tito_model": "qwen3",
        "chat_template_path": template,
        "apply_chat_template_kwargs": variables,
        "use_session_server": True,
        "session_server_ip": LOOPBACK,
        "session_sample_picker_path": f"{hooks}.picker_hub.drop_retries",
        "session_sample_postprocessor_path": f"{hooks}.postprocessor_hub.default_postprocess",
        "save_debug_trajectory_data": None,
        "sglang_speculative_algorithm": None,
    }
    return Namespace(**usual | changes)


def serve(model, backend):
    from miles.rollout.session.server import run_session_server

    run_session_server(arguments(model, session_server_port=0), backend)


async def agent(base_url, prompt, request_kwargs, metadata):
    """Each step adds a message to the chat, or to the chat as it was some replies before."""
    chats = [prompt]
    async with httpx.AsyncClient(timeout=60) as http:
        for step in metadata["steps"]:
            del chats[len(chats) - step["back"] :]
            chat = [*chats[-1]]
            calls = chat[-1].get("tool_calls") or ()
            chat += [
                {"role": "tool", "tool_call_id": c["id"], "content": step["hears"]} for c in calls
            ]
            if step["hears"] and not calls:
                chat.append({"role": "user", "content": step["hears"]})
            body = {"model": metadata["model"], "messages": chat, "tools": metadata["tools"]}
            body |= request_kwargs | step["fields"]
            answer = await http.post(f"{base_url}/v1/chat/completions", json=body)
            if answer.is_error:
                return {"refused": answer.text}
            reply = answer.json()["choices"][0]["message"]
            chats.append([*chat, reply])
    return {"reward": 0.5, "answer": reply["content"]}


@asynccontextmanager
async def session_server(args, backend):
    from miles.rollout.session.server import SessionServer

    server = uvicorn.Server(uvicorn.Config(SessionServer(args, backend).app, log_level="warning"))
    with socket.create_server((LOOPBACK, 0)) as listener:
        serving = asyncio.create_task(server.serve([listener]))
        yield listener.getsockname()[1]
        server.should_exit = True
        await serving


async def generate(args, port, episode):
    from miles.rollout.base_types import GenerateFnInput
    from miles.rollout.generate_hub import agentic_tool_call
    from miles.rollout.inference_rollout.inference_rollout_common import compute_sampling_params
    from miles.utils.types import Sample

    args.session_server_ports = [port]
    sampling = compute_sampling_params(args, temperature=1, top_p=1, top_k=-1, max_new_tokens=500)
    sample = Sample(index=0, prompt=episode["prompt"], metadata=episode["metadata"])
    given = GenerateFnInput(SimpleNamespace(args=args), sample, sampling, evaluation=False)
    made = (await agentic_tool_call.generate(given)).samples
    samples = made if isinstance(made, list) else [made]
    for one in samples:
        one.validate()
    return [one.to_dict() for one in samples]


async def play(model, router, plan, results):
    from miles.utils.http_utils import init_http_client

    played = []
    for episode in json.loads(Path(plan).read_text()):
        args = arguments(
            model,
            custom_agent_function_path="__main__.agent",
            use_rollout_routing_replay=True,
            rollout_stop=None,
            rollout_stop_token_ids=None,
            rollout_skip_special_tokens=False,
            rollout_num_gpus=1,
            rollout_num_gpus_per_engine=1,
            eval_num_gpus=0,
            sglang_server_concurrency=8,
            use_distributed_post=False,
            **episode["arguments"],
        )
        init_http_client(args)
        async with session_server(args, router) as theirs, httpx.AsyncClient() as http:
            played.append([])
            for port in theirs, httpx.URL(router).port:
                (await http.post(f"{router}/flush_cache")).raise_for_status()
                played[-1].append(await generate(args, port, episode))
    Path(results).write_text(json.dumps(played, default=lambda rows: rows.tolist()))


if __name__ == "__main__":
    if importlib.util.find_spec(ENCODER) is None:
        sys.modules[ENCODER] = ModuleType(ENCODER)
    if sys.argv[1] == "serve":
        serve(*sys.argv[2:])
    else:
        asyncio.run(play(*sys.argv[2:]))
