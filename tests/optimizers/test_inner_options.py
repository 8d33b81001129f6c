"""``transform=``, ``prox=`` and outside solvers, against closed forms and float64 differences."""

import numpy as np
import pytest
from mindspore import nn, ops
from sklearn.linear_model import ElasticNet
from support.optimizers import Descent, assert_close, ridge, snapshot, values
from support.problems import Holder, Ridge, central_difference, flat, val_loss

import boat_ms as boat

pytestmark = pytest.mark.filterwarnings("error::boat_ms.errors.BoatWarning")


def clipped(grads, hyper, step):
    return [g * ops.clamp(0.5 / ((g * g).sum() + 1e-12).sqrt(), max=1.0) for g in grads]


class TestTransform:
    @pytest.mark.parametrize("method", [boat.Unroll(), boat.Unroll(recompute=True), boat.Forward()])
    def test_clipping_and_a_rate_for_each_step_are_differentiated(self, method):
        def transform(grads, hyper, step):
            return [g * ops.exp(hyper.x[step]) for g in clipped(grads, hyper, step)]

        def reference(x):
            w = np.zeros(4)
            for k in range(4):
                g = problem.gradient(x, w)
                w = w - 0.4 * np.exp(x[k]) * g * min(1, 0.5 / np.linalg.norm(g))
            return problem.outer_loss(w)

        problem, outer = ridge(method, steps=4, transform=transform, warm_start=False)
        want = central_difference(reference, problem.x0)
        assert_close(outer.hypergradient(problem.train, problem.val), want)
        tasks = [boat.Tasks([batch] * 2) for batch in (problem.train, problem.val)]
        assert_close(outer.hypergradient(*tasks), want)

    def test_an_implicit_method_takes_clipping(self):
        problem, outer = ridge(boat.CG(), steps=100, transform=clipped)
        assert_close(outer.hypergradient(problem.train, problem.val), problem.hypergradient())

    @pytest.mark.parametrize(
        "change", [lambda g: g + 0.1, lambda g: g - g.mean(), ops.relu, lambda g: g / g.norm()]
    )
    def test_an_implicit_method_refuses_what_moves_the_rest_point(self, change):
        with pytest.raises(boat.BoatError, match="comes to rest"):
            ridge(boat.CG(), transform=lambda grads, hyper, step: [change(grads[0])])

    def test_single_steps_by_hand_follow_it(self):
        problem, outer = ridge(transform=clipped)
        outer.inner.backward_step(problem.train)
        assert np.linalg.norm(values(outer.inner)) == pytest.approx(0.4 * 0.5)

    def test_a_wrong_result_is_named(self):
        problem, outer = ridge(transform=lambda grads, hyper, step: [grads[0][:2]])
        with pytest.raises(boat.BoatError, match=r"transform returned \[\(2,\)\]"):
            outer.step(problem.train, problem.val)


class Sparse:
    """The elastic net, with x = (log of the L1 strength, log of the L2 strength)."""

    def __init__(self, strength):
        data = Ridge(features=8, samples=40)
        self.train, self.val, self.x = data.train, data.val, np.log([strength, 0.1])
        self.model, self.hyper = Holder(w=np.zeros(8)), Holder(x=self.x)

    @staticmethod
    def loss(batch, hyper, model):
        return val_loss(batch, hyper, model) + 0.5 * hyper.x[1].exp() * (model.w**2).sum()

    @staticmethod
    def solution(batch, x):
        a, b = np.exp(np.asarray(x, float))
        return (
            ElasticNet(a + b, l1_ratio=a / (a + b), fit_intercept=False, tol=1e-14)
            .fit(*batch)
            .coef_
        )

    def closed_form(self):
        w, (a, b), (X, _), (V, u) = (
            self.solution(self.train, self.x),
            np.exp(self.x),
            self.train,
            self.val,
        )
        S = w != 0
        hessian = X[:, S].T @ X[:, S] / len(X) + b * np.eye(S.sum())
        v = np.linalg.solve(hessian, (V.T @ (V @ w - u) / len(V))[S])
        return np.array([-a * v @ np.sign(w[S]), -b * v @ w[S]])

    def build(self, optimizer, method, **options):
        options = {"prox": boat.L1(lambda hyper: hyper.x[0].exp()), "steps": 300} | options
        inner = boat.InnerOptimizer(self.model, self.loss, optimizer, **options)
        return boat.OuterOptimizer(
            self.hyper, val_loss, Descent([self.hyper.x]), inner, method=method
        )


class TestProx:
    @pytest.mark.parametrize(
        "method", [boat.Unroll(), boat.CG(20), boat.MINRES(20), boat.Neumann(300)]
    )
    def test_the_elastic_net_along_its_path(self, method):
        supports = set()
        for strength in 0.003, 0.1, 0.3, 0.8:
            problem = Sparse(strength)
            outer = problem.build(nn.SGD([problem.model.w], 0.3), method)
            outer.step(problem.train, problem.val)
            assert_close(outer.grads, problem.closed_form(), 1e-3)
            zeros = problem.solution(problem.train, problem.x) == 0
            assert ((values(outer.inner) == 0) == zeros).all()
            supports.add(zeros.sum())
        assert len(supports) > 2

    @pytest.mark.parametrize("method", [boat.Unroll(), boat.CG(30)])
    def test_the_group_lasso(self, method):
        random = np.random.default_rng(1)
        truth = random.normal(size=(4, 2)) * [[1], [0], [1], [0.02]]
        train, val = (
            (X, X @ truth + 0.1 * random.normal(size=(30, 2)))
            for X in random.normal(size=(2, 30, 4))
        )

        def solve(x):
            w = np.zeros((4, 2))
            for _ in range(400):
                w = w - 0.8 * train[0].T @ (train[0] @ w - train[1]) / 60
                w *= np.maximum(
                    1 - 0.8 * np.exp(x)[:, None] / np.linalg.norm(w, axis=1, keepdims=True), 0
                )
            return w

        model, hyper = Holder(w=np.zeros((4, 2))), Holder(x=np.full(4, -2.5))
        prox = boat.GroupLasso(lambda hyper: hyper.x.exp(), axis=1)
        inner = boat.InnerOptimizer(model, val_loss, nn.SGD([model.w], 0.8), steps=400, prox=prox)
        outer = boat.OuterOptimizer(hyper, val_loss, Descent([hyper.x]), inner, method=method)
        x = flat([hyper.x])
        outer.step(train, val)
        want = central_difference(lambda x: 0.5 * np.mean((val[0] @ solve(x) - val[1]) ** 2), x)
        assert_close(outer.grads, want, 1e-3)
        assert model.w.asnumpy().any(axis=1).tolist() == [True, False, True, False]

    @pytest.mark.parametrize(
        ("build", "message"),
        [
            (lambda p: p.build(nn.Adam([p.model.w]), None), "SGD without momentum"),
            (lambda p: p.build(nn.SGD([p.model.w]), boat.F2SA()), "cannot follow the inner `prox`"),
            (lambda p: p.build(boat.LBFGS([p.model.w]), boat.CG()), "no `prox`"),
            (lambda p: boat.L1(-1), "at least 0"),
        ],
    )
    def test_what_it_cannot_serve_is_refused_when_built(self, build, message):
        with pytest.raises(boat.BoatError, match=message):
            build(Sparse(0.1))


class TestSolvers:
    def test_scikit_learn_solves_and_cg_differentiates(self):
        problem = Sparse(0.3)
        solver = boat.Solver(
            [problem.model.w], lambda b, h, m: [problem.solution(b, h.x.asnumpy())]
        )
        outer = problem.build(solver, boat.CG(20))
        tasks = [boat.Tasks([batch] * 2) for batch in (problem.train, problem.val)]
        assert_close(outer.hypergradient(*tasks), problem.closed_form(), 1e-3)
        assert not values(outer.inner).any()
        result = outer.step(problem.train, problem.val)
        assert_close(outer.grads, problem.closed_form(), 1e-3)
        assert result.inner_residual < 1e-5 and outer.inner.step_count == 1

    def test_lbfgs_reaches_the_minimum_and_resumes(self, tmp_path):
        def build():
            return ridge(boat.CG(), inner_optimizer=boat.LBFGS, seed=0)

        problem, outer = build()
        assert outer.step(problem.train, problem.val).inner_residual < 1e-5
        assert_close(outer.grads, problem.hypergradient())
        outer.save(tmp_path / "a.ckpt")
        (resumed := build()[1]).load(tmp_path / "a.ckpt")
        for each in outer, resumed:
            each.step(problem.train, problem.val)
        assert snapshot(outer, tmp_path) == snapshot(resumed, tmp_path)

    def test_lbfgs_keeps_within_a_box(self):
        box = {"constraints": boat.Box(-0.05, 0.3)}
        problem, outer = ridge(boat.CG(), inner_optimizer=boat.LBFGS, **box)
        stepped = ridge(boat.CG(), steps=100, **box)[1]
        for each in outer, stepped:
            each.step(problem.train, problem.val)
        assert values(outer.inner).max() == np.float32(0.3)
        assert_close(outer.grads, flat(stepped.grads))

    @pytest.mark.parametrize("method", [boat.Unroll(), boat.F2SA(), boat.methods.FD()])
    def test_methods_that_follow_steps_refuse_a_solver(self, method):
        with pytest.raises(boat.BoatError, match="only the solution"):
            ridge(method, inner_optimizer=boat.LBFGS)

    @pytest.mark.parametrize(
        ("answer", "message"),
        [(None, "returned None"), ([np.ones(3)], r"\(3,\)"), ([np.full(4, np.nan)], "NaN")],
    )
    def test_a_bad_answer_changes_nothing(self, answer, message, tmp_path):
        def solve(batch, hyper, model):
            model.w.set_data(model.w + 1)
            return answer

        problem, outer = ridge(boat.CG(), inner_optimizer=lambda w: boat.Solver(w, solve))
        before = snapshot(outer, tmp_path)
        with pytest.raises(boat.BoatError, match=message):
            outer.step(problem.train, problem.val)
        assert snapshot(outer, tmp_path) == before
