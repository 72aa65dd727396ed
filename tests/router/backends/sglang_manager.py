"""Stands in for SGLang's tokenizer manager, with outputs shaped as 0.5.23 really gives them."""

import asyncio
from base64 import b64encode
from types import SimpleNamespace

import numpy as np

ROW_SHAPES = {"routed_experts": (3, 2), "hidden_states": (2,)}


def expert_rows(start, end):
    return b64encode(np.arange(6 * start, 6 * end, dtype="<i4").tobytes()).decode()


class Manager:
    """Says 100, 101, 102 and so on. Every output holds everything so far."""

    def __init__(self, **settings):
        self.mm_processor = None
        self.settings = {"weight_version": "default", "dp_size": 1, **settings}
        self.adapters = {}
        self.lora_registry = SimpleNamespace(get_all_adapters=lambda: self.adapters)
        self.requests = []
        self.running = set()
        self.aborted = set()
        self.failure = None
        self.pause_at = None  # a count of tokens, at which it waits for `unpaused`
        self.paused, self.unpaused = asyncio.Event(), asyncio.Event()
        self.spans = None  # for the last output

    def config_value(self, name):
        if name not in self.settings:
            raise ValueError(f"{name!r} is not a config leaf")
        return self.settings[name]

    def abort_request(self, rid):
        self.aborted.add(rid)

    async def generate_request(self, request):
        self.requests.append(request)
        if isinstance(self.failure, Exception):
            raise self.failure
        rid, most = request["rid"], request["sampling_params"]["max_new_tokens"]
        self.running.add(rid)
        try:
            for count in range(min(1, most), most + 1):
                await asyncio.sleep(0.002)
                finish = self.failure
                if rid in self.aborted:
                    finish = {"type": "abort", "message": "Aborted", "status_code": None}
                elif count == most:
                    finish = finish or {"type": "length", "length": most}
                yield self._output(request, list(range(100, 100 + count)), finish)
                if finish:
                    return
                if count == self.pause_at:
                    self.paused.set()
                    await self.unpaused.wait()
        finally:
            self.running.remove(rid)

    def _output(self, request, ids, finish):
        prompt = request["input_ids"]
        end = len(prompt) + len(ids) - 1
        meta = {
            "finish_reason": finish,
            "weight_version": self.settings["weight_version"],
            "prompt_tokens": len(prompt),
            "cached_tokens": 1,
            "dp_rank": None,
        }
        if finish and self.spans:
            meta["weight_versions"] = self.spans
        if request.get("return_logprob"):
            start = request["logprob_start_len"]
            scored = [] if start < 0 else prompt[start:]
            values = [None, *[-2.0] * len(scored)]
            meta["input_token_logprobs"] = [
                (value, token, None) for value, token in zip(values, scored, strict=False)
            ]
            meta["output_token_logprobs"] = [(-0.5, token, None) for token in ids]
            if chosen := request["token_ids_logprob"]:
                row = [(-3.0, token, None) for token in chosen]
                meta["output_token_ids_logprobs"] = [row] * max(len(ids), 1)
        if request["return_sampling_mask"]:
            meta["output_token_sampling_mask"] = [[token] for token in ids]
            meta["output_token_sampling_logprobs"] = [0.0] * len(ids)
        if request["return_hidden_states"]:
            rows = [[float(position)] * 2 for position in range(1, end)]
            meta["hidden_states"] = [rows[: len(prompt) - 1], *rows[len(prompt) - 1 :]]
        if request["return_routed_experts"] and finish:
            meta["routed_experts"] = expert_rows(request["routed_experts_start_len"], end)
        return {"output_ids": ids, "meta_info": meta}
