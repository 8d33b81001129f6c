"""The uncompiled mode: eager first derivatives, and finite differences for second ones."""

from __future__ import annotations

import contextlib
import math
import operator
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from mindspore import Parameter, Tensor

from boat_ms._bilevel.layout import Layout
from boat_ms._engine.frontend.batch import FlatBatch, copied
from boat_ms._engine.frontend.eager import value_and_gradients
from boat_ms._engine.frontend.guards import Owners
from boat_ms._engine.frontend.sandbox import Sandbox, write_error
from boat_ms._engine.frontend.trace import UserFunction
from boat_ms._engine.ir import random
from boat_ms._engine.transforms import xp
from boat_ms._engine.transforms.lazy import Array
from boat_ms._engine.transforms.space import Space
from boat_ms._engine.transforms.traces import owners
from boat_ms._mindspore import storage
from boat_ms.errors import BoatWarning, SelfCheckError
from boat_ms.methods._objective import Objective, Statistics

# The cube root of float32's precision balances rounding against truncation.
_STEP = 5e-3
_AUDIT_FIRST, _AUDIT_EVERY, _MOST_DOUBT = 3, 50, 0.1


@dataclass
class Audit:
    """What the self-check of one uncompiled loss has done so far."""

    on: bool
    repeatable: bool = False
    products: int = 0
    owners: Owners | None = None

    def product_is_due(self) -> bool:
        self.products += 1
        return self.on and (self.products <= _AUDIT_FIRST or self.products % _AUDIT_EVERY == 0)


def _host(tensors: Sequence[Tensor]) -> np.ndarray:
    return np.concatenate([np.zeros(0, "f"), *(tensor.asnumpy().ravel() for tensor in tensors)])


@contextlib.contextmanager
def _holding(space: Space, flat: np.ndarray) -> Iterator[None]:
    """Lend values to those parameters that do not have them."""
    lent, start = [], 0
    try:
        for parameter, shape in zip(space.parameters, space.shapes, strict=True):
            new = flat[start : (start := start + math.prod(shape))].reshape(shape)
            if not np.array_equal(old := parameter.asnumpy(), new):
                lent.append((parameter, old.copy()))
                storage.write(parameter, new)
        yield
    finally:
        for parameter, old in lent:
            storage.write(parameter, old)


class Eager(Objective):
    """Runs the loss itself, with the point written into the real Parameters.

    The vector work is NumPy's: it is small beside the loss, and eager kernels cost far more.
    """

    def __init__(
        self,
        function: UserFunction,
        layout: Layout,
        parts: FlatBatch,
        key: np.ndarray,
        audit: Audit,
        index: int = 0,
    ) -> None:
        self._function, self._parts, self._data = function, parts, parts.tensors()
        self._layout, self._stream, self._audit = layout, key, audit
        self._key = random.fold(key, index).tolist()
        audit.owners = audit.owners or owners(function)
        audit.owners.check()
        self._moves_statistics = False
        self._last: tuple[tuple[Any, ...], dict[str, np.ndarray]] | None = None

    def evaluate(self, oracle: str, x: Array, y: Array, v: Array | None = None) -> Array:
        moved = {"hvp": 1, "cross": 1, "cross_transposed": 0}.get(oracle)
        question = (moved, x, y, v)
        if self._last is None or any(map(operator.is_not, question, self._last[0])):
            point = [x.numpy(), y.numpy()]
            if moved is None or v is None:
                found = self._first(point, None if v is None else v.tensor())
            else:
                found = self._second(point, moved, v.numpy())
            self._last = (question, found)
        first_order = {"hvp": "grad_y", "cross": "grad_x", "cross_transposed": "grad_y"}
        return xp.array(self._last[1][first_order.get(oracle, oracle)])

    def _batch(self) -> Any:
        return self._parts.rebuilt(copied(self._data))  # the loss may overwrite it

    def _first(self, point: list[np.ndarray], weights: Tensor | None) -> dict[str, np.ndarray]:
        f, audit = self._function, self._audit
        with _holding(self._layout.x, point[0]), _holding(self._layout.y, point[1]):
            box = Sandbox(self._key, f.batch_norm)
            result, found = value_and_gradients(f, self._batch(), self._key, weights, box)
            value, self._moves_statistics = _host([result]), bool(box.statistics)
            for metric in box.stored.values():
                self._require_unread(metric, value)
            if audit.on and not audit.repeatable:
                self._require_repeatable(value)
            zeros = [Tensor(np.zeros(shape, "f")) for shape in self._layout.x.shapes]
            gx, gy = map(_host, self._layout.split(found, zeros))
        return {"value": value.reshape(result.shape), "grad_x": gx, "grad_y": gy}

    def _require_unread(self, metric: Parameter, value: np.ndarray) -> None:
        old = np.array(metric.asnumpy())
        other = (old + 1).astype(old.dtype) if old.dtype != bool else ~old
        storage.write(metric, np.asarray(other))
        try:
            if not self._gives(value):
                raise write_error(metric)
        finally:
            storage.write(metric, old)

    def _gives(self, value: np.ndarray) -> bool:
        with Sandbox(self._key, self._function.batch_norm).active():
            again = _host([self._function.run(self._batch())])
        return np.allclose(again, value, rtol=1e-5, atol=1e-7, equal_nan=True)

    def _require_repeatable(self, value: np.ndarray) -> None:
        f = self._function
        if not self._gives(value):
            raise SelfCheckError(
                f"{f.name.capitalize()} gave another value on a second run at the same point, so "
                "finite differences of it mean nothing.\nDraw random numbers with dropout, "
                "`ops.rand` or `ops.randn`, or put them in the batch."
            )
        self._audit.repeatable = True

    def _second(self, point: list[np.ndarray], moved: int, v: np.ndarray) -> dict[str, np.ndarray]:
        base, length = point[moved], float(np.linalg.norm(v.astype(float)))
        typical = float(np.linalg.norm(base)) / math.sqrt(base.size or 1)
        direction = (v / np.float32(length or 1)).reshape(base.shape)

        def difference(step: float) -> dict[str, np.ndarray]:
            ends = base + step * direction, base - step * direction
            high, low = (self._first([*point[:moved], e, *point[moved + 1 :]], None) for e in ends)
            return {k: (high[k] - low[k]) * (length / (2 * step)) for k in ("grad_x", "grad_y")}

        with np.errstate(all="ignore"):  # the optimizers report what is not finite
            found = difference(step := _STEP * max(1.0, typical))
            if self._audit.product_is_due():
                self._compare(found, difference(step / 2))
        return found

    def _compare(self, wide: dict[str, np.ndarray], narrow: dict[str, np.ndarray]) -> None:
        a, b = (np.concatenate(list(found.values())) for found in (wide, narrow))
        gap, size = np.linalg.norm(a - b), max(np.linalg.norm(a), np.linalg.norm(b))
        if gap > _MOST_DOUBT * size:
            self._audit.on = False
            warnings.warn(
                f"The finite-difference second derivatives of {self._function.name} change by "
                f"{gap / size:.0%} when the step is halved, so the hypergradient is unreliable. "
                "Kinks such as ReLU and max pooling do this, as does float16. Use smooth layers, "
                'or mode="compiled".',
                BoatWarning,
                stacklevel=2,
            )

    def redrawn(self, index: int) -> Objective:
        return Eager(
            self._function, self._layout, self._parts, self._stream, self._audit, index + 1
        )

    def statistics(self, x: Array, y: Array, so_far: Statistics) -> Statistics:
        f = self._function
        if self._last is not None and not self._moves_statistics:
            return so_far
        box = Sandbox(self._key, f.batch_norm)
        box.statistics = {key: (q, value.tensor()) for key, (q, value) in so_far.items()}
        point = x.numpy(), y.numpy()
        with _holding(self._layout.x, point[0]), _holding(self._layout.y, point[1]), box.active():
            f.run(self._batch())
        return {key: (q, xp.array(value)) for key, (q, value) in box.statistics.items()}
