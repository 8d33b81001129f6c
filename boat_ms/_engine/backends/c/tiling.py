"""Cuts a loop nest into tiles of rows and columns, and shares them among tasks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

#: Entries in a tile, which fits the first cache; and entries that are worth a task of their own.
_TILE, _TASK = 4096, 8192
MOST_TASKS = 64


class Tiling(NamedTuple):
    """It depends on the sizes alone, so the number of threads never changes a result."""

    #: The axis along which vectors run, and the other one of a tile.
    column: int
    row: int
    #: Whether the inner loop goes down the rows, to sum them in registers.
    downward: bool
    #: A tile's length along each axis.
    blocks: list[int]
    #: The axes that results keep, and then those that are reduced over, from the outermost.
    loops: list[int]
    #: How many tiles there are along those two groups of axes.
    kept: int
    reduced: int
    #: How many partial results a reduction has.
    parts: int
    tasks: int


def tiled(
    sizes: Sequence[int],
    walks: Sequence[Sequence[int]],
    reduced: Sequence[bool],
    cost: int,
    splittable: bool,
) -> Tiling:
    """``walks`` has the strides of the large operands, and ``cost`` is the work on one entry."""
    axes, size = range(len(sizes)), math.prod(sizes)
    column = axes[-1]
    if sizes[column] < 4 and (longer := [a for a in axes if sizes[a] >= 16]):
        column = longer[-1]
    others = [axis for axis in reversed(axes) if axis != column]
    downward = splittable and not reduced[column]
    crossing = [a for a in others if any(s[a] == 1 and abs(s[column]) > 1 for s in walks)]
    choice = [a for a in others if reduced[a]] if downward else crossing or others
    row = next((a for a in choice if sizes[a] >= 8), max(choice, key=sizes.__getitem__))
    blocks = [1] * len(sizes)
    blocks[column] = min(sizes[column], 64 if crossing else _TILE // 8 if downward else _TILE)
    most = min(_TILE // blocks[column], 256)
    whole = sizes[row] <= 3 * most and (downward or size <= 2 * _TASK)
    blocks[row] = sizes[row] if whole else _even(sizes[row], most)
    counts = [-(-n // block) for n, block in zip(sizes, blocks, strict=True)]
    kept, rest = (math.prod(counts[a] for a in axes if reduced[a] == flag) for flag in (0, 1))
    tasks = min(max(size * cost // _TASK, 1), MOST_TASKS)
    parts = 1
    if splittable:
        # Parts give the threads work, and keep rounding from building up in a long sum.
        wanted = max(-(-min(tasks, 16) // kept), math.isqrt(rest) if rest > 32 else 1)
        parts = max(min(wanted, rest, math.prod(sizes[a] for a in axes if reduced[a]) // 32), 1)
    loops = sorted(axes, key=reduced.__getitem__)
    return Tiling(column, row, downward, blocks, loops, kept, rest, parts, min(tasks, kept * parts))


def _even(size: int, most: int) -> int:
    """The length of equal blocks no longer than ``most``."""
    return -(-size // -(-size // most))
