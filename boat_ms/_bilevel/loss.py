"""A user's ``loss(batch, hyper, model)`` as a function of the outer and inner parameters."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from mindspore import Tensor

from boat_ms._bilevel import graphs, samples
from boat_ms._bilevel.eager import Audit, Eager
from boat_ms._bilevel.layout import Layout
from boat_ms._bilevel.objectives import Compiled, Oracles, Retraced
from boat_ms._engine.frontend.batch import FlatBatch, Stack, take_apart
from boat_ms._engine.frontend.trace import Trace, UserFunction
from boat_ms._engine.ir import random
from boat_ms._engine.ir.graph import INDEX
from boat_ms._engine.transforms import lazy
from boat_ms._engine.transforms.lazy import Array
from boat_ms._engine.transforms.space import Space
from boat_ms._engine.transforms.traces import TraceCache
from boat_ms._support import checks
from boat_ms.errors import BoatError, BoatTypeError, BoatValueError
from boat_ms.methods._objective import Blend, Objective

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
        micro_batch: int | None = None,
    ) -> None:
        def loss(batch: Any) -> Any:
            value = call(batch, hyper, model)
            return value if result == "list" else _checked(value, name, result == "number")

        self.call, self.name, self.layout = call, name, Layout(x, y)
        self.function = UserFunction(loss, self.layout.parameters, name, batch_norm)
        #: None in the eager mode.
        self.traces = TraceCache(self.function, check=check) if mode == "compiled" else None
        self._audit, self._check = Audit(check), check
        #: The most samples to take at once, and how many batches have been split.
        self._micro, self._splits = micro_batch, 0
        self._oracles: dict[Hashable, Oracles] = {}

    def forget(self) -> None:
        """Trace again at the next use."""
        if self.traces is not None:
            self.traces.forget()

    def splits(self, parts: FlatBatch) -> bool:
        """Whether this batch is taken in micro-batches."""
        return self._micro is not None and samples.count(parts) > self._micro

    def _pieces(self, parts: FlatBatch) -> list[FlatBatch]:
        """What is traced: the batch, or its first micro-batch and any remainder."""
        if self._micro is None or not self.splits(parts):
            return [parts]
        rest = samples.count(parts) % self._micro
        slices = [slice(self._micro), slice(-rest, None)][: 1 + bool(rest)]
        return [take_apart(samples.rows(parts, chosen)) for chosen in slices]

    def _lookup(self, parts: FlatBatch) -> Trace | None:
        return None if self.traces is None else self.traces.lookup(self._pieces(parts)[0])

    def stackable(self, parts: FlatBatch) -> bool:
        """Whether batches with this signature can share one graph."""
        trace = self._lookup(parts)
        return trace is not None and trace.reads.keys().isdisjoint(
            trace.graph.others[: len(parts.data)]
        )

    def bind(self, batch: Batch, key: Key) -> Objective:
        """The objective on this batch."""
        parts = batch.first if isinstance(batch, Stack) else batch
        if self._micro is not None and self.splits(parts):
            self._check_split(parts, self._micro)
            if not self.stackable(parts):
                return self._bind_each(parts, key, self._micro)
        if self.traces is None:
            return Eager(self.function, self.layout, parts, key.streams()[0], self._audit)
        pieces = self._pieces(parts)
        traces = [trace for trace in map(self.traces.use, pieces) if trace is not None]
        if len(traces) < len(pieces):
            lazy.interpret()
            return Retraced(self.function, self.layout, parts, key.streams()[0])
        oracles = self._oracles_for(traces, None if pieces[0] is parts else parts)
        if not oracles.checked:
            check = self.traces.check_curvature
            oracles.check = functools.partial(check, traces[0], pieces[0], self.layout.inner)
        wrap: Any = lazy.per_task if isinstance(batch, Stack) else lazy.array
        data = list(map(wrap, batch.tensors if isinstance(batch, Stack) else parts.data))
        captured, keys = [lazy.array(x) for trace in traces for x in trace.captured], []
        if any(trace.draws for trace in traces):
            streams = key.streams() if isinstance(batch, Stack) else key.streams()[0]
            keys = [wrap(streams), wrap(random.fold(streams, 0))]
        return Compiled(oracles, data, captured, *keys)

    def _oracles_for(self, traces: Sequence[Trace], split: FlatBatch | None) -> Oracles:
        same = (
            *((t.graph, *t.draws, *map(id, t.statistics), bool(t.reads)) for t in traces),
            split and split.signature,
        )
        if same not in self._oracles:
            graph = None
            if split is not None and self._micro is not None:
                if traces[0].statistics:
                    raise BoatValueError(
                        f"{self.name.capitalize()} updates {traces[0].statistics[0].name!r}, which "
                        '`micro_batch` would change. For BatchNorm, use batch_norm="frozen".'
                    )
                shapes = [getattr(array, "shape", ()) for array in split.data]
                graph = graphs.in_parts(traces, shapes, self._micro)
            self._oracles[same] = Oracles(traces[0], self.layout, graph)
            if len(self._oracles) > _MOST_GRAPHS:
                del self._oracles[next(iter(self._oracles))]
        return self._oracles[same]

    def _bind_each(self, parts: FlatBatch, key: Key, size: int) -> Objective:
        """For a loss that has no one graph for all its micro-batches."""
        total, terms = samples.count(parts), []
        for start in range(0, total, size):
            part = take_apart(samples.rows(parts, slice(start, start + size)))
            own = key._replace(seed=(*key.seed, start))
            terms.append((samples.count(part) / total, self.bind(part, own)))
        return Blend(terms)

    def _check_split(self, parts: FlatBatch, size: int) -> None:
        """Compare the micro-batches with parts of another size, each from all over the batch."""
        if self._check and checks.is_due(self._splits + 1):
            total = samples.count(parts)
            stride = -(-total // (size // 2 or 2))
            own = [slice(start, start + size) for start in range(0, total, size)]
            splits = own, [slice(start, None, stride) for start in range(stride)]
            try:
                samples.require_mean(self.function, parts, splits, "Or leave out `micro_batch`.")
            except (RuntimeError, ValueError) as error:
                if isinstance(error, BoatError):
                    raise
                raise BoatValueError(
                    f"{self.name.capitalize()} fails on a micro-batch, a part of each array whose "
                    "first axis counts the samples. Where it reads a value for each sample from a "
                    "Parameter, put the samples' indices in the batch and select by them."
                ) from error
        self._splits += 1

    def outdated(self, parts: FlatBatch) -> Callable[[], bool]:
        """A guard on the Python values that the loss read."""
        return (lambda: False) if self.traces is None else self.traces.guard(self._pieces(parts)[0])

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
