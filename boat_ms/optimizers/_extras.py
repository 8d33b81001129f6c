"""Further functions of the user's that a method calls, bound to the batches of one step."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from mindspore import Tensor

from boat_ms._bilevel.loss import Loss
from boat_ms._engine.frontend.batch import FlatBatch, Stack
from boat_ms._engine.transforms import lazy
from boat_ms._engine.transforms.lazy import Array
from boat_ms.errors import BoatValueError
from boat_ms.methods._objective import Objective
from boat_ms.optimizers._solve import Solve

if TYPE_CHECKING:
    from boat_ms.optimizers.outer import OuterOptimizer


def _first(batch: FlatBatch | Stack) -> FlatBatch:
    return batch.first if isinstance(batch, Stack) else batch


def _joined(train: FlatBatch | Stack, val: FlatBatch | Stack, number: float) -> FlatBatch | Stack:
    a, b = _first(train), _first(val)
    signature = tuple(((i, *f[0]), *f[1:]) for i, p in enumerate((a, b)) for f in p.signature)
    parts = FlatBatch((a.batch, b.batch, number), signature, [*a.data, *b.data, number])
    if not (isinstance(train, Stack) and isinstance(val, Stack)):
        return parts
    numbers = lazy.to_tensor(np.full(train.count, number))
    return Stack(parts, [*train.tensors, *val.tensors, numbers], train.count)


class Extras:
    """What :class:`~boat_ms.methods.Bilevel` needs beyond the inner steps."""

    def __init__(self, outer: OuterOptimizer, solve: Solve, val: FlatBatch | Stack) -> None:
        self._outer, self._solve, self._val = outer, solve, val
        #: Both losses and every further function so far, each with a batch that it was given.
        self.used: dict[Loss, FlatBatch] = {outer._loss: _first(val)}
        if solve._batch is not None:
            self.used[outer.inner._loss] = _first(solve._batch)

    def objective(
        self, function: Callable[..., Any], scalar: bool, number: float | None
    ) -> Objective:
        outer, batch = self._outer, self._solve._batch
        assert batch is not None
        name = f"a function given to {type(outer.method).__name__}"
        # Kept beside the metrics, which `recompile` traces again too.
        if (key := (function, scalar)) not in outer._metrics:
            outer._metrics[key] = outer.inner._compile(function, name, scalar=scalar)
        loss = outer._metrics[key]
        if number is not None:
            if self._solve.team.several:
                raise outer.method.refuse(
                    "a function of both batches cannot be weighed over shared-out samples. Share "
                    "out Tasks, or use one worker."
                )
            batch = _joined(batch, self._val, float(number))
        if isinstance(batch, Stack) and not loss.stackable(batch.first):
            raise BoatValueError(
                f"Under Tasks, {name} cannot read a Tensor's value on the host (`if`, `float`, "
                "`.asnumpy()` or a boolean mask). Use `ops.where`, or multiply by the mask."
            )
        self.used[loss] = _first(batch)
        return self._solve.team.bind(loss, batch, self._solve._key)

    def has_direct_gradient(self) -> bool:
        return self._outer._loss.reads_outer(_first(self._val))

    def transform(self, function: Callable[..., Any], y: Array) -> Array:
        space = self._outer.inner._space
        tensors = space.tensors(y)
        with space.holding(tensors):
            given = function(list(space.parameters))
            given = space.parameters if given is None else given
            parts = list(given) if isinstance(given, list | tuple) else [given]
            shapes = [part.shape if isinstance(part, Tensor) else part for part in parts]
            if shapes != list(space.shapes):
                raise BoatValueError(
                    f"A function given to {type(self._outer.method).__name__} returned {shapes}. "
                    f"It must give None, or Tensors of the shapes {list(space.shapes)}."
                )
            values = [np.ravel(part.asnumpy()).astype(np.float32) for part in parts]
        return lazy.array(np.concatenate(values))
