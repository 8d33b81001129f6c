"""Single-loop stochastic implicit differentiation."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from boat_ms._engine.transforms import xp
from boat_ms._engine.transforms.lazy import Array
from boat_ms.methods import _requirements as require
from boat_ms.methods._base import Estimate, Method, Setup, State
from boat_ms.methods._iterates import Iterate
from boat_ms.methods._problem import Bilevel
from boat_ms.methods._single_loop import rate_of, repeat


@dataclass(kw_only=True)
class SOBA(Method):
    """Move y, the linear system's solution ``v`` and x together, all from their old values.

    ``y`` takes an inner step, ``v += lr * (dF/dy - H v)`` and ``g = dF/dx - J v``. Each is linear
    in its batch's loss, so minibatches add no bias. The paper has one inner step; with more, y and
    ``v`` repeat theirs. ``v`` starts at zero and needs some outer steps to become right.

    Dagréou et al. 2022, *A Framework for Bilevel Optimization that Enables Stochastic and Global
    Variance Reduction Algorithms*.

    Args:
        lr: The learning rate of ``v``, by default the inner one. It must be below 2 over the
            Hessian's largest eigenvalue.

    Example:
        >>> import boat_ms as boat
        >>> method = boat.SOBA()
    """

    lr: float | None = None

    def _check_options(self) -> None:
        require.positive_or_none(self, "lr")

    def check(self, setup: Setup) -> None:
        require.single_loop(self, setup)

    def initial_state(self, problem: Bilevel) -> State:
        return {"v": xp.zeros_like(problem.start.y)}

    def hypergradient(self, problem: Bilevel, state: State) -> Estimate:
        x, F = problem.x, problem.F

        def body(point: Iterate, v: Array, k: int) -> tuple[Iterate, Array, Any]:
            y, rate = point.y, rate_of(self.lr, problem, point)
            point = problem.step(point)
            old = point.at(y)  # the batch of this step, at the parameters before it
            free = problem.free_directions(old)
            v = free(v)
            return point, v + (free(F.grad_y(x, y)) - problem.hessian(old)(v)) * rate, (old, v)

        end, v, (old, used) = repeat(problem, body, state["v"])
        grad = F.grad_x(x, old.y) - problem.stationary(old).cross(x, old.y, used)
        return Estimate(grad, end, {"v": v})
