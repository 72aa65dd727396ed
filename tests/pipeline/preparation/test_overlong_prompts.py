"""A prompt far beyond the context is refused before all its tokens are made."""

import json
import random
import re

import pytest

from tests.pipeline.dialects.chat.test_shipped_models import write_tekken, write_tiktoken
from tests.support.clusters import CHAT, COMPLETIONS
from tests.support.tiny_model import WORDS, write_tiny_model
from tokenway_pipeline.model.tokenizer import Tokenizer
from tokenway_pipeline.model.tokenizer.overflow import TooManyTokensError, check_overflow

KINDS = {
    "byte-level": write_tiny_model,
    "sentencepiece": lambda folder: write_tiny_model(folder, sentencepiece=True),
    "tiktoken": write_tiktoken,
    "tekken": write_tekken,
}


@pytest.fixture(params=KINDS)
def model(request, tmp_path):
    return KINDS[request.param](tmp_path)


async def test_only_the_beginning_is_tokenized(start, model):
    cluster = await start(model=model, sim={"context_length": 8192})
    text = "日本語。" * 125_000  # of 1,500,000 tokens
    turns = [{"role": ("user", "assistant")[i % 2], "content": text[:2000]} for i in range(201)]
    for path, body in [
        (COMPLETIONS, {"prompt": text}),
        (CHAT, {"messages": [{"role": "user", "content": text}]}),
        (CHAT, {"messages": turns}),
    ]:
        error = (await cluster.post(path, body)).error
        assert (error["code"], [error["param"]]) == ("context_length_exceeded", list(body))
        assert 8192 < int(re.search(r"at least (\d+) tokens", error["message"])[1]) < 100_000


def test_the_count_is_never_above_the_true_one(model):
    tokenizer, rng, refused = Tokenizer.load(model), random.Random(9), 0
    units = [*WORDS.split(), " ", "\n", "日", "😀", "1234", "<|im_end|>", "Hello "]
    for _ in range(4):
        text = "".join(rng.choice(units) * rng.choice([1, 50, 3000]) for _ in range(40))
        count = len(tokenizer.encode(text, add_special_tokens=False))
        for most in count, count // 30:
            try:
                ids = tokenizer.encode_packed(text, add_special_tokens=False, most=most)
                assert len(ids) == count
            except TooManyTokensError as error:
                assert most < int(str(error).split()[2]) <= count
                refused += 1
    assert refused


@pytest.mark.parametrize("spaces", [100_000, 3 * 32_768 - 8, 32_768 - 8])
def test_space_that_an_added_token_swallows_is_not_counted(tmp_path, spaces):
    file = write_tiny_model(tmp_path, extra_special=["<mask>"]) / "tokenizer.json"
    content = json.loads(file.read_text())
    content["added_tokens"][-1]["lstrip"] = True
    file.write_text(json.dumps(content))
    text = "Hello" + " " * spaces + "<mask> the"
    ids = Tokenizer.load(tmp_path).encode_packed(text, add_special_tokens=False, most=100)
    assert len(ids) == 3


def test_prose_that_may_fit_is_not_tokenized_twice():
    seen = []
    check_overflow("Hello é " * 70_000, 100_000, seen.append)
    assert not seen
