"""A chat is put in an order and a form that its template shows, or a warning names what is lost."""

import json
import re

import pytest

from tokenway_pipeline.model.chat_template import ChatTemplate
from tokenway_pipeline.preparation.audit import Audit
from tokenway_pipeline.preparation.conversation import Conversation
from tokenway_pipeline.preparation.rendering import render_chat
from tokenway_pipeline.preparation.tools import read_offer

CALLS = "{% for c in m.tool_calls %}({{ c.function.arguments.values() | join }}){% endfor %}"
SHOW = "{{ m.role[0] | upper }}:{{ m.content }}" + CALLS + ";"
IS_INSTRUCTION = "m.role in ('system', 'developer')"


def each(body=SHOW, *, where="true", refuse="false"):
    check = "{{ raise_exception('no') if " + refuse + " }}"
    return f"{{% for m in messages %}}{check}{{% if {where} %}}{body}{{% endif %}}{{% endfor %}}"


ANYTHING = each(where="m.role != 'x' or 'developer'")
DROPS_LATER = each(where=f"loop.first or not {IS_INSTRUCTION}")
REFUSES_LATER = each(refuse=f"{IS_INSTRUCTION} and not loop.first")
HOISTS = each(where="m.role == 'system'") + each(where="m.role != 'system'")
NO_SYSTEM = each(refuse=IS_INSTRUCTION)
ALTERNATES = each(refuse="(m.role == 'user') != (loop.index0 % 2 == 0) or m.role == 'tool'")
# Calls and results are not counted, and no reply may be empty.
COUNTS_REPLIES = (
    "{% for m in messages if m.role in ('user', 'assistant') and not m.tool_calls %}"
    "{{ raise_exception('no') if (m.role == 'user') != (loop.index0 % 2 == 0) }}{% endfor %}"
) + each(refuse="m.role == 'assistant' and not (m.content or m.tool_calls)")
SYSTEM_IN_LAST_USER = each(
    "{{ messages[0].content + '\n\n' if loop.last and m.role == 'user' "
    "and messages[0].role == 'system' }}{{ m.content }}" + CALLS + ";",
    where="m.role != 'system'",
)
FIRST_CALL_ONLY = each(SHOW.replace("in m.tool_calls", "in (m.tool_calls or [])[:1]"))
REFUSES_TWO_CALLS = each(refuse="m.tool_calls | length > 1")
ONE_TURN_OF_CALLS = each(refuse="m.tool_calls and loop.previtem.tool_calls")
CALL_OR_CONTENT = each(SHOW.replace("m.content", "m.content if not m.tool_calls"))
CALL_AND_THOUGHT = each(SHOW.replace("m.content", "m.tool_plan if m.tool_calls else m.content"))
NEEDS_NULL = each(SHOW.replace("in m.tool_calls", "in m.tool_calls if m.content is none")).replace(
    "{{ m.content }}", "{{ m.content or '' }}"
)
RESULTS_RIGHT_AFTER = each(
    where="m.role != 'tool' or loop.previtem and "
    "(loop.previtem.tool_calls or loop.previtem.role == 'tool')"
)
NEEDS_USER = (
    "{{ raise_exception('no') if 'user' not in messages | map(attribute='role') }}" + each()
)
ROLES = {"S": "system", "D": "developer", "U": "user", "A": "assistant", "T": "tool"}


def chat(spelled):
    """`A:hm(x)` says hm and makes a call with the argument x. `T:X` is that call's result."""
    messages = []
    for letter, text, calls in re.findall(r"(\w):(\w*)(\S*)", spelled):
        messages.append({"role": ROLES[letter], "content": text})
        if letter == "T":
            messages[-1]["tool_call_id"] = f"call_{text.lower() * 12}"
        if calls:
            messages[-1]["tool_calls"] = [
                {"id": f"call_{x * 12}", "function": {"name": "f", "arguments": f'{{"k": "{x}"}}'}}
                for x in re.findall(r"\w+", calls)
            ]
    return messages


def render(template, messages, **fields):
    template = ChatTemplate(template, {}) if isinstance(template, str) else template
    request, audit = Conversation.model_validate({"messages": messages, **fields}), Audit()
    return render_chat(request, read_offer(request), template, audit), audit.warnings


def named(source):
    """The templates above print no call's name."""
    return source.replace("{% for c in", "{{ 'f' if m.tool_calls }}{% for c in")


@pytest.mark.parametrize(
    ("template", "given", "prompt"),
    [
        (ANYTHING, "D:a D:b U:c U:d A:(x) S:e T:X S:g", "D:a;D:b;U:c;U:d;A:f(x);S:e;T:X;S:g;"),
        (DROPS_LATER, "S:a D:b U:c", "S:a¶b;U:c;"),
        (REFUSES_LATER, "D:a D:b S:c S:d U:e U:g", "S:a¶b¶c¶d;U:e;U:g;"),
        (DROPS_LATER, "U:a S:b A:(x) T:X S:c D:d", "U:a¶b;A:f(x);T:X¶c¶d;"),
        (REFUSES_LATER, "U:a A:(x)(y) S:b T:X S:c T:Y", "U:a;A:f(x)(y);T:X;T:Y¶b¶c;"),
        (REFUSES_LATER, "U:a A:b S:c U:d", "U:a;A:b;U:c;U:d;"),
        (HOISTS, "S:a S:b U:c A:(x) T:X S:d", "S:a;S:b;U:c;A:f(x);T:X¶d;"),
        (NO_SYSTEM, "S:a D:b U:c A:d U:e", "U:a¶b¶c;A:d;U:e;"),
        (ALTERNATES, "D:a D:b U:c U:d A:e A:g S:h U:i", "U:a¶b¶c¶d;A:e¶g;U:h¶i;"),
        (ALTERNATES, "A:a U:b", "U:;A:a;U:b;"),
        (COUNTS_REPLIES, "U:a A:(x) T:X U:b A: U:c", "U:a;A:f(x);T:X;A: ;U:b;A: ;U:c;"),
        (COUNTS_REPLIES, "U:a A:b A:(x) T:X U:c", "U:a;A:b;A:f(x);T:X;U:c;"),
        (COUNTS_REPLIES, "U:a A:b A:(x) T:X A:c", "U:a;A:b;A:f(x);T:X;U:;A:c;"),
        (SYSTEM_IN_LAST_USER, "S:a U:b A:c U:d", "b;c;a¶d;"),
        (SYSTEM_IN_LAST_USER, "S:a U:b A:c U:d A:(x) T:X", "b;c;a¶d;f(x);X;"),
        (FIRST_CALL_ONLY, "U:a A:b(x)(y) T:Y T:X", "U:a;A:bf(x);T:X;A:f(y);T:Y;"),
        (REFUSES_TWO_CALLS, "U:a A:(x)(y) T:X U:b T:Y", "U:a;A:f(x);T:X;A:f(y);T:Y;U:b;"),
        (ONE_TURN_OF_CALLS, "U:a A:(x) A:(y) T:X T:Y", "U:a;A:f(x)(y);T:X;T:Y;"),
        (CALL_OR_CONTENT, "U:a A:b(x) T:X", "U:a;A:b;A:f(x);T:X;"),
        (CALL_AND_THOUGHT, "U:a A:b(x) T:X", "U:a;A:bf(x);T:X;"),
        (NEEDS_NULL, "U:a A:b(x) T:X", "U:a;A:b;A:f(x);T:X;"),
        (RESULTS_RIGHT_AFTER, "U:a T:Z A:(x) U:b S:c T:X", "U:a;U:Z;A:f(x);T:X;U:b;S:c;"),
        (each(where="m.role != 'tool'"), "U:a A:(x) T:X", "U:a;A:f(x);U:X;"),
        (NEEDS_USER, "S:a", "S:a;U:;"),
    ],
    ids=lambda value: value if len(value) < 50 else "",
)
def test_each_text_finds_a_place(template, given, prompt):
    assert render(named(template), chat(given)) == (prompt.replace("¶", "\n\n"), {})


@pytest.mark.parametrize(
    "source",
    [DROPS_LATER, REFUSES_LATER, HOISTS, ALTERNATES, COUNTS_REPLIES, FIRST_CALL_ONLY],
    ids=range(6),
)
def test_an_agents_prompts_grow_at_the_end_and_are_rendered_once(source):
    template, renders = ChatTemplate(named(source), {}), []
    original = template.render
    template.render = lambda *given: renders.append(1) or original(*given)
    steps = ["D:a D:b U:c U:d", "A:e(x)(y) T:X T:Y S:g", "A:(z) T:Z S:h", "A:i U:j S:k"]
    prompts = [render(template, chat(" ".join(steps[: n + 1])))[0] for n in range(len(steps))]
    assert all(map(str.startswith, prompts[1:], prompts))
    assert len(renders) == len(steps)


def test_a_template_without_calls_gets_them_as_text():
    source = each("{{ m.content }};", refuse="m.role == 'tool'")
    prompt, warnings = render(source, chat("U:a A:b(x) T:X"))
    assert prompt == 'a;b\n\n{"name": "f", "arguments": {"k": "x"}};X;'
    assert list(warnings) == ["messages[].tool_calls"]
    prompt, _ = render("Write <tool_call></tool_call>." + source, chat("U:a A:(x)"))
    assert prompt.endswith('a;<tool_call>\n{"name": "f", "arguments": {"k": "x"}}\n</tool_call>;')


def test_ids_are_rewritten_so_that_call_and_result_still_match():
    ids = "{% for id in (m.tool_calls or []) | map(attribute='id') | list or [m.tool_call_id] %}"
    check = "{{ raise_exception('no') if id | length != 9 }} {{ id }} {% endfor %}"
    source = named(each(SHOW + "{% if m.role != 'user' %}" + ids + check + "{% endif %}"))

    def ids_in(messages):
        return re.findall(r" ([a-zA-Z0-9]{9}) ", render(source, messages)[0])

    messages = chat("U:a A:(x)(y) T:Y T:X A:(z) T:Z A:(w) T:W")
    messages[4]["tool_calls"][0]["id"] = messages[5]["tool_call_id"] = "abcDEF123"
    del messages[6]["tool_calls"][0]["id"], messages[7]["tool_call_id"]
    x, y, result_y, result_x, z, result_z, w, result_w = ids_in(messages)
    assert (result_x, result_y, result_z, result_w) == (x, y, "abcDEF123", w)
    assert len({x, y, z, w}) == 4
    assert ids_in(messages[:4]) == [x, y, y, x]


def test_repeated_ids_and_missing_names_are_mended_where_a_template_needs_it():
    once = "m.role != 'tool' or m.tool_call_id not in messages[:loop.index0] | map(attribute='tool_call_id')"  # noqa: E501
    messages = chat("U:a A:(x) T:X A:(x) T:Y")
    messages[-1]["tool_call_id"] = messages[2]["tool_call_id"]
    assert render(named(each(where=once)), messages) == ("U:a;A:f(x);T:X;A:f(x);T:Y;", {})
    with_name = named(each("{{ m.name + '=' if m.role == 'tool' }}" + SHOW))
    assert render(with_name, chat("U:a A:(x) T:X")) == ("U:a;A:f(x);f=T:X;", {})


def test_what_a_template_cuts_is_named_and_what_it_escapes_is_not():
    thought = {"role": "assistant", "content": "Yes.", "reasoning": "It has brackets."}
    last_only = each("{{ m.reasoning_content if loop.last }}" + SHOW)
    assert render(last_only, [*chat("U:a"), thought])[1] == {}
    assert render(last_only, [*chat("U:a"), thought, *chat("U:b")])[1] == {
        "messages[].reasoning": "the chat template leaves some out, first in messages[1]"
    }
    long = [{"role": "user", "content": ' "é"\n\\ ' * 200 + "STOP and more"}]
    assert list(render(each("{{ m.content.split('STOP')[0] }}"), long)[1]) == ["messages[].content"]
    for shown in ("trim", "tojson", "tojson(ensure_ascii=true)"):
        assert render(each("{{ m.content | " + shown + " }}"), long)[1] == {}


def test_reasoning_becomes_a_part_and_refused_markup_is_left_out():
    parts = each(
        "{{ m.content if m.content is string }}{% for p in m.content if p.type %}"
        "{{ '[' + p.thinking + ']' if p.type == 'thinking' else p.text }}{% endfor %};"
    )
    thought = {"role": "assistant", "content": "Yes.", "reasoning_content": "Hm."}
    assert render(parts, [*chat("U:a"), thought]) == ("a;[Hm.]Yes.;", {})
    marked = {"role": "assistant", "content": "<|a|>note<|b|>Hm.<|end|>Yes."}
    prompt, warnings = render(each(refuse="'<|a|>note<|b|>' in m.content"), [*chat("U:a"), marked])
    assert (prompt, list(warnings)) == ("U:a;A:Hm.\nYes.;", ["messages[].content"])


def test_a_template_may_need_parts_or_a_list_of_tools():
    source = "{% for t in tools %}{% endfor %}" + each("{{ m.content[0].text }};")
    assert render(source, chat("U:a A:b U:c")) == ("a;b;c;", {})


LISTS_PARAMETERS = (
    "{% for t in tools or [] %}{{ t.function.name }} // {{ t.function.description }} //"
    "{% for name, p in t.function.parameters.properties | items %} {{ name + ':' + p.type }}"
    "{% endfor %}{% endfor %}" + each("|{{ m.content }}")
)


@pytest.mark.parametrize(
    ("parameter", "keywords", "listed", "added"),
    [
        ({"type": "string", "maxLength": 3}, {}, "string", None),
        ({"type": "string", "enum": ["x"]}, {}, "string", ["properties"]),
        ({"type": "object", "properties": {"inner": {}}}, {}, "object", ["properties"]),
        ({"type": ["null", "integer"]}, {}, "integer", ["type", "properties"]),
        ({"$ref": "#/$defs/a"}, {"$defs": {"a": {}}}, "object", ["type", "properties", "$defs"]),
    ],
)
def test_what_a_template_cannot_say_of_a_schema_joins_the_description(
    parameter, keywords, listed, added
):
    schema = {"type": "object", "properties": {"p": parameter}, **keywords}
    tools = [{"function": {"name": "f", "description": "Does.", "parameters": schema}}]
    more = added and " Parameters, as a JSON schema: " + json.dumps({k: schema[k] for k in added})
    prompt = f"f // Does.{more or ''} // p:{listed}|a"
    assert render(LISTS_PARAMETERS, chat("U:a"), tools=tools) == (prompt, {})
    terse = LISTS_PARAMETERS.replace("t.function.description", "''")
    lost = ["description", "parameters"] if added else ["description"]
    assert list(render(terse, chat("U:a"), tools=tools)[1]) == [
        f"tools[].function.{f}" for f in lost
    ]
