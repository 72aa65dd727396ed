"""Checks each *.jinja chat template in a folder, by default the current one.

The router's prompt must equal transformers', as text and as ids, and the template's own rendering
of tool calls must parse back to the same calls. It needs Tokenway and transformers in one Python.
"""

import argparse
import sys
from pathlib import Path

from template_check.prompts import compare_prompts
from template_check.round_trip import parse_back
from transformers import AutoTokenizer

from tokenway.hub import DEFAULT_MODEL, locate
from tokenway_pipeline.model.chat_template import ChatTemplate
from tokenway_pipeline.model.formats import ModelFormats
from tokenway_pipeline.model.tokenizer import Tokenizer

LEAST_CONVERSATIONS = 8


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=Path())
    parser.add_argument("--tokenizer", default=DEFAULT_MODEL, help="folder or hub name")
    args = parser.parse_args()
    paths = sorted(args.folder.glob("*.jinja"))
    if not paths:
        parser.error(f"{args.folder} holds no *.jinja file")
    folder = locate(args.tokenizer)
    ours, theirs = Tokenizer.load(folder), AutoTokenizer.from_pretrained(folder)
    failed = False
    for path in paths:
        template = ChatTemplate(path.read_text(), ours.named_tokens)
        formats = ModelFormats.choose(template.source, None, None)
        same, refused, faults = compare_prompts(template, ours, theirs)
        if same < LEAST_CONVERSATIONS:
            faults.append(f"only {same} conversations could be compared")
        parsed, parse_faults = parse_back(template, formats) if formats.tools else (0, [])
        print(
            f"{path.stem:38} {same:2} prompts equal, {refused} refused by both, "
            f"{parsed} turns parsed back as {formats.tools.name if formats.tools else 'nothing'}"
        )
        for fault in faults + parse_faults:
            failed = True
            print("  FAILED:", fault)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
