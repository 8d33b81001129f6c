"""Hypergradients against closed forms, and against float64 NumPy that shares no code with them."""

import functools

import numpy as np
import pytest
from mindspore import nn, ops
from mindspore.experimental import optim
from support.optimizers import Affine, Descent, assert_close, descend, fit_loss, ridge, values
from support.problems import Holder, Ridge, central_difference, flat, ridge_loss, val_loss

import boat_ms as boat

pytestmark = pytest.mark.filterwarnings("error::boat_ms.errors.BoatWarning")


@pytest.mark.parametrize("method", [boat.Unroll(), boat.CG(), boat.Neumann(40)], ids=repr)
def test_ridge_matches_its_closed_form(method):
    problem, outer = ridge(method, steps=40, check=True)
    assert_close(outer.hypergradient(problem.train, problem.val), problem.hypergradient())
    result = outer.step(problem.train, problem.val)
    assert result.outer_loss == pytest.approx(
        problem.outer_loss(problem.solution(problem.x0)), 1e-4
    )
    assert_close(values(outer), problem.x0 - 0.1 * problem.hypergradient(), 1e-6)
    assert_close(values(outer.inner), problem.solution(problem.x0))


# Each takes (y, gradient, state, step from 0), and gives the next y.
def sgd(y, g, s, k, lr=0.2, momentum=0.0, nesterov=False, decay=0.0, dampening=0.0):
    g = g + decay * y
    s["v"] = momentum * s["v"] + (1 - dampening) * g if k else g
    return y - (lr(k) if callable(lr) else lr) * (g + momentum * s["v"] if nesterov else s["v"])


def adam(y, g, s, k, lr=0.1, decay=0.0, decoupled=0.0, corrected=True, eps=1e-8, folded=False):
    g = g + decay * y
    m = s["m"] = 0.9 * s.get("m", 0) + 0.1 * g
    v = s["v"] = 0.99 * s.get("v", 0) + 0.01 * g**2
    first, second = (1 - beta ** (k + 1) if corrected else 1 for beta in (0.9, 0.99))
    scale = (np.sqrt(v) + eps) / np.sqrt(second) if folded else np.sqrt(v / second) + eps
    return y - (lr(k) if callable(lr) else lr) * (m / first / scale + decoupled * y)


def rmsprop(y, g, s, k, start, momentum=0.0, centered=False):
    s["square"] = 0.9 * s.get("square", start) + 0.1 * g**2
    s["mean"] = 0.9 * s.get("mean", 0) + 0.1 * g
    scale = np.sqrt(s["square"] - centered * s["mean"] ** 2) + 1e-10
    s["v"] = momentum * s.get("v", 0) + g / scale
    return y - 0.05 * s["v"]


def adagrad(y, g, s, k, start, annealing=0.0):
    s["sum"] = s.get("sum", start) + g**2
    return y - 0.2 / (1 + annealing * k) * g / (np.sqrt(s["sum"]) + 1e-10)


def by_group(of_w, of_b):
    return np.array([of_w] * 4 + [of_b])


def groups(p, of_w, of_b):
    return [{"params": [p[0]], **of_w}, {"params": [p[1]], **of_b}]


rule, RATES, BETAS = functools.partial, [0.3, 0.1, 0.2], (0.9, 0.99)
MIRRORS = {
    "sgd": (lambda p: nn.SGD(p, 0.2), sgd),
    "sgd-nesterov-decay": (
        lambda p: nn.SGD(p, 0.2, 0.8, weight_decay=0.1, nesterov=True),
        rule(sgd, momentum=0.8, nesterov=True, decay=0.1),
    ),
    "sgd-groups-list": (
        lambda p: nn.SGD(groups(p, {"lr": RATES, "weight_decay": 0.2}, {}), 0.05),
        rule(sgd, lr=lambda k: by_group(RATES[k], 0.05), decay=by_group(0.2, 0)),
    ),
    "momentum-schedule": (
        lambda p: nn.Momentum(p, nn.ExponentialDecayLR(0.3, 0.5, 1), 0.9),
        rule(sgd, lr=lambda k: 0.3 * 0.5**k, momentum=0.9),
    ),
    "adam": (
        lambda p: nn.Adam(p, RATES, *BETAS, eps=1e-2, weight_decay=0.1),
        rule(adam, lr=RATES.__getitem__, decay=0.1, eps=1e-2, folded=True),
    ),
    "adamw": (
        lambda p: nn.AdamWeightDecay(p, 0.1, *BETAS, eps=1e-2, weight_decay=0.3),
        rule(adam, decoupled=0.3, corrected=False, eps=1e-2),
    ),
    "rmsprop": (lambda p: nn.RMSProp(p, 0.05, 0.9, 0.5), rule(rmsprop, start=1, momentum=0.5)),
    "adagrad": (lambda p: nn.Adagrad(p, 0.3, 0.2), rule(adagrad, start=0.3)),
    "x-sgd-groups": (
        lambda p: optim.SGD(groups(p, {"momentum": 0.9}, {"lr": 0.1}), 0.2, 0.5, 0.25),
        rule(sgd, lr=by_group(0.2, 0.1), momentum=by_group(0.9, 0.5), dampening=0.25),
    ),
    "x-adam-groups": (
        lambda p: optim.Adam(groups(p, {"weight_decay": 0.1}, {"lr": 0.3}), 0.1, BETAS, 1e-2),
        rule(adam, lr=by_group(0.1, 0.3), decay=by_group(0.1, 0), eps=1e-2, folded=True),
    ),
    "x-adamw": (
        lambda p: optim.AdamW(p, 0.1, BETAS, 1e-2, 0.3),
        rule(adam, decoupled=0.3, eps=1e-2),
    ),
    "x-rmsprop": (
        lambda p: optim.RMSprop(p, 0.05, 0.9, 1e-10, momentum=0.5, centered=True),
        rule(rmsprop, start=0, momentum=0.5, centered=True),
    ),
    "x-adagrad": (
        lambda p: optim.Adagrad(p, 0.2, 0.5, initial_accumulator_value=0.1),
        rule(adagrad, start=0.1, annealing=0.5),
    ),
}


def unrolled(problem, x, update, steps=3):
    y, state = problem.y0, {}
    for k in range(steps):
        y = update(y, problem.gradient(problem.train, y, x), state, k)
    return problem.loss(problem.val, y)


@pytest.mark.parametrize("name", MIRRORS)
def test_the_hypergradient_through_each_mirror(name):
    problem, (make, update) = Affine(), MIRRORS[name]
    outer = problem.build(make(problem.model.trainable_params()))
    want = central_difference(lambda x: unrolled(problem, x, update), problem.x0)
    assert_close(outer.hypergradient(problem.train, problem.val), want)


@pytest.mark.parametrize("name", ["adam", "x-adamw", "x-rmsprop"])
def test_a_feature_that_is_always_zero_gives_a_finite_hypergradient(name):
    problem, (make, update) = Affine(), MIRRORS[name]
    problem.train[0][:, 0] = problem.y0[0] = 0
    problem.model = Holder(w=problem.y0[:4], b=problem.y0[4:])
    outer = problem.build(make(problem.model.trainable_params()))
    want = central_difference(lambda x: unrolled(problem, x, update), problem.x0)
    assert_close(outer.hypergradient(problem.train, problem.val), want)


def test_truncation_holds_the_earlier_steps_constant():
    problem, outer = ridge(boat.Unroll(truncate=1))
    start = descend(problem, problem.x0, [0.4] * 2)
    want = central_difference(
        lambda x: problem.outer_loss(descend(problem, x, [0.4], start)), problem.x0
    )
    assert_close(outer.hypergradient(problem.train, problem.val), want)


class TestLearnedRates:
    def want(self, problem, rates_of, start):
        def loss(z):
            return unrolled(problem, z[:4], rule(sgd, lr=rates_of(z[4:]), momentum=0.5))

        return central_difference(loss, np.append(problem.x0, start))

    def build(self, problem, rate, **values):
        problem.hyper = Holder(x=problem.x0, **values)
        optimizer = nn.SGD(problem.model.trainable_params(), 9.0, 0.5)
        return problem.build(optimizer, learning_rate=rate)

    def test_one_number_as_a_function(self):
        problem = Affine()
        outer = self.build(problem, lambda hyper: ops.exp(hyper.log_rate), log_rate=-1.5)
        got = outer.hypergradient(problem.train, problem.val)
        assert_close(got, self.want(problem, np.exp, -1.5))
        assert outer.inner.get_lr() == pytest.approx(np.exp(-1.5))
        with pytest.raises(boat.BoatError, match="is learned"):
            outer.inner.set_lr(0.1)

    def test_one_for_each_parameter_or_entry(self):
        problem, start = Affine(), [0.1, 0.2, 0.3, 0.15, 0.25]
        outer = self.build(problem, lambda h: [h.of_w, h.of_b], of_w=start[:4], of_b=start[4])
        got = outer.hypergradient(problem.train, problem.val)
        assert_close(got, self.want(problem, lambda rates: rates, start))

    @pytest.mark.parametrize("kind", [nn.SGD, optim.SGD])
    def test_the_stock_optimizers_own(self, kind, tmp_path):
        problem = Affine()
        optimizer = kind(problem.model.trainable_params(), 0.25, 0.5)
        rate = optimizer.learning_rate if kind is nn.SGD else optimizer.param_groups[0]["lr"]
        rate.requires_grad, rate.name = True, "inner_rate"  # the outer optimizer has its own
        outer = problem.build(optimizer, outer_parameters=[problem.hyper.x, rate])
        want = self.want(problem, lambda rates: rates, 0.25)
        assert_close(outer.hypergradient(problem.train, problem.val), want)
        outer.step(problem.train, problem.val)
        assert outer.inner.get_lr() == pytest.approx(0.25 - 0.1 * want[4], 1e-4)
        ops.assign(rate, rate * 0 - 0.125)
        outer.save(tmp_path / "a.ckpt")
        outer.load(tmp_path / "a.ckpt")
        assert outer.inner.get_lr() == -0.125

    def test_one_that_the_inner_optimizer_holds_too(self):
        problem = Affine()
        model = Holder(w=problem.y0[:4], b=problem.y0[4:], rate=0.25)
        every = model.trainable_params()
        inner = boat.InnerOptimizer(
            model, fit_loss, nn.SGD(every, 9.0), steps=3, learning_rate=model.rate, check=False
        )
        outer = boat.OuterOptimizer(model, fit_loss, Descent(every), inner)

        def loss(z):
            y = z[:5]
            for _ in range(3):
                y = y - z[5] * problem.gradient(problem.train, y)
            return problem.loss(problem.val, y)

        want = central_difference(loss, np.append(problem.y0, 0.25))
        assert_close(outer.hypergradient(problem.train, problem.val), want)

    def test_bad_ones_are_refused(self):
        problem = Affine()
        with pytest.raises(TypeError, match="A fixed rate goes"):
            self.build(problem, 0.1)
        outer = self.build(problem, lambda hyper: [hyper.x, hyper.x])
        with pytest.raises(ValueError, match="one for each inner parameter"):
            outer.step(problem.train, problem.val)
        with pytest.raises(ValueError, match="does not depend on its learning rate"):
            ridge(boat.CG(), learning_rate=lambda hyper: hyper.x[0])


def onto_simplex(v, total=1.0):
    low, high = v.min() - total, v.max()
    for _ in range(60):
        middle = (low + high) / 2
        low, high = (middle, high) if np.maximum(v - middle, 0).sum() > total else (low, middle)
    return np.maximum(v - low, 0)


CONSTRAINTS = [
    (boat.Box(-0.05, 0.3), lambda v: v.clip(-0.05, 0.3)),
    (boat.Positive(), lambda v: np.maximum(v, 1e-12)),
    (boat.Simplex(0.5), lambda v: onto_simplex(v, 0.5)),
]


@pytest.mark.parametrize(("constraint", "project"), CONSTRAINTS, ids=["box", "positive", "simplex"])
class TestConstraints:
    def solution(self, problem, x, project, steps):
        w = np.zeros(4)
        for _ in range(steps):
            w = project(descend(problem, x, [0.4], w))
        return w

    @pytest.mark.parametrize("method", [boat.Unroll(), boat.CG(4)], ids=["unroll", "cg"])
    def test_on_both_levels(self, constraint, project, method):
        problem, outer = ridge(method, constraints=constraint, outer={"constraints": constraint})
        steps = 3
        if isinstance(method, boat.CG):  # start at the solution, so that few steps are compiled
            steps = 80
            start = self.solution(problem, problem.x0, project, steps)
            boat.op_utils.copy_parameter_from_list(problem.model, [start])
        end = self.solution(problem, problem.x0, project, steps)
        want = central_difference(
            lambda x: problem.outer_loss(self.solution(problem, x, project, steps)), problem.x0
        )
        assert 0 < np.count_nonzero(abs(want) > 1e-8) <= 4
        assert not np.allclose(end, descend(problem, problem.x0, [0.4] * steps), atol=1e-2)
        outer.step(problem.train, problem.val)
        assert_close(outer.grads, want)
        assert_close(values(outer.inner), end)
        assert_close(values(outer), project(problem.x0 - 0.1 * want))


def test_constraints_by_parameter_and_large_values():
    model = Holder(rows=[[3e8, 3e8, 0], [0.2, 0.1, 0.1]], free=[-5.0])
    inner = boat.InnerOptimizer(
        model,
        lambda batch, hyper, model: model.free.sum(),
        nn.SGD(model.trainable_params(), 1.0),
        constraints={model.rows: boat.Simplex()},
        check=False,
    )
    inner.adapt(None, steps=1)
    np.testing.assert_allclose(values(inner), [0.5, 0.5, 0, 0.4, 0.3, 0.3, -6], 1e-6)
    for bad in [boat.Box()], {model.free: (0, 1)}, {"free": boat.Box()}:
        with pytest.raises(boat.BoatError, match="Give one Box"):
            boat.InnerOptimizer(model, val_loss, inner.optimizer, constraints=bad)


def test_an_implicit_method_sees_the_optimizers_weight_decay():
    problem, outer = ridge(boat.CG(4), inner_optimizer=lambda w: nn.SGD(w, 0.4, weight_decay=0.3))

    def solution(x):
        return problem.solution(np.log(np.exp(x) + 0.3))

    boat.op_utils.copy_parameter_from_list(problem.model, [solution(problem.x0)])
    want = central_difference(lambda x: problem.outer_loss(solution(x)), problem.x0)
    assert_close(outer.hypergradient(problem.train, problem.val), want)
    with pytest.raises(ValueError, match="decoupled weight decay"):
        ridge(boat.SOBA(), inner_optimizer=lambda w: nn.AdamWeightDecay(w, weight_decay=0.1))


@pytest.mark.parametrize("method", [boat.Unroll(), boat.CG(4)], ids=["unroll", "cg"])
def test_a_frozen_inner_parameter_is_a_constant(method):
    problem = Affine()
    optimizer = nn.SGD(problem.model.trainable_params(), 0.4, weight_decay=0.1)
    outer, steps = problem.build(optimizer, method), 3
    problem.model.b.requires_grad = False

    def solution(x, y):
        for _ in range(steps):
            y = y - by_group(0.4, 0) * (problem.gradient(problem.train, y, x) + 0.1 * y)
        return y

    if isinstance(method, boat.CG):
        steps = 100
        boat.op_utils.copy_parameter_from_list(
            problem.model, [solution(problem.x0, problem.y0)[:4]]
        )
    want = central_difference(
        lambda x: problem.loss(problem.val, solution(x, problem.y0)), problem.x0
    )
    outer.step(problem.train, problem.val)
    assert_close(outer.grads, want)
    assert float(problem.model.b) == -0.5


def test_a_frozen_outer_parameter_stays_despite_decay_and_an_unused_one_gets_zero():
    problem = Ridge()
    hyper = Holder(x=problem.x0, frozen=[2.0], unused=[3.0])
    optimizer = nn.SGD(hyper.trainable_params(), 0.1, weight_decay=0.5)
    hyper.frozen.requires_grad = False
    inner = boat.InnerOptimizer(
        problem.model, ridge_loss, nn.SGD([problem.model.w], 0.4), steps=3, check=False
    )
    outer = boat.OuterOptimizer(
        hyper, lambda b, h, m: val_loss(b, h, m) * h.frozen, optimizer, inner
    )
    with pytest.warns(boat.BoatWarning, match=r"\['unused'\] is zero whatever the data"):
        outer.step(problem.train, problem.val)
    assert flat(outer.grads[1:]).tolist() == [0, 0]
    assert values(outer)[4:] == pytest.approx([2, 2.85])


def test_eager_mode_agrees():
    problem, outer = ridge(mode="eager", steps=2, learning_rate=lambda hyper: -0.3 * hyper.x[0])
    want = central_difference(
        lambda x: problem.outer_loss(descend(problem, x, [-0.3 * x[0]] * 2)), problem.x0
    )
    # Its second derivatives are finite differences in float32.
    assert_close(outer.hypergradient(problem.train, problem.val), want, 1e-3)
