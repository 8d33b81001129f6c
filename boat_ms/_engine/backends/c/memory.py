"""Places all temporary buffers in one arena, so that those never live together share memory."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from boat_ms._engine.backends.c.steps import Launch, Repeat, Step
from boat_ms._engine.backends.c.views import Buffer

ALIGNMENT = 64


def flattened(steps: Sequence[Step]) -> Iterator[Step]:
    """The steps in order. A loop comes before its body and again after it."""
    for step in steps:
        yield step
        if isinstance(step, Repeat):
            yield from flattened(step.body)
            yield step


def arranged(steps: Sequence[Step]) -> tuple[dict[Buffer, int], int]:
    """The offset of each temporary buffer, and the size of the arena. Some move into others."""
    order = list(flattened(steps))
    lives: dict[Buffer, list[int]] = {}
    for time, step in enumerate(order):
        for view in (*step.reads, *step.writes):
            if (root := view.buffer.root).is_temporary:
                lives.setdefault(root, [time, time])[1] = time
    for time, step in enumerate(order):
        for new, olds in step.overwrites.items() if isinstance(step, Launch) else ():
            if new not in lives or lives[new][0] != time:
                continue
            for root in (old.root for old in olds):
                if root in lives and lives[root][1] == time and root.bytes == new.bytes:
                    new.home, lives[root][1] = (root, 0), max(lives.pop(new)[1], time + 1)
                    break
    return _packed(lives)


def _packed(lives: dict[Buffer, list[int]]) -> tuple[dict[Buffer, int], int]:
    """From the largest, each takes the lowest gap among those placed that live when it does."""
    buffers = sorted(lives, key=lambda buffer: -buffer.bytes)
    born, dead = np.array([lives[buffer] for buffer in buffers], int).reshape(-1, 2).T
    starts, ends = np.zeros((2, len(buffers)), np.int64)
    for i, buffer in enumerate(buffers):
        # The spare lines keep arrays of round sizes out of each other's cache sets.
        size = (-(-buffer.bytes // ALIGNMENT) + 5 * (buffer.bytes >= 4096)) * ALIGNMENT
        (others,) = ((born[:i] <= dead[i]) & (dead[:i] >= born[i])).nonzero()
        others = others[starts[others].argsort()]
        free = np.concatenate([[0], np.maximum.accumulate(ends[others])])
        (gaps,) = (starts[others] - free[:-1] >= size).nonzero()
        starts[i] = free[gaps[0] if len(gaps) else -1]
        ends[i] = starts[i] + size
    return dict(zip(buffers, starts.tolist(), strict=True)), int(ends.max(initial=0))
