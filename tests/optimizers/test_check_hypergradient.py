"""``check_hypergradient`` reports the true error of a method, and changes nothing."""

import numpy as np
import pytest
from mindspore import nn, ops
from support.checked_problem import DATA, build, expected, outer_loss, quadratic, scaled
from support.problems import Holder, Ridge, flat

import boat_ms as boat


def test_an_exact_method_agrees_and_nothing_changes():
    outer = build(quadratic)
    state = [*outer.trainable_variables(), *outer.inner.trainable_variables()]
    before = flat(state)
    found = boat.check_hypergradient(outer, DATA, None)
    truth = expected(scaled(1))
    assert (found.complete, found.inner_steps) == (True, 2)
    assert np.linalg.norm(found.reference - truth) / np.linalg.norm(truth) < found.noise < 0.005
    assert "They agree" in str(found)
    np.testing.assert_array_equal(flat(state), before)
    assert (outer.step_count, outer.inner.step_count) == (0, 0)


@pytest.mark.parametrize(("steps", "right"), [(1, False), (40, True)])
def test_an_implicit_method_is_held_to_the_converged_solve(steps, right):
    ridge = Ridge()
    outer = ridge.build(boat.CG(5), steps=steps)
    found = boat.check_hypergradient(outer, ridge.train, ridge.val)
    ours, truth = flat(outer.hypergradient(ridge.train, ridge.val)), ridge.hypergradient()
    error = np.linalg.norm(ours - truth) / max(np.linalg.norm(ours), np.linalg.norm(truth))
    assert found.inner_steps > steps
    assert abs(found.error - error) < found.noise < 0.005
    assert ("They agree" in str(found)) == right


@pytest.mark.parametrize("first_order", [False, True])
def test_many_variables_and_tasks(first_order):
    random = np.random.default_rng(0)
    model, bend = Holder(w=random.normal(size=300)), random.uniform(0, 6, 300)
    tasks = boat.Tasks([(bend, random.normal(size=300)) for _ in range(3)])

    def loss(batch, hyper, model):
        return 0.5 * (batch[0] * (model.w - batch[1]) ** 2).sum()

    inner = boat.InnerOptimizer(model, loss, nn.SGD([model.w], 0.1), steps=2)
    method = boat.FirstOrder() if first_order else boat.Unroll()
    outer = boat.OuterOptimizer(model, loss, nn.SGD([model.w], 0.1), inner, method=method)
    found = boat.check_hypergradient(outer, tasks, tasks)
    # First-order MAML leaves out one factor (1 - rate * bend) for each step.
    slope = bend * (1 - 0.1 * bend) ** 2 * np.mean([flat([model.w]) - t[1] for t in tasks], 0)
    error = np.linalg.norm(slope * (1 - (1 - 0.1 * bend) ** 2)) / np.linalg.norm(slope)
    assert (found.complete, len(found.method)) == (False, 8)
    assert found.noise < 0.01
    assert found.error == pytest.approx(error * first_order, rel=0.2, abs=found.noise)


def test_a_reference_lost_in_rounding_says_so():
    outer = build(quadratic)
    high = boat.OuterOptimizer(
        outer.model, lambda *a: outer_loss(*a) + 1e6, nn.SGD([outer.model.x], 0.1), outer.inner
    )
    assert "too noisy" in str(boat.check_hypergradient(high, DATA, None))


def test_moves_out_of_the_loss_s_domain_are_passed_over():
    hyper = Holder(x=[0.02, 1, 1.5])
    outer = build(lambda b, h, m: (ops.sqrt(h.x) * (m.w - b) ** 2).sum(), hyper=hyper)
    found = boat.check_hypergradient(outer, DATA, None)
    assert found.error < found.noise < 0.01


def test_bad_arguments_are_refused():
    with pytest.raises(TypeError, match="OuterOptimizer"):
        boat.check_hypergradient(None, DATA, None)
    with pytest.raises(ValueError, match="directions"):
        boat.check_hypergradient(build(quadratic), DATA, None, directions=1)
