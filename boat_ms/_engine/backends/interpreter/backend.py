"""Runs a graph as a list of NumPy calls, so that nothing has to be compiled."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from boat_ms._engine.backends.base import Backend, Runnable, Value, as_numpy
from boat_ms._engine.backends.interpreter import kernels, memory
from boat_ms._engine.backends.interpreter.elementwise import IN_PLACE
from boat_ms._engine.ir.graph import INPUT, Node, Program, ordered
from boat_ms._engine.ir.primitives.elementwise import widens
from boat_ms._engine.ir.primitives.structure import BROADCAST, NARROW
from boat_ms._engine.ir.scan import SCAN, Loop

#: Smaller results are not worth writing over an argument.
_REUSED_FROM = 4096


@dataclass(frozen=True)
class Interpreter(Backend):
    """NumPy, one call a node. With ``float64``, every float has that type, results included."""

    float64: bool = False
    compiled = False

    def supports(self, node: Node) -> bool:
        return node.op in kernels.KERNELS and node.args[0].is_float

    def compile(self, program: Program) -> Runnable:
        plan, dtypes = _Plan(program, self), [self.dtype(node) for node in program.inputs]
        token = object()

        def run(args: Sequence[Value], limit: int | None) -> Sequence[Value]:
            arrays = [np.asarray(as_numpy(x), t) for x, t in zip(args, dtypes, strict=True)]
            memory.start(token)
            with np.errstate(all="ignore"):
                results = plan(arrays, limit)
            return [
                np.array(x, order="C", copy=True) if shared else np.asarray(x, order="C")
                for x, shared in zip(results, plan.shared, strict=True)
            ]

        return run

    def dtype(self, node: Node) -> np.dtype:
        """The type in which the node's value is held."""
        return np.dtype(np.float64) if self.float64 and node.is_float else node.dtype

    def kernel(self, node: Node) -> Callable[..., Any]:
        """The function from the node's arguments to its value."""
        return kernels.KERNELS[node.op](node, self.dtype(node))


class _Plan:
    """A program as steps over numbered slots. A value is dropped after its last use."""

    def __init__(self, program: Program, backend: Interpreter) -> None:
        operands = {x: _operands(x) for x in ordered(program.outputs) if x.op is not INPUT}
        read = {*program.outputs}
        for node in reversed(operands):
            if node in read:
                read.update(operands[node])
        order = [node for node in operands if node in read]
        slots = {node: i for i, node in enumerate([*program.inputs, *order], 1)}  # 0: the limit
        last_use = {x: i for i, node in enumerate(order) for x in operands[node]}
        last_use |= dict.fromkeys(program.outputs, len(order))
        # The node whose memory a value lives in, if that is the plan's own, and when that is free.
        owners: dict[Node, Node] = {}
        for node in order:
            if node.args and node.op not in kernels.VIEWS:
                owners[node] = node
            elif node.args and node.args[0] in owners:
                owners[node] = owners[node.args[0]]
        free = {owners[x]: last_use[x] for x in sorted(owners, key=last_use.__getitem__)}
        whole = {x for x, owner in owners.items() if x is owner or _covers(x, owner)}

        self._start: list[Any] = [None] * len(order)
        self._steps: list[tuple[Callable[..., Any], list[int], int, list[int]]] = []
        for i, node in enumerate(order):
            args = operands[node]
            reads = [slots[x] for x in args]
            if node.op is SCAN:
                function, reads = _loop(node.params[0], backend), [0, *reads]
            elif node.size == 0 or not args:
                empty = np.zeros(node.shape, backend.dtype(node)) if args else None
                self._start[i] = backend.kernel(node)() if empty is None else empty
                continue
            else:
                function = backend.kernel(node)
            if node.op.name in IN_PLACE and node.size >= _REUSED_FROM:
                spare = [x for x in args if x in whole and x.kind == node.kind]
                reads += [slots[x] for x in spare if free[owners[x]] == i][:1]
            dead = [slots[x] for x in args if last_use[x] == i]
            self._steps.append((function, reads, slots[node], dead))
        self._results = [slots[node] for node in program.outputs]
        #: Which results must be copied before a caller may keep them.
        self.shared: list[bool] = []
        taken: set[Node] = set()
        for node in program.outputs:
            self.shared.append(node not in whole or owners[node] in taken)
            taken.add(owners.get(node, node))

    def __call__(self, args: Sequence[Any], limit: int | None) -> list[Any]:
        values = [limit, *args, *self._start]
        for function, reads, slot, dead in self._steps:
            values[slot] = function(*[values[i] for i in reads])
            for i in dead:
                values[i] = None
        return [values[i] for i in self._results]


def _operands(node: Node) -> Sequence[Node]:
    """The node's arguments, less the broadcasts and the widening that its kernel does itself."""
    if node.op.work is not None:  # so a weight in half precision has no lasting copy
        return [x.args[0] if widens(x) else x for x in node.args]
    if node.op.name not in IN_PLACE or all(x.op is BROADCAST for x in node.args):
        return node.args
    return [x.args[0] if x.op is BROADCAST else x for x in node.args]


def _covers(view: Node, owner: Node) -> bool:
    """Whether a view shows each entry of its owner once."""
    while view is not owner and view.op not in (BROADCAST, NARROW):
        view = view.args[0]
    return view is owner and owner.op.results is None


def _loop(loop: Loop, backend: Interpreter) -> Callable[..., Any]:
    body = _Plan(loop.body, backend)
    kinds = [((loop.length, *x.shape), backend.dtype(x)) for x in loop.body.outputs[loop.carries :]]

    def run(limit: int | None, *args: Any) -> list[Any]:
        constants, carry, arrays = loop.split(args)
        stacked = [(np.zeros if limit else memory.empty)(*kind) for kind in kinds]
        for k in range(min(loop.length, limit or loop.length))[:: -1 if loop.reverse else 1]:
            results = body([*constants, *carry, *(array[k] for array in arrays)], limit)
            carry = results[: loop.carries]
            for array, row in zip(stacked, results[loop.carries :], strict=True):
                array[k] = row
            if loop.until is not None and not stacked and carry[loop.until].all():
                break
        return [*map(np.array, carry), *stacked]  # a carry may be a view of an argument

    return run
