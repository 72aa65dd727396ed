"""Turns what a request demands of the reply into a constraint for the engine."""

from tokenway_pipeline.formats.constraints.building import constrain_answer, constrain_calls
from tokenway_pipeline.formats.constraints.constraint import (
    Constraint,
    ConstraintError,
    ConstraintKind,
    GrammarEngine,
)

__all__ = [
    "Constraint",
    "ConstraintError",
    "ConstraintKind",
    "GrammarEngine",
    "constrain_answer",
    "constrain_calls",
]
