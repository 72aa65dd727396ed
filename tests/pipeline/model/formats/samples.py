"""The same two calls in every format."""

import re

CALLS = [("forecast", {"city": "Tromsø", "days": 3, "hours": [6, 18]}), ("forecast_all", {})]
_JSON = '{"city": "Tromsø", "days": 3, "hours": [6, 18]}'
_FIRST = f'{{"name": "forecast", "arguments": {_JSON}}}'
_SECOND = '{"name": "forecast_all", "arguments": {}}'
_PYTHON = "[forecast(city='Tromsø', days=3, hours=[6, 18]), forecast_all()]"
_GLM = (
    "<tool_call>forecast\n<arg_key>city</arg_key>\n<arg_value>Tromsø</arg_value>\n"
    "<arg_key>days</arg_key>\n<arg_value>3</arg_value>\n"
    "<arg_key>hours</arg_key>\n<arg_value>[6, 18]</arg_value>\n</tool_call>\n"
    "<tool_call>forecast_all\n</tool_call>"
)
_M3 = (
    '<tool_call>\n<invoke name="forecast"><city>Tromsø</city><days>3</days>'
    "<hours><item>6</item><item>18</item></hours></invoke>\n"
    '<invoke name="forecast_all"></invoke>\n</tool_call>'
).replace("<", "]<]minimax[>[<")

# These are calls only at the start of an answer.
LEADING_SAMPLES = [
    ("llama3", f"{_FIRST}; {_SECOND}".replace('"arguments"', '"parameters"')),
    ("json", f"[{_FIRST}, {_SECOND}]"),
    ("json", f"{_FIRST}\n{_SECOND}"),
]

MARKED_SAMPLES = [
    ("qwen", f"<tool_call>\n{_FIRST}\n</tool_call>\n<tool_call>\n{_SECOND}\n</tool_call>"),
    (
        "qwen3_coder",
        "<tool_call>\n<function=forecast>\n<parameter=city>\nTromsø\n</parameter>\n"
        "<parameter=days>\n3\n</parameter>\n<parameter=hours>\n[6, 18]\n</parameter>\n"
        "</function>\n</tool_call>\n<tool_call>\n<function=forecast_all>\n</function>\n</tool_call>",
    ),
    ("llama3", f"<|python_tag|>{_FIRST};{_SECOND}"),
    ("pythonic", _PYTHON),
    ("pythonic", f"<|python_start|>{_PYTHON}<|python_end|>"),
    ("mistral", f"[TOOL_CALLS][{_FIRST}, {_SECOND}]"),
    ("mistral", f'[TOOL_CALLS] [{_FIRST[:-1]}, "id": "a1b2c3d4e"}}, {_SECOND}]'),
    ("mistral", f"[TOOL_CALLS]forecast[ARGS]{_JSON}[TOOL_CALLS]forecast_all[ARGS]{{}}"),
    (
        "deepseekv3",
        "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>forecast\n"
        f"```json\n{_JSON}\n```<｜tool▁call▁end｜>\n"
        "<｜tool▁call▁begin｜>function<｜tool▁sep｜>forecast_all\n"
        "```json\n{}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    ),
    (
        "deepseekv31",
        f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>forecast<｜tool▁sep｜>{_JSON}"
        "<｜tool▁call▁end｜><｜tool▁call▁begin｜>forecast_all<｜tool▁sep｜>{}"
        "<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    ),
    (
        "deepseekv32",
        '<｜DSML｜function_calls>\n<｜DSML｜invoke name="forecast">\n'
        '<｜DSML｜parameter name="city" string="true">Tromsø</｜DSML｜parameter>\n'
        '<｜DSML｜parameter name="days" string="false">3</｜DSML｜parameter>\n'
        '<｜DSML｜parameter name="hours" string="false">[6, 18]</｜DSML｜parameter>\n'
        '</｜DSML｜invoke>\n<｜DSML｜invoke name="forecast_all">\n{}\n</｜DSML｜invoke>\n'
        "</｜DSML｜function_calls>",
    ),
    ("glm", _GLM),
    ("glm47", _GLM.replace("\n", "")),
    (
        "kimi_k2",
        "<|tool_calls_section_begin|><|tool_call_begin|>functions.forecast:0"
        f"<|tool_call_argument_begin|>{_JSON}<|tool_call_end|><|tool_call_begin|>forecast_all:1"
        "<|tool_call_argument_begin|>{}<|tool_call_end|><|tool_calls_section_end|>",
    ),
    (
        "minimax-m2",
        '<minimax:tool_call>\n<invoke name="forecast">\n<parameter name="city">Tromsø</parameter>\n'
        '<parameter name="days">3</parameter>\n<parameter name="hours">[6, 18]</parameter>\n'
        '</invoke>\n<invoke name="forecast_all">\n</invoke>\n</minimax:tool_call>',
    ),
    ("minimax-m3", _M3),
    (
        "gemma4",
        '<|tool_call>call:forecast{city:<|"|>Tromsø<|"|>,days:3,hours:[6,18]}<tool_call|>'
        "<|tool_call>call:forecast_all{}<tool_call|>",
    ),
]

HARMONY_SAMPLE = (
    "gpt-oss",
    f"<|channel|>commentary to=functions.forecast <|constrain|>json<|message|>{_JSON}<|call|>"
    "<|start|>assistant to=functions.forecast_all<|channel|>commentary json<|message|>{}",
)

SAMPLES = [*LEADING_SAMPLES, *MARKED_SAMPLES, HARMONY_SAMPLE]

_OF = dict(SAMPLES)
_DSML4 = _OF["deepseekv32"].replace("function_calls", "tool_calls")
_UNPADDED = re.sub(r"(<parameter=\w+>)\n(.*)\n", r"\1\2", _OF["qwen3_coder"])
# These differ from one of the above in little but their markers.
VARIANT_SAMPLES = [
    ("deepseekv4", _DSML4),
    ("deepseekv41", _DSML4.replace("tool_calls", "calls").replace("DSML｜", "DSML｜ ")),
    ("gigachat35", _DSML4.replace("DSML", "GCML")),
    ("mimo", _UNPADDED),
    ("seed_oss", _UNPADDED.replace("tool_call", "seed:tool_call")),
    ("lfm2", f"<|tool_call_start|>{_PYTHON}<|tool_call_end|>"),
    ("dots", _OF["minimax-m2"].replace("minimax:tool_call", "dots_function_call")),
    ("longcat", _OF["qwen"].replace("tool_call", "longcat_tool_call")),
    ("granite", f"<|tool_call|>[{_FIRST}, {_SECOND}]"),
    ("jamba", f"<tool_calls>[\n{_FIRST},\n{_SECOND}\n]</tool_calls>"),
    (
        "internlm",
        "".join(f"<|action_start|> <|plugin|>\n{c}<|action_end|>" for c in (_FIRST, _SECOND)),
    ),
]
