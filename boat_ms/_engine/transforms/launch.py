"""From the graph of one task to the checked executable for all of them."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from boat_ms._engine import backends
from boat_ms._engine.backends import Backend, Executable, Value
from boat_ms._engine.ir import factoring, vmap
from boat_ms._engine.ir.graph import Node, Program, placeholder
from boat_ms._engine.transforms import selfcheck


class Launcher:
    """Runs a program. ``tasks`` has the length of each argument's task axis, or 0."""

    def __init__(self, program: Program, tasks: tuple[int, ...], backend: Backend) -> None:
        self._program, self._tasks = program, tasks
        stacked = {
            node: placeholder(("tasks", node.params), (count, *node.shape), node.dtype)
            for node, count in zip(program.inputs, tasks, strict=True)
            if count
        }
        plain: Sequence[Node] = program.outputs
        if stacked:
            plain = factoring.factored(plain, stacked, max(tasks))
        outputs = vmap.batched(plain, stacked)
        #: The length of each result's task axis, or 0.
        self.tasks = [
            new.shape[0] if new.ndim > old.ndim else 0
            for new, old in zip(outputs, plain, strict=True)
        ]
        inputs = tuple(stacked.get(node, node) for node in program.inputs)
        self._executable = Executable(Program(inputs, outputs), backend)
        # An interpreter of one task's graph is what the self-check would compare with.
        self._checked = not (backend.compiled or stacked)

    def run(self, args: Sequence[Value], check: str | None) -> Sequence[Value]:
        """``check`` names the work for the self-check of the first run; None leaves that out."""
        if check is not None and not self._checked:
            selfcheck.executable(self._program, self._executable, args, self._tasks, check)
            self._checked = True
        return self._executable.run(args)


_cached = functools.lru_cache(maxsize=256)(Launcher)


def launcher(program: Program, tasks: tuple[int, ...], compiled: bool) -> Launcher:
    return _cached(program, tasks, backends.default(compiled))
