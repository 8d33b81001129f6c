"""Hessian products and per-sample gradients by `boat_ms.func`."""

from __future__ import annotations

import numpy as np
from mindspore import Tensor, ops

from boat_ms import func, op_utils
from speed.ours import network
from speed.workloads import Workload, samples


class Product:
    def __init__(self, work: Workload) -> None:
        model = network(work)
        op_utils.copy_parameter_from_list(model, work.inner)
        self.model, self.weights = model, model.trainable_params()
        self.args = [Tensor(x) for x in samples(work)]
        self.prepare(work)

    def prepare(self, work: Workload) -> None:
        self.function = func.hvp(lambda x, y: ops.cross_entropy(self.model(x), y), self.weights)
        self.args.insert(0, [Tensor(x) for x in work.inner])

    def step(self) -> None:
        self.results = self.function(*self.args)

    def gradient(self) -> list[np.ndarray]:
        return [x.asnumpy() for x in self.results]


class PerSample(Product):
    def prepare(self, work: Workload) -> None:
        self.model.set_train(False)  # in training, BatchNorm ties the samples together

        def loss(x, y):
            return ops.cross_entropy(self.model(x[None]), y[None])

        self.function = func.vmap(func.grad(loss, None, self.weights))


FORMS = {"hvp": Product, "per-sample": PerSample}
