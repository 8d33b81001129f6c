"""Writes and sums by index, which is also what sparse matrices are."""

from __future__ import annotations

from typing import Any

import numpy as np

from boat_ms._engine.frontend.lowering.indexing import as_index, coordinates, in_range, wrapped
from boat_ms._engine.frontend.lowering.registry import Call, lowers
from boat_ms._engine.ir import primitives as p
from boat_ms._engine.ir.graph import INDEX, Node


def as_node(value: Any, dtype: Any) -> Node:
    return p.cast(value, dtype) if isinstance(value, Node) else p.constant(value, dtype)


def written(x: Node, rows: Node, values: Node, count: int) -> Node:
    """``x``, seen as ``count`` rows, with ``values`` in some. Of two writes the later one stays."""
    if rows.size == 0:
        return x
    rows = p.reshape(rows, (-1,))
    table = p.concat([p.reshape(x, (count, -1)), p.reshape(values, (rows.size, -1))])
    if (known := p.value_of(rows)) is not None:
        fixed = np.arange(count)
        fixed[known] = count + np.arange(rows.size)
        return p.reshape(p.take(table, p.constant(fixed, INDEX), 0), x.shape)
    order = p.argsort(rows, 0)
    rows = p.take(rows, order, 0)
    last = ~p.equal(rows, p.pad(p.narrow(rows, 0, 1, rows.size), 0, 0, 1, -1))
    moves = p.scatter((order + count - rows) * p.cast(last, INDEX), rows, 0, count)
    return p.reshape(p.take(table, p.arange(count) + moves, 0), x.shape)


def _summed(values: Node, rows: Node, count: int, shape: tuple[int, ...]) -> Node:
    rows = p.reshape(rows, (-1,))
    if rows.size == 0:
        return p.full(shape, 0, values.dtype)
    return p.reshape(p.scatter(p.reshape(values, (rows.size, -1)), rows, 0, count), shape)


@lowers("TensorScatterUpdate")
def _update(call: Call, x: Node, index: Node, values: Node) -> Node:
    rows, count = coordinates(index, x.shape)
    return written(x, rows, p.cast(values, x.dtype), count)


@lowers("TensorScatterAdd", "TensorScatterSub")
def _accumulate(call: Call, x: Node, index: Node, values: Node) -> Node:
    change = _scatter_nd(call, index, values)
    return x + change if call.name.endswith("Add") else x - change


@lowers("ScatterNd", "SparseToDense")
def _scatter_nd(call: Call, index: Node, values: Node, shape: Any = ()) -> Node:
    rows, count = coordinates(index, call.shape)
    if call.name == "SparseToDense":
        values = p.broadcast(values, rows.shape)
        return written(p.full(call.shape, 0, call.dtype), rows, values, count)
    return _summed(values, rows, count, call.shape)


@lowers("Scatter", "ScatterValue", "TensorScatterElements")
def _scatter_elements(call: Call, x: Node, *args: Any) -> Node:
    if call.name == "TensorScatterElements":
        index, values, axis, reduction = args
    else:
        axis, index, values, reduction = args
    axis, values = call.static(axis) % x.ndim, as_node(values, x.dtype)
    for other in range(values.ndim):
        values = p.narrow(values, other, 0, index.shape[other])
    values = p.broadcast(values, index.shape)
    rows = p.flat_positions(x.shape, wrapped(index, x.shape[axis]), axis)
    if reduction not in (0, 1):  # none, add
        raise NotImplementedError
    return (
        x + _summed(values, rows, x.size, x.shape)
        if reduction
        else written(x, rows, values, x.size)
    )


@lowers("ScatterAddExt", kernel=False)
def _scatter_add(call: Call, x: Node, *args: Any) -> Node:
    return _scatter_elements(call, x, *args, 1)


@lowers("IndexAddExt", kernel=False)
def _index_add(x: Node, axis: int, index: Node, values: Node, alpha: Any) -> Node:
    index = in_range(p.reshape(index, (-1,)), x.shape[axis])
    return x + p.scatter(values * alpha, index, axis % x.ndim, x.shape[axis])


@lowers("MaskedScatter", kernel=False)
def _masked_scatter(x: Node, mask: Node, values: Node) -> Node:
    mask = p.broadcast(mask, x.shape)
    taken = p.cumsum(p.reshape(p.cast(mask, INDEX), (-1,)), 0)
    index = in_range(p.reshape(p.maximum(taken - 1, 0), x.shape), values.size)
    return p.where(mask, p.take(p.reshape(values, (-1,)), index, 0), x)


@lowers("IndexFill")
@lowers("IndexFillScalar", "IndexFillTensor", kernel=False)
def _index_fill(x: Node, axis: int, index: Node, value: Any) -> Node:
    axis, value = axis % x.ndim, as_node(value, x.dtype)
    hits = p.scatter(p.full(index.shape, 1), wrapped(index, x.shape[axis]), 0, x.shape[axis])
    return p.where(p.reshape(hits > 0, (-1, *[1] * (x.ndim - axis - 1))), value, x)


@lowers("UnsortedSegmentSum")
def _segment_sum(call: Call, x: Node, segments: Node, count: Any) -> Node:
    """A negative segment is left out."""
    count = call.static(count)
    rows = in_range(p.maximum(as_index(segments), -1) + 1, count + 1)
    return p.narrow(p.scatter(x, rows, 0, count + 1), 0, 1, count + 1)


@lowers("SparseTensorDenseMatmul")
def _sparse_product(call: Call, index: Node, values: Node, shape: Any, dense: Node) -> Node:
    rows, columns = (p.reshape(part, (-1,)) for part in p.split(index, [1, 1], 1))
    if call.op.adjoint_st:
        rows, columns = columns, rows
    dense = p.transpose(dense, (1, 0)) if call.op.adjoint_dt else dense
    terms = p.take(dense, in_range(columns, dense.shape[0]), 0) * p.reshape(values, (-1, 1))
    return _summed(terms, in_range(rows, call.shape[0]), call.shape[0], call.shape)
