"""A solve with the Nyström approximation."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from boat_ms._engine.ir import primitives as p
from boat_ms._engine.ir.graph import INDEX, Node
from boat_ms._engine.transforms import xp
from boat_ms._engine.transforms.lazy import Array
from boat_ms._engine.transforms.loops import as_index
from boat_ms.linalg._cg import cg
from boat_ms.linalg._solution import Matvec, Solution, State, Status, unit


def nystrom(
    matvec: Matvec, b: Array, *, rank: int, rho: float, seed: int | Sequence[int] = 0
) -> Solution:
    """Solve ``(H[:, S] H[S, S]^-1 H[S, :] + rho I) v = b`` for random coordinates ``S``.

    The approximation is built as a partial Cholesky factor, which leaves out a column that adds no
    curvature, or negative curvature. The residual reported is that of ``(H + rho I) v = b``.

    Args:
        matvec: ``v -> H v``. It is called once for each column, and once for the residual.
        b: The right-hand side.
        rank: The size of ``S``, or all coordinates if there are fewer.
        rho: Added to the diagonal.
        seed: ``S`` is ``numpy.random.default_rng(seed).choice(len(b), rank, replace=False)``.
    """
    return on_columns(matvec, b, xp.array(draw_columns(b.shape[0], rank, seed)), rho)


def draw_columns(size: int, rank: int, seed: int | Sequence[int]) -> np.ndarray:
    return np.random.default_rng(seed).choice(size, min(rank, size), replace=False).astype(INDEX)


def on_columns(matvec: Matvec, b: Array, columns: Array, rho: float) -> Solution:
    (size,), (rank,), (b, scale) = b.shape, columns.shape, unit(b)

    def extend(state: State, i: int) -> tuple[State, None]:
        axis, row = _axes(columns, as_index(i), size=size)
        return _extend(matvec(axis), axis, row, *state), None

    start = _zeros(b, rows=rank), xp.array(Status.MAX_STEPS.code), xp.array(0.0)
    (factor, status, top), _ = xp.scan(extend, start, rank)
    # The matrix has at most rank + 1 distinct eigenvalues; the further steps mend rounding.
    # Woodbury's formula would lose all of float32's digits to cancellation at a small rho.
    shift = xp.array(rho)
    v = cg(lambda u: _times(factor, u, shift), b, steps=2 * rank + 2, tol=1e-7).value
    residual = xp.norm(matvec(v) + v * shift - b)
    status = xp.where(residual <= 1e-5, Status.CONVERGED.code, status)
    return Solution(v * scale, status, residual, xp.array(rank), top)


@xp.staged
def _zeros(like: Node, *, rows: int) -> Node:
    return p.full((rows, *like.shape), 0)


@xp.staged
def _axes(columns: Node, i: Node, *, size: int) -> tuple[Node, Node]:
    return p.one_hot(p.take(columns, i, 0), size), p.one_hot(i, columns.size)


@xp.staged
def _times(factor: Node, u: Node, shift: Node) -> Node:
    return p.matmul(p.matmul(factor, u), factor) + u * shift


@xp.staged
def _extend(
    column: Node, axis: Node, row: Node, factor: Node, status: Node, top: Node
) -> tuple[Node, ...]:
    diagonal = p.absolute(p.vdot(column, axis))
    rest = column - p.matmul(p.matmul(factor, axis), factor)
    pivot, top = p.vdot(rest, axis), p.maximum(top, diagonal)
    status = p.where(pivot < -1e-2 * top, Status.INDEFINITE.code, status)
    weight = p.where((pivot > 1e-4 * diagonal) & (pivot > 1e-7 * top), 1 / p.sqrt(pivot), 0.0)
    return factor + p.reshape(row, (-1, 1)) * (rest * weight), status, top
