import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.pipeline.model.formats.replies import parse, parse_chunks
from tokenway_pipeline.model.formats import Tool

DEFINITIONS = {
    "Zip": {"type": "string"},
    "Loop": {"anyOf": [{"$ref": "#/$defs/Loop"}, {"type": "integer"}]},
}
OPTIONAL_STRING = {"anyOf": [{"type": "string"}, {"type": "null"}]}


def tool_taking(schema):
    return [Tool("set", {"properties": {"value": schema}, "$defs": DEFINITIONS})]


def tagged(text):
    return f"<tool_call>\n<function=set>\n<parameter=value>\n{text}\n</parameter>\n</function>"


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "123", "123"),
        ({"type": "string"}, "null", "null"),
        ({"type": "string"}, '{"a": 1}', '{"a": 1}'),
        ({"type": "string"}, "", ""),
        ({"type": "string"}, '\n  if a < "b":\\\n', '\n  if a < "b":\\\n'),
        ({"type": "string"}, "end with </parameter> here", "end with </parameter> here"),
        ({"type": "integer"}, " 12345678901234567890 ", 12345678901234567890),
        ({"type": "integer"}, "many", "many"),
        ({"type": "number"}, ".5", 0.5),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "boolean"}, "True", True),
        ({"type": ["integer", "null"]}, "None", None),
        ({"type": ["integer", "string"]}, "7", 7),
        ({"type": ["integer", "string"]}, "7.5", "7.5"),
        ({"type": ["array", "string"]}, "[1] is a list", "[1] is a list"),
        ({"type": ["array", "string"]}, str([1] * 30), [1] * 30),
        (OPTIONAL_STRING, "42", "42"),
        (OPTIONAL_STRING, "null", None),
        (OPTIONAL_STRING, "long " * 20, "long " * 20),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"enum": [1, 2]}, "1", 1),
        ({"$ref": "#/$defs/Zip"}, "90210", "90210"),
        ({"$ref": "#/$defs/Loop"}, "5", 5),
        ({"type": "object"}, "{'on': True, 'list': (1,)}", {"on": True, "list": [1]}),
        ({"type": "array"}, '["</parameter></function>"]', ["</parameter></function>"]),
        ({}, '{"a": [1]}', {"a": [1]}),
        ({}, "007", "007"),
        ({"type": 5, "anyOf": "x", "$ref": []}, "1", 1),
    ],
)
def test_tagged_values_take_their_type_from_the_schema(schema, text, value):
    reply = parse(tagged(text), "qwen3_coder", tools=tool_taking(schema))
    assert reply.calls == [["set", json.dumps({"value": value})]]
    assert reply.complete


def test_deepseek_states_the_type_itself():
    text = (
        '<｜DSML｜invoke name="forecast"><｜DSML｜parameter name="days" string="true">3'
        "</｜DSML｜parameter></｜DSML｜invoke>"
    )
    assert parse(text, "deepseekv32").decoded == [("forecast", {"days": "3"})]


def test_qwen_coder_may_forget_tags():
    text = "<function=forecast>\n<parameter=city>\nOslo\n<parameter=days>\n2\n</function>"
    reply = parse(text + "\n</tool_call>", "qwen3_coder")
    assert (reply.decoded, reply.content) == ([("forecast", {"city": "Oslo", "days": 2})], "")


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "array"}, "", []),
        ({"type": "object"}, "", {}),
        ({"type": "string"}, "", ""),
        ({"type": "string"}, " <b>1</b>\n", " <b>1</b>\n"),
        ({"type": "array", "items": {"$ref": "#/$defs/Zip"}}, "@<item>1@</item>", ["1"]),
        ({"type": "object"}, "@<item>1@</item>", {"item": 1}),
        (
            {},
            "\n@<a>@<item>true@</item>@<item>@<b>x@</b>@</item>@</a>\n",
            {"a": [True, {"b": "x"}]},
        ),
        ({"properties": {"a": {"type": "array"}}}, "@<a>@</a>@<b>2@</b>", {"a": [], "b": 2}),
    ],
)
def test_nested_elements_take_their_types_from_the_schema(schema, text, value):
    call = f'@<tool_call>@<invoke name="set">@<value>{text}@</value>@</invoke>@</tool_call>'
    reply = parse(call.replace("@", "]<]minimax[>["), "minimax-m3", tools=tool_taking(schema))
    assert (reply.decoded, reply.content, reply.complete) == ([("set", {"value": value})], "", True)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ('"""it\'s "x"\n"""', 'it\'s "x"\n'),
        ("''", ""),
        (r"'\x41\u00e9\U0001f600\ud83d\ude00\d'", "Aé😀😀\\d"),
        (r"r'\n'", "\\n"),
        ("[1_000, -2.5e3, None, true,]", [1000, -2500.0, None, True]),
        ("{1: (), 'a)': {}}", {"1": [], "a)": {}}),
    ],
)
def test_python_literals(text, value):
    reply = parse(f"[set(value={text})]", "pythonic", tools=tool_taking({}))
    assert (reply.decoded, reply.content) == ([("set", {"value": value})], "")


def test_a_bare_number_is_a_string_where_the_schema_wants_one():
    assert parse("[forecast(city=90210)]", "pythonic").decoded == [("forecast", {"city": "90210"})]


def test_gemma_strings_have_no_escapes():
    text = '<|tool_call>call:forecast{city:<|"|>a\\n"},<tool_call|><|"|>,my key:{b:None}}'
    arguments = {"city": 'a\\n"},<tool_call|>', "my key": {"b": None}}
    assert parse(text, "gemma4").decoded == [("forecast", arguments)]


json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e30, 1e30) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=8,
)


@settings(derandomize=True, deadline=None, database=None, max_examples=100)
@given(json_values)
def test_any_value_survives_as_python_and_as_json(value):
    expected = [("set", {"value": [value]})]
    tools = tool_taking({"type": "array"})
    assert parse(f"[set(value={[value]!r})]", "pythonic", tools=tools).decoded == expected
    assert parse(tagged(json.dumps([value])), "qwen3_coder", tools=tools).decoded == expected


@settings(derandomize=True, deadline=None, database=None, max_examples=100)
@given(json_values, st.sampled_from([None, 1]), st.sampled_from([(",", ":"), (" , ", " : ")]))
def test_valid_json_passes_as_written(value, indent, separators):
    text = json.dumps(
        {"value": value}, indent=indent, separators=separators, ensure_ascii=not indent
    )
    reply = parse(f'<tool_call>{{"name": "forecast", "arguments": {text}}}</tool_call>', "qwen")
    assert (reply.calls, reply.complete) == ([["forecast", text]], True)


@pytest.mark.parametrize(
    ("name", "template"),
    [
        ("qwen", '<tool_call>{"name": "set", "arguments": {"value": %s}}'),
        ("pythonic", "[set(value=%s)]"),
        ("qwen3_coder", tagged("%s")),
    ],
)
def test_deep_nesting_is_read(name, template):
    nested = "[" * 5000 + "]" * 5000
    reply = parse_chunks([template % nested], name, tools=tool_taking({}))
    assert nested in reply.calls[0][1]
    assert reply.complete
