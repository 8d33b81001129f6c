"""The workloads in JAX, with the whole outer step under one ``jit``."""

from __future__ import annotations

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from speed.workloads import BLOCKS, CG_STEPS, HEADS, NORM_EPSILON, OUTER_RATE, Workload


def norm(data, scale, shift, axes):
    data = data - data.mean(axes, keepdims=True)
    return data * jax.lax.rsqrt((data**2).mean(axes, keepdims=True) + NORM_EPSILON) * scale + shift


def conv_and_norm(data, weight, scale, shift, stride=1):
    layout, padding = ("NHWC", "OIHW", "NHWC"), [(weight.shape[2] // 2,) * 2] * 2
    data = jax.lax.conv_general_dilated(data, weight, (stride,) * 2, padding, None, None, layout)
    return norm(data, scale, shift, (0, 1, 2))


def resnet(y, data):
    triples = zip(*[iter(y)] * 3, strict=False)
    data = jax.nn.relu(conv_and_norm(data.transpose(0, 2, 3, 1), *next(triples)))
    for _, stride in BLOCKS:
        inner = jax.nn.relu(conv_and_norm(data, *next(triples), stride))
        inner = conv_and_norm(inner, *next(triples))
        skip = conv_and_norm(data, *next(triples), stride) if stride > 1 else data
        data = jax.nn.relu(inner + skip)
    return data.mean((1, 2))


def transformer(y, tokens):
    data = y[0][tokens]
    for i in range(1, len(y) - 2, 12):
        w = y[i : i + 12]
        heads = (data @ w[0].T + w[1]).reshape(*tokens.shape, 3, HEADS, -1)
        q, k, v = heads.transpose(2, 0, 3, 1, 4)
        mixed = jax.nn.softmax(q * q.shape[-1] ** -0.5 @ k.swapaxes(2, 3)) @ v
        mixed = mixed.swapaxes(1, 2).reshape(data.shape)
        data = norm(data + mixed @ w[2].T + w[3], w[8], w[9], -1)
        data = norm(data + jax.nn.relu(data @ w[4].T + w[5]) @ w[6].T + w[7], w[10], w[11], -1)
    return data.mean(1)


def lstm(y, tokens):
    def step(state, given):
        i, f, g, o = jnp.split(given + state[0] @ y[2].T, 4, 1)
        cell = jax.nn.sigmoid(f) * state[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
        return (jax.nn.sigmoid(o) * jnp.tanh(cell), cell), None

    zeros = jnp.zeros((len(tokens), y[2].shape[1]))
    return jax.lax.scan(step, (zeros, zeros), y[0][tokens.T] @ y[1].T + (y[3] + y[4]))[0][0]


FEATURES = {"resnet": resnet, "transformer": transformer, "lstm": lstm}


def block(data, weight, scale, shift):
    data = conv_and_norm(data, weight, scale, shift)
    n, half, channels = data.shape[0], data.shape[1] // 2, data.shape[3]
    data = jax.nn.relu(data)[:, : 2 * half, : 2 * half]
    return data.reshape(n, half, 2, half, 2, channels).max((2, 4))


def forward(kind, y, data):
    if kind == "logistic":
        return data @ y[0].T
    if kind == "conv":
        data = data.transpose(0, 2, 3, 1)
        for i in range(0, 12, 3):
            data = block(data, *y[i : i + 3])
        data, y = data.reshape(len(data), -1), y[12:]
    if kind in FEATURES:
        data, y = FEATURES[kind](y, data), y[-2:]
    for i in range(0, len(y) - 2, 2):
        data = (jnp.tanh if kind == "mlp" else jax.nn.relu)(data @ y[i].T + y[i + 1])
    return data @ y[-2].T + y[-1]


def sample_losses(kind, y, data, target):
    output = forward(kind, y, data)
    if kind == "logistic":
        return jax.nn.softplus(output) - output * target
    if kind == "sine":
        return (output - target) ** 2
    return -(jax.nn.log_softmax(output) * jax.nn.one_hot(target, output.shape[1])).sum(1)


def train_loss(work, batch, x, y):
    each = sample_losses(work.kind, y, *batch)
    if work.outer is None:
        return each.mean()
    if work.kind == "logistic":
        return each.mean() + 0.5 * (jnp.exp(x[0]) * y[0] ** 2).sum()
    loss = (jax.nn.sigmoid(x[0]) * each).mean()
    return loss + work.penalty * sum((p**2).sum() for p in y) if work.penalty else loss


def conjugate_gradients(hessian, b):
    """Written out, as ``jax.scipy``'s returns zeros at this size under jit in jaxlib 0.10.2."""
    r, unravel = ravel_pytree(b)

    def step(_, state):
        v, r, direction, squared = state
        product = ravel_pytree(hessian(unravel(direction)))[0]
        length = squared / (direction * product).sum()
        r = r - length * product
        now = (r * r).sum()
        return v + length * direction, r, r + now / squared * direction, now

    return unravel(jax.lax.fori_loop(0, CG_STEPS, step, (0 * r, r, r, (r * r).sum()))[0])


def hypergradient(work, x, y, train, val):
    """((outer loss, next y), gradient)."""

    def slope(x, y, batch=train):
        return jax.grad(functools.partial(train_loss, work, batch, x))(y)

    def solve(x, y, batch=train):
        def step(y, _):
            return [p - work.rate * g for p, g in zip(y, slope(x, y, batch), strict=True)], None

        return step(y, None)[0] if work.steps == 1 else jax.lax.scan(step, y, length=work.steps)[0]

    def judge(y, batch=val):
        return sample_losses(work.kind, y, *batch).mean()

    def unrolled(x):
        if work.outer is None:
            return jax.vmap(lambda a, b: judge(solve(x, x, a), b))(train, val).mean(), y
        end = solve(x, y)
        return judge(end), end

    if not work.implicit:
        return jax.value_and_grad(unrolled, has_aux=True)(x)
    y = solve(x, y)
    loss, b = jax.value_and_grad(judge)(y)
    hessian = jax.linearize(functools.partial(slope, x), y)[1]
    v = conjugate_gradients(hessian, b)
    return (loss, y), [-g for g in jax.vjp(lambda x: slope(x, y), x)[1](v)[0]]


def outer_step(work, state, train, val):
    x, y, means, squares, count = state
    (loss, y), grads = hypergradient(work, x, y, train, val)
    means = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, means, grads)
    squares = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, squares, grads)
    rate = OUTER_RATE * jnp.sqrt(1 - 0.999**count) / (1 - 0.9**count)
    x = jax.tree.map(lambda p, m, v: p - rate * m / (jnp.sqrt(v) + 1e-8), x, means, squares)
    return (x, y, means, squares, count + 1), loss, grads


class Jitted:
    def __init__(self, work: Workload) -> None:
        x = work.inner if work.outer is None else [work.outer]
        zeros = [np.zeros_like(p) for p in x]
        self.state = jax.device_put((x, work.inner, zeros, zeros, np.float32(1)))
        self.batches = jax.device_put((work.train, work.val))
        self.run = jax.jit(functools.partial(outer_step, work))

    def step(self) -> float:
        self.state, loss, self.grads = jax.block_until_ready(self.run(self.state, *self.batches))
        return float(loss)

    def gradient(self) -> list[np.ndarray]:
        return [np.asarray(grad) for grad in self.grads]


FORMS = {"JAX": Jitted}
