"""Warm-started implicit differentiation."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from boat_ms import linalg
from boat_ms._engine.transforms import xp
from boat_ms._engine.transforms.lazy import Array
from boat_ms.linalg._solution import unit
from boat_ms.methods._base import Estimate, Setup, State
from boat_ms.methods._cg import CG
from boat_ms.methods._implicit import Implicit, differentiate, require_solver
from boat_ms.methods._nystrom import Nystrom
from boat_ms.methods._problem import Bilevel


@dataclass
class AmIGO(Implicit):
    """Implicit differentiation whose linear solve goes on from the last outer step's ``v``.

    A few products a step then add up to an exact solve. With :class:`Neumann` as the solver, this
    is the paper's gradient descent on ``v H v / 2 - v dF/dy``.

    Arbel and Mairal 2022, *Amortized Implicit Differentiation for Stochastic Bilevel
    Optimization*.

    Args:
        solver: The implicit method that solves for the correction to ``v``, by default five steps
            of CG. Its ``tol`` is relative to the residual that it starts from.

    Example:
        >>> import boat_ms as boat
        >>> method = boat.AmIGO(boat.CG(steps=3))
    """

    solver: Implicit = field(default_factory=lambda: CG(5))

    def _check_options(self) -> None:
        require_solver(self, self.solver)
        if isinstance(self.solver, AmIGO):
            raise self.refuse("its solver is warm-started already. Give it CG or Neumann.")
        if isinstance(self.solver, Nystrom):
            raise self.refuse(
                "Nystrom overshoots in the directions that it misses, so its corrections would "
                "grow from step to step. Give it CG or Neumann."
            )

    def check(self, setup: Setup) -> None:
        super().check(setup)
        self.solver.check(setup)

    def initial_state(self, problem: Bilevel) -> State:
        return {"v": xp.zeros_like(problem.start.y)}

    def solve(self, hessian: linalg.Matvec, b: Array) -> linalg.Solution:
        return self.solver.solve(hessian, b)

    def hypergradient(self, problem: Bilevel, state: State) -> Estimate:
        end = problem.solve()
        # A constraint may have become active since the last step.
        v = problem.free_directions(end)(state["v"])

        def solve(hessian: linalg.Matvec, b: Array) -> linalg.Solution:
            r = b - hessian(v)
            found = self.solve(hessian, r)
            whole = unit(b)[1]
            residual = xp.where(whole > 0, found.residual * unit(r)[1] / whole, 0.0)
            # What is left of a solved system is rounding, on which a breakdown means nothing.
            solved = (residual <= 1e-6) & (whole > 0)
            status = xp.where(solved, linalg.Status.CONVERGED.code, found.status)
            return replace(found, value=v + found.value, residual=residual, status=status)

        estimate = differentiate(problem, end, solve, self.solver.damping)
        assert estimate.solve is not None
        return replace(estimate, state={"v": estimate.solve.value})
