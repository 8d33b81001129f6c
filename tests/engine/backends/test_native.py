"""The kernels that are chosen for accelerators, run on the CPU."""

import pytest
from support.graphs import assert_close, derivatives, execute, seeds
from support.random_graphs import SMALL, Expression
from support.windows import window_case

from boat_ms._engine.backends import Interpreter, Native


def compare(backend, inputs, outputs, values):
    exact = execute(inputs, outputs, values, Interpreter(float64=True))
    for ours, theirs in zip(execute(inputs, outputs, values, backend), exact, strict=True):
        assert_close(ours, theirs)


@pytest.mark.parametrize("seed", seeds(24, 200))
def test_windows(seed):
    compare(Native(compiled=seed % 12 == 1, device="GPU"), *window_case(seed))


@pytest.mark.parametrize("seed", seeds(24, 200))
def test_random_graphs(seed):
    inputs, values, outputs = derivatives(Expression(9000 + seed, SMALL, 6))
    compare(Native(compiled=seed % 12 == 1, device="GPU"), inputs, outputs, values)
