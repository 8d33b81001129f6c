"""Implicit differentiation: the hypergradient from one linear solve at the inner solution."""

from __future__ import annotations

import abc
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

from boat_ms import linalg
from boat_ms._engine.transforms.lazy import Array
from boat_ms._support import checks
from boat_ms.errors import BoatTypeError
from boat_ms.methods import _requirements as require
from boat_ms.methods._base import Estimate, Method, Setup, State
from boat_ms.methods._bilevel import Bilevel
from boat_ms.methods._dynamics import Iterate

Solver = Callable[[linalg.Matvec, Array], linalg.Solution]


class Implicit(Method):
    """``g = dF/dx - J v`` with ``H v = dF/dy``. A subclass says how to solve for ``v``.

    This is exact where the inner solve has converged and ``H`` is invertible. ``H`` includes the
    inner optimizer's weight decay, and leaves out directions that a constraint blocks.
    """

    nested: ClassVar[bool] = True
    #: Added to the diagonal of ``H``.
    damping: float = 0.0

    @abc.abstractmethod
    def solve(self, hessian: linalg.Matvec, b: Array) -> linalg.Solution:
        """Solve ``hessian(v) = b``."""

    def check(self, setup: Setup) -> None:
        require.minimiser(self, setup)

    def hypergradient(self, problem: Bilevel, state: State) -> Estimate:
        return differentiate(problem, problem.solve(), self._solver(problem), self.damping)

    def _solver(self, problem: Bilevel) -> Solver:
        return self.solve


def differentiate(problem: Bilevel, end: Iterate, solve: Solver, damping: float) -> Estimate:
    x, F, free = problem.x, problem.F, problem.free_directions(end)
    v = solve(problem.hessian(end, damping), free(F.grad_y(x, end.y)))
    indirect = problem.stationary(end).cross(x, end.y, free(v.value))
    return Estimate(F.grad_x(x, end.y) - indirect, end, solve=v)


def require_solver(method: Method, solver: object) -> None:
    if not isinstance(solver, Implicit):
        raise BoatTypeError(
            f"{type(method).__name__}'s solver must be an implicit method, such as CG() or "
            f"Neumann(), not {solver!r}."
        )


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

    def __post_init__(self) -> None:
        checks.count("CG's steps", self.steps, 1)
        checks.number("CG's tol", self.tol)
        checks.number("CG's damping", self.damping)

    def check(self, setup: Setup) -> None:
        self.__post_init__()
        super().check(setup)

    def solve(self, hessian: linalg.Matvec, b: Array) -> linalg.Solution:
        return linalg.cg(hessian, b, steps=self.steps, tol=self.tol)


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

    def __post_init__(self) -> None:
        checks.count("Neumann's steps", self.steps)
        if self.step_size is not None:
            checks.number("Neumann's step_size", self.step_size, positive=True)
        checks.number("Neumann's tol", self.tol)
        checks.number("Neumann's damping", self.damping)

    def check(self, setup: Setup) -> None:
        self.__post_init__()
        super().check(setup)

    def solve(self, hessian: linalg.Matvec, b: Array) -> linalg.Solution:
        return linalg.neumann(hessian, b, steps=self.steps, step_size=self.step_size, tol=self.tol)
