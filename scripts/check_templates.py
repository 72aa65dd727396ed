"""Checks each *.jinja chat template in a folder, by default the current one.

- Each text, call and tool parameter of a request is in the prompt, or is named in a warning.
- Each reply that the router can give, cut off anywhere, is accepted back as history.
- The template's own rendering of tool calls parses back to the same calls.
- Where transformers is installed, the prompt equals transformers', as text and as ids.
"""

import argparse
import sys
from collections import Counter
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from lib.template_check.prompts import compare_prompts
from lib.template_check.properties import check_nothing_lost, check_replies_return
from lib.template_check.round_trip import parse_back
from tokenway.fleet.hub import DEFAULT_MODEL, locate
from tokenway_pipeline.base.errors import FieldError
from tokenway_pipeline.model.chat_template import ChatTemplate
from tokenway_pipeline.model.files import ModelFileError
from tokenway_pipeline.model.formats import ModelFormats
from tokenway_pipeline.model.tokenizer import Tokenizer

NOTHING_LOST = "lose nothing without a warning"
REPLIES_RETURN = "accept each reply back"
ROUND_TRIP = "that write a call have it parsed back"
SAME_PROMPT = "give the same prompts as transformers"
_FAULTS_SHOWN = 3

Outcomes = dict[str, tuple[str, list[str]]]  # for each check, what passed and the faults


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("folder", nargs="?", type=Path, default=Path())
    parser.add_argument("--tokenizer", default=DEFAULT_MODEL, help="folder or hub name")
    args = parser.parse_args()
    paths = sorted(args.folder.glob("*.jinja"))
    if not paths:
        parser.error(f"{args.folder} holds no *.jinja file")
    folder = locate(args.tokenizer)
    tokenizer, reference = Tokenizer.load(folder), _load_reference(folder)
    tried, passed = Counter(), Counter()
    for path in paths:
        try:
            outcomes = _check(path, tokenizer, reference)
        except (ModelFileError, FieldError) as error:
            outcomes = {check: ("", [str(error)]) for check in (NOTHING_LOST, REPLIES_RETURN)}
        print(f"{path.stem}: " + "; ".join(filter(None, (said for said, _ in outcomes.values()))))
        for check, (_, faults) in outcomes.items():
            tried[check] += 1
            passed[check] += not faults
            for fault in faults[:_FAULTS_SHOWN]:
                print("  FAILED:", fault[:400])
    print()
    for check in tried:
        print(f"{passed[check]} of {tried[check]} templates {check}")
    return int(passed != tried)


def _load_reference(folder: Path) -> Any:
    if find_spec("transformers") is None:
        print("transformers is not installed, so the prompts are not compared with its own.\n")
        return None
    from transformers import PreTrainedTokenizerFast

    # `AutoTokenizer` can put a pre-tokenizer of its own in place of the one in the file.
    return PreTrainedTokenizerFast.from_pretrained(folder)


def _check(path: Path, tokenizer: Tokenizer, reference: Any) -> Outcomes:
    template = ChatTemplate(path.read_text(encoding="utf-8-sig"), tokenizer.named_tokens)
    formats = ModelFormats.of(template)
    whole, warned, faults = check_nothing_lost(template)
    outcomes = {NOTHING_LOST: (f"{whole} requests whole, {warned} warned of", faults)}
    accepted, faults = check_replies_return(template, formats)
    outcomes[REPLIES_RETURN] = f"{accepted} replies accepted", faults
    if template.habits.shows_calls and formats.tools:
        parsed, faults = parse_back(template, formats)
        outcomes[ROUND_TRIP] = f"{parsed} turns parsed back as {formats.tools.name}", faults
    elif template.habits.shows_calls:
        outcomes[ROUND_TRIP] = "", ["it writes calls, and no format reads them"]
    if reference:
        same, refused, faults = compare_prompts(template, tokenizer, reference)
        if same <= refused:
            faults.append(f"only {same} conversations could be compared")
        outcomes[SAME_PROMPT] = f"{same} prompts equal", faults
    return outcomes


if __name__ == "__main__":
    sys.exit(main())
