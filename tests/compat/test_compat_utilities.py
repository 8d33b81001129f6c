"""The utilities of BOAT for PyTorch."""

import numpy as np
import pytest
from mindspore import Tensor, ops
from numpy.testing import assert_allclose
from support.compat import RATE, Program, lower_loss, upper_loss
from support.problems import flat

import boat_ms as boat
from boat_ms import utils


def test_lists_act_as_one_vector():
    parts = [Tensor([[1.0, -2.0]]), Tensor(2.0), Tensor([4.0])]
    assert utils.cat_list_to_tensor(parts).tolist() == [1, -2, 2, 4]
    assert float(utils.list_tensor_matmul(parts, parts)) == 25
    assert [float(utils.list_tensor_norm(parts, p)) for p in (1, 2, np.inf)] == [9, 5, 4]
    with pytest.raises(ValueError, match="2 entries for 3"):
        utils.list_tensor_matmul(parts, parts[:2])


def test_cg_step_returns_the_converged_iterate():
    calls = []

    def product(v):
        calls.append(v)
        return [2 * v[0], 5 * v[1]]

    solution = utils.cg_step(product, [Tensor([[1.0, 2.0]]), Tensor(3.0)])
    assert [part.shape for part in solution] == [(1, 2), ()]
    assert_allclose(flat(solution), [0.5, 1, 0.6], rtol=1e-5)
    assert len(calls) == 2
    with pytest.warns(boat.ConvergenceWarning, match="indefinite"):
        utils.cg_step(lambda v: [-v[0]], [Tensor([1.0])])


@pytest.mark.parametrize("mapped", [False, True])
@pytest.mark.parametrize(("solver", "steps"), [("conjugate_gradient", 6), ("neumann", 40)])
def test_implicit_hypergradients(solver, steps, mapped):
    program = Program()
    (train, val), models = program.feeds, (program.hyper, program.model)
    x, w = program.hyper.x, program.model.w
    utils.copy_parameter_from_list(program.model, [program.solution(program.x0)])

    def descent(params, loss):
        fit = train["data"].T @ (train["data"] @ w - train["target"]) / 30
        return [w - RATE * (fit + ops.exp(x) * w)]

    losses = lambda: upper_loss(val, *models), lambda: lower_loss(train, *models)
    grads = getattr(utils, solver)([w], [x], *losses, steps, descent if mapped else None, 1e-6)
    assert_allclose(flat(grads), program.hypergradient(), rtol=1e-4, atol=1e-6)


def test_a_map_that_takes_an_eager_gradient_is_refused():
    program = Program()
    x, w = program.hyper.x, program.model.w

    def descent(params, loss):
        return [w - utils.grad_unused_zero(loss, params)[0]]

    def loss():
        return lower_loss(program.feeds[0], program.hyper, program.model)

    with pytest.raises(boat.BoatError, match="second"):
        utils.conjugate_gradient([w], [x], loss, loss, 3, descent)


def test_result_store():
    store = utils.ResultStore()
    store.add("a", 1)
    results = store.get_results()
    store.clear()
    assert (results, store.get_results()) == ([{"a": 1}], [])
