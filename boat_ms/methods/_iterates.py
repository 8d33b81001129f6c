"""Points of the inner solve, and one step between them with its two derivatives."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from boat_ms._engine.transforms import xp
from boat_ms._engine.transforms.lazy import Array
from boat_ms._engine.transforms.loops import Index
from boat_ms._rules.update import Update
from boat_ms._support import tree
from boat_ms.errors import BoatValueError
from boat_ms.methods._objective import Objective, Statistics

#: Gives the loss that a step descends, from that step's ``f``.
Reshape = Callable[[Objective], Objective]


@dataclass(frozen=True)
class Iterate:
    """A point of the inner solve.

    Attributes:
        y: The flat inner parameters.
    """

    y: Array

    def at(self, y: Array) -> Any:
        """The same optimizer state at other parameters."""
        return replace(self, y=y)


@dataclass(frozen=True)
class Sensitivity:
    """A derivative carried along the inner solve: an adjoint in reverse, a tangent forward.

    Attributes:
        x: The part that belongs to the outer parameters.
        y: The part that belongs to the inner parameters at the present step.
    """

    x: Array
    y: Array


@tree.container
@dataclass(frozen=True, repr=False)
class Point(Iterate):
    """An iterate with the optimizer's state."""

    slots: dict[str, Array] = field(default_factory=dict)
    statistics: Statistics = field(default_factory=dict)
    #: Whether the optimizer's state and schedules were reset at the start of this solve.
    restarted: bool = False
    #: The updates since that start, and the steps, which include those that were cancelled.
    count: Index = 0
    index: Index = 0
    #: The step that led here. None at a start, and after a step that a callback cancelled.
    move: Move | None = None

    @staticmethod
    def of(iterate: Iterate) -> Point:
        return iterate if isinstance(iterate, Point) else Point(iterate.y, restarted=True)


@tree.container
@dataclass(frozen=True, repr=False)
class Carried(Sensitivity):
    """A sensitivity with a part for each of the optimizer's state vectors."""

    slots: dict[str, Array]

    @staticmethod
    def of(given: Sensitivity, names: Any) -> Carried:
        known = given.slots if isinstance(given, Carried) else {}
        zeros = {name: xp.zeros_like(given.y) for name in names if name not in known}
        return Carried(given.x, given.y, known | zeros)


@tree.container
@dataclass(frozen=True)
class Move:
    """What it takes to repeat a step, or to differentiate it."""

    objective: Objective
    update: Update
    #: The start of each state vector that the rule needs and the iterate before the step lacks.
    opened: dict[str, Array]
    #: The gradient that the step took, if that was not the objective's.
    gradient: Array | None = None

    def _arguments(self, x: Array, point: Point) -> tuple[Array, ...]:
        slots, gradient = self.opened | point.slots, self.gradient
        if gradient is None:
            gradient = self.objective.grad_y(x, point.y)
        return x, point.y, gradient, *(slots[name] for name in self.update.form.slots)

    def advance(self, x: Array, point: Point) -> Point:
        y, *slots = self.update.apply(*self._arguments(x, point))
        named = point.slots | dict(zip(self.update.form.slots, slots, strict=True))
        counts = {"count": point.count + 1, "index": point.index + 1}
        return replace(point, y=y, slots=named, move=self, **counts)

    def pull(self, x: Array, point: Point, given: Sensitivity, rate: Objective | None) -> Carried:
        """Carry an adjoint from after the step to before it. ``rate`` is the learned rate."""
        f, y, names = self.objective, point.y, self.update.form.slots
        adjoint = Carried.of(given, names)
        seeds = adjoint.y, *(adjoint.slots[name] for name in names)
        to_rate, to_x, to_y, to_g, *to_slots = self.update.vjp(self._arguments(x, point), seeds)
        total = adjoint.x + f.cross(x, y, to_g)
        if self.update.reads_x:
            total = total + to_x
        if rate is not None:
            total = total + rate.grad_x(x, y, to_rate)
        slots = adjoint.slots | dict(zip(names, to_slots, strict=True))
        return Carried(total, to_y + f.hvp(x, y, to_g), slots)

    def push(self, x: Array, point: Point, given: Sensitivity, rate: Objective | None) -> Carried:
        """Carry a tangent from before the step to after it. ``rate`` is the learned rate."""
        f, y, names = self.objective, point.y, self.update.form.slots
        tangent, of_rate = Carried.of(given, names), xp.zeros_like(self.update.settings["lr"])
        if rate is not None:
            if of_rate.shape != (1,):
                raise BoatValueError(
                    "Forward mode follows a learned inner rate only if it is one number. "
                    "Use Unroll."
                )
            of_rate = of_rate + xp.dot(rate.grad_x(x, y, of_rate + 1), tangent.x)
        of_g = f.hvp(x, y, tangent.y) + f.cross_transposed(x, y, tangent.x)
        moved = of_rate, tangent.x, tangent.y, of_g, *(tangent.slots[name] for name in names)
        of_y, *of_slots = self.update.jvp(self._arguments(x, point), moved)
        return Carried(tangent.x, of_y, tangent.slots | dict(zip(names, of_slots, strict=True)))
