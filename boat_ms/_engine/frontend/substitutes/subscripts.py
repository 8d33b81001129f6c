"""Subscripts to which eager MindSpore gives a wrong gradient, restated as ones that are right.

Those are negative steps, a negative index held in a Tensor, and the views that ``mint`` cuts.
"""

from __future__ import annotations

import itertools
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor, ops

from boat_ms._engine.frontend.lowering.subscripts import strided_key
from boat_ms._engine.frontend.sandbox import Original, Sandbox, substitutes
from boat_ms._mindspore import layers


def _axes_used(item: Any) -> int:
    if item is None or item is Ellipsis or isinstance(item, bool):
        return 0
    return item.ndim if isinstance(item, Tensor) and item.dtype == ms.bool_ else 1


def _from_zero(box: Sandbox, index: Any, size: int) -> Any:
    """An index that counts from the end, as one that counts from zero."""
    if isinstance(index, list) and all(type(i) is int for i in index):
        return [i + size * (-size <= i < 0) for i in index]
    if not (isinstance(index, Tensor) and index.dtype in (ms.int32, ms.int64) and index.size):
        return index
    if index.ndim and box.on_bprop is not None:  # a trace takes no eager gradient
        return index
    return index + ops.logical_and(index < 0, index >= -size).astype(index.dtype) * size


@substitutes(ops.Gather)
def _gather(box: Sandbox, original: Original, op: Any, x: Tensor, index: Any, axis: Any) -> Tensor:
    if box.on_bprop is None:
        index = _from_zero(box, index, x.shape[int(axis)])
    return original(op, x, index, axis)


@substitutes(Tensor, method="__getitem__")
def _get(box: Sandbox, original: Original, x: Tensor, key: Any) -> Any:
    if isinstance(x, Parameter):
        box.viewed[id(x)] = x
    items, axis = list(key) if isinstance(key, tuple) else [key], 0
    for i, item in enumerate(items):
        if axis >= x.ndim:
            break
        if item is Ellipsis:
            axis += x.ndim - sum(map(_axes_used, items))
        elif isinstance(item, slice) and item.step is not None and item.step < 0:
            chosen = np.arange(x.shape[axis], dtype=np.int32)[item]
            if chosen.size:
                x, items[i] = ops.gather(x, Tensor(chosen.copy()), axis), slice(None)
        else:
            items[i] = _from_zero(box, item, x.shape[axis])
        axis += _axes_used(item)
    return original(x, tuple(items) if isinstance(key, tuple) else items[0])


@substitutes(ops.StridedSlice)
def _strided_slice(box: Sandbox, original: Original, op: Any, x: Tensor, *bounds: Any) -> Tensor:
    if isinstance(bounds[2], Tensor) or all(step > 0 for step in bounds[2]):
        return original(op, x, *bounds)
    masks = op.begin_mask, op.end_mask, op.ellipsis_mask, op.new_axis_mask, op.shrink_axis_mask
    return x[strided_key(*bounds, *masks)]


def _along(x: Tensor, axis: int, item: Any) -> Tensor:
    return x[(*[slice(None)] * range(x.ndim)[axis], item)]


@substitutes(layers.SelectView, missing=True)
def _select(box: Sandbox, original: Original, op: Any, x: Tensor, dim: int, index: Any) -> Tensor:
    return _along(x, dim, index)


@substitutes(layers.UnstackView, missing=True)
def _unbind(box: Sandbox, original: Original, op: Any, x: Tensor, dim: int = 0) -> Any:
    return tuple(_along(x, dim, i) for i in range(x.shape[dim]))


@substitutes(layers.SplitView, layers.SplitSizesView, layers.ChunkView, missing=True)
def _split(box: Sandbox, original: Original, op: Any, x: Tensor, sizes: Any, dim: int = 0) -> Any:
    lengths = [part.shape[dim] for part in original(op, x, sizes, dim)]
    bounds = itertools.pairwise(itertools.accumulate(lengths, initial=0))
    return tuple(_along(x, dim, slice(*pair)) for pair in bounds)
