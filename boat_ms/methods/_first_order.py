"""First-order MAML."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from boat_ms._engine.transforms import xp
from boat_ms._engine.transforms.lazy import Array
from boat_ms.methods import _requirements as require
from boat_ms.methods._base import Estimate, Method, Setup, State
from boat_ms.methods._iterates import Sensitivity
from boat_ms.methods._objective import Objective
from boat_ms.methods._problem import Bilevel
from boat_ms.methods._unroll import taped


@dataclass
class FirstOrder(Method):
    """First-order MAML: the initialisation gets ``dF/dy`` at the last inner iterate.

    This is :class:`Unroll` with every second derivative dropped. A learned rate, ``transform=``
    or ``prox=`` is differentiated with each step's gradient held constant; without one, no
    trajectory is kept. Any other outer parameter gets only its direct gradient ``dF/dx``.

    Finn et al. 2017, *Model-Agnostic Meta-Learning for Fast Adaptation of Deep Networks*.

    Example:
        >>> import boat_ms as boat
        >>> method = boat.FirstOrder()
    """

    nested: ClassVar[bool] = True
    allows_changed_gradients: ClassVar[bool] = True

    def check(self, setup: Setup) -> None:
        require.initialisation(self, setup)

    def hypergradient(self, problem: Bilevel, state: State) -> Estimate:
        x, F = problem.x, problem.F
        if not problem.learns_updates():
            end = problem.solve()
            return Estimate(F.grad_x(x, end.y) + problem.to_outer(F.grad_y(x, end.y)), end)
        end, pull_back = taped(problem, problem.start, problem.steps, _Flat)
        adjoint = Sensitivity(F.grad_x(x, end.y), F.grad_y(x, end.y))
        return Estimate(pull_back(adjoint).x + problem.to_outer(adjoint.y), end)


@dataclass(frozen=True, eq=False)
class _Flat(Objective):
    """A loss with its second derivatives dropped."""

    f: Objective

    def evaluate(self, oracle: str, x: Array, y: Array, v: Array | None = None) -> Array:
        if oracle in ("hvp", "cross"):
            return xp.zeros_like(y if oracle == "hvp" else x)
        return self.f.evaluate(oracle, x, y, v)
