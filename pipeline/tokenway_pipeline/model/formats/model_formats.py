"""The formats in which one model writes."""

from dataclasses import dataclass
from typing import Self

from tokenway_pipeline.model.formats.detection import detect_reasoning_format, detect_tool_format
from tokenway_pipeline.model.formats.layout import ToolFormat
from tokenway_pipeline.model.formats.reasoning_formats import REASONING_FORMATS, ReasoningFormat
from tokenway_pipeline.model.formats.tool_formats import TOOL_FORMATS


@dataclass(frozen=True, slots=True)
class ModelFormats:
    tools: ToolFormat | None = None
    reasoning: ReasoningFormat | None = None

    @classmethod
    def choose(cls, template_source: str, tools: str | None, reasoning: str | None) -> Self:
        """A format that is not named is detected. `passthrough`, with no markers, is no format."""
        calls = TOOL_FORMATS[tools] if tools else detect_tool_format(template_source)
        thoughts = (
            REASONING_FORMATS[reasoning] if reasoning else detect_reasoning_format(template_source)
        )
        return cls(
            calls if calls and calls.markers else None,
            thoughts if thoughts and thoughts.markers else None,
        )

    @property
    def has_channels(self) -> bool:
        """Whether even a plain answer comes wrapped in markers, as in Harmony."""
        calls, thoughts = self.tools, self.reasoning
        return bool((calls and calls.channel_markers) or (thoughts and thoughts.channel_markers))
