"""Batches whose sizes keep changing."""

import itertools

import numpy as np
import pytest
from support.optimizers import assert_close, descend, ridge

import boat_ms as boat
from boat_ms._engine.backends import Executable

pytestmark = pytest.mark.filterwarnings("ignore::boat_ms.errors.PerformanceWarning")

STEPS = 60


def unrolled(problem):
    """Central differences of the float64 solve."""

    def loss(x):
        return problem.outer_loss(descend(problem, x, [0.4] * STEPS))

    return [(loss(problem.x0 + h) - loss(problem.x0 - h)) / 2e-5 for h in 1e-5 * np.eye(4)]


@pytest.mark.parametrize(
    ("method", "reference"), [(boat.Unroll(), unrolled), (boat.CG(), lambda p: p.hypergradient())]
)
def test_each_size_is_compiled_for_each_loss_and_not_for_each_pair(method, reference):
    problem, outer = ridge(method, steps=STEPS)
    train, val = problem.train, problem.val

    def check(n, m):
        problem.train, problem.val = [x[:n] for x in train], [x[:m] for x in val]
        got = outer.hypergradient(problem.train, problem.val)
        assert_close(list(got), np.array(reference(problem)))

    for size in range(30, 23, -1):
        check(size, size)
    compiled = Executable.compilations
    for pair in itertools.permutations((24, 25, 26), 2):
        check(*pair)
    assert Executable.compilations == compiled
