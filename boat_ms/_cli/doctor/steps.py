"""Whole outer steps on a small network: the hypergradient, and a resumed run."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor, nn, ops

from boat_ms import InnerOptimizer, OuterOptimizer, check_hypergradient

_SAMPLES, _TOLERANCE = 4, 1e-2


def _losses(batch: Any, model: nn.Cell) -> Tensor:
    return ops.cross_entropy(model(batch[0]), batch[1], reduction="none")


def _train_loss(batch: Any, hyper: nn.Cell, model: nn.Cell) -> Tensor:
    return (ops.sigmoid(hyper.scores) * _losses(batch, model)).mean()


def _val_loss(batch: Any, hyper: nn.Cell, model: nn.Cell) -> Tensor:
    return _losses(batch, model).mean()


def _problem() -> OuterOptimizer:
    """A weight for each sample of a smooth network, whose differences can be trusted."""
    ms.set_seed(0)
    layers = nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.Tanh(), nn.AvgPool2d(2, 2), nn.Flatten()
    model = nn.SequentialCell(*layers, nn.Dropout(p=0.2), nn.Dense(16, 3)).set_train()
    hyper = nn.Cell()
    hyper.scores = Parameter(ops.zeros(_SAMPLES))
    momentum = nn.Momentum(model.trainable_params(), 0.2, 0.5)
    inner = InnerOptimizer(model, _train_loss, momentum, steps=3, seed=0)
    return OuterOptimizer(hyper, _val_loss, nn.Adam([hyper.scores], 0.1), inner)


def _batches() -> list[tuple[np.ndarray, np.ndarray]]:
    images = np.random.default_rng(0).normal(size=(2, _SAMPLES, 2, 4, 4))
    return [(each, np.arange(_SAMPLES, dtype=np.int32) % 3) for each in images]


def hypergradient() -> tuple[str, str]:
    """The verdict on three unrolled steps, against differences of the outer loss."""
    check = check_hypergradient(_problem(), *_batches())
    right = check.error <= max(_TOLERANCE, 3 * check.noise)
    return "right" if right else "wrong", f"(error {check.error:.0e}, noise {check.noise:.0e})"


def resume() -> tuple[str, str]:
    """The verdict on a run that is saved and loaded, against the unbroken one."""
    whole, resumed = _problem(), _problem()
    with tempfile.TemporaryDirectory() as folder:
        whole.step(*_batches())
        whole.save(path := Path(folder, "run.ckpt"))
        resumed.load(path)
    ends = []
    for outer in whole, resumed:
        losses = [outer.step(*_batches()).outer_loss for _ in range(2)]
        ends.append(np.r_[losses, outer.trainable_variables()[0].asnumpy()])
    if np.array_equal(*ends):
        return "right", "(bit for bit)"
    gap = np.abs(ends[0] - ends[1]).max()
    advice = "for equal bits, call `mindspore.set_deterministic(True)`"
    return "right" if gap < _TOLERANCE**2 else "wrong", f"(to {gap:.0e}; {advice})"


TRIALS = {"hypergradient": hypergradient, "resume": resume}
