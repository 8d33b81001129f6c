"""The backend that runs MindSpore's own kernels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from mindspore import Tensor

from boat_ms._engine.backends.base import Backend, Runnable, Value, as_tensor
from boat_ms._engine.backends.native import accuracy, kernels
from boat_ms._engine.backends.native.loops import with_host_loops
from boat_ms._engine.backends.native.views import Buffer, Names, View, Writer, dense
from boat_ms._engine.ir.graph import INPUT, Node, Program, ordered
from boat_ms._mindspore import compiler


@dataclass(frozen=True)
class Native(Backend):
    """MindSpore's own kernels, as one of its graphs or, unless ``compiled``, one by one.

    ``as_eager`` keeps the stock kernels' own errors, for a comparison with eager MindSpore.
    """

    compiled: bool = True
    as_eager: bool = False

    def supports(self, node: Node) -> bool:
        return False

    def compile(self, program: Program) -> Runnable:
        return with_host_loops(
            program, lambda part: _Function(part, compiled=self.compiled, as_eager=self.as_eager)
        )


class _Function:
    """A program without loops, as generated source."""

    def __init__(self, program: Program, *, compiled: bool, as_eager: bool = False) -> None:
        order = ordered(program.outputs)
        needed = {node for node in order if node.op is INPUT and node.size}
        self._used = [i for i, node in enumerate(program.inputs) if node in needed]
        self._names = [f"a{i}" for i in self._used]
        self._compiled = compiled and bool(self._used)
        self._run: Callable[..., Any] | None = None
        writer = Writer()
        if not as_eager:
            program = Program(program.inputs, tuple(accuracy.sharpened(program.outputs)))
            order = ordered(program.outputs)
        views: dict[Node, View] = {}
        for i, name in zip(self._used, self._names, strict=True):
            node = program.inputs[i]
            views[node] = dense(writer.argument(name, node.shape, node.dtype), node.shape)
        for node in order:
            if node.size == 0:
                views[node] = dense(Buffer(node.dtype, value=np.zeros(0, node.dtype)), node.shape)
            elif node not in views:
                args = (views[arg] for arg in node.args)
                views[node] = kernels.KERNELS[node.op](writer, node, *args)
        results = Names(kernels.result(writer, views[n]) for n in program.outputs if n.size)
        if self._compiled:
            lines = [str(instruction) for instruction in writer.instructions]
        else:
            lines = _interpreted(writer, results)
        self.lines = [*lines, f"return {results}"]
        self._outputs = [(node.size, (node.shape, node.dtype)) for node in program.outputs]
        self._objects = writer.objects

    def __call__(self, args: Sequence[Value]) -> Sequence[Value]:
        used = [args[i] for i in self._used]
        try:
            results: Sequence[Value] = self._through_mindspore(*used)
        except (RuntimeError, ValueError, IndexError) as error:
            self._run = None  # a graph that has failed cannot run again
            if _out_of_range(error):
                raise IndexError from None
            raise
        if len(results) == len(self._outputs):
            return results
        filled = iter(results)
        return tuple(next(filled) if n else np.zeros(*kind) for n, kind in self._outputs)

    def _through_mindspore(self, *args: Value) -> Any:
        tensors = [as_tensor(arg) for arg in args]
        if self._run is None:
            self._run = self._build(tensors)
        results = self._run(*tensors)
        # Kernels report errors late, and calls queued back to back stall each other.
        compiler.synchronize()
        return results

    def _build(self, args: Sequence[Tensor]) -> Callable[..., Any]:
        function = compiler.define(self._names, self.lines, self._objects)
        if not self._compiled:
            return function
        return compiler.Graph(function, args)


def _out_of_range(error: Exception) -> bool:
    # MindSpore's runtime tells only in words which kernel failed.
    return isinstance(error, IndexError) or "'Gather'" in str(error)


def _interpreted(writer: Writer, results: Sequence[str]) -> list[str]:
    """Lines that run eagerly, and free each value after its last use."""
    gather, wait = writer.primitive("Gather"), writer.refer("wait", lambda: compiler.synchronize)
    last_use = {name: step for step in writer.instructions for name in writer.variables(step)}
    temporary = {step.result for step in writer.instructions} - set(results)
    lines = []
    for step in writer.instructions:
        lines.append(str(step))
        # A kernel queued behind a failed gather can crash the process.
        if step.function == gather and step.args[1] not in writer.values:
            lines.append(f"{wait}()")
        done = temporary.intersection(writer.variables(step))
        lines += [f"del {name}" for name in sorted(done) if last_use[name] is step]
    return lines
