"""Tasks with few samples get no copy of a large matrix, and their results stay the same."""

import numpy as np
import pytest
from mindspore import Tensor, nn, ops
from support.problems import flat, relative_error

import boat_ms as boat
from boat_ms._engine.frontend.batch import to_tensor
from boat_ms._engine.ir import primitives as p
from boat_ms._engine.ir import vmap
from boat_ms._engine.ir.graph import ordered
from boat_ms._engine.transforms import lazy
from boat_ms._engine.transforms.space import cut, join

TASKS, INPUTS, WIDTH = 4, 160, 128
COPIES = TASKS * WIDTH * WIDTH


@pytest.fixture
def largest(programs):
    """Gives the size of the largest value in the graphs planned from now on."""
    return lambda: max(node.size for each in programs for node in ordered(each.outputs))


def expression(m, seed, shared, u, v, s, t, row, own, common):
    """Random sums of thin products, through flat vectors or not, and products with them."""
    rng = np.random.default_rng(seed)

    def pick(*options):
        return options[rng.integers(len(options))]

    def vector(matrix):
        return m.join(row, matrix, row * row)

    pool = [shared, m.matmul(m.transpose(u, (1, 0)), v), m.matmul(m.transpose(s, (1, 0)), t)]
    for _ in range(5):
        a, b, scale = pick(*pool), pool[-1], pick(own, common, -1.5, own * common)
        if (kind := rng.integers(6)) < 3:
            pool.append(
                m.middle(pick(lambda x, y: x + y, lambda x, y: x - y)(*map(vector, (a, b))))
            )
        if kind in (2, 3):
            pool.append(m.middle(vector(a) - scale * vector(b)))
        if kind == 4:
            pool.append(m.transpose(b, (1, 0)) * scale + a)
        if kind == 5:  # neither of these keeps the factors as they are
            pool.append(
                a
                + pick(b * shared, m.reshape(m.transpose(m.reshape(b, (64, 256)), (1, 0)), b.shape))
            )
    last = pool[-1]
    return [m.matmul(v, last), m.matmul(last, row), m.task_mean(vector(last))]


class Graphs:
    join, matmul, transpose, reshape = map(staticmethod, (join, p.matmul, p.transpose, p.reshape))
    task_mean = staticmethod(vmap.task_mean)

    @staticmethod
    def middle(vector):
        return cut(vector, shapes=[(WIDTH,), (WIDTH, WIDTH), (WIDTH,)])[1]


class Arrays:
    matmul, transpose, reshape = map(staticmethod, (np.matmul, np.transpose, np.reshape))
    task_mean = staticmethod(lambda x: x)
    join = staticmethod(lambda *parts: np.concatenate([part.ravel() for part in parts]))
    middle = staticmethod(lambda vector: vector[WIDTH:-WIDTH].reshape(WIDTH, WIDTH))


def on_nodes(*args, seed):
    return expression(Graphs, seed, *args)


@pytest.mark.parametrize("seed", range(30))
def test_random_sums_of_thin_products_are_numpy_s(seed):
    rng = np.random.default_rng(seed)
    shared = rng.normal(size=(WIDTH, WIDTH))
    own = [rng.normal(size=(TASKS, *shape)) for shape in [*[(3, WIDTH)] * 4, (WIDTH,), ()]]
    with lazy.session(compiled=False):
        stacked = [lazy.per_task(to_tensor(x)) for x in own]
        found = lazy.apply(on_nodes, shared, *stacked, 0.3, seed=seed)
    each = [expression(Arrays, seed, shared, *task, 0.3) for task in zip(*own, strict=True)]
    left, right, vectors = map(np.stack, zip(*each, strict=True))
    for ours, theirs in zip(found, (left, right, vectors.mean(axis=0)), strict=True):
        np.testing.assert_allclose(ours.numpy(), theirs, atol=1e-5 * np.abs(theirs).max())


def batches(seed, shape=(INPUTS,)):
    rng = np.random.default_rng(seed)
    sizes = (TASKS, 2, *shape), (TASKS, 2, 3)
    return [rng.normal(size=size).astype(np.float32) for size in sizes]


def loss(batch, hyper, model):
    return ops.mse_loss(model(batch[0]), batch[1])


def seeded(*layers):
    model, rng = nn.SequentialCell(*layers), np.random.default_rng(0)
    for q in model.trainable_params():
        ops.assign(q, Tensor(rng.normal(0, 0.08, q.shape).astype(np.float32)))
    return model


def network():
    dense = nn.Dense(INPUTS, WIDTH), nn.Dense(WIDTH, WIDTH), nn.Dense(WIDTH, 3)
    return seeded(dense[0], nn.Tanh(), dense[1], nn.Tanh(), dense[2])


def learner(model, optimizer, method, steps=2, **options):
    inner = boat.InnerOptimizer(model, loss, optimizer, steps=steps, check=False, **options)
    outer = nn.SGD(model.trainable_params(), 0.1)
    return boat.OuterOptimizer(model, loss, outer, inner, method=method)


def adapted_loss(weights, support, query):
    """The query loss after two steps with momentum and decay, written out in NumPy."""

    def forward(w, x):
        first = np.tanh(x @ w[0].T + w[1])
        second = np.tanh(first @ w[2].T + w[3])
        return first, second, second @ w[4].T + w[5]

    velocity, (x, y) = [0] * 6, support
    for _ in range(2):
        first, second, out = forward(weights, x)
        d3 = 2 * (out - y) / y.size
        d2 = d3 @ weights[4] * (1 - second**2)
        d1 = d2 @ weights[2] * (1 - first**2)
        grads = [g for d, h in ((d1, x), (d2, first), (d3, second)) for g in (d.T @ h, d.sum(0))]
        velocity = [0.5 * m + g + 0.1 * w for m, g, w in zip(velocity, grads, weights, strict=True)]
        weights = [w - 0.05 * m for w, m in zip(weights, velocity, strict=True)]
    return ((forward(weights, query[0])[2] - query[1]) ** 2).mean()


def test_maml_forms_no_matrix_for_a_task_and_gives_the_true_gradient(largest):
    model, support, query = network(), batches(1), batches(2)
    sgd = nn.SGD(model.trainable_params(), 0.05, momentum=0.5, weight_decay=0.1)
    tasks = [boat.Tasks.stacked(tuple(data)) for data in (support, query)]
    grads = learner(model, sgd, boat.Unroll()).hypergradient(*tasks)
    assert largest() < COPIES

    weights = [q.asnumpy().astype(complex) for q in model.trainable_params()]
    pairs = list(zip(zip(*support, strict=True), zip(*query, strict=True), strict=True))
    for i, grad in enumerate(g.asnumpy() for g in grads):
        for direction in np.random.default_rng(i).normal(size=(2, *grad.shape)):
            # The complex step: a derivative without cancellation.
            moved = [*weights[:i], weights[i] + 1e-20j * direction, *weights[i + 1 :]]
            slope = np.mean([adapted_loss(moved, *pair).imag for pair in pairs]) * 1e20
            assert abs((grad * direction).sum() - slope) < 1e-4 * np.linalg.norm(grad)


def sgd(model):
    return nn.SGD(model.trainable_params(), 0.05)


def grouped(model):
    parameters = model.trainable_params()
    groups = [{"params": parameters[:2], "lr": 0.02}, {"params": parameters[2:]}]
    return nn.SGD(groups, 0.05)


def adam(model):
    return nn.Adam(model.trainable_params(), 0.01, eps=0.1)


def convolutional():
    convolution = nn.Conv2d(16, WIDTH, 3, pad_mode="valid")
    return seeded(convolution, nn.Tanh(), nn.Flatten(), nn.Dense(4 * WIDTH, 3))


# The network, the shape of a sample, the optimizer, the method, and whether no copy is left.
CASES = {
    "first order": (network, (INPUTS,), sgd, boat.FirstOrder(), True),
    "reptile": (network, (INPUTS,), sgd, boat.Reptile(), True),
    "groups": (network, (INPUTS,), grouped, boat.Unroll(), True),
    "convolution": (convolutional, (16, 4, 4), sgd, boat.Unroll(), True),
    "adam": (network, (INPUTS,), adam, boat.Unroll(), False),
}


@pytest.mark.parametrize("case", CASES)
def test_tasks_together_give_the_mean_of_each_alone(case, largest, monkeypatch):
    build, shape, optimizer, method, spared = CASES[case]
    monkeypatch.setenv("BOAT_MS_FUSE", "0")
    model, support, query = build(), batches(1, shape), batches(2, shape)
    outer = learner(model, optimizer(model), method)
    together = outer.hypergradient(*(boat.Tasks.stacked(tuple(x)) for x in (support, query)))
    assert (largest() < COPIES) == spared
    pairs = zip(zip(*support, strict=True), zip(*query, strict=True), strict=True)
    alone = np.mean([flat(outer.hypergradient(*pair)) for pair in pairs], axis=0)
    assert relative_error(flat(together), alone) < 1e-4
