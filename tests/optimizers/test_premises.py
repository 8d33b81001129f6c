"""A hypergradient whose premise fails comes with a warning, and a healthy one with none."""

import contextlib

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn, ops
from support.optimizers import Descent, ridge
from support.problems import Ridge, ridge_loss, val_loss

import boat_ms as boat

pytestmark = pytest.mark.filterwarnings("error::boat_ms.errors.BoatWarning")


def step(inner_loss, outer_loss=val_loss, method=None):
    problem = Ridge()
    problem.model.w.set_data(ops.ones(4))
    optimizer = nn.SGD([problem.model.w], 0.1)
    inner = boat.InnerOptimizer(problem.model, inner_loss, optimizer, steps=1, check=False)
    outer = boat.OuterOptimizer(
        problem.hyper, outer_loss, Descent([problem.hyper.x]), inner, method=method
    )
    outer.hypergradient(problem.train, problem.val)


@pytest.mark.parametrize(
    ("penalty", "kinked"),
    [
        (lambda w, x: (x.exp() * w.abs()).sum(), True),
        (lambda w, x: (x * w).abs().mean() / 3, True),
        (lambda w, x: ops.norm(w, 1), True),
        (lambda w, x: ops.norm(w), True),
        (lambda w, x: ops.norm(w.reshape(2, 2), dim=1).sum(), True),
        (lambda w, x: (w**2).sum() ** 0.5, True),
        (lambda w, x: ops.l1_loss(w[1:], w[:-1]), True),
        (lambda w, x: ops.log1p(ops.maximum(w, -w)).sum(), True),
        (lambda w, x: ops.norm(w) ** 2, False),
        (lambda w, x: (w.abs() ** 2).sum(), False),
        (lambda w, x: ((w**2).sum() + 0.01).sqrt(), False),
        (lambda w, x: (w / ops.norm(w))[0], False),
        (lambda w, x: x.abs().sum() * (w**2).sum(), False),
        (lambda w, x: ((w * x).sum() - 1).abs(), False),
    ],
)
def test_a_penalty_with_a_kink_names_prox(penalty, kinked):
    with pytest.warns(boat.BoatWarning, match="prox=") if kinked else contextlib.nullcontext():
        step(lambda b, h, m: ridge_loss(b, h, m) + penalty(m.w, h.x))


@pytest.mark.parametrize(
    ("inner_loss", "outer_loss"),
    [
        (ridge_loss, lambda b, h, m: ops.stop_gradient(val_loss(b, h, m))),
        (ridge_loss, lambda b, h, m: (b[0] @ m.w > b[1]).astype(ms.float32).mean()),
        (lambda b, h, m: val_loss(b, h, m) + (h.x**2).sum(), val_loss),
        (lambda b, h, m: val_loss(b, h, m) + (h.x * ops.stop_gradient(m.w)).sum(), val_loss),
    ],
)
def test_a_hypergradient_that_is_zero_by_construction_warns(inner_loss, outer_loss):
    with pytest.warns(boat.BoatWarning, match="zero whatever the data"):
        step(inner_loss, outer_loss)


@pytest.mark.parametrize("method", [boat.CG(), boat.Neumann(50)])
@pytest.mark.parametrize("warm_start", [False, True])
def test_an_implicit_method_far_from_the_minimum_warns_once(method, warm_start):
    slow = {"inner_optimizer": lambda w: nn.SGD(w, 0.001), "warm_start": warm_start}
    problem, outer = ridge(method, **slow)
    with pytest.warns(boat.ConvergenceWarning, match="far from its minimum") as caught:
        results = [outer.step(problem.train, problem.val) for _ in range(30)]
    assert len(caught) == 1
    w = np.zeros(4)
    for _ in range(3):
        w -= 0.001 * problem.gradient(problem.x0, w)
    assert results[0].inner_residual == pytest.approx(
        np.linalg.norm(problem.gradient(problem.x0, w)), 1e-4
    )


@pytest.mark.parametrize("inner_batches", ["same", "fresh"])
def test_a_healthy_minibatch_run_is_quiet(inner_batches):
    problem = Ridge(samples=600)
    outer = problem.build(boat.CG(), steps=3, inner_optimizer=lambda w: nn.SGD(w, 0.2), check=False)
    train, val = (
        [(X[i : i + 30], y[i : i + 30]) for i in range(0, 600, 30)]
        for X, y in (problem.train, problem.val)
    )
    history = outer.fit(train, val, steps=150, inner_batches=inner_batches, progress=False)
    assert np.mean(history["outer_loss"][-20:]) < 0.06
