"""One RL step against Tokenway, the way Miles and slime drive a router.

Give it the URLs of SGLang HTTP servers, or of simulators:

    tokenway worker --engine sim --protocol http --port 31000 --decode-step-seconds 0.01
    python docs/examples/rl_loop.py http://127.0.0.1:31000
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
    """Generates until the budget is spent, going on after each abort."""
    ids, logprobs, experts, versions = [], [], b"", []
    while len(ids) < RESPONSE_TOKENS:
        request = {
            "input_ids": prompt + ids,
            "sampling_params": {"max_new_tokens": RESPONSE_TOKENS - len(ids), "ignore_eos": True},
            "return_logprob": True,
            "return_routed_experts": True,
            # The rows so far end before the last token, which the model had not read yet.
            "routed_experts_start_len": len(prompt) + len(ids) - 1 if ids else 0,
        }
        meta = call(router + "/generate", request)["meta_info"]
        if entries := meta["output_token_logprobs"]:
            logprobs += [logprob for logprob, _, _ in entries]
            ids += [token_id for _, token_id, _ in entries]
            experts += base64.b64decode(meta["routed_experts"])
            versions.append(meta["weight_version"])
    return {"ids": ids, "logprobs": logprobs, "expert_bytes": len(experts), "versions": versions}


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("workers", nargs="+")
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

        # Running requests return their tokens so far. Their continuations wait in the router.
        call(router + "/pause_generation", {"mode": "abort"})
        for url in args.workers:  # A real trainer sends the weights here.
            call(url + "/update_weight_version", {"new_version": "step-1"})
        call(router + "/continue_generation", {})

        print(json.dumps([rollout.result() for rollout in rollouts]))


if __name__ == "__main__":
    main()
