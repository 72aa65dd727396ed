import re

import pytest

from tests.pipeline.model.formats.replies import Reply, new_parser, parse
from tests.pipeline.model.formats.samples import (
    CALLS,
    LEADING_SAMPLES,
    MARKED_SAMPLES,
    SAMPLES,
    VARIANT_SAMPLES,
)
from tokenway_pipeline.model.formats import TOOL_FORMATS, make_call_id


def each(samples):
    return pytest.mark.parametrize(("name", "text"), samples, ids=[name for name, _ in samples])


def hermes(body):
    return f"<tool_call>\n{body}\n</tool_call>"


def test_every_format_has_a_sample():
    names = {entry.name for entry in TOOL_FORMATS.values()}
    assert names == {name for name, _ in SAMPLES + VARIANT_SAMPLES} | {"passthrough"}


@each(SAMPLES + VARIANT_SAMPLES)
def test_calls_are_read(name, text):
    reply = parse(text, name)
    assert (reply.decoded, reply.content, reply.complete) == (CALLS, "", True)


@each(SAMPLES)
def test_markers_cover_what_looks_like_a_special_token(name, text):
    for token in re.findall(r"<[|｜][^<>]*[|｜]>|\[[A-Z_]+\]|｜DSML｜|</?arg_\w+>", text):
        assert any(token in marker for marker in TOOL_FORMATS[name].markers)


@each(MARKED_SAMPLES)
def test_text_around_calls_is_kept(name, text):
    reply = parse(f"One moment:  {text}\n\nThat is all. ", name)
    assert (reply.decoded, reply.content) == (CALLS, "One moment:  \n\nThat is all. ")


@each(LEADING_SAMPLES)
def test_bare_json_is_a_call_only_at_the_start(name, text):
    assert parse(f"\n {text}", name).decoded == CALLS
    assert parse(f"You could send {text}", name) == Reply(f"You could send {text}")


@each(MARKED_SAMPLES)
def test_nothing_is_a_call_without_tools(name, text):
    assert parse(text, name, tools=()) == Reply(text)


@each(SAMPLES)
def test_arguments_stream_as_they_come(name, text):
    parser, reply = new_parser(name), Reply()
    assert reply.add(parser.feed(text.partition("sø")[0])).calls == [["forecast", '{"city": "Trom']]
    reply.add(parser.feed("sø" + text.partition("sø")[2].partition("18")[0]))
    assert "[6" in reply.calls[0][1]


@each(SAMPLES)
def test_a_call_cut_off_is_not_complete(name, text):
    for end in range(text.index("18]") + 3):
        assert not parse(text[:end], name).complete
        assert not parse(text[:end], name, cut_off=True).complete


@each(LEADING_SAMPLES + MARKED_SAMPLES)
def test_a_call_that_the_model_gives_up_before_its_arguments_stays_content(name, text):
    text = text.partition("cast")[0]
    assert parse(text, name) == Reply(text)


def test_only_padding_goes():
    call = hermes('{"name": "forecast_all", "arguments": {}}')
    assert parse(f"Checking.\n\n{call}\n{call}\n", "qwen").content == "Checking."
    assert parse(f"{call}\nDone.\n", "qwen").content == "Done.\n"
    assert parse("\nNo call.\n\n", "qwen").content == "\nNo call.\n\n"


@pytest.mark.parametrize(
    ("body", "arguments"),
    [
        ('{"arguments": {"days": 1}, "name": "forecast"}', {"days": 1}),
        ('{"type": "function", "name": "forecast", "parameters": {"days": 1}}', {"days": 1}),
        ('{"name": "forecast", "arguments": "{\\"days\\": 1}"}', {"days": 1}),
        ('{"name": "forecast", "arguments": {"days": 1}', {"days": 1}),
        ('{"name": "forecast", "arguments": null}', {}),
        ('{ "name" : "forecast" }', {}),
        (
            r'{"name": "forecast", "arguments": {"city": "</tool_call>\"}\\"}}',
            {"city": '</tool_call>"}\\'},
        ),
    ],
)
def test_variants_of_the_json_envelope(body, arguments):
    reply = parse(hermes(body), "qwen")
    assert (reply.decoded, reply.content, reply.complete) == ([("forecast", arguments)], "", True)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen", "Wrap it in <tool_call> and </tool_call>.\n"),
        ("qwen", hermes('{"name": "forecast", "arguments": 5}')),
        ("llama3", '{"name": "forecast", "author": "Ada"}'),
        ("llama3", "<|python_tag|>print(1)"),
        ("json", "[1, 2]"),
        ("pythonic", "See [forecast(the docs)] and a[0]."),
        ("glm47", "<tool_call>forecast is a tool</tool_call>"),
        ("passthrough", hermes('{"name": "forecast", "arguments": {}}')),
    ],
)
def test_what_only_looks_like_a_call_stays_content(name, text):
    assert parse(text, name) == Reply(text)


def test_a_json_answer_is_not_held_back():
    assert Reply().add(new_parser("llama3").feed('{"answer": "ye')).content == '{"answer": "ye'


def test_a_broken_call_does_not_swallow_the_next():
    broken = hermes('{"name": "forecast", "arguments": {"hours": [[1')
    reply = parse(broken + hermes('{"name": "forecast_all"}'), "qwen")
    assert reply.calls == [["forecast", '{"hours": [[1]]}'], ["forecast_all", "{}"]]


def test_a_known_call_is_found_after_a_broken_head():
    text = dict(SAMPLES)["kimi_k2"].replace("functions.forecast:", "functions.no name:")
    reply = parse(text, "kimi_k2")
    assert reply.decoded == CALLS[1:]
    assert "Tromsø" in reply.content


def test_mistral_keeps_an_id_that_its_template_will_take():
    text = "[TOOL_CALLS]forecast[CALL_ID]a1b2c3d4e[ARGS]{}[TOOL_CALLS]forecast[CALL_ID]7[ARGS]{}"
    assert parse(text, "mistral").ids == ["a1b2c3d4e", None]


def test_call_ids_have_the_form_of_the_family():
    assert re.fullmatch("[0-9A-Za-z]{9}", make_call_id(TOOL_FORMATS["mistral"], "forecast", 4))
    assert make_call_id(TOOL_FORMATS["kimik2"], "forecast", 4) == "functions.forecast:4"
    assert re.fullmatch("call_[0-9a-f]{24}", make_call_id(None, "forecast", 4))
    assert make_call_id(None, "forecast", 4) != make_call_id(None, "forecast", 4)
