"""What a program is lowered to: steps that read and write buffers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from boat_ms._engine.backends.c.views import Buffer, Runs, View


@dataclass(eq=False)
class Step:
    reads: list[View]
    writes: list[View]
    #: The steps that write what it reads.
    needs: list[Step] = field(init=False)

    def __post_init__(self) -> None:
        self.needs = list(dict.fromkeys(w for view in self.reads for w in view.buffer.writers))


class Operation(NamedTuple):
    """An operation on the entries at one place: an elementwise primitive, or one of these.

    "load" reads ``view``. "literal" is the number ``detail``. "take" reads ``view`` further on by
    its argument, an index, times a stride; ``detail`` is that stride and the index's bound.
    """

    name: str
    dtype: np.dtype
    #: The places of earlier operations.
    args: tuple[int, ...] = ()
    view: View | None = None
    detail: Any = None


@dataclass(eq=False)
class Nest(Step):
    """A loop nest. Its last operation is "store", "reduce" or "scatter", and writes its ``view``.

    The ``detail`` of "reduce" names the operation that combines. "scatter" is like "take", and adds
    its second argument.
    """

    size: int
    code: list[Operation]
    cuts: frozenset[int]


@dataclass(eq=False)
class Contraction(Step):
    #: For the batch, the rows, the columns and the sum: their runs in both factors and the result.
    indices: Sequence[tuple[Runs, Runs, Runs]]


@dataclass(eq=False)
class Host(Step):
    """A Python function of dense arrays, for a node that has no C."""

    function: Callable[..., Any]
    shapes: Sequence[tuple[int, ...]]


class Row(NamedTuple):
    """Within a loop, ``buffer`` starts at the present row of ``array``."""

    buffer: Buffer
    array: View
    stride: int
    written: bool


@dataclass(eq=False)
class Repeat(Step):
    body: list[Step]
    length: int
    reverse: bool
    rows: list[Row]
    #: The loop ends when all of these flags are set.
    until: View | None
    #: Copies that end an iteration. Each moves the next value of a carry into the carry.
    updates: list[Nest]


@dataclass(eq=False)
class Launch(Step):
    """An instruction of ``machine.c``. A view among its fields stands for its address."""

    kind: str
    fields: list[Any]
    work: int
    #: The source of its kernel, if it is fused.
    source: str = ""
    #: For each buffer that it writes, those that it could write over, entry by entry.
    overwrites: dict[Buffer, list[Buffer]] = field(default_factory=dict)
