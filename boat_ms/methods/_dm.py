"""The single-loop method of multipliers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from boat_ms._engine.transforms import xp
from boat_ms._engine.transforms.lazy import Array
from boat_ms.linalg._solution import is_set
from boat_ms.methods import _requirements as require
from boat_ms.methods._base import Estimate, Method, Setup, State
from boat_ms.methods._gda import aggregate
from boat_ms.methods._iterates import Iterate
from boat_ms.methods._problem import Bilevel
from boat_ms.methods._single_loop import rate_of, repeat

#: The powers of the mixing weight in the rates of v and of x.
_POWERS = {"s1": (2, 7), "s2": (1, 5), "s3": (0, 3)}


@dataclass(kw_only=True)
class DM(Method):
    """Move y, a multiplier ``v`` and x together, on ``psi = m F + (1 - m) f``.

    With ``H`` and ``J`` of ``psi`` at the old values: y takes an inner step on ``psi``,
    ``v += e (dF/dy - H v)`` and ``g = a (dF/dx - J v)``. At outer step ``n``, from 1,
    ``m = mu n^(-1/p)``, ``e = lr n^(-tau/2) m^i`` and ``a = n^(-3 tau/2) m^j``. With ``mu=0``, for
    a strongly convex ``f``, ``e = eta lr n^(-tau/2)`` and ``a = n^(-tau)``. The factor ``a`` is the
    paper's decay of the outer rate; the optimizer's own rate is left alone. The paper has one
    inner step; with more, y and ``v`` repeat theirs.

    Liu et al. 2023, *Averaged Method of Multipliers for Bi-Level Optimization without Lower-Level
    Strong Convexity* (sl-BAMM).

    Args:
        mu: The first weight of ``F``, below 1. Use it where ``f`` has many minima.
        p: The larger, the more slowly that weight falls.
        tau: How fast the rates fall.
        strategy: ``"s1"``, ``"s2"`` or ``"s3"``, for ``(i, j)`` = (2, 7), (1, 5) or (0, 3).
        eta: The factor on the rate of ``v`` when ``mu`` is 0.
        lr: The base rate of ``v``, by default the inner one.
        line_search: Take ``e = <r, r> / <r, H r>`` for the residual ``r``, which is one step of
            CG. With ``mu=0``, ``a`` is then 1.
        loss: A mixture of your own: ``loss((train_batch, val_batch, m), hyper, model)``.

    Example:
        >>> from boat_ms.methods import DM
        >>> method = DM(mu=0.9, strategy="s3")
    """

    mu: float = 0.0
    p: float = 100.0
    tau: float = 0.01
    strategy: str = "s1"
    eta: float = 1.0
    lr: float | None = None
    line_search: bool = False
    loss: Callable[..., Any] | None = None

    def _check_options(self) -> None:
        require.fraction(self, "mu")
        require.positive(self, "p", "eta")
        require.not_negative(self, "tau")
        require.choice(self, "strategy", *_POWERS)
        require.positive_or_none(self, "lr")
        require.flags(self, "line_search")
        require.function_or_none(self, "loss")
        if not self.mu and (self.loss is not None or self.strategy != "s1"):
            raise self.refuse("`loss` and `strategy` concern the mixture with F. Set `mu` above 0.")

    def check(self, setup: Setup) -> None:
        require.single_loop(self, setup)

    def initial_state(self, problem: Bilevel) -> State:
        return {"v": xp.zeros_like(problem.start.y)}

    def hypergradient(self, problem: Bilevel, state: State) -> Estimate:
        x, F, (m, e, a) = problem.x, problem.F, self._schedule(problem.iteration + 1)

        def body(point: Iterate, v: Array, k: int) -> tuple[Iterate, Array, Any]:
            y, rate = point.y, rate_of(self.lr, problem, point) * e
            mixed = aggregate(problem, m, self.loss, k) if is_set(self.mu) else None
            point = problem.step(point, loss=mixed)
            old = point.at(y)  # the loss of this step, at the parameters before it
            free, hessian = problem.free_directions(old), problem.hessian(old)
            v = free(v)
            r = free(F.grad_y(x, y)) - hessian(v)
            if self.line_search:
                bend = xp.dot(r, hessian(r))
                rate = xp.where(bend > 0, xp.dot(r, r) / bend, 0.0)
            return point, v + r * rate, (old, v)

        end, v, (old, used) = repeat(problem, body, state["v"])
        grad = F.grad_x(x, old.y) - problem.stationary(old).cross(x, old.y, used)
        return Estimate(grad * a, end, {"v": v})

    def _schedule(self, n: int) -> tuple[float, float, float]:
        """The weight of F, and the factors on the rates of v and x."""
        slowing = n ** (-self.tau / 2)
        if not is_set(self.mu):
            return 0.0, self.eta * slowing, 1.0 if self.line_search else slowing**2
        m, (i, j) = self.mu * n ** (-1 / self.p), _POWERS[self.strategy]
        return m, slowing * m**i, slowing**3 * m**j
