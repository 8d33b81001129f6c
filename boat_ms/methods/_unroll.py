"""Reverse-mode differentiation through the inner steps."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

from boat_ms._engine.transforms import xp
from boat_ms._support import checks
from boat_ms.methods._base import Estimate, Method, Setup, State
from boat_ms.methods._bilevel import Bilevel
from boat_ms.methods._dynamics import Iterate, Sensitivity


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

    def __post_init__(self) -> None:
        if self.truncate is not None:
            checks.count("Unroll's truncate", self.truncate, 1)
        checks.choice("Unroll's recompute", self.recompute, True, False)

    def check(self, setup: Setup) -> None:
        self.__post_init__()
        if setup.initialisation and self.truncate is not None and self.truncate < setup.steps:
            raise self.refuse(
                "both optimizers hold a parameter, so it is an initialisation, and truncation "
                "would give it no gradient. Use truncate=None."
            )

    def hypergradient(self, problem: Bilevel, state: State) -> Estimate:
        steps = problem.steps if self.truncate is None else min(self.truncate, problem.steps)
        spacing = math.isqrt(steps - 1) + 1 if self.recompute and steps else 1
        point = problem.solve(steps=problem.steps - steps)
        kept, moves = [], []
        for k in xp.loop(steps):
            if k % spacing == 0:
                kept.append(point)
            point = problem.step(point)
            moves.append(problem.move(point, before=kept[-1] if spacing == 1 else None))

        x, F = problem.x, problem.F
        adjoint = Sensitivity(F.grad_x(x, point.y), F.grad_y(x, point.y))
        if spacing == 1:
            adjoint = reverse(problem, kept, moves, adjoint)
        while kept:
            stretch, path = moves[(len(kept) - 1) * spacing :][:spacing], [kept.pop()]
            for k in xp.loop(len(stretch) - 1):
                path.append(problem.replay(path[-1], stretch[k]))
            adjoint = reverse(problem, path, stretch, adjoint)
            xp.flush()
        start_grad = adjoint.y if steps == problem.steps else None
        return Estimate(adjoint.x + problem.to_outer(adjoint.y), point, start_grad=start_grad)


def reverse(
    problem: Bilevel, path: list[Iterate], moves: Sequence[Any], adjoint: Sensitivity
) -> Sensitivity:
    """Undo the steps that started from each iterate of ``path``, which is emptied on the way."""
    for k in xp.loop(range(len(path) - 1, -1, -1)):
        adjoint = problem.pull(path.pop(), moves[k], adjoint)
    return adjoint
