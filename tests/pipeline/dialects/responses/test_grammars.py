"""llguidance reads each grammar as it is, and judges the same texts as our pattern for it."""

import json
import random
import re

import pytest
from llguidance import LLMatcher, LLTokenizer

from tests.support.tiny_model import EOS_ID
from tokenway_pipeline.dialects.responses.grammars import UnenforceableError, escaped_pattern

EDITS = r"""
start: "<<" LF edit+ ">>" LF?  // one or more
?edit: add
     | "drop "i NAME~1..2 LF -> removal
add: "add " /(.+)/ LF [("+" | "-") /[^\r\n]*/ LF]
NAME: "a".."c" | "\"" | "\\"
%import common.LF
"""
GRAMMARS = [
    ("lark", EDITS, '<<\nadd é "x"\n+a\\b\t😀\nDROP a"\n>>'),
    ("lark", 'start: N ("," N)*\n%import common.SIGNED_NUMBER -> N', "-1.5e3,20,.5"),
    ("regex", r"^[α-γ\x41]{2,3}?(?P<x>\"|\\n|\n)[\s\S]+$", 'βA"\n\\/'),
    ("regex", r"[^é-ü\]]\.\dø|a/b", "😀.1ø"),
]


@pytest.mark.parametrize(("syntax", "definition", "text"), GRAMMARS)
def test_the_pattern_takes_what_the_grammar_takes(tiny_model, tokenizer, syntax, definition, text):
    vocabulary = LLTokenizer((tiny_model / "tokenizer.json").read_text(), eos_token=EOS_ID)

    def judge(grammar):
        fresh = LLMatcher(vocabulary, grammar, log_level=0)
        assert not fresh.is_error(), fresh.get_error()

        def accepts(text):
            matcher = fresh.deep_copy()
            ids = tokenizer.encode(text, add_special_tokens=False)
            return matcher.consume_tokens(ids) and matcher.is_accepting()

        return accepts

    original = judge(definition if syntax == "lark" else LLMatcher.grammar_from_regex(definition))
    ours = judge(LLMatcher.grammar_from_regex(escaped_pattern(syntax, definition)))
    chance, verdicts = random.Random(0), set()
    for _ in range(200):
        at = chance.randrange(len(text) + 1)
        new = chance.choice(["", *text, *'é]δ"\\\n'])
        variant = text[:at] + new + text[at + chance.randint(0, 1) :]
        verdicts.add(verdict := original(variant))
        assert ours(json.dumps(variant, ensure_ascii=False)[1:-1]) == verdict, variant
    assert verdicts == {True, False}


@pytest.mark.parametrize(
    ("syntax", "definition", "cause"),
    [
        ("lark", 'start: "(" start ")" | "x"', "rule start is recursive"),
        ("lark", 'start: "x"\n%ignore " "', "uses %ignore"),
        ("lark", "start: other", "does not define other"),
        ("lark", 'start: ("x"', "syntax"),
        (
            "lark",
            "".join(f"r{n}: r{n + 1} r{n + 1}\n" for n in range(40)) + 'r40: "x"\nstart: r0',
            "too large",
        ),
        ("regex", r"\p{L}+", r"uses \p{L}"),
        ("regex", "a(?=b)", "uses (?=b)"),
        ("regex", "[[:alpha:]]", "uses [[:alpha"),
        ("regex", "[z-a]", "syntax"),
        ("regex", "[a-z]" * 501, "over 500 sets"),
    ],
)
def test_the_rest_is_named(syntax, definition, cause):
    with pytest.raises(UnenforceableError, match=re.escape(cause)):
        escaped_pattern(syntax, definition)
