"""The workloads through the public interface, with stock layers."""

from __future__ import annotations

import functools

import numpy as np
from mindspore import Parameter, Tensor, nn, ops

import boat_ms as boat
from boat_ms.utils import op_utils
from speed.workloads import BLOCKS, CG_STEPS, HEADS, OUTER_RATE, WORDS, Workload


class Hyper(nn.Cell):
    def __init__(self, values: np.ndarray) -> None:
        super().__init__()
        self.values = Parameter(Tensor(values), name="values")


def cross_entropy(batch, hyper, model):
    return ops.cross_entropy(model(batch[0]), batch[1])


def weighted_cross_entropy(penalty, batch, hyper, model):
    each = ops.cross_entropy(model(batch[0]), batch[1], reduction="none")
    loss = (ops.sigmoid(hyper.values) * each).mean()
    return loss + penalty * op_utils.l2_reg(model.trainable_params()) if penalty else loss


def logistic(batch, hyper, model):
    return ops.binary_cross_entropy_with_logits(model(batch[0]), batch[1])


def penalised_logistic(batch, hyper, model):
    return logistic(batch, hyper, model) + 0.5 * (ops.exp(hyper.values) * model.weight**2).sum()


def squared_error(batch, hyper, model):
    return ops.mse_loss(model(batch[0]), batch[1])


LOSSES = {
    "logistic": (penalised_logistic, logistic),
    "sine": (squared_error, squared_error),
    "conv": (cross_entropy, cross_entropy),
}


def conv_and_norm(n: int, m: int, side: int, stride: int = 1) -> list[nn.Cell]:
    return [nn.Conv2d(n, m, side, stride, "pad", side // 2), nn.BatchNorm2d(m)]


class Residual(nn.Cell):
    def __init__(self, n: int, m: int, stride: int) -> None:
        super().__init__()
        layers = [*conv_and_norm(n, m, 3, stride), nn.ReLU(), *conv_and_norm(m, m, 3)]
        self.inner = nn.SequentialCell(layers)
        self.skip = nn.SequentialCell(conv_and_norm(n, m, 1, stride) if stride > 1 else [])

    def construct(self, data):
        return ops.relu(self.inner(data) + self.skip(data))


class Mean(nn.Cell):
    def __init__(self, *axes: int) -> None:
        super().__init__()
        self.axes = axes

    def construct(self, data):
        return data.mean(self.axes)


class LastState(nn.Cell):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.lstm = nn.LSTM(width, width, batch_first=True)

    def construct(self, data):
        return self.lstm(data)[0][:, -1]


def features(work: Workload, width: int) -> list[nn.Cell]:
    if work.kind == "resnet":
        before = [16, *(channels for channels, _ in BLOCKS)]
        blocks = (Residual(n, *block) for n, block in zip(before, BLOCKS, strict=False))
        return [*conv_and_norm(3, 16, 3), nn.ReLU(), *blocks, Mean(2, 3)]
    if work.kind == "lstm":
        return [nn.Embedding(WORDS, width), LastState(width)]
    layers = (
        nn.TransformerEncoderLayer(width, HEADS, 4 * width, 0.0, batch_first=True)
        for _ in range(len(work.inner) // 12)
    )
    return [nn.Embedding(WORDS, width), *layers, Mean(1)]


def network(work: Workload) -> nn.Cell:
    if work.kind in ("resnet", "transformer", "lstm"):
        width = work.inner[-2].shape[1]
        return nn.SequentialCell([*features(work, width), nn.Dense(width, 10)]).set_train()
    if work.kind == "logistic":
        return nn.Dense(20, 1, has_bias=False)
    layers = []
    if work.kind == "conv":
        for channels in 1, 32, 32, 32:
            layers += [
                nn.Conv2d(channels, 32, 3),
                nn.BatchNorm2d(32),
                nn.ReLU(),
                nn.MaxPool2d(2, 2),
            ]
        return nn.SequentialCell([*layers, nn.Flatten(), nn.Dense(32, 5)]).set_train()
    for weight in work.inner[::2]:
        layers += [nn.Dense(*weight.shape[::-1]), nn.Tanh() if work.kind == "mlp" else nn.ReLU()]
    return nn.SequentialCell(layers[:-1])


class Ours:
    def __init__(self, work: Workload, **options) -> None:
        model = network(work)
        op_utils.copy_parameter_from_list(model, work.inner)
        hyper = model if work.outer is None else Hyper(work.outer)
        weighted = functools.partial(weighted_cross_entropy, work.penalty), cross_entropy
        train_loss, val_loss = LOSSES.get(work.kind, weighted)
        sgd = nn.SGD(model.trainable_params(), work.rate)
        inner = boat.InnerOptimizer(model, train_loss, sgd, steps=work.steps, **options)
        method = boat.CG(steps=CG_STEPS, tol=0) if work.implicit else boat.Unroll()
        adam = nn.Adam(hyper.trainable_params(), OUTER_RATE)
        self.outer = boat.OuterOptimizer(hyper, val_loss, adam, inner, method=method)
        self.batches = [tuple(map(Tensor.from_numpy, batch)) for batch in (work.train, work.val)]
        if work.outer is None:
            self.batches = [boat.Tasks.stacked(batch) for batch in self.batches]

    def step(self) -> float:
        return self.outer.step(*self.batches).outer_loss

    def gradient(self) -> list[np.ndarray]:
        return [grad.asnumpy() for grad in self.outer.grads]


FORMS = {"boat_ms": Ours}
