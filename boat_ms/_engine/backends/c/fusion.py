"""Orders steps so that little memory is live, and gathers nests that can share one pass over it."""

from __future__ import annotations

import collections
import heapq
from collections.abc import Collection, Sequence

from boat_ms._engine.backends.c import views
from boat_ms._engine.backends.c.steps import Nest, Step
from boat_ms._engine.backends.c.views import Buffer

#: A step that takes no more bytes than this runs as early as it can, so that none waits for it.
_SMALL = 1 << 13
#: Limits on a group. More would spill registers, and outrun the processor's prefetching.
_MOST_OPERATIONS, _MOST_STREAMS = 96, 12


def groups(steps: Sequence[Step], kept: Collection[Buffer]) -> list[list[Step]]:
    """All steps in an order that respects their needs. A group of several is made of nests.

    ``kept`` are the buffers that are read after these steps.
    """
    schedule = _Schedule(steps, kept)
    found: list[list[Step]] = []
    while (step := schedule.next()) is not None:
        schedule.place(step)
        found.append(list(schedule.grown(step)) if _can_merge(step) else [step])
    return found


def _can_merge(step: Step) -> bool:
    return isinstance(step, Nest) and step.code[-1].name != "scatter"


class _Schedule:
    """List scheduling. Steps keep their order, but for those that cost no memory: they go first."""

    def __init__(self, steps: Sequence[Step], kept: Collection[Buffer]) -> None:
        self._steps, self._kept = steps, kept
        self._rank = {step: i for i, step in enumerate(steps)}
        self._followers: dict[Step, list[Step]] = collections.defaultdict(list)
        #: The steps that have yet to read each buffer, and how many steps each step waits for.
        self._readers: dict[Buffer, dict[Step, None]] = collections.defaultdict(dict)
        self._waiting: dict[Step, int] = {}
        self._begun: set[Buffer] = set()
        self._ready: list[tuple[bool, int]] = []
        for step in steps:
            needs = [other for other in step.needs if other in self._rank]
            self._waiting[step] = len(needs)
            for other in needs:
                self._followers[other].append(step)
            for view in step.reads:
                self._readers[view.buffer][step] = None
        for step in steps:
            self._offer(step)

    def _is_free(self, step: Step) -> bool:
        """Whether running the step now takes next to no memory."""
        roots = {view.buffer.root for view in step.writes} - self._begun
        taken = sum(buffer.bytes for buffer in roots)
        if taken <= _SMALL:
            return True
        read = {view.buffer for view in step.reads}
        last = [x for x in read if len(self._readers[x]) == 1 and x in self._begun]
        freed = sum(x.bytes for x in last if x.is_temporary and x not in self._kept)
        return taken <= max(freed, sum(x.bytes for x in read if x.is_temporary) // 8)

    def _offer(self, step: Step) -> None:
        if self._waiting.get(step) == 0:
            heapq.heappush(self._ready, (not self._is_free(step), self._rank[step]))

    def next(self) -> Step | None:
        while self._ready and self._steps[self._ready[0][1]] not in self._waiting:
            heapq.heappop(self._ready)
        return self._steps[self._ready[0][1]] if self._ready else None

    def place(self, step: Step) -> None:
        del self._waiting[step]
        self._begun.update(view.buffer.root for view in step.writes)
        for buffer in dict.fromkeys(view.buffer for view in step.reads):
            del self._readers[buffer][step]
            if len(self._readers[buffer]) == 1:
                self._offer(*self._readers[buffer])
        for other in self._followers[step]:
            self._waiting[other] -= 1
            self._offer(other)

    def grown(self, first: Step) -> list[Nest]:
        """The nest, and those that then can run and touch the same entries."""
        assert isinstance(first, Nest)
        group, count = [first], 0
        while count < len(group):
            count = len(group)
            touched = [x for member in group for x in (*member.writes, *member.reads)]
            shared = [x.buffer for x in touched if x.extent == first.size and x.buffer.data is None]
            others = {x: None for buffer in shared for x in self._readers[buffer]}
            for other in sorted(others, key=self._rank.__getitem__):
                if self._waiting[other] or not isinstance(other, Nest) or not _fits(group, other):
                    continue
                if self._is_free(other) or self._rank[other] - self._rank[group[-1]] < 4:
                    group.append(other)
                    self.place(other)
        return group


def _fits(group: Sequence[Nest], nest: Nest) -> bool:
    if nest.size != group[0].size or not _can_merge(nest):
        return False
    ends = [member.code[-1] for member in (*group, nest)]
    if len({end.view.runs for end in ends if end.view and end.name == "reduce"}) > 1:
        return False
    # What the group writes can be read only at the same place, from a register.
    stored = {end.view for end in ends[:-1] if end.name == "store"}
    for operation in nest.code[:-1]:
        view = operation.view
        inside = view and any(member in view.buffer.writers for member in group)
        if inside and (operation.name != "load" or view not in stored):
            return False
    code = [operation for member in (*group, nest) for operation in member.code]
    streams = {x.view for x in code if x.view and x.view.extent == nest.size > 1024}
    if len(code) > _MOST_OPERATIONS or len(streams) > _MOST_STREAMS:
        return False
    return views.nested(nest.cuts.union(*(member.cuts for member in group))) is not None
