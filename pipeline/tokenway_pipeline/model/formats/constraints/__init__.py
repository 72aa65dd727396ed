"""Turns what a request demands of the reply into a constraint for the engine."""

from tokenway_pipeline.model.formats.constraints.building import constrain_answer, constrain_calls
from tokenway_pipeline.model.formats.constraints.constraint import (
    ConstraintError,
    GrammarEngine,
    ReplyConstraint,
)

__all__ = [
    "ConstraintError",
    "GrammarEngine",
    "ReplyConstraint",
    "constrain_answer",
    "constrain_calls",
]
