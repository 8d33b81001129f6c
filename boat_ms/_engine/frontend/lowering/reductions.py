"""Reductions, scans and orderings."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from mindspore import ops

from boat_ms._engine.frontend.lowering.indexing import pick
from boat_ms._engine.frontend.lowering.registry import Call, lowers
from boat_ms._engine.ir import foreign
from boat_ms._engine.ir import primitives as p
from boat_ms._engine.ir.graph import BOOL, FLOAT, INDEX, Node
from boat_ms._mindspore import compiler


def _axes(call: Call, x: Node, axis: Any) -> tuple[int, ...]:
    axis = call.static(axis)
    return p.axes_of(x, None if axis == () else axis)


def _merged(x: Node, axes: tuple[int, ...]) -> Node:
    """``x`` with these axes made into one last axis."""
    others = [axis for axis in range(x.ndim) if axis not in axes]
    return p.reshape(p.transpose(x, [*others, *axes]), [*(x.shape[a] for a in others), -1])


def in_reverse(x: Node) -> Node:
    """Numbers in the opposite order to those of ``x``."""
    # The least integer has no negative.
    return -x if x.is_float else -1 - (x if x.dtype.kind == "i" else p.cast(x, np.int64))


@lowers("ReduceSum", "SumExt")
def _sum(call: Call, x: Node, axis: Any = None, *_: Any) -> Node:
    if call.shape == x.shape:
        return x
    return p.reshape(p.total(p.cast(x, call.dtype), _axes(call, x, axis)), call.shape)


@lowers("ReduceMean", "MeanExt")
def _mean(call: Call, x: Node, axis: Any = None, *_: Any) -> Node:
    return p.reshape(p.mean(p.cast(x, call.dtype), _axes(call, x, axis)), call.shape)


@lowers("ReduceProd", "ProdExt")
def _product(call: Call, x: Node, axis: Any = None, *_: Any) -> Node:
    # By halves, with no division or logarithm, so that zeros are ordinary entries.
    x = _merged(p.cast(x, call.dtype), _axes(call, x, axis))
    while (n := x.shape[-1]) > 1:
        low, high, odd = p.split(x, [n // 2, n // 2, n % 2], -1)
        x = p.concat([low * high, odd], -1)
    return p.reshape(x, call.shape)


@lowers("ReduceStd")
def _std(call: Call, x: Node, axis: Any, unbiased: bool, *_: Any) -> list[Node]:
    axes = _axes(call, x, axis)
    mean, count = p.mean(x, axes), math.prod(x.shape[a] for a in axes)
    spread = p.safe_sqrt(p.total(p.power(x - mean, 2), axes) / (count - unbiased))
    return [p.reshape(spread, call.shape), p.reshape(mean, call.shape)]


@lowers("ReduceAny", "Any", "AnyExt", "ReduceAll")
def _any(call: Call, x: Node, axis: Any = None, *_: Any) -> Node:
    every, truth = call.name.endswith("All"), p.cast(x, BOOL)
    found = p.total(p.cast(~truth if every else truth, FLOAT), _axes(call, x, axis)) > 0
    return p.reshape(~found if every else found, call.shape)


@lowers("ReduceMax", "Max")
def _max(call: Call, x: Node, axis: Any = None, *_: Any) -> Node:
    x = p.cast(x, INDEX) if x.dtype == BOOL else x
    return p.reshape(p.largest(x, _axes(call, x, axis)), call.shape)


@lowers("ReduceMin", "Min")
def _min(call: Call, x: Node, axis: Any = None, *_: Any) -> Node:
    return in_reverse(_max(call, in_reverse(x), axis))


def _winner(call: Call, x: Node, axis: int) -> Node:
    x = p.cast(x, INDEX) if x.dtype == BOOL else x
    x = in_reverse(x) if "min" in call.name.lower() else x
    if x.is_float:  # the kernel passes over NaN, unless it starts with one
        later = p.arange(x.shape[axis], axis % x.ndim, x.ndim) > 0
        x = p.where(~p.equal(x, x) & later, -math.inf, x)
    return p.argmax(x, axis)


@lowers("Argmax", "Argmin")
def _argmax(call: Call, x: Node, axis: int, *_: Any) -> Node:
    return p.reshape(_winner(call, x, axis), call.shape)


@lowers("ArgMaxWithValue", "ArgMinWithValue", "MaxDim", "MinDim")
def _extreme(call: Call, x: Node, axis: int, *_: Any) -> list[Node]:
    """The first of several equal entries takes the whole derivative."""
    x = x if x.ndim else p.reshape(x, (1,))
    index = _winner(call, x, axis)
    results = [p.reshape(part, call.shape) for part in (index, pick(x, index, axis))]
    return results[::-1] if call.name.endswith("Dim") else results


@lowers("Sort")
def _sort(call: Call, x: Node) -> list[Node]:
    order = p.argsort(in_reverse(x) if call.op.descending else x, call.op.axis)
    return [p.take_along(x, order, call.op.axis), order]


@dataclass(frozen=True)
class _StockIndices(foreign.Kernel):
    """The indices from a stock kernel whose choice among equal entries follows no formula."""

    kind: type
    attributes: tuple[Any, ...]
    options: tuple[int, ...] = ()
    batches = True

    @functools.cached_property
    def runnable(self) -> Callable[..., Any]:
        line = f"return op(x, {', '.join(map(str, self.options))})[1]"
        return compiler.define(["x"], [line], {"op": self.kind(*self.attributes)})

    def pullback(self, i: int, shape: Any, dtype: Any) -> foreign.Kernel:
        raise TypeError("Indices have no derivative.")


@lowers("TopK")
def _top(call: Call, x: Node, k: int) -> list[Node]:
    kernel = _StockIndices(ops.TopK, (call.op.sorted,), (call.shape[-1],))
    order = foreign.call(kernel, [x], call.shape, INDEX)
    return [p.take_along(x, order, -1), order]


@lowers("Median")
def _median(call: Call, x: Node) -> list[Node]:
    if call.op.global_median or call.op.ignore_nan or not x.ndim:
        raise NotImplementedError
    x = p.move_axis(x, call.op.axis, -1)
    kernel = _StockIndices(type(call.op), (False, -1, True))
    index = foreign.call(kernel, [x], (*x.shape[:-1], 1), np.int64)
    return [p.reshape(part, call.shape) for part in (pick(x, index, -1), index)]


def delayed(x: Node, axis: int, steps: int, reverse: bool, fill: float) -> Node:
    n = x.shape[axis]
    if reverse:
        return p.pad(p.narrow(x, axis, steps, n), axis, 0, steps, fill)
    return p.pad(p.narrow(x, axis, 0, n - steps), axis, steps, 0, fill)


@lowers("CumSum")
def _cumsum(call: Call, x: Node, axis: Any, exclusive: bool, reverse: bool) -> Node:
    axis = call.static(axis)
    return p.cumsum(delayed(x, axis, 1, reverse, 0) if exclusive else x, axis, reverse)


@lowers("CumProd")
def _cumprod(call: Call, x: Node, axis: Any, exclusive: bool, reverse: bool) -> Node:
    axis = call.static(axis)
    x = delayed(x, axis, 1, reverse, 1) if exclusive else x
    for doubling in range((x.shape[axis] - 1).bit_length()):
        x = x * delayed(x, axis, 2**doubling, reverse, 1)
    return x
