"""Nested transforms of random programs equal their Taylor coefficients in float64."""

import math
import types

import mindspore as ms
import numpy as np
import pytest
from mindspore import Tensor, ops

from boat_ms import func

SIZE = 3
ON_TENSORS = types.SimpleNamespace(
    **{name: getattr(ops, name) for name in ("tanh", "sin", "cos", "softmax", "softplus", "sqrt")},
    cumsum=ops.cumsum,
)
ON_COMPLEX_ARRAYS = types.SimpleNamespace(
    **{name: getattr(np, name) for name in ("tanh", "sin", "cos", "sqrt", "cumsum")},
    softmax=lambda x: np.exp(x) / np.exp(x).sum(),
    softplus=lambda x: np.log(1 + np.exp(x)),
)
LAYERS = [
    lambda m, x, a: m.tanh(x @ a),
    lambda m, x, a: m.sin(x) * (x @ a),
    lambda m, x, a: m.softmax(x @ a) + x,
    lambda m, x, a: x / (3 + m.cos(x @ a)),
    lambda m, x, a: m.softplus(x)[[2, 0, 0]] * x,
    lambda m, x, a: m.cumsum(x, 0) / m.sqrt(4 + x * x),
]


def along_by_grad(f, v):
    return lambda x: (func.grad(f)(x) * v).sum()


def along_by_jvp(f, v):
    return lambda x: func.jvp(f, x, v)[1]


def along_by_vjp(f, v):
    return lambda x: (func.vjp(f, x)[1](Tensor(2.0))[0] * v).sum() / 2


def along_by_jacrev(f, v):
    return lambda x: (func.jacrev(f)(x) * v).sum()


def along_by_vmap(f, v):
    def slope(x):
        rows = func.vmap(lambda u: (func.value_and_grad(f)(x + 0 * u)[1] * u).sum())
        return rows(ops.stack([v, 2 * v])).sum() / 3

    return slope


def along_by_stock(f, v):
    return lambda x: (ms.grad(f)(x) * v).sum()


WAYS = [along_by_grad, along_by_jvp, along_by_vjp, along_by_jacrev, along_by_vmap, along_by_stock]


def derivative(function, order, radius=0.1, points=32):
    """At zero, by Cauchy's integral formula."""
    circle = np.exp(2j * np.pi * np.arange(points) / points)
    values = [function(radius * z) / z**order for z in circle]
    return np.mean(values).real * math.factorial(order) / radius**order


@pytest.mark.parametrize(
    "seed", [*range(8), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(8, 80))]
)
def test_any_nesting_is_right(seed):
    random, order = np.random.default_rng(seed), 1 + seed % 4
    chosen = [LAYERS[i] for i in random.choice(len(LAYERS), 2)]
    a, (x, v) = random.normal(0, 0.6, (SIZE, SIZE)), random.normal(0, 0.6, (2, SIZE))

    def program(x, a, form):
        for layer in chosen:
            x = layer(form, x, a)
        return (x * x).sum()

    matrix, direction = Tensor(a, ms.float32), Tensor(v, ms.float32)
    f = lambda x: program(x, matrix, ON_TENSORS)  # noqa: E731
    for i in random.choice(len(WAYS), order - 1):
        f = WAYS[i](f, direction)
    got = func.grad(f)(Tensor(x, ms.float32)).asnumpy()
    want = derivative(lambda t: program(x + t * v, a, ON_COMPLEX_ARRAYS), order)
    assert abs(got @ v - want) < 1e-4 * np.abs(got * v).sum()
