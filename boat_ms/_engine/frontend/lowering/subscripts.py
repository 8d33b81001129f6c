"""``x[key]`` and ``x[key] = value``, with NumPy's rules."""

from __future__ import annotations

from typing import Any

import numpy as np

from boat_ms._engine.frontend.lowering.indexing import raveled, wrapped
from boat_ms._engine.frontend.lowering.registry import Call, lowers
from boat_ms._engine.frontend.lowering.scatters import as_node, written
from boat_ms._engine.ir import primitives as p
from boat_ms._engine.ir.graph import BOOL, INDEX, Node


def _is_mask(item: Any) -> bool:
    return isinstance(item, Node) and item.dtype == BOOL


def _items(call: Call, key: Any, ndim: int) -> list[Any]:
    """The key as None, plain slices, integers and index nodes, with one for every axis."""
    items: list[Any] = []
    for item in key if isinstance(key, tuple) else [key]:
        if isinstance(item, list | tuple):
            item = p.constant(call.static(item))
        if isinstance(item, slice):
            items.append(slice(*call.static((item.start, item.stop, item.step))))
        elif item is True:
            items.append(None)
        elif item is False or (_is_mask(item) and not item.ndim):
            raise NotImplementedError
        elif _is_mask(item):
            mask = p.value_of(item)
            found = np.nonzero(call.value(item) if mask is None else mask)
            items += [p.constant(index, INDEX) for index in found]
        else:
            items.append(item)
    at = next((i for i, item in enumerate(items) if item is Ellipsis), len(items))
    used = sum(item is not None and item is not Ellipsis for item in items)
    return [*items[:at], *[slice(None)] * (ndim - used), *items[at + 1 :]]


def _take(x: Node, index: Node, axis: int) -> Node:
    """``take``, worked out now if it can be."""
    table, known = p.value_of(x), p.value_of(index)
    if table is None or known is None:
        return p.take(x, index, axis)
    return p.constant(np.take(table, known, axis))


def _selected(x: Node, items: list[Any]) -> Node:
    arrays: dict[int, Node] = {}
    advanced = any(isinstance(item, Node) and item.ndim for item in items)
    axis = 0
    for item in items:
        if item is None:
            x = p.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))
        elif isinstance(item, slice):
            x = _take(x, p.constant(np.arange(x.shape[axis])[item], INDEX), axis)
        else:
            index = wrapped(item if isinstance(item, Node) else p.constant(item), x.shape[axis])
            if not advanced:
                x = _take(x, index, axis)
                continue
            arrays[axis] = index
        axis += 1
    if not arrays:
        return x
    # The new axes replace the indexed ones if those are neighbours, and otherwise come first.
    at = min(arrays) if max(arrays) - min(arrays) < len(arrays) else 0
    rest, sizes = [a for a in range(x.ndim) if a not in arrays], [x.shape[a] for a in arrays]
    x = p.transpose(x, [*rest[:at], *arrays, *rest[at:]])
    x = p.reshape(x, (*x.shape[:at], int(np.prod(sizes)), *x.shape[at + len(arrays) :]))
    return _take(x, raveled(list(arrays.values()), sizes), at)


@lowers("getitem")
def _get(call: Call, x: Node, key: Any) -> Node:
    if 0 in call.shape and key is False:
        return p.full(call.shape, 0, x.dtype)
    return _selected(x, _items(call, key, x.ndim))


@lowers("setitem")
def _set(call: Call, x: Node, key: Any, value: Any) -> Node:
    value = as_node(call.static(value) if isinstance(value, list | tuple) else value, x.dtype)
    if (key is Ellipsis or key == slice(None)) and value.ndim <= x.ndim:
        call.ignore(x)
        return p.broadcast(value, x.shape)
    if _is_mask(key) and value.size == 1:  # needs no look at the mask
        mask = p.reshape(key, key.shape + (1,) * (x.ndim - key.ndim))
        return p.where(mask, p.reshape(value, ()), x)
    everywhere = p.constant(np.arange(x.size).reshape(x.shape), INDEX)
    positions = _selected(everywhere, _items(call, key, x.ndim))
    value = p.reshape(value, value.shape[max(value.ndim - positions.ndim, 0) :])
    return written(x, positions, p.broadcast(value, positions.shape), x.size)


def strided_key(starts: Any, stops: Any, steps: Any, *masks: int) -> tuple[Any, ...]:
    """The subscript that ``StridedSlice`` means by these arguments."""
    key: list[Any] = []
    for i, (start, stop, step) in enumerate(zip(starts, stops, steps, strict=True)):
        no_start, no_stop, ellipsis, new, shrink = (mask >> i & 1 for mask in masks)
        if ellipsis or new:
            key.append(Ellipsis if ellipsis else None)
        elif shrink:
            key.append(start)
        else:
            key.append(slice(None if no_start else start, None if no_stop else stop, step))
    return tuple(key)


@lowers("StridedSlice")
def _strided_slice(call: Call, x: Node, *args: Any) -> Node:
    return _get(call, x, strided_key(*call.static(args)))


@lowers("SliceExt", "SliceExtView", kernel=False)
def _slice_axis(x: Node, axis: int, start: int, stop: int, step: int) -> Node:
    return _take(x, p.constant(np.arange(x.shape[axis])[start:stop:step], INDEX), axis % x.ndim)


@lowers("Index", "InnerIndex", kernel=False)
def _index(call: Call, x: Node, indices: Any) -> Node:
    """An empty Tensor stands for a whole axis."""
    key = tuple(slice(None) if 0 in index.shape else index for index in indices)
    return _selected(x, _items(call, key, x.ndim))
