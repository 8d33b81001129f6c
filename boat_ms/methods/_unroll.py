"""Reverse-mode differentiation through the inner steps."""

from __future__ import annotations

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

    Example:
        >>> import boat_ms as boat
        >>> boat.Unroll(truncate=10)
        Unroll(truncate=10, recompute=False)
    """

    truncate: int | None = None
    _: KW_ONLY
    recompute: bool = False

    nested: ClassVar[bool] = True

    def _check_options(self) -> None:
        if self.truncate is not None:
            checks.count("Unroll's truncate", self.truncate, 1)
        checks.choice("Unroll's recompute", self.recompute, True, False)

    def check(self, setup: Setup) -> None:
        if setup.initialisation and self.truncate is not None and self.truncate < setup.steps:
            raise self.refuse(
                "both optimizers hold a parameter, so it is an initialisation, and truncation "
                "would give it no gradient. Use truncate=None."
            )

    def hypergradient(self, problem: Bilevel, state: State) -> Estimate:
        steps = problem.steps if self.truncate is None else min(self.truncate, problem.steps)
        solve = _checkpointed if self.recompute and steps > 1 else taped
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


def _checkpointed(problem: Bilevel, start: Iterate, steps: int) -> tuple[Iterate, PullBack]:
    """Take steps, keeping one iterate of each stretch. The reverse pass replays the others."""
    spacing = math.isqrt(steps - 1) + 1

    def forward(point: Iterate, carry: None, k: int) -> tuple[Iterate, None, Any]:
        return (after := problem.step(point)), None, problem.move(after)

    def stretch(first: Iterate, carry: None, i: int) -> tuple[Iterate, None, Any]:
        last, _, moves = problem.scan(forward, first, steps=spacing)
        return last, None, (first, moves)

    def undo(adjoint: Sensitivity, i: int) -> tuple[Sensitivity, None]:
        first, moves = stretches[i]

        def replay(before: Point, k: int) -> tuple[Point, Any]:
            after = Point.of(problem.replay(before, moves[k]))
            return replace(before, y=after.y, slots=after.slots), (before, moves[k])

        adjoint = _reverse(problem, xp.scan(replay, first, spacing)[1], adjoint)
        xp.flush()
        return adjoint, None

    middle, _, stretches = problem.scan(stretch, start, steps=steps // spacing, each=spacing)
    end, undo_rest = taped(problem, middle, steps % spacing)
    return end, lambda adjoint: xp.scan(undo, undo_rest(adjoint), len(stretches), reverse=True)[0]
