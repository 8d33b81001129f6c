"""From a graph to the program that ``machine.c`` runs."""

from __future__ import annotations

import collections
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from boat_ms._engine.backends.c import fusion, lowering, memory, products, rendering, rewrites
from boat_ms._engine.backends.c.steps import Contraction, Host, Launch, Nest, Repeat, Step
from boat_ms._engine.backends.c.toolchain import Target
from boat_ms._engine.backends.c.views import Buffer, View
from boat_ms._engine.ir.graph import Kind, Program

_KINDS = ("fused", "product", "enter", "repeat", "host", "end")
#: The first slots. Those of the arguments and of the results follow.
POSITION, LIMIT, ARENA, CONSTANTS, ARGUMENTS = range(5)

#: An array at a slot and an offset in bytes.
Array = tuple[int, int, Kind]


class Plan(NamedTuple):
    """A program as data, which is the same in every process."""

    code: np.ndarray
    constants: bytes
    #: The C source of each kernel.
    kernels: list[str]
    #: By the position after it, a function for Python to call, its arguments and its result.
    calls: dict[int, tuple[Callable[..., Any], list[Array]]]
    slots: int
    #: In bytes.
    arena: int


def plan(program: Program, target: Target) -> Plan:
    steps, inputs, outputs = lowering.lower(
        Program(program.inputs, rewrites.rewritten(program.outputs))
    )
    steps = _launches(steps, (), target)
    offsets, arena = memory.arranged(steps)
    encoder = _Encoder([*inputs, *outputs], offsets)
    encoder.add(steps)
    encoder.emit("end", 0, [])
    code, slots = np.array(encoder.code, np.int64), ARGUMENTS + len(encoder.slots)
    return Plan(code, bytes(encoder.constants), list(encoder.kernels), encoder.calls, slots, arena)


def _launches(steps: Sequence[Step], kept: Collection[Buffer], target: Target) -> list[Step]:
    """The steps in their final order, with nests and contractions as launches."""
    groups = fusion.groups(steps, kept)
    readers: dict[Buffer, set[int]] = collections.defaultdict(set)
    for i, group in enumerate(groups):
        for view in (view for step in group for view in step.reads):
            readers[view.buffer].add(i)
    # A part of a buffer is read with it, and a scatter's zeros are read by the scatter.
    found: list[Step] = []
    for i, (step, *rest) in enumerate(groups):
        if isinstance(step, Nest):
            nests = [step, *(x for x in rest if isinstance(x, Nest))]
            written = (x.writes[0].buffer for x in nests)
            needed = {x for x in written if x in kept or readers[x] != {i}}
            found += rendering.launches(nests, needed, target.lanes)
        elif isinstance(step, Contraction):
            found += products.launches(step, target)
        else:
            found.append(step)
        if isinstance(step, Repeat):
            step.body = _launches(
                step.body, {x.buffer for u in step.updates for x in u.reads}, target
            )
            for update in [x for x in step.updates if not _done_in_place(x, step.body)]:
                step.body += rendering.launches([update], {update.writes[0].buffer}, target.lanes)
    return found


def _done_in_place(update: Nest, body: Sequence[Step]) -> bool:
    """Have the body write a carry's next value over the carry, if it is done with that by then."""
    if not update.reads:
        return False
    new, carry = update.reads[0], update.code[-1].view
    assert carry is not None
    writers = [i for i, x in enumerate(body) if any(v.buffer.root is new.buffer for v in x.writes)]
    if not (writers and new.buffer.is_temporary and new.is_whole and new.runs == carry.runs):
        return False
    first = body[writers[0]]
    safe = isinstance(first, Launch) and carry.buffer in first.overwrites.get(new.buffer, ())
    if any(view.buffer is carry.buffer for x in body[writers[0] + safe :] for view in x.reads):
        return False
    new.buffer.home = carry.buffer, 0
    return True


class _Encoder:
    def __init__(self, external: Sequence[Buffer], offsets: dict[Buffer, int]) -> None:
        self.code: list[int] = []
        self.constants = bytearray()
        self.kernels: dict[str, int] = {}
        self.calls: dict[int, tuple[Callable[..., Any], list[Array]]] = {}
        self.slots: dict[object, int] = {x: ARGUMENTS + i for i, x in enumerate(external)}
        self._offsets = offsets
        self._pooled: dict[bytes, int] = {}

    def _slot(self, owner: object) -> int:
        return self.slots.setdefault(owner, ARGUMENTS + len(self.slots))

    def _address(self, view: View) -> tuple[int, int]:
        root = view.buffer.root
        offset = view.buffer.start + view.offset * view.buffer.dtype.itemsize
        if root.external:
            return self._slot(root), offset
        if root.data is None:
            return ARENA, self._offsets[root] + offset
        if (data := root.data.tobytes()) not in self._pooled:
            self.constants += bytes(
                -len(self.constants) % (memory.ALIGNMENT if root.size > 1 else 8)
            )
            self._pooled[data] = len(self.constants)
            self.constants += data
        return CONSTANTS, self._pooled[data] + offset

    def emit(self, kind: str, work: int, fields: Sequence[Any]) -> None:
        numbers: list[int] = []
        for field in fields:
            numbers += self._address(field) if isinstance(field, View) else (field,)
        self.code += [_KINDS.index(kind), len(numbers) + 3, work + 100, *numbers]

    def add(self, steps: Sequence[Step]) -> None:
        for step in steps:
            if isinstance(step, Launch):
                kernel = (
                    [self.kernels.setdefault(step.source, len(self.kernels))] if step.source else []
                )
                self.emit(step.kind, step.work, kernel + step.fields)
            elif isinstance(step, Repeat):
                self._loop(step)
            else:
                assert isinstance(step, Host)
                self.emit("host", 0, [])
                pairs = zip((*step.reads, *step.writes), step.shapes, strict=True)
                arrays = [(*self._address(x), (shape, x.buffer.dtype)) for x, shape in pairs]
                self.calls[len(self.code)] = step.function, arrays

    def _loop(self, loop: Repeat) -> None:
        start = len(self.code)
        fields: list[Any] = [self._slot(loop), loop.length, loop.reverse, 0, len(loop.rows)]
        for row in loop.rows:
            stride = row.stride * row.buffer.dtype.itemsize
            fields += [self._slot(row.buffer), row.array, stride, row.written]
        self.emit("enter", 0, fields)
        body = len(self.code)
        self.add(loop.body)
        until = [loop.until, loop.until.buffer.size] if loop.until else [0, 0, 0]
        self.emit("repeat", 0, [len(self.code) - start, *until])
        self.code[start + 6] = len(self.code) - body
