"""The examples in the README and the manual."""

import re
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
FENCED = re.compile(r"^ *```(\S*)\n(.*?)^ *```$", re.DOTALL | re.MULTILINE)

_SHELLS = {"sh", "bash"}
_NOT_EXAMPLES = {"", "text"}  # Diagrams, formulas and sample output
# It goes on over a line's end inside quotes, or after a backslash.
_COMMAND = re.compile(r"""(?:'[^']*'|"[^"]*"|\\\n|(?<!\S)#.*|[^\n'"])+""")


@dataclass(frozen=True)
class Example:
    """One command of a shell block, or the whole of a block in another language."""

    page: str
    is_command: bool
    text: str

    def __str__(self):
        return f"{self.page}: {' '.join(self.text.split())[:70]}"


def examples_in(page):
    for language, text in FENCED.findall(page.read_text()):
        if language in _SHELLS:
            commands = [c.replace("\\\n", "").strip() for c in _COMMAND.findall(text)]
            yield from (Example(page.name, True, c) for c in commands if c and c[0] != "#")
        elif language not in _NOT_EXAMPLES:
            yield Example(page.name, False, text)


EXAMPLES = [found for page in PAGES for found in examples_in(page)]


def find_example(page, words):
    found = [e for e in EXAMPLES if e.page == page and words in e.text]
    assert len(found) == 1, f"{len(found)} examples in {page} have {words!r}"
    return found[0]


def example(page, words):
    """The text of the page's one example with these words, for a test that runs it.

    Give both as literals: tests/docs/test_examples.py looks for these calls.
    """
    return find_example(page, words).text
