"""Implicit differentiation with conjugate gradients."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass

from boat_ms import linalg
from boat_ms._engine.transforms.lazy import Array
from boat_ms.methods import _requirements as require
from boat_ms.methods._implicit import Implicit


@dataclass
class CG(Implicit):
    """Implicit differentiation with conjugate gradients: ``g = dF/dx - J H^-1 dF/dy``.

    Pedregosa 2016, *Hyperparameter Optimization with Approximate Gradient*.

    Args:
        steps: The most Hessian products.
        tol: Stop at this residual, relative to the right-hand side; 0 runs every step.
        damping: Added to the Hessian's diagonal, for one that is singular or indefinite.

    Example:
        >>> import boat_ms as boat
        >>> boat.CG(steps=10, tol=1e-6)
        CG(steps=10, tol=1e-06, damping=0.0)
    """

    steps: int = 10
    tol: float = 1e-6
    _: KW_ONLY
    damping: float = 0.0

    def _check_options(self) -> None:
        require.count(self, "steps", 1)
        require.not_negative(self, "tol", "damping")

    def solve(self, hessian: linalg.Matvec, b: Array) -> linalg.Solution:
        return linalg.cg(hessian, b, steps=self.steps, tol=self.tol)
