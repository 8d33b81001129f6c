"""Convolution and pooling over sliding windows, in any number of dimensions.

Both read whole rows of channels through a table of positions and then multiply or compare. That
leaves the task axis an ordinary batch axis, and avoids MindSpore's CPU convolution, which can fall
back to a reference kernel about a hundred times slower than its matrix product.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from boat_ms._engine.ir.graph import INDEX, Literal, Node, Op, make
from boat_ms._engine.ir.primitives.contraction import contract
from boat_ms._engine.ir.primitives.indexing import take, take_along, take_padded
from boat_ms._engine.ir.primitives.reduction import argmax
from boat_ms._engine.ir.primitives.structure import constant, move_axis, reshape, transpose


def window_table(
    size: Sequence[int],
    out: Sequence[int],
    kernel: Sequence[int],
    stride: Sequence[int],
    dilation: Sequence[int],
    before: Sequence[int],
) -> np.ndarray:
    """``table[p, k]``: the flat input position at tap ``k`` of window ``p``, or -1 in padding."""
    rank = len(size)
    windows = np.indices(out).reshape(rank, -1, 1) * np.reshape(stride, (rank, 1, 1))
    taps = np.indices(kernel).reshape(rank, 1, -1) * np.reshape(dilation, (rank, 1, 1))
    at = windows + taps - np.reshape(before, (rank, 1, 1))
    inside = ((at >= 0) & (at < np.reshape(size, (rank, 1, 1)))).all(axis=0)
    return np.where(inside, np.ravel_multi_index(tuple(at), tuple(size), mode="clip"), -1)


def inverse_table(table: np.ndarray, positions: int) -> np.ndarray:
    """``inverse[q, k]``: the window whose tap ``k`` reads position ``q``, or -1."""
    inverse = np.full((positions, table.shape[1]), -1)
    window, tap = np.nonzero(table >= 0)
    inverse[table[window, tap], tap] = window
    return inverse


def convolve(x: Node, weight: Node, table: np.ndarray, out: Sequence[int], groups: int) -> Node:
    """Convolve ``x[N, C, ...]`` with ``weight[O, C / groups, ...]`` into ``[N, O, *out]``."""
    n, outputs = x.shape[0], weight.shape[0]
    rows = transpose(reshape(x, (n, groups, x.shape[1] // groups, -1)), (1, 0, 3, 2))
    taps = move_axis(reshape(weight, (groups, outputs // groups, weight.shape[1], -1)), 2, 3)
    result = _conv(rows, taps, Literal(table))
    return reshape(transpose(result, (1, 0, 3, 2)), (n, outputs, *out))


def _conv(x: Node, taps: Node, table: Literal) -> Node:
    """``x[g, n, q, c]`` and ``taps[g, o, k, c]`` give ``[g, n, p, o]``."""
    shape = (*x.shape[:2], table.value.shape[0], taps.shape[1])
    return make(CONV, (x, taps), (table,), shape, x.dtype)


def _conv_input(g: Node, taps: Node, table: Literal, positions: int) -> Node:
    return _conv(g, transpose(taps, (0, 3, 2, 1)), Literal(inverse_table(table.value, positions)))


def _conv_taps(x: Node, g: Node, table: Literal) -> Node:
    shape = (x.shape[0], g.shape[3], table.value.shape[1], x.shape[3])
    return make(CONV_TAPS, (x, g), (table,), shape, x.dtype)


def _conv_vjp(node: Node, g: Node, i: int) -> Node:
    (x, taps), (table,) = node.args, node.params
    return _conv_taps(x, g, table) if i else _conv_input(g, taps, table, x.shape[2])


def _conv_taps_vjp(node: Node, taps: Node, i: int) -> Node:
    (x, g), (table,) = node.args, node.params
    return _conv(x, taps, table) if i else _conv_input(g, taps, table, x.shape[2])


def max_pool(x: Node, table: np.ndarray, out: Sequence[int]) -> tuple[Node, Node]:
    """The first maximum of each window of ``x[N, C, ...]``, and its flat position."""
    rows = move_axis(reshape(x, (*x.shape[:2], -1)), 1, 2)
    # Padding repeats a window's first real entry, which changes neither the maximum nor the winner.
    first = table[np.arange(len(table)), (table >= 0).argmax(axis=1)]
    table = np.where(table >= 0, table, first[:, None])
    winner = argmax(take_padded(rows, table, 1), 2)
    starts = constant(np.arange(len(table))[:, None, None] * table.shape[1], INDEX)
    position = take(constant(table.ravel(), INDEX), winner + starts, 0)
    position = reshape(position, (x.shape[0], math.prod(out), x.shape[1]))
    values, position = (
        reshape(move_axis(part, 2, 1), (*x.shape[:2], *out))
        for part in (take_along(rows, position, 1), position)
    )
    return values, position


CONV = Op(
    "conv",
    _conv,
    _conv_vjp,
    work=lambda node: node.size * math.prod(node.args[1].shape[2:]),
    decompose=lambda x, taps, t: contract(
        take_padded(x, t.value, 2), taps, "gnpkc", "gokc", "gnpo"
    ),
)
CONV_TAPS = Op(
    "conv_taps",
    _conv_taps,
    _conv_taps_vjp,
    work=lambda node: node.size * math.prod(node.args[1].shape[1:3]),
    decompose=lambda x, g, t: contract(g, take_padded(x, t.value, 2), "gnpo", "gnpkc", "gokc"),
)
