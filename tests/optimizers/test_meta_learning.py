"""Initialisations, task batches, and adapting at test time."""

import numpy as np
import pytest
from mindspore import Tensor, nn, ops
from support.optimizers import Affine, Descent, assert_close, fit_loss, snapshot, values
from support.problems import Holder, central_difference

import boat_ms as boat

pytestmark = pytest.mark.filterwarnings("error::boat_ms.errors.BoatWarning")


def maml(problem, *, head=None, method=None, **options):
    model = problem.model
    optimizer = nn.SGD(head or model.trainable_params(), 0.2)
    inner = boat.InnerOptimizer(model, fit_loss, optimizer, steps=3, check=False, **options)
    return boat.OuterOptimizer(
        model, fit_loss, Descent(model.trainable_params()), inner, method=method
    )


def adapted(y, batch, rate=0.2, steps=3):
    for _ in range(steps):
        y = y - rate * Affine.gradient(batch, y)
    return y


def meta_gradient(y0, trains, vals, rate=0.2):
    def loss(y):
        pairs = zip(trains, vals, strict=True)
        return np.mean([Affine.loss(val, adapted(y, train, rate)) for train, val in pairs])

    return central_difference(loss, y0), loss(y0)


def batches(seed, sizes):
    random = np.random.default_rng(seed)
    return [(random.normal(size=(n, 4)), random.normal(size=n)) for n in sizes]


def test_the_meta_gradient_carries_the_second_order_factor():
    problem = Affine()
    outer = maml(problem)
    design = np.column_stack([problem.train[0], np.ones(30)])
    factor = np.linalg.matrix_power(np.eye(5) - 0.2 * design.T @ design / 30, 3)
    want = factor @ problem.gradient(problem.val, adapted(problem.y0, problem.train))
    outer.step(problem.train, problem.val)
    assert_close(outer.grads, want)
    assert_close(values(outer), problem.y0 - 0.1 * want, 1e-6)  # the solve was not written back


def test_anil_adapts_the_head_and_learns_both():
    problem = Affine()
    outer = maml(problem, head=[problem.model.b])
    rates = np.array([0, 0, 0, 0, 0.2])
    want, _ = meta_gradient(problem.y0, [problem.train], [problem.val], rates)
    assert_close(outer.hypergradient(problem.train, problem.val), want)


def test_warm_start_concerns_only_what_is_no_initialisation():
    problem = Affine()
    model = problem.model
    inner = boat.InnerOptimizer(
        model, fit_loss, nn.SGD(model.trainable_params(), 0.2), steps=3, check=False
    )
    outer = boat.OuterOptimizer(model, fit_loss, Descent([model.w]), inner)
    want, _ = meta_gradient(problem.y0, [problem.train], [problem.val])
    outer.step(problem.train, problem.val)
    after = np.append(problem.y0[:4] - 0.1 * want[:4], adapted(problem.y0, problem.train)[4])
    assert_close(values(inner), after, 1e-6)


def test_the_head_that_a_loss_does_not_use_gets_zero():
    problem = Affine()
    problem.model = Holder(w=problem.y0[:4], b=problem.y0[4:], other=[1.0, 2.0])
    *used, other = maml(problem).hypergradient(problem.train, problem.val)
    assert_close(used, meta_gradient(problem.y0, [problem.train], [problem.val])[0])
    assert other.tolist() == [0, 0]


@pytest.mark.parametrize("method", [boat.Unroll(truncate=2), boat.CG(), boat.Neumann()], ids=repr)
def test_a_method_that_gives_an_initialisation_no_gradient_is_refused(method):
    with pytest.raises(ValueError, match="initialisation"):
        maml(Affine(), method=method)


def stacked(tasks):
    return boat.Tasks.stacked(tuple(map(np.stack, zip(*tasks, strict=True))))


def as_tensors(tasks):
    return boat.Tasks([tuple(Tensor(a.astype(np.float32)) for a in task) for task in tasks])


@pytest.mark.parametrize(
    ("sizes", "wrap"),
    [
        ([6, 6, 6], boat.Tasks),
        ([6, 6, 6], stacked),
        ([6, 6, 6], as_tensors),
        ([6, 30, 6, 6], boat.Tasks),
        ([6], boat.Tasks),
    ],
)
def test_tasks_give_the_mean_of_a_loop(sizes, wrap):
    problem, trains, vals = Affine(), batches(1, sizes), batches(2, sizes)
    outer = maml(problem)
    each = [Affine.loss(v, adapted(problem.y0, t)) for t, v in zip(trains, vals, strict=True)]
    assert_close(outer.evaluate(wrap(trains), wrap(vals)), each)
    want, loss = meta_gradient(problem.y0, trains, vals)
    result = outer.step(wrap(trains), wrap(vals))
    assert_close(outer.grads, want)
    assert result.outer_loss == pytest.approx(loss, 1e-5)
    assert outer.inner.step_count == 3 * len(sizes)


def test_tasks_under_an_implicit_method_write_nothing_back():
    problem, trains, vals = Affine(), batches(1, [30, 30]), batches(2, [30, 30])
    outer = problem.build(nn.SGD(problem.model.trainable_params(), 0.4), boat.CG(5), steps=20)
    loop = [outer.hypergradient(t, v)[0].asnumpy() for t, v in zip(trains, vals, strict=True)]
    outer.step(boat.Tasks(trains), boat.Tasks(vals))
    assert_close(outer.grads, np.mean(loop, axis=0))
    assert values(outer.inner).tolist() == problem.y0.tolist()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda outer, b: outer.step(boat.Tasks([b]), b), "Wrap all"),
        (lambda outer, b: outer.step(boat.Tasks([b]), boat.Tasks([b, b])), "1 training tasks"),
        (lambda outer, b: outer.inner.adapt(boat.Tasks([b])), "one task at a time"),
        (lambda outer, b: boat.Tasks([]), "is empty"),
        (lambda outer, b: boat.Tasks(b[0]), "Tasks.stacked"),
        (lambda outer, b: boat.Tasks.stacked((b[0], b[0].T)), "first axes"),
    ],
)
def test_bad_tasks_are_refused(call, message):
    problem = Affine()
    with pytest.raises(boat.BoatError, match=message):
        call(maml(problem), problem.train)


def test_adapted_lends_the_model_and_adapt_overwrites_it(tmp_path):
    problem = Affine()
    outer, want = maml(problem), adapted(problem.y0, problem.train)
    before = snapshot(outer, tmp_path)
    with pytest.raises(KeyError), outer.inner.adapted(problem.train) as model:
        assert_close(model.trainable_params(), want)
        raise KeyError
    assert snapshot(outer, tmp_path) == before
    loss = outer.inner.adapt(problem.train)
    assert_close(values(outer.inner), want)
    assert loss == pytest.approx(problem.loss(problem.train, want), 1e-5)


def test_evaluate_takes_other_steps_and_a_metric():
    problem = Affine()
    found = maml(problem).evaluate(
        problem.train, None, steps=1, metric=lambda batch, hyper, model: ops.abs(model.w).sum()
    )
    assert_close(found, [abs(adapted(problem.y0, problem.train, steps=1)[:4]).sum()])
