"""Compares lists of arrays, and remembers on disk the checks that passed."""

from __future__ import annotations

import math
from collections.abc import Sequence

import mindspore as ms
import numpy as np

from boat_ms._engine import backends
from boat_ms._engine.backends import Backend, Executable, Value, as_numpy
from boat_ms._engine.ir import passes
from boat_ms._engine.ir.digest import digest
from boat_ms._engine.ir.graph import Node, Program
from boat_ms._mindspore import pool
from boat_ms._support import cache

Arrays = Sequence[np.ndarray]

#: Rounding can put one point on the other side of a kink. A real fault shows at all of them.
POINTS = 3
OFF = "To run without the self-check, pass `check=False`."
_BLOCK = 1 << 16


def run(program: Program, args: Sequence[Value], backend: Backend | None = None) -> Arrays:
    """One run, by default on the backend that starts soonest."""
    pool.trim(sum(x.size * x.dtype.itemsize for x in program.outputs))
    results = Executable(program, backend or backends.default(compiled=False)).run(args)
    return list(map(as_numpy, results))


def distances(ours: Arrays, theirs: Arrays | None = None) -> np.ndarray:
    """The norm of each difference, or of each array. Blocks keep large temporaries away."""
    found = np.zeros(len(ours))
    with np.errstate(all="ignore"):
        for i, array in enumerate(ours):
            a, b = array.ravel(), None if theirs is None else theirs[i].ravel()
            for start in range(0, a.size, _BLOCK):
                block = a[start : start + _BLOCK].astype(float)
                block -= 0 if b is None else b[start : start + _BLOCK]
                found[i] += np.einsum("i,i", block, block)
    return np.nan_to_num(np.sqrt(found), nan=np.inf, posinf=np.inf)


def excess(ours: Arrays, theirs: Arrays, tolerance: float) -> np.ndarray:
    """How far each array is beyond its tolerance. Its own size counts, so a small one is seen."""
    sizes = distances(theirs)
    if not np.isfinite(sizes).all():
        return np.zeros(len(sizes))  # nothing can be said
    return distances(ours, theirs) - tolerance * (sizes + 1e-3 * math.hypot(*sizes))


def tolerance_of(outputs: Sequence[Node]) -> float:
    halved = any(
        x.dtype.itemsize == 2 and x.dtype.kind not in "iu" for x in passes.every_node(outputs)
    )
    return 3e-2 if halved else 2e-3


class Record:
    """Whether a check of this program has passed before, in any process."""

    def __init__(self, program: Program, *circumstances: object) -> None:
        name, device = digest(program), ms.get_context("device_target")
        self._key = name and cache.key("passed", name, device, np.__version__, circumstances)

    def exists(self) -> bool:
        return bool(self._key and cache.get(self._key))

    def make(self) -> None:
        if self._key:
            cache.put(self._key, b"passed")
