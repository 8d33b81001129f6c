"""Implicit differentiation: the hypergradient from one linear solve at the inner solution."""

from __future__ import annotations

import abc
from collections.abc import Callable
from dataclasses import replace
from typing import ClassVar

from boat_ms import linalg
from boat_ms._engine.transforms.lazy import Array
from boat_ms.errors import BoatTypeError
from boat_ms.methods import _requirements as require
from boat_ms.methods._base import Estimate, Method, Setup, State
from boat_ms.methods._iterates import Iterate
from boat_ms.methods._problem import Bilevel

Solver = Callable[[linalg.Matvec, Array], linalg.Solution]


class Implicit(Method):
    """``g = dF/dx - J v`` with ``H v = dF/dy``. A subclass says how to solve for ``v``.

    This is exact where the inner solve has converged and ``H`` is invertible. ``H`` includes the
    inner optimizer's weight decay, and leaves out directions that a constraint blocks. Under
    AdamW it differentiates the fixed point of the update, with the gradient's variance held fixed.
    """

    nested: ClassVar[bool] = True
    #: Added to the diagonal of ``H``.
    damping: float = 0.0

    @abc.abstractmethod
    def solve(self, hessian: linalg.Matvec, b: Array) -> linalg.Solution:
        """Solve ``hessian(v) = b``."""

    def check(self, setup: Setup) -> None:
        require.minimiser(self, replace(setup, decoupled_decay=False))

    def hypergradient(self, problem: Bilevel, state: State) -> Estimate:
        return differentiate(problem, problem.solve(), self._solver(problem), self.damping)

    def _solver(self, problem: Bilevel) -> Solver:
        return self.solve


def differentiate(problem: Bilevel, end: Iterate, solve: Solver, damping: float) -> Estimate:
    x, F, free = problem.x, problem.F, problem.free_directions(end)
    v = solve(problem.hessian(end, damping), free(F.grad_y(x, end.y)))
    return Estimate(F.grad_x(x, end.y) + problem.indirect(end, v.value), end, solve=v)


def require_solver(method: Method, solver: object) -> None:
    if not isinstance(solver, Implicit):
        raise BoatTypeError(
            f"{type(method).__name__}'s solver must be an implicit method, such as CG() or "
            f"Neumann(), not {solver!r}."
        )
