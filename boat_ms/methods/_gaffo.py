"""The gap-function method for an inner problem with inequality constraints."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from boat_ms._engine.transforms import xp
from boat_ms.methods import _requirements as require
from boat_ms.methods._base import Estimate, Method, Setup, State
from boat_ms.methods._iterates import Iterate
from boat_ms.methods._objective import Objective
from boat_ms.methods._problem import Bilevel
from boat_ms.methods._single_loop import rate_of, repeat
from boat_ms.methods._terms import Linear, Quadratic


@dataclass(kw_only=True)
class GAFFO(Method):
    """Penalise a regularised duality gap of ``min f(x, y)`` subject to ``h(x, y) <= 0``.

    ``z`` tracks a proximal point and ``m`` the multipliers. With ``c = penalty * (t + 1)**power``:

    1. ``z`` takes a step on ``f + m h + |z - y|^2 / (2 gamma1)``.
    2. ``l = max(0, m + gamma2 h(y))``.
    3. x, y and ``m`` descend ``F(y) / c + G`` together, with ``z`` and ``l`` fixed, where
       ``G = f(y) + l h(y) - |l - m|^2 / (2 gamma2) - f(z) - m h(z) - |z - y|^2 / (2 gamma1)``.

    The paper has one inner step; with more, all but the step of x repeat. For what BOAT calls
    GAFFO, see :class:`BoatGAFFO`.

    Yao et al. 2024, *Overcoming Lower-Level Constraints in Bilevel Optimization: A Novel Approach
    with Regularized Gap Functions* (BiC-GAFFA).

    Args:
        constraints: ``h(batch, hyper, model)`` on the training batch, giving a Tensor whose
            entries must not be positive. It may read both levels, and should be convex in y.
        penalty: The first ``c``.
        power: How fast ``c`` grows.
        gamma1: The proximal step in y.
        gamma2: The proximal step in the multipliers.
        lr: The rate of ``z``, by default the inner one.
        multiplier_lr: The rate of ``m``.
        multiplier_bound: ``m`` stays between 0 and this.

    Example:
        >>> from boat_ms.methods import GAFFO
        >>> def within_budget(batch, hyper, model):
        ...     return (model.weight**2).sum() - hyper.budget
        >>> method = GAFFO(constraints=within_budget)
    """

    constraints: Callable[..., Any] | None = None
    penalty: float = 10.0
    power: float = 0.25
    gamma1: float = 10.0
    gamma2: float = 1.0
    lr: float | None = None
    multiplier_lr: float = 0.1
    multiplier_bound: float = 100.0

    def _check_options(self) -> None:
        require.function_or_none(self, "constraints")
        require.positive(self, "penalty", "gamma1", "gamma2", "multiplier_lr", "multiplier_bound")
        require.fraction(self, "power")
        require.positive_or_none(self, "lr")

    def check(self, setup: Setup) -> None:
        require.single_loop(self, setup)
        require.rate_for_copy(self, setup, self.lr)

    def initial_state(self, problem: Bilevel) -> State:
        y = problem.start.y
        return {"z": y, "m": xp.zeros_like(self._bind(problem).value(problem.x, y))}

    def hypergradient(self, problem: Bilevel, state: State) -> Estimate:
        x, c = problem.x, self.penalty * (problem.iteration + 1) ** self.power
        mixed = problem.mixture(outer=1 / c)

        def body(point: Iterate, carry: Any, k: int) -> tuple[Iterate, Any, Any]:
            y, f, h, (z, m) = point.y, problem.regularised(), self._bind(problem), carry
            proximal = f + Linear(h.grad_y(x, z, m)) + Quadratic(1 / self.gamma1, y)
            z = problem.descend(proximal, z, lr=rate_of(self.lr, problem, point))
            best = xp.maximum(m + h.value(x, y) * self.gamma2, 0.0)
            push = Linear(h.grad_y(x, y, best) - (y - z) / self.gamma1)
            point = problem.step(point, loss=lambda f: mixed(f) + push)
            new = m - ((best - m) / self.gamma2 - h.value(x, z)) * self.multiplier_lr
            new = xp.minimum(xp.maximum(new, 0.0), self.multiplier_bound)
            return point, (z, new), (y, f, h, best, m)

        end, (z, m), (y, f, h, best, old) = repeat(problem, body, (state["z"], state["m"]))
        gap = f.grad_x(x, y) - f.grad_x(x, z) + h.grad_x(x, y, best) - h.grad_x(x, z, old)
        return Estimate(problem.F.grad_x(x, y) / c + gap, end, {"z": z, "m": m})

    def _bind(self, problem: Bilevel) -> Objective:
        if self.constraints is None:
            return Quadratic(0.0)  # 0 <= 0
        return problem.objective(self.constraints, scalar=False)
