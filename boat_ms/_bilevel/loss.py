"""A user's ``loss(batch, hyper, model)`` as a function of the outer and inner parameters."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from mindspore import Tensor

from boat_ms._bilevel.eager import Audit, Eager
from boat_ms._bilevel.layout import Layout
from boat_ms._bilevel.objectives import Compiled, Oracles, Retraced
from boat_ms._engine.frontend.batch import FlatBatch, Stack
from boat_ms._engine.frontend.trace import Trace, UserFunction
from boat_ms._engine.ir import random
from boat_ms._engine.ir.graph import INDEX
from boat_ms._engine.transforms import lazy
from boat_ms._engine.transforms.lazy import Array
from boat_ms._engine.transforms.space import Space
from boat_ms._engine.transforms.traces import TraceCache
from boat_ms.errors import BoatTypeError, BoatValueError
from boat_ms.methods import Objective

Batch = FlatBatch | Stack
_MOST_GRAPHS = 128


class Key(NamedTuple):
    """Seeds the random draws of a loss."""

    seed: tuple[int, ...]
    #: The number of each task in the batch, so that its draws do not depend on its company.
    tasks: Sequence[int] = (0,)

    def streams(self) -> np.ndarray:
        found: np.ndarray = random.fold(random.key(self.seed), np.array(self.tasks, INDEX)[:, None])
        return found


class Loss:
    """A user's function, ready to be bound to batches. It gives a "number", "vector" or "list"."""

    def __init__(
        self,
        call: Callable[..., Any],
        hyper: Any,
        model: Any,
        x: Space,
        y: Space,
        name: str,
        result: str = "number",
        *,
        batch_norm: str = "running",
        mode: str = "compiled",
        check: bool = True,
    ) -> None:
        def loss(batch: Any) -> Any:
            value = call(batch, hyper, model)
            return value if result == "list" else _checked(value, name, result == "number")

        self.call, self.name, self.layout = call, name, Layout(x, y)
        self.function = UserFunction(loss, self.layout.parameters, name, batch_norm)
        #: None in the eager mode.
        self.traces = TraceCache(self.function, check=check) if mode == "compiled" else None
        self._audit = Audit(check)
        self._oracles: dict[Hashable, Oracles] = {}

    def forget(self) -> None:
        """Trace again at the next use."""
        if self.traces is not None:
            self.traces.forget()

    def _lookup(self, parts: FlatBatch) -> Trace | None:
        return None if self.traces is None else self.traces.lookup(parts)

    def stackable(self, parts: FlatBatch) -> bool:
        """Whether tasks with this signature can share one graph along a task axis."""
        trace = self._lookup(parts)
        return trace is not None and trace.reads.keys().isdisjoint(
            trace.graph.others[: len(parts.data)]
        )

    def bind(self, batch: Batch, key: Key) -> Objective:
        """The objective on this batch."""
        parts = batch.first if isinstance(batch, Stack) else batch
        if self.traces is None:
            return Eager(self.function, self.layout, parts, key.streams()[0], self._audit)
        if (trace := self.traces.use(parts)) is None:
            lazy.interpret()
            return Retraced(self.function, self.layout, parts, key.streams()[0])
        same = trace.graph, *trace.draws, *map(id, trace.statistics), bool(trace.reads)
        if (oracles := self._oracles.get(same)) is None:
            oracles = self._oracles[same] = Oracles(trace, self.layout)
            if len(self._oracles) > _MOST_GRAPHS:
                del self._oracles[next(iter(self._oracles))]
        if not oracles.checked:
            check = self.traces.check_curvature
            oracles.check = functools.partial(check, trace, parts, self.layout.inner)
        wrap: Any = lazy.per_task if isinstance(batch, Stack) else lazy.array
        data = list(map(wrap, batch.tensors if isinstance(batch, Stack) else parts.data))
        keys = []
        if trace.draws:
            streams = key.streams() if isinstance(batch, Stack) else key.streams()[0]
            keys = [wrap(streams), wrap(random.fold(streams, 0))]
        return Compiled(oracles, data, [lazy.array(tensor) for tensor in trace.captured], *keys)

    def outdated(self, parts: FlatBatch) -> Callable[[], bool]:
        """A guard on the Python values that the loss read."""
        return (lambda: False) if self.traces is None else self.traces.guard(parts)

    def overwritten(self, parts: FlatBatch, x: Array, y: Array) -> Callable[[], bool]:
        """A guard on the Tensors that objectives which are bound already will read again."""
        if (trace := self._lookup(parts)) is None:
            return _same_results(self.bind(parts, Key((0,))), x, y)
        read = [t for t in (*trace.captured, *parts.data) if isinstance(t, Tensor)]
        fixed = [t for t in read if not any(t is q for q in trace.statistics)]
        before = [(tensor, tensor.asnumpy().tobytes()) for tensor in fixed]
        return lambda: any(tensor.asnumpy().tobytes() != old for tensor, old in before)


def _checked(result: Any, name: str, scalar: bool) -> Tensor:
    if not isinstance(result, Tensor):
        raise BoatTypeError(
            f"{name.capitalize()} returned {type(result).__name__}. It must return a Tensor, "
            "computed with MindSpore operations."
        )
    if scalar and result.size != 1:
        raise BoatValueError(
            f"{name.capitalize()} returned shape {result.shape}. It must be one number: end it "
            "with `.mean()` or `.sum()`."
        )
    shape = () if scalar else (result.size,)
    return result if result.shape == shape else result.reshape(shape)


def _same_results(loss: Objective, x: Array, y: Array) -> Callable[[], bool]:
    """For an uncompiled loss, which may read anything: it must give the same at this point."""

    def results() -> list[np.ndarray]:
        again = loss.redrawn(0)  # which remembers no earlier answer
        return [again.value(x, y).numpy(), again.grad_y(x, y).numpy()]

    before = results()
    return lambda: any(
        np.linalg.norm(new - old) > 1e-5 * np.linalg.norm(old)
        for new, old in zip(results(), before, strict=True)
    )
