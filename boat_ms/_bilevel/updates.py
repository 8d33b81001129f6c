"""The inner optimizer's update at each step of a solve, from its settings and schedules."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from boat_ms._engine.ir import primitives as p
from boat_ms._engine.ir.graph import Node
from boat_ms._engine.transforms import lazy, loops
from boat_ms._engine.transforms.lazy import Array
from boat_ms._engine.transforms.loops import Index
from boat_ms._rules import DifferentiableOptimizer
from boat_ms._rules.update import Form, Update
from boat_ms._support import tree


@tree.container
@dataclass(frozen=True)
class TabledUpdates:
    """For a compiled step. A setting that varies has a row for each step."""

    #: The update that goes on from the optimizer's state and, if it differs, from its first one.
    updates: tuple[Update, ...]

    def __call__(self, restarted: bool, count: Index) -> Update:
        def now(table: Node) -> Node:
            if table.ndim == 1:
                return table
            least: Any = p.minimum if isinstance(count, Node) else min
            result: Node = loops.row(table, least(count, table.shape[0] - 1))
            return result

        update = self.updates[-1 if restarted else 0]
        return replace(update, settings={name: now(v) for name, v in update.settings.items()})


def tabled(
    optimizer: DifferentiableOptimizer, form: Form, hooks: Any, counts: tuple[int, int], steps: int
) -> TabledUpdates:
    # Two tables whenever any varies, so that the first step's signature is that of later ones.
    tables = (
        optimizer.table(count, steps + 1) for count in counts[: 1 + bool(optimizer.varying())]
    )
    settings = ({name: lazy.array(value) for name, value in table.items()} for table in tables)
    return TabledUpdates(tuple(Update(form, each, **hooks) for each in settings))


class LiveUpdates:
    """For steps on lazy arrays, between which a callback may change the settings."""

    def __init__(
        self,
        optimizer: DifferentiableOptimizer,
        form: Callable[[], Form],
        hooks: Any,
        counts: tuple[int, int],
    ) -> None:
        self._optimizer, self._form, self._hooks, self._counts = optimizer, form, hooks, counts
        self._latest: dict[str, tuple[bytes, Array]] = {}

    def __call__(self, restarted: bool, count: int) -> Update:
        settings = {}
        for name, value in self._optimizer.table(self._counts[restarted] + count, 1).items():
            # A setting that stays the same is the same array, so a graph takes it once.
            if name not in self._latest or self._latest[name][0] != value.tobytes():
                self._latest[name] = value.tobytes(), lazy.array(value.reshape(-1))
            settings[name] = self._latest[name][1]
        return Update(self._form(), settings, **self._hooks)
