"""The kernels that are chosen for accelerators, run on the CPU."""

import mindspore as ms
import numpy as np
import pytest
from mindspore import Tensor, nn, ops
from support.graphs import assert_close, derivatives, execute, seeds
from support.problems import Holder, flat, relative_error
from support.random_graphs import SMALL, Expression
from support.windows import window_case

import boat_ms as boat
from boat_ms._engine.backends import Executable, Interpreter, Native
from boat_ms._engine.ir import primitives as p
from boat_ms._engine.ir import scan
from boat_ms._engine.ir.graph import INDEX, Program, placeholder
from boat_ms._mindspore import capture
from boat_ms.errors import BoatValueError

both_ways = pytest.mark.parametrize("compiled", [False, True])


def compare(seed, inputs, outputs, values):
    exact = execute(inputs, outputs, values, Interpreter(float64=True))
    if seed % 2:
        found = execute(inputs, outputs, values, Native(seed % 12 == 1, device="GPU"))
    else:
        with boat.supply_kernels():  # for the two that only Ascend has
            found = execute(inputs, outputs, values, Native(False, device="Ascend"))
    for ours, theirs in zip(found, exact, strict=True):
        assert_close(ours, theirs)


@pytest.mark.parametrize("seed", seeds(20, 200))
def test_windows(seed):
    compare(seed, *window_case(seed))


@pytest.mark.parametrize("seed", seeds(20, 200))
def test_random_graphs(seed):
    inputs, values, outputs = derivatives(Expression(9000 + seed, SMALL, 6))
    compare(seed, inputs, outputs, values)


def test_products_of_integers_are_exact():
    x, value = (
        placeholder("x", (2, 3, 3), INDEX),
        np.arange(18, dtype=INDEX).reshape(2, 3, 3) + 9001,
    )
    (found,) = execute([x], [p.matmul(x, x)], [value], Native(False, device="GPU"))
    np.testing.assert_array_equal(found, value @ value)


def test_pooling_over_nan_stays_within_its_windows():
    x, window = placeholder("x", (1, 2, 4)), p.Window.of([4], [2], [2], [2], [1], [0])
    value = np.array([[[np.nan, np.nan, 1, 2], [3, 0, -np.inf, -np.inf]]], "f")
    (found,) = execute([x], p.max_pool(x, window)[:1], [value], Native(False, device="GPU"))
    np.testing.assert_array_equal(found, [[[np.nan, 2], [3, -np.inf]]])


@both_ways
@pytest.mark.parametrize("bad", [-1, 3])
def test_a_bad_index_in_any_iteration_is_an_error_and_the_next_run_works(compiled, bad):
    """The CPU's Gather takes -1 or raises by itself, so an error here is the backend's own."""
    x, index = placeholder("x", (3,)), placeholder("index", (4, 2), INDEX)

    def step(k, total):
        return [total + p.scatter(p.take(x, scan.row(index, k), 0), scan.row(index, k), 0, 3)], []

    program = Program((x, index), tuple(scan.scan(step, [p.zeros_like(x)], 4)[0]))
    run, good = Executable(program, Native(compiled, device="GPU")), np.ones((4, 2), INDEX)
    with pytest.raises(BoatValueError, match="out of range"):
        run([np.ones(3, "f"), np.where(np.arange(4)[:, None] == 1, bad, good).astype(INDEX)])
    assert run([np.ones(3, "f"), good])[0].tolist() == [0, 8, 0]


@both_ways
def test_no_result_is_a_view_of_an_argument(compiled):
    x, given = placeholder("x", (2, 3)), Tensor(np.ones((2, 3), "f")) * 1
    outputs = x, p.transpose(x, (1, 0)), p.narrow(x, 0, 1, 2), p.broadcast(x, (2, 2, 3))
    results = Executable(Program((x,), outputs), Native(compiled, device="GPU"))([given])
    given.asnumpy()[...] = 0
    assert all(result.asnumpy().all() for result in results)


def test_compiling_a_loop_does_not_depend_on_its_length():
    def calls(length):
        x, written = placeholder("x", (3,)), []

        class Counting(Native):
            def written(self, program):
                written.append(result := super().written(program))
                return result

        last = scan.scan(lambda k, y: ([p.sin(y) * x], []), [x], length)[0]
        Executable(Program((x,), tuple(last)), Counting(device="GPU"))
        return sum(len(writer.instructions) for writer, _ in written)

    assert calls(3) == calls(3000) > 0


def learner(method):
    ms.set_seed(0)
    layers = [nn.Conv2d(2, 4, 3, 2), nn.BatchNorm2d(4), nn.Tanh(), nn.MaxPool2d(2, 2), nn.Flatten()]
    model, hyper = nn.SequentialCell([*layers, nn.Dense(16, 40)]).set_train(), Holder(w=np.ones(40))

    def each(batch, model):
        return ops.cross_entropy(model(batch[0]), batch[1], reduction="none")

    sgd = nn.SGD(model.trainable_params(), 0.1, momentum=0.5)
    inner = boat.InnerOptimizer(model, lambda b, h, m: (h.w * each(b, m)).mean(), sgd, steps=3)
    adam = nn.Adam([hyper.w])
    return boat.OuterOptimizer(hyper, lambda b, h, m: each(b, m).mean(), adam, inner, method=method)


@pytest.mark.parametrize(
    ("method", "most"),
    [(boat.Unroll(), 30), pytest.param(boat.CG(steps=3), 40, marks=pytest.mark.slow)],
    ids=repr,
)
def test_a_step_is_the_interpreter_s_and_only_scalars_reach_the_host(method, most, monkeypatch):
    random, read = np.random.default_rng(0), []
    batch = Tensor(random.normal(size=(40, 2, 8, 8)), ms.float32), Tensor(np.arange(40), ms.int32)

    def note(original, tensor, *args):
        read.append(tensor.size)
        return original(tensor, *args)

    grads = []
    for switch, value in ("BOAT_MS_FUSE", "0"), ("BOAT_MS_NATIVE", "1"):
        monkeypatch.setenv(switch, value)
        outer = learner(method)
        for _ in range(2):
            outer.step(batch, batch)
        read.clear()
        with capture.patched({(Tensor, name): note for name in capture.HOST_READS}):
            outer.step(batch, batch)
        grads.append(flat(outer.grads))
    assert relative_error(*grads) < 1e-4
    *scalars, figures = sorted(read)
    assert set(scalars) == {1} and len(scalars) < 30 and figures < 20, read
    assert sum(read) < most, read
