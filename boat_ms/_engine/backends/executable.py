"""A graph, prepared for a backend and compiled by it."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from mindspore import Tensor

from boat_ms._engine.backends.base import Backend, Value, as_tensor
from boat_ms._engine.ir import passes, piecewise, precision
from boat_ms._engine.ir.graph import Program, inputs_of
from boat_ms.errors import BoatValueError


class Executable:
    """Runs a program. Results never share memory with the arguments."""

    #: How many programs this process has given to a backend that compiles.
    compilations = 0

    def __init__(self, program: Program, backend: Backend) -> None:
        Executable.compilations += backend.compiled
        self.program, self.backend = program, backend
        outputs = passes.pruned(passes.decomposed(program.outputs, backend.supports))
        outputs = piecewise.unflattened(precision.widened_late(outputs))
        filled = tuple(node for node in outputs if node.size)
        needed = inputs_of(filled)
        self._used = [i for i, node in enumerate(program.inputs) if node in needed and node.size]
        self._kinds = [(node.size, node.kind) for node in outputs]
        self._run = backend.compile(Program(tuple(program.inputs[i] for i in self._used), filled))

    def __call__(self, args: Sequence[Value]) -> tuple[Tensor, ...]:
        return tuple(map(as_tensor, self.run(args)))

    def run(self, args: Sequence[Value], limit: int | None = None) -> Sequence[Value]:
        """As a call, but results stay NumPy arrays where they were computed as such."""
        try:
            results = self._run([args[i] for i in self._used], limit)
        except IndexError:
            raise BoatValueError(
                "An index or a class label is out of range. Check the batch's labels against the "
                "size of the model's output, and its indices against what they select from."
            ) from None
        if len(results) == len(self._kinds):
            return results
        filled = iter(results)
        return [next(filled) if size else np.zeros(*kind) for size, kind in self._kinds]
