"""Whatever the text and however it is cut: no exception, one result, and nothing lost."""

import json
import re
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.pipeline.model.formats.replies import Reply, parse, parse_chunks
from tests.pipeline.model.formats.samples import SAMPLES
from tests.support.fuzzing import fuzz
from tokenway_pipeline.model.formats import REASONING_FORMATS

# No markup holds these letters, so each one must come out again.
WITNESS = "ж ж"
NOISE = [WITNESS, WITNESS, "\n", "\n\n", " ", "\\", *"<>[]{}()\"',:=|`", "forecast", "null", "1"]
REASONING_OF = {
    "gpt-oss": "gpt-oss",
    "gemma4": "gemma4",
    "mistral": "mistral",
    "kimi_k2": "kimi_k2",
}

repeatable = settings(derandomize=True, deadline=None, database=None, max_examples=50)
every_sample = pytest.mark.parametrize(("name", "sample"), SAMPLES, ids=[n for n, _ in SAMPLES])


def damaged(sample, markers, random):
    """The sample with parts dropped, cut short, moved, and mixed with markers and noise."""
    parts = re.findall(r"<[^<>]*>|\w+|.", sample, re.DOTALL)
    # A call's id is markup, so the witness must not land in one.
    parts = [part.replace("Tromsø", WITNESS) for part in parts if part != "id"]
    parts = [*random.choices([*markers, WITNESS], k=random.randrange(3)), *parts]
    for _ in range(random.choice([1, 2, 4, 40])):
        stray = random.choice(random.choice([NOISE, markers, parts]))
        if stray != WITNESS and random.random() < 0.2:
            stray = stray[: random.randrange(len(stray) + 1)]
        at = random.randrange(len(parts))
        parts[at : at + random.randrange(3)] = [stray]
    return "".join(parts[: random.choice([None, random.randrange(len(parts))])])


def cut(text, random):
    cuts = sorted(random.choices(range(len(text) + 1), k=len(text) // 4))
    return [text[start:end] for start, end in pairwise([0, *cuts, len(text)])]


def test_fuzz_the_parsers():
    fuzz(lambda random: check_a_damaged_reply(*random.choice(SAMPLES), random), rounds=1000)


def check_a_damaged_reply(name, sample, random):
    reasoning = REASONING_OF.get(name, "qwen3")
    text = damaged(sample, REASONING_FORMATS[reasoning].markers, random)
    reply = parse(text, name, reasoning)
    assert parse_chunks(cut(text, random), name, reasoning) == reply
    cut_off = parse_chunks([text], name, reasoning, cut_off=True)
    assert parse_chunks(cut(text, random), name, reasoning, cut_off=True) == cut_off
    if reply.complete:
        assert all(isinstance(json.loads(arguments), dict) for _, arguments in reply.calls)
    kept = reply.content + reply.reasoning + "".join(arguments for _, arguments in reply.calls)
    kept += "".join(tool for tool, _ in reply.calls)
    assert kept.count("ж") == text.count("ж")
    if name != "gpt-oss" and not (plain := parse_chunks([text], name)).calls:
        assert plain.content == text


@pytest.mark.parametrize("name", sorted(dict(SAMPLES)))
@repeatable
@given(text=st.text() | st.lists(st.sampled_from(NOISE[:-3])).map("".join))
def test_text_without_markers_is_content(name, text):
    assert parse(text, name, REASONING_OF.get(name, "qwen3")) == Reply(text)


@every_sample
def test_every_single_cut(name, sample):
    whole = parse(sample, name)
    for at in range(len(sample)):
        assert parse_chunks([sample[:at], sample[at:]], name) == whole
