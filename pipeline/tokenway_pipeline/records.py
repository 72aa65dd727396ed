"""Values that pass from one stage to the next."""

from dataclasses import dataclass
from typing import TypeVar, dataclass_transform

T = TypeVar("T")


@dataclass_transform(frozen_default=True)
def record(cls: type[T]) -> type[T]:
    """A slotted dataclass that the type checker holds frozen.

    Freezing it at run time too would make each one three times as dear to build.
    """
    return dataclass(slots=True)(cls)
