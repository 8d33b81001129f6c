"""Frozen weights in half precision, and arithmetic in it, through the public interface."""

import functools

import mindspore as ms
import numpy as np
import pytest
from mindspore import Parameter, Tensor, amp, mint, nn, ops
from support.problems import Holder, flat, relative_error

import boat_ms as boat

RANDOM = np.random.default_rng(0)
TRAIN, VAL = ((RANDOM.integers(0, 9, (6, 4), "i"), RANDOM.integers(0, 3, 6, "i")) for _ in range(2))


@pytest.fixture(autouse=True)
def interpreted(monkeypatch):
    monkeypatch.setenv("BOAT_MS_FUSE", "0")


def weights(*shape):
    """Multiples of 1/64, which every type holds exactly."""
    return np.random.default_rng(shape).integers(-40, 40, shape) / 64


class Adapted(nn.Cell):
    """A frozen attention block with a trainable low-rank term and head."""

    def __init__(self, stored, computed):
        super().__init__()
        self.computed, self.head = (
            computed,
            nn.Dense(8, 3, Tensor(weights(3, 8), ms.float32), "zeros"),
        )
        self.table = Parameter(Tensor(weights(9, 8), stored), "table", requires_grad=False)
        self.mix = Parameter(Tensor(weights(8, 8), stored), "mix", requires_grad=False)
        self.low = Parameter(Tensor(weights(2, 8), ms.float32), "low")

    def construct(self, tokens):
        table, mix, low = (w.astype(self.computed) for w in (self.table, self.mix, self.low))
        x = ops.gather(table, tokens, 0)
        h = mint.nn.functional.linear(x, mix) + x @ low.T @ low * 0.5
        h = mint.nn.functional.layer_norm(h, (8,))
        h = ops.softmax(h @ h.swapaxes(1, 2) / 8, -1) @ mint.nn.functional.gelu(h)
        return self.head((h.tanh() - x).mean(1).float())


def hypergradient(model):
    def each(batch, model):
        return ops.cross_entropy(model(batch[0]), batch[1], reduction="none")

    hyper, sgd = Holder(w=np.ones(6)), nn.SGD(model.trainable_params(), 0.2)
    inner = boat.InnerOptimizer(model, lambda b, h, m: (h.w * each(b, m)).mean(), sgd, steps=2)
    outer = boat.OuterOptimizer(hyper, lambda b, h, m: each(b, m).mean(), nn.SGD([hyper.w]), inner)
    return flat(outer.hypergradient(TRAIN, VAL))


@functools.cache
def in_float32():
    return hypergradient(Adapted(ms.float32, ms.float32))


@pytest.mark.parametrize("half", [ms.float16, ms.bfloat16], ids=str)
def test_frozen_weights_in_half_precision_lose_nothing(half):
    model = Adapted(half, ms.float32)
    assert relative_error(hypergradient(model), in_float32()) < 1e-5
    assert model.mix.dtype == half


@pytest.mark.parametrize(("half", "error"), [(ms.float16, 4e-3), (ms.bfloat16, 3e-2)], ids=str)
def test_arithmetic_in_half_precision(half, error):
    assert 0 < relative_error(hypergradient(Adapted(half, half)), in_float32()) < error


@pytest.mark.parametrize("level", ["O2", "auto"])
@pytest.mark.parametrize(("half", "error"), [(ms.float16, 4e-3), (ms.bfloat16, 3e-2)], ids=str)
def test_automatic_mixed_precision(level, half, error):
    model = amp.auto_mixed_precision(Adapted(ms.float32, ms.float32), level, half)
    assert relative_error(hypergradient(model), in_float32()) < error
