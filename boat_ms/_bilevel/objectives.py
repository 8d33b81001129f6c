"""Objectives whose derivatives come from the graph of the loss."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from boat_ms._bilevel.layout import Layout
from boat_ms._engine.frontend.batch import FlatBatch, copied
from boat_ms._engine.frontend.trace import Graph, Trace, UserFunction
from boat_ms._engine.ir import autodiff, random
from boat_ms._engine.ir import primitives as p
from boat_ms._engine.ir.graph import Node, Program, placeholder
from boat_ms._engine.transforms import lazy
from boat_ms._engine.transforms.lazy import Array
from boat_ms._engine.transforms.space import cut, join
from boat_ms.methods._objective import Objective, Statistics

Inputs = tuple[tuple[Node, ...], ...]
SECOND_ORDER = ("hvp", "cross", "cross_transposed")


def _pieces(flat: Node, like: Sequence[Node]) -> list[Node]:
    return cut(flat, shapes=[node.shape for node in like])


def _oracle(x: Node, y: Node, *rest: Node, graph: Graph, inputs: Inputs, oracle: str) -> Any:
    vector = rest[len(graph.others) :]
    v = [placeholder("vector", node.shape) for node in vector]
    output, (xs, ys) = graph.output, inputs
    if oracle in SECOND_ORDER:
        first, second = {"hvp": (ys, ys), "cross": (ys, xs), "cross_transposed": (xs, ys)}[oracle]
        slopes = autodiff.gradient(output, first)
        results = [join(*autodiff.backward(slopes, _pieces(v[0], first), second))]
    elif oracle in ("grad_x", "grad_y"):
        seed = p.reshape(v[0], output.shape) if v else p.full(output.shape, 1)
        results = [join(*autodiff.backward([output], [seed], xs if oracle == "grad_x" else ys))]
    else:
        results = {"value": [output], "statistics": list(graph.statistics)}[oracle]
    program = Program((*xs, *ys, *graph.others, *v), tuple(results))
    return program(*_pieces(x, xs), *_pieces(y, ys), *rest)


@dataclass(frozen=True, eq=False)
class Compiled(Objective):
    """A traced loss and the arrays that it reads."""

    trace: Trace
    layout: Layout
    data: Sequence[Array]
    captured: Sequence[Array]
    key: Any
    index: int
    #: The length of the task axis, or 0.
    tasks: int
    #: Called before second derivatives are used.
    check_curvature: Callable[[], None]

    def evaluate(self, oracle: str, x: Array, y: Array, v: Array | None = None) -> Array:
        vector = () if v is None else (v,)
        result: Array = self._apply(oracle, x, y, self.captured, vector)[0]
        if oracle in SECOND_ORDER:
            self.check_curvature()
        return result

    def _apply(
        self, oracle: str, x: Array, y: Array, captured: Sequence[Array], vector: Sequence[Array]
    ) -> Any:
        graph, noise = self.trace.graph, ()
        if self.trace.draws:
            key = lazy.apply(random.fold, self.key, np.int32(self.index))
            noise = lazy.apply(random.draws, key, kinds=tuple(self.trace.draws))
        inputs = tuple(map(tuple, self.layout.nodes(graph)))
        args = (x, y, *self.data, *captured, *noise, *vector)
        return lazy.apply(_oracle, *args, graph=graph, inputs=inputs, oracle=oracle)

    def redrawn(self, index: int) -> Objective:
        return replace(self, index=index + 1) if self.trace.draws else self

    def statistics(self, x: Array, y: Array, so_far: Statistics) -> Statistics:
        if not self.trace.statistics:
            return so_far
        pairs = zip(self.trace.captured, self.captured, strict=True)
        captured = [so_far[id(t)][1] if id(t) in so_far else array for t, array in pairs]
        moved = zip(
            self.trace.statistics, self._apply("statistics", x, y, captured, ()), strict=True
        )
        return so_far | {id(parameter): (parameter, value) for parameter, value in moved}


class Retraced(Objective):
    """A loss whose Python code depends on the parameters' values, so is traced at every point."""

    def __init__(
        self, function: UserFunction, layout: Layout, parts: FlatBatch, key: Any, index: int = 0
    ) -> None:
        self._function, self._layout, self._parts = function, layout, parts
        self._data, self._key, self._index = parts.tensors(), key, index
        self._last: tuple[Array, Array, Compiled] | None = None

    def _at(self, x: Array, y: Array) -> Compiled:
        if self._last is None or self._last[0] is not x or self._last[1] is not y:
            outer, inner = self._layout.x, self._layout.y
            xs, ys, key = outer.tensors(x), inner.tensors(y), random.fold(self._key, self._index)
            with outer.holding(xs), inner.holding(ys):
                trace = self._function.trace_copy(self._parts, self._data, key)[0]
                held = copied(trace.captured)  # one may share a lent parameter's memory
            data, captured = ([lazy.array(t) for t in ts] for ts in (self._data, held))
            self._last = (
                x,
                y,
                Compiled(
                    trace, self._layout, data, captured, self._key, self._index, 0, lambda: None
                ),
            )
        return self._last[2]

    def evaluate(self, oracle: str, x: Array, y: Array, v: Array | None = None) -> Array:
        return self._at(x, y).evaluate(oracle, x, y, v)

    def redrawn(self, index: int) -> Objective:
        return Retraced(self._function, self._layout, self._parts, self._key, index + 1)

    def statistics(self, x: Array, y: Array, so_far: Statistics) -> Statistics:
        return self._at(x, y).statistics(x, y, so_far)
