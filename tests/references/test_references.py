"""Stock networks against float64 gradients from PyTorch, written by make_references.py."""

from pathlib import Path

import numpy as np
import pytest
import reference_inputs as inputs
from mindspore import Tensor, nn, ops
from support.problems import Holder, flat, relative_error

import boat_ms as boat


def conv(before, after, size=3, stride=1):
    return nn.Conv2d(before, after, size, stride, "pad", size // 2)


def conv4():
    blocks = [[conv(n, 6), nn.BatchNorm2d(6), nn.ReLU(), nn.MaxPool2d(2, 2)] for n in (1, 6, 6, 6)]
    layers = [layer for block in blocks for layer in block]
    return nn.SequentialCell([*layers, nn.Flatten(), nn.Dense(6, 3)])


class Block(nn.Cell):
    def __init__(self, before, n, stride):
        super().__init__()
        self.conv1, self.bn1 = conv(before, n, 3, stride), nn.BatchNorm2d(n)
        self.conv2, self.bn2 = conv(n, n), nn.BatchNorm2d(n)
        shortcut = [conv(before, n, 1, stride), nn.BatchNorm2d(n)] if stride > 1 else []
        self.down_sample = nn.SequentialCell(shortcut)

    def construct(self, x):
        h = ops.relu(self.bn1(self.conv1(x)))
        return ops.relu(self.down_sample(x) + self.bn2(self.conv2(h)))


def resnet():
    body = [conv(2, 4), nn.BatchNorm2d(4), nn.ReLU(), Block(4, 4, 1), Block(4, 8, 2)]
    return nn.SequentialCell([*body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dense(8, 3)])


class Sequences(nn.Cell):
    def __init__(self, body, width):
        super().__init__()
        self.body, self.head = body, nn.Dense(width, 3)

    def construct(self, x):
        out = self.body(x)
        return self.head((out[0] if isinstance(out, tuple) else out).mean(1))


def transformer():
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
    return Sequences(nn.TransformerEncoder(layer, 2), 8)


def lstm():
    return Sequences(nn.LSTM(5, 6, batch_first=True), 6)


def prepared(model, name):
    named = {key: q for key, q in model.parameters_and_names() if q.requires_grad}
    for key, q in named.items():
        q.set_data(Tensor(inputs.value(key, q.shape)))
    with np.load(Path(__file__).with_name(f"{name}.npz")) as stored:
        reference = dict(stored)
    model.set_train()
    return named, reference, [inputs.batch(name, role) for role in ("train", "val")]


def loss(batch, hyper, model):
    return ops.cross_entropy(model(batch[0]), batch[1])


@pytest.mark.parametrize("make", [conv4, resnet, transformer, lstm])
def test_two_step_maml(make):
    named, reference, batches = prepared(model := make(), make.__name__)
    assert named.keys() == reference.keys()
    stock = nn.SGD(list(named.values()), inputs.RATE)
    inner = boat.InnerOptimizer(model, loss, stock, steps=inputs.STEPS)
    outer = boat.OuterOptimizer(model, loss, nn.SGD(list(named.values()), 0.1), inner)
    for name, grad in zip(named, outer.hypergradient(*batches), strict=True):
        assert relative_error(grad.asnumpy(), reference[name]) < 1e-3, name


@pytest.mark.slow
def test_mindcv_s_resnet18_takes_an_implicit_step():
    model = pytest.importorskip("mindcv.models").resnet18(num_classes=3)
    named, reference, batches = prepared(model, "resnet18")
    for name in named.keys() & reference.keys():  # biases that keep every ReLU off its kink
        named[name].set_data(Tensor(reference[name]))

    def weighted(batch, hyper, model):
        return (hyper.x * ops.cross_entropy(model(batch[0]), batch[1], reduction="none")).mean()

    hyper = Holder(x=np.ones(8))
    # No inner step, which would move ReLUs back to their kinks.
    inner = boat.InnerOptimizer(model, weighted, nn.SGD(list(named.values()), 0.1), steps=0)
    method = boat.CG(inputs.CG_STEPS, 0, damping=float(reference["damping"]))
    outer = boat.OuterOptimizer(hyper, loss, nn.SGD([hyper.x], 1.0), inner, method=method)
    outer.step(*batches)
    assert relative_error(reference["without_hessian"], reference["grad"]) > 0.02
    assert relative_error(1 - flat([hyper.x]), reference["grad"]) < 1e-3
