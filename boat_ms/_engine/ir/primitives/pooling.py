"""Pooling over the sliding windows of ``x[..., C, *size]``.

Max pooling is `pool_argmax` and then `pool_take`, whose transpose is `unpool`. Average pooling is a
multiple of `sum_pool`, whose transpose is `spread`. The decompositions work on rows of channels.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from boat_ms._engine.ir.graph import INDEX, Node, Op, make
from boat_ms._engine.ir.primitives.contraction import contract
from boat_ms._engine.ir.primitives.indexing import flat_positions, scatter, take, take_along
from boat_ms._engine.ir.primitives.reduction import argmax
from boat_ms._engine.ir.primitives.structure import (
    broadcast,
    constant,
    full,
    move_axis,
    reshape,
    total,
    with_size,
)
from boat_ms._engine.ir.primitives.windows import Window


def max_pool(x: Node, window: Window) -> tuple[Node, Node]:
    """The first maximum of each window, and its flat position in ``window.size``."""
    positions = pool_argmax(x, window)
    return pool_take(x, positions, window), positions


def max_over(x: Node, table: np.ndarray, rank: int, out: Sequence[int]) -> tuple[Node, Node]:
    """`max_pool` for windows of any shape: rows of flat positions, filled up with -1."""
    rows = _rows(x, rank)
    positions = _winners(rows, table)
    values = take_along(rows, positions, 1)
    return _planes(values, x, rank, out), _planes(positions, x, rank, out)


def _node(op: Op, args: Sequence[Node], window: Window, spatial: Sequence[int]) -> Node:
    shape = (*args[0].shape[: -len(spatial)], *spatial)
    dtype = INDEX if op is POOL_ARGMAX else args[0].dtype
    return make(op, args, (window,), shape, dtype) if args[0].size else full(shape, 0, dtype)


def pool_argmax(x: Node, window: Window) -> Node:
    return _node(POOL_ARGMAX, [x], window, window.out)


def pool_take(x: Node, positions: Node, window: Window) -> Node:
    """The entry of each window at its position, which `pool_argmax` gave for some array."""
    return _node(POOL_TAKE, [x, positions], window, window.out)


def unpool(y: Node, positions: Node, window: Window) -> Node:
    return _node(UNPOOL, [y, positions], window, window.size)


def sum_pool(x: Node, window: Window) -> Node:
    return _node(SUM_POOL, [x], window, window.out)


def spread(y: Node, window: Window) -> Node:
    return _node(SPREAD, [y], window, window.size)


def _rows(x: Node, rank: int) -> Node:
    """As ``[image, position, C]``."""
    images, positions = math.prod(x.shape[: -rank - 1]), math.prod(x.shape[-rank:])
    return move_axis(reshape(x, (images, x.shape[-rank - 1], positions)), 1, 2)


def _planes(rows: Node, like: Node, rank: int, spatial: Sequence[int]) -> Node:
    return reshape(move_axis(rows, 2, 1), (*like.shape[:-rank], *spatial))


def _winners(rows: Node, table: np.ndarray) -> Node:
    # Padding repeats a window's first real entry, which changes neither the maximum nor the winner.
    first = table[np.arange(len(table)), (table >= 0).argmax(axis=1)]
    table = np.where(table >= 0, table, first[:, None])
    winner = argmax(take(rows, constant(table, INDEX), 1), 2)
    starts = constant(np.arange(len(table))[:, None, None] * table.shape[1], INDEX)
    positions = take(constant(table.ravel(), INDEX), winner + starts, 0)
    return reshape(positions, (rows.shape[0], len(table), rows.shape[2]))


def _expand_argmax(x: Node, window: Window) -> Node:
    rank = len(window.size)
    return _planes(_winners(_rows(x, rank), window.table()), x, rank, window.out)


def _expand_take(x: Node, positions: Node, window: Window) -> Node:
    rank = len(window.size)
    return _planes(take_along(_rows(x, rank), _rows(positions, rank), 1), x, rank, window.out)


def _expand_unpool(y: Node, positions: Node, window: Window) -> Node:
    rank = len(window.size)
    shape = with_size(_rows(y, rank).shape, [1], math.prod(window.size))
    flat = scatter(
        _rows(y, rank), flat_positions(shape, _rows(positions, rank), 1), 0, math.prod(shape)
    )
    return _planes(reshape(flat, shape), y, rank, window.size)


def _along_each_axis(x: Node, window: Window, transposed: bool) -> Node:
    """A window's sum is a sum along each axis in turn."""
    for axis, line in enumerate(zip(*window, strict=True), x.ndim - len(window.size)):
        n, m, kernel = line[:3]
        table = Window.of(*zip(line)).table()
        before, after = x.shape[:axis], x.shape[axis + 1 :]
        if not np.array_equal(table.ravel(), np.arange(n)):
            member = (table[..., None] == np.arange(n)).any(1)
            labels = range(x.ndim)
            matrix = constant(member if transposed else member.T, x.dtype)
            x = contract(x, matrix, labels, [axis, -1], [-1 if k == axis else k for k in labels])
        elif transposed:
            x = broadcast(reshape(x, (*before, m, 1, *after)), (*before, m, kernel, *after))
            x = reshape(x, (*before, n, *after))
        else:
            x = total(reshape(x, (*before, m, kernel, *after)), axis + 1, keep=False)
    return x


def _batch(node: Node, *args: Node) -> Node:
    assert node.op.build is not None
    return node.op.build(*args, *node.params)


POOL_ARGMAX = Op("pool_argmax", pool_argmax, batch=_batch, decompose=_expand_argmax)
POOL_TAKE = Op(
    "pool_take",
    pool_take,
    lambda node, g, i: unpool(g, node.args[1], *node.params),
    _batch,
    switches=(1,),
    decompose=_expand_take,
)
UNPOOL = Op(
    "unpool",
    unpool,
    lambda node, g, i: pool_take(g, node.args[1], *node.params),
    _batch,
    switches=(1,),
    decompose=_expand_unpool,
)
SUM_POOL = Op(
    "sum_pool",
    sum_pool,
    lambda node, g, i: spread(g, *node.params),
    _batch,
    decompose=lambda x, window: _along_each_axis(x, window, False),
)
SPREAD = Op(
    "spread",
    spread,
    lambda node, g, i: sum_pool(g, *node.params),
    _batch,
    decompose=lambda y, window: _along_each_axis(y, window, True),
)
