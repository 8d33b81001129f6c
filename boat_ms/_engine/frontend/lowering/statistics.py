"""Reductions and orderings as ``mint`` has them, with PyTorch's options."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from boat_ms._engine.frontend.lowering.normalization import norm
from boat_ms._engine.frontend.lowering.reductions import delayed, in_reverse
from boat_ms._engine.frontend.lowering.registry import Call, lowers
from boat_ms._engine.frontend.lowering.shapes import typed
from boat_ms._engine.ir import primitives as p
from boat_ms._engine.ir.graph import INDEX, Node

Axes = int | Sequence[int] | None


def _axes(x: Node, axes: Axes) -> tuple[int, ...]:
    return p.axes_of(x, None if axes == () else axes)


def _kept(reduced: Node, axes: Axes, keep: bool) -> Node:
    return reduced if keep else p.drop_axes(reduced, _axes(reduced, axes))


def _summable(x: Node, dtype: int | None) -> Node:
    return typed(x, dtype) if dtype or x.is_float else p.cast(x, np.int64)


@lowers("Var", "Std", "VarMean", "StdMean", kernel=False)
def _variance(call: Call, x: Node, axes: Axes, correction: int, keep: bool) -> Any:
    axes = _axes(x, axes)
    mean, count = p.mean(x, axes), math.prod(x.shape[axis] for axis in axes)
    spread = p.total(p.power(x - mean, 2), axes) / max(count - correction, 0)
    spread = _kept(p.safe_sqrt(spread) if call.name.startswith("Std") else spread, axes, keep)
    return [spread, _kept(mean, axes, keep)] if call.name.endswith("Mean") else spread


@lowers("LinalgVectorNorm", "Norm", kernel=False)
def _vector_norm(x: Node, order: float, axes: Axes, keep: bool, dtype: int | None) -> Node:
    return _kept(norm(typed(x, dtype), order, _axes(x, axes)), axes, keep)


@lowers("LogSumExp", kernel=False)
def _log_sum_exp(x: Node, axes: Axes, keep: bool) -> Node:
    top = p.stop_gradient(p.largest(x, _axes(x, axes)))
    top = p.where(p.absolute(top) < math.inf, top, 0)
    return _kept(p.log(p.total(p.exp(x - top), _axes(x, axes))) + top, axes, keep)


@lowers("Nansum", kernel=False)
def _sum_of_numbers(x: Node, axes: Axes, keep: bool, dtype: int | None) -> Node:
    return p.total(_summable(p.where(p.equal(x, x), x, False), dtype), _axes(x, axes), keep)


@lowers("CountNonZero", kernel=False)
def _count(x: Node, axes: Axes) -> Node:
    return p.total(p.cast(~p.equal(x, 0), np.int64), _axes(x, axes), keep=False)


@lowers("CumsumExt", kernel=False)
def _cumsum(x: Node, axis: int, dtype: int | None) -> Node:
    return p.cumsum(_summable(x, dtype), axis) if x.ndim else _summable(x, dtype)


@lowers("ArgMaxExt", "ArgMinExt", kernel=False)
def _argmax(call: Call, x: Node, axis: int | None, keep: bool) -> Node:
    x = in_reverse(x) if "Min" in call.name else in_reverse(in_reverse(x))  # no booleans
    if axis is None or not x.ndim:
        index = p.reshape(p.argmax(p.reshape(x, (-1,)), 0), (1,) * x.ndim)
        return _kept(p.cast(index, np.int64), None, keep)
    return _kept(p.cast(p.argmax(x, axis), np.int64), axis, keep)


def _ranked(x: Node, axis: int, descending: bool, start: int, stop: int) -> list[Node]:
    """The entries at these places of the sorted order, and their indices. Ties keep their order."""
    if not 0 <= start <= stop <= x.shape[axis]:
        raise ValueError(f"k is out of range for an axis of {x.shape[axis]}")
    order = p.narrow(p.argsort(in_reverse(x) if descending else x, axis), axis, start, stop)
    return [p.take_along(x, order, axis), p.cast(order, np.int64)]


@lowers("SortExt", kernel=False)
def _sort(x: Node, axis: int, descending: bool, _: bool) -> list[Node]:
    return _ranked(x, axis, descending, 0, x.shape[axis])


@lowers("ArgSort", kernel=False)
def _argsort(x: Node, axis: int, descending: bool, _: bool) -> Node:
    return _ranked(x, axis, descending, 0, x.shape[axis])[1]


@lowers("TopkExt", kernel=False)
def _top(x: Node, k: int, axis: int, largest: bool, _: bool) -> list[Node]:
    return _ranked(x, axis, largest, 0, k)


@lowers("Kthvalue", kernel=False)
def _kth(x: Node, k: int, axis: int, keep: bool) -> list[Node]:
    return [_kept(part, axis, keep) for part in _ranked(x, axis, False, k - 1, k)]


@lowers("MedianDim", kernel=False)
def _median(x: Node, axis: int, keep: bool) -> list[Node]:
    """NaN wherever the entries hold one."""
    value, index = _kth(x, (x.shape[axis] + 1) // 2, axis, keep)
    return [value + p.total(p.where(p.equal(x, x), False, x), axis, keep), index]


@lowers("MedianExt", kernel=False)
def _median_of_all(x: Node) -> Node:
    """Equal entries share the derivative."""
    value = p.stop_gradient(_median(p.reshape(x, (-1,)), 0, False)[0])
    if not x.is_float:
        return value
    ties = p.equal(x, value)
    change = p.total(p.where(ties, x - p.stop_gradient(x), 0), keep=False)
    return value + change / p.total(p.cast(ties, x.dtype), keep=False)


@lowers("Cummax", "CumminExt", kernel=False)
def _running_extreme(call: Call, x: Node, axis: int) -> list[Node]:
    """The latest of equal entries wins."""
    axis %= x.ndim
    best = p.stop_gradient(in_reverse(x) if "min" in call.name else x)
    index = p.broadcast(p.arange(x.shape[axis], axis, x.ndim), x.shape)
    for doubling in range((x.shape[axis] - 1).bit_length()):
        earlier, place = (delayed(y, axis, 2**doubling, False, -1) for y in (best, index))
        wins = (place >= 0) & (
            (earlier > best) | (~p.equal(earlier, earlier) & p.equal(best, best))
        )
        best, index = p.where(wins, earlier, best), p.where(wins, place, index)
    return [p.take_along(x, index, axis), p.cast(index, np.int64)]


@lowers("Unique2", kernel=False)
def _unique(call: Call, x: Node, *_: Any) -> list[Node]:
    first, inverse, counts = np.unique(call.value(x), True, True, True)[1:]
    values = p.take(p.reshape(x, (-1,)), p.constant(first, INDEX), 0)
    return [values, p.constant(inverse.reshape(x.shape), np.int64), p.constant(counts, np.int64)]


@lowers("NonZeroExt", kernel=False)
def _nonzero(call: Call, x: Node) -> list[Node]:
    return [p.constant(index, np.int64) for index in np.nonzero(call.value(x))]


@lowers("BincountExt", kernel=False)
def _bincount(call: Call, x: Node, weights: Node | None, least: int) -> Node:
    counts = np.bincount(call.value(x), minlength=least)
    if weights is None:
        return p.constant(counts, np.int64)
    return p.scatter(weights, p.cast(x, INDEX), 0, len(counts))
