"""The fully first-order penalty method."""

from __future__ import annotations

from dataclasses import dataclass

from boat_ms._engine.transforms import xp
from boat_ms.methods import _requirements as require
from boat_ms.methods._base import Estimate, Method, Setup, State
from boat_ms.methods._bilevel import Bilevel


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

    def __post_init__(self) -> None:
        require.positive(self, "penalty", "max_penalty")
        require.not_negative(self, "growth")
        require.positive_or_none(self, "lr")
        if self.max_penalty < self.penalty:
            raise self.refuse("`max_penalty` is below `penalty`. Raise it.")

    def check(self, setup: Setup) -> None:
        self.__post_init__()
        require.single_loop(self, setup)
        require.rate_for_copy(self, setup, self.lr)

    def initial_state(self, problem: Bilevel) -> State:
        return {"z": problem.start.y}

    def hypergradient(self, problem: Bilevel, state: State) -> Estimate:
        x, point, z = problem.x, problem.start, state["z"]
        c = min(self.penalty + self.growth * problem.iteration, self.max_penalty)
        penalised = problem.mixture(outer=1 / c)
        for _ in xp.loop(problem.steps):
            rate = self.lr or problem.learning_rate(point)
            point = problem.step(point, loss=penalised)
            f = problem.regularised()
            z = problem.descend(f, z, lr=rate)
        gap = f.grad_x(x, point.y) - f.grad_x(x, z)
        return Estimate(problem.F.grad_x(x, point.y) + gap * c, point, {"z": z})
