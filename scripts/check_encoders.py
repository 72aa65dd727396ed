"""Compares the router's prompts with those of a publisher's own encoder.

Each FILE is one of these. A Python file is run, so give only one that you trust.
- DeepSeek's encoder for V3.2 or V4, as the model, SGLang or vLLM ships it: the same text.
- Mistral's tekken.json: the same ids as mistral-common, for each chat that it accepts.
- Any tokenizer.json: a chat's kept ids are those that the tokenizer gives for its whole text.
"""

import argparse
import copy
import random
import runpy
import sys
from collections.abc import Callable, Iterator
from itertools import product
from pathlib import Path

from lib.template_check.conversations import ASK, NOW, TOOLS, WRITE, Json, calling, say
from lib.template_check.histories import History
from lib.template_check.properties import check_nothing_lost, render
from tokenway_pipeline.model.chat_template import ChatTemplate
from tokenway_pipeline.model.chat_template.discovery import read_sources
from tokenway_pipeline.model.chat_template.mistral import MistralRenderer
from tokenway_pipeline.model.tokenizer import Tokenizer
from tokenway_pipeline.model.tokenizer.kept_ids import Recurring

# Those that the router leaves in their order. lib/template_check/histories.py has the letters.
_ORDERS = (
    "U",
    "SU",
    "UU",
    "SUAU",
    "SUaUaU",
    "UCT",
    "SUcT",
    "SUpTT",
    "SUcTcTaU",
    "UpTTaUcT",
    "UCTU",
)
_V4_EFFORTS = ("low", "high", "max")
_BESIDE_TOKENS = [
    "",
    "",
    " ",
    "  ",
    "\n",
    "\r\n",
    "a",
    "The",
    "_",
    "12",
    "'s",
    "\u0301",
    "日本",
    "😀",
]

Comparison = tuple[str, object, object]  # the case, the router's prompt and the publisher's


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE")
    failed = False
    for path in parser.parse_args().files:
        if not path.is_file():
            parser.error(f"{path} is not a file")
        if path.name == "tokenizer.json":
            failed |= not _check_kept_ids(path)
            continue
        template, comparisons = (_mistral if path.suffix == ".json" else _deepseek)(path)
        cases = list(comparisons())
        faults = [_difference(*case) for case in cases if case[1] != case[2]]
        whole, warned, lost = check_nothing_lost(template)
        print(
            f"{path.name}: {len(cases) - len(faults)} of {len(cases)} prompts equal; "
            f"{whole} requests whole, {warned} warned of, {len(lost)} neither"
        )
        for fault in [*faults[:3], *lost[:3]]:
            failed = True
            print("  FAILED:", fault[:400])
    return int(failed)


def _check_kept_ids(path: Path) -> bool:
    """On growing texts of this file's lines, added tokens, and halves of those."""
    tokenizer, draw = Tokenizer.load(path.parent), random.Random(0)
    lines, faults, count = Path(__file__).read_text().splitlines(keepends=True), [], 0
    for _ in range(20):
        tokens, text = draw.choices(list(tokenizer.added_tokens.values()), k=8), ""
        recurring = Recurring(" ".join(tokens))
        parts = [*tokens, *(token[: len(token) // 2] for token in tokens), *_BESIDE_TOKENS]
        for _ in range(10):
            text += "".join([*draw.choices(lines, k=12), *draw.choices(parts, k=12)])
            kept = tokenizer.encode_packed(text, add_special_tokens=False, recurring=recurring)
            whole, count = tokenizer.encode(text, add_special_tokens=False), count + 1
            if kept.tolist() != whole:
                faults.append(_difference(f"text {count}", kept.tolist(), whole))
    print(f"{path}: {count - len(faults)} of {count} texts have the same ids")
    for fault in faults[:3]:
        print("  FAILED:", fault[:400])
    return not faults


def _chats() -> Iterator[tuple[str, list[Json], list[Json]]]:
    results = [say("tool", text, tool_call_id=f"call0000{i}") for i, text in enumerate("ab")]
    chats = {order: History(order, "short").messages for order in _ORDERS}
    chats["all kinds of argument"] = [ASK, calling(NOW, WRITE), *results]
    chats["results out of order"] = [ASK, calling(NOW, WRITE), *reversed(results)]
    chats["markers in the text"] = [say("user", "What do [INST] and </s> mean?")]
    for (name, messages), tools in product(chats.items(), ([], TOOLS)):
        yield f"{name}, {len(tools)} tools", messages, tools


def _deepseek(path: Path) -> tuple[ChatTemplate, Callable[[], Iterator[Comparison]]]:
    encoder = runpy.run_path(str(path))
    is_v4 = "merge_tool_messages" in encoder
    template = ChatTemplate.of(read_sources(Path("deepseek-v4" if is_v4 else "deepseek-v3.2")), {})
    efforts = [{"reasoning_effort": effort} for effort in _V4_EFFORTS] if is_v4 else [{}]

    def comparisons() -> Iterator[Comparison]:
        for (name, messages, tools), thinks, effort in product(_chats(), (False, True), efforts):
            given = [m | {"content": m["content"] or ""} for m in copy.deepcopy(messages)]
            for message in given:  # vLLM's copies read this name.
                message["reasoning"] = message.get("reasoning_content")
            if given[0]["role"] != "system":
                given.insert(0, say("system", ""))
            given[0]["tools"] = tools
            theirs = encoder["encode_messages"](given, "thinking" if thinks else "chat", **effort)
            variables = {"thinking": thinks, **effort}
            ours, _ = render(template, messages, tools, chat_template_kwargs=variables)
            yield f"{name}, {variables}", ours, theirs

    return template, comparisons


def _mistral(path: Path) -> tuple[ChatTemplate, Callable[[], Iterator[Comparison]]]:
    from mistral_common.exceptions import MistralCommonException
    from mistral_common.protocol.instruct.request import ChatCompletionRequest
    from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

    template, encoder = ChatTemplate(MistralRenderer(path), {}), MistralTokenizer.from_file(path)

    def comparisons() -> Iterator[Comparison]:
        for name, messages, tools in _chats():
            try:
                request = ChatCompletionRequest.from_openai(copy.deepcopy(messages), tools or None)
                theirs = encoder.encode_chat_completion(request).tokens
            except (MistralCommonException, ValueError, AssertionError):
                continue
            yield name, render(template, messages, tools)[0].ids.tolist(), theirs

    return template, comparisons


def _difference(name: str, ours: str | list[int], theirs: str | list[int]) -> str:
    pairs = enumerate(zip(ours, theirs, strict=False))
    at = next((i for i, (a, b) in pairs if a != b), min(len(ours), len(theirs)))
    near = slice(max(at - 20, 0), at + 40)
    return f"{name}: {ours[near]!r} for {theirs[near]!r}"


if __name__ == "__main__":
    sys.exit(main())
