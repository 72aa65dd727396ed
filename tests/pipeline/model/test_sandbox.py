"""The sandbox's short ways give what Jinja's own sandbox gives, and allow no more."""

import re

import pytest
from jinja2 import TemplateError
from jinja2.runtime import LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tokenway_pipeline.model.chat_template.sandbox import _ENVIRONMENT, FixedDict, FixedList

NAMES = sorted({*dir(str), *dir(dict), *dir(list), *dir(LoopContext), "a", "_a", "_json"})
FRAME = (
    "{% set ns = namespace(a=text.format, _a=1, items=none) %}"
    "{% for _ in 'a' %}{% set value = read(SUBJECT, name) %}{{ USE }}{% endfor %}"
)


def outcomes(environment, source, mapping, sequence):
    template, found = environment.from_string(source), {}
    for name in NAMES:
        values = {"text": " {0.__class__} a", "map": mapping(a=1, get=2), "list": sequence("a")}
        try:
            text = template.render(values, read=environment.getattr, name=name)
            found[name] = re.sub(r"0x\w+", "", text)
        except Exception as error:
            found[name] = TemplateError if isinstance(error, TemplateError) else type(error)
    return found


@pytest.mark.parametrize("subject", ["text", "map", "list", "ns", "loop"])
def test_every_attribute_is_read_and_called_as_in_jinja(subject):
    for use in "value is defined", "value()", "value('a')", "value(sep='a')":
        source = FRAME.replace("SUBJECT", subject).replace("USE", use)
        expected = outcomes(ImmutableSandboxedEnvironment(), source, dict, list)
        assert outcomes(_ENVIRONMENT, source, dict, list) == expected
        assert outcomes(_ENVIRONMENT, source, FixedDict, FixedList) == expected
