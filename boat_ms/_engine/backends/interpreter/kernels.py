"""NumPy's form of each primitive. No kernel changes its arguments unless it is told to."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from mindspore import Tensor

from boat_ms._engine.backends.base import as_numpy
from boat_ms._engine.backends.interpreter import memory, products, windows
from boat_ms._engine.backends.interpreter.elementwise import IN_PLACE
from boat_ms._engine.ir.foreign import FOREIGN
from boat_ms._engine.ir.graph import CONSTANT, HALVES, ITEM, Node, Op
from boat_ms._engine.ir.primitives import (
    contraction,
    convolution,
    elementwise,
    indexing,
    pooling,
    reduction,
    structure,
)

Function = Callable[..., Any]


def _elementwise(node: Node, dtype: np.dtype) -> Function:
    function, count = IN_PLACE[node.op.name], len(node.args)
    if dtype in HALVES:

        def rounded(*args: Any) -> Any:
            wide = {id(x): memory.converted(x, products.wide(x.dtype)) for x in args[:count]}
            return memory.converted(function(*(wide[id(x)] for x in args[:count])), dtype)

        return rounded
    if node.size < memory.LARGE or node.op is elementwise.WHERE:
        return function

    def run(*args: Any) -> Any:
        like = next(x for x in args if x.shape == node.shape)
        out = args[count] if len(args) > count else memory.empty_like(like, dtype)
        return function(*(memory.in_long_rows(x, like) for x in args[:count]), out)

    return run


def _constant(node: Node, dtype: np.dtype) -> Function:
    return lambda: np.asarray(node.params[0].value, dtype)


def _cast(x: Any, dtype: np.dtype) -> Any:
    return x.copy() if x.dtype == dtype else memory.converted(x, dtype)


def _concat(node: Node, dtype: np.dtype) -> Function:
    (axis,) = node.params
    if node.size < memory.LARGE:
        return lambda *parts: np.concatenate(parts, axis)

    def run(*parts: np.ndarray) -> np.ndarray:
        result = memory.empty_like(max(parts, key=np.size), dtype, node.shape)
        return np.concatenate(parts, axis, result)

    return run


def _windowed(node: Node, dtype: np.dtype) -> Function:
    function, inner = getattr(windows, node.op.name), products.wide(dtype)
    if not node.is_float:
        return lambda x: function(*node.params, x.astype(products.wide(x.dtype), copy=False))

    def run(*args: np.ndarray) -> np.ndarray:
        result = function(*node.params, *(memory.converted(x, inner) for x in args))
        return memory.converted(result, dtype)

    return run


def _narrow(node: Node, dtype: np.dtype) -> Function:
    axis, start, stop = node.params
    return operator.itemgetter((*[slice(None)] * axis, slice(start, stop)))


def _cumsum(node: Node, dtype: np.dtype) -> Function:
    axis, reverse = node.params
    along = (*[slice(None)] * axis, slice(None, None, -1 if reverse else 1))
    return lambda x: x[along].cumsum(axis, products.wide(dtype))[along].astype(dtype)


def _check(index: Any, size: int) -> None:
    if index.min() < 0 or index.max() >= size:
        raise IndexError


def _take(node: Node, dtype: np.dtype) -> Function:
    (axis,) = node.params

    def run(x: np.ndarray, index: np.ndarray) -> Any:
        _check(index, x.shape[axis])
        return x.take(index, axis, mode="clip")  # the mode that needs no buffer

    return run


def _scatter(node: Node, dtype: np.dtype) -> Function:
    axis, size = node.params
    before, after = math.prod(node.shape[:axis]), math.prod(node.shape[axis + 1 :])

    def run(x: np.ndarray, index: np.ndarray) -> np.ndarray:
        _check(index, size)
        places = index.ravel()
        if before * after > 1:
            rows = (np.arange(0, before * size, size)[:, None] + places).reshape(-1, 1) * after
            places = np.add(rows, np.arange(after), memory.empty((len(rows), after), rows.dtype))
        sums = memory.full([node.size], 0, products.wide(dtype))
        np.add.at(sums, places.ravel(), memory.converted(x, sums.dtype).ravel())
        return sums.reshape(node.shape).astype(dtype, copy=False)

    return run


def _foreign(node: Node, dtype: np.dtype) -> Function:
    def run(*args: Any) -> np.ndarray:
        pairs = zip(args, node.args, strict=True)
        tensors = [Tensor(np.array(x, arg.dtype, order="C")) for x, arg in pairs]
        return np.array(as_numpy(node.params[0].runnable(*tensors)), dtype).reshape(node.shape)

    return run


#: For each operation, from a node and the type of its value to the function that computes it.
KERNELS: dict[Op, Callable[[Node, np.dtype], Function]] = {
    **dict.fromkeys(elementwise.KERNELS, _elementwise),
    elementwise.CAST: lambda node, dtype: lambda x: _cast(x, dtype),
    CONSTANT: _constant,
    ITEM: lambda node, dtype: operator.itemgetter(node.params[0]),
    FOREIGN: _foreign,
    structure.RESHAPE: lambda node, dtype: operator.methodcaller("reshape", node.shape),
    structure.TRANSPOSE: lambda node, dtype: operator.methodcaller("transpose", node.params[0]),
    structure.BROADCAST: lambda node, dtype: lambda x: np.broadcast_to(x, node.shape),
    structure.NARROW: _narrow,
    structure.CONCAT: _concat,
    **dict.fromkeys((*convolution.CONVOLUTIONS, pooling.POOL_ARGMAX), _windowed),
    structure.SUM: products.total,
    contraction.CONTRACT: products.contract,
    indexing.TAKE: _take,
    indexing.SCATTER: _scatter,
    reduction.MAX: lambda node, dtype: lambda x: x.max(node.params[0], keepdims=True),
    reduction.ARGMAX: lambda node, dtype: (
        lambda x: x.argmax(node.params[0], keepdims=True).astype(dtype)
    ),
    reduction.ARGSORT: lambda node, dtype: (
        lambda x: x.argsort(node.params[0], kind="stable").astype(dtype)
    ),
    reduction.CUMSUM: _cumsum,
}
#: The operations whose result may lie in the memory of their first argument.
VIEWS = {ITEM, structure.RESHAPE, structure.TRANSPOSE, structure.BROADCAST, structure.NARROW}
