"""Each field is honoured, refused by name, or warned about by name."""

import json
import random

import pytest

from tests.support.clusters import CHAT, COMPLETIONS, HELLO, control

GENERATE = "/generate"


def generate(**params):
    return {"text": "a", "sampling_params": params}


def chat(**fields):
    return {"messages": HELLO, **fields}


REFUSED = [
    (GENERATE, {}, "text"),
    (GENERATE, {"text": "a", "input_ids": [1]}, "text"),
    (GENERATE, {"text": ""}, "text"),
    (GENERATE, {"text": []}, "text"),
    (GENERATE, {"text": ["a", 5]}, "text[1]"),
    (GENERATE, {"text": "one " * 9000}, "text"),
    (GENERATE, {"input_ids": []}, "input_ids"),
    (GENERATE, {"input_ids": [1, -1]}, "input_ids[1]"),
    (GENERATE, {"input_ids": [2**70]}, "input_ids"),
    (GENERATE, {"input_ids": [1, 2, "3"]}, "input_ids[2]"),
    (GENERATE, {"input_ids": [1, True]}, "input_ids[1]"),
    (GENERATE, {"input_ids": [[1], [465]]}, "input_ids[1]"),
    (GENERATE, {"text": ["a", "b"], "sampling_params": [{}]}, "sampling_params"),
    (GENERATE, {"text": ["a", "b"], "rid": ["x"]}, "rid"),
    (GENERATE, {"text": ["a"], "sampling_params": [{"top_p": 2}]}, "sampling_params[0].top_p"),
    (GENERATE, {"text": "a", "return_logprob": True, "logprob_start_len": 2}, "logprob_start_len"),
    (GENERATE, {"text": "a", "return_logprob": True, "top_logprobs_num": 466}, "top_logprobs_num"),
    (GENERATE, {"text": "a", "token_ids_logprob": [465]}, "token_ids_logprob"),
    (GENERATE, {"text": "a", "stream": "yes"}, "stream"),
    (GENERATE, {"text": "a", "lora_path": "x"}, "lora_path"),
    (GENERATE, {"text": "a", "custom_logit_processor": "x"}, "custom_logit_processor"),
    (GENERATE, {"input_embeds": [[0.5]]}, "input_embeds"),
    (GENERATE, generate(temperature=-1), "sampling_params.temperature"),
    (GENERATE, generate(top_p=-0.1), "sampling_params.top_p"),
    (GENERATE, generate(top_k=-2), "sampling_params.top_k"),
    (GENERATE, generate(top_k=2**40), "sampling_params.top_k"),
    (GENERATE, generate(repetition_penalty=0), "sampling_params.repetition_penalty"),
    (GENERATE, generate(max_new_tokens=-1), "sampling_params.max_new_tokens"),
    (GENERATE, generate(max_new_tokens=1.5), "sampling_params.max_new_tokens"),
    (GENERATE, generate(max_new_tokens=8192), "sampling_params.max_new_tokens"),
    (GENERATE, generate(max_new_tokens=1, min_new_tokens=2), "sampling_params.min_new_tokens"),
    (GENERATE, generate(n=0), "sampling_params.n"),
    (GENERATE, generate(stop=[1]), "sampling_params.stop[0]"),
    (GENERATE, generate(stop_token_ids=[465]), "sampling_params.stop_token_ids"),
    (GENERATE, generate(stop_regex="a+"), "sampling_params.stop_regex"),
    (GENERATE, generate(logit_bias={"x": 1}), "sampling_params.logit_bias"),
    (GENERATE, generate(logit_bias={"-1": 1}), "sampling_params.logit_bias"),
    (GENERATE, generate(logit_bias={"465": 1}), "sampling_params.logit_bias"),
    (GENERATE, generate(regex="a", ebnf="b"), "sampling_params.regex"),
    (CHAT, {}, "messages"),
    (CHAT, {"messages": []}, "messages"),
    (CHAT, {"messages": [{"content": "a"}]}, "messages[0].role"),
    (CHAT, {"messages": [{"role": "user"}]}, "messages[0].content"),
    (CHAT, {"messages": [{"role": "user", "content": 5}]}, "messages[0].content"),
    (CHAT, chat(top_logprobs=2), "top_logprobs"),
    (CHAT, chat(logprobs=True, top_logprobs=129), "top_logprobs"),
    (CHAT, chat(max_completion_tokens=9000), "max_completion_tokens"),
    (CHAT, chat(modalities=["audio"]), "modalities"),
    (CHAT, chat(response_format={"type": "yaml"}), "response_format.type"),
    (COMPLETIONS, {}, "prompt"),
    (COMPLETIONS, {"prompt": "a", "suffix": "b"}, "suffix"),
    (COMPLETIONS, {"prompt": "a", "best_of": 2}, "best_of"),
]


async def test_a_bad_field_is_named_and_reaches_no_worker(single):
    for path, body, field in REFUSED:
        answer = await single.post(path, body)
        assert (answer.status, answer.error["param"]) == (400, field), answer.text
        assert answer.error["message"].startswith(field + ": ")
        assert answer.error["type"] == "invalid_request_error"
    assert single.worker.requests == []


async def test_a_body_that_is_no_json_object_is_a_400(single):
    deep = b'{"text":' + b"[" * 100_000 + b"]" * 100_000 + b"}"
    for body in [b"", b"{", b"[1]", b'{"text":"\xff"}', b'{"text":"\\ud800"}', b"\xff\xfe{", deep]:
        answer = await single.post(GENERATE, body)
        assert answer.status == 400, body[:20]
        assert "request body" in answer.error["message"]


async def test_no_value_in_any_field_is_a_500(single):
    values = [True, 0, -1, 2**63, 1e308, 1.5, "", "x", [], [[]], [None], ["x", 1], {}, {"a": None}]
    sampling = [
        "n",
        "stop",
        "logit_bias",
        "custom_params",
        "json_schema",
        "top_k",
        "stop_token_ids",
    ]
    fields = {
        GENERATE: ["text", "rid", "model", "token_ids_logprob", "logprob_start_len", "lora_path"],
        CHAT: ["messages", "response_format", "stream_options", "tools", "seed", *sampling],
        COMPLETIONS: ["prompt", "logprobs", "best_of", "max_tokens", "temperature"],
    }
    bases = {GENERATE: {"text": "a"}, CHAT: chat(max_tokens=1), COMPLETIONS: {"prompt": "a"}}
    bodies = [(p, {**bases[p], f: v}) for p in fields for f in fields[p] for v in values]
    bodies += [(GENERATE, generate(**{f: v})) for f in sampling for v in values]
    bodies += [(GENERATE, generate(custom_params={"a": 10**400}))]
    random.Random(1).shuffle(bodies)
    for path, body in bodies:
        answer = await single.post(path, body)
        assert answer.status in (200, 400), (body, answer.text)


async def test_input_as_people_send_it_works_like_clean_input(single):
    body = {"text": "one é", "sampling_params": {"max_new_tokens": 3}}
    expected = (await single.whole(GENERATE, body))["output_ids"]
    text = json.dumps(body, indent=1, ensure_ascii=False)
    nulls = {**body, "input_ids": None, "stream": None, "rid": None, "image_data": None}
    nulls["sampling_params"] = {"max_new_tokens": 3.0, "stop": None, "n": None, "top_k": None}
    form = {"Content-Type": "application/x-www-form-urlencoded"}
    for path, variant, options in [
        (GENERATE, text.encode("utf-8-sig"), {}),
        (GENERATE, text.encode("utf-16"), {}),
        (GENERATE, text.replace("\n", "\r\n").encode(), {}),
        (GENERATE, body, {"headers": form}),
        (GENERATE, body, {"skip_auto_headers": ["Content-Type"]}),
        (GENERATE, body, {"compress": "gzip"}),
        (GENERATE, body, {"expect100": True}),
        (GENERATE, nulls, {}),
        ("/generate/", body, {}),
        ("//generate", body, {}),
    ]:
        assert (await single.whole(path, variant, **options))["output_ids"] == expected


async def test_defaults_and_inert_fields_pass_without_a_word(single):
    quiet = {"user": "u", "metadata": {"a": "b"}, "store": True, "tools": [], "lora_path": None}
    answer = await single.post(CHAT, chat(**quiet, modalities=["text"], return_hidden_states=False))
    assert answer.status == 200
    assert "X-Tokenway-Warning" not in answer.headers


@pytest.mark.parametrize("stream", [False, True])
async def test_unknown_fields_are_served_with_a_warning_that_stays_text(single, stream, caplog):
    name = f"é{stream}\r\nInjected: yes"
    answer = await single.post(CHAT, chat(stream=stream, temprature=1, **{name: 1}))
    warning = answer.headers["X-Tokenway-Warning"]
    assert answer.status == 200
    assert "temprature: " in warning
    assert f"\\u00e9{stream}\\r\\nInjected: yes: " in warning
    assert "Injected" not in answer.headers
    assert f"\\u00e9{stream}" in caplog.text


async def test_a_worker_without_a_tokenizer_is_not_sent_what_it_cannot_do(start, tiny_model):
    cluster = await start(sim={"skip_tokenizer_init": True})
    for field, value in [("min_new_tokens", 1), ("regex", "a")]:
        answer = await cluster.post(GENERATE, generate(**{field: value}))
        assert (answer.status, answer.error["param"]) == (400, f"sampling_params.{field}")
    assert cluster.worker.requests == []
    await cluster.whole(GENERATE, generate(stop="x"))


@pytest.mark.parametrize("stream", [False, True])
async def test_a_workers_refusal_is_a_400_with_its_message(cluster, stream):
    fault = {"kind": "refuse", "code": "INVALID_ARGUMENT", "message": "100% not today é"}
    answer = await cluster.post(CHAT, chat(stream=stream, **control(fault=fault)))
    assert (answer.status, answer.error["message"]) == (400, "100% not today é")


async def test_wrong_routes_and_large_bodies_get_error_bodies(start):
    cluster = await start(max_payload_size=1000)
    assert (await cluster.get("/nowhere")).error["message"] == "GET /nowhere: Not Found"
    assert (await cluster.get(CHAT)).status == 405
    answer = await cluster.post(GENERATE, {"text": "a" * 2000})
    assert (answer.status, "--max-payload-size" in answer.error["message"]) == (413, True)
