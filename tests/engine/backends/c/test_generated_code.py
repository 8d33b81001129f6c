"""Generated C, against the NumPy interpreter and closed forms."""

import math
import shutil

import numpy as np
import pytest
from mindspore import Tensor
from support.graphs import assert_close, derivatives, execute, seeds
from support.random_graphs import BINARY, EMPTY, LARGE, SMALL, SMOOTH, Expression

from boat_ms._engine import backends
from boat_ms._engine.backends import Executable
from boat_ms._engine.backends.c import operations
from boat_ms._engine.backends.c.backend import C
from boat_ms._engine.ir import autodiff, passes, scan
from boat_ms._engine.ir import primitives as p
from boat_ms._engine.ir.graph import INDEX, Program, placeholder, rewrite
from boat_ms._engine.ir.primitives import elementwise
from boat_ms._engine.ir.primitives.windows import Window
from boat_ms.errors import BoatValueError


@pytest.fixture(autouse=True)
def c():
    if not shutil.which("cc"):
        pytest.skip("there is no C compiler")
    backend = backends.default()
    assert isinstance(backend, C)
    return backend


def normal(nodes):
    random = np.random.default_rng(0)
    return [np.asarray(random.standard_normal(x.shape), x.dtype) for x in nodes]


def compare(inputs, values, outputs, story="", limit=None):
    program, before = Program(tuple(inputs), tuple(outputs)), [x.copy() for x in values]
    ours, theirs = (Executable(program, backends.default(x)).run(values, limit) for x in (1, 0))
    for node, a, b in zip(outputs, ours, theirs, strict=True):
        assert (a.shape, a.dtype) == node.kind
        assert_close(a.astype(float), b.astype(float), story)
    assert all(map(np.array_equal, values, before))


def test_every_elementwise_operation_has_code():
    assert {op.name for op in elementwise.KERNELS} <= operations.NAMES


@pytest.mark.parametrize("seed", seeds(12, 400))
def test_random_graphs_and_their_derivatives(seed):
    e = Expression(5000 + seed, SMALL + EMPTY[:2] if seed % 4 else LARGE, 7 if seed % 4 else 4)
    compare(*derivatives(e), e.story)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_every_operation_on_floats(dtype):
    x, y = inputs = placeholder("x", (5, 19), dtype), placeholder("y", (19,), dtype)
    outputs = [rule[0](x) for rule in SMOOTH.values()] + [rule[0](x, y) for rule in BINARY.values()]
    outputs += [p.sign(x), p.floor(9 * x), ~(x > y) | (x <= 0), p.cast(3 * x, INDEX)]
    outputs += [p.cast(p.relu(x), bool), p.floor_div(x, y), p.argmax(x, 0), p.sin(1e5 * y)]
    compare(inputs, normal(inputs), outputs)


@pytest.mark.parametrize("dtype", ["int32", "int64", "uint8"])
def test_integers_are_exact(dtype):
    edges = np.iinfo(dtype)
    values = np.array([edges.min, edges.max, edges.max - 1, -7, -1, 0, 1, 2, 5, 70]).astype(dtype)
    x, y = inputs = placeholder("x", (10, 1), dtype), placeholder("y", (10,), dtype)
    outputs = [x + y, x - y, x * y, x >> y, x ^ y, x & y, x > y, p.floor_div(x, y), p.sign(x)]
    outputs += [p.power(x, y & 7), p.total(x * y, 0), p.largest(p.minimum(x, y), 1)]
    pair = (execute(inputs, outputs, [values[:, None], values], flag) for flag in (True, False))
    for ours, theirs in zip(*pair, strict=True):
        np.testing.assert_array_equal(ours, theirs)


def test_every_half_precision_number_converts_as_in_numpy():
    every = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    x, y = inputs = placeholder("x", every.shape, "float16"), placeholder("y", every.shape)
    with np.errstate(all="ignore"):
        between = (every.astype("f") + np.roll(every, 1).astype("f")) / 2
        exact = [every.astype("f"), between.astype("e"), every * every * np.float16(3)]
    outputs = [p.cast(x, "float32"), p.cast(y, "float16"), x * x * 3]
    for ours, theirs in zip(execute(inputs, outputs, [every, between], True), exact, strict=True):
        np.testing.assert_array_equal(ours, theirs)


PRODUCTS = [(1, 7, 1), (9, 5, 1), (1, 5, 9), (3, 4, 5), (13, 9, 17), (5, 3, 70), (10, 2100, 45)]
PRODUCTS += [(128, 90, 99), (7, 600, 1100), (530, 33, 10), (250, 1030, 530)]


@pytest.mark.parametrize(("wide", "dtype"), ["ff", "fe", "dd"])
def test_every_form_of_product(wide, dtype):
    inputs, outputs = [], []
    for m, k, n in PRODUCTS:
        for flip_a, flip_b in np.ndindex(2, 2):
            a = placeholder(len(inputs), (2, k, m) if flip_a else (2, m, k), wide)
            b = placeholder(len(inputs) + 1, (2, n, k) if flip_b else (2, k, n), dtype)
            inputs += [a, b]
            outputs.append(p.matmul(a, p.cast(b, wide), flip_a, flip_b))
    compare(inputs, normal(inputs), outputs)


#: Groups, channels and outputs in each; then the size, kernel, stride, dilation and padding.
WINDOWS = [
    (1, 3, 20, (9, 8), (3, 3), (1, 1), (1, 1), (1, 1)),
    (2, 17, 5, (11, 7), (3, 2), (2, 3), (1, 1), (1, 0)),
    (18, 1, 1, (9, 9), (3, 3), (2, 2), (1, 1), (1, 1)),
    (5, 1, 1, (40,), (31,), (2,), (1,), (7,)),
    (1, 4, 6, (7, 9, 4), (1, 3, 2), (2, 2, 1), (1, 2, 3), (0, 1, 1)),
]


def windowed(groups, channels, outputs, size, kernel, stride, dilation, before):
    """Inputs, and a convolution and a max pooling of them with their gradients."""
    axes = zip(size, kernel, stride, dilation, before, strict=True)
    out = [(n + 2 * b - d * (k - 1) - 1) // s + 1 for n, k, s, d, b in axes]
    window = Window.of(size, out, kernel, stride, dilation, before)
    x = placeholder("x", (3, groups * channels, *size))
    w = placeholder("w", (groups * outputs, channels, *kernel))
    y, (pooled, positions) = p.convolve(x, w, window, groups), p.max_pool(x, window)
    slopes = autodiff.gradient(p.total(y * y) + p.total(pooled * pooled), [x, w])
    return (x, w), (y, pooled, positions, *slopes)


@pytest.mark.parametrize("case", WINDOWS)
def test_convolution_and_pooling(case):
    inputs, outputs = windowed(*case)
    compare(inputs, normal(inputs), outputs)


def test_weights_in_half_precision_are_never_widened_whole(c):
    x, w = placeholder("x", (8, 512), "float16"), placeholder("w", (512, 512), "float16")
    there_and_back = p.matmul(p.matmul(x, w, transpose_b=True), w)
    assert c.compile(Program((x, w), (there_and_back,))).plan.arena < w.size


def test_a_chain_and_its_sum_are_one_kernel_that_stores_nothing_between(c):
    x, y = inputs = placeholder("x", (40, 50)), placeholder("y", (50,))
    shared = p.tanh(x * y + 1)
    plan = c.compile(Program(inputs, (p.exp(shared) * x, p.total(shared * shared, 1)))).plan
    assert (len(plan.kernels), plan.arena) == (1, 0)


def test_layers_of_any_number_and_size_share_kernels_and_memory(c):
    def network(depth, width):
        x = y = placeholder("x", (256, width))
        weights = [placeholder(i, (width, width)) for i in range(depth)]
        for weight in weights:
            y = p.tanh(p.matmul(y, weight) * 0.3)
        return c.compile(Program((x, *weights), (y,))).plan

    shallow, deep = network(2, 24), network(30, 100)
    assert shallow.kernels == deep.kernels
    assert deep.arena < 2.1 * 256 * 100 * 4


def test_a_carry_is_updated_in_place(c):
    x = placeholder("x", (100, 100))
    (y,), _ = scan.scan(lambda _, y: ([y - 0.1 * p.tanh(y)], []), [x], 5)
    assert c.compile(Program((x,), passes.pruned([y]))).plan.arena == 0


def test_a_strided_view_is_read_in_its_own_order(c):
    x = placeholder("x", (3, 2))
    view = Tensor(np.arange(6, dtype="f").reshape(2, 3)).T
    (doubled,) = Executable(Program((x,), (x * 2,)), c)([view])
    assert doubled.asnumpy().tolist() == [[0, 6], [2, 8], [4, 10]]


def test_a_nan_is_never_lost_and_long_sums_stay_exact():
    x, long = placeholder("x", (33,)), placeholder("long", (3_000_000,))
    outputs = [p.relu(x), p.maximum(x, 0), p.minimum(0, x), p.exp(x), p.log(x), p.erf(x)]
    outputs += [p.sign(x), p.total(x), p.largest(x)]
    values = [np.where(np.arange(33) == 20, np.nan, 1).astype("f"), np.full(long.shape, 0.1, "f")]
    sums = [p.total(long), p.total(p.reshape(long, (-1, 20)), 0) * 20]
    results = execute([x, long], [*outputs, *sums], values, True)
    assert [np.isnan(result).sum() for result in results[:-2]] == [1] * len(outputs)
    np.testing.assert_allclose(np.concatenate(results[-2:], None), 3e5, rtol=3e-6)


@pytest.mark.parametrize("bad", [-1, 3])
def test_a_graph_runs_again_after_a_bad_index(bad, c):
    x, index = placeholder("x", (3,)), placeholder("index", (3,), INDEX)
    values = np.float32([1, 2, 3])
    for node, exact in (p.take(x, index, 0), [3, 1, 1]), (p.scatter(x, index, 0, 3), [5, 0, 1]):
        executable = Executable(Program((x, index), (node,)), c)
        with pytest.raises(BoatValueError, match="out of range"):
            executable.run([values, np.int32([0, bad, 1])])
        assert executable.run([values, np.int32([2, 0, 0])])[0].tolist() == exact


def test_a_value_returned_many_times_has_memory_of_its_own_each_time(c):
    x, given = placeholder("x", (3,)), np.float32([1, 2, 3])
    results = Executable(Program((x,), (*[x * p.total(x)] * 4, *[x] * 3)), c).run([given])
    assert [r.tolist() for r in results] == [[6, 12, 18]] * 4 + [[1, 2, 3]] * 3
    assert len({array.ctypes.data for array in (*results, given)}) == 8


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("limit", [None, 2])
def test_nested_loops_with_carries_that_swap_turn_and_share(limit, reverse):
    x, w = inputs = placeholder("x", (4, 70, 70)), placeholder("w", (70, 70))

    def step(k, a, b, c, d):
        (inner,), (sums,) = scan.scan(
            lambda _, z: ([p.tanh(p.matmul(z, w) / 8 + a)], [p.total(z)]), [b], 3
        )
        turned = p.transpose(c, (1, 0)) + scan.row(x, k)
        return [b, a + inner, turned, turned], [a * d, p.cumsum(sums, 0), turned]

    last, rows = scan.scan(step, [w, w * 2, w, p.zeros_like(w)], 4, reverse=reverse)
    compare(inputs, normal(inputs), [*last, *rows], limit=limit)


def test_a_loop_ends_when_it_is_done_and_its_code_is_as_long_for_any_length(c):
    x = placeholder("x", (2,))

    def doubling(length):
        def step(_, y, done, count):
            y = p.where(done, y, 2 * y)
            return [y, y > 100, count + 1], []

        start = [x, p.full((2,), False, bool), p.full((), 0, INDEX)]
        return c.compile(Program((x,), passes.pruned(scan.scan(step, start, length, until=1)[0])))

    y, _, count = doubling(1000)([np.float32([1, 30])], None)
    assert (y.tolist(), count) == ([128, 120], 7)
    assert len(doubling(1000).plan.code) == len(doubling(2).plan.code)


@pytest.mark.parametrize("seed", seeds(6, 300))
def test_random_contractions_of_strided_operands(seed):
    random = np.random.default_rng(seed)
    groups = ["bB"[: random.integers(3)], *(x[: random.integers(1, 3)] for x in ("mM", "nN", "kK"))]
    sizes = {k: random.choice([2, 3, 10, 16, 33, 130, 290]) for k in "".join(groups)}
    while math.prod(sizes.values()) > 2e7:
        sizes[random.choice(list(sizes))] = random.integers(2, 6)
    left, right, out = (
        random.permutation([k for i in chosen for k in groups[i]]).tolist()
        for chosen in ((0, 1, 3), (0, 2, 3), (0, 1, 2))
    )
    wider = [sizes[k] + 1 for k in left]
    a, b = inputs = (
        placeholder("a", wider),
        placeholder("b", [sizes[k] for k in right], "fe"[seed % 2]),
    )
    for axis, k in enumerate(left):
        a = p.narrow(a, axis, 1, sizes[k] + 1)
    compare(inputs, normal(inputs), [p.contract(a, b, left, right, out)], (sizes, left, right, out))


@pytest.mark.parametrize("seed", seeds(4, 200))
def test_random_loops_and_their_gradients(seed):
    e = Expression(9000 + seed, SMALL if seed % 3 else LARGE, 4)
    floats = [x for x in e.inputs if x.is_float]

    def step(_, *carry):
        (y,) = rewrite([e.output], dict(zip(floats, carry, strict=True)))
        slopes = autodiff.vjp(
            lambda *xs: Program(tuple(floats), (e.output,))(*xs), carry, [p.sin(y)]
        )
        return [x - 0.1 * p.tanh(g) for x, g in zip(carry, slopes, strict=True)], [y]

    last, (rows,) = scan.scan(step, floats, 2 + 3 * (seed % 2), reverse=seed % 4 == 0)
    slopes = autodiff.gradient(p.mean(rows * rows), floats)
    compare(e.inputs, e.sample(), [*last, rows, *slopes], e.story)
