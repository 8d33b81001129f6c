"""Inner steps that also descend the outer loss."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

from boat_ms.methods import _requirements as require
from boat_ms.methods._base import State
from boat_ms.methods._objective import Objective
from boat_ms.methods._problem import Bilevel
from boat_ms.methods._wrapper import Wrapper


@dataclass
class GDA(Wrapper):
    """Gradient descent aggregation: inner step ``k`` descends ``a_k F + (1 - a_k) f``.

    Where ``f`` has many minima, this heads for the one that is best for ``F``. The weight
    ``a_k = alpha * decay**k`` starts again at each outer step. An implicit method differentiates
    the mixture of the last step.

    Liu et al. 2020, *A Generic First-Order Algorithmic Framework for Bi-Level Programming Beyond
    Lower-Level Singleton* (BDA).

    Args:
        method: What gives the hypergradient, by default :class:`Unroll`.
        alpha: The first weight of ``F``, from 0 to 1.
        decay: Its factor for each step. None gives the paper's ``alpha / (k + 1)``.
        loss: A mixture of your own: ``loss((train_batch, val_batch, a_k), hyper, model)``.

    Example:
        >>> from boat_ms.methods import GDA, Unroll
        >>> method = GDA(Unroll(), alpha=0.5, decay=0.9)
    """

    _: KW_ONLY
    alpha: float = 0.5
    decay: float | None = 0.9
    loss: Callable[..., Any] | None = None

    def _check_options(self) -> None:
        super()._check_options()
        require.fraction(self, "alpha")
        if self.decay is not None:
            require.positive(self, "decay")
            require.fraction(self, "decay")
        require.function_or_none(self, "loss")

    def dynamics(self, problem: Bilevel, state: State) -> Bilevel:
        def mixed(f: Objective, k: int) -> Objective:
            weight = self.alpha / (k + 1) if self.decay is None else self.alpha * self.decay**k
            return aggregate(problem, weight, self.loss, k)(f)

        return self.method.dynamics(problem.reshaped(mixed), state)


def aggregate(
    problem: Bilevel, weight: float, loss: Callable[..., Any] | None, k: int
) -> Callable[[Objective], Objective]:
    """Gives ``F`` this weight in the loss of step ``k``, through the user's mixture if any."""
    if loss is None:
        return problem.mixture(inner=1 - weight, outer=weight)
    return lambda f: problem.joint_objective(loss, weight).redrawn(k + 1)
