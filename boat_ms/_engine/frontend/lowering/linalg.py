"""Cholesky factors, triangular solves and inverses."""

from __future__ import annotations

import numpy as np

from boat_ms._engine.frontend.lowering.registry import Call, directly, lowers
from boat_ms._engine.ir import linalg
from boat_ms._engine.ir import primitives as p
from boat_ms._engine.ir.graph import Node
from boat_ms._engine.ir.linalg import transposed, triangle


@lowers("Cholesky")
def _cholesky(a: Node, upper: bool) -> Node:
    """As in stock, the value reads one triangle, and the gradient is symmetric."""
    a = transposed(a) if upper else a
    mirrored = triangle(a, True) + transposed(triangle(a, True, -1))
    symmetric = 0.5 * (a + transposed(a))
    factor = linalg.cholesky(symmetric + p.stop_gradient(mirrored - symmetric))
    return transposed(factor) if upper else factor


@lowers("SolveTriangular")
def _solve(a: Node, b: Node, transpose: int, lower: bool, unit: bool) -> Node:
    if b.ndim == a.ndim - 1:
        return p.reshape(_solve(a, p.reshape(b, (*b.shape, 1)), transpose, lower, unit), b.shape)
    a = p.where(p.constant(np.eye(a.shape[-1], dtype=bool)), 1, a) if unit else a
    a = p.align(a, floating=True)[0]
    return linalg.solve_triangular(transposed(a) if transpose else a, b, lower != bool(transpose))


@lowers("TriangularSolve", kernel=False)
def _solve_and_copy(b: Node, a: Node, upper: bool, transpose: bool, unit: bool) -> list[Node]:
    x = _solve(
        p.broadcast(a, np.broadcast_shapes(a.shape, (*b.shape[:-2], 1, 1))),
        b,
        transpose,
        not upper,
        unit,
    )
    return [x, p.broadcast(a, (*x.shape[:-2], *a.shape[-2:]))]


def _solve_factored(b: Node, factor: Node, upper: bool) -> Node:
    lower = transposed(factor) if upper else factor
    half = linalg.solve_triangular(lower, b, True)
    return linalg.solve_triangular(transposed(lower), half, False)


@lowers("CholeskySolve")
def _cholesky_solve(call: Call, b: Node, factor: Node) -> Node:
    return _solve_factored(b, factor, call.op.upper)


@lowers("CholeskyInverse")
def _cholesky_inverse(factor: Node, upper: bool) -> Node:
    return _solve_factored(p.constant(np.eye(factor.shape[-1]), factor.dtype), factor, upper)


directly({"MatrixInverseExt": linalg.inverse}, kernel=False)
