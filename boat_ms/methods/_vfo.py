"""The value-function method with a dynamic barrier."""

from __future__ import annotations

from dataclasses import dataclass

from boat_ms._engine.transforms import xp
from boat_ms.methods import _requirements as require
from boat_ms.methods._base import Estimate, Method, Setup, State
from boat_ms.methods._problem import Bilevel


@dataclass(kw_only=True)
class VFO(Method):
    """Descend ``F`` in x and y together, bent just enough to lower the gap ``q = f(y) - f(z)``.

    ``z`` is y after the inner ``steps`` of plain descent on ``f``. With gradients over both x and
    y, each takes one step of its optimizer along ``dF + w dq``, where
    ``w = max(0, (phi - <dF, dq>) / |dq|^2)``.

    Ye et al. 2022, *BOME! Bilevel Optimization Made Easy: A Simple First-Order Approach*.

    Args:
        eta: How fast the gap must fall.
        barrier: ``"gradient"`` for ``phi = eta |dq|^2``, or ``"value"`` for ``phi = eta q``.
        lr: The rate of ``z``, by default the inner one.

    Example:
        >>> from boat_ms.methods import VFO
        >>> method = VFO(eta=0.5)
    """

    eta: float = 0.5
    barrier: str = "gradient"
    lr: float | None = None

    def _check_options(self) -> None:
        require.positive(self, "eta")
        require.choice(self, "barrier", "gradient", "value")
        require.positive_or_none(self, "lr")

    def check(self, setup: Setup) -> None:
        require.single_loop(self, setup)

    def _real_steps(self, steps: int) -> int:
        return 1

    def hypergradient(self, problem: Bilevel, state: State) -> Estimate:
        x, y, F, f = problem.x, problem.start.y, problem.F, problem.regularised()
        z = problem.descend(f, y, steps=problem.steps, lr=self.lr)
        q_x = f.grad_x(x, y) - f.grad_x(x, z)
        q_y = problem.free_directions(problem.start)(f.grad_y(x, y))
        squared = xp.dot(q_x, q_x) + xp.dot(q_y, q_y)
        phi = self.eta * (squared if self.barrier == "gradient" else f.value(x, y) - f.value(x, z))
        along = xp.dot(F.grad_x(x, y), q_x) + xp.dot(F.grad_y(x, y), q_y)
        w = xp.maximum((phi - along) / (squared + 1e-12), 0.0)
        end = problem.step(problem.start, loss=problem.mixture(inner=w, outer=1.0))
        return Estimate(F.grad_x(x, y) + w * q_x, end)
