"""One layer's Hessian product, by MindSpore or by the engine, against finite differences."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor, mint, nn, ops

from boat_ms._bilevel.loss import Key, Loss
from boat_ms._cli.doctor.matrix import Layer
from boat_ms._engine.frontend import batch
from boat_ms._engine.frontend.sandbox import Sandbox
from boat_ms._engine.transforms import lazy
from boat_ms._engine.transforms.emulation import supply_kernels
from boat_ms._engine.transforms.space import Space
from boat_ms._mindspore import compiler

_TOLERANCE = 5e-3
_STEPS = (2e-2, 5e-3, 1e-3)
_NO_KERNEL = ("unregistered", "Kernel select failed", "Create kernelmod", "Not found op")


def _close(ours: Any, theirs: Any) -> bool:
    error = np.linalg.norm(np.ravel(ours) - np.ravel(theirs))
    return bool(error <= _TOLERANCE * np.linalg.norm(theirs))


class Trial:
    """A curved loss of the layer's output, at a point that is well away from kinks and ties."""

    def __init__(self, layer: Layer) -> None:
        ms.set_seed(0)
        random, size = np.random.default_rng(0), math.prod(layer.shape)
        grid = (random.permutation(size) - size // 2 + 0.5) * (3 / size)
        self.x = grid.reshape(layer.shape).astype(np.float32)
        self.v = random.uniform(-1, 1, layer.shape).astype(np.float32)
        scope = {"ms": ms, "nn": nn, "ops": ops, "mint": mint, "F": mint.nn.functional}
        scope["operator"] = operator
        with supply_kernels():  # some layers draw their first weights by one
            scope["cell"] = eval(layer.cell, dict(scope))
        scope["labels"] = Tensor(np.array([2, 0, 1], np.int32))
        scope["target"] = Tensor(random.uniform(0.1, 0.9, layer.shape).astype(np.float32))
        self.layer = compiler.define(["x"], [f"return {layer.call}"], scope)
        with Sandbox((0,), "running").active():
            shape = self.layer(Tensor(self.x)).shape
        weights = Tensor(np.asarray(random.uniform(0.5, 1.5, shape), np.float32))
        self._loss = compiler.define(
            ["x"],
            ["out = layer(x) * weights", "return (out + out * out).sum()"],
            {"layer": self.layer, "weights": weights},
        )

    def _matches(self, claimed: Any, function: Callable[[Tensor], Tensor]) -> bool:
        """Whether ``claimed`` is the derivative of ``function`` along ``v``."""

        def at(step: float) -> np.ndarray:
            # With the substitutes, every layer has a kernel and a first derivative.
            with Sandbox((0,), "running").active():
                return np.array(function(Tensor(self.x + step * self.v)).asnumpy(), np.float64)

        return any(_close(claimed, (at(h) - at(-h)) / (2 * h)) for h in _STEPS)

    def _stock_value(self) -> float | None:
        try:
            return float(self._loss(Tensor(self.x)).asnumpy())
        except RuntimeError as error:
            if any(words in str(error) for words in _NO_KERNEL):
                return None
            raise

    def stock(self, *, jit: bool) -> str:
        """The verdict on nested ``ms.grad``."""
        if self._stock_value() is None:
            return "no kernel"
        scope = {"grad": ms.grad, "f": self._loss, "v": Tensor(self.v)}
        scope["f"] = compiler.define(["x"], ["return (grad(f)(x) * v).sum()"], scope)
        product = compiler.define(["x"], ["return grad(f)(x)"], scope)
        claimed = (ms.jit(product) if jit else product)(Tensor(self.x)).asnumpy()
        return "right" if self._matches(claimed, ms.grad(self._loss)) else "wrong"

    def ours(self) -> str:
        """The verdict on the engine's compiled value, gradient and Hessian product."""
        point = Parameter(Tensor(self.x), name="x")
        outer, inner = Space([]), Space([point])
        loss = Loss(lambda *_: self._loss(point), None, None, outer, inner, "the layer")
        with lazy.session(compiled=True):
            f = loss.bind(batch.take_apart(None), Key((0,)))
            x, y = outer.read(), inner.read()
            results = f.value(x, y), f.grad_y(x, y), f.hvp(x, y, lazy.array(self.v.ravel()))
        value, gradient, product = (result.numpy() for result in results)
        right = self._matches(gradient @ self.v.ravel(), self._loss)
        right = right and self._matches(product, ms.grad(self._loss))
        expected = self._stock_value()
        return "right" if right and (expected is None or _close(value, expected)) else "wrong"
