"""The options that save memory give the same hypergradient from smaller programs."""

import numpy as np
import pytest
from mindspore import nn, ops
from support.optimizers import Descent, assert_close, ridge
from support.problems import Holder, Ridge, central_difference, flat

import boat_ms as boat
from boat_ms._engine.ir import passes
from boat_ms._engine.ir.graph import INPUT, ordered

pytestmark = pytest.mark.filterwarnings("error::boat_ms.errors.BoatWarning")
WIDE = 48


def sizes(programs):
    """Of all that the programs compute, in loops too."""
    every = (x for each in programs for x in passes.every_node(passes.pruned(each.outputs)))
    return [x.size for x in every if x.op is not INPUT]


def plain(batch, hyper, model):
    return ((model(batch[0])[:, 0] - batch[1]) ** 2).mean()


def weighted(batch, hyper, model):
    return (ops.sigmoid(hyper.x[batch[2]]) * (model(batch[0])[:, 0] - batch[1]) ** 2).mean()


def network(samples, *, loss=weighted, method=None, recompute=False, layer=nn.Tanh, **options):
    random = np.random.default_rng(0)
    blocks = [nn.SequentialCell(nn.Dense(2, WIDE), layer(), nn.Dense(WIDE, 2)) for _ in range(2)]
    model, hyper = nn.SequentialCell(blocks).set_train(), Holder(x=random.normal(size=samples))
    boat.op_utils.copy_parameter_from_list(
        model, [random.normal(0, 0.2, q.shape).astype("f") for q in model.trainable_params()]
    )
    for block in blocks * recompute:
        block.recompute()
    batch = random.normal(size=(samples, 2)), random.normal(size=samples), np.arange(samples)
    optimizer = nn.SGD(model.trainable_params(), 0.05)
    inner = boat.InnerOptimizer(model, loss, optimizer, **{"steps": 3, "seed": 0} | options)
    return boat.OuterOptimizer(hyper, plain, Descent([hyper.x]), inner, method=method), batch


class TestMicroBatches:
    @pytest.mark.parametrize("samples", [96, 100])
    def test_the_answer_is_the_whole_batch_s_and_no_activation_is(self, samples, programs):
        whole, batch = network(samples, check=False)
        want = flat(whole.hypergradient(batch, batch))
        programs.clear()
        outer = network(samples, micro_batch=16)[0]
        assert_close(outer.hypergradient(batch, batch), want, 1e-5)
        assert max(sizes(programs)) < samples * WIDE / 2
        tasks = boat.Tasks([batch, batch])
        assert_close(outer.hypergradient(tasks, tasks), want, 1e-5)

    @pytest.mark.parametrize("mode", ["compiled", "eager"])
    def test_under_an_implicit_method_and_in_the_eager_mode(self, mode):
        method, steps = (boat.CG(), 100) if mode == "compiled" else (None, 2)
        problem, outer = ridge(method, steps=steps, micro_batch=7, mode=mode)
        want = flat(ridge(method, steps=steps)[1].hypergradient(problem.train, problem.val))
        assert_close(outer.hypergradient(problem.train, problem.val), want, 1e-3)

    def test_each_part_has_dropout_masks_of_its_own(self):
        model = Holder(w=np.ones(8))
        inner = boat.InnerOptimizer(
            model,
            lambda b, h, m: (ops.dropout(b, 0.5) @ m.w).mean(),
            nn.SGD([model.w]),
            micro_batch=1,
            seed=0,
        )
        inner.backward(np.ones((64, 8)))
        assert (abs(flat([model.w.grad]) - 1) < 0.5).all()

    @pytest.mark.parametrize(
        ("options", "message"),
        [
            ({"loss": lambda b, h, m: weighted(b, h, m) * len(b[0])}, "not a mean"),
            (
                {
                    "loss": lambda b, h, m: (
                        weighted(b, h, m) / (b[2] < 16).astype("float32").mean().clamp(0.1)
                    )
                },
                "not a mean",
            ),
            ({"layer": lambda: nn.BatchNorm1d(WIDE)}, "not a mean"),
            ({"loss": lambda b, h, m: (h.x * m(b[0])[:, 0]).mean()}, "indices in the batch"),
        ],
    )
    def test_a_loss_that_cannot_be_split_is_refused(self, options, message):
        outer, batch = network(32, micro_batch=16, **options)
        for _ in range(2):
            with pytest.raises(boat.BoatError, match=message):
                outer.step(batch, batch)


def test_a_recomputed_cell_keeps_no_activation_in_any_pass(programs):
    stored, batch = network(
        100, steps=1, check=False, layer=lambda: nn.SequentialCell(nn.Tanh(), nn.Dropout(p=0.2))
    )
    want = flat(stored.hypergradient(batch, batch))
    outer = network(
        100, steps=1, recompute=True, layer=lambda: nn.SequentialCell(nn.Tanh(), nn.Dropout(p=0.2))
    )[0]
    assert_close(outer.hypergradient(batch, batch), want, 1e-5)
    outer = network(100, steps=1, recompute=True)[0]
    programs.clear()
    outer.hypergradient(batch, batch)
    outside = ordered(passes.pruned(programs[-1].outputs))
    assert max(node.size for node in outside) < 100 * WIDE


@pytest.mark.parametrize("steps", [5, 1111])
def test_a_long_run_on_fresh_batches_is_differentiated_from_few_iterates(steps, programs):
    problem = Ridge(features=64, samples=8)
    batches = [tuple(a[k % 8][None] * (1 + k / steps) for a in problem.train) for k in range(steps)]

    def loss(x):
        w = np.zeros(64)
        for X, y in batches:
            w = w - 0.001 * (X.T @ (X @ w - y) + np.exp(x) * w)
        return problem.outer_loss(w)

    outer = problem.build(
        boat.Unroll(recompute="log"), steps=steps, inner_optimizer=lambda w: nn.SGD(w, 0.001)
    )
    outer.fit(batches, [problem.val], steps=1, inner_batches="fresh", progress=False)
    direction = np.random.default_rng(0).normal(size=64)
    want = central_difference(lambda t: loss(problem.x0 + t * direction), [0.0], 1e-4)
    assert flat(outer.grads) @ direction == pytest.approx(want[0], 1e-3)
    every = passes.every_node(passes.pruned(programs[-1].outputs))
    iterates = [x.size // 64 for x in every if x.op.name == "item" and x.shape[-1:] == (64,)]
    assert max(iterates) < 16


def test_an_implicit_method_differentiates_the_fixed_point_of_adamw():
    def rest(x):
        w = np.zeros(4)
        for _ in range(2000):
            g = problem.gradient(x, w)
            w = w - 0.1 * (g / (np.abs(g) + 0.5) + 0.4 * w)
        return problem.outer_loss(w)

    adamw = {"inner_optimizer": lambda w: nn.AdamWeightDecay(w, 0.05, 0.5, 0.9, 0.5, 0.4)}
    problem, outer = ridge(boat.CG(), steps=1000, **adamw)
    assert_close(
        outer.hypergradient(problem.train, problem.val), central_difference(rest, problem.x0), 1e-3
    )
