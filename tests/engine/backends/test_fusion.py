"""Fused C loops against the stock kernels, and the ways of falling back to those."""

import numpy as np
import pytest
from mindspore import Tensor
from support.graphs import assert_close, derivatives, run, seeds
from support.random_graphs import BINARY, LARGE, SMALL, SMOOTH, Expression

from boat_ms._engine import backends
from boat_ms._engine.backends import Executable
from boat_ms._engine.backends.native import fusion
from boat_ms._engine.ir import passes
from boat_ms._engine.ir import primitives as p
from boat_ms._engine.ir.graph import INDEX, Program, placeholder
from boat_ms.errors import BoatValueError

needs_compiler = pytest.mark.skipif(not fusion.available(), reason="there is no C compiler")


def is_fused(executable):
    return any("fused" in line for line in executable._run.__closure__[0].cell_contents.lines)


def compare(inputs, values, outputs, story=""):
    pairs = zip(run(inputs, outputs, values, True), run(inputs, outputs, values), strict=True)
    for compiled, plain in pairs:
        assert_close(compiled.astype(float), plain.astype(float), story)


@pytest.mark.parametrize("fuse", ["1", "0"])
@pytest.mark.parametrize("seed", seeds(8, 150))
def test_compiled_graphs_equal_single_kernels(seed, fuse, monkeypatch):
    monkeypatch.setenv("BOAT_MS_FUSE", fuse)
    e = Expression(5000 + seed, SMALL if seed % 4 else LARGE, 7 if seed % 4 else 4)
    compare(*derivatives(e), e.story)


def test_every_elementwise_operation():
    x, y = placeholder("x", (5, 19)), placeholder("y", (19,))
    random = np.random.default_rng(0)
    values = [random.standard_normal(node.shape, "f") for node in (x, y)]
    outputs = [rule[0](x) for rule in SMOOTH.values()] + [rule[0](x, y) for rule in BINARY.values()]
    outputs += [p.sign(x), p.floor(x), p.relu(x), ~(x > y) | (x <= 0), p.cast(3 * x, INDEX)]
    compare([x, y], values, [*outputs, p.cast(p.relu(x), bool), p.cast(x, "float64") * 2])


PRODUCTS = [(1, 7, 1), (9, 5, 1), (1, 5, 9), (3, 4, 5), (13, 9, 17), (5, 3, 70), (10, 2100, 45)]


@pytest.mark.parametrize("sizes", [PRODUCTS, [(3, 4, 5), (128, 90, 99)]], ids=["C", "mixed"])
def test_every_form_of_product(sizes):
    random, inputs, outputs = np.random.default_rng(0), [], []
    for m, k, n in sizes:
        for flip_a, flip_b in np.ndindex(2, 2):
            a = placeholder(len(inputs), (2, k, m) if flip_a else (2, m, k))
            b = placeholder(len(inputs) + 1, (2, n, k) if flip_b else (2, k, n))
            inputs += [a, b]
            outputs.append(p.matmul(a, b, flip_a, flip_b) + 1)
    compare(inputs, [random.standard_normal(node.shape, "f") for node in inputs], outputs)


@needs_compiler
def test_a_strided_view_is_read_in_its_own_order():
    x = placeholder("x", (3, 2))
    view = Tensor(np.arange(6, dtype="f").reshape(2, 3)).T
    (doubled,) = Executable(Program((x,), (x * 2,)), backends.default(True))([view])
    assert doubled.asnumpy().tolist() == [[0, 6], [2, 8], [4, 10]]


@needs_compiler
def test_a_nan_is_never_lost_and_long_sums_stay_exact():
    x, long = placeholder("x", (33,)), placeholder("long", (3_000_000,))
    outputs = [p.relu(x), p.maximum(x, 0), p.minimum(0, x), p.exp(x), p.total(x), p.total(long)]
    values = [np.full(33, np.nan, "f"), np.full(long.shape, 0.1, "f")]
    *nans, total = run([x, long], outputs, values, compiled=True)
    assert all(np.isnan(result).all() for result in nans)
    assert total == pytest.approx(3e5, rel=1e-6)


@pytest.mark.parametrize("fuse", ["1", "0"])
def test_a_graph_runs_again_after_a_bad_index(fuse, monkeypatch):
    monkeypatch.setenv("BOAT_MS_FUSE", fuse)
    x, index = placeholder("x", (3,)), placeholder("index", (2,), INDEX)
    executable = Executable(
        Program((x, index), (p.take(x, index, 0), x * 2)), backends.default(True)
    )
    values = Tensor([1.0, 2.0, 3.0])
    with pytest.raises(BoatValueError, match="out of range"):
        executable([values, Tensor(np.int32([0, 3]))])
    assert executable([values, Tensor(np.int32([2, 0]))])[0].asnumpy().tolist() == [3, 1]


@needs_compiler
@pytest.mark.parametrize(
    "setting",
    [None, ("BOAT_MS_FUSE", "0"), ("CC", "no-such-compiler"), ("MS_CUSTOM_AOT_WHITE_LIST", "/")],
)
def test_it_falls_back_to_stock_kernels(setting, monkeypatch):
    if setting:
        monkeypatch.setenv(*setting)
    x = placeholder("x", (2, 3))
    program = Program((x,), passes.decomposed([p.softmax(x, 1)]))
    executable = Executable(program, backends.default(True))
    assert is_fused(executable) == (setting is None)
    assert_close(executable([Tensor(np.zeros((2, 3), "f"))])[0].asnumpy(), np.full((2, 3), 1 / 3))


def test_half_precision_keeps_stock_kernels():
    x = placeholder("x", (4,))
    executable = Executable(Program((x,), (p.cast(x, "float16") * 2,)), backends.default(True))
    assert not is_fused(executable)
    assert executable([Tensor([1.0, 2, 3, 4])])[0].asnumpy().tolist() == [2, 4, 6, 8]


@pytest.mark.parametrize("fuse", ["1", "0"])
def test_a_value_returned_many_times_has_memory_of_its_own_each_time(fuse, monkeypatch):
    monkeypatch.setenv("BOAT_MS_FUSE", fuse)
    x, given = placeholder("x", (3,)), Tensor([1.0, 2.0, 3.0])
    outputs = (*[x * p.total(x)] * 4, *[x] * 3)
    results = [
        t.asnumpy() for t in Executable(Program((x,), outputs), backends.default(True))([given])
    ]
    assert [r.tolist() for r in results] == [[6, 12, 18]] * 4 + [[1, 2, 3]] * 3
    assert len({array.ctypes.data for array in (*results, given.asnumpy())}) == 8
