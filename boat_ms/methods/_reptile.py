"""Reptile."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from boat_ms.methods import _requirements as require
from boat_ms.methods._base import Estimate, Method, Setup, State
from boat_ms.methods._problem import Bilevel


@dataclass
class Reptile(Method):
    """Move the initialisation towards the adapted parameters: ``g = y_0 - y_K``.

    The outer loss is only reported; the validation batch does not affect the step. With one inner
    step this is plain training on all tasks, so take several.

    Nichol et al. 2018, *On First-Order Meta-Learning Algorithms*.

    Example:
        >>> import boat_ms as boat
        >>> method = boat.Reptile()
    """

    nested: ClassVar[bool] = True
    allows_changed_gradients: ClassVar[bool] = True

    def check(self, setup: Setup) -> None:
        require.initialisation(self, setup)
        require.inner_steps(self, setup)
        require.fixed_rate(self, setup)
        if setup.shared_size < setup.outer_size:
            raise self.refuse(
                "an outer parameter that the inner optimizer does not hold would never move. "
                "Give both optimizers the same parameters, or use FirstOrder."
            )

    def hypergradient(self, problem: Bilevel, state: State) -> Estimate:
        end = problem.solve()
        return Estimate(problem.to_outer(problem.start.y - end.y), end)
