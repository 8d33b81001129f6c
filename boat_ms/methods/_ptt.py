"""Pessimistic trajectory truncation."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace

import numpy as np

from boat_ms._engine.transforms import xp
from boat_ms._engine.transforms.lazy import Array
from boat_ms.linalg import Solution
from boat_ms.methods import _requirements as require
from boat_ms.methods._base import Estimate, Setup, State
from boat_ms.methods._bilevel import Bilevel
from boat_ms.methods._recorded import Recorded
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
        path, losses, worst = [problem.start], [], xp.array(-np.inf)
        for _ in xp.loop(problem.steps):
            path.append(problem.step(path[-1]))
            losses.append(problem.F.value(problem.x, path[-1].y))
            worst = xp.maximum(worst, losses[-1])

        def ending_at(k: int) -> Estimate:
            found = self.method.hypergradient(Recorded(problem, path[: k + 1], varying=True), state)
            return replace(found, end=path[-1], at=path[k].y)

        # Tasks may differ in their worst step. Each takes the estimate for its own.
        last, *earlier = np.unique(xp.stack(losses).numpy().argmax(-1) + 1)[::-1].tolist()
        estimate = ending_at(last)
        for k in earlier:
            estimate = _choose(losses[k - 1] >= worst, ending_at(k), estimate)
            xp.flush()
        return estimate


def _choose(mine: Array, a: Estimate, b: Estimate) -> Estimate:
    solve = None
    if a.solve is not None:
        pairs = ((getattr(a.solve, f.name), getattr(b.solve, f.name)) for f in fields(Solution))
        solve = Solution(*(xp.where(mine, *pair) for pair in pairs))
    grad, at = xp.where(mine, a.grad, b.grad), xp.where(mine, a.at, b.at)
    return Estimate(grad, a.end, solve=solve, at=at)
