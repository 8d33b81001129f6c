"""The data and the settings that every implementation shares. It needs only NumPy."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace

import numpy as np

OUTER_RATE = 1e-3
CG_STEPS = 10
NORM_EPSILON = 1e-5
#: The channels and the stride of each residual block.
BLOCKS = ((16, 1), (32, 2), (64, 2))
HEADS = 4
WORDS = 1000


@dataclass(frozen=True)
class Workload:
    """``kind`` names the model.

    "logistic" learns a penalty for each feature, and "sine" and "conv" are MAML over tasks. The
    others learn a weight for each training sample.
    """

    kind: str
    train: tuple[np.ndarray, np.ndarray]
    val: tuple[np.ndarray, np.ndarray]
    #: The inner parameters in MindSpore's order, and the outer ones unless they are the same.
    inner: list[np.ndarray]
    outer: np.ndarray | None
    steps: int
    rate: float
    implicit: bool = False
    #: The inner loss adds this times the squared weights, so that its Hessian is definite.
    penalty: float = 0.0


def _normal(random: np.random.Generator, *shape: int, scale: float = 1.0) -> np.ndarray:
    return random.standard_normal(shape, np.float32) * np.float32(scale)


def _dense(random: np.random.Generator, *widths: int) -> list[np.ndarray]:
    return [
        part
        for n, m in itertools.pairwise(widths)
        for part in (_normal(random, m, n, scale=n**-0.5), _normal(random, m, scale=0.1))
    ]


def _norm(width: int) -> list[np.ndarray]:
    return [np.ones(width, np.float32), np.zeros(width, np.float32)]


def _conv_and_norm(random: np.random.Generator, n: int, m: int, side: int) -> list[np.ndarray]:
    return [_normal(random, m, n, side, side, scale=(side * side * n) ** -0.5), *_norm(m)]


def cleaning(samples: int = 5000, steps: int = 50, hidden: tuple[int, ...] = ()) -> Workload:
    random = np.random.default_rng(0)
    truth = _normal(random, 784, 10)
    inputs = [_normal(random, samples, 784, scale=0.3) for _ in range(2)]
    train, val = ((x, (x @ truth).argmax(1).astype(np.int32)) for x in inputs)
    train[1][::2] = random.integers(0, 10, len(train[1][::2]))
    model = _dense(random, 784, *hidden, 10)
    weights = np.zeros(samples, np.float32)
    return Workload("cleaning", train, val, model, weights, steps, 0.1, penalty=1e-3)


def logistic(steps: int = 100) -> Workload:
    random = np.random.default_rng(0)
    truth = _normal(random, 20, 1)
    inputs = [_normal(random, 500, 20) for _ in range(2)]
    train, val = ((x, (x @ truth + _normal(random, 500, 1) > 0).astype("f")) for x in inputs)
    start, penalties = np.zeros((1, 20), np.float32), np.full(20, -3, np.float32)
    return Workload("logistic", train, val, [start], penalties, steps, 0.1)


def sine(tasks: int = 25) -> Workload:
    random = np.random.default_rng(0)
    amplitude, phase = random.uniform((0.1, 0), (5, np.pi), (tasks, 1, 1, 2)).transpose(3, 0, 1, 2)
    inputs = random.uniform(-5, 5, (2, tasks, 10, 1))
    train, val = ((x.astype("f"), (amplitude * np.sin(x + phase)).astype("f")) for x in inputs)
    return Workload("sine", train, val, _dense(random, 1, 40, 40, 1), None, 1, 0.01)


def conv(tasks: int = 8) -> Workload:
    random = np.random.default_rng(0)
    labels = np.tile(np.arange(5, dtype=np.int32), (tasks, 1))
    train, val = ((_normal(random, tasks, 5, 1, 28, 28), labels) for _ in range(2))
    model = []
    for channels in 1, 32, 32, 32:
        model += _conv_and_norm(random, channels, 32, 3)
    return Workload("conv", train, val, model + _dense(random, 32, 5), None, 1, 0.1)


def _weighted(kind: str, inputs: list[np.ndarray], model: list[np.ndarray], steps: int) -> Workload:
    random = np.random.default_rng(1)
    train, val = ((x, random.integers(0, 10, len(x), np.int32)) for x in inputs)
    return Workload(kind, train, val, model, np.zeros(len(inputs[0]), np.float32), steps, 0.1)


def mlp() -> Workload:
    random = np.random.default_rng(0)
    inputs = [_normal(random, 256, 784) for _ in range(2)]
    return _implicit(_weighted("mlp", inputs, _dense(random, 784, 512, 512, 10), 5), penalty=0.25)


def resnet() -> Workload:
    random = np.random.default_rng(0)
    model, before = _conv_and_norm(random, 3, 16, 3), 16
    for channels, stride in BLOCKS:
        model += _conv_and_norm(random, before, channels, 3)
        model += _conv_and_norm(random, channels, channels, 3)
        model += _conv_and_norm(random, before, channels, 1) if stride > 1 else []
        before = channels
    inputs = [_normal(random, 32, 3, 32, 32) for _ in range(2)]
    return _weighted("resnet", inputs, model + _dense(random, before, 10), 1)


def transformer(width: int = 128, layers: int = 2, length: int = 64) -> Workload:
    random = np.random.default_rng(0)
    model = [_normal(random, WORDS, width)]
    for _ in range(layers):
        model += _dense(random, width, 3 * width) + _dense(random, width, width)
        model += _dense(random, width, 4 * width, width) + _norm(width) + _norm(width)
    inputs = [random.integers(0, WORDS, (16, length), np.int32) for _ in range(2)]
    return _weighted("transformer", inputs, model + _dense(random, width, 10), 2)


def lstm() -> Workload:
    random = np.random.default_rng(0)
    (w, b), (u, c) = (_dense(random, 128, 512) for _ in range(2))
    model = [_normal(random, WORDS, 128), w, u, b, c, *_dense(random, 128, 10)]
    inputs = [random.integers(0, WORDS, (32, 40), np.int32) for _ in range(2)]
    return _weighted("lstm", inputs, model, 2)


def samples(workload: Workload, most: int = 64) -> list[np.ndarray]:
    """A plain batch of its training data, whose tasks, if it has any, are joined."""
    tasks = workload.outer is None
    return [(x.reshape(-1, *x.shape[2:]) if tasks else x)[:most] for x in workload.train]


def _implicit(workload: Workload, **changes: float) -> Workload:
    return replace(workload, implicit=True, **changes)


WORKLOADS = {
    "cleaning-cg": lambda: _implicit(cleaning(steps=20)),
    "cleaning-unroll": cleaning,
    "logistic-unroll": logistic,
    "maml-sine": sine,
    "maml-conv": conv,
    "mlp-cg": mlp,
    "resnet": resnet,
    "transformer": transformer,
    "lstm": lstm,
}

#: Larger forms: what each multiplies by ten, and the workload that it is compared with.
SCALED = {
    "data": ("cleaning-cg", lambda: _implicit(cleaning(50_000, 20))),
    "steps": ("logistic-unroll", lambda: logistic(1000)),
    "tasks": ("maml-conv", lambda: conv(80)),
    "parameters": ("mlp-1m", lambda: _implicit(cleaning(128, 5, (2800, 2800)))),
}

EVERY = WORKLOADS | {name: make for name, (_, make) in SCALED.items()}
EVERY["mlp-1m"] = lambda: _implicit(cleaning(128, 5, (680, 680)))


def in_float64(workload: Workload) -> Workload:
    def wide(arrays):
        return type(arrays)(a.astype(float) if a.dtype.kind == "f" else a for a in arrays)

    parts = {name: wide(getattr(workload, name)) for name in ("train", "val", "inner")}
    return replace(workload, **parts)


EVERY["maml-conv-float64"] = lambda: in_float64(conv())
