"""Methods reach the known solutions of the problems that their assumptions cover."""

import copy
from math import pi

import numpy as np
import pytest
from mindspore import nn, ops
from support.problems import Holder, Ridge, flat, relative_error

import boat_ms as boat
from boat_ms import methods as m

slow = pytest.mark.slow


def solve(
    problem, method, x, y, *, rates, steps, outer_steps, limits=(None, None), settle=0, **options
):
    """Plain descent, with (outer, inner) ``rates`` and ``limits``; then ``settle`` finer steps."""
    (F, f), hyper, model = problem, Holder(x=x), Holder(y=y)
    stock = nn.SGD(model.trainable_params(), rates[1])
    inner = boat.InnerOptimizer(
        model, f, stock, steps=steps, constraints=limits[1], check=False, **options
    )
    descent = nn.SGD(hyper.trainable_params(), rates[0])
    outer = boat.OuterOptimizer(
        hyper, F, descent, inner, method=copy.deepcopy(method), constraints=limits[0]
    )
    for _ in range(outer_steps):
        outer.step(None, None)
    outer.set_lr(rates[0] / 20)
    for _ in range(settle):
        outer.step(None, None)
    return flat([hyper.x, model.y])


def cases(*rows):
    """Rows that start with a method, named after it; a leading ``slow`` marks one."""
    marked = [(row[1:], [slow]) if row[0] is slow else (row, []) for row in rows]
    return [pytest.param(*row, marks=marks, id=type(row[0]).__name__) for row, marks in marked]


# Ridge: a strongly convex inner problem. With x held still, an estimate tends to the truth.


@pytest.mark.parametrize(
    ("method", "scale", "bias"),
    cases(
        (m.CG(), 1, 1e-4),
        (m.SOBA(), 1, 1e-4),
        (m.F2SA(penalty=200.0, growth=0.0), 1, 1e-2),
        (slow, m.MINRES(), 1, 1e-4),
        (slow, m.Neumann(60), 1, 1e-4),
        (slow, m.Nystrom(4, rho=1e-5), 1, 1e-4),
        (slow, m.AmIGO(m.Neumann(2)), 1, 1e-4),
        (slow, m.DM(tau=0.0), 1, 1e-4),
        (slow, m.DM(line_search=True), 1, 1e-4),
        (slow, m.MESO(penalty=200.0, power=0.0, proximal=0.1), 200, 1e-2),
        (slow, m.GAFFO(penalty=200.0, power=0.0), 200, 1e-2),
        (slow, m.PGDO(gamma_init=200.0), 200, 1e-2),
        (slow, m.PGDO(gamma_init=200.0, penalty="gradient"), 200, 1e-2),
        (slow, m.VSO(inner_l2=0.0, outer_l2=0.0, barrier=20.0, decay=0.0), 1, 1e-2),
    ),
)
def test_the_estimate_tends_to_ridges_hypergradient(method, scale, bias):
    ridge = Ridge()
    squared = getattr(method, "penalty", None) == "gradient"
    outer = ridge.build(
        method, steps=2, check=False, inner_optimizer=lambda w: nn.SGD(w, 0.15 if squared else 0.4)
    )
    outer.set_lr(0.0)
    for _ in range(200 if squared else 60):
        outer.step(ridge.train, ridge.val)
    assert relative_error(flat(outer.grads) * scale, ridge.hypergradient()) < bias


@pytest.mark.parametrize(("method",), cases((slow, m.Unroll()), (slow, m.Forward())))
def test_a_long_unroll_gives_ridges_hypergradient(method):
    ridge = Ridge()
    got = ridge.build(method, steps=60, check=False).hypergradient(ridge.train, ridge.val)
    assert relative_error(flat(got), ridge.hypergradient()) < 1e-4


def test_the_default_tunes_ridge_as_the_exact_hypergradient_does():
    ridge = Ridge()
    outer, x = ridge.build(check=False, outer_optimizer=lambda x: nn.SGD(x, 5.0)), ridge.x0
    for _ in range(100):
        outer.step(ridge.train, ridge.val)
        x = x - 5.0 * ridge.hypergradient(x)
    first, best, got = (
        ridge.outer_loss(ridge.solution(at)) for at in (ridge.x0, x, flat([ridge.hyper.x]))
    )
    assert abs(got - best) < 0.01 * (first - best)


def test_the_default_learns_the_rate_that_solves_in_one_step():
    def loss(batch, hyper, model):
        return 2 * (model.y - 1) ** 2

    hyper, model = Holder(rate=0.05), Holder(y=[0])
    inner = boat.InnerOptimizer(
        model, loss, nn.SGD([model.y]), steps=1, warm_start=False, learning_rate=hyper.rate
    )
    outer = boat.OuterOptimizer(hyper, loss, nn.SGD([hyper.rate], 0.01), inner)
    for _ in range(20):
        outer.step(None, None)
    assert float(hyper.rate) == pytest.approx(0.25, rel=1e-4)


# Many inner minima (Liu et al. 2020). The solution is x = y1 = y2 = 1.

MANY_MINIMA = (
    lambda _, hyper, model: 0.5 * (hyper.x - model.y[1]) ** 2 + 0.5 * (model.y[0] - 1) ** 2,
    lambda _, hyper, model: 0.5 * model.y[0] ** 2 - hyper.x * model.y[0],
)


def test_plain_unrolling_stalls_among_many_minima():
    found = solve(
        MANY_MINIMA, None, [0], [0, 0], rates=(0.5, 0.5), steps=10, outer_steps=30, warm_start=False
    )
    np.testing.assert_allclose(found, [0.5, 0.5, 0], atol=1e-3)


@pytest.mark.parametrize(
    ("method", "steps", "outer_steps"),
    cases(
        (m.GDA(), 10, 100),
        (slow, m.DI(lr=0.5), 10, 200),
        (slow, m.DI(m.PTT(), lr=0.5), 10, 200),
        (slow, m.DM(mu=0.8, strategy="s1"), 1, 2000),
        (slow, m.DM(mu=0.8, strategy="s2"), 1, 1200),
        (slow, m.DM(mu=0.8, strategy="s3"), 1, 600),
        (slow, m.VFO(eta=0.5), 10, 2000),
        (slow, m.VSO(), 10, 500),
        (slow, m.MESO(penalty=2.0, proximal=0.1), 1, 1000),
        (slow, m.GAFFO(penalty=2.0), 1, 1000),
        (slow, m.PGDO(gamma_init=2.0, gamma_max=10.0), 10, 1000),
        (slow, m.PGDO(gamma_init=2.0, gamma_max=10.0, penalty="gradient"), 1, 1000),
    ),
)
def test_finds_the_best_of_many_minima(method, steps, outer_steps):
    rates = (0.25, 0.25) if isinstance(method, m.PGDO) else (0.5, 0.5)
    found = solve(
        MANY_MINIMA, method, [0], [0, 0], rates=rates, steps=steps, outer_steps=outer_steps
    )
    np.testing.assert_allclose(found, 1, atol=1e-2)


# A non-convex inner problem on a box (Liu et al. 2021). The solution is (11 pi / 4, -2).

SINE_OF_PRODUCT = (
    lambda _, hyper, model: hyper.x + hyper.x * model.y,
    lambda _, hyper, model: -ops.sin(hyper.x * model.y),
)


@slow
@pytest.mark.parametrize(("method", "finds"), [(m.DI(m.PTT(), lr=0.1), True), (m.Unroll(), False)])
def test_only_a_learned_start_leaves_the_first_inner_minimum(method, finds):
    x, y = solve(
        SINE_OF_PRODUCT,
        method,
        [1],
        [2],
        rates=(0.1, 5e-4),
        steps=40,
        outer_steps=500,
        limits=(boat.Box(1, 10), boat.Box(-2, 2)),
        settle=60,  # the solution is a kink, around which x swings by one step
    )
    if finds:
        np.testing.assert_allclose([x, y], [11 * pi / 4, -2], atol=1e-2)
    else:
        np.testing.assert_allclose([x, y], [1, pi / 2], atol=1e-2)


# A non-convex inner problem whose minima satisfy x + y - 2 = 3 pi / 2, among others.

SINE_OF_SUM = (
    lambda _, hyper, model: ((hyper.x - 2) ** 2).sum() + ((model.y - 4) ** 2).sum(),
    lambda _, hyper, model: ops.sin(hyper.x + model.y - 2).sum(),
)


@slow
@pytest.mark.parametrize("n", [1, 2])
@pytest.mark.parametrize(
    ("method", "steps", "rate"),
    cases(
        (None, 10, 0.3),
        (m.MESO(penalty=10.0, power=0.49, proximal=1.0), 1, 0.3),
        (m.VSO(barrier=10.0, offset=0.05), 10, 0.1),
        (m.VFO(lr=0.5), 10, 0.01),
        (m.PGDO(gamma_init=10.0, gamma_max=200.0), 10, 0.3),
    ),
)
def test_solves_a_non_convex_inner_problem(method, steps, rate, n):
    inner_rate = 0.5 if isinstance(method, m.VSO) else rate
    found = solve(
        SINE_OF_SUM, method, [3], [3] * n, rates=(rate, inner_rate), steps=steps, outer_steps=1500
    )
    # Setting the derivative of (x - 2)^2 + n (3 pi / 2 - 2 - x)^2 to zero.
    x = (2 + n * (1.5 * pi - 2)) / (1 + n)
    np.testing.assert_allclose(found, [x] + [1.5 * pi + 2 - x] * n, atol=2e-2)


@slow
def test_gaffo_solves_a_problem_with_a_coupled_inner_constraint():
    # y* = min(2, x), so F is least at x = y = 1/2, where the multiplier is 3/2.
    problem = (
        lambda _, hyper, model: 0.5 * hyper.x**2 + 0.5 * (model.y - 1) ** 2,
        lambda _, hyper, model: 0.5 * (model.y - 2) ** 2,
    )
    method = m.GAFFO(constraints=lambda _, hyper, model: model.y - hyper.x, gamma1=1.0)
    found = solve(problem, method, [0], [0], rates=(0.2, 0.2), steps=1, outer_steps=2000)
    np.testing.assert_allclose(found, 0.5, atol=2e-2)
