"""The value-function interior-point method."""

from __future__ import annotations

from dataclasses import dataclass

from boat_ms._engine.transforms import xp
from boat_ms._engine.transforms.lazy import Array
from boat_ms.methods import _requirements as require
from boat_ms.methods._base import Estimate, Method, Setup, State
from boat_ms.methods._iterates import Iterate
from boat_ms.methods._objective import Objective
from boat_ms.methods._problem import Bilevel
from boat_ms.methods._terms import Quadratic


@dataclass(kw_only=True)
class VSO(Method):
    """Minimise ``F`` behind a logarithmic barrier that keeps ``f`` near its least value.

    1. A copy ``z`` descends ``f + inner_l2 |z|^2 / 2``. That plus ``offset`` is the bound ``V``.
    2. y takes the inner steps on ``F + outer_l2 |y|^2 / 2 - barrier * log(V - f)``.
    3. ``g = dF/dx(y) + w (df/dx(y) - df/dx(z))``, with ``w = barrier / (V - f(y))``.

    The four weights are divided by ``1 + decay * t`` at outer step ``t``. To stay inside the
    barrier, y restarts from ``z`` if it begins outside, its steps are divided by ``1 + w``, and
    ``V - f`` counts as at least a tenth of its value at ``z``.

    Liu et al. 2021, *A Value-Function-based Interior-point Method for Non-convex Bi-level
    Optimization* (BVFIM).

    Args:
        steps: The steps of ``z`` for each outer step, by default as many as the inner ones.
        lr: The rate of their plain descent, by default the inner one.
        inner_l2: The paper's first ``mu``.
        outer_l2: Its ``theta``.
        barrier: Its ``tau``.
        offset: Its second ``mu``, the slack in ``V``.
        decay: How fast the weights fall; 0 keeps them.

    Example:
        >>> from boat_ms.methods import VSO
        >>> method = VSO(steps=5, lr=0.1)
    """

    steps: int | None = None
    lr: float | None = None
    inner_l2: float = 0.001
    outer_l2: float = 0.001
    barrier: float = 1.0
    offset: float = 0.1
    decay: float = 0.01

    def _check_options(self) -> None:
        if self.steps is not None:
            require.count(self, "steps", 1)
        require.positive_or_none(self, "lr")
        require.not_negative(self, "inner_l2", "outer_l2", "decay")
        require.positive(self, "barrier", "offset")

    def check(self, setup: Setup) -> None:
        require.single_loop(self, setup)
        require.rate_for_copy(self, setup, self.lr)

    def initial_state(self, problem: Bilevel) -> State:
        return {"z": problem.start.y}

    def hypergradient(self, problem: Bilevel, state: State) -> Estimate:
        x, point, f = problem.x, problem.start, problem.regularised()
        shrink = 1 / (1 + self.decay * problem.iteration)
        ridge = Quadratic(self.inner_l2 * shrink)
        z = problem.descend(f + ridge, state["z"], steps=self.steps or problem.steps, lr=self.lr)
        slack = ridge.value(x, z) + self.offset * shrink

        def room(f: Objective, y: Array) -> Array:
            return slack + (f.value(x, z) - f.value(x, y))

        def weight(f: Objective, y: Array) -> Array:
            return self.barrier * shrink / xp.maximum(room(f, y), slack * 0.1)

        def body(point: Iterate, carry: None, k: int) -> tuple[Iterate, None, None]:
            def barred(step_loss: Objective) -> Objective:
                w = weight(problem.regularised(), point.y)
                scale = 1 / (1 + w)
                mixed = problem.mixture(inner=w * scale, outer=scale)(step_loss)
                return mixed + Quadratic(scale * (self.outer_l2 * shrink))

            return problem.step(point, loss=barred), None, None

        point = problem.scan(body, point.at(xp.where(room(f, point.y) > 0, point.y, z)))[0]
        f, y = problem.regularised(), point.y
        gap = f.grad_x(x, y) - f.grad_x(x, z)
        return Estimate(problem.F.grad_x(x, y) + gap * weight(f, y), point, {"z": z})
