"""A model that thinks and calls tools, played by the simulator."""

from dataclasses import replace

from tests.support.clusters import CHAT, HELLO, control
from tests.support.replies import add_up_chat
from tokenway.backends.sglang.settings import grammar_features
from tokenway_pipeline.fleet.features import Feature

MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
TEMPLATE = """\
{%- if tools %}Tools: {{ tools | tojson }}\n{% endif %}
{%- for m in messages %}
    {%- if m.role == "function" %}{{ raise_exception("no function messages, please") }}{% endif %}
    {{- "<|im_start|>" + m.role + "\n" }}
    {%- if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}
    {{- m.content }}
    {%- for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}
    {{- "<|im_end|>\n" }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- "<|im_start|>assistant\n" }}
    {%- if enable_thinking is defined %}<think>{{ "</think>" if not enable_thinking }}{% endif %}
{%- endif %}"""
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}
TOOLS = [
    {"type": "function", "function": {"parameters": SCHEMA, "name": "forecast"}},
    {"type": "function", "function": {"name": "forecast_all"}},
]
CALL = '{"name": "forecast", "arguments": {"city": "Tromsø"}}'
TAGGED_CALL = f"<tool_call>\n{CALL}\n</tool_call>"
THINKING = {"chat_template_kwargs": {"enable_thinking": True}}
WARNING = "X-Tokenway-Warning"


def tokenizer_of(cluster):
    [pool] = cluster.router.registry.pools.values()
    return pool.model.tokenizer


def report(cluster, **server_args):
    """As if the workers had reported these settings."""
    features = frozenset({Feature.SGLANG, Feature.CONSTRAINT, *grammar_features(server_args)})
    for member in cluster.router.registry.members:
        member.worker.profile = replace(member.worker.profile, features=features)
    for pool in cluster.router.registry.pools.values():
        pool.set_workers(pool.workers)


def saying(cluster, text, **controls):
    return control(script=tokenizer_of(cluster).encode(text, add_special_tokens=False), **controls)


def last_prompt(cluster):
    ids = cluster.worker.requests[-1].tokenized.input_ids[:]
    return tokenizer_of(cluster).decode(ids, skip_special_tokens=False)


async def prompt_for(cluster, messages=HELLO, **fields):
    """What the worker got, and the warnings."""
    answer = await cluster.post(CHAT, {"messages": messages, **saying(cluster, "a"), **fields})
    assert answer.status == 200, answer.text
    return last_prompt(cluster), answer.headers.get(WARNING, "")


def gist(choice):
    message = choice["message"]
    calls = [tuple(call["function"].values()) for call in message.get("tool_calls", ())]
    return (
        message.get("reasoning_content"),
        message["content"] or "",
        calls,
        choice["finish_reason"],
    )


async def reply_to(cluster, text, **fields):
    """The gist of the reply, which must be the same whole and streamed."""
    body = {"messages": HELLO, **saying(cluster, text), **fields}
    [whole] = (await cluster.whole(CHAT, body))["choices"]
    [streamed] = add_up_chat(await cluster.stream(CHAT, body))
    assert (gist(streamed), streamed["logprobs"]) == (gist(whole), whole["logprobs"])
    return gist(whole)
