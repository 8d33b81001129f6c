"""Hessian products and per-sample gradients by `torch.func`, in each form that could be fastest."""

from __future__ import annotations

import numpy as np
import torch
from torch import func
from torch.nn import functional as F

from speed.pytorch import stock_norm, val_loss
from speed.workloads import NORM_EPSILON, Workload, samples


class ForwardOverReverse:
    def __init__(self, work: Workload) -> None:
        self.kind, self.y = work.kind, tuple(map(torch.from_numpy, work.inner))
        data, target = map(torch.from_numpy, samples(work))
        self.batch = data, target.long()

    def slope(self, *y):
        return func.grad(lambda y: val_loss(self.kind, y, *self.batch, stock_norm))(y)

    def step(self) -> None:
        self.results = func.jvp(self.slope, self.y, self.y)[1]

    def gradient(self) -> list[np.ndarray]:
        return [x.numpy() for x in self.results]


class ReverseOverReverse(ForwardOverReverse):
    def step(self) -> None:
        self.results = func.vjp(self.slope, *self.y)[1](self.y)


def stored_norm(data, scale, shift):
    mean, variance = torch.zeros(len(scale)), torch.ones(len(scale))
    return F.batch_norm(data, mean, variance, scale, shift, eps=NORM_EPSILON)


class PerSample(ForwardOverReverse):
    def step(self) -> None:
        def loss(y, data, target):
            return val_loss(self.kind, y, data[None], target[None], stored_norm)

        self.results = func.vmap(func.grad(loss), (None, 0, 0))(self.y, *self.batch)


FORMS = {
    "forward over reverse": ForwardOverReverse,
    "reverse over reverse": ReverseOverReverse,
    "vmap": PerSample,
}
