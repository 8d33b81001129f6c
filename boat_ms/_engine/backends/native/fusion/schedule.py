"""Orders the steps, and gathers those that can share one pass over memory."""

from __future__ import annotations

import heapq
import itertools
import operator
from collections import defaultdict
from collections.abc import Sequence

from boat_ms._engine.backends.native.fusion.steps import Access, Loop, Step, row_major
from boat_ms._engine.ir.graph import Shape

_SMALL = 1 << 15
_LARGEST_GROUP = 48


def _walk(shape: Shape, strides: Shape) -> list[tuple[int, int]]:
    """(size, stride) of each stretch that an access walks evenly, outermost first."""
    runs: list[tuple[int, int]] = []
    for n, stride in zip(shape, strides, strict=True):
        if n > 1 and runs and runs[-1][1] == n * stride:
            runs[-1] = (runs[-1][0] * n, stride)
        elif n > 1:
            runs.append((n, stride))
    return runs


def cuts(loops: Sequence[Loop]) -> list[int]:
    """Where a shared loop nest must split the flat index, as products of the outer sizes."""
    found = {1}
    for loop in loops:
        for access in (*loop.operands, loop.target):
            sizes = (n for n, _ in _walk(loop.shape, access.strides))
            found.update(itertools.accumulate(sizes, operator.mul))
    return sorted(found)


def strides_in(loop: Loop, access: Access, sizes: Sequence[int]) -> list[int]:
    """An access's strides in a loop nest of these sizes, which refine its own."""
    runs, strides = _walk(loop.shape, access.strides), []
    for n in sizes:
        left, stride = runs.pop(0)
        strides.append(left // n * stride)
        if left > n:
            runs.insert(0, (left // n, stride))
    return strides


def _fits(group: list[Loop], loop: Loop) -> bool:
    inside = {member.result: member for member in group}
    for access in loop.operands:
        source = inside.get(access.variable)
        if source and (source.reduction or access[1:] != (row_major(loop.shape), 0)):
            return False
    bounds = cuts([*group, loop])
    return all(high % low == 0 for low, high in itertools.pairwise(bounds))


def schedule(steps: Sequence[Step]) -> list[list[Step]]:
    """Groups in an order that respects their reads. A group of several is made of loops."""
    rank = {step: i for i, step in enumerate(steps)}
    made = {step.result for step in steps}
    readers: dict[str, list[Step]] = defaultdict(list)
    waiting = {}
    for step in steps:
        waiting[step] = len(made & set(step.reads))
        for variable in dict.fromkeys(step.reads):
            readers[variable].append(step)
    ready: list[tuple[bool, int]] = []
    placed: set[Step] = set()

    def offer(step: Step) -> None:
        # Small steps go first, so that a large pass finds all its scalars and rows computed.
        heapq.heappush(ready, (step.work > _SMALL, rank[step]))

    def place(step: Step) -> None:
        placed.add(step)
        for reader in readers[step.result]:
            waiting[reader] -= 1
            if not waiting[reader]:
                offer(reader)

    def grow(group: list[Loop]) -> None:
        for member in group:  # also visits those added on the way
            whole = [a.variable for a in member.operands if a.strides == row_major(member.shape)]
            for other in (r for variable in (member.result, *whole) for r in readers[variable]):
                if (
                    len(group) < _LARGEST_GROUP
                    and other not in placed
                    and not waiting[other]
                    and isinstance(other, Loop)
                    and other.work == member.work
                    and _fits(group, other)
                ):
                    group.append(other)
                    place(other)

    for step in steps:
        if not waiting[step]:
            offer(step)
    groups: list[list[Step]] = []
    while ready:
        step = steps[heapq.heappop(ready)[1]]
        if step not in placed:
            place(step)
            loops = [step] if isinstance(step, Loop) else []
            grow(loops)
            groups.append(list(loops) or [step])
    return groups
