"""Small chat templates, each with one family's way to end a turn, and a model that follows one."""

import json
import re

from tests.support.tiny_model import write_tiny_model
from tokenway_pipeline.model.formats.learning.probes import TAG, Probes

_TOOLS = '{%- if tools %}Tools: {{ tools | tojson }}{{ "\\n" }}{% endif %}'
_LAST_USER = """\
{%- set seen = namespace(user=-1, calls=0, name="") %}
{%- for m in messages %}{% if m.role == "user" %}{% set seen.user = loop.index0 %}{% endif %}
{%- endfor %}"""
_THOUGHT = """\
{%- if m.reasoning_content and loop.index0 > seen.user %}
    {{- "<think>" + m.reasoning_content + "</think>" }}
{%- endif %}"""
_CALLS = """\
{%- for call in m.tool_calls %}
    {{- "<tool_call>\\n" }}{{ call.function | tojson }}{{ "\\n</tool_call>" }}
{%- endfor %}"""

TEMPLATES = {
    # A line break follows the stop token, and earlier reasoning is dropped.
    "newline": _TOOLS
    + _LAST_USER
    + '{%- for m in messages %}{{ "<|im_start|>" + m.role + "\\n" }}'
    + _THOUGHT
    + "{{- m.content }}"
    + _CALLS
    + '{{- "<|im_end|>\\n" }}{% endfor %}'
    + '{%- if add_generation_prompt %}{{ "<|im_start|>assistant\\n" }}{% endif %}',
    # Nothing closes a turn: the model stops on the token that opens the next message.
    "opener": _TOOLS
    + _LAST_USER
    + '{%- for m in messages %}{{ "<|observation|>" if m.role == "tool" else "<|%s|>" % m.role }}'
    + _THOUGHT
    + "{{- m.content }}"
    + _CALLS
    + "{%- endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}",
    # The last turn ends with another token than earlier ones, a result is named after its call,
    # an answer has a wrapper, and each turn has one call.
    "two-endings": _TOOLS
    + _LAST_USER
    + """\
{%- for m in messages %}
    {{- "<|im_start|>" + (seen.name if m.role == "tool" else m.role) + "\n" }}
    {%- if m.tool_calls %}
        {%- set seen.name = m.tool_calls[0].function.name %}
        {{- "<tool_call>\n" }}{{ m.tool_calls[0].function | tojson }}{{ "\n</tool_call><|call|>" }}
    {%- elif m.role == "assistant" %}
        {{- "<answer>" + m.content + "</answer>" }}
        {{- "<|return|>" if loop.last and not add_generation_prompt else "<|end|>" }}
    {%- else %}{{ m.content + "<|end|>" }}{% endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ "<|im_start|>assistant\n" }}{% endif %}""",
    # Results are numbered through the whole chat, and all instructions go to the top.
    "counting": _TOOLS
    + _LAST_USER
    + '{%- for m in messages if m.role == "system" %}{{ m.content }}{% endfor %}'
    + '{%- for m in messages if m.role != "system" %}{{ "<|im_start|>" + m.role + "\\n" }}'
    + '{%- if m.role == "tool" %}{% set seen.calls = seen.calls + 1 %}#{{ seen.calls }} {% endif %}'
    + "{{- m.content }}"
    + _CALLS
    + "<|im_end|>{% endfor %}"
    + '{%- if add_generation_prompt %}{{ "<|im_start|>assistant\\n" }}{% endif %}',
}

# A template does not say which tokens stop its model. By a sign in its source: the token that
# ends an answer, and the one that ends calls.
_STOPS = {
    "<|observation|>": ("<|user|>", "<|observation|>"),
    "<|return|>": ("<|return|>", "<|call|>"),
    "<turn|>": ("<turn|>", "<|tool_response>"),
    **{
        token: (token, token)
        for token in (
            "<|eot_id|>",
            "[e~[",
            "<｜end▁of▁sentence｜>",
            "<|END_OF_TURN_TOKEN|>",
            "<seed:eos>",
        )
    },
}
_MARKER = re.compile(r"<[|｜].*|.*[|｜]>|<seed:.*|\[/?[A-Z_]+\]")


def stops_of(source):
    return next((stops for sign, stops in _STOPS.items() if sign in source), ("<|im_end|>",) * 2)


def write_model(folder, source, **options):
    """The template's markers become special tokens."""
    markers = {*filter(_MARKER.fullmatch, TAG.findall(source)), *stops_of(source)}
    markers = sorted(
        m for m in markers - {"<|im_start|>", "<|im_end|>"} if not set(m) & set("%'\"")
    )
    write_tiny_model(folder, template=source, extra_special=markers, **options)
    vocab = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    config = json.loads((folder / "config.json").read_text())
    config |= {
        "eos_token_id": [vocab[s] for s in stops_of(source)],
        "max_position_embeddings": 10**5,
    }
    (folder / "config.json").write_text(json.dumps(config))
    return folder


class Actor:
    """Makes the ids of a turn as the template writes one, which is how its model would."""

    def __init__(self, model):
        self.tokenizer = model.tokenizer
        self.stops = stops_of(model.chat_template.source)
        self._probes = Probes(model.chat_template, self.stops)

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def decode(self, ids):
        return self.tokenizer.decode(ids, skip_special_tokens=False)

    def text(self, calls, thought, answer):
        tries = ((calls, thought), (calls[:1], thought), (calls[:1], ""))
        return next(filter(None, (self._probes.turn(*one, answer) for one in tries))).output

    def misspell(self, text, chance):
        """The same text in ids that the tokenizer would not choose."""
        ids = []
        for token in self.encode(text):
            piece = self.tokenizer.piece(token)
            splits = piece.strip().isalpha() and chance.random() < 0.5
            ids += [i for byte in piece for i in self.encode(chr(byte))] if splits else [token]
        return ids
