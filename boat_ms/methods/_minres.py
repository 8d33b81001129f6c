"""Implicit differentiation where the Hessian may be indefinite."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass

from boat_ms import linalg
from boat_ms._engine.transforms.lazy import Array
from boat_ms.methods import _requirements as require
from boat_ms.methods._implicit import Implicit


@dataclass
class MINRES(Implicit):
    """Implicit differentiation with a solver that takes any symmetric ``H``.

    It goes on through negative curvature, where :class:`CG` stops, and its residual never grows.
    The result is the derivative of the stationary point that y is near, minimum or not.

    Paige and Saunders 1975, *Solution of Sparse Indefinite Systems of Linear Equations*.

    Args:
        steps: The most Hessian products.
        tol: Stop at this residual, relative to the right-hand side; 0 runs every step.
        damping: Added to the Hessian's diagonal.

    Example:
        >>> import boat_ms as boat
        >>> method = boat.MINRES(steps=20)
    """

    steps: int = 10
    tol: float = 1e-6
    _: KW_ONLY
    damping: float = 0.0

    def _check_options(self) -> None:
        require.count(self, "steps", 1)
        require.not_negative(self, "tol", "damping")

    def solve(self, hessian: linalg.Matvec, b: Array) -> linalg.Solution:
        return linalg.minres(hessian, b, steps=self.steps, tol=self.tol)
