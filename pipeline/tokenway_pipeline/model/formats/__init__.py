"""How model families write tool calls and reasoning: parsing it, and constraining it."""

from tokenway_pipeline.model.formats.constraints import (
    ConstraintError,
    GrammarEngine,
    ReplyConstraint,
    constrain_answer,
    constrain_calls,
)
from tokenway_pipeline.model.formats.detection import detect_reasoning_format, detect_tool_format
from tokenway_pipeline.model.formats.layout import ToolFormat
from tokenway_pipeline.model.formats.model_formats import ModelFormats
from tokenway_pipeline.model.formats.parser import OutputParser
from tokenway_pipeline.model.formats.pieces import (
    CallArguments,
    CallStart,
    Content,
    Piece,
    Reasoning,
)
from tokenway_pipeline.model.formats.reasoning_formats import REASONING_FORMATS, ReasoningFormat
from tokenway_pipeline.model.formats.tool_formats import TOOL_FORMATS, make_call_id
from tokenway_pipeline.model.formats.tools import Tool

__all__ = [
    "REASONING_FORMATS",
    "TOOL_FORMATS",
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
