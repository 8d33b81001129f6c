"""The fully first-order penalty method."""

from __future__ import annotations

from dataclasses import dataclass

from boat_ms._engine.transforms import xp
from boat_ms._engine.transforms.lazy import Array
from boat_ms.methods import _requirements as require
from boat_ms.methods._base import Estimate, Method, Setup, State
from boat_ms.methods._iterates import Iterate
from boat_ms.methods._problem import Bilevel
from boat_ms.methods._single_loop import rate_of


@dataclass(kw_only=True)
class F2SA(Method):
    """``g = dF/dx(y) + c (df/dx(y) - df/dx(z))``, from first derivatives alone.

    At each inner step y descends ``f + F / c`` and a second copy ``z`` descends ``f``, on the same
    batch. The bias is of order ``1 / c``, where ``c = min(penalty + growth * t, max_penalty)`` at
    outer step ``t``. The model holds y, which has seen the validation data with weight ``1 / c``.

    Kwon et al. 2023, *A Fully First-Order Method for Stochastic Bilevel Optimization*.

    Args:
        penalty: The first ``c``.
        growth: What each outer step adds to it.
        max_penalty: Its limit, since ``c`` also multiplies float32's rounding.
        lr: The rate of the plain descent of ``z``, by default the inner one.

    Example:
        >>> import boat_ms as boat
        >>> method = boat.F2SA(penalty=10.0, growth=0.1)
    """

    penalty: float = 10.0
    growth: float = 0.1
    max_penalty: float = 1000.0
    lr: float | None = None

    def _check_options(self) -> None:
        require.positive(self, "penalty", "max_penalty")
        require.not_negative(self, "growth")
        require.positive_or_none(self, "lr")
        if self.max_penalty < self.penalty:
            raise self.refuse("`max_penalty` is below `penalty`. Raise it.")

    def check(self, setup: Setup) -> None:
        require.single_loop(self, setup)
        require.rate_for_copy(self, setup, self.lr)

    def initial_state(self, problem: Bilevel) -> State:
        return {"z": problem.start.y}

    def hypergradient(self, problem: Bilevel, state: State) -> Estimate:
        c = xp.minimum(self.penalty + self.growth * problem.iteration, self.max_penalty)
        x, penalised = problem.x, problem.mixture(outer=1 / c)

        def body(point: Iterate, z: Array, k: int) -> tuple[Iterate, Array, None]:
            rate = rate_of(self.lr, problem, point)
            point = problem.step(point, loss=penalised)
            return point, problem.descend(problem.regularised(), z, lr=rate), None

        point, z, _ = problem.scan(body, problem.start, state["z"])
        f = problem.regularised()
        gap = f.grad_x(x, point.y) - f.grad_x(x, z)
        return Estimate(problem.F.grad_x(x, point.y) + gap * c, point, {"z": z})
