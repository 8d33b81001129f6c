"""Penalty-based gradient descent."""

from __future__ import annotations

from dataclasses import dataclass

from boat_ms._engine.transforms import xp
from boat_ms.methods import _requirements as require
from boat_ms.methods._base import Estimate, Method, Setup, State
from boat_ms.methods._problem import Bilevel
from boat_ms.methods._terms import Linear


@dataclass(kw_only=True)
class PGDO(Method):
    """x and y each take one step of their optimizer on ``min(1, 1 / gamma) (F + gamma P)``.

    The penalty ``P`` is ``f(y) - f(z)``, where a warm-started copy ``z`` takes the inner ``steps``
    of plain descent on ``f``; or it is ``|df/dy|^2``. The bias is of order ``1 / gamma``.

    Shen and Chen 2023, *On Penalty-based Bilevel Gradient Descent Method* (V-PBGD and G-PBGD).

    Args:
        gamma_init: The first ``gamma``.
        gamma_max: The last, or ``gamma_init`` if that is larger.
        gamma_steps: The number of outer steps over which it rises, linearly.
        penalty: ``"difference"``, or ``"gradient"``, which needs second derivatives but no ``z``.
        lr: The rate of ``z``, by default the inner one.
        ahead: First take the inner steps on ``f`` with y itself. This is BOAT's addition.

    Example:
        >>> from boat_ms.methods import PGDO
        >>> method = PGDO(gamma_init=1.0, gamma_max=100.0, gamma_steps=1000)
    """

    gamma_init: float = 10.0
    gamma_max: float = 100.0
    gamma_steps: int = 1000
    penalty: str = "difference"
    lr: float | None = None
    ahead: bool = False

    def _check_options(self) -> None:
        require.not_negative(self, "gamma_init", "gamma_max")
        require.count(self, "gamma_steps", 1)
        require.choice(self, "penalty", "difference", "gradient")
        require.positive_or_none(self, "lr")
        require.flags(self, "ahead")
        if not (self.gamma_init or self.gamma_max):
            raise self.refuse("with `gamma` always 0 it ignores the inner loss. Raise `gamma_max`.")

    def check(self, setup: Setup) -> None:
        require.single_loop(self, setup)
        if self.penalty == "difference":
            require.rate_for_copy(self, setup, self.lr)
        elif setup.constrained:
            raise self.refuse(
                'the inner gradient need not vanish under constraints. Use penalty="difference".'
            )

    def initial_state(self, problem: Bilevel) -> State:
        return {"z": problem.start.y}

    def _real_steps(self, steps: int) -> int:
        return 1 + steps * self.ahead

    def hypergradient(self, problem: Bilevel, state: State) -> Estimate:
        rise = xp.maximum(self.gamma_max - self.gamma_init, 0.0)
        gamma = self.gamma_init + rise * xp.minimum(problem.iteration / self.gamma_steps, 1.0)
        scale = 1 / xp.maximum(gamma, 1.0)
        point = problem.solve() if self.ahead else problem.start
        x, y, z, f = problem.x, point.y, state["z"], problem.regularised()
        if self.penalty == "difference":
            z = problem.descend(f, z, steps=problem.steps, lr=self.lr)
            p_x = f.grad_x(x, y) - f.grad_x(x, z)
            end = problem.step(point, loss=problem.mixture(inner=gamma * scale, outer=scale))
        else:
            twice = f.grad_y(x, y) * 2
            p_x, p_y = f.cross(x, y, twice), Linear(f.hvp(x, y, twice) * (gamma * scale))
            outer_only = problem.mixture(inner=0.0, outer=scale)
            end = problem.step(point, loss=lambda f: outer_only(f) + p_y)
        return Estimate((problem.F.grad_x(x, y) + p_x * gamma) * scale, end, {"z": z})
