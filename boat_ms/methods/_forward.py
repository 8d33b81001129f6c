"""Forward-mode differentiation through the inner steps."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from boat_ms._engine.transforms import xp
from boat_ms.methods import _requirements as require
from boat_ms.methods._base import Estimate, Method, Setup, State
from boat_ms.methods._iterates import Carried, Iterate, Point, Sensitivity
from boat_ms.methods._problem import Bilevel


@dataclass(kw_only=True)
class Forward(Method):
    """The gradient of :class:`Unroll`, in memory that does not grow with the inner steps.

    For each outer number ``x_j``, the tangent ``t_j = dy/dx_j`` moves with the solve:
    ``t_j = dU/dy t_j + dU/dx_j``. Then ``g_j = dF/dx_j + dF/dy t_j``. Time grows with the count of
    outer numbers, so this is for a few. A learned rate must be a single number.

    Franceschi et al. 2017, *Forward and Reverse Gradient-Based Hyperparameter Optimization*.

    Args:
        max_size: Refuse a problem with more outer numbers than this.

    Example:
        >>> import boat_ms as boat
        >>> method = boat.Forward()
    """

    max_size: int = 32

    nested: ClassVar[bool] = True

    def _check_options(self) -> None:
        require.count(self, "max_size", 1)

    def check(self, setup: Setup) -> None:
        if setup.outer_size > self.max_size:
            raise self.refuse(
                f"it makes one pass for each of the {setup.outer_size} outer numbers. Use "
                "Unroll(recompute=True) for the same gradient, or raise `max_size`."
            )

    def hypergradient(self, problem: Bilevel, state: State) -> Estimate:
        def body(before: Iterate, tangents: Any, k: int) -> tuple[Iterate, Any, None]:
            after = problem.step(before)
            return after, [problem.push(before, problem.move(after), t) for t in tangents], None

        x, F, names = problem.x, problem.F, Point.of(problem.start).slots
        axes = [xp.array(axis) for axis in np.eye(x.shape[0])]
        tangents = [Carried.of(Sensitivity(axis, problem.to_inner(axis)), names) for axis in axes]
        point, tangents, _ = problem.scan(body, problem.start, tangents)
        slope = F.grad_y(x, point.y)
        indirect = xp.stack([xp.dot(slope, tangent.y) for tangent in tangents])
        return Estimate(F.grad_x(x, point.y) + indirect, point)
