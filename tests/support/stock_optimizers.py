"""Every kind and option of stock optimizer that has a rule, on three small parameters."""

import mindspore as ms
import numpy as np
from mindspore import nn
from mindspore.experimental import optim

# `nn` exempts a name with "gamma" from weight decay unless there are groups.
# The weight is long enough for both a kernel's vectorised blocks and its remainder.
SHAPES = {"weight": (5, 7), "norm.gamma": (3,), "bias": (2,)}
RATES = [0.1, 0.05, 0.2, 0.01, 0.07, 0.03, 0.1, 0.02]


def parameters():
    rng = np.random.default_rng(0)
    return [
        ms.Parameter(ms.Tensor(rng.normal(size=shape), ms.float32), name=name)
        for name, shape in SHAPES.items()
    ]


def grouped(p, first=(), second=(), order=False):
    groups = [{"params": [p[2], p[1]], **dict(first)}, {"params": [p[0]], **dict(second)}]
    return groups + [{"order_params": p}] * order


def flat(arrays):
    return np.concatenate([np.ravel(array) for array in arrays]).astype(np.float32)


class Ramp(nn.Cell):
    def construct(self, step):
        return 0.05 * step.astype(ms.float32)


def gradients(optimizer, step):
    """Gradients of very different sizes, to show where epsilon sits, that shrink, for AMSGrad."""
    rng = np.random.default_rng(step)
    sizes = [np.resize([1, 1e-4, 3, 0, 1e-2], p.shape) for p in optimizer.parameters]
    return [(size * rng.normal(size=size.shape) / 2**step).astype(np.float32) for size in sizes]


def step_stock(optimizer, grads):
    optimizer(tuple(ms.Tensor(g) for g in grads))
    return flat(p.asnumpy() for p in optimizer.parameters)


CASES = {
    "sgd": lambda p: nn.SGD(p, 0.1),
    "sgd-dampened": lambda p: nn.SGD(p, 0.1, 0.9, 0.3, weight_decay=0.1, loss_scale=4.0),
    "sgd-dampening-alone": lambda p: nn.SGD(p, 0.1, dampening=0.3),
    "sgd-nesterov": lambda p: nn.SGD(p, RATES, 0.8, nesterov=True),
    "sgd-groups": lambda p: nn.SGD(
        grouped(p, {"lr": 0.3}, {"weight_decay": 0.2}, order=True), 0.1, 0.5, weight_decay=0.05
    ),
    "sgd-schedules": lambda p: nn.SGD(
        grouped(p, {"lr": RATES}), nn.ExponentialDecayLR(0.1, 0.5, 2)
    ),
    "momentum": lambda p: nn.Momentum(p, RATES, 0.9, weight_decay=Ramp(), loss_scale=2.0),
    "momentum-nesterov": lambda p: nn.Momentum(
        grouped(p, {"lr": RATES}, {"weight_decay": Ramp()}), 0.1, 0.9, use_nesterov=True
    ),
    "adam": lambda p: nn.Adam(p, 0.1),
    "adam-lazy": lambda p: nn.Adam(p, 0.1, use_lazy=True),
    "adam-nesterov": lambda p: nn.Adam(
        p, nn.CosineDecayLR(0.01, 0.1, 4), 0.8, 0.9, 1e-3, use_nesterov=True, weight_decay=0.1
    ),
    "adam-amsgrad": lambda p: nn.Adam(p, 0.1, 0.8, 0.5, 1e-3, use_amsgrad=True, loss_scale=8.0),
    "adam-both": lambda p: nn.Adam(p, 0.1, 0.8, 0.5, use_amsgrad=True, use_nesterov=True),
    "adamw": lambda p: nn.AdamWeightDecay(p, 0.02, weight_decay=0.3),
    "adamw-groups": lambda p: nn.AdamWeightDecay(
        grouped(p, {"weight_decay": Ramp()}, {"lr": 0.03}, order=True), RATES, 0.8, 0.9, 1e-3
    ),
    "rmsprop": lambda p: nn.RMSProp(p, 0.1),
    "rmsprop-momentum": lambda p: nn.RMSProp(p, RATES, 0.3, 0.7, 0.1, weight_decay=0.1),
    "rmsprop-centered": lambda p: nn.RMSProp(p, RATES, 0.5, 0.7, 0.01, centered=True),
    "adagrad": lambda p: nn.Adagrad(p, 0.0, 0.1),
    "adagrad-fixed": lambda p: nn.Adagrad(p, 0.5, 0.1, False, loss_scale=2.0, weight_decay=0.1),
    "x-sgd": lambda p: optim.SGD(p, 0.1, 0.9, 0.2, 0.1, maximize=True),
    "x-sgd-groups": lambda p: optim.SGD(
        grouped(p, {"momentum": 0.0, "dampening": 0.5}, {"nesterov": True, "lr": 0.2}), 0.1, 0.9
    ),
    "x-sgd-some-nesterov": lambda p: optim.SGD(grouped(p, {"nesterov": True}), 0.1, 0.9),
    "x-adam": lambda p: optim.Adam(
        grouped(p, {"betas": (0.5, 0.9), "maximize": True}, {"weight_decay": 0.1}), 0.1, eps=1e-3
    ),
    "x-adam-amsgrad": lambda p: optim.Adam(p, 0.1, (0.8, 0.5), amsgrad=True),
    "x-adamw": lambda p: optim.AdamW(p, 0.1, eps=1e-3, weight_decay=0.2, maximize=True),
    "x-adamw-amsgrad": lambda p: optim.AdamW(p, 0.1, (0.8, 0.5), amsgrad=True),
    "x-rmsprop": lambda p: optim.RMSprop(p, 0.01, eps=1e-3, weight_decay=0.1, maximize=True),
    "x-rmsprop-groups": lambda p: optim.RMSprop(
        grouped(p, {"centered": True}, {"momentum": 0.8}), 0.05, 0.7
    ),
    "x-adagrad": lambda p: optim.Adagrad(p, 0.1, eps=1e-4),
    "x-adagrad-annealed": lambda p: optim.Adagrad(p, 0.1, 0.3, 0.1, 0.2, maximize=True),
}
