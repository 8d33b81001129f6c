"""Implicit differentiation with outer products for second derivatives."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from boat_ms._engine.transforms import xp
from boat_ms.methods import _requirements as require
from boat_ms.methods._base import Estimate, Method, Setup, State
from boat_ms.methods._problem import Bilevel


@dataclass(kw_only=True)
class IGA(Method):
    """``g = dF/dx - <dF/dy, df/dy> / (|df/dy|^2 + damping) * df/dx``.

    This is the implicit formula with ``H`` and ``J`` replaced by outer products of gradients. It
    costs one gradient of each loss, and is biased however well the inner problem is solved.

    Liu et al. 2024, *Learning with Constraint Learning: New Perspective, Solution Strategy and
    Various Applications*.

    Args:
        damping: Keeps the quotient finite as the inner gradient vanishes.

    Example:
        >>> from boat_ms.methods import IGA
        >>> method = IGA()
    """

    damping: float = 1e-6

    nested: ClassVar[bool] = True

    def _check_options(self) -> None:
        require.positive(self, "damping")

    def check(self, setup: Setup) -> None:
        require.minimiser(self, setup)

    def hypergradient(self, problem: Bilevel, state: State) -> Estimate:
        x, F, end = problem.x, problem.F, problem.solve()
        f = problem.stationary(end)
        slope = problem.free_directions(end)(f.grad_y(x, end.y))
        ratio = xp.dot(F.grad_y(x, end.y), slope) / (xp.dot(slope, slope) + self.damping)
        return Estimate(F.grad_x(x, end.y) - ratio * f.grad_x(x, end.y), end)
