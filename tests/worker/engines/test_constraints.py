"""The embedded model's constraints and seed. Its weights are random, so only a grammar helps it."""

import json
import re

import pytest
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from tests.support.tiny_model import EOS_ID
from tests.worker.client import PROMPT, on_both
from tokenway_pipeline.model.tokenizer import Tokenizer

COLOUR = {"enum": ["red", "blue"]}
SCHEMA = {
    "type": "object",
    "properties": {"z": COLOUR, "a": {"type": "boolean"}},
    "required": ["z", "a"],
    "additionalProperties": False,
    "x-guidance": {"whitespace_flexible": False},
}
DIGITS = {"regex": "[0-9]{4}-é", "temperature": 1, "options": {"seed": 3}}


@pytest.fixture
def text(weights, tmp_path):
    tokenizer = Tokenizer.load(tmp_path)
    return lambda reply: tokenizer.decode(reply.ids, skip_special_tokens=False)


async def test_each_kind_of_constraint_holds(model, text):
    for fields, pattern in [
        (DIGITS, "[0-9]{4}-é"),
        ({"json_schema": json.dumps(SCHEMA)}, '{"z":"(red|blue)","a":(true|false)}'),
        ({"ebnf_grammar": 'root ::= "cat" | "dog"'}, "cat|dog"),
        ({"ebnf_grammar": "start: <|im_start|> /[ab]{2}/"}, r"<\|im_start\|>[ab]{2}"),
        ({"regex": "one", "min_new_tokens": 9, "temperature": 1}, "one"),
        ({"regex": "one", "ignore_eos": True}, r"one(<\|im_end\|>)+"),
    ]:
        reply = await model.generate(max_new_tokens=40, **fields)
        assert re.fullmatch(rf"({pattern})<\|im_end\|>", text(reply))
    args = (await model.GetServerInfo(pb.GetServerInfoRequest())).server_args
    assert args["grammar_backend"] == "llguidance"


@pytest.mark.parametrize("trigger", ["@", "<|im_start|>"])
async def test_a_structural_tag_holds_from_its_trigger_on(model, text, tmp_path, trigger):
    structure = {"begin": f"{trigger}f=", "schema": COLOUR, "end": ";"}
    tag = json.dumps({"structures": [structure], "triggers": [trigger]})
    [token] = Tokenizer.load(tmp_path).encode(trigger, add_special_tokens=False)
    reply = await model.generate(structural_tag=tag, logit_bias={str(token): 99}, max_new_tokens=12)
    assert re.match(re.escape(trigger) + 'f="(red|blue)";', text(reply))


async def test_a_bad_grammar_is_refused_with_its_cause(model):
    for name, fields, cause in [
        ("regex", {"regex": "(a"}, "unclosed"),
        ("json_schema", {"json_schema": "{"}, "line 1"),
        ("json_schema", {"json_schema": '{"type": "colour"}'}, "colour"),
        ("ebnf", {"ebnf_grammar": "start: missing"}, "missing"),
        ("structural_tag", {"structural_tag": '{"format": {}}'}, "structures"),
    ]:
        refusal = await model.refusal(**fields)
        assert refusal.startswith(f"{name}:") and cause in refusal


async def test_a_pair_keeps_the_constraint_and_the_seed(model, start_model):
    prefill, port = await start_model(disaggregation_mode="prefill")
    decode, _ = await start_model(disaggregation_mode="decode")
    _, reply = await on_both(prefill, decode, port, **DIGITS)
    assert reply.ids == (await model.generate(**DIGITS)).ids and reply.ids[-1] == EOS_ID


async def test_a_seed_repeats_a_reply_and_is_the_only_extra(model):
    async def sample(seed, prompt=PROMPT, length=12):
        fields = {"temperature": 2, "ignore_eos": True, "max_new_tokens": length}
        return (await model.generate(prompt, options={"seed": seed}, **fields)).ids

    reply = await sample(-7)
    assert await sample(-7, PROMPT + reply[:4], 8) == reply[4:]
    assert await sample(7) != reply
    assert (await model.refusal(options={"routed_experts_start": 0})).startswith("routed_experts:")
