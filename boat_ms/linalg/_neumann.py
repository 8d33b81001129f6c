"""The Neumann series, and the eigenvalue estimate that sets its step."""

from __future__ import annotations

import numpy as np

from boat_ms._engine.transforms import xp
from boat_ms._engine.transforms.lazy import Array
from boat_ms.linalg._solution import TINY, Matvec, Solution, State, Status, is_set, unit


def largest_eigenvalue(matvec: Matvec, like: Array, *, steps: int = 10) -> Array:
    """The largest magnitude among the eigenvalues, from below, by power iteration.

    Args:
        matvec: ``v -> H v``.
        like: A vector of the right size. The iteration starts from it plus a fixed random one.
        steps: The number of products with ``H``.
    """
    noise = np.random.default_rng(0).standard_normal(like.shape, np.float32)
    start = unit(unit(like)[0] + unit(xp.array(noise))[0])
    (_, length), _ = xp.scan(lambda pair, k: (unit(matvec(pair[0])), None), start, steps)
    return length


def neumann(
    matvec: Matvec, b: Array, *, steps: int, step_size: float | None = None, tol: float = 0.0
) -> Solution:
    """Approximate the solution of ``H v = b`` by ``s * sum((I - s H)^i b, i = 0..steps)``.

    The series converges if every eigenvalue of ``s H`` lies between 0 and 2. The residual reported
    is the norm of the last term, which then bounds the true one.

    Args:
        matvec: ``v -> H v``.
        b: The right-hand side.
        steps: The number of products with ``H``.
        step_size: ``s``. By default, one over an estimate of the largest eigenvalue.
        tol: Stop once a term is this small relative to ``b``; 0 runs every step.
    """
    term, scale = unit(b)
    if step_size is None:
        estimate = largest_eigenvalue(matvec, b)
        size = xp.where(estimate > 0, 1 / estimate, 0.0)
    else:
        size = xp.array(step_size)
    goal = xp.array(tol**2)

    def iterate(state: State, k: int) -> tuple[State, None]:
        return _step(matvec(state[0]), *state, size, goal), None

    def finished(state: State) -> Array:
        return state[2] <= goal

    state = (term, term, xp.dot(term, term), *map(xp.array, (Status.MAX_STEPS.code, 0.0, 0.0)))
    state, _ = xp.scan(iterate, state, steps, until=finished if is_set(tol) else None)
    _, total, squared, status, iterations, top = state
    status = xp.where(squared <= xp.maximum(goal, 1e-14), Status.CONVERGED.code, status)
    return Solution(total * (size * scale), status, xp.sqrt(squared), iterations, top)


@xp.staged
def _step(product: Array, *state: Array) -> tuple[Array, ...]:
    term, total, squared, status, iterations, top, size, goal = state
    # A series that has blown up stands still, so that it can be reported before it overflows.
    active = (squared > goal) & (squared < 1e12)
    weight = xp.where(active, 1.0, 0.0)
    following = term - (size * weight) * product
    now = xp.dot(following, following)
    stretch = xp.sqrt(xp.dot(product, product) / (squared + TINY**2))
    grown = xp.where(size * stretch > 2, Status.DIVERGED.code, Status.INDEFINITE.code)
    # With all of s H inside (0, 2), no term is ever longer than the one before.
    status = xp.where((now > 1.001 * squared) & (now > 1e-12), xp.maximum(status, grown), status)
    return (
        following,
        total + weight * following,
        now,
        status,
        iterations + weight,
        xp.maximum(top, stretch),
    )
