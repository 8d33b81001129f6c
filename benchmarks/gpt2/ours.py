"""The step in boat_ms."""

from __future__ import annotations

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor, nn, ops

import boat_ms as boat
from gpt2 import problem
from gpt2.problem import BATCH, HEADS, LAYERS, LENGTH, WIDTH, Case


class Model(nn.Cell):
    def __init__(self, case: Case) -> None:
        super().__init__()
        self.lora, self.table = case.lora, {}
        for name, values, trains in problem.weights(case):
            tensor = Tensor.from_numpy(values)
            if not trains and case.frozen != "float32":
                tensor = tensor.astype(getattr(ms, case.frozen))
            self.table[name] = Parameter(tensor, name, requires_grad=trains)
        self.weights = ms.ParameterTuple(self.table.values())
        self.mask = Tensor(np.triu(np.full((LENGTH, LENGTH), -1e9, np.float32), 1))
        self.layer_norm = ops.LayerNorm(-1, -1, 1e-5)

    def weight(self, name):
        return self.table[name].float()

    def dense(self, x, name):
        return x @ self.weight(f"{name}.weight") + self.weight(f"{name}.bias")

    def norm(self, x, name):
        return self.layer_norm(x, self.weight(f"{name}.scale"), self.weight(f"{name}.bias"))[0]

    def construct(self, ids):
        words = self.weight("words")
        x = ops.gather(words, ids, 0) + self.weight("positions")[:LENGTH]
        x = x.reshape(-1, WIDTH)
        for i in range(LAYERS):
            qkv = self.dense(normed := self.norm(x, f"{i}.norm1"), f"{i}.qkv")
            if self.lora:
                qkv = qkv + normed @ self.weight(f"{i}.down.lora") @ self.weight(f"{i}.up.lora")
            q, k, v = qkv.reshape(BATCH, LENGTH, 3, HEADS, -1).permute(2, 0, 3, 1, 4).unbind()
            seen = ops.softmax(q @ k.swapaxes(2, 3) / 8 + self.mask) @ v
            x = x + self.dense(seen.swapaxes(1, 2).reshape(-1, WIDTH), f"{i}.merge")
            wide = self.dense(self.norm(x, f"{i}.norm2"), f"{i}.widen")
            x = x + self.dense(ops.gelu(wide, "tanh"), f"{i}.narrow")
        return ops.dense(self.norm(x, "norm"), words)


def losses(batch, model):
    each = ops.cross_entropy(model(batch[0]), batch[1].reshape(-1), reduction="none")
    return each.reshape(BATCH, -1).mean(axis=1)


def train_loss(batch, hyper, model):
    return (ops.sigmoid(hyper.scores) * losses(batch, model)).mean()


def val_loss(batch, hyper, model):
    return losses(batch, model).mean()


class Step:
    def __init__(self, case: Case) -> None:
        model, self.hyper, self.batches = Model(case), nn.Cell(), problem.batches()
        self.hyper.scores = Parameter(ops.zeros(BATCH))
        trained, rate = model.trainable_params(), problem.RATES[case.optimizer]
        if case.optimizer == "SGD":
            optimizer = ms.experimental.optim.SGD(trained, rate)
        else:
            options = {"eps": problem.EPSILON, "weight_decay": problem.DECAY}
            optimizer = ms.experimental.optim.AdamW(trained, rate, **options)
        inner = boat.InnerOptimizer(model, train_loss, optimizer, steps=1)
        sgd = nn.SGD(self.hyper.trainable_params(), problem.OUTER_RATE)
        self.outer = boat.OuterOptimizer(self.hyper, val_loss, sgd, inner, method=boat.Unroll())

    def __call__(self) -> list[float]:
        """Take a step, and give the samples' scores."""
        self.outer.step(*self.batches)
        return self.hyper.scores.asnumpy().tolist()
