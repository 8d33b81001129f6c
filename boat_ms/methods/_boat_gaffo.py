"""The rule that BOAT documents under the name GAFFO."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from boat_ms._engine.transforms import xp
from boat_ms._engine.transforms.lazy import Array
from boat_ms.methods import _requirements as require
from boat_ms.methods._base import Estimate, Method, Setup, State
from boat_ms.methods._iad import paired
from boat_ms.methods._problem import Bilevel
from boat_ms.methods._single_loop import rate_of


@dataclass(kw_only=True)
class BoatGAFFO(Method):
    """BOAT's heuristic for learning an initialisation. It is not the paper's :class:`GAFFO`.

    With ``P`` the projection, and outer and inner parameters of the same shapes:

    1. ``y = P(x)`` if ``sync``; then ``y = P(y - lr df/dy)``.
    2. ``b = df/dy(y)`` and ``p = df/dy(P(y + sigma b))``.
    3. ``g = dF/dy(y) / gap_lambda - (p - b)``, negated if ``maximize``.

    The step is its own, so the inner optimizer's rule, ``steps`` and callbacks play no part.

    Args:
        gap_lambda: Divides the outer loss.
        sigma: The length of the probe.
        lr: The rate of the step, by default the inner one.
        sign: Step along the gradient's sign.
        maximize: Ascend the outer loss, as BOAT does by default.
        sync: Start from the outer parameters.
        projection: Gets the list of inner Parameters, and returns their projected values, or None
            after changing them in place. It runs uncompiled, after the inner ``constraints``.

    Example:
        >>> from boat_ms.methods import BoatGAFFO
        >>> method = BoatGAFFO(gap_lambda=0.01, maximize=False)
    """

    gap_lambda: float = 1.0
    sigma: float = 0.01
    lr: float | None = None
    sign: bool = False
    maximize: bool = True
    sync: bool = True
    projection: Callable[..., Any] | None = None

    def _check_options(self) -> None:
        require.positive(self, "gap_lambda")
        require.not_negative(self, "sigma")
        require.positive_or_none(self, "lr")
        require.flags(self, "sign", "maximize", "sync")
        require.function_or_none(self, "projection")

    def check(self, setup: Setup) -> None:
        require.fixed_rate(self, setup)
        if not setup.shared_size == setup.outer_size == setup.inner_size:
            paired(self, setup)
            if setup.initialisation:
                raise self.refuse("the levels share only some parameters. Share all, or none.")
        if setup.tasks and self.projection is not None:
            raise self.refuse(
                "`projection` sees one model, and Tasks have one each. Use the inner `constraints`."
            )

    def _real_steps(self, steps: int) -> int:
        return 0

    def hypergradient(self, problem: Bilevel, state: State) -> Estimate:
        def project(y: Array) -> Array:
            y = problem.project(y)
            return y if self.projection is None else problem.transform(self.projection, y)

        x, f, linked = problem.x, problem.f, problem.initialised_by_x()
        y = project(linked.start.y) if self.sync else problem.start.y
        slope, rate = f.grad_y(x, y), rate_of(self.lr, problem, problem.start)
        y = project(y - (xp.sign(slope) if self.sign else slope) * rate)
        base = f.grad_y(x, y)
        probe = f.grad_y(x, project(y + base * self.sigma))
        grad = linked.to_outer(problem.F.grad_y(x, y) / self.gap_lambda - (probe - base))
        return Estimate(-grad if self.maximize else grad, problem.start.at(y))
