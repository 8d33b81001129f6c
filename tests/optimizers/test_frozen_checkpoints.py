"""Checkpoints of models that are mostly frozen."""

import tracemalloc

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn

import boat_ms as boat
from boat_ms._support import archive

BATCH = np.random.default_rng(0).normal(size=(5, 4)).astype(np.float32)
FROZEN = {"base.weight", "base.bias", "norm.gamma", "norm.beta", "table"}


class Adapted(nn.Cell):
    def __init__(self):
        super().__init__()
        self.base = nn.Dense(4, 4, ms.Tensor(BATCH[:4]), "ones")
        self.norm = nn.BatchNorm1d(4)
        self.table = ms.Parameter(ms.Tensor(np.arange(4096.0), ms.bfloat16))
        self.spread = ms.Parameter(ms.Tensor(0.0, ms.float32))
        for parameter in self.get_parameters():
            parameter.requires_grad = False
        self.head = nn.Dense(4, 1, "ones", "zeros")


def loss(batch, hyper, model):
    output = model.head(model.norm(model.base(batch)))
    model.spread = output.max()
    return ((output - batch[:, :1]) ** 2).mean()


def build(*callbacks):
    model = Adapted().set_train()
    held = model.trainable_params()
    inner = boat.InnerOptimizer(model, loss, nn.SGD(held, 0.01), steps=1, check=False)
    outer = boat.OuterOptimizer(model, loss, nn.SGD(held, 0.01), inner, callbacks=callbacks)
    model.head.bias.requires_grad = False
    return outer


def contents(outer):
    return {q.name: q.asnumpy().tobytes() for q in outer.model.get_parameters()}


def test_frozen_weights_are_left_out_and_the_run_resumes_exactly(tmp_path):
    saver = boat.callbacks.Checkpointer(tmp_path, every=2, frozen=False)
    unbroken = build(saver)
    unbroken.fit([BATCH], [BATCH], steps=3, progress=False)
    assert set(contents(unbroken)) - set(ms.load_checkpoint(str(saver.latest()))) == FROZEN

    resumed = build(boat.callbacks.Checkpointer(tmp_path, every=2))
    resumed.load(saver.latest())
    resumed.save(tmp_path / "again.ckpt", frozen=False)  # before a step shows what the loss writes
    resumed.fit([BATCH], [BATCH], steps=1, progress=False)
    assert contents(resumed) == contents(unbroken)
    assert set(contents(resumed)) - set(archive.read(tmp_path / "again.ckpt")[0]) == FROZEN


@pytest.mark.parametrize("name", ["base.bias", "table"])
def test_a_frozen_weight_that_differs_is_named_and_nothing_loads(name, tmp_path):
    build().save(tmp_path / "small.ckpt", frozen=False)
    other = build()
    for each in name, "head.weight":
        other.model.parameters_dict()[each].asnumpy().reshape(-1).view(np.uint8)[-2] ^= 1
    before = contents(other)
    with pytest.raises(boat.CheckpointError, match=f"frozen parameter '{name}'"):
        other.load(tmp_path / "small.ckpt")
    assert contents(other) == before


def test_bfloat16_weights_are_stored_as_they_are(tmp_path):
    saved, other = build(), build()
    saved.save(tmp_path / "whole.ckpt")
    other.model.table.asnumpy().view(np.uint16)[...] = 0
    other.load(tmp_path / "whole.ckpt")
    assert contents(other) == contents(saved)
    plain = ms.load_checkpoint(str(tmp_path / "whole.ckpt"))["table"]
    assert (plain.dtype, plain.asnumpy().tobytes()) == (ms.bfloat16, contents(saved)["table"])


def test_a_large_foreign_file_is_refused_unread(tmp_path):
    with (tmp_path / "foreign").open("wb") as file:
        file.truncate(64 << 20)
    outer = build()
    tracemalloc.start()
    try:
        with pytest.raises(boat.CheckpointError, match="not a boat_ms checkpoint"):
            outer.load(tmp_path / "foreign")
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()
