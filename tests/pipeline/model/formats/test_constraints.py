import json

import pytest

from tests.pipeline.model.formats.replies import FORECAST, TOOLS, Reply, parse
from tests.pipeline.model.formats.samples import CALLS, SAMPLES
from tokenway_pipeline.model.formats import (
    REASONING_FORMATS,
    TOOL_FORMATS,
    ConstraintError,
    GrammarEngine,
    Tool,
    constrain_answer,
    constrain_calls,
)

QWEN = (REASONING_FORMATS["qwen3"], TOOL_FORMATS["qwen"])
XGRAMMAR = GrammarEngine()
DEFERRING = GrammarEngine(defers=True)
LLGUIDANCE = GrammarEngine("llguidance", special_tokens={"</think>": 7, "<|other|>": 8})
STRICT = [Tool("forecast", FORECAST.parameters, strict=True)]
SCHEMA = '{"type": "object", "properties": {"z": {"type": "string"}, "a": {"type": "integer"}}}'


def spelled(part):
    """The shortest reply that a structural tag allows, but with a call where one may stand."""
    match part["type"]:
        case "const_string":
            return part["value"]
        case "sequence":
            return "".join(map(spelled, part["elements"]))
        case "or":
            return spelled(part["elements"][0])
        case "dispatch":
            trigger, rest = part["rules"][0]
            return trigger + spelled(rest)
        case "tag":
            return "Hm." + part["end"]
        case "json_schema":
            return '{"days": 3}'
        case "regex":
            return "0" if part["pattern"].startswith("[0-9]") else "a1b2c3d4e"
        case "optional" | "star":
            return ""


def shortest_reply(constraint):
    assert constraint.kind == "structural_tag"
    return spelled(json.loads(constraint.text)["format"])


def test_plain_auto_needs_no_constraint():
    assert constrain_calls(*QWEN, TOOLS, "", XGRAMMAR) is None
    assert constrain_calls(None, None, STRICT, "", XGRAMMAR) is None


@pytest.mark.parametrize("tool_format", [None, "qwen3_coder"])
def test_required_calls_are_plain_json(tool_format):
    constraint = constrain_calls(
        None, TOOL_FORMATS.get(tool_format), TOOLS, "", XGRAMMAR, required=True
    )
    schema = json.loads(constraint.text)
    assert (constraint.kind, schema["type"], schema["minItems"]) == ("json_schema", "array", 1)
    text = json.dumps([{"name": name, "arguments": arguments} for name, arguments in CALLS])
    assert parse(text, tool_format, constraint=constraint).decoded == CALLS


def test_a_named_function_is_called_once():
    schema = json.loads(constrain_calls(None, None, TOOLS, "", XGRAMMAR, name="forecast").text)
    assert (schema["type"], schema["properties"]["name"]) == ("object", {"const": "forecast"})
    assert list(schema["$defs"]["tool0"]["properties"]) == ["city", "days", "hours"]


def test_each_tool_keeps_its_own_definitions():
    def tool(name):
        properties = {"const": {"$ref": "#/$defs/Unit"}, "again": {"$ref": "#"}}
        return Tool(name, {"properties": properties, "$defs": {"Unit": {"const": {"$ref": "#"}}}})

    constraint = constrain_calls(None, None, [tool("a"), tool("b")], "", XGRAMMAR, required=True)
    second = json.loads(constraint.text)["$defs"]["tool1"]
    assert second["properties"] == {
        "const": {"$ref": "#/$defs/tool1/$defs/Unit"},
        "again": {"$ref": "#/$defs/tool1"},
    }
    assert second["$defs"] == {"Unit": {"const": {"$ref": "#"}}}


@pytest.mark.parametrize("name", sorted(dict(SAMPLES).keys() - {"gpt-oss"}))
def test_a_strict_call_is_forced_into_a_form_that_parses(name):
    constraint = constrain_calls(None, TOOL_FORMATS[name], STRICT, "", XGRAMMAR)
    assert json.dumps(FORECAST.parameters) in constraint.text
    reply = parse(shortest_reply(constraint), name, constraint=constraint)
    assert (reply.decoded, reply.content) == ([("forecast", {"days": 3})], "")


def test_parallel_calls_can_be_ruled_out():
    assert '"star"' in constrain_calls(*QWEN, STRICT, "", XGRAMMAR).text
    assert '"star"' not in constrain_calls(*QWEN, TOOLS, "", XGRAMMAR, parallel=False).text


@pytest.mark.parametrize(
    ("prompt", "engine", "deferred"),
    [("<think>\n\n</think>\n\n", DEFERRING, False), ("<think>\n", DEFERRING, True)],
)
def test_a_schema_goes_as_it_is_if_no_room_is_needed(prompt, engine, deferred):
    constraint = constrain_answer(*QWEN, prompt, engine, "json_schema", SCHEMA)
    assert (constraint.kind, constraint.text) == ("json_schema", SCHEMA)
    assert constraint.require_reasoning is deferred


def test_the_grammar_closes_the_block_for_a_worker_that_does_not_wait():
    constraint = constrain_answer(*QWEN, "<think>\n", XGRAMMAR, "json_schema", SCHEMA)
    assert shortest_reply(constraint) == 'Hm.</think>{"days": 3}'
    assert SCHEMA in constraint.text
    assert not constraint.require_reasoning


def test_a_model_that_may_skip_reasoning_is_constrained_from_the_start():
    constraint = constrain_answer(*QWEN, "", DEFERRING, "json_schema", SCHEMA)
    assert shortest_reply(constraint) == '{"days": 3}'
    assert "</think>" in constraint.text
    assert not constraint.require_reasoning


def test_harmony_gets_its_headers():
    formats = (REASONING_FORMATS["gpt-oss"], TOOL_FORMATS["gpt-oss"])
    answer = constrain_answer(*formats, "", DEFERRING, "json_schema", SCHEMA)
    assert shortest_reply(answer) == '<|channel|>final<|message|>{"days": 3}'
    call = constrain_calls(*formats, TOOLS, "", DEFERRING, required=True)
    reply = parse(shortest_reply(call), "gpt-oss", constraint=call)
    assert reply.decoded == [("forecast", {"days": 3})]


def test_llguidance_gets_lark_with_special_tokens_by_id():
    constraint = constrain_answer(*QWEN, "<think>", LLGUIDANCE, "regex", r"a/b\/c")
    assert constraint.kind == "ebnf"
    assert r'TEXT <[7]> ("\n" ("\n")?)? /a\/b\/c/' in constraint.text


def test_a_constrained_answer_holds_no_calls():
    constraint = constrain_answer(*QWEN, "</think>", XGRAMMAR, "regex", ".*")
    text = dict(SAMPLES)["qwen"]
    assert parse(text, "qwen", constraint=constraint) == Reply(text)


def test_what_cannot_be_enforced_is_refused():
    with pytest.raises(ConstraintError, match="'other'"):
        constrain_calls(*QWEN, TOOLS, "", XGRAMMAR, name="other")
    with pytest.raises(ConstraintError, match="no tools"):
        constrain_calls(*QWEN, [], "", XGRAMMAR, required=True)
    with pytest.raises(ConstraintError, match="not valid JSON"):
        constrain_answer(*QWEN, "", XGRAMMAR, "json_schema", "{")
    with pytest.raises(ConstraintError, match="llguidance"):
        constrain_answer(*QWEN, "<think>", LLGUIDANCE, "ebnf", 'root ::= "a"')
