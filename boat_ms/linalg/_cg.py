"""Conjugate gradients."""

from __future__ import annotations

from boat_ms._engine.transforms import xp
from boat_ms._engine.transforms.lazy import Array
from boat_ms.linalg._solution import TINY, Matvec, Solution, State, Status, is_set, unit

_RUNNING = Status.MAX_STEPS.code
# Below this squared relative residual float32 has only rounding left to follow.
_EXHAUSTED = 1e-14


def cg(
    matvec: Matvec, b: Array, *, steps: int, tol: float = 0.0, start: Array | None = None
) -> Solution:
    """Solve ``H v = b`` for a symmetric positive definite ``H`` (Hestenes and Stiefel, 1952).

    At a direction of zero or negative curvature it keeps the last good iterate and says so.

    Args:
        matvec: ``v -> H v``.
        b: The right-hand side.
        steps: The most products with ``H``, not counting one for ``start``.
        tol: Stop at this residual relative to ``b``; 0 runs every step.
        start: A first guess, by default zero.

    Example:
        >>> from boat_ms.methods import xp
        >>> from boat_ms.linalg import cg
        >>> diagonal = xp.array([1.0, 10.0])
        >>> cg(lambda v: diagonal * v, xp.array([1.0, 1.0]), steps=2).value.numpy().round(4)
        array([1. , 0.1], dtype=float32)
    """
    r, scale = unit(b)
    v = xp.zeros_like(b)
    if start is not None:
        v = xp.where(scale > 0, start / (scale + 1e-37), 0.0)
        r = r - matvec(v)
    goal = xp.array(tol**2)

    def iterate(state: State, k: int) -> tuple[State, None]:
        return _step(matvec(state[2]), *state, goal), None

    def finished(state: State) -> Array:
        return (state[3] <= goal) | (state[4] > _RUNNING)

    state = (v, r, r, xp.dot(r, r), *map(xp.array, (_RUNNING, 0.0, 0.0)))
    state, _ = xp.scan(iterate, state, steps, until=finished if is_set(tol) else None)
    v, _, _, squared, status, iterations, top = state
    return Solution(v * scale, _verdict(status, squared, goal), xp.sqrt(squared), iterations, top)


@xp.staged
def _step(product: Array, *state: Array) -> tuple[Array, ...]:
    v, r, direction, squared, status, iterations, top, goal = state
    # No branches: once the solve has ended, its steps have length zero.
    counted = (status <= _RUNNING) & (squared > goal)
    active = counted & (squared > _EXHAUSTED)
    bend = xp.dot(direction, product)
    curvature = bend / (xp.dot(direction, direction) + TINY**2)
    top = xp.maximum(top, curvature)
    flat = curvature <= 1e-7 * top
    broken = xp.where(curvature < -1e-6 * top, Status.INDEFINITE.code, Status.SINGULAR.code)
    # A flat direction after convergence is rounding in a harmless null space.
    status = xp.where(active & flat & (squared > 1e-9), broken, status)
    moving = active & ~flat
    length = xp.where(moving, squared / bend, 0.0)
    r = r - length * product
    now = xp.dot(r, r)
    onward = r + xp.where(moving, now / squared, 0.0) * direction
    return v + length * direction, r, onward, now, status, iterations + counted, top


@xp.staged
def _verdict(status: Array, squared: Array, goal: Array) -> Array:
    return xp.where(squared <= xp.maximum(goal, _EXHAUSTED), Status.CONVERGED.code, status)
