"""Records a real SGLang 1.0 server's gRPC answers, which a test replays.

    uv run python scripts/record_sglang_api.py http://127.0.0.1:31000 127.0.0.1:31001

Run it once on a server with --incremental-streaming-output, and once on one without. Each case
holds the router's request, the server's messages, and its HTTP reply to the same body.
"""

import argparse
import asyncio
import json
from base64 import b64encode
from pathlib import Path

import aiohttp
import grpc

from tokenway.backends.sglang.api_call import SERVICE
from tokenway.config import RouterConfig
from tokenway.protos import sglang_api_pb2 as pb
from tokenway.server import open_router

RECORDINGS = Path(__file__).parent.parent / "tests/router/backends/sglang_api_recordings.json"
# Small ids, which the tests' own tokenizer has too.
PROMPT = [40, 50, 60, 70]
LOGPROBS = {"return_logprob": True, "logprob_start_len": 1, "top_logprobs_num": 2}
CASES = {
    "ids": ({"max_new_tokens": 5, "stream_interval": 2}, {}),
    "logprobs": (
        {"max_new_tokens": 3, "stream_interval": 1},
        LOGPROBS | {"token_ids_logprob": [7]},
    ),
    "scoring": ({"max_new_tokens": 0}, LOGPROBS),
    "stop": ({"max_new_tokens": None, "logit_bias": {"77": 100}, "stop_token_ids": [77]}, {}),
    "regex": ({"regex": "(yes|no)", "max_new_tokens": 1, "repetition_penalty": 1.5}, {}),
    "refusal": ({"regex": "(("}, {}),
    "abort": (
        {"max_new_tokens": 500, "stream_interval": 1, "ignore_eos": True},
        {"rid": "stop me"},
    ),
}


class Recorder(grpc.GenericRpcHandler):
    """Passes each call on, and keeps the latest of each method."""

    def __init__(self, channel):
        self.calls = {}
        self.answered = asyncio.Event()
        self._channel = channel

    def service(self, details):
        async def pass_on(request, context):
            call = {"request": b64encode(request).decode(), "answers": []}
            self.calls[details.method.removeprefix(SERVICE)] = call
            async for answer in self._channel.unary_stream(details.method)(request):
                call["answers"].append(b64encode(answer).decode())
                if details.method == SERVICE + "Generate":
                    self.answered.set()
                yield answer

        is_ours = details.method.startswith(SERVICE)
        return grpc.unary_stream_rpc_method_handler(pass_on) if is_ours else None


async def record(recorder, router_url, engine_url):
    async with aiohttp.ClientSession() as session:

        async def post(url, body):
            async with session.post(url, json=body) as response:
                return response.status, await response.json(content_type=None)

        cases = {}
        for name, (params, fields) in CASES.items():
            body = {"input_ids": PROMPT, "sampling_params": {"temperature": 0, **params}, **fields}
            recorder.answered.clear()
            through_router = asyncio.create_task(post(router_url + "/generate", body))
            direct = None
            if name == "abort":
                await recorder.answered.wait()
                await post(router_url + "/abort_request", {"rid": body["rid"]})
            else:
                # Twice, so that both sides find the same prefix cached.
                await through_router
                through_router = post(router_url + "/generate", body)
                direct = await post(engine_url + "/generate", body)
            await through_router
            cases[name] = {"body": body, "http": direct, **recorder.calls["Generate"]}
        return cases


async def main(engine_url, grpc_address):
    async with grpc.aio.insecure_channel(grpc_address) as channel:
        recorder = Recorder(channel)
        proxy = grpc.aio.server(handlers=[recorder])
        url = f"grpc://127.0.0.1:{proxy.add_insecure_port('127.0.0.1:0')}"
        await proxy.start()
        async with open_router(
            RouterConfig(worker_urls=[url], port=0, prometheus_port=0)
        ) as router:
            while not router.registry.is_ready():
                await asyncio.sleep(0.1)
            cases = await record(recorder, router.url, engine_url)
        await proxy.stop(None)
        info = pb.ServerInfo.FromString(await channel.unary_unary(SERVICE + "GetServerInfo")(b""))
    methods = ("GetModelInfo", "GetServerInfo", "HealthCheck", "Abort")
    controls = {method: recorder.calls[method]["answers"][0] for method in methods}
    mode = "incremental" if info.incremental_streaming_output else "cumulative"
    return {mode: {"controls": controls, "cases": cases}}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("engine_url", help="the server's HTTP URL")
    parser.add_argument("grpc_address", help="HOST:PORT of its --grpc-port")
    known = json.loads(RECORDINGS.read_text()) if RECORDINGS.exists() else {}
    recorded = known | asyncio.run(main(**vars(parser.parse_args())))
    RECORDINGS.write_text(json.dumps(recorded, separators=(",", ":")) + "\n")
