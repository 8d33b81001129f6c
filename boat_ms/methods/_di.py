"""A learned start for the inner solve."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

from boat_ms.methods import _requirements as require
from boat_ms.methods._base import Estimate, Setup, State
from boat_ms.methods._problem import Bilevel
from boat_ms.methods._recorded import Recorded, Truncated, record
from boat_ms.methods._unroll import Unroll
from boat_ms.methods._wrapper import Wrapper


@dataclass
class DI(Wrapper):
    """Dynamic initialisation: each solve starts from ``z``, and ``z -= lr * dF(x, y_K)/dz``.

    This steers a non-convex inner problem towards the minimum that is best for ``F``. The
    derivative in ``z`` is always by reverse mode, whatever gives the one in x. ``z`` begins at the
    inner parameters and respects their constraints; the model receives the last iterate.

    Liu et al. 2021, *Towards Gradient-based Bilevel Optimization with Non-convex Followers and
    Beyond*. Its IAPTT-GM is ``DI(PTT(Unroll()))``.

    Args:
        method: What gives the hypergradient, by default :class:`Unroll`.
        lr: The learning rate of ``z``.

    Example:
        >>> from boat_ms.methods import DI, PTT, Unroll
        >>> method = DI(PTT(Unroll()), lr=0.1)
    """

    _: KW_ONLY
    lr: float = 0.1

    def _check_options(self) -> None:
        super()._check_options()
        require.not_negative(self, "lr")

    def check(self, setup: Setup) -> None:
        if setup.initialisation:
            raise self.refuse(
                "both optimizers hold a parameter, so the start is learned already. Remove DI."
            )
        super().check(setup)

    def initial_state(self, problem: Bilevel) -> State:
        return self.method.initial_state(problem) | {"start": problem.start.y}

    def dynamics(self, problem: Bilevel, state: State) -> Bilevel:
        return self.method.dynamics(problem.restarted(state["start"]), state)

    def hypergradient(self, problem: Bilevel, state: State) -> Estimate:
        end, path = record(problem)
        estimate = self.method.hypergradient(Recorded(problem, path), state)
        slope = estimate.start_grad
        if slope is None:
            judged = Recorded(problem, path, _stop(estimate, path))
            slope = Unroll().hypergradient(judged, {}).start_grad
        assert slope is not None
        start = problem.project(state["start"] - slope * self.lr)
        return replace(estimate, end=end, state=estimate.state | {"start": start})


def _stop(estimate: Estimate, path: Any) -> Any:
    """The step after which a method such as PTT has judged the solve, if not the last."""
    if isinstance(estimate, Truncated):
        return estimate.stop
    if estimate.at is None:
        return None
    return next((k for k, point in enumerate(path, 1) if point.y is estimate.at), None)
