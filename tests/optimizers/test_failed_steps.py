"""A step that cannot work says why, and changes nothing."""

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn, ops
from support.optimizers import Descent, ridge, snapshot
from support.problems import Holder, Ridge, ridge_loss, val_loss

import boat_ms as boat
from boat_ms.callbacks import Event


def spoiled(batch):
    data = batch[0].copy()
    data[3, 1] = np.nan
    return data, batch[1]


def build(inner_loss=ridge_loss, outer_loss=val_loss, method=None):
    problem = Ridge()
    optimizer = nn.SGD([problem.model.w], 0.4, 0.5)
    inner = boat.InnerOptimizer(problem.model, inner_loss, optimizer, steps=3, check=False)
    outer = Descent([problem.hyper.x])
    return problem, boat.OuterOptimizer(problem.hyper, outer_loss, outer, inner, method=method)


CALLS = {
    "step": lambda outer, train, val: outer.step(train, val),
    "backward": lambda outer, train, val: outer.backward(train, val),
    "tasks": lambda outer, train, val: outer.step(boat.Tasks([train]), boat.Tasks([val])),
    "evaluate": lambda outer, train, val: outer.evaluate(train, val),
    "adapt": lambda outer, train, val: outer.inner.adapt(train),
    "adapted": lambda outer, train, val: outer.inner.adapted(train).__enter__(),
}


@pytest.mark.parametrize("call", CALLS)
def test_a_nan_is_named_and_rolled_back(call, tmp_path):
    problem, outer = build()
    outer.step(problem.train, problem.val)

    def fails(where, train=problem.train, val=problem.val):
        before = snapshot(outer, tmp_path)
        with pytest.raises(boat.NonFiniteError, match=where):
            CALLS[call](outer, train, val)
        assert snapshot(outer, tmp_path) == before

    fails("the training batch", train=spoiled(problem.train))
    if not call.startswith("adapt"):
        fails("the validation batch", val=spoiled(problem.val))
        fails("the outer loss", val=(problem.val[0], 1e30 * problem.val[1]))
    outer.inner.set_lr(1e30)
    fails("the inner loss at inner step 2 .* Lower the inner learning rate")
    outer.inner.set_lr(0.4)
    assert outer.step(problem.train, problem.val).step == 2
    ops.assign(problem.model.w, problem.model.w * np.inf)
    fails("the inner parameter 'w' before this step")


def test_a_hypergradient_whose_square_overflows_is_refused_unless_clipped(tmp_path):
    problem, outer = build(outer_loss=lambda batch, hyper, model: 1e25 * model.w.sum())
    before = snapshot(outer, tmp_path)
    with pytest.raises(boat.NonFiniteError, match="square of the hypergradient of 'x'"):
        outer.step(problem.train, problem.val)
    assert snapshot(outer, tmp_path) == before
    with pytest.raises(boat.NonFiniteError, match="square"):
        outer.backward_step(problem.train, problem.val)
    outer.backward_step_clip(problem.train, problem.val, 1.0)
    assert 0 < np.abs(problem.hyper.x.asnumpy() - problem.x0).max() <= 1


def test_a_metric_cannot_hide_a_diverged_solve():
    problem, outer = build()
    outer.inner.set_lr(1e30)
    with pytest.raises(boat.NonFiniteError, match="inner step 2"):
        outer.evaluate(problem.train, None, metric=lambda b, h, model: (model.w > 0).float().sum())


@pytest.mark.parametrize(
    ("losses", "where"),
    [
        ({"inner_loss": lambda b, h, m: (h.x / (m.w * m.w)).sum()}, "inner loss at inner step 1"),
        (
            {"outer_loss": lambda b, h, m: (ops.log(h.x * h.x) * 0 + 1 / (1 / (h.x - h.x))).sum()},
            "hypergradient of 'x', though both losses are finite",
        ),
    ],
)
def test_a_singularity_is_named(losses, where):
    problem, outer = build(**losses)
    with pytest.raises(boat.NonFiniteError, match=where):
        outer.step(problem.train, problem.val)


@pytest.mark.parametrize("call", ["step", "backward"])
@pytest.mark.parametrize("event", [Event.LOSS_BEGIN, Event.BACKWARD_END])
def test_an_outer_callback_that_raises_undoes_what_inner_ones_did(call, event, tmp_path):
    class Slower(boat.Callback):
        def update_optimizer(self, optimizer, **kwargs):
            optimizer.set_lr(optimizer.get_lr() / 2)

        def update_cost_fn(self, **kwargs):
            return val_loss

    class Fail(boat.Callback):
        events = (event,)

        def on(self, event, phase, optimizer):
            raise KeyError

    problem, outer = ridge(callbacks=[Slower()], outer={"callbacks": [Fail()]})
    before = snapshot(outer, tmp_path)
    with pytest.raises(KeyError):
        CALLS[call](outer, problem.train, problem.val)
    assert snapshot(outer, tmp_path) == before


def test_a_list_of_outer_rates_that_runs_out_leaves_the_inner_level_too(tmp_path):
    problem, outer = ridge(outer_optimizer=lambda x: nn.SGD(x, [0.1]))
    outer.step(problem.train, problem.val)
    before = snapshot(outer, tmp_path)
    with pytest.raises(ValueError, match="run out"):
        outer.step(problem.train, problem.val)
    assert snapshot(outer, tmp_path) == before


def test_a_step_within_a_step_is_refused():
    problem, outer = ridge(
        outer={"callbacks": [lambda optimizer: optimizer.step(*optimizer.batch)]}
    )
    with pytest.raises(RuntimeError, match="within another"):
        outer.step(problem.train, problem.val)
    assert outer.step_count == 0


def test_an_outer_level_that_cannot_learn_is_refused_early():
    problem, outer = build(inner_loss=val_loss)
    with pytest.raises(ValueError, match=r"No outer parameter reaches either loss: \['x'\]"):
        outer.step(problem.train, problem.val)
    boat.op_utils.stop_model_grad(problem.hyper)
    with pytest.raises(ValueError, match="No outer parameter is trainable"):
        outer.step(problem.train, problem.val)
    with pytest.raises(ValueError, match="No outer parameter is trainable"):
        boat.OuterOptimizer(problem.hyper, val_loss, outer.optimizer, outer.inner)


@pytest.mark.parametrize(
    ("method", "expected"),
    [
        (boat.methods.IAD(), 2 * 0.8 * 0.8 * 2),
        (boat.methods.BoatGAFFO(sigma=0.0, maximize=False), 2 * 0.8 * 2),
        # Only the multiplier of y <= x reaches x, and its first value is y - x.
        (boat.methods.GAFFO(constraints=lambda batch, hyper, model: model.w - hyper.x), -2),
    ],
)
def test_outer_parameters_that_only_the_method_reads_are_learned(method, expected):
    def loss(batch, hyper, model):
        return ((model.w - 1) ** 2).sum()

    model, hyper = Holder(w=[5.0]), Holder(x=[3.0])
    inner = boat.InnerOptimizer(model, loss, nn.SGD([model.w], 0.1), steps=1, check=False)
    outer = boat.OuterOptimizer(hyper, loss, nn.SGD([hyper.x], 0.1), inner, method=method)
    assert float(outer.hypergradient(None, None)[0]) == pytest.approx(expected)


def test_a_start_whose_inner_twin_is_frozen_is_refused():
    model, hyper = Holder(w=np.ones(4), v=[0.0]), Holder(x=np.ones(4), u=[0.0])
    inner = boat.InnerOptimizer(model, val_loss, nn.SGD([model.w, model.v], 0.1), check=False)
    optimizer = nn.SGD([hyper.x, hyper.u], 0.1)
    outer = boat.OuterOptimizer(hyper, val_loss, optimizer, inner, method=boat.methods.IAD())
    model.v.requires_grad = False
    with pytest.raises(ValueError, match="'v' is frozen"):
        outer.step(Ridge().train, Ridge().val)


def test_a_parameter_whose_shape_or_type_changes_is_followed_or_refused():
    model, hyper, third = Holder(w=[0.0]), Holder(x=[1.0]), Holder(t=np.ones(3))

    def loss(batch, hyper, model):
        return third.t.astype(ms.float32).sum() * ((model.w - hyper.x) ** 2).sum() / 2

    inner = boat.InnerOptimizer(model, loss, nn.SGD([model.w], 0.1), steps=1, check=False)
    outer = boat.OuterOptimizer(hyper, lambda b, h, m: m.w.sum(), nn.SGD([hyper.x], 0.1), inner)
    assert float(outer.hypergradient(None, None)[0]) == pytest.approx(0.3)
    third.t.set_data(ms.Tensor(np.ones(5, np.float32)))
    assert float(outer.hypergradient(None, None)[0]) == pytest.approx(0.5)
    third.t.set_dtype(ms.float16)
    assert float(outer.hypergradient(None, None)[0]) == pytest.approx(0.5)
    hyper.x.set_dtype(ms.float16)
    with pytest.raises(TypeError, match="'x' has become Float16"):
        outer.step(None, None)


def test_a_float16_model_is_refused_with_the_reason():
    model = nn.Dense(2, 2, dtype=ms.float16)
    with pytest.raises(TypeError, match=r"'weight' is Float16.*underflow"):
        boat.InnerOptimizer(model, val_loss, nn.SGD(model.trainable_params()))


@pytest.mark.parametrize(
    "options",
    [
        {"steps": -1},
        {"steps": 2.5},
        {"warm_start": "no"},
        {"mode": "jit"},
        {"batch_norm": "eval"},
        {"seed": -1},
        {"method": boat.CG},
        {"inner_optimizer": lambda w: "sgd"},
    ],
    ids=lambda options: next(iter(options)),
)
def test_bad_options_are_refused(options):
    with pytest.raises(boat.BoatError):
        ridge(**options)


def test_a_loss_must_be_a_function():
    model = Holder(w=[1.0])
    with pytest.raises(TypeError, match="inner loss must be a function"):
        boat.InnerOptimizer(model, 3.0, nn.SGD([model.w]))


@pytest.mark.filterwarnings("ignore::boat_ms.errors.PerformanceWarning")
@pytest.mark.parametrize(
    "reduce", [lambda z: z.mean(), lambda z: z.sum() * (1 / len(z)), lambda z: z.max()]
)
def test_an_empty_batch_is_named(reduce):
    def loss(batch, hyper, model):
        return reduce(ops.exp(batch * model.w * hyper.x))

    hyper, model, full = Holder(x=[1.0]), Holder(w=[1.0]), np.ones((2, 1), np.float32)
    inner = boat.InnerOptimizer(model, loss, nn.SGD([model.w], 0.1))
    outer = boat.OuterOptimizer(hyper, loss, nn.SGD([hyper.x], 0.1), inner)
    for call, batches in [
        (outer.step, (full[:0], full)),
        (outer.step, (full, full[:0])),
        (inner.backward, (full[:0],)),
    ]:
        with pytest.raises(boat.BoatError, match=r"batch .*is empty"):
            call(*batches)
    assert float(model.w) == float(hyper.x) == 1


def test_a_nan_that_an_activation_could_drop_fails_a_later_batch():
    model = Holder(w=[1.0, 2])
    inner = boat.InnerOptimizer(
        model, lambda batch, _, m: (m.w * ops.hardsigmoid(batch)).sum(), nn.SGD([model.w], 0.1)
    )
    assert inner.backward(np.float32([3, 0])) == 2
    with pytest.raises(boat.NonFiniteError, match="the training batch"):
        inner.backward(np.float32([3, np.nan]))
