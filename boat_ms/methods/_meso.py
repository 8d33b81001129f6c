"""The Moreau-envelope method."""

from __future__ import annotations

from dataclasses import dataclass

from boat_ms._engine.transforms import xp
from boat_ms._engine.transforms.lazy import Array
from boat_ms.methods import _requirements as require
from boat_ms.methods._base import Estimate, Method, Setup, State
from boat_ms.methods._iterates import Iterate
from boat_ms.methods._problem import Bilevel
from boat_ms.methods._single_loop import rate_of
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

    def _check_options(self) -> None:
        require.positive(self, "penalty", "proximal")
        require.fraction(self, "power")
        require.positive_or_none(self, "lr")

    def check(self, setup: Setup) -> None:
        require.single_loop(self, setup)
        require.rate_for_copy(self, setup, self.lr)

    def initial_state(self, problem: Bilevel) -> State:
        return {"z": problem.start.y}

    def hypergradient(self, problem: Bilevel, state: State) -> Estimate:
        x, t = problem.x, problem.iteration
        # The step of y ends the paper's previous cycle.
        before, c = (self.penalty * n**self.power for n in (xp.maximum(t, 1), t + 1))
        mixed = problem.mixture(outer=1 / before)

        def body(point: Iterate, z: Array, k: int) -> tuple[Iterate, Array, None]:
            rate = rate_of(self.lr, problem, point)
            point = problem.step(point, loss=lambda f: mixed(f) + Quadratic(-self.proximal, z))
            proximal = problem.regularised() + Quadratic(self.proximal, point.y)
            return point, problem.descend(proximal, z, lr=rate), None

        point, z, _ = problem.scan(body, problem.start, state["z"])
        f = problem.regularised()
        gap = f.grad_x(x, point.y) - f.grad_x(x, z)
        return Estimate(problem.F.grad_x(x, point.y) / c + gap, point, {"z": z})
