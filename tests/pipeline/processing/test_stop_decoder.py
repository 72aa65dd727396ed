"""The stop decoder against a slow reference that looks at the whole text after every token."""

from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tokenway_pipeline.model.formats import ReasoningFormat
from tokenway_pipeline.model.formats.opening import Opening, Phase
from tokenway_pipeline.preparation.prepared import Stops
from tokenway_pipeline.processing.stop_decoder import StopDecoder

WORDS = [" the", " STOP", "STOP", " cat", "a", "b", "ab", "é", "😀", "\n", "<|im_start|>", " "]


def decoder_for(
    tokenizer, *, strings=(), ids=(), keep=False, skip=True, most=None, least=0, reasoning=None
):
    return StopDecoder(
        SimpleNamespace(
            model=SimpleNamespace(tokenizer=tokenizer),
            sampling=SimpleNamespace(min_new_tokens=least, max_new_tokens=most),
            stops=Stops(tuple(strings), frozenset(ids), keep, skip, skipped_reasoning=reasoning),
        )
    )


def run(decoder, chunks):
    texts = []
    for chunk in chunks:
        if decoder.stop is None:
            texts.append(decoder.feed(chunk))
    return [*texts, decoder.flush()], decoder.count, decoder.stop and decoder.stop.matched


def reference(tokenizer, ids, strings, stop_ids, keep, skip, least):
    def text_of(count):
        return tokenizer.decode(ids[:count], skip_special_tokens=skip)

    early = len(text_of(least).rstrip("\ufffd"))  # without a character that is not whole yet
    for count in range(least + 1, len(ids) + 1):
        is_stop_id = ids[count - 1] in stop_ids
        text = text_of(count - (is_stop_id and not keep))
        found = [(text.find(s, max(0, early - len(s) + 1)), len(s), s) for s in strings]
        if found := [match for match in found if match[0] >= 0]:
            start, length, string = min(found)
            return text[: start + length * keep], count, string
        if is_stop_id:
            return text, count, ids[count - 1]
    return text_of(len(ids)), len(ids), None


@settings(max_examples=400)
@given(st.data(), st.booleans(), st.booleans(), st.sampled_from([0, 0, 1, 3, 6]))
def test_any_chunking_gives_what_the_reference_gives(tokenizer, data, keep, skip, least):
    words = [tokenizer.encode(word, add_special_tokens=False) for word in WORDS]
    stray_bytes = st.lists(st.integers(3, 258), min_size=1, max_size=1)
    parts = data.draw(st.lists(st.sampled_from(words) | stray_bytes, max_size=12))
    ids = [token_id for part in parts for token_id in part]
    fragments = st.sampled_from(["a", "b", "ST", "OP", " ", "é", "😀", "t", "he", "\n"])
    strings = data.draw(st.lists(st.lists(fragments, min_size=1, max_size=3).map("".join)))
    # The special token's own letters are tested apart.
    strings = [string for string in strings if skip or string not in "<|im_start|>"]
    stop_ids = data.draw(st.sets(st.sampled_from([word[0] for word in words]), max_size=1))
    cuts = sorted(data.draw(st.lists(st.integers(0, len(ids)))))
    chunks = [ids[a:b] for a, b in zip([0, *cuts], [*cuts, len(ids)], strict=True)]

    decoder = decoder_for(
        tokenizer, strings=strings, ids=stop_ids, keep=keep, skip=skip, least=least
    )
    texts, count, matched = run(decoder, chunks)

    expected = reference(tokenizer, ids, strings, stop_ids, keep, skip, least)
    assert ("".join(texts), count, matched) == expected


def one_at_a_time(tokenizer, text):
    return [[token_id] for token_id in tokenizer.encode(text, add_special_tokens=False)]


def test_a_character_is_shown_only_when_it_is_whole(tokenizer):
    texts, _, _ = run(decoder_for(tokenizer), one_at_a_time(tokenizer, "😀"))
    assert texts == ["", "", "", "😀", ""]


def test_text_is_held_no_longer_than_it_might_be_a_stop(tokenizer):
    decoder = decoder_for(tokenizer, strings=["cat dog"])
    texts, _, matched = run(decoder, one_at_a_time(tokenizer, "one cat two cat"))
    assert (texts, matched) == (["one", " ", "cat two", " ", "cat"], None)


@pytest.mark.parametrize(
    ("stop", "expected"),
    [("<|im_start|>", ("one", 2)), ("<|im_start|>user", ("one two", 7))],
)
def test_a_stop_string_can_name_a_special_token_that_is_skipped(tokenizer, stop, expected):
    chunks = one_at_a_time(tokenizer, "one<|im_start|> two<|im_start|>user three")
    texts, count, matched = run(decoder_for(tokenizer, strings=[stop]), chunks)
    assert ("".join(texts), count, matched) == (*expected, stop)


def test_tokens_past_the_budget_are_dropped(tokenizer):
    decoder = decoder_for(tokenizer, most=2)
    texts, count, _ = run(decoder, [tokenizer.encode("one two three", add_special_tokens=False)])
    assert ("".join(texts), count, decoder.stop.reason) == ("one two", 2, "length")


def test_a_stop_id_does_not_count_before_the_least_length(tokenizer):
    [[one], [two]] = one_at_a_time(tokenizer, "one two")
    _, count, matched = run(decoder_for(tokenizer, ids=[two], least=2), [[one, two, one, two, one]])
    assert (count, matched) == (4, two)


def test_a_stop_string_does_not_count_before_the_least_length(tokenizer):
    chunks = [chunk for letter in "a\nbcd\n" for chunk in one_at_a_time(tokenizer, letter)]
    texts, count, matched = run(decoder_for(tokenizer, strings=["\n"], least=4), chunks)
    assert ("".join(texts), count, matched) == ("a\nbcd", 6, "\n")


THINK = ReasoningFormat("think")
UNDECIDED = Opening(Phase.UNDECIDED)
FINAL = "<|channel|>analysis<|message|>a.\n<|end|><|start|>assistant<|channel|>final<|message|>"


@pytest.mark.parametrize(
    ("reasoning", "opening", "kept", "cut"),
    [
        (THINK, UNDECIDED, "\n<think>\na.\nb</think>\n\none", "\ntwo"),
        (THINK, UNDECIDED, "one <think> two", ". three</think>"),
        (THINK, UNDECIDED, "<think>a.\nb", ""),
        (THINK, Opening(Phase.THINKING), "a.\n</think>\n<think>", ".one"),
        (THINK, Opening(Phase.ANSWERING), "\n\none", "\ntwo"),
        (THINK, Opening(Phase.ANSWERING, continued=True), "", "\none"),
        (ReasoningFormat("r", "[T]", "[/T]", reopens=True), UNDECIDED, "a[T].[/T]\nb", ".c"),
        (ReasoningFormat("r", answer_open="<a.>"), UNDECIDED, "<think>.</think> <a.>\nb", ".c"),
        (ReasoningFormat("h", "", ""), Opening(Phase.UNDECIDED, harmony=True), FINAL + "b", ".c"),
    ],
)
def test_stop_strings_can_skip_the_reasoning(tokenizer, reasoning, opening, kept, cut):
    ids = tokenizer.encode(kept + cut, add_special_tokens=False)
    results = set()
    for size in range(1, len(ids) + 1):
        decoder = decoder_for(tokenizer, strings=["\n", "."], reasoning=(reasoning, opening))
        texts, count, matched = run(
            decoder, [ids[at : at + size] for at in range(0, len(ids), size)]
        )
        results.add(("".join(texts), count, matched))
    [(text, _, matched)] = results
    assert (text, matched) == (kept, cut[:1] or None)
