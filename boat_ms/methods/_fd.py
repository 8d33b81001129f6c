"""One unrolled step by finite differences."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from boat_ms._engine.transforms.lazy import Array
from boat_ms.linalg._solution import unit
from boat_ms.methods import _requirements as require
from boat_ms.methods._base import Estimate, Method, Setup, State
from boat_ms.methods._iterates import Sensitivity
from boat_ms.methods._objective import Objective
from boat_ms.methods._problem import Bilevel


@dataclass(kw_only=True)
class FD(Method):
    """``Unroll(truncate=1)`` from first derivatives alone, as in DARTS.

    For a last step ``y' = y - s df/dy``, with ``u = dF/dy`` at ``y'`` and ``e = radius / |u|``:
    ``g = dF/dx - s (df/dx(y + e u) - df/dx(y - e u)) / (2 e)``. Any other inner optimizer's step
    is differentiated in the same way. It approximates one step, not the exact hypergradient.

    Liu et al. 2019, *DARTS: Differentiable Architecture Search*.

    Args:
        radius: How far y is moved to each side.

    Example:
        >>> from boat_ms.methods import FD
        >>> method = FD(radius=0.01)
    """

    radius: float = 0.01

    nested: ClassVar[bool] = True

    def _check_options(self) -> None:
        require.positive(self, "radius")

    def check(self, setup: Setup) -> None:
        require.inner_steps(self, setup)
        if setup.initialisation and setup.steps > 1:
            raise self.refuse(
                "it differentiates only the last inner step, which would give the initialisation "
                "no gradient. Take one inner step, or use Unroll or FirstOrder."
            )

    def hypergradient(self, problem: Bilevel, state: State) -> Estimate:
        x, F = problem.x, problem.F
        before = problem.solve(steps=problem.steps - 1)
        end = problem.step(before)
        adjoint = Sensitivity(F.grad_x(x, end.y), F.grad_y(x, end.y))
        adjoint = problem.pull(
            before, problem.move(end), adjoint, loss=lambda f: _Differenced(f, self.radius)
        )
        if problem.steps > 1:
            return Estimate(adjoint.x, end)
        return Estimate(adjoint.x + problem.to_outer(adjoint.y), end)


class _Differenced(Objective):
    """A loss whose second derivatives along y are central differences of its first."""

    def __init__(self, f: Objective, radius: float) -> None:
        self._f, self._radius = f, radius

    def evaluate(self, oracle: str, x: Array, y: Array, v: Array | None = None) -> Array:
        if oracle not in ("hvp", "cross"):
            return self._f.evaluate(oracle, x, y, v)
        direction, length = unit(v)
        slope = self._f.grad_y if oracle == "hvp" else self._f.grad_x
        shift = direction * self._radius
        return (slope(x, y + shift) - slope(x, y - shift)) * (length / (2 * self._radius))
