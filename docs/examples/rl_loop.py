"""One RL step against Tokenway, with a weight update in the middle of its rollouts.

Give it the URLs of SGLang HTTP servers, or of simulators:

    tokenway worker --engine sim --protocol http --port 31000 --decode-step-seconds 0.01
    python docs/examples/rl_loop.py http://127.0.0.1:31000 --weights /checkpoints/step-1
"""

import argparse
import base64
import json
import multiprocessing
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

from tokenway.launch_router import RouterArgs, launch_router

RESPONSE_TOKENS = 200


def call(url, body=None):
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
    with urllib.request.urlopen(request) as response:
        return json.load(response)


def start_router(args):
    router_args = RouterArgs.from_cli_args(args, use_router_prefix=True)
    router_args.host, router_args.port, router_args.prometheus_port = "127.0.0.1", args.port, 0
    router_args.log_level, router_args.strict_outputs = "warn", True
    router_args.tokenize_in_router = True  # To retract a request, the router must have its ids.
    process = multiprocessing.Process(target=launch_router, args=(router_args,), daemon=True)
    process.start()
    router = f"http://127.0.0.1:{args.port}"
    while process.is_alive():
        try:
            call(router + "/health")
            return router
        except OSError:
            time.sleep(0.05)
    raise SystemExit("the router did not start")


def rollout(router, prompt):
    """One request, however often the weights change under it."""
    request = {
        "input_ids": prompt,
        "sampling_params": {"max_new_tokens": RESPONSE_TOKENS, "ignore_eos": True},
        "return_logprob": True,
        "return_routed_experts": True,
    }
    reply = call(router + "/generate", request)
    meta = reply["meta_info"]
    return {
        "ids": reply["output_ids"],
        "logprobs": [logprob for logprob, _, _ in meta["output_token_logprobs"]],
        "expert_bytes": len(base64.b64decode(meta["routed_experts"])),
        "versions": meta["weight_versions"],
    }


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("workers", nargs="+")
    parser.add_argument("--weights", required=True, help="a checkpoint that the workers can read")
    parser.add_argument("--port", type=int, default=30000)
    RouterArgs.add_cli_args(parser, use_router_prefix=True, exclude_host_port=True)
    args = parser.parse_args()

    router = start_router(args)
    for url in args.workers:
        call(router + "/workers", {"url": url, "worker_type": "regular"})

    with ThreadPoolExecutor(4) as pool:
        rollouts = [pool.submit(rollout, router, [10 + i, 20, 30]) for i in range(4)]
        while sum(worker["load"] for worker in call(router + "/workers")["workers"]) < 4:
            time.sleep(0.01)
        time.sleep(0.3)

        # The running requests leave the engines, and their clients go on waiting.
        call(router + "/pause_generation", {"mode": "retract"})
        update = {"model_path": args.weights, "weight_version": "step-1"}
        call(router + "/update_weights_from_disk", update)
        call(router + "/continue_generation", {"weight_version": "step-1"})

        print(json.dumps([rollout.result() for rollout in rollouts]))


if __name__ == "__main__":
    main()
