"""Alternating descent."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from boat_ms.methods import _requirements as require
from boat_ms.methods._base import Estimate, Method, Setup, State
from boat_ms.methods._problem import Bilevel


@dataclass
class ALTO(Method):
    """Take the inner steps, then ``g = dF/dx`` with y held fixed.

    It ignores how y responds to x, as in GAN training or first-order DARTS. An outer loss that
    does not read x would give zero, and is an error at the first step.

    Example:
        >>> from boat_ms.methods import ALTO
        >>> method = ALTO()
    """

    nested: ClassVar[bool] = True
    allows_changed_gradients: ClassVar[bool] = True

    def check(self, setup: Setup) -> None:
        require.fixed_rate(self, setup)
        if setup.initialisation:
            raise self.refuse("it would give the initialisation no gradient. Use FirstOrder.")

    def hypergradient(self, problem: Bilevel, state: State) -> Estimate:
        if not problem.has_direct_gradient():
            raise self.refuse(
                "the outer loss does not read the outer parameters, so their gradient would "
                "always be zero. Use Unroll, CG or F2SA."
            )
        end = problem.solve()
        return Estimate(problem.F.grad_x(problem.x, end.y), end)
