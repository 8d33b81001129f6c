"""The inner level during one solve: real steps, each with its batch, masks and settings."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from boat_ms._engine.ir import primitives as p
from boat_ms._engine.ir.graph import Node
from boat_ms._engine.transforms import loops, xp
from boat_ms._engine.transforms.lazy import Array
from boat_ms._engine.transforms.loops import Index
from boat_ms._engine.transforms.space import Space, cut, join
from boat_ms._rules.update import Update
from boat_ms._support import tree
from boat_ms.methods._iterates import Move, Point, Reshape
from boat_ms.methods._objective import Objective


@tree.container
@dataclass(frozen=True)
class Dynamics:
    """All that the steps of a solve depend on, apart from x and where they start."""

    #: The parameters that the level is solved for, and its own.
    upstream: Space
    space: Space
    #: The inner loss on the first batch, and ``later(k)`` on that of step ``k`` if they differ.
    f: Objective
    later: Callable[[Index], Objective] | None
    #: ``updates(restarted, count)`` is the update after ``count`` others in this solve.
    updates: Callable[[bool, Index], Update]
    #: The first value of each of the optimizer's state vectors.
    first_slots: dict[str, Array]
    #: The learned rate, if there is one.
    rate: Objective | None
    #: What a method may ask of the user's other functions.
    functions: Any
    #: Whether steps move BatchNorm's running statistics.
    statistics: bool


@xp.staged
def _gathered(source: Node, *rest: Node, shapes: Any, places: Any) -> Node:
    given = cut(source, shapes=shapes[0])
    size = sum(map(math.prod, shapes[1]))
    own = cut(rest[0] if rest else p.full((size,), 0), shapes=shapes[1])
    return join(*(part if at is None else given[at] for part, at in zip(own, places, strict=True)))


def _transfer(source: Array, *rest: Array, spaces: tuple[Space, Space]) -> Array:
    """The parameters that both spaces hold, laid out as in the second; others from ``rest``."""
    origin, target = spaces
    places = tuple(
        origin.position(q) if target.position(q) == i else None
        for i, q in enumerate(target.parameters)
    )
    result: Array = _gathered(source, *rest, shapes=(origin.shapes, target.shapes), places=places)
    return result


class InnerLoop:
    """Takes the steps of one inner solve, and changes nothing outside itself."""

    def __init__(self, x: Array, dynamics: Dynamics) -> None:
        self.x, self.dynamics = x, dynamics
        #: The inner loss on the latest batch, and the number of real steps so far.
        self.f, self.taken = dynamics.f, 0
        #: Whether a method has made each outer parameter the start of the inner one in its place.
        self.paired = False
        self._rate = None if dynamics.rate is None else dynamics.rate.value(x, x)

    @property
    def shares(self) -> bool:
        upstream = self.dynamics.upstream
        return any(upstream.position(q) is not None for q in self.dynamics.space.parameters)

    def to_outer(self, v: Array) -> Array:
        return _transfer(v, spaces=(self.dynamics.space, self.dynamics.upstream))

    def to_inner(self, u: Array, *rest: Array) -> Array:
        """The shared parameters of ``u`` as an inner vector; the others from ``rest``, or zero."""
        return _transfer(u, *rest, spaces=(self.dynamics.upstream, self.dynamics.space))

    def restart(self, y: Array) -> Point:
        return Point(y, dict(self.dynamics.first_slots), restarted=True)

    def seek(self, taken: Index) -> None:
        """Go to where this many steps have been taken, as a Scan does without taking them."""
        self.taken = taken
        if self.dynamics.later is not None:
            self.f = self.dynamics.later(loops.at_least(taken - 1, 0))

    def latest(self) -> Objective:
        """The loss of the latest step, or before any, of the first."""
        return self.f.redrawn(loops.at_least(self.taken, 1))

    def update(self, point: Point) -> Update:
        """The update that a step from this point makes."""
        update = self.dynamics.updates(point.restarted, point.count)
        if self._rate is not None:
            update = replace(update, settings=update.settings | {"lr": self._rate})
        if update.transform is not None:
            update = replace(update, step=loops.as_index(point.count))
        return update

    def step(self, point: Point, reshape: Reshape | None, gradient: Array | None) -> Point:
        self.begin_step()
        return self.advance(point, self.objective(reshape), gradient)

    def begin_step(self) -> None:
        if self.dynamics.later is not None:
            self.f = self.dynamics.later(self.taken)
        self.taken += 1

    def objective(self, reshape: Reshape | None) -> Objective:
        f = self.f.redrawn(self.taken)
        return f if reshape is None else reshape(f)

    def advance(self, point: Point, objective: Objective, gradient: Array | None) -> Point:
        first = self.dynamics.first_slots
        opened = {name: value for name, value in first.items() if name not in point.slots}
        after = Move(objective, self.update(point), opened, gradient).advance(self.x, point)
        if not self.dynamics.statistics:
            return after
        return replace(after, statistics=objective.statistics(self.x, point.y, point.statistics))
