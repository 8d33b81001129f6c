"""Cuts a loop nest into tiles of rows and columns, and shares them among tasks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

#: Entries in a tile, which fits the first cache; and entries that are worth a task of their own.
_TILE, _TASK = 4096, 8192
_MOST_TASKS = 64
#: Terms that one lane of a sum adds in a row. Rounding builds up with their number.
_CHAIN = 256


class Tiling(NamedTuple):
    """It does not depend on the number of threads, so that never changes a result."""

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
    lanes: int,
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
    tasks = task_count(size * cost // _TASK)
    entries = min(_TILE, _CHAIN * lanes) if splittable and not downward else _TILE
    across = -(-sizes[column] // (64 if crossing else entries // 8 if downward else entries))
    most = min(entries * across // sizes[column], _CHAIN)
    whole = sizes[row] <= 3 * most and (downward or tasks == 1)
    down = 1 if whole else -(-sizes[row] // max(most, 1))
    outer = size // sizes[row] // sizes[column]
    if tasks > 1 and outer * down * across < 32:  # so few tiles must divide evenly among threads
        down, across = power_of_two(down), power_of_two(across)
        while outer * down * across < tasks:
            if not reduced[row] and sizes[row] >= 2 * down:
                down *= 2
            elif sizes[column] >= 128 * across:
                across *= 2
            else:
                break
    blocks = [1] * len(sizes)
    blocks[row], blocks[column] = block(sizes[row], down), block(sizes[column], across, 16)
    counts = [-(-n // block) for n, block in zip(sizes, blocks, strict=True)]
    kept, rest = (math.prod(counts[a] for a in axes if reduced[a] == flag) for flag in (0, 1))
    parts = 1
    if splittable:
        # Parts give the threads work, and keep rounding from building up in a long sum.
        wanted = max(-(-min(tasks, 16) // kept), power_of_two(math.isqrt(rest)) if rest > 32 else 1)
        parts = max(min(wanted, rest, math.prod(sizes[a] for a in axes if reduced[a]) // 32), 1)
    loops = sorted(axes, key=reduced.__getitem__)
    return Tiling(column, row, downward, blocks, loops, kept, rest, parts, min(tasks, kept * parts))


def task_count(worth: int) -> int:
    """How many tasks to make of work that is worth so many. Less than four is not worth sharing."""
    return 1 if worth < 4 else min(power_of_two(worth + 1) // 2, _MOST_TASKS)


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def block(size: int, count: int, unit: int = 1) -> int:
    """The length, in whole units, of up to ``count`` about equal blocks."""
    return min(-(-size // (count * unit)) * unit, size)
