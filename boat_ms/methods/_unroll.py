"""Reverse-mode differentiation through the inner steps."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, ClassVar

from boat_ms._engine.transforms import xp
from boat_ms._support import checks
from boat_ms.methods._base import Estimate, Method, Setup, State
from boat_ms.methods._iterates import Carried, Iterate, Point, Reshape, Sensitivity
from boat_ms.methods._problem import Bilevel

#: Carries an adjoint from the end of some steps to their start.
PullBack = Callable[[Sensitivity], Sensitivity]
_BRANCHES = 8


@dataclass
class Unroll(Method):
    """The exact gradient of ``F(x, y_K(x))``, where ``y_K`` is the last inner iterate.

    From ``a = dF/dy`` and ``g = dF/dx``, each step ``y' = U(x, y)`` is undone in turn:
    ``g += a dU/dx`` and ``a = a dU/dy``. What is left of ``a`` is the gradient of the start, which
    makes this MAML when both levels hold the model.

    Franceschi et al. 2017, *Forward and Reverse Gradient-Based Hyperparameter Optimization*;
    truncation as in Shaban et al. 2019, *Truncated Back-propagation for Bilevel Optimization*.

    Args:
        truncate: Differentiate only this many last steps. By default, all.
        recompute: Keep about ``2 sqrt(K)`` iterates instead of ``K``, for one more forward pass.
            With ``"log"``, about ``8 log8(K)``, for ``log8(K)`` more.

    Example:
        >>> import boat_ms as boat
        >>> boat.Unroll(truncate=10)
        Unroll(truncate=10, recompute=False)
    """

    truncate: int | None = None
    _: KW_ONLY
    recompute: bool | str = False

    nested: ClassVar[bool] = True

    def _check_options(self) -> None:
        if self.truncate is not None:
            checks.count("Unroll's truncate", self.truncate, 1)
        checks.choice("Unroll's recompute", self.recompute, True, False, "log")

    def check(self, setup: Setup) -> None:
        if setup.initialisation and self.truncate is not None and self.truncate < setup.steps:
            raise self.refuse(
                "both optimizers hold a parameter, so it is an initialisation, and truncation "
                "would give it no gradient. Use truncate=None."
            )

    def hypergradient(self, problem: Bilevel, state: State) -> Estimate:
        steps = problem.steps if self.truncate is None else min(self.truncate, problem.steps)
        solve: Any = taped
        if self.recompute and steps > 1:
            solve = functools.partial(_checkpointed, nested=self.recompute == "log")
        end, pull_back = solve(problem, problem.solve(steps=problem.steps - steps), steps)
        x, F = problem.x, problem.F
        adjoint = pull_back(Sensitivity(F.grad_x(x, end.y), F.grad_y(x, end.y)))
        start_grad = adjoint.y if steps == problem.steps else None
        return Estimate(adjoint.x + problem.to_outer(adjoint.y), end, start_grad=start_grad)


def taped(
    problem: Bilevel, start: Iterate, steps: int, loss: Reshape | None = None
) -> tuple[Iterate, PullBack]:
    """Take steps, keeping every iterate. ``loss`` is as in ``problem.pull``."""

    def forward(before: Iterate, carry: None, k: int) -> tuple[Iterate, None, Any]:
        return (after := problem.step(before)), None, (before, problem.move(after))

    end, _, tape = problem.scan(forward, start, steps=steps)
    return end, lambda adjoint: _reverse(problem, tape, adjoint, loss)


def _reverse(
    problem: Bilevel, tape: Any, adjoint: Sensitivity, loss: Reshape | None = None
) -> Sensitivity:
    def backward(adjoint: Sensitivity, k: int) -> tuple[Sensitivity, None]:
        before, move = tape[k]
        return problem.pull(before, move, adjoint, loss=loss), None

    first = Carried.of(adjoint, Point.of(problem.start).slots)
    result: Sensitivity = xp.scan(backward, first, len(tape), reverse=True)[0]
    return result


def _checkpointed(
    problem: Bilevel, start: Iterate, steps: int, *, nested: bool
) -> tuple[Iterate, PullBack]:
    """Take steps, keeping one iterate of each stretch. The reverse pass replays the others."""
    spacing = max(steps // _BRANCHES, 1) if nested else math.isqrt(steps - 1) + 1

    def forward(point: Iterate, carry: None, k: int) -> tuple[Iterate, None, Any]:
        return (after := problem.step(point)), None, problem.move(after)

    def stretch(first: Iterate, carry: None, i: int) -> tuple[Iterate, None, Any]:
        last, _, moves = problem.scan(forward, first, steps=spacing)
        return last, None, (first, moves)

    def undo(adjoint: Sensitivity, i: int) -> tuple[Sensitivity, None]:
        first, moves = stretches[i]
        return _Replay(problem, moves, _BRANCHES if nested else spacing).undo(
            first, 0, spacing, adjoint
        ), None

    middle, _, stretches = problem.scan(stretch, start, steps=steps // spacing, each=spacing)
    end, undo_rest = taped(problem, middle, steps % spacing)
    return end, lambda adjoint: xp.scan(undo, undo_rest(adjoint), len(stretches), reverse=True)[0]


@dataclass
class _Replay:
    """Undoes recorded moves. A run of more than ``most`` is split into that many shorter ones."""

    problem: Bilevel
    moves: Any
    most: int

    def run(self, first: Point, offset: Any, steps: int) -> tuple[Point, Any]:
        def replay(before: Point, k: int) -> tuple[Point, Any]:
            after = Point.of(self.problem.replay(before, move := self.moves[offset + k]))
            return replace(before, y=after.y, slots=after.slots), (before, move)

        return xp.scan(replay, first, steps)

    def undo(self, first: Point, offset: Any, steps: int, adjoint: Sensitivity) -> Sensitivity:
        if steps < 2 * self.most:
            adjoint = _reverse(self.problem, self.run(first, offset, steps)[1], adjoint)
            xp.flush()
            return adjoint
        size, rest = divmod(steps, self.most)

        def skip(point: Point, i: int) -> tuple[Point, Point]:
            return self.run(point, offset + i * size, size)[0], point

        def back(adjoint: Sensitivity, i: int) -> tuple[Sensitivity, None]:
            return self.undo(firsts[i], offset + i * size, size, adjoint), None

        middle, firsts = xp.scan(skip, first, self.most)
        adjoint = self.undo(middle, offset + steps - rest, rest, adjoint)
        result: Sensitivity = xp.scan(back, adjoint, self.most, reverse=True)[0]
        return result
