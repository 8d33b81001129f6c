"""Implicit MAML."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import ClassVar

from boat_ms._engine.transforms import xp
from boat_ms._engine.transforms.lazy import Array
from boat_ms.methods import _requirements as require
from boat_ms.methods._base import Estimate, Method, Setup, State
from boat_ms.methods._cg import CG
from boat_ms.methods._implicit import Implicit, require_solver
from boat_ms.methods._objective import Objective
from boat_ms.methods._problem import Bilevel


@dataclass(kw_only=True)
class IMAML(Method):
    """Implicit MAML: the inner steps descend ``f + proximal * |y - x|^2 / 2``.

    The solution then depends on the initialisation ``x`` however long the solve runs, and
    ``g = (I + H / proximal)^-1 dF/dy`` needs no trajectory. ``outer.evaluate`` adapts with the
    proximal term too; ``inner.adapt`` knows no outer method and leaves it out.

    Rajeswaran et al. 2019, *Meta-Learning with Implicit Gradients*.

    Args:
        proximal: The strength of the pull towards the initialisation. It should exceed the most
            negative curvature of ``f``, and times the inner rate stay below 1.
        solver: The implicit method that solves the linear system, by default five steps of CG.

    Example:
        >>> import boat_ms as boat
        >>> method = boat.IMAML(proximal=2.0, solver=boat.CG(steps=5))
    """

    proximal: float = 1.0
    solver: Implicit = field(default_factory=lambda: CG(5))

    nested: ClassVar[bool] = True

    def _check_options(self) -> None:
        require.positive(self, "proximal")
        require_solver(self, self.solver)

    def check(self, setup: Setup) -> None:
        require.initialisation(self, setup)
        self.solver.check(replace(setup, initialisation=False))

    def initial_state(self, problem: Bilevel) -> State:
        return self.solver.initial_state(problem)

    def dynamics(self, problem: Bilevel, state: State) -> Bilevel:
        return self.adaptation(problem)

    def adaptation(self, problem: Bilevel) -> Bilevel:
        pull = _Distance(problem) * self.proximal
        return problem.reshaped(lambda f, k: f + pull)

    def hypergradient(self, problem: Bilevel, state: State) -> Estimate:
        return self.solver.hypergradient(problem, state)


@dataclass(frozen=True, eq=False)
class _Distance(Objective):
    """``|y - x|^2 / 2`` over the parameters that are initialisations."""

    problem: Bilevel

    def evaluate(self, oracle: str, x: Array, y: Array, v: Array | None = None) -> Array:
        up, down = self.problem.to_outer, self.problem.to_inner
        if v is not None:
            return down(up(v)) if oracle == "hvp" else -(up if oracle == "cross" else down)(v)
        offset = down(up(y) - x)
        if oracle == "value":
            return xp.dot(offset, offset) * 0.5
        return offset if oracle == "grad_y" else -up(offset)
