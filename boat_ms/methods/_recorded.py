"""An inner solve that has been taken already, for a method to go through again."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from boat_ms._engine.transforms import xp
from boat_ms._engine.transforms.lazy import Array
from boat_ms.errors import BoatRuntimeError
from boat_ms.methods._bilevel import Bilevel, Reshape
from boat_ms.methods._dynamics import Iterate, Sensitivity


class Recorded(Bilevel):
    """``problem``, with steps that only follow ``path``.

    Args:
        problem: The problem whose steps gave the path.
        path: Its iterates, from the start.
        varying: The path's length differs between outer steps. Derivatives then run one step at
            a time, since each length would otherwise compile a graph of its own.
    """

    def __init__(self, problem: Bilevel, path: Sequence[Iterate], *, varying: bool = False) -> None:
        vars(self).update(vars(problem))
        self.steps = len(path) - 1
        self._next = {id(before): after for before, after in itertools.pairwise(path)}
        self._varying: bool = varying or getattr(problem, "_varying", False)

    def step(
        self, point: Iterate, *, loss: Reshape | None = None, gradient: Array | None = None
    ) -> Iterate:
        if loss is not None or gradient is not None or id(point) not in self._next:
            raise BoatRuntimeError(
                "A method with `nested = True` must take just the plain inner steps, from "
                "`problem.start`. Change their loss or their start in its `dynamics`."
            )
        return self._next[id(point)]

    def pull(
        self, before: Iterate, move: Any, adjoint: Sensitivity, *, loss: Reshape | None = None
    ) -> Sensitivity:
        self._cut()
        return super().pull(before, move, adjoint, loss=loss)

    def push(self, before: Iterate, move: Any, tangent: Sensitivity) -> Sensitivity:
        self._cut()
        return super().push(before, move, tangent)

    def _cut(self) -> None:
        if self._varying:
            xp.flush()
