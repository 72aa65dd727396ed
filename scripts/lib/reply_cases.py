"""The requests that compare_replies sends to each fleet."""

import json
from dataclasses import dataclass

from tests.pipeline.dialects.chat.support import CALL, SCHEMA, TAGGED_CALL, THINKING, TOOLS
from tests.support.clusters import CHAT, COMPLETIONS, HELLO, control
from tokenway_pipeline.model.tokenizer import Tokenizer

GENERATE, EMBEDDINGS = "/generate", "/v1/embeddings"
RELAYED_ONLY = [
    *("/encode", "/v1/classify", "/v1/rerank", "/v1/score"),
    *("/v1/responses", "/v1/messages", "/v1/messages/count_tokens"),
]
ROWS = {"return_routed_experts": True, "return_indexer_topk": True}
HANGING = control(fault={"kind": "hang", "after_tokens": 3})


@dataclass(frozen=True)
class Case:
    name: str
    route: str  # a path, or a method of the gRPC door
    body: dict | bytes | None = None
    method: str = "POST"
    headers: dict | None = None
    abort: "Case | None" = None  # sent once the worker hangs
    # False where one leg or sample can fail before the others have reached their workers.
    compares_requests: bool = True


def whole_and_streamed(route, bodies, **options):
    for name, body in bodies.items():
        yield Case(f"{route} {name}", route, body, **options)
        if route.startswith("/"):
            yield Case(f"{route} {name}, streamed", route, body | {"stream": True}, **options)
        else:
            yield Case(f"{route} {name}, streamed", route + "Stream", body, **options)


def generate(sampling=(), **fields):
    prompt = {} if "input_ids" in fields else {"text": "Hello world"}
    return {**prompt, "sampling_params": {"max_new_tokens": 5, **dict(sampling)}, **fields}


def chat(**fields):
    return {"model": "tiny", "messages": HELLO, "max_tokens": 5, **fields}


def completion(**fields):
    return {"model": "tiny", "prompt": "Hello world", "max_tokens": 5, **fields}


def extra(fields):
    return {"extra_json": json.dumps(fields)}


class Cases:
    def __init__(self, model):
        self._tokenizer = Tokenizer.load(model)

    def of(self, fleet):
        groups = [self.admin(), self.tokens(), self.embeddings(), self.relayed(), self.bad_input()]
        if fleet in ("embedding", "openai"):
            plain = {GENERATE: generate(), CHAT: chat(), COMPLETIONS: completion(), "Chat": chat()}
            groups += [whole_and_streamed(r, {"plain": body}) for r, body in plain.items()]
            groups.append(whole_and_streamed(CHAT, {"rows": chat(rid="mine", **ROWS)}))
        else:
            groups += [self.generate(), self.chat(), self.completions(), self.door()]
            groups += [self.aborts(), self.faults()]
        cases = [case for group in groups for case in group]
        assert len({case.name for case in cases}) == len(cases)
        # A leg that reaches its worker late must not be counted for the next case.
        return sorted(cases, key=lambda case: not case.compares_requests)

    def saying(self, text):
        return control(script=self._tokenizer.encode(text, add_special_tokens=False))

    def admin(self):
        # It is first, so that each router finds the caches empty.
        yield Case("flush", "/flush_cache")
        for path in (
            *("/health", "/liveness", "/readiness", "/health_generate", "/openapi.json"),
            *("/v1/models", "/v1/models/tiny", "/v1/models/none", "/get_model_info", "/model_info"),
            *("/workers", "/workers/none", "/list_workers", "/nowhere", GENERATE),
        ):
            yield Case(f"GET {path}", path, method="GET")
        yield Case("pause", "/pause_generation", {"mode": "wait"})
        yield Case("continue", "/continue_generation")
        yield Case("abort nothing", "/abort_request", {"rid": "nobody"})
        yield Case("abort without an id", "/abort_request", {})
        yield Case("door: abort without an id", "Abort", {})
        yield Case("add a bad worker", "/workers", {"url": "ftp://"})
        yield Case("remove no worker", "/workers/none", method="DELETE")

    def tokens(self):
        for route, name, body in (
            ("/v1/tokenize", "text", {"prompt": "Hello wörld"}),
            ("/v1/tokenize", "batch", {"prompt": ["one", "two"], "add_special_tokens": False}),
            ("/v1/tokenize", "chat", {"messages": HELLO, "tools": TOOLS, **THINKING}),
            ("/v1/tokenize", "unknown field", {"prompt": "one", "colour": 1}),
            ("/v1/tokenize", "wrong model", {"prompt": "one", "model": "none"}),
            ("/v1/detokenize", "ids", {"tokens": [1, 270, 280], "skip_special_tokens": False}),
            ("/v1/detokenize", "batch", {"tokens": [[270], [1, 280]]}),
            ("/v1/detokenize", "unknown id", {"tokens": [10**6]}),
            ("/tokenize", "text", {"prompt": "Hello wörld"}),
            ("/detokenize", "ids", {"tokens": [1, 270, 280]}),
        ):
            yield Case(f"{route} {name}", route, body)

    def embeddings(self):
        for name, body in {
            "text": {"input": "Hello"},
            "text again": {"input": "Hello"},  # for the next worker
            "batch": {"input": ["one", "two"]},
            "ids": {"input": [[5, 6], [7]], "encoding_format": "base64"},
            "dimensions": {"input": "Hello", "dimensions": 4},
            "empty": {"input": []},
        }.items():
            yield Case(f"{EMBEDDINGS} {name}", EMBEDDINGS, {"model": "tiny", **body})

    def relayed(self):
        body = {"model": "tiny", "input": "one", "text": "two", "messages": HELLO, "max_tokens": 5}
        for route in RELAYED_ONLY:
            yield from whole_and_streamed(route, {"relayed": body})

    def bad_input(self):
        routes = [GENERATE, CHAT, COMPLETIONS, EMBEDDINGS, "/v1/tokenize", "/v1/detokenize"]
        for route in *routes, "/v1/messages", "/v1/responses":
            for body in b"", b"{", b"[]", b"{}", b'{"model": "none", "stream": 3}':
                yield Case(f"{route} {body}", route, body, compares_requests=False)
        yield Case("a BOM", GENERATE, b"\xef\xbb\xbf" + json.dumps(generate()).encode())
        yield Case("a trailing slash", CHAT + "/", chat())
        yield Case("an id in a header", CHAT, chat(), headers={"X-Request-Id": "from-a-header"})

    def generate(self):
        logprobs = {"return_logprob": True, "top_logprobs_num": 2}
        sampling = {"temperature": 0.5, "top_p": 0.9, "top_k": 4, "min_p": 0.1, "sampling_seed": 7}
        penalties = {"frequency_penalty": 0.1, "repetition_penalty": 1.1, "logit_bias": {"5": 1}}
        words = {"max_new_tokens": 40, **self.saying("one twø STOP three")}
        yield from whole_and_streamed(GENERATE, {
            "text": generate(),
            "ids": generate(input_ids=[5, 6, 7], rid="mine", return_prompt_token_ids=True),
            "cached": generate(input_ids=[5, 6, 7] * 200),
            "batch": generate(text=["one", "two"], rid=["a", "b"]),
            "n": generate({"n": 2}),
            "sampling": generate(sampling | penalties | {"min_new_tokens": 2, "ignore_eos": True}),
            "eos": generate({"skip_special_tokens": False, **words}),
            "stop": generate({"stop": ["STOP"], **words}),
            "stop kept": generate({"stop": "ST", "no_stop_trim": True, **words}),
            "stop id": generate({"stop_token_ids": [9], **control(script=[8, 9, 10])}),
            "schema": generate({"json_schema": json.dumps(SCHEMA), **self.saying("{}")}),
            "logprobs": generate(**logprobs, logprob_start_len=0, token_ids_logprob=[5]),
            "logprob texts": generate(**logprobs, return_text_in_logprobs=True),
            "scoring": generate({"max_new_tokens": 0}, return_logprob=True, logprob_start_len=0),
            "rows": generate(**ROWS, routed_experts_start_len=1),
            "hidden states": generate(return_hidden_states=True),
            "masks": generate({"top_k": 4}, return_sampling_mask=True, return_logprob=True),
            "adapter": generate(lora_path="poet"),
            "unknown field": generate(colour="red", priority=None),
        })  # fmt: skip
        yield from whole_and_streamed(GENERATE, {
            "unknown sampling field": generate({"colour": 1}),
            "out of range": generate({"temperature": -1}),
            "two prompts": generate(text="one", input_ids=[5]),
            "unknown id": generate(input_ids=[10**6]),
            "too long": generate(input_ids=[5] * 9000),
            "unknown adapter": generate(lora_path="none"),
            "image": generate(image_data="cat.png"),
        }, compares_requests=False)  # fmt: skip

    def chat(self):
        def tools(text, **fields):
            return chat(max_tokens=200, tools=TOOLS, **self.saying(text), **fields)

        call = {"type": "function", "function": {"name": "forecast", "arguments": '{"days": 2}'}}
        history = [
            {"role": "system", "content": [{"type": "text", "text": "Be brief"}]},
            *HELLO,
            {
                "role": "assistant",
                "tool_calls": [{"id": "c", **call}],
            },
            {"role": "tool", "tool_call_id": "c", "content": "rain"},
        ]
        named = {"type": "function", "function": {"name": "forecast"}}
        schema = {"type": "json_schema", "json_schema": {"name": "place", "schema": SCHEMA}}
        thought = "red</think>blue"
        yield from whole_and_streamed(CHAT, {
            "plain": chat(),
            "usage": chat(stream_options={"include_usage": True}, rid="mine"),
            "running usage": chat(stream_options={"continuous_usage_stats": True}),
            "n": chat(n=2, seed=3, temperature=0.5, presence_penalty=0.2),
            "stop": chat(stop=["two"], **self.saying("one two three")),
            "logprobs": chat(logprobs=True, top_logprobs=2),
            "history": tools("one", messages=history),
            "call": tools("one " + TAGGED_CALL),
            "calls": tools(TAGGED_CALL * 2, logprobs=True),
            "one call": tools(TAGGED_CALL * 2, parallel_tool_calls=False),
            "broken call": tools("<tool_call>" + CALL[:30]),
            "no call": tools(TAGGED_CALL, tool_choice="none"),
            "required call": tools(TAGGED_CALL, tool_choice="required"),
            "named call": tools(TAGGED_CALL, tool_choice=named),
            "reasoning": chat(max_tokens=50, **self.saying(thought), **THINKING),
            "reasoning and a call": tools(thought + TAGGED_CALL, **THINKING),
            "reasoning kept": tools(thought, separate_reasoning=False, **THINKING),
            "schema": chat(response_format=schema, **self.saying("{}")),
            "token ids": chat(input_ids=[5], return_token_ids=True, return_prompt_token_ids=True),
            "meta info": chat(return_meta_info=True, logprobs=True, **ROWS),
            "rows": chat(return_routed_experts=True, return_hidden_states=True),
            "masks": chat(return_meta_info=True, return_sampling_mask=True, top_k=4),
            "adapter": chat(model="tiny:poet"),
            "harmless fields": chat(user="someone", store=True, colour="red"),
        })  # fmt: skip
        image = [{"type": "image_url", "image_url": {"url": "data:,"}}]
        yield from whole_and_streamed(CHAT, {
            "wrong model": chat(model="none"),
            "no messages": chat(messages=[]),
            "template's refusal": chat(messages=[{"role": "function", "content": "one"}]),
            "image": chat(messages=[{"role": "user", "content": image}]),
            "unknown tool": chat(tool_choice=named),
            "out of range": chat(top_p=2),
            "too many tokens": chat(max_tokens=10**6),
        }, compares_requests=False)  # fmt: skip

    def completions(self):
        yield from whole_and_streamed(COMPLETIONS, {
            "plain": completion(),
            "usage": completion(stream_options={"include_usage": True}),
            "batch": completion(prompt=["one", "two"], n=2),
            "ids": completion(prompt=[5, 6], return_token_ids=True),
            "echo": completion(echo=True, logprobs=2),
            "logprobs": completion(logprobs=0),
            "stop": completion(stop="two", **self.saying("one two three")),
            "rows": completion(return_routed_experts=True),
            "suffix": completion(suffix="end"),
            "best of": completion(best_of=3),
        })  # fmt: skip

    def door(self):
        logprobs = {"return_logprob": True, "top_logprobs_num": 2, "logprob_start_len": 0}
        stop = {"stop": ["two"], **extra(self.saying("one two three"))}
        yield from whole_and_streamed("Generate", {
            "text": generate(),
            "n": generate({"n": 2, "sampling_seed": 3, "logit_bias": {"5": 1}, "top_p": 0.5}),
            "ids": generate(input_ids=[5, 6], rid="mine", return_prompt_token_ids=True),
            "stop": generate(stop),
            "logprobs": generate(**logprobs, token_ids_logprob=[5], return_text_in_logprobs=True),
            "rows": generate(**ROWS, return_hidden_states="last"),
            "masks": generate({"top_k": 4}, return_sampling_mask=True, return_logprob=True),
            "unknown field": generate(**extra({"colour": 1})),
        })  # fmt: skip
        tools = {"tools": [{"name": "forecast", "parameters_json": json.dumps(SCHEMA)}]}
        thinking = {"chat_template_kwargs_json": '{"enable_thinking": true}', "max_tokens": 200}
        calling = tools | thinking | extra(self.saying("red</think>blue" + TAGGED_CALL))
        yield from whole_and_streamed("Chat", {
            "plain": chat(),
            "n": chat(n=2),
            "stop": chat(**stop),
            "logprobs": chat(logprobs=True, top_logprobs=2, return_token_ids=True),
            "reasoning and a call": chat(**calling),
            "required call": chat(**calling, tool_choice={"mode": "required"}),
            "rows": chat(**ROWS),
        })  # fmt: skip
        for route, bodies in {
            "Generate": {"empty": {}, "out of range": generate({"top_p": 2})},
            "Chat": {"wrong model": chat(model="none"), "bad JSON": chat(extra_json="{")},
        }.items():
            yield from whole_and_streamed(route, bodies, compares_requests=False)

    def aborts(self):
        by_id = Case("", "/abort_request", {"rid": "doomed"})
        everything = Case("", "/abort_request", {"abort_all": True})
        by_door = Case("", "Abort", {"rid": "doomed"})
        for route, body, abort in (
            (GENERATE, generate(HANGING, return_logprob=True, return_routed_experts=True), by_id),
            (CHAT, chat(**HANGING), everything),
            (COMPLETIONS, completion(**HANGING), by_id),
            ("Generate", generate(extra(HANGING)), by_door),
            ("Chat", chat(**extra(HANGING)), by_door),
        ):
            yield from whole_and_streamed(route, {"aborted": body | {"rid": "doomed"}}, abort=abort)

    def faults(self):
        faults = {
            "refused": {"kind": "refuse", "code": "INVALID_ARGUMENT"},
            "unavailable": {"kind": "refuse"},
            "failed": {"kind": "fail", "after_tokens": 2, "code": "INTERNAL"},
            "cut short": {"kind": "truncate", "after_tokens": 2},
            "rows dropped": {"kind": "drop_output"},
            "logprob dropped": {"kind": "short_logprobs"},
        }
        for name, fault in faults.items():
            told, rows = control(fault=fault), {"return_routed_experts": True}
            for route, body in (
                (GENERATE, generate(told, return_logprob=True, **rows)),
                (CHAT, chat(**told, logprobs=True, **rows)),
                ("Generate", generate(extra(told), return_logprob=True, **rows)),
            ):
                yield from whole_and_streamed(route, {name: body}, compares_requests=False)
