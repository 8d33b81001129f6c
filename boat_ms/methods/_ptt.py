"""Pessimistic trajectory truncation."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from boat_ms._engine.ir import primitives as p
from boat_ms._engine.ir.graph import INDEX, Node
from boat_ms._engine.transforms import xp
from boat_ms._engine.transforms.lazy import Array
from boat_ms.linalg import Solution
from boat_ms.methods import _requirements as require
from boat_ms.methods._base import Estimate, Setup, State
from boat_ms.methods._iterates import Iterate
from boat_ms.methods._problem import Bilevel
from boat_ms.methods._recorded import Recorded, Truncated
from boat_ms.methods._wrapper import Wrapper


@dataclass
class PTT(Wrapper):
    """Differentiate the worst inner iterate: ``y_k`` with the largest ``F``, for k from 1 to K.

    ``method`` sees a solve that ended there, and the losses are reported there. The inner level
    still takes all K steps, and their iterates are kept.

    Liu et al. 2021, *Towards Gradient-based Bilevel Optimization with Non-convex Followers and
    Beyond*.

    Args:
        method: What gives the hypergradient, by default :class:`Unroll`.

    Example:
        >>> from boat_ms.methods import CG, PTT
        >>> method = PTT(CG())
    """

    def check(self, setup: Setup) -> None:
        require.inner_steps(self, setup)
        super().check(setup)

    def hypergradient(self, problem: Bilevel, state: State) -> Estimate:
        def body(point: Iterate, worst: Any, k: int) -> tuple[Iterate, Any, Iterate]:
            after = problem.step(point)
            loss = problem.F.value(problem.x, after.y)
            return (
                after,
                (xp.maximum(loss, worst[0]), xp.where(loss > worst[0], k + 1, worst[1])),
                after,
            )

        end, (_, stop), path = problem.scan(body, problem.start, (xp.array(-np.inf), xp.array(1.0)))

        def ending_at(k: Any) -> Estimate:
            found = self.method.hypergradient(Recorded(problem, path, k), state)
            at = path[k - 1].y
            return Truncated(found.grad, end, found.state, found.solve, at, found.start_grad, k)

        if isinstance(stop, Node):
            return ending_at(p.cast(stop, INDEX))
        # Tasks may differ in their worst step. Each takes the estimate for its own.
        first, *later = np.unique(stop.numpy()).astype(int).tolist()
        estimate = ending_at(first)
        for k in later:
            estimate = _choose(stop >= k, ending_at(k), estimate)
            xp.flush()
        return estimate


def _choose(mine: Array, a: Estimate, b: Estimate) -> Estimate:
    solve = None
    if a.solve is not None:
        pairs = ((getattr(a.solve, f.name), getattr(b.solve, f.name)) for f in fields(Solution))
        solve = Solution(*(xp.where(mine, *pair) for pair in pairs))
    grad, at = xp.where(mine, a.grad, b.grad), xp.where(mine, a.at, b.at)
    return Estimate(grad, a.end, solve=solve, at=at)
