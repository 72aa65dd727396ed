"""The official client runs a tool loop against `tokenway up` and the real model."""

import json
import shlex
import subprocess
from typing import Literal

import openai
import pydantic
import pytest

from tests.support.docs import example
from tests.support.processes import free_port, tokenway, wait_until_ready
from tests.support.tools import program
from tokenway.cli.up import DEFAULT_TEMPLATE
from tokenway.fleet.hub import DEFAULT_MODEL, locate
from tokenway_pipeline.model.chat_template import ChatTemplate

pytestmark = pytest.mark.timeout(600)


class Weather(pydantic.BaseModel):
    city: Literal["Oslo", "Rome"]


class Report(pydantic.BaseModel):
    sky: Literal["snow", "sun"]


@pytest.fixture(scope="module")
def client():
    port = free_port()
    with tokenway("up", "--port", port, "--prometheus-port", 0, stdout=subprocess.DEVNULL) as up:
        wait_until_ready(f"http://127.0.0.1:{port}", up, seconds=500)
        with openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="-") as client:
            yield client


def test_parse_and_stream_run_a_two_turn_loop(client):
    tools = [openai.pydantic_function_tool(Weather, name="weather")]
    messages = [{"role": "user", "content": "What is the weather in Oslo?"}]
    asked = {"model": "any", "messages": messages, "tools": tools, "temperature": 0}
    asked["max_tokens"] = 60

    demand = {"tool_choice": "required", "parallel_tool_calls": False}
    with client.chat.completions.stream(**asked, **demand) as stream:
        kinds = [event.type for event in stream]
        [first] = stream.get_final_completion().choices
    [call] = first.message.tool_calls
    assert (first.finish_reason, call.function.parsed_arguments.city) == ("tool_calls", "Oslo")
    assert kinds.count("tool_calls.function.arguments.delta") > 2

    messages += [first.message, {"role": "tool", "tool_call_id": call.id, "content": "snow"}]
    second = client.chat.completions.parse(**asked, response_format=Report, tool_choice="none")
    assert second.choices[0].message.parsed == Report(sky="snow")

    sent = json.loads(json.dumps(messages, default=lambda message: message.model_dump()))
    ids = client.post("/tokenize", body={"messages": sent}, cast_to=object)["tokens"]
    prompt = client.post("/detokenize", body={"tokens": ids}, cast_to=object)["text"]
    assert len(ids) == second.usage.prompt_tokens
    assert '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>' in prompt
    assert "The tool returned: snow" in prompt


def test_a_custom_tools_grammar_holds_and_its_response_is_continued(client):
    definition = 'start: "city: " QUOTED "\\n"\nQUOTED: /"(Oslo|Rome)"/'
    grammar = {"type": "grammar", "syntax": "lark", "definition": definition}
    asked = {"temperature": 0, "max_output_tokens": 60}
    first = client.responses.create(
        input="What is the weather in Oslo?",
        tools=[{"type": "custom", "name": "weather", "format": grammar}],
        tool_choice={"type": "custom", "name": "weather"},
        **asked,
    )
    [call] = first.output
    assert (call.type, call.input) == ("custom_tool_call", 'city: "Oslo"\n')

    result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "snow"}
    second = client.responses.parse(
        input=[result], previous_response_id=first.id, text_format=Report, **asked
    )
    assert second.output_parsed == Report(sky="snow")


def test_the_documented_curl_gets_its_call(client):
    _, address, *flags = shlex.split(example("chat.md", "tool_choice"))
    url = f"http://127.0.0.1:{client.base_url.port}/{address.partition('/')[2]}"
    reply = json.loads(subprocess.check_output([program("curl"), "--silent", url, *flags]))
    [call] = reply["choices"][0]["message"]["tool_calls"]
    assert json.loads(call["function"]["arguments"]) == {"city": "Oslo"}


def test_plain_chats_render_as_with_the_models_own_template():
    original = ChatTemplate.find(locate(DEFAULT_MODEL), {})
    ours = ChatTemplate(DEFAULT_TEMPLATE.read_text(), {})
    for roles in ("user", "system", "system user", "user assistant user", "user system assistant"):
        messages = [{"role": role, "content": f" {role} é\n"} for role in roles.split()]
        for variables in ({}, {"add_generation_prompt": False}):
            assert ours.render(messages, None, variables) == original.render(
                messages, None, variables
            )
