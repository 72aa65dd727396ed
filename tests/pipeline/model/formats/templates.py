"""Small chat templates with markers that no model has, and a turn as each one's model writes it."""

from dataclasses import dataclass

from tokenway_pipeline.model.chat_template import ChatTemplate
from tokenway_pipeline.model.formats import ModelFormats

HEADER = "<who>assistant\n"
_FRAME = """\
{%- if tools %}Tools: {{ tools | tojson }}{% endif %}
{%- for m in messages %}
    {{- "<who>" + m.role + "\\n" }}
    {%- if m.reasoning_content %}THOUGHT{% endif %}
    {%- if m.role == "assistant" and m.content %}ANSWER{% else %}{{ m.content }}{% endif %}
    {%- for c in m.tool_calls %}
        {%- set name, args = c.function.name, c.function.arguments %}
        {%- if loop.first %}START{% else %}SEPARATOR{% endif %}CALL
        {%- if loop.last %}END{% endif %}
    {%- endfor %}
    {{- "<|im_end|>" }}
{%- endfor %}
{%- if add_generation_prompt %}{{ "<who>assistant\\n" }}PROMPT{% endif %}"""
_JSON = '{"city": "Tromsø", "days": 3, "hours": [6, 18]}'
_TEXT = "{{ v if v is string else v | tojson }}"


def each_argument(text, separator=""):
    between = f"{{% if not loop.last %}}{separator}{{% endif %}}"
    return "{% for k, v in args.items() %}" + text + between + "{% endfor %}"


@dataclass(frozen=True)
class Family:
    call: str = "<act>{{ c.function | tojson }}</act>"
    written: str = ""  # the two calls of `samples.CALLS`
    start: str = ""
    separator: str = ""
    end: str = ""
    thought: str = "<muse>{{ m.reasoning_content }}</muse>"
    answer: str = "{{ m.content }}"
    prompt: str = ""

    @property
    def source(self):
        source = _FRAME
        for part in ("thought", "answer", "start", "separator", "end", "call", "prompt"):
            # Jinja drops a line break after a tag.
            source = source.replace(part.upper(), getattr(self, part).replace("\n", '{{ "\\n" }}'))
        return source

    def formats(self, tools=None, reasoning=None):
        return ModelFormats.of(ChatTemplate(self.source, {}), tools, reasoning)


FAMILIES = {
    "json in tags": Family(
        written=f'<act>{{"name": "forecast", "arguments": {_JSON}}}</act>'
        '<act>{"name": "forecast_all", "arguments": {}}</act>'
    ),
    "numbered list": Family(
        '{"n": "{{ loop.index0 }}", "tool": "{{ name }}", "input": {{ args | tojson }}}',
        f'<|ACT|>[\n{{"n": "0", "tool": "forecast", "input": {_JSON}}},\n'
        '{"n": "1", "tool": "forecast_all", "input": {}}\n]<|DONE|>',
        start="<|ACT|>[\n",
        separator=",\n",
        end="\n]<|DONE|>",
    ),
    "name as key": Family(
        '{"{{ name }}": {{ args | tojson }}}',
        f'[ACT][{{"forecast": {_JSON}}}, {{"forecast_all": {{}}}}][/ACT]',
        start="[ACT][",
        separator=", ",
        end="][/ACT]",
    ),
    "id before name": Family(
        "<|id|>{{ c.id }}<|name|>{{ name }}<|with|>{{ args | tojson }}<|over|>",
        f"<|id|>a1b2c3d4e<|name|>forecast<|with|>{_JSON}<|over|>"
        "<|id|>f5g6h7i8j<|name|>forecast_all<|with|>{}<|over|>",
    ),
    "no tags": Family(
        "§call§{{ name }} {{ args | tojson }}§end§",
        f"§call§forecast {_JSON}§end§§call§forecast_all {{}}§end§",
    ),
    # The signs of Qwen3-Coder are here too, but its wrapper is not.
    "wrapped functions": Family(
        "<my:call>\n<function={{ name }}>\n"
        + each_argument("<parameter={{ k }}>{{ v }}</parameter>\n")
        + "</function>\n</my:call>",
        "<my:call>\n<function=forecast>\n<parameter=city>Tromsø</parameter>\n"
        "<parameter=days>3</parameter>\n<parameter=hours>[6, 18]</parameter>\n</function>\n"
        "</my:call>\n<my:call>\n<function=forecast_all>\n</function>\n</my:call>",
        separator="\n",
    ),
    "keys and values": Family(
        "<do>{{ name }}" + each_argument("<k>{{ k }}</k><v>" + _TEXT + "</v>") + "</do>",
        "<do>forecast<k>city</k><v>Tromsø</v><k>days</k><v>3</v><k>hours</k><v>[6, 18]</v></do>"
        "<do>forecast_all</do>",
    ),
    "stated types": Family(
        '<run tool="{{ name }}">'
        + each_argument(
            '<set key="{{ k }}" as="{{ "text" if v is string else "json" }}">' + _TEXT + "</set>"
        )
        + "</run>",
        '<runs><run tool="forecast"><set key="city" as="text">Tromsø</set>'
        '<set key="days" as="json">3</set><set key="hours" as="json">[6, 18]</set></run>'
        '<run tool="forecast_all"></run></runs>',
        start="<runs>",
        end="</runs>",
    ),
    "elements": Family(
        '¶<run tool="{{ name }}">'
        + each_argument(
            "¶<{{ k }}>{% if v is iterable and v is not string %}"
            "{% for i in v %}¶<item>{{ i }}¶</item>{% endfor %}"
            "{% else %}{{ v }}{% endif %}¶</{{ k }}>"
        )
        + "¶</run>",
        '¶<run tool="forecast">¶<city>Tromsø¶</city>¶<days>3¶</days>¶<hours>¶<item>6¶</item>'
        '¶<item>18¶</item>¶</hours>¶</run>¶<run tool="forecast_all">¶</run>',
    ),
    "python": Family(
        "{{ name }}(" + each_argument("{{ k }}={{ v | tojson }}", ", ") + ")",
        '<|py|>[forecast(city="Tromsø", days=3, hours=[6, 18]), forecast_all()]<|yp|>',
        start="<|py|>[",
        separator=", ",
        end="]<|yp|>",
    ),
    "own quotes": Family(
        '<go>use:{{ name }}{{ "{" }}'
        + each_argument("{{ k }}:{{ '<q>' + v + '<q>' if v is string else v | tojson }}", ",")
        + "}</go>",
        "<go>use:forecast{city:<q>Tromsø<q>,days:3,hours:[6,18]}</go><go>use:forecast_all{}</go>",
    ),
}
