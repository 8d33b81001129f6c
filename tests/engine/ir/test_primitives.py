"""The primitives, their derivatives and the generated code, against float64 NumPy."""

import numpy as np
import pytest
from mindspore import Tensor
from support.graphs import assert_close, derivatives, execute, run, seeds
from support.random_graphs import BINARY, EMPTY, LARGE, SMALL, SMOOTH, Expression

from boat_ms._engine import backends
from boat_ms._engine.backends import Executable
from boat_ms._engine.ir import autodiff, passes, vmap
from boat_ms._engine.ir import primitives as p
from boat_ms._engine.ir.graph import INDEX, Program, placeholder
from boat_ms.errors import BoatValueError

TASKS = 3


def check_against_numpy(e, compiled=False):
    inputs, values, outputs = derivatives(e)
    value, *found = run(inputs, outputs, values, compiled)
    point, (weight, *u) = values[: len(e.inputs)], values[len(e.inputs) :]
    floats = [i for i, node in enumerate(e.inputs) if node.is_float]

    def at(step):
        moved = list(point)
        for i, direction in zip(floats, u, strict=True):
            moved[i] = point[i].astype(float) + step * direction.astype(float)
        return moved

    def slope(args, i, v):
        args[i] = args[i] + 1e-30j * v
        return (weight * np.sin(e(args))).sum().imag / 1e-30

    assert_close(value, e(at(0)), e.story)
    for i, gradient, product in zip(floats, found, found[len(floats) :], strict=False):
        v = e.random.standard_normal(point[i].shape)
        curvature = (slope(at(1e-8), i, v) - slope(at(-1e-8), i, v)) / 2e-8
        for ours, theirs in (gradient, slope(at(0), i, v)), (product, curvature):
            # Each entry of a saturated tanh's derivative is all rounding, hence the last term.
            allowed = 2e-4 * (np.linalg.norm(ours) + 0.1) + 1e-6 * ours.size**0.5
            assert abs((ours * v).sum() - theirs) <= allowed, e.story


def check_tasks_against_a_loop(e, compiled=False):
    inputs, values, outputs = derivatives(e)
    plain = passes.decomposed(outputs)
    varied = e.some(inputs) or inputs[:1]
    stacked = {n: placeholder(("tasks", n.params), (TASKS, *n.shape), n.dtype) for n in varied}
    tasks = []
    for task in range(TASKS):
        drawn = [*e.sample(), *(value * (1 + task) for value in values[len(e.inputs) :])]
        rows = zip(inputs, drawn, values, strict=True)
        tasks.append([np.asarray(a if n in stacked else b, n.dtype) for n, a, b in rows])
    columns = zip(inputs, zip(*tasks, strict=True), strict=True)
    together = execute(
        [stacked.get(node, node) for node in inputs],
        vmap.batched(outputs, stacked),
        [np.stack(column) if node in stacked else column[0] for node, column in columns],
        compiled,
    )
    for task, args in enumerate(tasks):
        for ours, theirs in zip(together, execute(inputs, plain, args), strict=True):
            assert_close(ours[task] if ours.ndim > theirs.ndim else ours, theirs, e.story)


@pytest.mark.parametrize("seed", seeds(60, 500))
def test_small_graphs(seed):
    check_against_numpy(Expression(seed, SMALL, 6))


@pytest.mark.parametrize("seed", seeds(30, 100))
def test_graphs_with_empty_axes(seed):
    check_against_numpy(Expression(1000 + seed, EMPTY, 4))
    check_tasks_against_a_loop(Expression(1000 + seed, EMPTY, 4))


@pytest.mark.parametrize("seed", seeds(16, 120))
def test_large_graphs(seed):
    check_against_numpy(Expression(2000 + seed, LARGE, 3))


@pytest.mark.parametrize("seed", seeds(24, 200))
def test_a_task_axis_equals_a_loop(seed):
    check_tasks_against_a_loop(Expression(3000 + seed, SMALL if seed % 6 else LARGE, 4))


@pytest.mark.parametrize("seed", seeds(6, 50))
def test_compiled_graphs(seed):
    check = check_against_numpy if seed % 4 else check_tasks_against_a_loop
    check(Expression(4000 + seed, SMALL if seed % 3 else LARGE, 5), compiled=True)


@pytest.mark.parametrize("name", [*SMOOTH, *BINARY])
def test_every_elementwise_rule(name):
    e = Expression(0, [(3, 4)], 0)
    others = [e.new((4,))] if name in BINARY else []
    e.output = e.step(*(SMOOTH | BINARY)[name], e.output, *others)
    check_against_numpy(e)


@pytest.mark.parametrize("shape", LARGE)
def test_sums_over_every_choice_of_axes(shape):
    x, value = placeholder("x", shape), np.random.default_rng(0).standard_normal(shape, "f")
    choices = [tuple(np.flatnonzero(mask).tolist()) for mask in np.ndindex(*[2] * len(shape))]
    found = run([x], [p.total(x, axes) for axes in choices], [value])
    for axes, ours in zip(choices, found, strict=True):
        assert_close(ours, value.astype(float).sum(axes, keepdims=True), axes)


@pytest.mark.parametrize("compiled", [False, True])
def test_results_own_their_memory(compiled):
    x, given = placeholder("x", (4,)), Tensor(np.arange(4, dtype="f"))
    outputs = (x, p.reshape(x, (2, 2)), x + 1, x + 1, p.full((4,), 7))
    executable = Executable(Program((x,), outputs), backends.default(compiled))
    results = executable([given])
    expected = [result.asnumpy().copy() for result in results]
    for spoiled, result in enumerate(results):
        result.asnumpy()[...] = -1
        for later, value in list(zip(results, expected, strict=True))[spoiled + 1 :]:
            np.testing.assert_array_equal(later.asnumpy(), value)
    for again, value in zip(executable([given]), expected, strict=True):
        np.testing.assert_array_equal(again.asnumpy(), value)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_copied_result_keeps_nan_and_infinity(compiled):
    x, value = placeholder("x", (4,)), np.array([np.nan, np.inf, -np.inf, 1], "f")
    np.testing.assert_array_equal(run([x], [x], [value], compiled)[0], value)


@pytest.mark.parametrize("compiled", [False, True])
def test_an_index_out_of_range_is_an_error(compiled):
    x, index = placeholder("x", (3,)), placeholder("index", (2,), INDEX)
    values = [np.ones(3, "f"), np.array([0, 3], INDEX)]
    with pytest.raises(BoatValueError, match="out of range"):
        run([x, index], [p.take(x, index, 0)], values, compiled)


def test_a_pinned_graph_stays_on_its_branches():
    x, moved = placeholder("x", (2,)), placeholder("moved", (2,))
    kinked = [p.relu(x), p.absolute(x), p.maximum(x, 0), p.largest(x), p.where(x > 0, x, 2 * x)]
    values = [np.array([1, -1], "f"), np.array([-3, 5], "f")]
    found = run([x, moved], autodiff.pinned(kinked, {x: moved}), values)
    assert [a.tolist() for a in found] == [[-3, 0], [-3, -5], [-3, 0], [-3], [-3, 10]]
