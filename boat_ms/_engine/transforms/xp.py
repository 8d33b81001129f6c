"""The functions on lazy arrays that methods, solvers and update rules are written with."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from boat_ms._engine.ir import primitives as p
from boat_ms._engine.ir.graph import FLOAT, Node
from boat_ms._engine.transforms.lazy import Array, apply, array, flush, loop
from boat_ms._engine.transforms.loops import scan

__all__ = [
    "Array",
    "abs",
    "array",
    "dot",
    "exp",
    "flush",
    "log",
    "loop",
    "matmul",
    "maximum",
    "minimum",
    "norm",
    "scan",
    "sign",
    "sqrt",
    "stack",
    "staged",
    "sum",
    "where",
    "zeros_like",
]


def staged(function: Callable[..., Any]) -> Callable[..., Any]:
    """Record a pure function of arrays as one operation, which saves Python time.

    Positional arguments are arrays or numbers, keyword arguments are hashable constants, and the
    result is an array or a tuple of them. The function cannot read values.
    """

    @functools.wraps(function)
    def call(*args: Any, **options: Hashable) -> Any:
        return apply(function, *args, **options)

    return call


def dot(a: Any, b: Any) -> Any:
    """The sum of the products of the entries."""
    return apply(p.vdot, a, b)


def norm(a: Any) -> Any:
    """The Euclidean norm."""
    return sqrt(dot(a, a))


def sum(a: Any) -> Any:
    """The sum of the entries."""
    return apply(p.total, a, keep=False)


def sqrt(a: Any) -> Any:
    """The square root. Its derivative at zero is taken as zero."""
    return apply(p.safe_sqrt, a)


def exp(a: Any) -> Any:
    """The exponential."""
    return apply(p.exp, a)


def log(a: Any) -> Any:
    """The natural logarithm."""
    return apply(p.log, a)


def abs(a: Any) -> Any:
    """The absolute value."""
    return apply(p.absolute, a)


def sign(a: Any) -> Any:
    """-1, 0 or 1."""
    return apply(p.sign, a)


def maximum(a: Any, b: Any) -> Any:
    """The larger of each pair of entries."""
    return apply(p.maximum, a, b)


def minimum(a: Any, b: Any) -> Any:
    """The smaller of each pair of entries."""
    return apply(p.minimum, a, b)


def where(condition: Any, a: Any, b: Any) -> Any:
    """``a`` where the condition holds, else ``b``, without reading the condition."""
    return apply(p.where, condition, a, b)


def zeros_like(a: Any) -> Any:
    """Zeros of the same shape."""
    return apply(p.zeros_like, a)


def matmul(a: Any, b: Any, *, transpose_a: bool = False, transpose_b: bool = False) -> Any:
    """The matrix product, as in NumPy."""
    return apply(p.matmul, a, b, transpose_a=transpose_a, transpose_b=transpose_b)


def stack(arrays: Sequence[Any]) -> Any:
    """The arrays as the rows of one."""
    return apply(_stack, *arrays)


def _stack(*rows: Node) -> Node:
    return p.stack([p.cast(row, FLOAT) for row in rows])
