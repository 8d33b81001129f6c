"""From the graph of one task to the checked executable for all of them."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence

from boat_ms._engine import backends
from boat_ms._engine.backends import Backend, Executable, Value
from boat_ms._engine.ir import factoring, vmap
from boat_ms._engine.ir.graph import Node, Program, placeholder
from boat_ms._engine.transforms import selfcheck
from boat_ms._mindspore import pool
from boat_ms._support.notice import NOTICE


class Launcher:
    """Runs a program. ``tasks`` has the length of each argument's task axis, or 0."""

    def __init__(self, program: Program, tasks: tuple[int, ...], backend: Backend) -> None:
        self._program, self._tasks, self._backend = program, tasks, backend
        with NOTICE.if_slow() if backend.compiled else contextlib.nullcontext():
            self._executable = self._make(program.outputs)
        if backend.compiled:
            pool.trim()
        #: The length of each result's task axis, or 0.
        self.tasks = [
            new.shape[0] if new.ndim > old.ndim else 0
            for new, old in zip(self._executable.program.outputs, program.outputs, strict=True)
        ]
        # An interpreter of one task's graph is what the self-check would compare with.
        self._checked = not (backend.compiled or any(tasks))

    def _make(self, outputs: Sequence[Node]) -> Executable:
        stacked = {
            node: placeholder(("tasks", node.params), (count, *node.shape), node.dtype)
            for node, count in zip(self._program.inputs, self._tasks, strict=True)
            if count
        }
        if stacked:
            outputs = factoring.factored(outputs, stacked, max(self._tasks))
        inputs = tuple(stacked.get(node, node) for node in self._program.inputs)
        return Executable(Program(inputs, vmap.batched(outputs, stacked)), self._backend)

    def run(self, args: Sequence[Value], check: str | None) -> Sequence[Value]:
        """``check`` names the work for the self-check of the first run; None leaves that out."""
        if check is not None and not self._checked:
            with NOTICE.if_slow():
                self._checked = selfcheck.executable(
                    self._program, self._executable, args, self._tasks, check, self._make
                )
        results, NOTICE.spent = self._executable.run(args), 0
        return results


_cached = functools.lru_cache(maxsize=256)(Launcher)


def launcher(program: Program, tasks: tuple[int, ...], compiled: bool) -> Launcher:
    return _cached(program, tasks, backends.default(compiled))
