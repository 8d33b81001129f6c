"""Objectives whose derivatives come from the graph of the loss."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from boat_ms._bilevel import graphs, kinks
from boat_ms._bilevel.layout import Layout
from boat_ms._engine.frontend.batch import FlatBatch, copied
from boat_ms._engine.frontend.trace import Graph, Trace, UserFunction
from boat_ms._engine.ir import autodiff, random
from boat_ms._engine.ir import primitives as p
from boat_ms._engine.ir.digest import digest
from boat_ms._engine.ir.graph import Node, Program, placeholder
from boat_ms._engine.transforms import lazy, loops
from boat_ms._engine.transforms.lazy import Array
from boat_ms._engine.transforms.loops import Index
from boat_ms._engine.transforms.space import cut, join
from boat_ms._support import tree
from boat_ms.methods._objective import Objective, Statistics

_SECOND_ORDER = ("hvp", "cross", "cross_transposed")


def _pieces(flat: Node, like: Sequence[Node]) -> list[Node]:
    return cut(flat, shapes=[node.shape for node in like])


def _oracle(x: Node, y: Node, *rest: Node, graph: Graph, inputs: Any, oracle: str) -> Any:
    v = [placeholder("vector", node.shape) for node in rest[len(graph.others) :]]
    xs, ys = inputs

    def back(outputs: Sequence[Node], seeds: Sequence[Node], in_x: bool) -> list[Node]:
        # In both at once, so that two oracles share the loops of their reverse pass.
        found = autodiff.backward(outputs, seeds, [*xs, *ys])
        return found[: len(xs)] if in_x else found[len(xs) :]

    if oracle in _SECOND_ORDER:
        slopes = back([graph.output], [p.full(graph.output.shape, 1)], oracle == "cross_transposed")
        results = [join(*back(slopes, _pieces(v[0], slopes), oracle == "cross"))]
    elif oracle in ("grad_x", "grad_y"):
        output = graph.output
        seed = p.reshape(v[0], output.shape) if v else p.full(output.shape, 1)
        results = [join(*back([output], [seed], oracle == "grad_x"))]
    else:
        results = [graph.output] if oracle == "value" else getattr(graph, oracle)
    program = Program((*xs, *ys, *graph.others, *v), tuple(results))
    return program(*_pieces(x, xs), *_pieces(y, ys), *rest)


class Oracles:
    """The derivatives of one traced graph. Traces that computed the same thing share it."""

    def __init__(self, trace: Trace, layout: Layout, graph: Graph | None = None) -> None:
        self.graph = graph or graphs.keyed(trace)
        self.x, self.y = map(tuple, layout.nodes(trace.graph))
        #: Whether the graph holds only for the values that it read on the host.
        self.reads = bool(trace.reads)
        places = {id(tensor): i for i, tensor in enumerate(trace.captured)}
        #: Each running statistic, and its place among the captured Tensors.
        self.statistics = [(q, places[id(q)]) for q in trace.statistics]
        #: Checks the second derivatives on the latest batch, and whether that has passed.
        self.check: Callable[[], None] | None = None
        self.checked = False

    def apply(self, oracle: str, *args: Array) -> Any:
        results = lazy.apply(
            _oracle, *args, graph=self.graph, inputs=(self.x, self.y), oracle=oracle
        )
        if oracle in _SECOND_ORDER and self.check is not None:
            with lazy.tracing(False):
                self.check()
            self.check, self.checked = None, True
        return results

    @functools.cached_property
    def smooth(self) -> set[Node]:
        """The parameters in which the result has a derivative."""
        inputs = {*self.x, *self.y}
        return inputs if self.reads else inputs & autodiff.reached([self.graph.output])

    @functools.cached_property
    def coupled(self) -> set[Node]:
        """The outer parameters in which the gradient in y has a derivative."""
        if self.reads:
            return set(self.x)
        return autodiff.reached(autodiff.gradient(self.graph.output, self.y)).intersection(self.x)

    @functools.cached_property
    def kinked(self) -> list[int]:
        return kinks.kinked(self.graph.output, self.y)

    @functools.cached_property
    def digest(self) -> str | None:
        return digest(self.graph.program(self.graph.outputs))


@tree.container
@dataclass(frozen=True, eq=False)
class Compiled(Objective):
    """A traced loss and the arrays that it reads."""

    oracles: Oracles
    data: Sequence[Array]
    captured: Sequence[Array]
    #: If it draws random numbers: the key of all its sets of draws, and that of the present set.
    stream: Array | None = None
    key: Array | None = None
    #: Whether it runs in graphs of its own, so that none has its shapes and another loss's.
    apart: bool = False

    def evaluate(self, oracle: str, x: Array, y: Array, v: Array | None = None) -> Array:
        result: Array = self.apply(oracle, x, y, *(() if v is None else (v,)))[0]
        return result

    def apply(self, oracle: str, x: Array, y: Array, *vector: Array) -> Any:
        key = () if self.key is None else (self.key,)
        with lazy.apart() if self.apart else contextlib.nullcontext():
            return self.oracles.apply(oracle, x, y, *self.data, *self.captured, *key, *vector)

    def without_data(self) -> Compiled:
        return replace(self, data=())

    def redrawn(self, index: Index) -> Compiled:
        if self.stream is None:
            return self
        return replace(self, key=lazy.apply(random.fold, self.stream, loops.as_index(index + 1)))

    def running_statistics(self) -> Statistics:
        return {id(q): (q, self.captured[at]) for q, at in self.oracles.statistics}

    def statistics(self, x: Array, y: Array, so_far: Statistics) -> Statistics:
        if not (places := self.oracles.statistics):
            return so_far
        moved = {at: so_far[id(q)][1] for q, at in places if id(q) in so_far}
        captured = [moved.get(at, array) for at, array in enumerate(self.captured)]
        values = replace(self, captured=captured).apply("statistics", x, y)
        return so_far | {id(q): (q, value) for (q, _), value in zip(places, values, strict=True)}

    def may_read_x(self) -> bool:
        return not self.oracles.smooth.isdisjoint(self.oracles.x)


@tree.container
@dataclass(frozen=True, eq=False)
class Minibatches:
    """A loss with a batch for each inner step, stacked along a leading axis."""

    stacked: Compiled

    def __call__(self, k: Index) -> Compiled:
        return replace(self.stacked, data=[loops.row(array, k) for array in self.stacked.data])


@tree.container
@dataclass(frozen=True, eq=False)
class OfOuter(Objective):
    """A function of the outer parameters alone, which can be asked at any inner ones."""

    function: Objective

    def evaluate(self, oracle: str, x: Array, y: Array, v: Array | None = None) -> Array:
        return self.function.evaluate(oracle, x, lazy.apply(join), v)


@tree.container
@dataclass(frozen=True, eq=False)
class Hook:
    """A traced function of the outer parameters and further nodes, such as ``transform=``."""

    function: Compiled

    def __call__(self, x: Any, values: Sequence[Any], extra: Any) -> Sequence[Any]:
        function = self.function.redrawn(extra) if extra.kind[1].kind == "i" else self.function
        data = [*values, extra]
        results: Sequence[Node] = replace(function, data=data).apply("outputs", x, lazy.apply(join))
        return results


class Retraced(Objective):
    """A loss whose Python code depends on the parameters' values, so is traced at every point."""

    def __init__(
        self, function: UserFunction, layout: Layout, parts: FlatBatch, stream: Any, index: int = 0
    ) -> None:
        self._function, self._layout, self._parts = function, layout, parts
        self._data, self._stream, self._index = parts.tensors(), stream, index
        self._last: tuple[Array, Array, Compiled] | None = None

    def _at(self, x: Array, y: Array) -> Compiled:
        if self._last is None or self._last[0] is not x or self._last[1] is not y:
            outer, inner = self._layout.x, self._layout.y
            xs, ys, key = outer.tensors(x), inner.tensors(y), random.fold(self._stream, self._index)
            with outer.holding(xs), inner.holding(ys):
                trace = self._function.trace_copy(self._parts, self._data, key)[0]
                held = copied(trace.captured)  # one may share a lent parameter's memory
            data, captured = ([lazy.array(t) for t in ts] for ts in (self._data, held))
            oracles = Oracles(trace, self._layout)
            self._last = (
                x,
                y,
                Compiled(oracles, data, captured, key=lazy.array(key) if trace.draws else None),
            )
        return self._last[2]

    def evaluate(self, oracle: str, x: Array, y: Array, v: Array | None = None) -> Array:
        return self._at(x, y).evaluate(oracle, x, y, v)

    def redrawn(self, index: int) -> Objective:
        return Retraced(self._function, self._layout, self._parts, self._stream, index + 1)

    def statistics(self, x: Array, y: Array, so_far: Statistics) -> Statistics:
        return self._at(x, y).statistics(x, y, so_far)
