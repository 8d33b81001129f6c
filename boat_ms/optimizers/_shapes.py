"""Decides which shapes of step are worth compiling whole.

The others run in parts that each hold one loss, so that the two losses' shapes add, not multiply.
The choice follows from counts that are part of the saved state, so a resumed run rounds as an
unbroken one does.
"""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Sequence

import mindspore as ms

from boat_ms._bilevel.objectives import Compiled
from boat_ms._engine.frontend.batch import Stack
from boat_ms.methods import Objective
from boat_ms.optimizers._grouping import Group

# The first few are those of an ordinary epoch: full and last batches, for each loss. A compile
# costs about as much as this many steps of a rare shape do.
_AT_ONCE, _AFTER, _MOST = 4, 16, 4096


def name(group: Group, steps: Sequence[int], objectives: Sequence[Objective]) -> str:
    """The same in every process for steps that run the same graph."""
    arrays = (b.tensors if isinstance(b, Stack) else b.data for b in (*group.train, group.val))
    shapes = [[getattr(array, "shape", ()) for array in each] for each in arrays]
    graphs = [f.oracles.digest for f in objectives if isinstance(f, Compiled) and f.oracles.reads]
    return str(zlib.crc32(f"{shapes}{steps}{graphs}".encode()))


def is_hot(counts: dict[str, int], shape: str) -> bool:
    return counts.get(shape, 0) >= _AFTER or len(counts) < _AT_ONCE


def compiles_parts(objectives: Sequence[Objective]) -> bool:
    """Not where a device's compiler takes long, nor where the graphs change with the data."""
    lasting = all(isinstance(f, Compiled) and not f.oracles.reads for f in objectives)
    return lasting and ms.get_context("device_target") == "CPU"


def counted(counts: dict[str, int], shape: str) -> dict[str, int]:
    """The counts after one more step of this shape."""
    if counts.get(shape, 0) >= _AFTER:
        return counts
    if len(counts) >= _MOST:
        counts = dict(itertools.islice(counts.items(), _AT_ONCE))
    return counts | {shape: _AFTER if len(counts) < _AT_ONCE else counts.get(shape, 0) + 1}
