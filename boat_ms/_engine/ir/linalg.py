"""Factorizations and solves of stacks of matrices.

Each is a loop over rows, but has a derivative in closed form, so no loop is ever reversed.
"""

from __future__ import annotations

import numpy as np

from boat_ms._engine.ir import primitives as p
from boat_ms._engine.ir.graph import Node, Op, make
from boat_ms._engine.ir.scan import scan


def transposed(a: Node) -> Node:
    return p.move_axis(a, -1, -2)


def triangle(a: Node, lower: bool, diagonal: int = 0) -> Node:
    """As ``numpy.tril`` or ``numpy.triu``."""
    rows, columns = p.arange(a.shape[-2], 0, 2), p.arange(a.shape[-1], 1, 2)
    return p.where(columns <= rows + diagonal if lower else columns >= rows + diagonal, a, False)


def solve_triangular(a: Node, b: Node, lower: bool) -> Node:
    """``x`` with ``a x = b``. Only that triangle of ``a`` is read."""
    lead = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    if not a.shape[-1] == a.shape[-2] == b.shape[-2]:
        raise ValueError(f"cannot solve {a.shape} against {b.shape}")
    a, b = (p.broadcast(x, (*lead, *x.shape[-2:])) for x in (a, p.cast(b, a.dtype)))
    return make(SOLVE_TRIANGULAR, (a, b), (lower,), b.shape, b.dtype)


def cholesky(a: Node) -> Node:
    """The lower factor of a symmetric matrix; NaN unless that is positive definite."""
    return make(CHOLESKY, (a,), (), a.shape, a.dtype)


def inverse(a: Node) -> Node:
    return make(INVERSE, (a,), (), a.shape, a.dtype)


def _slice(a: Node, i: Node, axis: int) -> Node:
    return p.take(a, p.reshape(i, (1,)), axis)


def _substitution(a: Node, b: Node, lower: bool) -> Node:
    a, n = triangle(a, lower), a.shape[-1]

    def step(i: Node, x: Node) -> tuple[list[Node], list[Node]]:
        row = _slice(a, i, -2)
        found = (_slice(b, i, -2) - p.matmul(row, x)) / _slice(row, i, -1)
        return [p.where(p.equal(p.arange(n, 0, 2), i), found, x)], []

    return scan(step, [p.zeros_like(b)], n, reverse=not lower)[0][0]


def _by_columns(a: Node) -> Node:
    n = a.shape[-1]

    def step(j: Node, factor: Node) -> tuple[list[Node], list[Node]]:
        column = _slice(a, j, -1) - p.matmul(factor, _slice(factor, j, -2), transpose_b=True)
        here = p.equal(p.arange(n, 1, 2), j) & (p.arange(n, 0, 2) >= j)
        return [p.where(here, column / p.sqrt(_slice(column, j, -2)), factor)], []

    return scan(step, [p.zeros_like(a)], n)[0][0]


def _gauss_jordan(a: Node) -> Node:
    """Elimination with partial pivoting."""
    n = a.shape[-1]
    rows = p.arange(n, 0, 2)

    def step(j: Node, both: Node) -> tuple[list[Node], list[Node]]:
        best = p.equal(rows, p.argmax(p.where(rows >= j, p.absolute(_slice(both, j, -1)), -1), -2))
        pivot = p.total(p.where(best, both, 0), -2)
        pivot = pivot / _slice(pivot, j, -1)
        both = p.where(best, _slice(both, j, -2), both)
        return [p.where(p.equal(rows, j), pivot, both - _slice(both, j, -1) * pivot)], []

    start = p.concat([a, p.broadcast(p.constant(np.eye(n), a.dtype), a.shape)], -1)
    return p.narrow(scan(step, [start], n)[0][0], -1, n, 2 * n)


def _solve_vjp(node: Node, g: Node, i: int) -> Node:
    (lower,) = node.params
    back = solve_triangular(transposed(node.args[0]), g, not lower)
    return back if i else triangle(-p.matmul(back, node, transpose_b=True), lower)


def _cholesky_vjp(node: Node, g: Node, i: int) -> Node:
    # With L' = L tril(inv(L) A' inv(L).T), where tril halves the diagonal.
    inner = p.matmul(node, triangle(g, True), transpose_a=True)
    inner = 0.5 * (triangle(inner, True) + transposed(triangle(inner, True, -1)))
    upper = transposed(node)
    return solve_triangular(upper, transposed(solve_triangular(upper, inner, False)), False)


SOLVE_TRIANGULAR = Op(
    "solve_triangular",
    solve_triangular,
    _solve_vjp,
    batch=lambda node, a, b: solve_triangular(a, b, *node.params),
    decompose=_substitution,
)
CHOLESKY = Op(
    "cholesky", cholesky, _cholesky_vjp, batch=lambda node, a: cholesky(a), decompose=_by_columns
)
INVERSE = Op(
    "inverse",
    inverse,
    vjp=lambda node, g, i: -p.matmul(p.matmul(node, g, transpose_a=True), node, transpose_b=True),
    batch=lambda node, a: inverse(a),
    decompose=_gauss_jordan,
)
