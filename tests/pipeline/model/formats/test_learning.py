"""Formats that no table holds, learned from the template."""

import pytest

from tests.pipeline.model.formats.replies import Reply, parse, parse_at_every_cut
from tests.pipeline.model.formats.samples import CALLS
from tests.pipeline.model.formats.templates import FAMILIES, HEADER, Family, each_argument
from tests.pipeline.model.formats.test_constraints import STRICT, XGRAMMAR, shortest_reply
from tokenway_pipeline.model.chat_template import ChatTemplate
from tokenway_pipeline.model.formats import (
    REASONING_FORMATS,
    TOOL_FORMATS,
    ModelFormats,
    constrain_calls,
)

each_family = pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
QWEN = Family(
    "<tool_call>{{ c.function | tojson }}</tool_call>",
    thought="<think>{{ m.reasoning_content }}</think>",
)


def read(text, family, *, prompt=HEADER, parse=parse, **options):
    formats = family.formats()
    assert formats.fault is None
    return parse(text, formats.tools, formats.reasoning, prompt=prompt, **options)


@each_family
def test_a_turn_is_read_with_no_markup_left(family):
    reply = read(f"<muse>Cold?</muse>One moment.{family.written}", family, parse=parse_at_every_cut)
    assert (reply.reasoning, reply.content, reply.decoded) == ("Cold?", "One moment.", CALLS)
    assert reply.complete


@each_family
def test_drafts_and_unknown_tools_are_as_in_named_formats(family):
    assert read(f"<muse>{family.written}</muse>No.", family) == Reply("No.", family.written)
    reply = read("<muse>Hm." + family.written.replace("forecast_all", "fetch"), family)
    assert (reply.reasoning, reply.decoded) == ("Hm.", [CALLS[0], ("fetch", {})])


@each_family
def test_a_strict_call_is_forced_into_a_form_that_parses(family):
    formats = family.formats()
    constraint = constrain_calls(formats.reasoning, formats.tools, STRICT, HEADER, XGRAMMAR)
    reply = read(shortest_reply(constraint), family, constraint=constraint)
    assert (reply.decoded, reply.content) == ([("forecast", {"days": 3})], "")


def test_named_formats_win_where_they_hold():
    assert QWEN.formats() == ModelFormats(TOOL_FORMATS["qwen"], REASONING_FORMATS["qwen3"])
    assert FAMILIES["wrapped functions"].formats().tools.name == "learned"


def test_a_flag_wins_even_where_it_does_not_hold():
    formats = FAMILIES["wrapped functions"].formats("qwen3_coder")
    assert formats.tools is TOOL_FORMATS["qwen3_coder"]
    assert "<my:call>" in formats.fault
    assert "<muse>" in Family().formats(reasoning="qwen3").fault


def test_a_parser_that_is_turned_off_is_at_no_fault():
    assert Family().formats("passthrough", "passthrough") == ModelFormats()
    formats = Family().formats(reasoning="passthrough")
    assert (formats.tools.name, formats.reasoning, formats.fault) == ("learned", None, None)


def test_an_engines_name_may_stand_for_what_the_template_shows():
    formats = FAMILIES["numbered list"].formats("cohere_command4", "cohere_command4")
    assert (formats.tools.name, formats.reasoning.open) == ("learned", "<muse>")


def test_what_cannot_be_learned_is_a_fault():
    formats = Family("I ran {{ name }} on {{ args.values() | join(' and ') }}.").formats()
    assert formats.tools is None
    assert "is not found" in formats.fault


@pytest.mark.parametrize(
    "source",
    [
        "{% for m in messages %}<{{m.role}}>{{m.content}}</{{m.role}}>{% endfor %}<assistant>",
        "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}",
        "{{ raise_exception('no') }}",
        "",
    ],
)
def test_a_plain_template_gets_no_parser(source):
    assert ModelFormats.of(ChatTemplate(source, {})) == ModelFormats()


def test_the_markup_around_an_answer_goes():
    family = Family(answer="<|SAY|>{{ m.content }}<|SAID|>")
    text = "<muse>Hm.</muse><|SAY|>Yes.<|SAID|>"
    assert read(text, family, parse=parse_at_every_cut) == Reply("Yes.", "Hm.")
    assert read("<|SAY|>Yes.<|SAID|>", family) == read("Yes.", family) == Reply("Yes.")


@pytest.mark.parametrize(
    "family",
    [
        Family(prompt="<muse>"),
        Family(thought="{# It drops all up to </muse>. #}", prompt="<muse>\n"),
        Family(thought="", prompt="{% if not enable_thinking %}<muse>\n\n</muse>{% endif %}"),
    ],
)
def test_the_prompt_may_open_the_thought(family):
    assert read("Hm.</muse>Yes.", family, prompt=f"{HEADER}<muse>\n") == Reply("Yes.", "Hm.")


def test_only_the_assistants_own_turn_says_where_a_reply_starts():
    assert read("m.</muse>Yes.", Family(), prompt=f"{HEADER}<muse>H") == Reply("Yes.", "m.")
    assert read("Yes.", Family(), prompt=f"<who>user\n<muse><|im_end|>{HEADER}") == Reply("Yes.")


def test_a_stated_type_outranks_the_schema():
    text = '<runs><run tool="forecast"><set key="days" as="text">3</set></run></runs>'
    assert read(text, FAMILIES["stated types"]).decoded == [("forecast", {"days": "3"})]


def test_strings_may_have_a_wrapper_of_their_own():
    value = "{{ '<![CDATA[' + v + ']]>' if v is string and '<' in v else v }}"
    family = Family(
        "<do>{{ name }}" + each_argument("<k>{{ k }}</k><v>" + value + "</v>") + "</do>"
    )
    text = "<do>forecast<k>city</k><v><![CDATA[</v></do>]]></v></do>"
    assert read(text, family).decoded == [("forecast", {"city": "</v></do>"})]


def test_python_strings_have_escapes_only_if_the_template_writes_them():
    value = """{{ "'" + v + "'" if v is string else v }}"""
    family = Family("<py>[{{ name }}(" + each_argument("{{ k }}=" + value, ", ") + ")]</py>")
    city = r"print('a\n', b)"
    reply = read(f"<py>[forecast(city='{city}', days=1)]</py>", family, parse=parse_at_every_cut)
    assert reply.decoded == [("forecast", {"city": city, "days": 1})]
    assert read(r'<py>[forecast(city="a\n")]</py>', family).decoded[0][1] == {"city": "a\n"}
