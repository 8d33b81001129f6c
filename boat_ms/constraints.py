"""Sets that a level's parameters are projected onto after each step."""

from __future__ import annotations

import abc
import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

from boat_ms._engine.ir import primitives as p
from boat_ms._engine.ir.graph import FLOAT, Node
from boat_ms._engine.transforms.space import Space
from boat_ms._support import checks
from boat_ms.errors import BoatTypeError, BoatValueError

__all__ = ["Box", "Positive", "Simplex"]


class _Constraint(abc.ABC):
    @abc.abstractmethod
    def __call__(self, x: Node) -> Node:
        """The nearest point of the set."""


@dataclass(frozen=True)
class Box(_Constraint):
    """Keeps every entry in ``[low, high]``. None leaves a side open.

    Example:
        >>> from boat_ms import Box
        >>> constraint = Box(0.0, 1.0)
    """

    low: float | None = None
    high: float | None = None

    def __post_init__(self) -> None:
        for bound in self.low, self.high:
            if bound is not None and (not isinstance(bound, Real) or math.isnan(bound)):
                raise BoatTypeError(f"The bounds of a Box are numbers or None, not {bound!r}.")
        if self.low is not None and self.high is not None and self.low > self.high:
            raise BoatValueError(f"Box({self.low}, {self.high}) is empty. Swap the bounds.")

    def __call__(self, x: Node) -> Node:
        # Not maximum and minimum, which would turn a NaN into a bound.
        x = x if self.low is None else p.where(x < self.low, float(self.low), x)
        return x if self.high is None else p.where(x > self.high, float(self.high), x)


@dataclass(frozen=True)
class Positive(_Constraint):
    """Keeps every entry at or above ``minimum``, by default just above zero."""

    minimum: float = 1e-12

    def __post_init__(self) -> None:
        checks.number("Positive's minimum", self.minimum)

    def __call__(self, x: Node) -> Node:
        return Box(self.minimum)(x)


@dataclass(frozen=True)
class Simplex(_Constraint):
    """Keeps entries non-negative, with a sum of ``total`` along the last axis."""

    total: float = 1.0

    def __post_init__(self) -> None:
        checks.number("Simplex's total", self.total, positive=True)

    def __call__(self, x: Node) -> Node:
        rows = p.reshape(x, (-1, x.shape[-1] if x.ndim else 1))
        # A shift changes nothing, and keeps `total` from being lost in the rounding of large rows.
        rows = rows - p.stop_gradient(p.largest(rows, 1))
        # The threshold is the largest of those that each number of top entries would give.
        descending = p.take_along(rows, p.argsort(-rows, 1), 1)
        counts = p.cast(p.arange(rows.shape[1], 1, 2) + 1, FLOAT)
        threshold = p.largest((p.cumsum(descending, 1) - self.total) / counts, 1)
        # Stated again from the support alone, which is all that the derivative needs.
        support = p.cast(rows > threshold, FLOAT)
        shift = (p.total(rows * support, 1) - self.total) / p.total(support, 1)
        return p.reshape((rows - shift) * support, x.shape)


def projections(constraints: Any, space: Space, level: str) -> tuple[_Constraint | None, ...]:
    """Internal: a user's ``constraints`` option, as a projection or None for each parameter."""
    if isinstance(constraints, _Constraint | None):
        return (constraints,) * len(space.shapes)
    usage = "Give one Box, Positive or Simplex for all parameters, or {parameter: constraint}."
    if not isinstance(constraints, Mapping):
        raise BoatTypeError(f"The {level} constraints are {constraints!r}. {usage}")
    chosen: list[_Constraint | None] = [None] * len(space.shapes)
    for parameter, constraint in constraints.items():
        if not isinstance(constraint, _Constraint):
            raise BoatTypeError(f"{constraint!r} is no constraint. {usage}")
        if (position := space.position(parameter)) is None:
            raise BoatValueError(
                f"The {level} constraints name {getattr(parameter, 'name', parameter)!r}, which "
                f"is not a Parameter that the {level} optimizer holds. {usage}"
            )
        chosen[position] = constraint
    return tuple(chosen)
