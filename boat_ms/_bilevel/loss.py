"""A user's ``loss(batch, hyper, model)`` as a function of the outer and inner parameters."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from mindspore import Tensor

from boat_ms._bilevel.eager import Audit, Eager
from boat_ms._bilevel.layout import Layout
from boat_ms._bilevel.objectives import Compiled, Retraced
from boat_ms._engine.frontend.batch import FlatBatch, Stack
from boat_ms._engine.frontend.trace import Trace, UserFunction
from boat_ms._engine.ir import autodiff, random
from boat_ms._engine.ir.graph import ordered
from boat_ms._engine.transforms import lazy
from boat_ms._engine.transforms.lazy import Array
from boat_ms._engine.transforms.space import Space
from boat_ms._engine.transforms.traces import TraceCache
from boat_ms.errors import BoatTypeError, BoatValueError
from boat_ms.methods import Objective


class Loss:
    """A user's function, ready to be bound to batches. ``scalar`` says that it gives one number."""

    def __init__(
        self,
        call: Callable[..., Any],
        hyper: Any,
        model: Any,
        x: Space,
        y: Space,
        name: str,
        *,
        batch_norm: str = "running",
        scalar: bool = True,
        mode: str = "compiled",
        check: bool = True,
    ) -> None:
        def loss(batch: Any) -> Tensor:
            return _checked(call(batch, hyper, model), name, scalar)

        self.call, self.name, self.layout = call, name, Layout(x, y)
        self.function = UserFunction(loss, self.layout.parameters, name, batch_norm)
        #: None in the eager mode.
        self.traces = TraceCache(self.function, check=check) if mode == "compiled" else None
        self._audit = Audit(check)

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

    def bind(self, batch: FlatBatch | Stack, key: tuple[int, ...]) -> Objective:
        """The objective on this batch. ``key`` seeds its random draws."""
        words = random.key(key)
        parts = batch.first if isinstance(batch, Stack) else batch
        if self.traces is None:
            return Eager(self.function, self.layout, parts, words, self._audit)
        if (trace := self.traces.use(parts)) is None:
            lazy.interpret()
            return Retraced(self.function, self.layout, parts, words)
        tasks = batch.count if isinstance(batch, Stack) else 0
        data = list(
            map(lazy.per_task, batch.tensors)
            if isinstance(batch, Stack)
            else map(lazy.array, parts.tensors())
        )
        keys = Tensor(np.stack([random.fold(words, i) for i in range(tasks)])) if tasks else None

        def check_curvature() -> None:
            assert self.traces is not None
            self.traces.check_curvature(trace, parts, self.layout.inner)

        captured = [lazy.array(tensor) for tensor in trace.captured]
        start = lazy.per_task(keys) if tasks else words
        return Compiled(trace, self.layout, data, captured, start, 0, tasks, check_curvature)

    def outdated(self, parts: FlatBatch) -> Callable[[], bool]:
        """A guard on the Python values that the loss read."""
        return (lambda: False) if self.traces is None else self.traces.guard(parts)

    def overwritten(self, parts: FlatBatch, x: Array, y: Array) -> Callable[[], bool]:
        """A guard on the Tensors that objectives which are bound already will read again."""
        if (trace := self._lookup(parts)) is None:
            return _same_results(self.bind(parts, (0,)), x, y)
        read = [t for t in (*trace.captured, *parts.data) if isinstance(t, Tensor)]
        fixed = [t for t in read if not any(t is q for q in trace.statistics)]
        before = [(tensor, tensor.asnumpy().tobytes()) for tensor in fixed]
        return lambda: any(tensor.asnumpy().tobytes() != old for tensor, old in before)

    def reads_outer(self, parts: FlatBatch) -> bool:
        """Whether the loss may have a derivative in some outer parameter."""
        if (trace := self._lookup(parts)) is None or trace.reads:
            return True
        output = trace.graph.output
        return output in autodiff.varying(ordered([output]), self.layout.nodes(trace.graph)[0])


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
