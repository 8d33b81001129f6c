"""One inner step as a function, with its forward and reverse derivatives."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from boat_ms import constraints
from boat_ms._engine.ir import autodiff
from boat_ms._engine.ir import primitives as p
from boat_ms._engine.ir.graph import Node, Shape
from boat_ms._engine.transforms import xp
from boat_ms._engine.transforms.lazy import Array
from boat_ms._engine.transforms.space import cut, join
from boat_ms._rules import Rule
from boat_ms.errors import BoatValueError
from boat_ms.methods._objective import Objective, Statistics


class Update(NamedTuple):
    """Everything that fixes the formula of a step."""

    rule: Rule
    #: The rule's state vectors and settings by name. The learning rate is the first setting.
    slots: tuple[str, ...]
    settings: tuple[str, ...]
    constraints: Any
    #: For each parameter, its shape and whether it is frozen. None if none is.
    frozen: tuple[tuple[Shape, bool], ...] | None


class Move(NamedTuple):
    """What it takes to repeat a step, or to differentiate it."""

    objective: Objective
    update: Update
    settings: tuple[Array, ...]
    #: The start of each state vector that the step's rule needs and the iterate before it lacks.
    opened: dict[str, Array]


@dataclass(frozen=True)
class Iterate:
    """A point of the inner solve.

    Attributes:
        y: The flat inner parameters.
    """

    y: Array
    _slots: dict[str, Array] = field(default_factory=dict, repr=False)
    #: How many steps the optimizer has taken, which drives schedules and bias corrections.
    _count: int = field(default=0, repr=False)
    _statistics: Statistics = field(default_factory=dict, repr=False)
    #: The step that led here. None at a start, and after a step that a callback cancelled.
    _move: Move | None = field(default=None, repr=False)

    def at(self, y: Array) -> Iterate:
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
    _slots: dict[str, Array] = field(default_factory=dict, repr=False)


def _formula(y: Node, g: Node, *rest: Node, update: Update) -> list[Node]:
    slots, settings = rest[: len(update.slots)], rest[len(update.slots) :]
    new, state = update.rule.update(y, g, slots, dict(zip(update.settings, settings, strict=True)))
    if update.constraints is not None:
        new = constraints._project(new, layout=update.constraints)
    if update.frozen is not None:
        shapes = [shape for shape, _ in update.frozen]
        choices = zip(cut(y, shapes=shapes), cut(new, shapes=shapes), update.frozen, strict=True)
        new = join(*(old if frozen else moved for old, moved, (_, frozen) in choices))
    return [new, *(p.broadcast(slot, y.shape) for slot in state)]


@xp.staged
def _linearized(*args: Node, update: Update, forward: bool) -> Sequence[Node]:
    """The derivative of a step in (y, gradient, slots, rate), applied to the trailing arguments."""
    moving, fixed = 3 + len(update.slots), 2 + len(update.slots) + len(update.settings)

    def step(*inputs: Node) -> list[Node]:
        return _formula(*inputs, *args[moving:fixed], update=update)

    return (autodiff.jvp if forward else autodiff.vjp)(step, args[:moving], args[fixed:])


_step = xp.staged(_formula)


def _arguments(point: Iterate, move: Move, gradient: Array) -> list[Array]:
    slots = move.opened | point._slots
    return [point.y, gradient, *(slots[name] for name in move.update.slots), *move.settings]


def advance(x: Array, point: Iterate, move: Move, gradient: Array | None = None) -> Iterate:
    if gradient is None:
        gradient = move.objective.grad_y(x, point.y)
    y, *slots = _step(*_arguments(point, move, gradient), update=move.update)
    named = point._slots | dict(zip(move.update.slots, slots, strict=True))
    return Iterate(y, named, point._count + 1, point._statistics, move)


def _slot_parts(carried: Sensitivity, move: Move) -> list[Array]:
    known = carried._slots
    return [known[n] if n in known else xp.zeros_like(carried.y) for n in move.update.slots]


def pull(
    x: Array, point: Iterate, move: Move, adjoint: Sensitivity, rate: Objective | None
) -> Sensitivity:
    """Carry an adjoint from after a step to before it. ``rate`` is the learned rate, if any."""
    f, y = move.objective, point.y
    args = [*_arguments(point, move, f.grad_y(x, y)), adjoint.y, *_slot_parts(adjoint, move)]
    to_y, to_gradient, *to_slots, to_rate = _linearized(*args, update=move.update, forward=False)
    to_x = adjoint.x + f.cross(x, y, to_gradient)
    if rate is not None:
        to_x = to_x + rate.grad_x(x, y, to_rate)
    slots = adjoint._slots | dict(zip(move.update.slots, to_slots, strict=True))
    return Sensitivity(to_x, to_y + f.hvp(x, y, to_gradient), slots)


def push(
    x: Array, point: Iterate, move: Move, tangent: Sensitivity, rate: Objective | None
) -> Sensitivity:
    """Carry a tangent from before a step to after it. ``rate`` is the learned rate, if any."""
    f, y, of_rate = move.objective, point.y, xp.zeros_like(move.settings[0])
    if rate is not None:
        if of_rate.shape != (1,):
            raise BoatValueError(
                "Forward mode follows a learned inner rate only if it is one number. Use Unroll."
            )
        of_rate = of_rate + xp.dot(rate.grad_x(x, y, of_rate + 1), tangent.x)
    of_gradient = f.hvp(x, y, tangent.y) + f.cross_transposed(x, y, tangent.x)
    moved = [tangent.y, of_gradient, *_slot_parts(tangent, move), of_rate]
    args = [*_arguments(point, move, f.grad_y(x, y)), *moved]
    of_y, *of_slots = _linearized(*args, update=move.update, forward=True)
    slots = tangent._slots | dict(zip(move.update.slots, of_slots, strict=True))
    return Sensitivity(tangent.x, of_y, slots)
