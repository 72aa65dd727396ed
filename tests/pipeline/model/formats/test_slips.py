"""Output as models really write it: drafts, examples, forgotten tags and near-JSON."""

import json

import pytest

from tests.pipeline.model.formats.replies import (
    Reply,
    new_parser,
    parse,
    parse_at_every_cut,
    parse_chunks,
)
from tests.pipeline.model.formats.samples import (
    CALLS,
    HARMONY_SAMPLE,
    LEADING_SAMPLES,
    MARKED_SAMPLES,
    SAMPLES,
)
from tokenway_pipeline.model.formats import REASONING_FORMATS, Reasoning

BARE_SAMPLES = [sample for sample in MARKED_SAMPLES if sample[1].startswith("[forecast")]
WRAPPED_SAMPLES = [sample for sample in MARKED_SAMPLES if sample not in BARE_SAMPLES]
OF = dict(SAMPLES)
UNWRAPPED_SAMPLES = [
    *BARE_SAMPLES,
    ("qwen3_coder", OF["qwen3_coder"].replace("<tool_call>\n", "").replace("\n</tool_call>", "")),
    ("minimax-m2", OF["minimax-m2"].partition("\n")[2].rpartition("\n")[0]),
    ("deepseekv32", OF["deepseekv32"].partition("\n")[2].rpartition("\n")[0]),
]
# The formats whose arguments are JSON, with a place for them.
JSON_CALLS = [
    ("qwen", '<tool_call>\n{"name": "forecast", "arguments": %s}\n</tool_call>'),
    ("llama3", '{"name": "forecast", "parameters": %s}'),
    ("mistral", "[TOOL_CALLS]forecast[ARGS]%s"),
    ("deepseekv3", OF["deepseekv3"].partition("{")[0] + "%s\n```<｜tool▁call▁end｜>"),
    ("kimi_k2", OF["kimi_k2"].partition("{")[0] + "%s<|tool_call_end|>"),
    ("gpt-oss", "<|channel|>commentary to=functions.forecast<|message|>%s"),
]


def each(samples):
    return pytest.mark.parametrize(("name", "text"), samples, ids=[name for name, _ in samples])


def reasoning_of(name):
    return REASONING_FORMATS.get(name, REASONING_FORMATS["qwen3"])


@each(WRAPPED_SAMPLES)
def test_a_call_in_a_thought_that_closes_is_a_draft(name, text):
    block, thought = reasoning_of(name), f"I might send {text} but that would wipe the table."
    reply = parse(f"{block.open}{thought}{block.close}I will leave it.", name, block.name)
    assert reply == Reply("I will leave it.", thought)
    reply = parse(f"{block.open}{text[:-30]}{block.close}{text}", name, block.name)
    assert (reply.reasoning, reply.decoded) == (text[:-30].rstrip("\n"), CALLS)


@each(WRAPPED_SAMPLES)
def test_a_call_in_a_thought_is_real_if_the_turn_ends(name, text):
    block = reasoning_of(name)
    reply = parse_at_every_cut(f"{block.open}Hm.\n{text}", name, block.name)
    assert (reply.reasoning, reply.content, reply.decoded) == ("Hm.", "", CALLS)
    assert reply.complete


@each(WRAPPED_SAMPLES)
def test_a_call_in_a_thought_that_is_cut_off_may_have_been_a_draft(name, text):
    block = reasoning_of(name)
    assert parse(f"{block.open}Hm. {text}", name, block.name, cut_off=True) == Reply(
        "", f"Hm. {text}"
    )


@each(WRAPPED_SAMPLES)
def test_a_thought_that_stays_in_the_content_may_hold_a_draft_too(name, text):
    block = reasoning_of(name).in_content
    thought = f"\n{block.open}\nI might send {text}\n{block.close}\n\nSo."
    assert parse(thought, name, block) == Reply(thought)
    reply = parse(thought + text, name, block)
    assert (reply.reasoning, reply.content, reply.decoded) == ("", thought, CALLS)


@pytest.mark.parametrize("name", ["qwen", "qwen3_coder", "glm47"])
def test_a_mention_of_the_marker_does_not_hold_the_thought_back(name):
    thought = "No <tool_call> is needed here"
    assert new_parser(name, "qwen3").feed(f"<think>{thought}") == [Reasoning(thought)]


@each(UNWRAPPED_SAMPLES)
@pytest.mark.parametrize("code", ["```xml\n%s\n```", "~~~\n%s\n~~~", "````\n```\n%s\n````"])
def test_a_call_without_its_wrapper_is_text_in_a_code_fence(name, text, code):
    example = f"It looks like this:\n{code % text}\n"
    assert parse(example, name) == Reply(example)
    assert parse(example + text, name).decoded == CALLS


def test_inline_code_ends_with_its_line():
    call = "<function=forecast_all></function>"
    assert parse_at_every_cut(f"Write `{call}`.", "qwen3_coder") == Reply(f"Write `{call}`.")
    assert parse_at_every_cut(f"A stray `\n{call}", "qwen3_coder").decoded == CALLS[1:]


@each([*WRAPPED_SAMPLES, HARMONY_SAMPLE])
@pytest.mark.parametrize("other", ["fetch", "forecaster", "fore"])
def test_a_wrapped_call_may_name_a_tool_that_was_not_offered(name, text, other):
    reply = parse(text.replace("forecast", other), name)
    assert reply.decoded == [(other, CALLS[0][1]), (f"{other}_all", {})]
    assert (reply.content, reply.complete) == ("", True)


@each(LEADING_SAMPLES + UNWRAPPED_SAMPLES)
def test_any_other_call_must_name_an_offered_tool(name, text):
    text = text.replace("forecast", "forecaster")
    assert parse(text, name) == Reply(text)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("glm47", "Put it between <tool_call> and </tool_call>."),
        ("glm47", "It looks like <tool_call>...</tool_call>."),
        ("qwen", '```\n<tool_call>{"name": "example", "arguments": {}}</tool_call>\n```'),
    ],
)
def test_talk_about_the_wrapper_is_text(name, text):
    assert parse(text, name) == Reply(text)


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ('{"city": "a\nb\tc\x01"}', {"city": "a\nb\tc\x01"}),
        (r'{"city": "\d+ C:\apps\users it\'s"}', {"city": "\\d+ C:\\apps\\users it's"}),
        ('{"hours": [1, 2,], }', {"hours": [1, 2]}),
        ("{'city': 'it's', days: None, 'on': True}", {"city": "it's", "days": None, "on": True}),
        ('{"city": "a"\n "days": 1}', {"city": "a", "days": 1}),
        ('{"city": "print("a", "b") now"}', {"city": 'print("a", "b") now'}),
        ('{"hours": [1, 2}', {"hours": [1, 2]}),
        ('{"at": {"days": 1}', {"at": {"days": 1}}),
    ],
)
def test_near_json_is_mended(written, meant):
    for name, call in JSON_CALLS:
        reply = parse(call % written, name)
        assert (reply.decoded, reply.content, reply.complete) == ([("forecast", meant)], "", True)
    parse_at_every_cut(JSON_CALLS[0][1] % written, "qwen")


@pytest.mark.parametrize(
    "written",
    [
        '{"days": 1 or 2}',
        '{"city": "a" + "or"}',
        '{"city": "5" or so"}',
        '{"city": "a"; "or": "b"}',
        '{"city": "never closed or}',
        '{"hours": [1}, "or": 2}',
        "{or}",
    ],
)
def test_arguments_with_no_one_reading_still_parse_and_lose_nothing(written):
    for name, call in JSON_CALLS:
        reply = parse(call % written, name)
        [(_, arguments)] = reply.decoded
        assert "_unparsed" in arguments and "or" in json.dumps(arguments)
        assert not reply.complete
    parse_at_every_cut(JSON_CALLS[0][1] % written, "qwen")


def test_a_list_between_tags_that_does_not_parse():
    text = OF["qwen3_coder"].replace("[6, 18]", "[6 or 18] or so")
    assert parse(text, "qwen3_coder").decoded[0][1] == CALLS[0][1] | {
        "hours": ["6 or 18"],
        "_unparsed": "or so",
    }


@pytest.mark.parametrize(
    "body",
    [
        "{'name': 'forecast', 'arguments': {'days': 1}}",
        '{"name": "forecast", "arguments": {"days": 1}}}',
        '{"name": "forecast", "arguments": {"days": 1},}',
        '{"name": "forecast", "arguments": "{\'days\': 1,}"}',
    ],
)
def test_slips_in_the_json_around_the_arguments(body):
    reply = parse_at_every_cut(f"<tool_call>\n{body}\n</tool_call>", "qwen")
    assert (reply.decoded, reply.content, reply.complete) == ([("forecast", {"days": 1})], "", True)


@pytest.mark.parametrize(
    ("name", "tag"),
    [
        *(
            (name, tag)
            for name in ("glm", "glm47")
            for tag in ("<arg_value>", "</arg_value>", "</arg_key>")
        ),
        ("qwen3_coder", "</parameter>"),
        ("qwen3_coder", "</function>"),
        ("minimax-m2", "</parameter>"),
        ("deepseekv32", "</｜DSML｜parameter>"),
        ("deepseekv32", ' string="false">'),
    ],
)
def test_any_one_tag_may_be_forgotten(name, tag):
    parts = OF[name].split(tag)
    for gap in range(1, len(parts)):
        before, after = tag.join(parts[:gap]), tag.join(parts[gap:])
        before = before.removesuffix("\n") if after.startswith("\n") else before
        reply = parse(before + after, name)
        assert (reply.decoded, reply.content, reply.complete) == (CALLS, "", True)
    parse_at_every_cut(before + after, name)


def test_tags_inside_a_value_are_text():
    value = "<arg_key>k</arg_key> and </tool_call>\n<tool_call>{}"
    assert parse(OF["glm47"].replace("Tromsø", value), "glm47").decoded[0][1]["city"] == value


def test_a_harmony_header_that_is_cut_off_is_no_content():
    thought, header = (
        "<|channel|>analysis<|message|>Hm.<|end|>",
        "<|start|>assistant<|channel|>final",
    )
    assert parse(thought + header, None, "gpt-oss") == Reply("", "Hm.")
    for end in range(len(header)):
        assert parse(thought + header[:end], None, "gpt-oss", cut_off=True) == Reply("", "Hm.")


@each([*WRAPPED_SAMPLES, HARMONY_SAMPLE])
def test_markup_that_is_cut_off_is_no_content(name, text):
    for end in range(text.index("forecast"), len(text.partition("<|call|>")[0])):
        assert parse_chunks([text[:end]], name, cut_off=True).content == ""
