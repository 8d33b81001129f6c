"""Buffers, and strided views of them. A reshape leaves a view as it is."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

#: Where the entries lie, in row-major order: (size, stride) of nested loops, the outermost first.
Runs = tuple[tuple[int, int], ...]

_memoized = functools.lru_cache(maxsize=4096)  # a network has few distinct walks


@dataclass(eq=False)
class Buffer:
    """Memory for ``size`` entries. Unless a field says otherwise, it is part of the arena."""

    size: int
    dtype: np.dtype
    #: The program has a pointer of its own to it: an argument, a result or a loop's present row.
    external: bool = False
    #: The entries of a constant.
    data: np.ndarray | None = None
    #: The buffer that this one is part of, and its first entry there.
    home: tuple[Buffer, int] | None = None
    #: The steps that must run before it is read.
    writers: list[Any] = field(default_factory=list)

    @property
    def bytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def root(self) -> Buffer:
        return self if self.home is None else self.home[0].root

    @property
    def start(self) -> int:
        """Its distance in bytes from the start of its root."""
        if self.home is None:
            return 0
        return self.home[0].start + self.home[1] * self.home[0].dtype.itemsize

    @property
    def is_temporary(self) -> bool:
        return not self.external and self.data is None and self.home is None


class View(NamedTuple):
    buffer: Buffer
    runs: Runs
    offset: int = 0

    @property
    def extent(self) -> int:
        """How many entries it shows, without the repeats of a broadcast."""
        return _extent(self.runs)

    @property
    def is_whole(self) -> bool:
        """Whether it shows each entry of its buffer once."""
        return self.offset == 0 and self.extent == self.buffer.size and is_dense(self.runs)


@_memoized
def _extent(runs: Runs) -> int:
    return math.prod(n for n, stride in runs if stride)


def merged(runs: Iterable[tuple[int, int]]) -> Runs:
    """The same walk in the fewest loops."""
    found: list[tuple[int, int]] = []
    for n, stride in runs:
        if n != 1 and found and found[-1][1] == n * stride:
            found[-1] = (found[-1][0] * n, stride)
        elif n != 1:
            found.append((n, stride))
    return tuple(found)


def row_major(size: int) -> Runs:
    return merged([(size, 1)])


def repeated(size: int) -> Runs:
    return merged([(size, 0)])


def is_dense(runs: Runs) -> bool:
    """Whether the walk visits each of the first so many entries once, in any order."""
    ordered = merged(sorted(runs, key=lambda run: -run[1]))
    return not ordered or (len(ordered) == 1 and ordered[0][1] == 1)


def dense_like(runs: Runs, step: int) -> Runs:
    """A walk over entries ``step`` apart, whose loops lie in memory in the same order as these."""
    order = sorted(range(len(runs)), key=lambda axis: -abs(runs[axis][1]))
    sizes = [n for n, _ in runs]
    return merged((n, s * step) for n, s in zip(sizes, dense_strides(sizes, order), strict=True))


def dense_strides(sizes: Sequence[int], order: Sequence[int]) -> list[int]:
    """Strides that lay out these axes, the outermost first, and repeat along the others."""
    strides, step = [0] * len(sizes), 1
    for axis in reversed(order):
        strides[axis], step = step, step * sizes[axis]
    return strides


@_memoized
def cuts(runs: Runs) -> frozenset[int]:
    """How many passes each loop makes in all. Loops that serve several walks must match these."""
    return frozenset(itertools.accumulate([n for n, _ in runs], operator.mul, initial=1))


@_memoized
def nested(points: frozenset[int]) -> tuple[int, ...] | None:
    """The sizes of loops with these cuts, if there are such loops."""
    pairs = list(itertools.pairwise(sorted(points)))
    if any(high % low for low, high in pairs):
        return None
    return tuple(high // low for low, high in pairs)


def by_axis(runs: Runs, shape: Sequence[int]) -> list[Runs] | None:
    """The runs of each axis, unless an axis ends at an uneven place in a run."""
    rest, axes = list(reversed(runs)), []
    for size in shape:
        own = []
        while size > 1:
            n, stride = rest.pop()
            if n > size and n % size == 0:
                rest.append((n // size, stride))
                n, stride = size, n // size * stride
            if size % n:
                return None
            own.append((n, stride))
            size //= n
        axes.append(tuple(own))
    return axes


@_memoized
def strides_in(runs: Runs, sizes: tuple[int, ...]) -> tuple[int, ...]:
    """The strides of a walk in loops that have all of its cuts."""
    strides, rest, left, stride = [], iter(runs), 1, 0
    for n in sizes:
        if left == 1 and n > 1:
            left, stride = next(rest)
        left //= n
        strides.append(left * stride if n > 1 else 0)
    return tuple(strides)


@_memoized
def permuted(runs: Runs, sizes: tuple[int, ...], order: tuple[int, ...]) -> Runs:
    """The walk when loops of these sizes are nested in another order."""
    strides = strides_in(runs, sizes)
    return merged((sizes[axis], strides[axis]) for axis in order)


def joined(axes: Iterable[Runs]) -> Runs:
    return merged(itertools.chain.from_iterable(axes))
