"""The backend that runs MindSpore's own kernels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import mindspore as ms
import numpy as np

from boat_ms._engine.backends.base import Backend, Runnable, Value, as_numpy, as_tensor
from boat_ms._engine.backends.native import accuracy, kernels, rewrites
from boat_ms._engine.backends.native.loops import with_host_loops
from boat_ms._engine.backends.native.views import Buffer, Names, View, Writer, dense
from boat_ms._engine.ir import primitives as p
from boat_ms._engine.ir.graph import FLOAT, Node, Program, inputs_of, ordered, placeholder
from boat_ms._mindspore import compiler

_FAULT = placeholder(object(), ())


def _present_device() -> str:
    return str(ms.get_context("device_target"))


@dataclass(frozen=True)
class Native(Backend):
    """MindSpore's own kernels, as one of its graphs or, unless ``compiled``, one by one.

    ``as_eager`` keeps the stock kernels' own errors, for a comparison with eager MindSpore.
    ``device`` is whose kernels to choose. The CPU can run those that are chosen for a GPU.
    """

    compiled: bool = True
    as_eager: bool = False
    device: str = field(default_factory=_present_device)

    def supports(self, node: Node) -> bool:
        return rewrites.supports(node, self.device)

    def compile(self, program: Program) -> Runnable:
        status = _Status()
        whole = with_host_loops(program, lambda part: _Function(part, self, status))
        sound = as_tensor(np.zeros((), FLOAT))

        def run(args: Sequence[Value], limit: int | None) -> Sequence[Value]:
            status.fault = sound
            results = whole(args, limit)
            compiler.synchronize()  # kernels report errors late, and a graph must outlive its run
            if status.fault is not sound and as_numpy(status.fault):
                raise IndexError
            return results

        return run

    def written(self, program: Program) -> tuple[Writer, Names]:
        """The calls of a program without loops, whose inputs are ``a0, ...``; and its results."""
        outputs = program.outputs if self.as_eager else accuracy.sharpened(program.outputs)
        outputs, writer = rewrites.lowered(outputs, self.device), Writer(self.device)
        views: dict[Node, View] = {
            x: dense(writer.argument(f"a{i}", *x.kind), x.shape)
            for i, x in enumerate(program.inputs)
        }
        for node in ordered(outputs):
            if node.size == 0:
                views[node] = dense(Buffer(node.dtype, value=np.zeros(0, node.dtype)), node.shape)
            elif node not in views:
                args = (views[arg] for arg in node.args)
                views[node] = kernels.KERNELS[node.op](writer, node, *args)
        return writer, Names(kernels.result(writer, views[node]) for node in outputs)


class _Status:
    #: Positive once an index has been out of range. It stays on the device until a run ends.
    fault: Value


class _Function:
    """A program without loops, as generated source."""

    def __init__(self, program: Program, backend: Native, status: _Status) -> None:
        outputs, fault = rewrites.with_indices_checked([x for x in program.outputs if x.size])
        self._status, self._checks = status, fault is not None
        if fault is not None:
            outputs = [*outputs, p.maximum(_FAULT, fault)]
        inputs, needed = (*program.inputs, _FAULT), inputs_of(outputs)
        self._used = [i for i, node in enumerate(inputs) if node in needed and node.size]
        self._compiled = backend.compiled and bool(self._used)
        part = Program(tuple(inputs[i] for i in self._used), tuple(outputs))
        writer, results = backend.written(part)
        lines = map(str, writer.instructions) if self._compiled else _freeing(writer, results)
        names = [f"a{i}" for i in range(len(self._used))]
        self._source = names, [*lines, f"return {results}"], writer.objects
        self._outputs = [(node.size, node.kind) for node in program.outputs]
        self._run: Callable[..., Any] | None = None
        self._waits = self._compiled and _present_device() == "CPU"

    def __call__(self, args: Sequence[Value]) -> Sequence[Value]:
        given = (*args, self._status.fault)
        tensors = [as_tensor(given[i]) for i in self._used]
        run, self._run = self._run, None  # a graph that has failed cannot run again
        if run is None:
            run = compiler.define(*self._source)
            run = compiler.Graph(run, tensors) if self._compiled else run
        results = list(run(*tensors))
        if self._waits:  # there, calls that are queued back to back stall each other
            compiler.synchronize()
        self._run = run
        if self._checks:
            self._status.fault = results.pop()
        filled = iter(results)
        return [next(filled) if size else np.zeros(*kind) for size, kind in self._outputs]


def _freeing(writer: Writer, results: Sequence[str]) -> list[str]:
    """Lines that run eagerly, and free each value after its last use."""
    last_use = {name: step for step in writer.instructions for name in writer.variables(step)}
    temporary = {step.result for step in writer.instructions} - set(results)
    lines = []
    for step in writer.instructions:
        lines.append(str(step))
        done = temporary.intersection(writer.variables(step))
        lines += [f"del {name}" for name in sorted(done) if last_use[name] is step]
    return lines
