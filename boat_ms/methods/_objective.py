"""A loss on one batch, as a function of two flat vectors with first and second derivatives."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from boat_ms._engine.transforms.lazy import Array
from boat_ms._support import tree

#: By id of the Parameter: a running statistic and its value so far in this step.
Statistics = dict[int, tuple[Any, Array]]


class Objective(abc.ABC):
    """A loss ``f(x, y)`` on a fixed batch with fixed dropout masks: the oracles of a method.

    ``x`` and ``y`` are the flat outer and inner parameters. Calls at the same point share their
    work, so ask for each quantity separately. ``a * f + b * F`` is an objective too.
    """

    def value(self, x: Array, y: Array) -> Array:
        """``f(x, y)``."""
        return self.evaluate("value", x, y)

    def grad_x(self, x: Array, y: Array, weights: Array | None = None) -> Array:
        """The gradient in x; for a function with several values, of their weighted sum."""
        return self.evaluate("grad_x", x, y, weights)

    def grad_y(self, x: Array, y: Array, weights: Array | None = None) -> Array:
        """The gradient in y; for a function with several values, of their weighted sum."""
        return self.evaluate("grad_y", x, y, weights)

    def hvp(self, x: Array, y: Array, v: Array) -> Array:
        """``H v``: the gradient in y of ``<grad_y f, v>``."""
        return self.evaluate("hvp", x, y, v)

    def cross(self, x: Array, y: Array, v: Array) -> Array:
        """``J v``: the gradient in x of ``<grad_y f, v>``."""
        return self.evaluate("cross", x, y, v)

    def cross_transposed(self, x: Array, y: Array, u: Array) -> Array:
        """``J^T u``: the gradient in y of ``<grad_x f, u>``."""
        return self.evaluate("cross_transposed", x, y, u)

    @abc.abstractmethod
    def evaluate(self, oracle: str, x: Array, y: Array, v: Array | None = None) -> Array:
        """The oracle of that name. Each is linear in the loss."""

    def redrawn(self, index: int) -> Objective:
        """The same loss with the ``index``-th set of dropout masks."""
        return self

    def statistics(self, x: Array, y: Array, so_far: Statistics) -> Statistics:
        """BatchNorm's running statistics after one more real step from this point."""
        return so_far

    def running_statistics(self) -> Statistics:
        """The statistics that :meth:`statistics` moves, at their present values, if known."""
        return {}

    def may_read_x(self) -> bool:
        """False if the loss is known to have no derivative in x."""
        return True

    def __add__(self, other: Objective) -> Objective:
        return Blend([(None, self), (None, other)])

    def __rmul__(self, weight: Any) -> Objective:
        return Blend([(weight, self)])

    __mul__ = __rmul__


@tree.container
@dataclass(frozen=True, eq=False)
class Blend(Objective):
    """A weighted sum of objectives; a weight of None is one. The first moves the statistics."""

    terms: Sequence[tuple[Any, Objective]]

    def evaluate(self, oracle: str, x: Array, y: Array, v: Array | None = None) -> Array:
        parts = [(weight, term.evaluate(oracle, x, y, v)) for weight, term in self.terms]
        first, *rest = [part if weight is None else part * weight for weight, part in parts]
        return sum(rest, first)

    def redrawn(self, index: int) -> Objective:
        return Blend([(weight, term.redrawn(index)) for weight, term in self.terms])

    def statistics(self, x: Array, y: Array, so_far: Statistics) -> Statistics:
        return self.terms[0][1].statistics(x, y, so_far)
