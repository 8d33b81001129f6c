"""Chooses how ``products.c`` cuts a contraction into blocks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from boat_ms._engine.backends.c import rendering, views
from boat_ms._engine.backends.c.operations import is_half, name_of
from boat_ms._engine.backends.c.steps import Contraction, Launch
from boat_ms._engine.backends.c.tiling import block, power_of_two, task_count
from boat_ms._engine.backends.c.toolchain import Target
from boat_ms._engine.backends.c.views import Buffer, Runs, View

#: The limits of ``products.c``, and its names for the types of the second factor.
_MOST_DEPTH, _PANEL, _SLAB_ROWS, _SLAB_DEPTH = 1024, 20480, 128, 256
_TYPES = ("float32", "float16", "bfloat16")
#: Multiplications that are worth a task of their own, and that are worth smaller blocks to share.
_TASK, _LONG_TASK = 1 << 17, 1 << 23


class _Axis(NamedTuple):
    size: int
    a: int
    b: int
    c: int


Index = list[_Axis]


def launches(step: Contraction, target: Target) -> list[Launch]:
    (a, b), (c,) = step.reads, step.writes
    batch, rows, columns, depth = map(_axes, step.indices)
    forms = [
        (a, b, batch, rows, columns, depth),
        (b, a, _swapped(batch), _swapped(columns), _swapped(rows), _swapped(depth)),
    ]
    forms = [form for form in forms if not is_half(form[0].buffer.dtype)]
    a, b, batch, rows, columns, depth = min(
        (_ordered(*form) for form in forms),
        key=lambda form: _cost(form[3], form[4], form[5], target.lanes),
    )
    count, m, n, k = (_size(index) for index in (batch, rows, columns, depth))

    vectors = block(needed := -(-n // target.lanes), -(-needed // target.widest))
    width = vectors * target.lanes
    plain = columns[-1].b == 1 and not is_half(b.buffer.dtype)
    in_place = plain and (m <= 32 or abs(depth[-1].b) <= 2 * width)
    # A large factor that is read once is read a few rows at a time, in the order of memory.
    streamed = in_place and m <= 32 and n > 2 * width and k * n > 1 << 17
    # A transposed first factor would be read a cache line here and there.
    pack_a = len(rows) == 1 and rows[0].a == 1 and abs(depth[-1].a) >= 128 and m >= 32 < k
    work = count * m * k * max(n, target.lanes)
    tasks = task_count(work // _TASK)
    wanted = min(tasks, max(4, power_of_two(work // _LONG_TASK + 1)))
    down, across = -(-m // (_SLAB_ROWS if pack_a else 256)), -(-n // (1024 if streamed else 512))
    down, across, parts = _cuts((m, n, k), down, across, -(-wanted // count), width, streamed)
    row_block, column_block = block(m, down, 8), block(n, across, width)
    blocks = -(-m // row_block) * -(-n // column_block)
    deepest = 32 if streamed else min(_SLAB_DEPTH if pack_a else _MOST_DEPTH, _PANEL // width)
    depth_block = block(longest := -(-k // parts), -(-longest // deepest))

    partial = View(Buffer(parts * c.buffer.size, c.buffer.dtype), c.runs) if parts > 1 else c
    fields: list[Any] = [a, b, partial, _TYPES.index(name_of(b.buffer.dtype)), pack_a, in_place]
    fields += [
        depth_block * depth[-1].b * streamed,
        vectors,
        parts,
        c.buffer.size,
        min(tasks, count * blocks * parts),
    ]
    indices, first = (batch, rows, columns, depth), 0
    for index, length in zip(indices, (1, row_block, column_block, depth_block), strict=True):
        fields += [first, len(index), _size(index), length]
        first += len(index)
    fields += [number for index in indices for axis in index for number in axis]
    launch = Launch([a, b], [partial], "product", fields, count * m * n * k // 8)
    if parts == 1:
        return [launch]
    total = rendering.summed(partial.buffer, c.buffer)
    return [launch, *rendering.launches([total], {c.buffer}, target.lanes)]


def _cuts(
    sizes: Sequence[int], down: int, across: int, wanted: int, width: int, streamed: bool
) -> tuple[int, int, int]:
    """Into how many blocks to cut the rows, the columns and the sum, for ``wanted`` in all."""
    (m, n, k), parts = sizes, 1
    if down * across < 32:  # so few blocks must divide evenly among threads
        down, across = power_of_two(down), power_of_two(across)
    while down * across * parts < wanted:
        if k // parts >= max(256, n // across if streamed else 8 * max(m // down, n // across)):
            parts *= 2
        elif n >= 2 * across * width and (n // across >= m // down or m < 64 * down):
            across *= 2
        elif m >= 64 * down:
            down *= 2
        else:
            break
    return down, across, parts


def _axes(walks: Sequence[Runs]) -> Index:
    sizes = views.nested(frozenset().union(*map(views.cuts, walks)))
    assert sizes is not None
    strides = [views.strides_in(runs, sizes) if runs else (0,) * len(sizes) for runs in walks]
    return [_Axis(*axis) for axis in zip(sizes, *strides, strict=True)] or [_Axis(1, 0, 0, 0)]


def _swapped(index: Index) -> Index:
    return [_Axis(x.size, x.b, x.a, x.c) for x in index]


def _size(index: Index) -> int:
    return math.prod(axis.size for axis in index)


def _ordered(
    a: View, b: View, batch: Index, rows: Index, columns: Index, depth: Index
) -> tuple[View, View, Index, Index, Index, Index]:
    """The same product with the axes of each index in the order of memory."""
    by_a = _size(rows) >= _size(columns)
    rows = sorted(rows, key=lambda axis: -abs(axis.a))
    by_b = _size(depth) >= _size(rows)
    columns = sorted(columns, key=lambda axis: -abs(axis.b if by_b else axis.c))
    depth = sorted(depth, key=lambda axis: -abs(axis.a if by_a else axis.b))
    return a, b, batch, _merged(rows), _merged(columns), _merged(depth)


def _merged(index: Index) -> Index:
    return _axes([views.merged((axis.size, axis[i]) for axis in index) for i in (1, 2, 3)])


def _contiguous(index: Index, operand: int) -> int:
    """How many successive entries of the index lie side by side in an operand."""
    runs = views.merged((axis.size, axis[operand]) for axis in index)
    return runs[-1][0] if runs and runs[-1][1] == 1 else 1


def _cost(rows: Index, columns: Index, depth: Index, lanes: int) -> float:
    """About how many cycles one product takes with vectors along its columns."""
    m, n, k = _size(rows), _size(columns), _size(depth)
    vectors = -(-n // lanes)
    cycles = -(-m // 4) * 4 * k * (vectors if vectors > 1 else 1.2) * lanes / 16
    if _contiguous(columns, 2) >= min(n, 4 * lanes):
        packing = 0.1
    else:
        # One that is too large for the cache keeps the transposing waiting, too.
        packing = (0.4 if _contiguous(depth, 2) == k else 1.5) + 0.5 * (k * n > 1 << 19)
    storing = 0.1 if _contiguous(columns, 3) >= min(n, 4 * lanes) else 1.5
    return cycles + packing * k * n * -(-m // 256) + storing * m * n * -(-k // 320)
