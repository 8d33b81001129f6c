"""Random expressions, each written once in the engine's primitives and once in NumPy.

The NumPy side takes complex numbers and branches on their real part, so a complex step gives its
first derivative exactly, and a tiny central difference of that gives its second.
"""

import math

import numpy as np
from scipy.special import erf

from boat_ms._engine.ir import primitives as p
from boat_ms._engine.ir.graph import INDEX, placeholder

SMALL = [(), (1,), (5,), (3, 4), (1, 4), (3, 1), (2, 3, 4), (4, 1, 3), (2, 2, 3, 2), (2, 1, 4, 3)]
EMPTY = [(0,), (0, 3), (3, 0), (2, 0, 3)]
# On both sides of where sums become matrix products, and of where constants are spread on the host.
LARGE = [(8191,), (8192,), (127, 64), (128, 64), (2, 64, 64), (130, 7, 9), (128, 8, 8), (3, 22000)]

SMOOTH = {
    "exp": (lambda x: p.exp(p.tanh(x)), lambda x: np.exp(np.tanh(x))),
    "expm1": (lambda x: p.expm1(p.tanh(x)), lambda x: np.exp(np.tanh(x)) - 1),
    "log": (lambda x: p.log(x * x + 0.5), lambda x: np.log(x * x + 0.5)),
    "log1p": (lambda x: p.log1p(x * x), lambda x: np.log(1 + x * x)),
    "sqrt": (lambda x: p.sqrt(x * x + 1), lambda x: np.sqrt(x * x + 1)),
    "safe_sqrt": (lambda x: p.safe_sqrt(x * x + 1), lambda x: np.sqrt(x * x + 1)),
    "sin": (p.sin, np.sin),
    "cos": (p.cos, np.cos),
    "asin": (lambda x: p.asin(0.8 * p.tanh(x)), lambda x: np.arcsin(0.8 * np.tanh(x))),
    "acos": (lambda x: p.acos(0.8 * p.tanh(x)), lambda x: np.arccos(0.8 * np.tanh(x))),
    "atan": (p.atan, np.arctan),
    "tanh": (p.tanh, np.tanh),
    "sigmoid": (p.sigmoid, lambda x: 1 / (1 + np.exp(-x))),
    "softplus": (p.softplus, lambda x: np.log(1 + np.exp(x))),
    "erf": (p.erf, erf),
    "cube": (lambda x: p.tanh(x) ** 3, lambda x: np.tanh(x) ** 3),
    "power": (lambda x: (x * x + 1) ** -0.7, lambda x: (x * x + 1) ** -0.7),
    "scale": (lambda x: 1 - -2 * (x / 4), lambda x: 1 + x / 2),
    "negate": (lambda x: -x, lambda x: -x),
    "relu": (p.relu, lambda x: x * (x.real > 0)),
    "abs": (p.absolute, lambda x: x * np.sign(x.real)),
}
BINARY = {
    "add": (p.add, np.add),
    "sub": (p.sub, np.subtract),
    "mul": (p.mul, np.multiply),
    "div": (lambda a, b: a / (b * b + 1),) * 2,
    "pow": (lambda a, b: (a * a + 1) ** p.tanh(b), lambda a, b: (a * a + 1) ** np.tanh(b)),
    "maximum": (p.maximum, lambda a, b: np.where(a.real > b.real, a, b)),
    "minimum": (p.minimum, lambda a, b: np.where(a.real < b.real, a, b)),
    "where": (lambda a, b: p.where(a > 0.1, b, a), lambda a, b: np.where(a.real > 0.1, b, a)),
    "gate": (p.gate, lambda a, b: a * (b.real > 0)),
}


class Expression:
    """``output`` is a node over ``inputs``; calling the object is the same function in NumPy."""

    def __init__(self, seed, shapes, steps):
        self.random = np.random.default_rng(seed)
        self.inputs, self.story, self._limits, self._steps = [], [], {}, []
        self.output = self.new(self.pick(shapes))
        self._made = [self.output]
        while len(self.story) < steps:
            move = self.pick(MOVES)
            if (made := move(self, self.output)) is not None:
                self.story.append(f"{move.__name__} -> {made.shape}")
                self.output = made
                self._made.append(made)

    def pick(self, options):
        options = list(options)
        return options[self.random.integers(len(options))]

    def some(self, options):
        return [option for option in options if self.random.random() < 0.5]

    def new(self, shape, below=None):
        """A new input: of floats, or of indices ``below`` a limit."""
        node = placeholder(len(self.inputs), shape, INDEX if below else "float32")
        self.inputs.append(node)
        self._limits[node] = below
        return node

    def step(self, ours, theirs, *args):
        node = ours(*args)
        self._steps.append((node, theirs, args))
        return node

    def operand(self, shape):
        """An earlier result, a constant, or an input that may lie otherwise in memory."""
        earlier = [node for node in self._made if node.shape == tuple(shape)]
        kind = self.random.integers(5)
        if kind < 2 and earlier:
            return self.pick(earlier)
        if kind == 2:
            value = self.random.standard_normal(shape).astype("f")
            return self.step(lambda: p.constant(value), lambda: value.astype(float))
        order = self.random.permutation(len(shape)).tolist()
        source = self.new([shape[axis] for axis in np.argsort(order)])
        return self.step(lambda x: p.transpose(x, order), lambda x: x.transpose(order), source)

    def index(self, shape, below):
        if self.random.random() < 0.5:
            return self.new(shape, below)
        value = self.random.integers(0, below, shape)
        return self.step(lambda: p.constant(value, INDEX), lambda: value)

    def sample(self):
        return [
            np.asarray(self.random.integers(0, below, node.shape), INDEX)
            if (below := self._limits[node])
            else np.asarray(self.random.standard_normal(node.shape), "f")
            for node in self.inputs
        ]

    def __call__(self, args):
        values = dict(zip(self.inputs, args, strict=True))
        for node, function, given in self._steps:
            values[node] = np.asarray(function(*(values[arg] for arg in given)))
            assert values[node].shape == node.shape, self.story
        return values[self.output]


def unary(e, x):
    return e.step(*e.pick(SMOOTH.values()), x)


def binary(e, x):
    shape = [n if e.random.random() < 0.7 else 1 for n in x.shape]
    pair = [x, e.operand(shape[e.pick([0, 0, 1]) :])]
    return e.step(*e.pick(BINARY.values()), *pair[:: e.pick([1, -1])])


def reshape(e, x):
    shape, rest = [], x.size
    for _ in range(e.random.integers(4)):
        shape.append(e.pick(n for n in range(1, 9) if rest % n == 0))
        rest //= shape[-1]
    shape.insert(e.random.integers(len(shape) + 1), rest)
    return e.step(lambda x: p.reshape(x, shape), lambda x: x.reshape(shape), x)


def transpose(e, x):
    order = e.random.permutation(x.ndim).tolist()
    return e.step(lambda x: p.transpose(x, order), lambda x: x.transpose(order), x)


def broadcast(e, x):
    shape = [e.pick([1, 2, 3]) if n == 1 else n for n in (*[1] * (x.ndim < 4), *x.shape)]
    if math.prod(shape) < 10**5:
        return e.step(lambda x: p.broadcast(x, shape), lambda x: np.broadcast_to(x, shape), x)


def narrow(e, x):
    if x.ndim:
        axis = e.pick(range(x.ndim))
        start = e.pick(range(x.shape[axis] // 2 + 1))
        stop = e.pick(range(min(start + 1, x.shape[axis]), x.shape[axis] + 1))
        at = (*[slice(None)] * axis, slice(start, stop))
        return e.step(lambda x: p.narrow(x, axis, start, stop), lambda x: x[at], x)


def concat(e, x):
    if x.ndim and x.size < 10**4:
        axis = e.pick(range(x.ndim))
        sizes = [e.pick([0, 1, 2, x.shape[axis]]) for _ in range(2)]
        parts = [e.operand([*x.shape[:axis], n, *x.shape[axis + 1 :]]) for n in sizes]
        parts.insert(e.pick(range(3)), x)
        return e.step(lambda *a: p.concat(a, axis), lambda *a: np.concatenate(a, axis), *parts)


def pad(e, x):
    if x.ndim:
        axis, ends, fill = e.pick(range(x.ndim)), (e.pick([0, 2]), 1), e.pick([0, 0.5])
        widths = [ends if a == axis else (0, 0) for a in range(x.ndim)]
        return e.step(
            lambda x: p.pad(x, axis, *ends, fill),
            lambda x: np.pad(x, widths, constant_values=fill),
            x,
        )


def total(e, x):
    axes, keep = tuple(e.some(range(x.ndim))), e.pick([True, False])
    scale = 1 / max(1, math.prod(x.shape[axis] for axis in axes))
    return e.step(
        lambda x: p.total(x, axes, keep) * scale, lambda x: x.sum(axes, keepdims=keep) * scale, x
    )


def largest(e, x):
    axes = tuple(e.some(range(x.ndim)))
    if x.size:  # NumPy orders complex numbers by their real part first
        return e.step(lambda x: p.largest(x, axes), lambda x: x.max(axes, keepdims=True), x)


def cumsum(e, x):
    if x.ndim and max(x.shape) < 200:
        axis, reverse = e.pick(range(x.ndim)), e.pick([True, False])
        flip = (lambda x: np.flip(x, axis)) if reverse else (lambda x: x)
        return e.step(
            lambda x: p.cumsum(x, axis, reverse) / 4, lambda x: flip(flip(x).cumsum(axis)) / 4, x
        )


def softmax(e, x):
    if x.ndim and x.size:
        axis = e.pick(range(x.ndim))

        def logs(x):
            return x - np.log(np.exp(x).sum(axis, keepdims=True)) if x.shape[axis] > 1 else 0 * x

        if e.pick([True, False]):
            return e.step(lambda x: p.log_softmax(x, axis), logs, x)
        return e.step(lambda x: p.softmax(x, axis), lambda x: np.exp(logs(x)), x)


def sort(e, x):
    if x.ndim and 0 < x.size < 200:
        axis = e.pick(range(x.ndim))
        return e.step(
            lambda x: p.take_along(x, p.argsort(x, axis), axis), lambda x: np.sort(x, axis), x
        )


def contract(e, x):
    sizes = dict(zip("abcdefgh", x.shape, strict=False))
    left = list(sizes)
    sizes |= {label: e.pick([1, 2, 3]) for label in e.some("yz")}
    right = e.random.permutation([*e.some(left), *list(sizes)[x.ndim :]]).tolist()
    out = e.random.permutation([k for k in sizes if e.random.random() < 0.7][:4]).tolist()
    if math.prod(sizes.values()) > 10**5:
        return None
    scale = max(1, math.prod(n for k, n in sizes.items() if k not in out)) ** -0.75
    pair = [(x, left), (e.operand([sizes[k] for k in right]), right)][:: e.pick([1, -1])]
    (a, left), (b, right) = pair
    formula = f"{''.join(left)},{''.join(right)}->{''.join(out)}"
    return e.step(
        lambda a, b: p.contract(a, b, left, right, out) * scale,
        lambda a, b: np.einsum(formula, a, b) * scale,
        a,
        b,
    )


def take(e, x):
    if 0 < x.ndim < 5 and x.shape[axis := e.pick(range(x.ndim))] and x.size < 2 * 10**4:
        index = e.index(e.pick([(), (1,), (4,), (2, 3)]), x.shape[axis])
        return e.step(lambda x, i: p.take(x, i, axis), lambda x, i: x.take(i, axis), x, index)


def scatter(e, x):
    if x.ndim and x.size < 2 * 10**4 and x.shape[axis := e.pick(range(x.ndim))] < 200:
        size = e.pick([1, 3, 7])
        scale = 1 / max(1, x.shape[axis])

        def theirs(x, index):
            return np.moveaxis(np.tensordot(x, np.eye(size)[index], (axis, 0)), -1, axis) * scale

        index = e.index([x.shape[axis]], size)
        return e.step(lambda x, i: p.scatter(x, i, axis, size) * scale, theirs, x, index)


def windows(e, x):
    """A convolution or a max pooling, with strides, dilation, groups and padding."""
    if x.ndim not in (3, 4) or not 0 < x.size < 2 * 10**4:
        return None
    size, pooling = x.shape[2:], e.pick([True, False])
    kernel, stride = ([e.pick(range(1, most)) for _ in size] for most in (4, 3))
    dilation = [1 if pooling else e.pick([1, 2]) for _ in size]
    before = [e.pick(range(k // 2 + 1)) for k in kernel]
    axes = list(zip(size, kernel, stride, dilation, before, strict=True))
    out = [(n + 2 * b - d * (k - 1) - 1) // s + 1 for n, k, s, d, b in axes]
    if min(out) < 1:
        return None
    window = p.Window.of(size, out, kernel, stride, dilation, before)

    def taps(x, fill):
        x = np.pad(x, [(0, 0), (0, 0), *((b, b) for b in before)], constant_values=fill)
        found = []
        for tap in np.ndindex(*kernel):
            walk = zip(tap, out, stride, dilation, strict=True)
            found.append(
                x[(..., *(slice(t * d, t * d + (n - 1) * s + 1, s) for t, n, s, d in walk))]
            )
        return np.stack(found, 2)

    if pooling and e.pick([True, False]):
        return e.step(lambda x: p.max_pool(x, window)[0], lambda x: taps(x, -1e9).max(2), x)
    if pooling:
        return e.step(lambda x: p.sum_pool(x, window) / 3, lambda x: taps(x, 0).sum(2) / 3, x)
    groups = e.pick(g for g in (1, 2, 3) if x.shape[1] % g == 0)
    each, scale = e.pick([1, 2]), (x.shape[1] * math.prod(kernel)) ** -0.5

    def theirs(x, weight):
        columns = taps(x, 0).reshape(len(x), groups, -1, math.prod(out))
        result = np.einsum("ngcp,goc->ngop", columns, weight.reshape(groups, each, -1))
        return result.reshape(len(x), -1, *out) * scale

    weight = e.operand([groups * each, x.shape[1] // groups, *kernel])
    return e.step(lambda x, w: p.convolve(x, w, window, groups) * scale, theirs, x, weight)


def normalize(e, x):
    if not x.size:
        return None
    axes, centre = tuple(e.some(range(x.ndim))), e.pick([True, False])

    def theirs(x):
        x = x - centre * x.mean(axes, keepdims=True)
        return x / np.sqrt((x * x).mean(axes, keepdims=True) + 0.1)

    return e.step(lambda x: p.normalize(x, axes, 0.1, centre), theirs, x)


def attention(e, q):
    if q.ndim < 2 or not 0 < q.size < 2000:
        return None
    k, v = e.operand([3, q.shape[-1]]), e.operand([*q.shape[:-2], 3, 2])
    scale = q.shape[-1] ** -0.5

    def theirs(q, k, v, bias):
        weights = np.exp(scale * q @ k.T + bias)
        return weights / weights.sum(-1, keepdims=True) @ v

    return e.step(lambda *x: p.attention(*x, scale), theirs, q, k, v, e.operand([q.shape[-2], 3]))


MOVES = [unary, binary, binary, reshape, transpose, transpose, broadcast, narrow, concat, pad]
MOVES += [total, largest, cumsum, softmax, sort, contract, contract, take, scatter]
MOVES += [windows, windows, windows, normalize, attention]
