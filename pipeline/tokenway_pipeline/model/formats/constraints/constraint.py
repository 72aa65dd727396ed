"""A constraint, and what must be known of the worker that will enforce it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from tokenway_pipeline.engine import ConstraintKind
from tokenway_pipeline.model.formats.layout import ToolFormat


class ConstraintError(ValueError):
    """The request asks for something that cannot be enforced. The message is for the client."""


@dataclass(frozen=True, slots=True)
class GrammarEngine:
    library: Literal["xgrammar", "llguidance"] = "xgrammar"
    # Whether the worker can hold a grammar back until the think block closes.
    defers: bool = False
    # The tokenizer's added tokens that llguidance never matches as text, with their ids.
    special_tokens: Mapping[str, int] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class ReplyConstraint:
    kind: ConstraintKind
    text: str
    # Whether the worker must hold it back until the think block closes.
    require_reasoning: bool
    # The format in which calls will come, if any can. It is the same for every worker.
    tool_format: ToolFormat | None
