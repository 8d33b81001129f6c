"""What the inner level carries between steps, and what a long solve costs."""

import math

import numpy as np
import pytest
from mindspore import Parameter, Tensor, nn, ops
from support.optimizers import Descent, assert_close, descend, ridge, snapshot, values
from support.problems import Holder, Ridge, central_difference, flat, val_loss

import boat_ms as boat
from boat_ms._engine.ir import passes
from boat_ms.methods import Estimate, xp

pytestmark = pytest.mark.filterwarnings("error::boat_ms.errors.BoatWarning")


def test_adam_steps_in_two_solves_equal_those_of_the_stock_optimizer():
    problem, outer = ridge(steps=5, inner_optimizer=lambda w: nn.Adam(w, 0.1))
    outer.set_lr(0.0)
    outer.step(problem.train, problem.val)
    outer.inner.adapt(problem.train)
    twin = Ridge().model
    stock = nn.Adam([twin.w], 0.1)
    for _ in range(10):
        stock((Tensor(problem.gradient(problem.x0, flat([twin.w])).astype(np.float32)),))
    assert_close(values(outer.inner), flat([twin.w]))


@pytest.mark.parametrize("warm_start", [True, False])
def test_where_the_next_solve_starts(warm_start):
    rates = [0.4, 0.1, 0.2, 0.3, 0.05, 0.15]
    problem, outer = ridge(warm_start=warm_start, inner_optimizer=lambda w: nn.SGD(w, rates))
    outer.step(problem.train, problem.val)
    x, w = values(outer), values(outer.inner)
    assert_close(w, descend(problem, problem.x0, rates[:3]))
    outer.step(problem.train, problem.val)
    want = descend(problem, x, rates[3:], w) if warm_start else descend(problem, x, rates[:3])
    assert_close(values(outer.inner), want)


def test_hypergradient_and_evaluate_change_nothing(tmp_path):
    problem, outer = ridge(callbacks=[lambda: pytest.fail("fired")])
    before = snapshot(outer, tmp_path)
    outer.hypergradient(problem.train, problem.val)
    outer.evaluate(problem.train, problem.val)
    assert snapshot(outer, tmp_path) == before


def test_with_no_inner_steps_only_the_direct_gradient_is_left():
    problem, outer = ridge(steps=0)
    result = outer.step(problem.train, problem.val)
    assert result.outer_loss == pytest.approx(problem.outer_loss(np.zeros(4)))
    assert not flat(outer.grads).any()


def test_one_inner_optimizer_serves_several_outer_ones():
    problem, first = ridge()
    other = Holder(x=problem.x0 + 1)
    second = boat.OuterOptimizer(other, val_loss, Descent([other.x]), first.inner)
    for outer, x in (first, problem.x0), (second, problem.x0 + 1), (first, problem.x0):
        want = central_difference(lambda x: problem.outer_loss(descend(problem, x, [0.4] * 3)), x)
        assert_close(outer.hypergradient(problem.train, problem.val), want)


class TestLongSolves:
    def nodes(self, programs):
        return [node for each in programs for node in passes.every_node(each.outputs)]

    @pytest.mark.parametrize("method", [boat.Unroll, boat.CG])
    def test_a_step_is_one_program_that_does_not_grow_with_the_steps(self, method, programs):
        sizes = []
        for steps in 20, 1000:
            problem, outer = ridge(method(), steps=steps, outer_optimizer=None)
            programs.clear()
            outer.step(problem.train, problem.val)
            got = outer.grads
            outer.step(problem.train, problem.val)
            assert len(programs) == 1
            sizes.append(len(self.nodes(programs)))
        assert sizes[0] == sizes[1]
        assert_close(got, Ridge().hypergradient())

    def test_recomputing_gives_the_same_from_few_iterates(self, programs):
        found = []
        for recompute in False, True:
            problem, outer = ridge(boat.Unroll(recompute=recompute), steps=400)
            outer.inner.set_lr(0.005)  # so that the first steps still matter at the end
            programs.clear()
            grads = outer.hypergradient(problem.train, problem.val)
            found += [max(node.size for node in self.nodes(programs)) // 4, grads]
        plain_count, plain, count, recomputed = found
        assert plain_count >= 400 and count <= 2 * math.isqrt(400)
        assert_close(recomputed, flat(plain), 1e-6)

    def test_adapting_keeps_no_trajectory(self, programs):
        problem, outer = ridge()
        outer.inner.adapt(problem.train, steps=1000)
        kept = [
            node for each in programs for node in passes.every_node(passes.pruned(each.outputs))
        ]
        assert max(node.size for node in kept) < 1000
        assert_close(values(outer.inner), problem.solution(problem.x0))


def squares(batch, hyper, model):
    return (ops.exp(hyper.x) * model(batch) ** 2).mean()


def network(layer, *, method=None, **options):
    model, hyper = nn.SequentialCell(nn.Dense(3, 3), layer, nn.Tanh()), Holder(x=np.zeros(3))
    boat.op_utils.copy_parameter_from_list(model[0], [np.eye(3) + 0.25, np.zeros(3)])
    model.set_train()
    optimizer = nn.SGD(model.trainable_params(), 0.1)
    inner = boat.InnerOptimizer(model, squares, optimizer, steps=2, check=False, **options)
    return boat.OuterOptimizer(hyper, squares, Descent([hyper.x]), inner, method=method)


DATA = np.random.default_rng(0).normal(1, 1, (8, 3))


class TestBatchNorm:
    @pytest.mark.parametrize(
        "method", [boat.Unroll(recompute=True), boat.Neumann(1, 0.01, damping=10.0)], ids=repr
    )
    def test_statistics_move_once_for_each_real_step(self, method):
        norm = nn.BatchNorm1d(3, momentum=0.9)
        outer = network(norm, method=method)
        outer.inner.set_lr(0.0)
        outer.step(DATA, 5 * DATA)
        seen = DATA @ (np.eye(3) + 0.25)
        assert_close(norm.moving_mean.asnumpy(), 0.19 * seen.mean(0))
        assert_close(norm.moving_variance.asnumpy(), 0.81 + 0.19 * seen.var(0, ddof=1))

    @pytest.mark.parametrize("mode", ["compiled", "eager"])
    @pytest.mark.parametrize("shape", [(4, 3, 2, 1), (1, 3, 1, 1)])
    def test_statistics_of_images(self, mode, shape):
        norm, images = nn.BatchNorm2d(3, momentum=0.5).set_train(), np.resize(DATA, shape)
        sgd = nn.SGD(norm.trainable_params())
        inner = boat.InnerOptimizer(norm, lambda x, _, m: m(x).sum(), sgd, steps=1, mode=mode)
        inner.backward_step(images)
        variance = images.var((0, 2, 3), ddof=int(len(images) > 1))
        assert_close(norm.moving_mean.asnumpy(), images.mean((0, 2, 3)) / 2)
        assert_close(norm.moving_variance.asnumpy(), (1 + variance) / 2)

    def test_nothing_else_moves_them(self):
        norm = nn.BatchNorm1d(3)
        outer = network(norm)
        with outer.inner.adapted(DATA) as model:
            model(Tensor(DATA.astype(np.float32)))
        outer.inner.adapt(DATA)
        outer.step(boat.Tasks([DATA]), boat.Tasks([DATA]))
        assert flat([norm.moving_mean, norm.moving_variance]).tolist() == [0, 0, 0, 1, 1, 1]

    @pytest.mark.parametrize("policy", ["batch", "frozen"])
    def test_an_adapted_model_normalises_as_the_losses_do(self, policy):
        norm = nn.BatchNorm1d(3).set_train(policy == "frozen")
        sgd = nn.SGD(norm.trainable_params())
        inner = boat.InnerOptimizer(
            norm, lambda x, _, m: m(x).sum(), sgd, batch_norm=policy, mode="eager", check=False
        )
        with inner.adapted(DATA, steps=0):
            found = norm(Tensor(DATA.astype(np.float32))).asnumpy()
        assert_close(found, DATA if policy == "frozen" else (DATA - DATA.mean(0)) / DATA.std(0))
        assert norm.training == (policy == "frozen")


class TestDropout:
    def test_hessian_products_share_a_mask(self):
        class Probe(boat.Method):
            def hypergradient(self, problem, state):
                end = problem.solve(steps=1)
                u, v = map(xp.array, np.random.default_rng(0).normal(size=(2, 12)))
                hessian = problem.hessian(end)
                first = float(xp.dot(u, hessian(v)))
                self.products = first, float(xp.dot(v, hessian(u)))
                return Estimate(xp.zeros_like(problem.x), end)

        outer = network(nn.Dropout(p=0.5), method=Probe())
        outer.hypergradient(DATA, DATA)
        first, second = outer.method.products
        assert first == pytest.approx(second, 1e-4) and first

    def test_the_reverse_pass_sees_the_forward_masks_and_each_step_draws_anew(self):
        outer = network(nn.Dropout(p=0.5), seed=3)
        outer.inner.set_lr(1.0)

        def loss(x):
            boat.op_utils.copy_parameter_from_list(outer.model, [x])
            return outer.evaluate(DATA, DATA)[0]

        want = central_difference(loss, np.zeros(3), 1e-2)  # in float32, hence the tolerance
        before = loss(np.zeros(3))
        assert_close(outer.hypergradient(DATA, DATA), want, 1e-3)
        outer.set_lr(0.0)
        outer.inner.set_lr(0.0)
        losses = {outer.step(DATA, DATA).outer_loss for _ in range(3)}
        assert len(losses | {before}) == 4


def test_parameters_made_from_transposed_tensors_move_and_load(tmp_path):
    start = np.arange(6, dtype="f").reshape(2, 3)

    def build():
        model, hyper = nn.Cell(), nn.Cell()
        model.w, hyper.x = (Parameter(Tensor(x).swapaxes(0, 1)) for x in (start, 0 * start))
        inner = boat.InnerOptimizer(
            model, lambda b, h, m: ((m.w - h.x) ** 2).sum() / 2, nn.SGD([model.w], 0.5), steps=1
        )
        sgd = nn.SGD([hyper.x], 1.0)
        return boat.OuterOptimizer(hyper, lambda b, h, m: m.w.sum(), sgd, inner), model, hyper

    outer, *moved = build()
    outer.step(None, None)
    outer.save(tmp_path / "run.ckpt")
    outer, *loaded = build()
    outer.load(tmp_path / "run.ckpt")
    for model, hyper in moved, loaded:
        np.testing.assert_array_equal(model.w.asnumpy(), start.T / 2)
        np.testing.assert_array_equal(hyper.x.asnumpy(), np.full((3, 2), -0.5))
