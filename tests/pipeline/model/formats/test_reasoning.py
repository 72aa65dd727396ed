import pytest

from tests.pipeline.model.formats.replies import Reply, new_parser, parse
from tests.pipeline.model.formats.samples import CALLS, SAMPLES
from tokenway_pipeline.model.formats import REASONING_FORMATS, Content, Reasoning

ASSISTANT = "<|im_start|>assistant\n"
BLOCK_FORMATS = sorted({entry.name for entry in REASONING_FORMATS.values() if entry.open})


@pytest.mark.parametrize("name", BLOCK_FORMATS)
def test_a_block_is_opened_by_the_model_or_the_prompt(name):
    opener, closer = REASONING_FORMATS[name].markers
    rest = f"\nFirst.\n\nSecond.\n{closer}\n\nAnswer.\n"
    expected = Reply("Answer.\n", "First.\n\nSecond.")
    assert parse(f"\n{opener}{rest}", None, name) == expected
    assert parse(rest, None, name, prompt=f"Bot: {opener}\n") == expected
    assert parse(opener + rest, None, name, prompt=f"Bot: {opener}\n") == expected
    assert parse("Answer.", None, name, prompt=f"Bot: {opener}{closer}\n") == Reply("Answer.")


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        (f"What is <think>?<|im_end|>\n{ASSISTANT}", Reply("\na</think>b")),
        ("User: What is <think>?\nBot:", Reply("\na</think>b")),
        (f"{ASSISTANT}<think>\nSo far", Reply("b", "\na")),
        (f"{ASSISTANT}<think>\n\n</think>\n\nSo far", Reply("\na</think>b")),
        (f"{ASSISTANT}<think>x</think>y<|im_end|>{ASSISTANT}<think>\n", Reply("b", "a")),
    ],
)
def test_only_the_last_turn_sets_the_starting_state(prompt, expected):
    assert parse("\na</think>b", None, "qwen3", prompt=prompt) == expected


def test_some_models_think_without_being_told():
    assert parse("Hm.</think>Yes.", None, "deepseek-r1") == Reply("Yes.", "Hm.")


def test_a_block_opens_in_mid_answer_only_where_its_marker_is_never_text():
    assert parse("Use <think> tags.", None, "qwen3") == Reply("Use <think> tags.")
    assert parse("So [THINK]hm[/THINK]yes", None, "mistral") == Reply("So yes", "hm")


def test_a_marker_cut_off_is_kept():
    assert parse("<think>Hm.\n</thi", None, "qwen3") == Reply("", "Hm.\n</thi")
    assert parse("<thi", None, "qwen3") == Reply("<thi")


def test_prose_is_sent_at_once():
    parser = new_parser("qwen", "qwen3")
    assert [parser.feed(text) for text in ("<think>", "a", " b", "", "</think>", "c", " <b")] == [
        [],
        [Reasoning("a")],
        [Reasoning(" b")],
        [],
        [],
        [Content("c")],
        [Content(" <b")],
    ]


def test_a_mention_of_the_call_marker_is_more_reasoning():
    reply = parse("<think>No <tool_call> needed.</think>Hi.", "qwen", "qwen3")
    assert reply == Reply("Hi.", "No <tool_call> needed.")


def test_a_bare_call_may_follow_the_reasoning():
    assert parse(f"<think>Hm.</think>\n{dict(SAMPLES)['json']}", "json", "qwen3").decoded == CALLS


@pytest.mark.parametrize("stop", ["", "<|return|>"])
def test_harmony_channels(stop):
    text = (
        "<|channel|>analysis<|message|>Hm.\n<|end|>"
        f"<|start|>assistant<|channel|>final<|message|>\nYes.{stop}"
    )
    assert parse(text, None, "gpt-oss", prompt="<|start|>assistant") == Reply("\nYes.", "Hm.\n")


def test_harmony_preamble_is_content():
    text = (
        f"<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant{dict(SAMPLES)['gpt-oss']}"
    )
    reply = parse(text, "gpt-oss", "gpt-oss")
    assert (reply.content, reply.decoded) == ("Wait.", CALLS)


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        ("<|start|>user<|message|>Hi<|end|><|start|>assistant", Reply(" on")),
        ("<|start|>assistant<|channel|>final<|message|>Go", Reply(" on")),
        ("<|start|>assistant<|channel|>analysis<|message|>Go", Reply("", " on")),
    ],
)
def test_harmony_text_without_a_header(prompt, expected):
    assert parse(" on", "gpt-oss", "gpt-oss", prompt=prompt) == expected


def test_a_stray_harmony_marker_does_not_leak_the_reasoning():
    reply = parse("<|channel|>analysis<|message|>Say <|channel|>, then more.", None, "gpt-oss")
    assert reply == Reply("", "Say <|channel|>, then more.")
