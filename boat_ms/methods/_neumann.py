"""Implicit differentiation with the Neumann series."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass

from boat_ms import linalg
from boat_ms._engine.transforms.lazy import Array
from boat_ms.methods import _requirements as require
from boat_ms.methods._implicit import Implicit


@dataclass
class Neumann(Implicit):
    """Implicit differentiation with ``H^-1 ~ s * sum((I - s H)^i, i = 0..steps)``.

    Slower to converge than :class:`CG`, but smooth in ``H``, so it bears minibatch noise better.
    A step size under which the series grows is an error that names one that converges.

    Lorraine et al. 2020, *Optimizing Millions of Hyperparameters by Implicit Differentiation*.

    Args:
        steps: The number of Hessian products.
        step_size: ``s``. By default one over the largest eigenvalue, estimated with ten more.
        tol: Stop once a term is this small relative to the first; 0 runs every step.
        damping: Added to the Hessian's diagonal.

    Example:
        >>> import boat_ms as boat
        >>> boat.Neumann(steps=20)
        Neumann(steps=20, step_size=None, tol=0.0, damping=0.0)
    """

    steps: int = 10
    step_size: float | None = None
    _: KW_ONLY
    tol: float = 0.0
    damping: float = 0.0

    def _check_options(self) -> None:
        require.count(self, "steps")
        require.positive_or_none(self, "step_size")
        require.not_negative(self, "tol", "damping")

    def solve(self, hessian: linalg.Matvec, b: Array) -> linalg.Solution:
        return linalg.neumann(hessian, b, steps=self.steps, step_size=self.step_size, tol=self.tol)
