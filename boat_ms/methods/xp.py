"""The functions on arrays that methods are written with."""

from boat_ms._engine.transforms.xp import (
    Array,
    abs,
    array,
    dot,
    exp,
    flush,
    log,
    loop,
    matmul,
    maximum,
    minimum,
    norm,
    scan,
    sign,
    sqrt,
    stack,
    staged,
    sum,
    where,
    zeros_like,
)

__all__ = [
    "Array", "abs", "array", "dot", "exp", "flush", "log", "loop", "matmul", "maximum", "minimum",
    "norm", "scan", "sign", "sqrt", "stack", "staged", "sum", "where", "zeros_like",
]  # fmt: skip
