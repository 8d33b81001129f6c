"""The user's further functions that a method calls, bound to the batches of one step."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from mindspore import Tensor

from boat_ms._bilevel.loss import Batch, Loss
from boat_ms._bilevel.objectives import Compiled
from boat_ms._engine.frontend.batch import FlatBatch, Stack
from boat_ms._engine.transforms import lazy
from boat_ms._engine.transforms.lazy import Array
from boat_ms._engine.transforms.loops import UntraceableError
from boat_ms._engine.transforms.space import Space
from boat_ms._support import tree
from boat_ms.errors import BoatValueError
from boat_ms.methods import Method, Objective


def _first(batch: Batch) -> FlatBatch:
    return batch.first if isinstance(batch, Stack) else batch


def _joined(train: Batch, val: Batch, number: float) -> Batch:
    a, b = _first(train), _first(val)
    signature = tuple(((i, *f[0]), *f[1:]) for i, p in enumerate((a, b)) for f in p.signature)
    parts = FlatBatch((a.batch, b.batch, number), signature, [*a.data, *b.data, number])
    if not (isinstance(train, Stack) and isinstance(val, Stack)):
        return parts
    numbers = Tensor(np.full(train.count, number, np.float32))
    return Stack(parts, [*train.tensors, *val.tensors, numbers], train.count)


@dataclass(eq=False)
class UserFunctions:
    """For a step on lazy arrays: binds each function when the method asks for it."""

    method: Method
    space: Space
    iteration: int
    #: ``compile(function, name, scalar)`` gives the same Loss for the same function.
    compile: Callable[[Any, str, bool], Loss]
    bind: Callable[[Loss, Batch], Objective]
    #: Whether the samples are shared out among workers.
    sharded: bool
    #: The latest training batch, and the validation batch.
    train: Batch
    val: Batch

    def objective(self, function: Any, scalar: bool, f: Any, number: float | None) -> Objective:
        name = f"a function given to {type(self.method).__name__}"
        loss, batch = self.compile(function, name, scalar), self.train
        if number is not None:
            if self.sharded:
                raise self.method.refuse(
                    "a function of both batches cannot be weighed over shared-out samples. Share "
                    "out Tasks, or use one worker."
                )
            batch = _joined(batch, self.val, float(number))
        if isinstance(batch, Stack) and not loss.stackable(batch.first):
            raise BoatValueError(
                f"Under Tasks, {name} cannot read a Tensor's value on the host (`if`, `float`, "
                "`.asnumpy()` or a boolean mask). Use `ops.where`, or multiply by the mask."
            )
        return self.bind(loss, batch)

    def scheduled(self, function: Callable[[int], Any]) -> Array:
        result: Array = lazy.array(function(self.iteration))
        return result

    def transform(self, function: Callable[..., Any], y: Array) -> Array:
        space = self.space
        with space.holding(space.tensors(y)):
            given = function(list(space.parameters))
            given = space.parameters if given is None else given
            parts = list(given) if isinstance(given, list | tuple) else [given]
            shapes = [part.shape if isinstance(part, Tensor) else part for part in parts]
            if shapes != list(space.shapes):
                raise BoatValueError(
                    f"A function given to {type(self.method).__name__} returned {shapes}. "
                    f"It must give None, or Tensors of the shapes {list(space.shapes)}."
                )
            values = [np.ravel(part.asnumpy()).astype(np.float32) for part in parts]
        result: Array = lazy.array(np.concatenate(values))
        return result

    def prebound(self, requests: Sequence[Any], level: int) -> Prebound:
        """Bind now all that the method is known to ask for."""
        known: dict[Hashable, Any] = {}
        for request in requests:
            if not isinstance(request, tuple):
                known[request] = self.scheduled(request)
                continue
            bound = self.objective(request[0], request[1], None, 0.5 if request[2] else None)
            if not isinstance(bound, Compiled) or bound.oracles.reads:
                raise UntraceableError
            known[request] = bound
        return Prebound(known, level)


class UnboundError(Exception):
    """A traced method asked for a function. Its arguments are the level and the request."""


@tree.container
@dataclass(frozen=True)
class Prebound:
    """For a compiled step, whose inputs include all that its functions read."""

    known: dict[Hashable, Any]
    level: int

    def scheduled(self, request: Hashable) -> Any:
        if request not in self.known:
            raise UnboundError(self.level, request)
        return self.known[request]

    def objective(self, function: Any, scalar: bool, f: Compiled, number: Any) -> Objective:
        bound: Compiled = self.scheduled((function, scalar, number is not None))
        rest = [] if number is None else [*bound.data[len(f.data) : -1], lazy.array(number)]
        return replace(bound, data=[*f.data, *rest])

    def transform(self, function: Callable[..., Any], y: Array) -> Array:
        raise UntraceableError
