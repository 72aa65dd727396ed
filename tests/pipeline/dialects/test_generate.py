import pytest

from tests.support.clusters import control
from tests.support.replies import without_varying
from tests.support.tiny_model import EOS_ID
from tokenway_pipeline.dialects.sglang.schemas import GenerateResponse


def ids_of(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False)


async def test_a_reply_has_the_typed_shape(cluster, tokenizer):
    script = ids_of(tokenizer, " red green")
    body = {"text": "one two three", "rid": "mine", "sampling_params": control(script=script)}
    reply = await cluster.whole("/generate", body)

    GenerateResponse.model_validate(reply, extra="forbid")
    assert reply["meta_info"].pop("e2e_latency") > 0
    assert reply == {
        "text": " red green",
        "output_ids": [*script, EOS_ID],
        "meta_info": {
            "id": "mine",
            "finish_reason": {"type": "stop", "matched": EOS_ID},
            "prompt_tokens": 3,
            "completion_tokens": 3,
            "cached_tokens": 0,
            "weight_version": "default",
            "weight_versions": [{"version": "default", "start": 0, "end": 3}],
        },
    }
    assert [worker.aborts for worker in cluster.workers] == [[]] * len(cluster.workers)


async def test_the_engine_gets_its_defaults_spelled_out(single):
    await single.whole("/generate", {"input_ids": [5, 6], "rid": "a", "return_logprob": True})
    [sent] = single.worker.requests
    params = sent.sampling_params
    assert (params.temperature, params.top_p, params.top_k) == (1, 1, -1)
    assert (params.repetition_penalty, params.max_new_tokens, params.n) == (1, 128, 1)
    assert (sent.logprob_start_len, sent.stream, len(sent.request_id)) == (-1, True, 32)
    assert params.stream_interval > 1


async def test_every_sampling_parameter_reaches_the_engine(single):
    given = {
        "temperature": 0.5,
        "top_p": 0.25,
        "top_k": 7,
        "min_p": 0.125,
        "frequency_penalty": -1.5,
        "presence_penalty": 0.75,
        "repetition_penalty": 1.25,
        "max_new_tokens": 9,
        "min_new_tokens": 2,
        "ignore_eos": True,
        "stop_token_ids": [1],
        "logit_bias": {"12": -4.0},
        "stream_interval": 3,
    }
    answer = await single.post("/generate", {"text": "a", "sampling_params": given})
    [sent] = single.worker.requests
    assert {name: getattr(sent.sampling_params, name) for name in given} == given
    assert "X-Tokenway-Warning" not in answer.headers


async def test_a_null_budget_runs_to_the_end_of_the_context_as_in_sglang(single):
    await single.whole("/generate", {"text": "a", "sampling_params": {"max_new_tokens": None}})
    assert not single.worker.requests[0].sampling_params.HasField("max_new_tokens")


async def test_a_batch_keeps_its_order_and_each_prompt_its_options(cluster):
    prompts = ["one", "two three", "four five six"]
    params = [{"max_new_tokens": count} for count in (9, 1, 4)]
    batch = {"text": prompts, "sampling_params": params, "return_logprob": [False, True, False]}
    replies = await cluster.whole("/generate", {**batch, "rid": ["x", "y", "z"]})

    assert [reply["meta_info"]["id"] for reply in replies] == ["x", "y", "z"]
    for reply, *values in zip(replies, *batch.values(), strict=True):
        alone = await cluster.whole("/generate", dict(zip(batch, values, strict=True)))
        assert without_varying(reply) == without_varying(alone)


async def test_n_fans_out_into_engine_requests_of_their_own(cluster):
    body = {"input_ids": [[5], [6, 7]], "rid": "r", "sampling_params": {"n": 2}}
    replies = await cluster.whole("/generate", body)
    assert [r["meta_info"]["prompt_tokens"] for r in replies] == [1, 1, 2, 2]
    assert [r["meta_info"]["id"] for r in replies] == ["r_0", "r_1", "r_2", "r_3"]
    assert len({sent.request_id for sent in cluster.worker.requests}) == 4
    assert {event["index"] for event in await cluster.stream("/generate", body)} == {0, 1, 2, 3}


async def test_a_batch_of_one_is_an_array(single):
    assert len(await single.whole("/generate", {"text": ["one"]})) == 1


async def test_logprobs_line_up_with_the_ids(cluster, tokenizer):
    prompt = ids_of(tokenizer, "one two three four")
    reply = await cluster.whole(
        "/generate",
        {
            "input_ids": prompt,
            "sampling_params": {"max_new_tokens": 3},
            "return_logprob": True,
            "logprob_start_len": 1,
            "top_logprobs_num": 2,
            "token_ids_logprob": [9, 8],
            "return_text_in_logprobs": True,
            "return_prompt_token_ids": True,
        },
    )
    GenerateResponse.model_validate(reply, extra="forbid")
    meta = reply["meta_info"]
    assert reply["prompt_token_ids"] == prompt
    assert [entry[1:] for entry in meta["input_token_logprobs"]] == [
        [prompt[1], " two"],
        [prompt[2], " three"],
        [prompt[3], " four"],
    ]
    assert [entry[0] is None for entry in meta["input_token_logprobs"]] == [True, False, False]
    assert [row and len(row) for row in meta["input_top_logprobs"]] == [None, 2, 2]
    assert [entry[1] for entry in meta["output_token_logprobs"]] == reply["output_ids"]
    assert "".join(entry[2] for entry in meta["output_token_logprobs"]) == reply["text"]
    assert [len(row) for row in meta["output_top_logprobs"]] == [2, 2, 2]
    chosen = [row and [entry[1] for entry in row] for row in meta["output_token_ids_logprobs"]]
    assert chosen == [None if len(cluster.workers) == 2 else [9, 8], [9, 8], [9, 8]]


async def test_no_new_tokens_only_scores_the_prompt(cluster):
    body = {"input_ids": [5, 6, 7], "return_logprob": True, "logprob_start_len": 0}
    reply = await cluster.whole("/generate", {**body, "sampling_params": {"max_new_tokens": 0}})
    meta = reply["meta_info"]
    assert (reply["text"], reply["output_ids"], meta["output_token_logprobs"]) == ("", [], [])
    assert [entry[1] for entry in meta["input_token_logprobs"]] == [5, 6, 7]
    assert meta["finish_reason"] == {"type": "length", "length": 0}


async def test_scoring_gives_one_row_for_the_next_token(single):
    body = {"input_ids": [5], "return_logprob": True, "token_ids_logprob": [7, 8]}
    reply = await single.whole("/generate", {**body, "sampling_params": {"max_new_tokens": 0}})
    [row] = reply["meta_info"]["output_token_ids_logprobs"]
    assert [entry[1] for entry in row] == [7, 8]
    assert reply["meta_info"]["input_token_ids_logprobs"] == []


async def test_a_stream_is_cumulative(cluster):
    body = {"text": "one", "sampling_params": {"max_new_tokens": 4}}
    events = await cluster.stream("/generate", body)
    assert [len(event["output_ids"]) for event in events] == [1, 2, 3, 4, 4]
    assert [e["meta_info"]["finish_reason"] is None for e in events] == [True] * 4 + [False]
    assert all(events[-1]["text"].startswith(event["text"]) for event in events)


@pytest.mark.parametrize(
    ("params", "text", "count", "matched"),
    [
        ({"stop": "wo thr"}, "one t", 3, "wo thr"),
        ({"stop": ["three", "two th"]}, "one ", 3, "two th"),
        ({"stop": "wo thr", "no_stop_trim": True}, "one two thr", 3, "wo thr"),
        ({"stop": "three fo!"}, "one two three", 4, EOS_ID),
        ({"stop": ""}, "one two three", 4, EOS_ID),
        ({"no_stop_trim": True}, "one two three", 4, EOS_ID),
        (
            {"no_stop_trim": True, "skip_special_tokens": False},
            "one two three<|im_end|>",
            4,
            EOS_ID,
        ),
    ],
)
async def test_stops_trim_the_text_and_keep_the_ids(
    single, tokenizer, params, text, count, matched
):
    script = ids_of(tokenizer, "one two three")
    body = {"text": "a", "sampling_params": params | control(script=script), "return_logprob": True}
    reply = await single.whole("/generate", body)
    meta = reply["meta_info"]
    assert (reply["text"], meta["finish_reason"]) == (text, {"type": "stop", "matched": matched})
    assert reply["output_ids"] == [*script, EOS_ID][:count]
    assert len(meta["output_token_logprobs"]) == meta["completion_tokens"] == count


@pytest.mark.parametrize("ignore_eos", [False, True])
async def test_a_stop_id_ends_the_sample_whatever_ignore_eos_says(single, tokenizer, ignore_eos):
    script = ids_of(tokenizer, "one two three")
    params = {"stop_token_ids": [script[1]], "ignore_eos": ignore_eos, **control(script=script)}
    reply = await single.whole("/generate", {"text": "a", "sampling_params": params})
    assert (reply["text"], reply["output_ids"]) == ("one", script[:2])


async def test_ignore_eos_runs_past_it(single, tokenizer):
    params = {"ignore_eos": True, "max_new_tokens": 4, **control(script=[EOS_ID] * 4)}
    reply = await single.whole("/generate", {"text": "a", "sampling_params": params})
    assert reply["meta_info"]["finish_reason"] == {"type": "length", "length": 4}


async def test_cached_tokens_are_reported(cluster):
    body = {"input_ids": list(range(10, 60)), "sampling_params": {"max_new_tokens": 1}}
    await cluster.whole("/generate", body)
    assert (await cluster.whole("/generate", body))["meta_info"]["cached_tokens"] == 48
