"""float16 and bfloat16 on every backend."""

import tracemalloc

import numpy as np
import pytest

from boat_ms._engine import backends
from boat_ms._engine.backends import Executable, as_numpy, as_tensor
from boat_ms._engine.ir import autodiff, scan
from boat_ms._engine.ir import primitives as p
from boat_ms._engine.ir.graph import FLOAT, HALVES, INDEX, Program, placeholder

BACKENDS = {"interpreter": backends.Interpreter, "default": backends.default}
BACKENDS["native"] = lambda: backends.Native(compiled=False)
every_half = pytest.mark.parametrize("half", HALVES, ids=str)
every_backend = pytest.mark.parametrize("backend", BACKENDS)


def run(backend, inputs, outputs, values):
    executable = Executable(Program(tuple(inputs), tuple(outputs)), backend)
    return [as_numpy(x) for x in executable([as_tensor(value) for value in values])]


@every_half
def test_a_tensor_and_its_array_share_memory(half):
    values = np.arange(6).astype(half)
    back = as_numpy(tensor := as_tensor(values))
    assert back.dtype == half and np.shares_memory(back, as_numpy(tensor))
    assert back.tolist() == list(range(6))


@every_half
@every_backend
def test_sums_accumulate_in_float32(half, backend):
    x, index = placeholder("x", (4096,), half), placeholder("index", (4096,), INDEX)
    image, window = p.reshape(x, (1, 4096, 1)), p.Window.of([1], [1], [1], [1], [1], [0])
    sums = [p.total(x), p.matmul(x, x), p.scatter(x, index, 0, 1), p.convolve(image, image, window)]
    sums.append(p.narrow(p.cumsum(x, 0), 0, 4095, 4096))
    values = [np.ones(4096, half), np.zeros(4096, INDEX)]
    for found in run(BACKENDS[backend](), [x, index], sums, values):
        assert (found.dtype, found.item()) == (half, 4096)  # in half precision, 2048 + 1 is 2048


@every_half
@every_backend
def test_a_network_and_its_gradient_are_near_float64(half, backend):
    table, w = placeholder("table", (9, 8), half), placeholder("w", (8, 8))
    index = placeholder("index", (5,), INDEX)
    hidden = p.relu(p.matmul(p.take(table, index, 0), p.cast(w, half)))
    scores = p.matmul(
        p.cast(p.erf(hidden) + p.softmax(hidden, 1), FLOAT), p.cast(table, FLOAT), 0, 1
    )
    outputs = [scores, *autodiff.gradient(p.sin(scores / 4), [w])]
    random = np.random.default_rng(0)
    values = [random.normal(size=x.shape).astype(half).astype(x.dtype) for x in (table, w)]
    values.append(random.integers(0, 9, 5, INDEX))
    kinds = BACKENDS[backend](), backends.Interpreter(float64=True)
    for ours, exact in zip(
        *(run(b, [table, w, index], outputs, values) for b in kinds), strict=True
    ):
        assert np.linalg.norm(ours - exact) < 0.02 * np.linalg.norm(exact)


@every_half
def test_frozen_weights_are_widened_one_at_a_time(half):
    weights = [placeholder(i, (256, 256), half) for i in range(12)]
    x = placeholder("x", (2, 256))

    def step(k, x):
        for w in weights:
            x = p.tanh(p.matmul(x, p.transpose(p.cast(w, FLOAT), (1, 0))))
        return [x], []

    outputs = autodiff.gradient(scan.scan(step, [x], 3)[0][0], [x])
    values = [np.ones(x.shape, "f"), *(np.eye(256).astype(half) for _ in weights)]
    executable = Executable(Program((x, *weights), tuple(outputs)), backends.Interpreter())
    tracemalloc.start()
    executable.run(values)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < sum(value.nbytes for value in values) / 2
