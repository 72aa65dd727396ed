from collections import Counter

import numpy as np
import pytest
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from tests.support.tiny_model import EOS_ID
from tests.worker.checkpoints import log_softmax, reference_logits, write_checkpoint
from tests.worker.client import PROMPT, on_both, read_rest, request
from tokenway_worker.engines.embedded.engine import EmbeddedModel
from tokenway_worker.errors import StartupError
from tokenway_worker.settings import WorkerSettings

# Longer than two turns of prefill, and not a multiple of one.
LONG_PROMPT = [3 + 7 * i % 290 for i in range(300)]


def close_to(expected):
    return pytest.approx(list(expected), abs=1e-4)


@pytest.mark.parametrize(
    ("layout", "start_len"),
    [
        ({"dtype": "BF16"}, 0),
        ({"dtype": "F16", "shards": 3, "tied": False, "kv_heads": 4}, 127),
        ({"model_type": "qwen2", "bias": True, "kv_heads": 1}, 200),
    ],
)
async def test_greedy_output_and_logprobs_match_a_plain_forward_pass(
    tmp_path, start_model, layout, start_len
):
    weights = write_checkpoint(tmp_path, **layout)
    client, _ = await start_model()
    reply = await client.generate(
        LONG_PROMPT,
        max_new_tokens=100,
        ignore_eos=True,
        return_logprob=True,
        logprob_start_len=start_len,
        top_logprobs_num=3,
    )
    tokens, split = LONG_PROMPT + reply.ids, len(LONG_PROMPT) - 1
    rows = log_softmax(reference_logits(weights, tokens[:-1]))
    expected = rows[range(len(rows)), tokens[1:]]

    assert reply.ids == rows[split:].argmax(-1).tolist()
    assert reply.prompt_logprobs[1:] + reply.logprobs == close_to(expected[start_len:])
    tops = reply.chunks[0].input_logprobs.top_logprobs[1:] + reply.column("top_logprobs")
    for top, row in zip(tops, rows[start_len:], strict=True):
        assert list(top.values) == close_to(sorted(row, reverse=True)[:3])
        assert list(top.values) == close_to(row[top.token_ids])


async def test_a_pair_gives_exactly_what_one_worker_does(model, start_model):
    prefill, port = await start_model(disaggregation_mode="prefill")
    decode, _ = await start_model(disaggregation_mode="decode")
    fields = {"max_new_tokens": 20, "return_logprob": True, "logprob_start_len": 0}
    single = await model.generate(LONG_PROMPT, frequency_penalty=1, **fields)
    first, rest = await on_both(prefill, decode, port, LONG_PROMPT, frequency_penalty=1, **fields)
    assert first.prompt_logprobs == single.prompt_logprobs
    assert (rest.ids, rest.logprobs) == (single.ids, single.logprobs)


async def test_decode_refuses_a_cache_of_another_shape(weights, start_model, tmp_path):
    prefill, port = await start_model(disaggregation_mode="prefill")
    write_checkpoint(tmp_path, kv_heads=1)
    decode, _ = await start_model(disaggregation_mode="decode")
    _, decoded = await on_both(prefill, decode, port)
    assert "another model" in decoded.error.details()


async def test_output_logprobs_follow_penalties_bias_and_temperature(model, weights):
    vocabulary = list(range(len(weights["model.embed_tokens.weight"])))
    reply = await model.generate(
        max_new_tokens=12,
        ignore_eos=True,
        temperature=0.5,
        top_k=2,
        frequency_penalty=0.25,
        presence_penalty=0.5,
        repetition_penalty=1.25,
        logit_bias={"9": 9},
        return_logprob=True,
        logprob_start_len=0,
        token_ids_logprob=vocabulary,
    )
    assert reply.ids.count(9) > 2
    all_logits = reference_logits(weights, PROMPT + reply.ids)
    for at, row in enumerate(reply.column("token_ids_logprobs")):
        logits = all_logits[len(PROMPT) - 1 + at]
        for token, count in Counter(reply.ids[:at]).items():
            logits[token] -= 0.25 * count + 0.5
            logits[token] *= 1.25 if logits[token] < 0 else 1 / 1.25
        logits[9] += 9
        assert list(row.values) == close_to(log_softmax(logits / 0.5))
        assert reply.logprobs[at] == row.values[reply.ids[at]]
    plain = log_softmax(all_logits)[range(len(PROMPT) - 1), PROMPT[1:]]
    assert reply.prompt_logprobs[1:] == close_to(plain)


@pytest.mark.parametrize(
    ("narrowing", "kept"), [({}, 4), ({"top_k": 3}, 3), ({"top_p": 0.6}, 2), ({"min_p": 0.4}, 3)]
)
async def test_tokens_are_drawn_by_their_probability(model, narrowing, kept):
    chances = {5: 0.4, 6: 0.3, 7: 0.2, 8: 0.1}
    # At this temperature the model's own logits vanish, and the biases set the distribution.
    bias = {str(token): 1000 * (50 + np.log(chance)) for token, chance in chances.items()}
    reply = await model.generate(
        max_new_tokens=200, stream_interval=200, temperature=1000, logit_bias=bias, **narrowing
    )
    counts = Counter(reply.ids)
    allowed = dict(list(chances.items())[:kept])
    expected = {token: 200 * chance / sum(allowed.values()) for token, chance in allowed.items()}
    assert dict(counts) == pytest.approx(expected, abs=22)


@pytest.mark.parametrize("temperature", [0, 0.1])
async def test_min_new_tokens_rules_out_eos_with_a_finite_logprob(model, temperature):
    reply = await model.generate(
        temperature=temperature,
        min_new_tokens=3,
        logit_bias={str(EOS_ID): 100},
        return_logprob=True,
        token_ids_logprob=[EOS_ID],
    )
    assert (reply.ids.index(EOS_ID), reply.complete.matched_token_id) == (3, EOS_ID)
    assert -np.inf < reply.column("token_ids_logprobs")[0].values[0] < -1e30


async def test_requests_take_turns_without_disturbing_each_other(model):
    alone = await model.generate(max_new_tokens=10, return_logprob=True)
    long = model.Generate(request(LONG_PROMPT, request_id="long", ignore_eos=True))
    await long.read()
    assert await model.generate(max_new_tokens=10, return_logprob=True) == alone
    await model.Abort(pb.AbortRequest(request_id="long"))
    assert (await read_rest(long)).complete.finish_reason == "abort"


async def test_the_simulators_controls_are_refused(model):
    assert (await model.refusal(simulator={"script": [5]})).startswith("custom_params:")


@pytest.mark.parametrize(
    ("layout", "named"),
    [
        ({"model_type": "gemma"}, "gemma"),
        ({"rope_scaling": {"rope_type": "yarn"}}, "yarn"),
        ({"rope_parameters": {"rope_type": "llama3"}}, "llama3"),
        ({"model_type": "mistral", "sliding_window": 64}, "sliding_window"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"quantization_config": {"quant_method": "awq"}}, "awq"),
        ({"dtype": "I8"}, "I8"),
        ({"num_hidden_layers": 3}, "model.layers.2"),
        ({"num_key_value_heads": 4}, "do not fit"),
        ({"max_position_embeddings": 50}, "--context-length"),
    ],
)
def test_a_checkpoint_that_would_run_wrongly_is_refused_by_name(tmp_path, layout, named):
    write_checkpoint(tmp_path, **layout)
    with pytest.raises(StartupError, match=named):
        EmbeddedModel(WorkerSettings(model_path=str(tmp_path), context_length=100))
