"""An inner solve that has been taken already, for a method to go through again."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from boat_ms._engine.transforms import lazy, loops, xp
from boat_ms._engine.transforms.lazy import Array
from boat_ms._engine.transforms.loops import Index
from boat_ms.errors import BoatRuntimeError
from boat_ms.methods._base import Estimate
from boat_ms.methods._iterates import Iterate, Point, Reshape, Sensitivity
from boat_ms.methods._problem import Bilevel


@dataclass(frozen=True)
class Truncated(Estimate):
    """An estimate for the solve that ends after ``stop`` steps."""

    stop: Index = None


class Recorded(Bilevel):
    """``problem``, with steps that only follow a path.

    Args:
        problem: The problem whose steps gave the path.
        path: The iterate after each step.
        stop: Where the path ends, if that differs between outer steps. If it is a node, the number
            of steps stays as it is, and the first ones do nothing.
    """

    def __init__(self, problem: Bilevel, path: Any, stop: Index = None) -> None:
        vars(self).update(vars(problem))
        self._path, self.steps = path, stop if isinstance(stop, int) else len(path)
        self._idle = None if stop is None or isinstance(stop, int) else self.steps - stop
        self._varying: bool = stop is not None or vars(problem).get("_varying", False)

    def step(
        self, point: Iterate, *, loss: Reshape | None = None, gradient: Array | None = None
    ) -> Iterate:
        before = Point.of(point)
        if loss is not None or gradient is not None or not self._is_on_path(before):
            raise BoatRuntimeError(
                "A method with `nested = True` must take just the plain inner steps, from "
                "`problem.start`. Change their loss or their start in its `dynamics`."
            )
        at = before.index if self._idle is None else before.index - self._idle
        after: Point = self._path[loops.at_least(at, 0)]
        if not lazy.is_tracing():
            return after
        after = replace(before, y=after.y, slots=after.slots, move=after.move)
        after = replace(after, count=before.count + 1, index=before.index + 1)
        if self._idle is None or after.move is None:
            return after
        move = replace(after.move, update=replace(after.move.update, active=(active := at >= 0)))
        slots = {name: xp.where(active, v, before.slots[name]) for name, v in after.slots.items()}
        return replace(after, y=xp.where(active, after.y, before.y), slots=slots, move=move)

    def _is_on_path(self, point: Point) -> bool:
        k = point.index
        return lazy.is_tracing() or (
            k < self.steps and point is (self._path[k - 1] if k else self.start)
        )

    def _seek(self, taken: Index) -> None:
        pass

    def pull(
        self, before: Iterate, move: Any, adjoint: Sensitivity, *, loss: Reshape | None = None
    ) -> Sensitivity:
        self._cut()
        return super().pull(before, move, adjoint, loss=loss)

    def push(self, before: Iterate, move: Any, tangent: Sensitivity) -> Sensitivity:
        self._cut()
        return super().push(before, move, tangent)

    def _cut(self) -> None:
        # On lazy arrays each length of path would otherwise compile a graph of its own.
        if self._varying:
            xp.flush()


def record(problem: Bilevel) -> tuple[Iterate, Any]:
    """Take the inner steps, and give the last iterate and the one after each step."""

    def body(point: Iterate, carry: None, k: int) -> tuple[Iterate, None, Iterate]:
        return (after := problem.step(point)), None, after

    end, _, path = problem.scan(body, problem.start)
    return end, path
