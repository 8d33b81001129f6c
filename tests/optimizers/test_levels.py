"""Several inner levels, chained or side by side."""

import numpy as np
import pytest
from mindspore import nn, ops
from support.optimizers import Descent, assert_close, snapshot
from support.problems import Holder, Ridge, central_difference, flat, ridge_loss, val_loss

import boat_ms as boat

pytestmark = pytest.mark.filterwarnings("error::boat_ms.errors.BoatWarning")


class Chain:
    """A ridge regression, and a second one that is drawn towards the first."""

    def __init__(self, method, *, steps=100, callbacks=None):
        self.a, self.b = Ridge(0), Ridge(1)
        first, second, self.hyper = self.a.model, self.b.model, self.a.hyper
        self.train, self.val = [self.a.train, self.b.train], self.b.val

        def drawn(batch, hyper, model):
            pull = (ops.exp(-hyper.x) * (model.w - first.w) ** 2).sum()
            return val_loss(batch, hyper, model) + 0.1 * pull

        def judge(batch, hyper, model):
            return val_loss(batch, hyper, model) + 0.1 * (first.w * hyper.x).sum()

        options = {"steps": steps, "seed": 0, "check": False}
        self.levels = [
            boat.InnerOptimizer(
                first, ridge_loss, nn.SGD([first.w], 0.4), callbacks=callbacks, **options
            ),
            boat.InnerOptimizer(second, drawn, nn.Momentum([second.w], 0.3, 0.2), **options),
        ]
        self.outer = boat.OuterOptimizer(
            self.hyper, judge, Descent([self.hyper.x]), self.levels, method=method
        )

    def loss(self, x):
        (X, y), w, pull = self.b.train, self.a.solution(x), 0.2 * np.exp(-x)
        z = np.linalg.solve(X.T @ X / len(X) + np.diag(pull), X.T @ y / len(X) + pull * w)
        return self.b.outer_loss(z) + 0.1 * w @ x

    def want(self):
        return central_difference(self.loss, self.a.x0)


@pytest.mark.parametrize(
    "method", [boat.Unroll(), boat.CG(), [boat.CG(), boat.Unroll()], [boat.Forward(), "CG"]]
)
def test_a_chain_matches_its_closed_form(method):
    chain = Chain(method)
    assert chain.outer.evaluate(chain.train, chain.val) == pytest.approx(
        chain.loss(chain.a.x0), 1e-5
    )
    result = chain.outer.step(chain.train, chain.val)
    assert_close(chain.outer.grads, chain.want())
    assert_close(flat([chain.a.model.w]), chain.a.solution(chain.a.x0))
    assert {"inner_loss", "inner_loss_0"} <= result.metrics.keys()
    assert [level.step_count for level in chain.outer.inners] == [100, 100]


def test_tasks_callbacks_and_the_check_work_with_a_chain():
    chain = Chain(
        boat.CG(), callbacks=[boat.callbacks.FunctionCallback(lambda cost: cost, steps_per_call=50)]
    )
    tasks = [boat.Tasks([batch] * 2) for batch in (*chain.train, chain.val)]
    assert_close(chain.outer.hypergradient(tasks[:2], tasks[2]), chain.want())
    assert boat.check_hypergradient(chain.outer, chain.train, chain.val, steps=100).error < 1e-2
    chain.outer.step(chain.train, chain.val)
    assert_close(chain.outer.grads, chain.want())
    assert len(chain.levels[0].callback_history["<lambda>"]) == 2


def test_a_fit_resumes_exactly(tmp_path):
    def fitted(chain, steps):
        chain.outer.fit([chain.train], [chain.val], steps=steps, steps_per_epoch=2, progress=False)
        return chain.outer

    fitted(Chain(None, steps=3), 2).save(tmp_path / "a.ckpt")
    (resumed := Chain(None, steps=3)).outer.load(tmp_path / "a.ckpt")
    assert snapshot(fitted(resumed, 2), tmp_path) == snapshot(
        fitted(Chain(None, steps=3), 4), tmp_path
    )
    with pytest.raises(boat.CheckpointError, match="2 inner levels, not 1"):
        Ridge().build().load(tmp_path / "a.ckpt")


def test_a_later_level_may_go_on_from_an_earlier_one_s_parameters():
    a, b = Ridge(0), Ridge(1)
    levels = [
        boat.InnerOptimizer(a.model, loss, nn.SGD([a.model.w], 0.3), steps=3, check=False)
        for loss in (ridge_loss, val_loss)
    ]
    outer = boat.OuterOptimizer(a.hyper, val_loss, Descent([a.hyper.x]), levels)

    def loss(x):
        w = np.zeros(4)
        for k in range(6):
            w = w - 0.3 * (a.gradient(x, w) if k < 3 else b.gradient(np.full(4, -np.inf), w))
        return b.outer_loss(w)

    assert_close(outer.hypergradient([a.train, b.train], b.val), central_difference(loss, a.x0))


@pytest.mark.parametrize("method", [boat.Unroll(), boat.CG()])
def test_independent_levels_add_their_hypergradients(method):
    a, b = Ridge(0), Ridge(1)
    levels = [
        boat.InnerOptimizer(p.model, ridge_loss, nn.SGD([p.model.w], 0.4), steps=100)
        for p in (a, b)
    ]

    def judge(batch, hyper, model):
        return val_loss(batch[0], hyper, a.model) + val_loss(batch[1], hyper, model)

    outer = boat.OuterOptimizer(a.hyper, judge, Descent([a.hyper.x]), levels, method=method)
    got = outer.hypergradient([a.train, b.train], (a.val, b.val))
    assert_close(got, a.hypergradient() + b.hypergradient(a.x0))


def test_a_loss_sees_a_later_level_as_it_was_when_the_step_began():
    a, later = Ridge(), Holder(w=np.ones(4))

    def first(batch, hyper, model):
        return val_loss(batch, hyper, model) + 0.5 * (hyper.x.exp() * later.w * model.w**2).sum()

    levels = [
        boat.InnerOptimizer(a.model, first, nn.SGD([a.model.w], 0.4), steps=100),
        boat.InnerOptimizer(later, val_loss, nn.SGD([later.w]), steps=2, callbacks=[lambda: 0]),
    ]
    outer = boat.OuterOptimizer(
        a.hyper, lambda b, h, m: val_loss(b, h, a.model), Descent([a.hyper.x]), levels
    )
    outer.step([a.train, a.train], a.val)
    assert_close(outer.grads, a.hypergradient())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Chain([boat.CG()] * 3), "3 methods for 2"),
        (lambda: Chain([boat.F2SA(), boat.CG()]), "known only at the end"),
        (lambda: Chain(None).outer.step([None], None), "one batch for each"),
    ],
)
def test_misuse_is_refused(call, message):
    with pytest.raises(boat.BoatError, match=message):
        call()
