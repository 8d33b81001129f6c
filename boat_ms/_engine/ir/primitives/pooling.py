"""Pooling over sliding windows."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from boat_ms._engine.ir.graph import INDEX, Node
from boat_ms._engine.ir.primitives.indexing import take, take_along, take_padded
from boat_ms._engine.ir.primitives.reduction import argmax
from boat_ms._engine.ir.primitives.structure import constant, move_axis, reshape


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
