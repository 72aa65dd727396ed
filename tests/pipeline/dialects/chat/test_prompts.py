"""What reaches the worker, and what the client is told when a template cannot show it."""

import json

import pytest

from tests.pipeline.dialects.chat.support import TOOLS, prompt_for
from tests.support.clusters import CHAT, HELLO
from tokenway.cli.up import DEFAULT_TEMPLATE

HEADER = "<|im_start|>assistant\n"
PARTS = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]


def history(arguments='{"city":"Tromsø"}', **fields):
    call = {
        "id": "c1",
        "type": "function",
        "function": {"name": "forecast", "arguments": arguments},
    }
    return [
        *HELLO,
        {"role": "assistant", "content": None, "tool_calls": [call], **fields},
        {"role": "tool", "tool_call_id": "c1", "content": "snow"},
    ]


async def test_tools_calls_results_and_reasoning_reach_the_prompt(agent):
    messages = [{"role": "developer", "content": PARTS}, *history(reasoning="Look it up.")]
    prompt, warnings = await prompt_for(agent, messages, tools=TOOLS)
    assert warnings == ""
    assert prompt == (
        f"Tools: {json.dumps(TOOLS)}\n<|im_start|>system\none\ntwo<|im_end|>\n"
        f"<|im_start|>user\nHello<|im_end|>\n{HEADER}<think>Look it up.</think>"
        '<tool_call>{"name": "forecast", "arguments": {"city": "Tromsø"}}</tool_call><|im_end|>\n'
        f"<|im_start|>tool\nsnow<|im_end|>\n{HEADER}"
    )
    assert "Tools" not in (await prompt_for(agent, tools=TOOLS, tool_choice="none"))[0]


async def test_a_template_gets_parts_text_arguments_and_developer_if_it_asks(start_with):
    cluster = await start_with(
        "{% for m in messages %}{{ 'D:' if m.role == 'developer' }}"
        "{{ m.content if m.content is string else m.content | map(attribute='text') | join('+') }}"
        "{% for call in m.tool_calls %}{{ '/' + call.function.arguments }}{% endfor %};{% endfor %}"
    )
    prompt, _ = await prompt_for(cluster, [{"role": "developer", "content": PARTS}, *history()])
    assert prompt == 'D:one+two;Hello;/{"city":"Tromsø"};snow;'


async def test_a_fussy_template_gets_what_it_lacks(start_with):
    cluster = await start_with(
        "{% for t in tools or [] %}{{ t.function.name + ':' + t.function.description }};"
        "{% endfor %}"
        "{% for m in messages %}{{ raise_exception('both') if m.content and m.thinking }}"
        "{{ m.thinking or m.content }}{{ m.tool_calls[0].function.arguments.values() | join "
        "if m.tool_calls }};{% endfor %}"
    )
    messages = history(content="Wait.", reasoning_content="Hm.")
    prompt, _ = await prompt_for(cluster, messages, tools=TOOLS[1:])
    assert prompt == "forecast_all:;Hello;Hm.\n\nWait.Tromsø;snow;"


async def test_reasoning_effort_sets_the_switch_that_the_template_has(agent, start_with):
    off, warnings = await prompt_for(agent, reasoning_effort="none")
    assert (off.endswith("<think></think>"), warnings) == (True, "")
    on, warnings = await prompt_for(agent, reasoning_effort="low")
    assert on.endswith("<think>") and warnings.startswith("reasoning_effort: ")
    explicit = {"reasoning_effort": "none", "chat_template_kwargs": {"enable_thinking": True}}
    assert (await prompt_for(agent, **explicit))[0] == on
    levels = await start_with("{{ messages[0].content }} {{ reasoning_effort }}")
    assert await prompt_for(levels, reasoning_effort="high") == ("Hello high", "")


@pytest.mark.parametrize(("shown", "prompt"), [("", "[Hello][It is "), ("| trim", "[Hello][It is")])
async def test_the_final_message_is_left_open(start_with, shown, prompt):
    cluster = await start_with("{% for m in messages %}[{{ m.content " + shown + " }}]{% endfor %}")
    messages = [*HELLO, {"role": "assistant", "content": "It is "}]
    assert await prompt_for(cluster, messages, continue_final_message=True) == (prompt, "")


async def test_what_a_template_ignores_is_named(single):
    _, warnings = await prompt_for(
        single,
        history(reasoning_content="Hm."),
        tools=TOOLS,
        reasoning_effort="high",
        chat_template_kwargs={"mood": "calm"},
    )
    for text in (
        "tools: the chat template ignores them",
        "--tool-call-parser",
        "messages[].tool_calls: ",
        "messages[].reasoning_content: ",
        "reasoning_effort: ",
        "chat_template_kwargs.mood: ",
    ):
        assert text in warnings


async def test_an_earlier_refusal_or_legacy_call_is_shown_or_named(start_with):
    cluster = await start_with("{% for m in messages %}[{{ m.content }}]{% endfor %}")
    refused = {"role": "assistant", "content": None, "refusal": "No.", "function_call": None}
    assert await prompt_for(cluster, [*HELLO, refused]) == ("[Hello][No.]", "")
    called = [*HELLO, {"role": "assistant", "function_call": {"name": "f", "arguments": "{}"}}]
    assert (await prompt_for(cluster, called))[1].startswith("messages[].function_call: ")
    reader = await start_with("{{ messages[0].content + messages[-1].function_call.name }}")
    assert await prompt_for(reader, called) == ("Hellof", "")


async def test_a_speakers_name_is_shown_or_named(start_with):
    named = [{"role": "user", "content": "Hello", "name": "guest"}]
    deaf = await start_with("{{ messages[0].content }}")
    assert (await prompt_for(deaf, named))[1].startswith("messages[].name: ")
    reader = await start_with("{{ messages[0].name }}: {{ messages[0].content }}")
    assert await prompt_for(reader, named) == ("guest: Hello", "")


async def test_a_call_that_was_cut_off_comes_back_with_a_warning(agent):
    for written, shown, cause in [
        ('{"city": "a long val', {"city": "a long val"}, "cut off"),
        ('{"days": [1, 2], "city": ', {"days": [1, 2]}, "cut off"),
        ('{"days": 1 "city": "Oslo"}', {"arguments": '{"days": 1 "city": "Oslo"}'}, "no JSON"),
        ("[1]", {"arguments": "[1]"}, "no JSON"),
        ('{"a": "\\ud800"}', {"arguments": '{"a": "\\ud800"}'}, "no JSON"),
    ]:
        prompt, warnings = await prompt_for(agent, history(written), tools=TOOLS)
        assert f'"arguments": {json.dumps(shown)}}}</tool_call>' in prompt
        assert warnings.startswith("messages[].tool_calls[].function.arguments: ")
        assert cause in warnings
    for nothing in (" ", "null"):
        prompt, warnings = await prompt_for(agent, history(nothing), tools=TOOLS)
        assert ('"arguments": {}}</tool_call>' in prompt, warnings) == (True, "")


async def test_bad_input_is_refused_by_name(agent):
    arguments = "messages[1].tool_calls[0].function.arguments"
    picture = {"type": "image_url", "image_url": {"url": "data:,"}}
    named = {"type": "function", "function": {"name": "other"}}
    for fields, param, cause in [
        ({"messages": [{"role": "function", "content": ""}]}, "messages", "no function messages"),
        ({"messages": history(7)}, arguments, "string"),
        (
            {"messages": [{"role": "user", "content": [picture]}]},
            "messages[0].content[0].image_url",
            "no placeholder",
        ),
        ({"tools": [{"type": "custom"}]}, "tools[0].type", "function"),
        ({"tools": [{"function": {}}]}, "tools[0].function.name", "string"),
        ({"tools": [{"function": {"name": "a", "strict": 1}}]}, "tools[0].function.strict", "true"),
        ({"tools": TOOLS * 2}, "tools[2].function.name", "twice"),
        ({"tool_choice": "required"}, "tool_choice", "no tools"),
        ({"tool_choice": "any", "tools": TOOLS}, "tool_choice", "must be"),
        ({"tool_choice": named, "tools": TOOLS}, "tool_choice", "'other'"),
        ({"continue_final_message": True}, "continue_final_message", "assistant"),
        ({"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs.messages", "request"),
        ({"reasoning_effort": "heroic"}, "reasoning_effort", "'high'"),
    ]:
        answer = await agent.post(CHAT, {"messages": HELLO, **fields})
        assert (answer.status, answer.error["param"]) == (400, param)
        assert cause in answer.error["message"]
    assert agent.worker.requests == []


async def test_the_template_of_tokenway_up_shows_calls_as_they_are_parsed(start):
    cluster = await start(chat_template=str(DEFAULT_TEMPLATE))
    prompt, warnings = await prompt_for(cluster, history(), tools=TOOLS)
    assert warnings == ""
    assert '\n<tool_call>\n{"name": "forecast", "arguments": {"city": "Tromsø"}}\n</' in prompt
