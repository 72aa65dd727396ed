"""How model families write tool calls and reasoning: parsing it, and constraining it."""

from tokenway_pipeline.model.formats.constraints import (
    GrammarEngine,
    ReplyConstraint,
    constrain_answer,
    constrain_calls,
)
from tokenway_pipeline.model.formats.constraints.grammar import ConstraintError
from tokenway_pipeline.model.formats.families import (
    REASONING_FORMATS,
    REASONING_PARSER_NAMES,
    TOOL_FORMATS,
    TOOL_PARSER_NAMES,
    make_call_id,
)
from tokenway_pipeline.model.formats.layout import ReasoningFormat, ToolFormat
from tokenway_pipeline.model.formats.model_formats import (
    ModelFormats,
    detect_reasoning_format,
    detect_tool_format,
)
from tokenway_pipeline.model.formats.parsed_output import (
    CallArguments,
    CallStart,
    Content,
    Piece,
    Reasoning,
)
from tokenway_pipeline.model.formats.parser import OutputParser
from tokenway_pipeline.model.formats.tools import Tool

__all__ = [
    "REASONING_FORMATS",
    "REASONING_PARSER_NAMES",
    "TOOL_FORMATS",
    "TOOL_PARSER_NAMES",
    "CallArguments",
    "CallStart",
    "ConstraintError",
    "Content",
    "GrammarEngine",
    "ModelFormats",
    "OutputParser",
    "Piece",
    "Reasoning",
    "ReasoningFormat",
    "ReplyConstraint",
    "Tool",
    "ToolFormat",
    "constrain_answer",
    "constrain_calls",
    "detect_reasoning_format",
    "detect_tool_format",
    "make_call_id",
]
