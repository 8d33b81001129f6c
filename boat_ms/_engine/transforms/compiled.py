"""Objectives whose derivatives come from the graph of the loss."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from mindspore import Tensor

from boat_ms._engine.frontend.batch import FlatBatch, copied
from boat_ms._engine.frontend.noise import Noise
from boat_ms._engine.frontend.trace import Formula, Function, Trace
from boat_ms._engine.ir import autodiff
from boat_ms._engine.ir import primitives as p
from boat_ms._engine.ir.graph import Node, ordered, placeholder
from boat_ms._engine.ir.primitives.contraction import CONTRACT
from boat_ms._engine.transforms import lazy
from boat_ms._engine.transforms.lazy import Array
from boat_ms._engine.transforms.objective import Objective, Statistics
from boat_ms._engine.transforms.space import cut, join

SECOND_ORDER = ("hvp", "cross", "cross_transposed")


def _pieces(flat: Node, like: Sequence[Node]) -> list[Node]:
    return cut(flat, shapes=[node.shape for node in like])


@functools.lru_cache(maxsize=64)
def _costly(formula: Formula) -> tuple[Node, ...]:
    """The loss's products that read far more than they give, so are better kept than repeated."""
    order = ordered([formula.output])
    moving = autodiff.varying(order, formula.y)
    return tuple(
        node
        for node in order
        if node.op is CONTRACT
        and node in moving
        and max(arg.size for arg in node.args) >= max(16 * node.size, 1 << 18)
    )


def _oracle(x: Node, y: Node, *rest: Node, formula: Formula, oracle: str, reusing: bool) -> Any:
    known = _costly(formula) if reusing else ()
    given = len(formula.others) + len(known)
    others, vector = rest[:given], rest[given:]
    v = [placeholder("vector", node.shape) for node in vector]
    output, xs, ys = formula.output, formula.x, formula.y
    if oracle in SECOND_ORDER:
        first, second = {"hvp": (ys, ys), "cross": (ys, xs), "cross_transposed": (xs, ys)}[oracle]
        slopes = autodiff.gradient(output, first)
        results = [join(*autodiff.backward(slopes, _pieces(v[0], first), second))]
    elif oracle in ("grad_x", "grad_y"):
        seed = p.reshape(v[0], output.shape) if v else p.full(output.shape, 1)
        results = [join(*autodiff.backward([output], [seed], xs if oracle == "grad_x" else ys))]
    elif oracle == "costly":
        results = list(_costly(formula))
    else:
        results = {"value": [output], "statistics": list(formula.statistics)}[oracle]
    return formula.program(results, *known, *v)(*_pieces(x, xs), *_pieces(y, ys), *others, *vector)


@dataclass(frozen=True, eq=False)
class Compiled(Objective):
    """A traced loss and the arrays that it reads."""

    trace: Trace
    data: Sequence[Array]
    captured: Sequence[Array]
    key: tuple[int, ...]
    #: The length of the task axis, or 0.
    tasks: int
    #: Called before second derivatives are used.
    check_curvature: Callable[[], None]
    #: A point, and the loss's costly products there.
    kept: tuple[Array, Array, Sequence[Array]] | None = None

    def evaluate(self, oracle: str, x: Array, y: Array, v: Array | None = None) -> Array:
        vector = () if v is None else (v,)
        result: Array = self._apply(oracle, x, y, self.captured, vector)[0]
        if oracle in SECOND_ORDER:
            self.check_curvature()
        return result

    def _apply(
        self, oracle: str, x: Array, y: Array, captured: Sequence[Array], vector: Sequence[Array]
    ) -> Any:
        known = self.kept[2] if self.kept and self.kept[0] is x and self.kept[1] is y else ()
        args = (x, y, *self.data, *captured, *self._noise(), *known, *vector)
        formula = self.trace.formula
        return lazy.apply(_oracle, *args, formula=formula, oracle=oracle, reusing=bool(known))

    def _keeping(self, x: Array, y: Array, most: int) -> Objective:
        size = sum(node.size for node in _costly(self.trace.formula)) * max(self.tasks, 1)
        if not 0 < size <= most:
            return self
        return replace(self, kept=(x, y, self._apply("costly", x, y, self.captured, ())))

    def _noise(self) -> Sequence[Array]:
        return _draws(tuple(self.trace.draws), self.key, self.tasks) if self.trace.draws else ()

    def redrawn(self, index: int) -> Objective:
        key = (*self.key[:-1], index + 1)
        return replace(self, key=key, kept=None) if self.trace.draws else self

    def statistics(self, x: Array, y: Array, so_far: Statistics) -> Statistics:
        if not self.trace.statistics:
            return so_far
        pairs = zip(self.trace.captured, self.captured, strict=True)
        captured = [so_far[id(t)][1] if id(t) in so_far else array for t, array in pairs]
        moved = zip(
            self.trace.statistics, self._apply("statistics", x, y, captured, ()), strict=True
        )
        return so_far | {id(parameter): (parameter, value) for parameter, value in moved}


# Masks are drawn again for the reverse pass, not stored. Oracles at one point share them.
@functools.lru_cache(maxsize=2)
def _draws(draws: tuple[Any, ...], key: tuple[int, ...], tasks: int) -> list[Array]:
    noise = Noise(key)
    if tasks:
        return [lazy.per_task(noise.draw(kind, (tasks, *shape))) for kind, shape in draws]
    return [lazy.array(noise.draw(kind, shape)) for kind, shape in draws]


class Retraced(Objective):
    """A loss whose Python code depends on the parameters' values, so is traced at every point."""

    def __init__(
        self, function: Function, parts: FlatBatch, data: list[Tensor], key: tuple[int, ...]
    ) -> None:
        self._function, self._parts, self._data, self._key = function, parts, data, key
        self._last: tuple[Array, Array, Compiled] | None = None

    def _at(self, x: Array, y: Array) -> Compiled:
        if self._last is None or self._last[0] is not x or self._last[1] is not y:
            f = self._function
            xs, ys = f.x.tensors(x), f.y.tensors(y)
            with f.x.holding(xs), f.y.holding(ys):
                trace = f.trace_copy(self._parts, self._data, self._key)[0]
                held = copied(trace.captured)  # one may share a lent parameter's memory
            data, captured = ([lazy.array(t) for t in ts] for ts in (self._data, held))
            self._last = (x, y, Compiled(trace, data, captured, self._key, 0, lambda: None))
        return self._last[2]

    def evaluate(self, oracle: str, x: Array, y: Array, v: Array | None = None) -> Array:
        return self._at(x, y).evaluate(oracle, x, y, v)

    def redrawn(self, index: int) -> Objective:
        return Retraced(self._function, self._parts, self._data, (*self._key[:-1], index + 1))

    def statistics(self, x: Array, y: Array, so_far: Statistics) -> Statistics:
        return self._at(x, y).statistics(x, y, so_far)
