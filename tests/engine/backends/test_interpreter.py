"""The NumPy interpreter, against float64 closed forms and MindSpore's kernels."""

import tracemalloc

import numpy as np
import pytest
from support.graphs import assert_close, derivatives, seeds
from support.random_graphs import LARGE, SMALL, Expression
from support.windows import window_case

from boat_ms._engine.backends import Executable, as_numpy
from boat_ms._engine.backends.interpreter import shifts
from boat_ms._engine.backends.interpreter.backend import Interpreter
from boat_ms._engine.backends.interpreter.elementwise import IN_PLACE
from boat_ms._engine.backends.native.backend import Native
from boat_ms._engine.ir import autodiff, passes, scan
from boat_ms._engine.ir import primitives as p
from boat_ms._engine.ir.graph import INDEX, Program, placeholder
from boat_ms._engine.ir.primitives import elementwise
from boat_ms.errors import BoatValueError


def run(inputs, outputs, values, backend=None, limit=None):
    executable = Executable(Program(tuple(inputs), tuple(outputs)), backend or Interpreter())
    return [as_numpy(result) for result in executable.run(values, limit)]


def test_every_elementwise_operation_has_a_kernel():
    assert {op.name for op in elementwise.KERNELS} - {"Cast"} <= set(IN_PLACE)


@pytest.mark.parametrize("seed", seeds(40, 300))
def test_mindspore_s_kernels_one_by_one_give_the_same(seed):
    e = Expression(7000 + seed, SMALL if seed % 4 else LARGE, 6 if seed % 4 else 3)
    inputs, values, outputs = derivatives(e)
    before = [value.copy() for value in values]
    ours, theirs = run(inputs, outputs, values), run(inputs, outputs, values, Native(False))
    for node, a, b in zip(outputs, ours, theirs, strict=True):
        assert (a.shape, a.dtype, a.flags.c_contiguous) == (*node.kind, True)
        assert_close(a, b, e.story)
    assert all(map(np.array_equal, values, before))


@pytest.mark.parametrize("seed", seeds(20, 200))
def test_float64_has_its_digits(seed):
    e = Expression(8000 + seed, SMALL, 5)
    values = [x.astype(float) if x.dtype.kind == "f" else x for x in e.sample()]
    (single,), (double,) = (run(e.inputs, [e.output], values, Interpreter(w)) for w in (0, 1))
    assert (single.dtype, double.dtype) == (np.float32, np.float64)
    # The graph's constants are rounded to float32.
    np.testing.assert_allclose(double, e(values), rtol=1e-6, atol=1e-6, err_msg=str(e.story))


@pytest.mark.parametrize("seed", seeds(40, 400))
def test_windows_equal_their_decompositions(seed):
    inputs, outputs, values = window_case(seed, large=seed % 8 == 0)
    theirs = run(inputs, passes.decomposed(outputs), values, Interpreter(float64=True))
    for a, b in zip(run(inputs, outputs, values), theirs, strict=True):
        assert_close(a, b)


@pytest.mark.parametrize("seed", seeds(12, 100))
def test_narrow_convolutions_without_im2col_equal_their_decompositions(seed):
    random, rank = np.random.default_rng(seed), 1 + seed % 3
    kernel = np.r_[random.integers(1, 3, rank - 1), random.integers(2, 5)]
    dilation = np.r_[random.integers(1, 3, rank - 1), 1]
    before, after = random.integers(0, kernel, (2, rank))
    size, groups = random.integers(16, 20, rank), random.integers(1, 3)
    out = size + before + after - (kernel - 1) * dilation
    window = p.Window.of(size, out, kernel, [1] * rank, dilation, before)
    assert shifts.suits(window, 3, 2)
    x, w = placeholder("x", (2, 3 * groups, *size)), placeholder("w", (2 * groups, 3, *kernel))
    y = p.convolve(x, w, window, groups)
    outputs = [y, *autodiff.gradient(p.sin(y / 4), [x, w])]
    values = [random.standard_normal(node.shape, "f") for node in (x, w)]
    theirs = run([x, w], passes.decomposed(outputs), values, Interpreter(float64=True))
    for a, b in zip(run([x, w], outputs, values), theirs, strict=True):
        assert_close(a, b)


@pytest.mark.parametrize("axes", [(2, 3, 4), (0, 3), (0, 2, 4), (1,)])
def test_statistics_of_groups_of_channels_that_lie_last(axes):
    x = placeholder("x", (3, 24, 24, 5, 4))
    value = np.random.default_rng(0).standard_normal(x.shape, "f")
    turned, expected = p.transpose(x, (0, 3, 4, 1, 2)), value.astype(float).transpose(0, 3, 4, 1, 2)
    (found,) = run([x], [turned * p.total(turned * turned, axes)], [value])
    assert_close(found, expected * (expected**2).sum(axes, keepdims=True))


def test_results_outlive_the_runs_that_reuse_memory():
    x = placeholder("x", (300, 300))
    program = Program((x,), (p.matmul(x + 1, x), p.transpose(p.exp(x), (1, 0))))
    executable = Executable(program, Interpreter())
    results = [executable.run([np.full(x.shape, i, "f")]) for i in range(5)]
    for i, (product, power) in enumerate(results):
        assert_close(product, 300 * i * (i + 1))
        assert_close(power, np.exp(i))


def test_float64_keeps_what_float32_loses():
    x = placeholder("x", (3,))
    outputs = [(p.cast(p.cast(x, "float16"), "float32") + 1e4) - 1e4]
    (found,) = run([x], outputs, [np.full(3, 1e-6)], Interpreter(float64=True))
    np.testing.assert_allclose(found, 1e-6, rtol=1e-5)


def test_memory_is_reused_only_when_no_view_of_it_is_left():
    x, value = placeholder("x", (80, 80)), np.random.default_rng(0).random((80, 80), "f")
    y, z = x + 1, x + 2
    turned, head = p.transpose(y, (1, 0)), p.narrow(z, 0, 0, 1)
    found = run([x], [p.exp(y) * turned, p.sin(z) + head, head], [value])
    assert_close(found[0], np.exp(value + 1) * (value + 1).T)
    assert_close(found[1], np.sin(value + 2) + value[:1] + 2)
    assert_close(found[2], value[:1] + 2)


def test_a_chain_needs_the_memory_of_one_link():
    x = y = placeholder("x", (1 << 18,))
    for _ in range(20):
        y = p.tanh(y) + 1
    value = np.ones(x.shape, "f")
    tracemalloc.start()
    run([x], [y], [value])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.5 * value.nbytes


@pytest.mark.parametrize("bad", [-1, 3])
def test_an_index_out_of_range_is_an_error(bad):
    x, index = placeholder("x", (3,)), placeholder("index", (3,), INDEX)
    for node in p.take(x, index, 0), p.scatter(x, index, 0, 3):
        with pytest.raises(BoatValueError, match="out of range"):
            run([x, index], [node], [np.ones(3, "f"), np.array([0, bad, 1], INDEX)])


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("limit", [None, 2])
def test_a_loop_and_its_limit(limit, reverse):
    x, value = placeholder("x", (4, 5000)), np.random.default_rng(0).random((4, 5000), "f")

    def step(k, total, last):
        return [2 * total + scan.row(x, k), scan.row(x, k)], [total + last]

    last, rows = scan.scan(step, [p.full((5000,), 0)] * 2, 4, reverse=reverse)
    outputs, before = [last[0], last[1] + 1, *rows], value.copy()
    theirs = run([x], outputs, [value], Native(False), limit)
    for a, b in zip(run([x], outputs, [value], None, limit), theirs, strict=True):
        assert_close(a, b)
    np.testing.assert_array_equal(value, before)
