#!/usr/bin/env python3
"""Fails on any request field of SGLang, vLLM or the vendors' SDKs that the router has not classed.

It reads their source and imports none of it, so an unpacked wheel will do. Given both engines, it
also fails on a field that the router would relay to the one that does not read it.
"""

import argparse
import ast
import sys
from collections import Counter
from collections.abc import Iterator
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from tokenway_pipeline.dialects.anthropic import schemas as anthropic
from tokenway_pipeline.dialects.openai.embeddings import EmbeddingRequest
from tokenway_pipeline.dialects.openai.schemas import (
    ChatRequest,
    CompletionRequest,
    StreamOptions,
    StructuredOutputs,
)
from tokenway_pipeline.dialects.responses.request import ResponsesRequest
from tokenway_pipeline.dialects.sglang.schemas import GenerateRequest, SamplingParams
from tokenway_pipeline.dialects.sglang.tokenize import (
    DetokenizeRequest,
    TokenizeChatRequest,
    TokenizeTextRequest,
)
from tokenway_pipeline.fleet.features import Feature
from tokenway_pipeline.preparation.schemas import Body

SCHEMAS: dict[str, tuple[type[Body], ...]] = {
    "generate": (GenerateRequest,),
    "sampling_params": (SamplingParams,),
    "chat": (ChatRequest,),
    "completions": (CompletionRequest,),
    "stream_options": (StreamOptions,),
    "structured_outputs": (StructuredOutputs,),
    "embeddings": (EmbeddingRequest,),
    "tokenize": (TokenizeChatRequest, TokenizeTextRequest),
    "detokenize": (DetokenizeRequest,),
    "responses": (ResponsesRequest,),
    "messages": (anthropic.MessagesRequest,),
    "count_tokens": (anthropic.CountTokensRequest,),
}
# The objects inside those two, with the SDK's names for them. A type not listed here is refused.
_ANTHROPIC_PARTS: dict[type[Body], tuple[str, ...]] = {
    anthropic.Turn: ("user_message", "assistant_message", "system_message"),
    anthropic.TextBlock: ("text_block",),
    anthropic.ImageBlock: ("image_block",),
    anthropic.DocumentBlock: ("request_document_block",),
    anthropic.SearchResultBlock: ("search_result_block",),
    anthropic.ThinkingBlock: ("thinking_block",),
    anthropic.ToolUseBlock: ("tool_use_block",),
    anthropic.ToolResultBlock: ("tool_result_block",),
    anthropic.ToolReferenceBlock: ("tool_reference_block",),
    anthropic.CustomTool: ("tool",),
    anthropic.ToolChoice: ("tool_choice_auto", "tool_choice_any", "tool_choice_tool"),
    anthropic.ThinkingConfig: ("thinking_config_enabled", "thinking_config_adaptive"),
    anthropic.OutputConfig: ("output_config",),
    anthropic.TurnOutputConfig: ("system_message_output_config",),
    anthropic.ContextManagement: ("context_management_config",),
}
SCHEMAS |= {name: (schema,) for schema, names in _ANTHROPIC_PARTS.items() for name in names}
_SGLANG = "srt/entrypoints/openai/protocol.py"
_VLLM_TOKENS = "entrypoints/serve/tokenize/protocol.py"
# By package and body: the file, and the classes in it.
CLASSES = {
    "sglang": {
        "generate": ("srt/managers/io_struct.py", "GenerateReqInput"),
        "sampling_params": ("srt/sampling/sampling_params.py", "SamplingParams"),
        "chat": (_SGLANG, "ChatCompletionRequest"),
        "completions": (_SGLANG, "CompletionRequest"),
        "stream_options": (_SGLANG, "StreamOptions"),
        "embeddings": (_SGLANG, "EmbeddingRequest"),
        "tokenize": (_SGLANG, "TokenizeRequest"),
        "detokenize": (_SGLANG, "DetokenizeRequest"),
        "responses": (_SGLANG, "ResponsesRequest"),
        "messages": ("srt/entrypoints/anthropic/protocol.py", "AnthropicMessagesRequest"),
    },
    "vllm": {
        "chat": ("entrypoints/openai/chat_completion/protocol.py", "ChatCompletionRequest"),
        "completions": ("entrypoints/openai/completion/protocol.py", "CompletionRequest"),
        "stream_options": ("entrypoints/generate/base/protocol.py", "StreamOptions"),
        "structured_outputs": ("sampling_params.py", "StructuredOutputsParams"),
        "embeddings": (
            "entrypoints/pooling/embed/protocol.py",
            "EmbeddingCompletionRequest",
            "EmbeddingChatRequest",
        ),
        "tokenize": (_VLLM_TOKENS, "TokenizeCompletionRequest", "TokenizeChatRequest"),
        "detokenize": (_VLLM_TOKENS, "DetokenizeRequest"),
        "responses": ("entrypoints/openai/responses/protocol.py", "ResponsesRequest"),
        "messages": ("entrypoints/anthropic/protocol.py", "AnthropicMessagesRequest"),
    },
    "openai": {
        "chat": ("types/chat/completion_create_params.py", "CompletionCreateParamsStreaming"),
        "completions": ("types/completion_create_params.py", "CompletionCreateParamsStreaming"),
        "stream_options": (
            "types/chat/chat_completion_stream_options_param.py",
            "ChatCompletionStreamOptionsParam",
        ),
        "embeddings": ("types/embedding_create_params.py", "EmbeddingCreateParams"),
        "responses": ("types/responses/response_create_params.py", "ResponseCreateParamsStreaming"),
    },
    # Its beta types have all the fields of the others.
    "anthropic": {
        "messages": ("types/beta/message_create_params.py", "MessageCreateParamsStreaming"),
        "count_tokens": ("types/beta/message_count_tokens_params.py", "MessageCountTokensParams"),
        **{
            name: (f"types/beta/beta_{name}_param.py", f"Beta{name.title().replace('_', '')}Param")
            for names in _ANTHROPIC_PARTS.values()
            for name in names
        },
    },
}
# The bodies that can be relayed to either engine, and the need that keeps one from each.
RELAYED = ("chat", "completions", "stream_options", "embeddings", "messages")
KEEPS_FROM = {"sglang": Feature.VLLM_HTTP, "vllm": Feature.SGLANG_HTTP}

Found = dict[str, set[str]]  # a package's fields, by body


@cache
def parse(path: Path) -> list[ast.stmt]:
    return ast.parse(path.read_bytes()).body


def class_fields(package: Path, path: Path, name: str) -> set[str] | None:
    """With those of its bases in the same package. None if the package has no such class."""
    for node in parse(path):
        if isinstance(node, ast.ClassDef) and node.name == name:
            inherited = (class_fields(package, path, ast.unparse(base)) for base in node.bases)
            return {
                line.target.id
                for line in node.body
                if isinstance(line, ast.AnnAssign) and isinstance(line.target, ast.Name)
                if line.target.id[0] != "_" and "ClassVar" not in ast.unparse(line.annotation)
            }.union(*filter(None, inherited))
        if isinstance(node, ast.ImportFrom) and node.module:
            for alias in node.names:
                is_own = node.level or node.module.partition(".")[0] == package.name
                if is_own and (alias.asname or alias.name) == name:
                    root = path.parents[node.level - 1] if node.level else package.parent
                    module = root.joinpath(*node.module.split("."))
                    file = module / "__init__.py" if module.is_dir() else module.with_suffix(".py")
                    return class_fields(package, file, alias.name)
    return None


def read_package(package: Path) -> Found:
    found: Found = {}
    for body, (file, *names) in CLASSES[package.name].items():
        for name in names:
            path = package / file
            if not (fields := path.is_file() and class_fields(package, path, name)):
                sys.exit(f"{path} has no class {name} with fields; this release has moved it")
            found.setdefault(body, set()).update(fields)
    return found


def class_of(body: str, field: str) -> str:
    for schema in SCHEMAS[body]:
        if field in schema.INERT_FIELDS | schema.IGNORED_FIELDS:
            return "harmless"
        if field in (info.alias or name for name, info in schema.model_fields.items()):
            return "honoured"
        if field in schema.ENGINE_FIELDS:
            return "refused"
    return "not classed"


def dropped_by_relay(packages: dict[Path, Found]) -> Iterator[str]:
    for body in RELAYED:
        rules = SCHEMAS[body][0].ENGINE_FIELDS
        for engine, keeps_from in KEEPS_FROM.items():
            known = {path: found[body] for path, found in packages.items() if body in found}
            own = [fields for path, fields in known.items() if path.name == engine]
            others = [fields for path, fields in known.items() if path.name != engine]
            for field in sorted(set().union(*others).difference(*own)) if own else ():
                rule = rules.get(field)
                is_safe = rule and rule.needs in (None, keeps_from, Feature.ENGINE_HTTP)
                if not is_safe and class_of(body, field) != "harmless":
                    yield f"{body}: {field} would be relayed to {engine}, which does not read it"


def find_packages(given: list[Path]) -> list[Path]:
    if not given:
        return [Path(s.origin).parent for name in CLASSES if (s := find_spec(name)) and s.origin]
    packages = []
    for path in map(Path.resolve, given):
        sites = [path, *path.glob("lib/python*/site-packages")]
        folders = [path, *(site / name for site in sites for name in CLASSES)]
        found = [f for f in folders if f.name in CLASSES and (f / "__init__.py").is_file()]
        packages += found or sys.exit(f"{path} holds none of {', '.join(CLASSES)}")
    return packages


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "paths",
        nargs="*",
        type=Path,
        metavar="PATH",
        help="a package, an unpacked wheel or a virtual environment (default: this environment)",
    )
    packages = {path: read_package(path) for path in find_packages(parser.parse_args().paths)}
    faults = [] if packages else [f"none of {', '.join(CLASSES)} is installed"]
    for path, found in packages.items():
        classes = {(body, f): class_of(body, f) for body in found for f in sorted(found[body])}
        counts = sorted(Counter(classes.values()).items())
        print(f"{path}: {len(classes)} fields,", ", ".join(f"{n} {kind}" for kind, n in counts))
        faults += [
            f"{body}: {field} of {path.name} is not classed"
            for (body, field), kind in classes.items()
            if kind == "not classed"
        ]
    faults += dropped_by_relay(packages)
    for fault in faults:
        print(fault, file=sys.stderr)
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
