"""The minimum residual method."""

from __future__ import annotations

from boat_ms._engine.transforms import xp
from boat_ms._engine.transforms.lazy import Array
from boat_ms.linalg._solution import TINY, Matvec, Solution, State, Status, is_set, unit

_RUNNING = Status.MAX_STEPS.code
# Below this relative residual float32 has only rounding left to follow.
_EXHAUSTED = 1e-7


def minres(matvec: Matvec, b: Array, *, steps: int, tol: float = 0.0) -> Solution:
    """Solve ``H v = b`` for any symmetric ``H`` (Paige and Saunders, 1975).

    If ``H`` is singular and no solution exists, it stops at the least residual and says so.

    Args:
        matvec: ``v -> H v``.
        b: The right-hand side.
        steps: The most products with ``H``.
        tol: Stop at this residual relative to ``b``; 0 runs every step.

    Example:
        >>> from boat_ms.methods import xp
        >>> from boat_ms.linalg import minres
        >>> diagonal = xp.array([1.0, -2.0])
        >>> minres(lambda v: diagonal * v, xp.array([1.0, 1.0]), steps=2).value.numpy().round(4)
        array([ 1. , -0.5], dtype=float32)
    """
    q, scale = unit(b)
    zero, goal = xp.zeros_like(b), xp.maximum(tol, _EXHAUSTED)
    numbers = [xp.array(value) for value in (_RUNNING, 0.0, 0.0, 0.0, -1.0, 0.0, 0.0, 0.0)]

    def iterate(state: State, k: int) -> tuple[State, None]:
        return _step(matvec(state[0]), goal, *state), None

    def finished(state: State) -> Array:
        return (state[2] <= goal) | (xp.abs(state[3] - _RUNNING) > 0)

    state = (q, zero, xp.norm(q), *numbers[:3], zero, zero, zero, *numbers[3:])
    state, _ = xp.scan(iterate, state, steps, until=finished if is_set(tol) else None)
    _, v, residual, status, iterations, top, *_ = state
    status = xp.where(residual <= goal, Status.CONVERGED.code, status)
    return Solution(v * scale, status, residual, iterations, top)


@xp.staged
def _step(product: Array, goal: Array, *state: Array) -> tuple[Array, ...]:
    q, v, residual, status, iterations, top, q_old, w, w_old, beta, cos, sin, below, above = state
    # One Lanczos step gives a column of the tridiagonal matrix.
    onward = product - beta * q_old
    alpha = xp.dot(q, onward)
    onward = onward - alpha * q
    beta = xp.norm(onward)
    active = (status >= _RUNNING) & (status <= _RUNNING) & (residual > goal)
    top = xp.where(active, xp.maximum(top, xp.norm(product)), top)
    # The last rotation is applied to that column, and a new one clears its lowest entry.
    delta, diagonal = cos * below + sin * alpha, sin * below - cos * alpha
    next_above, below = sin * beta, -cos * beta
    # This is |H r| / |r|, which vanishes when all that is left of r lies in the null space.
    flat = xp.sqrt(diagonal * diagonal + below * below) <= 1e-5 * top
    # After convergence that is only rounding.
    ending = xp.where(residual > 3e-5, Status.SINGULAR.code, Status.CONVERGED.code)
    status = xp.where(active & flat, ending, status)
    moving = active & ~flat
    gamma = xp.where(moving, xp.sqrt(diagonal * diagonal + beta * beta), 1.0)
    cos, sin = xp.where(moving, diagonal / gamma, 0.0), xp.where(moving, beta / gamma, 1.0)
    # No branches: once the solve has ended, all of its vectors are zero.
    direction = (q - above * w_old - delta * w) * xp.where(moving, 1 / gamma, 0.0)
    following = onward * xp.where(moving, 1 / (beta + TINY), 0.0)
    solution = (following, v + (cos * residual) * direction, sin * residual)
    carried = (q, direction, w, xp.where(moving, beta, 0.0), cos, sin, below, next_above)
    return (*solution, status, iterations + active, top, *carried)
