"""Gathers. An index out of range is an error when the graph runs, whatever batch it comes in."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from mindspore import nn

from boat_ms._engine.frontend.lowering.registry import Call, lowers
from boat_ms._engine.ir import primitives as p
from boat_ms._engine.ir.graph import INDEX, Node

# Up to this many classes, a mask is faster than a gather, whose derivative is a scatter.
_FEW = 64
_FAR = 1 << 30


def _is_inside(index: Node, size: int) -> bool:
    """Whether ``index`` is a constant, or is read from one, that lies in ``range(size)``."""
    while index.op.name in ("take", "reshape"):
        index = index.args[0]
    known = p.value_of(index)
    return known is not None and bool(((known >= 0) & (known < size)).all())


def as_index(index: Node) -> Node:
    """An integer of any type as an index. One too large for that stays out of every range."""
    if not np.can_cast(index.dtype, INDEX):
        index = p.cast(index, np.int64)
        index = p.maximum(p.minimum(index, _FAR), -_FAR)
    return p.cast(index, INDEX)


def in_range(index: Node, size: int) -> Node:
    """``index``, checked. The gather itself would not do: a derivative may hold only a scatter."""
    if _is_inside(index, size):
        known = p.value_of(index)
        return p.cast(index, INDEX) if known is None else p.constant(known, INDEX)
    # The stock gather counts negative indices from the end, so they are moved beyond its reach.
    index = as_index(index)
    return p.checked(index - p.cast(index < 0, INDEX) * size, size)


def wrapped(index: Node, size: int) -> Node:
    """An index that may count from the end, as a checked one that counts from zero."""
    if (known := p.value_of(index)) is not None:
        return in_range(p.constant(np.where(known < 0, known + size, known)), size)
    if _is_inside(index, size):
        return p.cast(index, INDEX)
    index = as_index(index)
    return in_range(index + p.cast(index < 0, INDEX) * size, size)


def indicators(index: Node, size: int, dtype: Any) -> Node:
    """One-hot rows of a checked index."""
    if size <= _FEW:
        return p.take(p.constant(np.eye(size), dtype), in_range(index, size), 0)
    return p.one_hot(in_range(index, size), size, dtype)


def pick(x: Node, index: Node, axis: int) -> Node:
    """As ``numpy.take_along_axis``, with the index checked."""
    axis %= x.ndim
    size = x.shape[axis]
    if x.is_float and size <= _FEW and index.shape == (*x.shape[:axis], 1, *x.shape[axis + 1 :]):
        rows = indicators(p.drop_axes(index, [axis]), size, x.dtype)
        return p.total(p.gate(x, p.move_axis(rows, -1, axis)), axis)
    return p.take_along(x, in_range(index, size), axis)


def raveled(indices: Sequence[Node], sizes: Sequence[int]) -> Node:
    """Row-major positions from an index, already in range, for each axis."""
    known = [p.value_of(index) for index in indices]
    if all(value is not None for value in known):
        return p.constant(np.ravel_multi_index(known, sizes), INDEX)  # type: ignore[arg-type]
    flat = indices[0]
    for index, size in zip(indices[1:], sizes[1:], strict=True):
        flat = flat * size + index
    return flat


def coordinates(index: Node, shape: Sequence[int]) -> tuple[Node, int]:
    """Positions in the leading axes of ``shape`` from coordinate rows, and how many there are."""
    sizes = shape[: index.shape[-1]]
    columns = [p.reshape(c, index.shape[:-1]) for c in p.split(index, [1] * len(sizes), -1)]
    checked = [wrapped(column, n) for column, n in zip(columns, sizes, strict=True)]
    return raveled(checked, sizes), math.prod(sizes)


@lowers("Gather")
def _gather(call: Call, x: Node, index: Any, axis: Any, batch_dims: int = 0) -> Node:
    axis = call.static(axis) % x.ndim
    index = index if isinstance(index, Node) else p.constant(index, INDEX)
    if not batch_dims:
        return p.take(x, wrapped(index, x.shape[axis]), axis)
    batch, before, size = math.prod(x.shape[:batch_dims]), math.prod(x.shape[:axis]), x.shape[axis]
    starts = p.constant(np.arange(before).reshape(batch, -1, 1) * size, INDEX)
    rows = p.reshape(wrapped(index, size), (batch, 1, -1)) + starts
    return p.reshape(p.take(p.reshape(x, (before * size, -1)), rows, 0), call.shape)


@lowers("EmbeddingLookup")
def _lookup(call: Call, table: Node, index: Node, offset: int) -> Node:
    """Rows that another shard would hold are zero."""
    index = as_index(index) - call.static(offset)
    inside = (index >= 0) & (index < table.shape[0])
    return p.take(p.pad(table, 0, 0, 1), p.where(inside, index, table.shape[0]), 0)


@lowers("GatherD")
def _gather_elements(call: Call, x: Node, axis: Any, index: Node) -> Node:
    axis = call.static(axis)
    return pick(x, wrapped(index, x.shape[axis]), axis)


@lowers("GatherNd")
@lowers("GatherNdExt", kernel=False)
def _gather_nd(x: Node, index: Node) -> Node:
    rows, count = coordinates(index, x.shape)
    return p.take(p.reshape(x, (count, *x.shape[index.shape[-1] :])), rows, 0)


@lowers("MaskedSelect")
def _masked_select(call: Call, x: Node, mask: Node) -> Node:
    shape = np.broadcast_shapes(x.shape, mask.shape)
    chosen = np.flatnonzero(np.broadcast_to(call.value(mask), shape))
    return p.take(p.reshape(p.broadcast(x, shape), (-1,)), p.constant(chosen, INDEX), 0)


@lowers("OneHot")
def _one_hot(call: Call, index: Node, depth: Any, on: Node, off: Node, axis: int) -> Node:
    depth = call.static(depth)
    # `one_hot` defines a row for any index, but to these layers it is a label or a token.
    if isinstance(call.cell, nn.SoftmaxCrossEntropyWithLogits | nn.FocalLoss | nn.Embedding):
        index = in_range(index, depth)
    rows = p.move_axis(p.one_hot(index, depth, on.dtype), -1, axis)
    return rows if (p.scalar_of(on), p.scalar_of(off)) == (1, 0) else p.where(rows > 0, on, off)


@lowers("OneHotExt", kernel=False)
def _one_hot_checked(call: Call, index: Node, depth: int, on: Node, off: Node, axis: int) -> Node:
    depth = int(call.value(index).max()) + 1 if depth == -1 else depth
    return p.move_axis(p.where(p.one_hot(in_range(index, depth), depth, bool), on, off), -1, axis)


@lowers("Embedding", kernel=False)
def _embedding(
    index: Node, table: Node, padding: int | None, limit: float | None, _: float, scaled: bool
) -> Node:
    if limit is not None or scaled:  # one writes to the table; the other is no true gradient
        raise NotImplementedError
    rows = p.take(table, in_range(index, table.shape[0]), 0)
    if padding is None:
        return rows
    fixed = p.equal(p.reshape(index, (*index.shape, 1)), padding % table.shape[0])
    return p.where(fixed, p.stop_gradient(rows), rows)


@lowers("IndexSelect", kernel=False)
def _index_select(x: Node, axis: int, index: Node) -> Node:
    return p.take(x, wrapped(p.reshape(index, (-1,)), x.shape[axis]), axis)


@lowers("Take", kernel=False)
def _take_flat(x: Node, index: Node) -> Node:
    return p.take(p.reshape(x, (-1,)), wrapped(index, x.size), 0)
