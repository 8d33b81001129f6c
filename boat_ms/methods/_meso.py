"""The Moreau-envelope method."""

from __future__ import annotations

from dataclasses import dataclass

from boat_ms._engine.transforms import xp
from boat_ms.methods import _requirements as require
from boat_ms.methods._base import Estimate, Method, Setup, State
from boat_ms.methods._bilevel import Bilevel
from boat_ms.methods._objective import Objective
from boat_ms.methods._terms import Quadratic


@dataclass(kw_only=True)
class MESO(Method):
    """Penalise the gap between ``f`` and its Moreau envelope, which ``z`` tracks.

    With ``c = penalty * (t + 1)**power`` at outer step ``t``, in turn:

    1. y takes an inner step on ``F / c + f - proximal |y - z|^2 / 2``.
    2. ``z`` takes a step on ``f + proximal |z - y|^2 / 2``.
    3. ``g = dF/dx(y) / c + df/dx(y) - df/dx(z)``.

    This is the paper's cycle, begun at its step of y, which needs the new x. The paper has one
    inner step; with more, the first two lines repeat. ``f`` need not be convex.

    Liu et al. 2024, *Moreau Envelope for Nonconvex Bi-Level Optimization: A Single-loop and
    Hessian-free Solution Strategy* (MEHA).

    Args:
        penalty: The first ``c``. The bias is of order ``1 / c``.
        power: How fast ``c`` grows.
        proximal: One over the envelope's ``gamma``. It should exceed the most negative curvature
            of ``f``.
        lr: The rate of ``z``, by default the inner one.

    Example:
        >>> from boat_ms.methods import MESO
        >>> method = MESO(penalty=10.0, proximal=0.1)
    """

    penalty: float = 10.0
    power: float = 0.25
    proximal: float = 0.01
    lr: float | None = None

    def __post_init__(self) -> None:
        require.positive(self, "penalty", "proximal")
        require.fraction(self, "power")
        require.positive_or_none(self, "lr")

    def check(self, setup: Setup) -> None:
        self.__post_init__()
        require.single_loop(self, setup)
        require.rate_for_copy(self, setup, self.lr)

    def initial_state(self, problem: Bilevel) -> State:
        return {"z": problem.start.y}

    def hypergradient(self, problem: Bilevel, state: State) -> Estimate:
        x, point, z, t = problem.x, problem.start, state["z"], problem.iteration
        # The step of y ends the paper's previous cycle.
        before, c = (self.penalty * n**self.power for n in (max(t, 1), t + 1))

        def penalised(f: Objective) -> Objective:
            return problem.mixture(outer=1 / before)(f) + Quadratic(-self.proximal, z)

        for _ in xp.loop(problem.steps):
            rate = self.lr or problem.learning_rate(point)
            point = problem.step(point, loss=penalised)
            f = problem.regularised()
            z = problem.descend(f + Quadratic(self.proximal, point.y), z, lr=rate)
        gap = f.grad_x(x, point.y) - f.grad_x(x, z)
        return Estimate(problem.F.grad_x(x, point.y) / c + gap, point, {"z": z})
