"""Losses as users write them give the right gradient or a clear error, and disturb nothing."""

import copy
import os
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import mindspore as ms
import numpy as np
import pytest
from mindspore import Parameter, Tensor, nn, ops
from support.checked_problem import DATA, W0, X0, assert_right, build, quadratic, scaled
from support.problems import Holder, flat, relative_error

import boat_ms as boat
from boat_ms._mindspore import capture

MODES = pytest.mark.parametrize("mode", ["compiled", "eager"])

PIPED = """
import os
import mindspore as ms
import numpy as np
from mindspore import nn

def settings():
    names = "mode", "device_target", "jit_syntax_level", "pynative_synchronize"
    return [ms.get_context(n) for n in names], ms.get_seed(), dict(os.environ), nn.Cell.__call__

before = settings()
import boat_ms as boat
assert settings() == before
ms.set_context(mode=ms.GRAPH_MODE)
for mode in "compiled", "eager":
    model = nn.Dense(1, 1, weight_init="ones", has_bias=False)
    loss = lambda batch, hyper, model: (model(batch) ** 2).sum()
    inner = boat.InnerOptimizer(model, loss, nn.SGD([model.weight], 0.1), steps=2, mode=mode)
    outer = boat.OuterOptimizer(model, loss, nn.SGD([model.weight], 1.0), inner)
    outer.step(np.ones((1, 1)), np.ones((1, 1)))
    print(round(1 - float(model.weight), 3), ms.get_context("mode") == ms.GRAPH_MODE)
"""


def test_piped_code_in_graph_mode_is_right_quiet_and_tidy(tmp_path):
    environment = os.environ | {"PYTHONPATH": str(Path(boat.__file__).parents[1])}
    done = subprocess.run(
        [sys.executable], input=PIPED, text=True, capture_output=True, cwd=tmp_path, env=environment
    )
    assert done.stdout.splitlines() == [f"{2 * 0.8**4:.3f} True"] * 2, done.stderr
    assert (done.stderr, os.listdir(tmp_path)) == ("", [])


@MODES
def test_a_penalty_on_all_parameters_and_a_teacher(mode):
    teacher = Holder(w=DATA)  # its parameter has the same name as the model's

    def loss(batch, hyper, model):
        return quadratic(teacher.w, hyper, model) + boat.op_utils.l2_reg(model.trainable_params())

    assert_right(build(loss, mode=mode), lambda x, w: x * (w - DATA) + 2 * w, tolerance=1e-3)


@MODES
def test_a_loss_that_raises_leaves_the_process_usable(mode):
    call, environment = nn.Cell.__call__, dict(os.environ)
    outer = build(lambda b, *cells: quadratic(b[0], *cells) * (1 / b[1]), mode=mode)
    with pytest.raises(ZeroDivisionError):
        outer.step((DATA, 0), None)
    assert (nn.Cell.__call__, dict(os.environ)) == (call, environment)
    assert_right(outer, scaled(1), (DATA, 1), 1e-3)
    assert ms.grad(ops.square)(Tensor(3.0)) == 6


class Jitted(nn.Cell):
    @ms.jit
    def construct(self, w):
        return w * 1


def recomputed(w):
    cell = nn.Identity()
    cell.recompute()
    return cell(w * 1)


def logged(w):
    cell = nn.Identity()
    cell.register_backward_hook(lambda *args: None)
    return cell(w)


@pytest.mark.parametrize(
    "same",
    [
        *(Jitted(), recomputed, logged, nn.Identity().set_grad(), ops.deepcopy),
        lambda w: w.value(),
        lambda w: ms.recompute(nn.Identity(), w * 1),
        lambda w: (w * 1).copy(),
        lambda w: w.contiguous().T,
        lambda w: w.astype(ms.float32),
    ],
)
def test_other_ways_to_a_parameter_keep_its_gradient(same):
    assert_right(build(lambda b, h, m: 0.5 * (h.x * (same(m.w) - b) ** 2).sum()), scaled(1))


@pytest.mark.parametrize("detach", [lambda w: w.data, ops.stop_gradient])
def test_a_detached_parameter_moves_with_the_solve(detach):
    if detach(parameter := ms.Parameter(1.0)) is parameter:
        pytest.skip("before MindSpore 2.8, `data` is the Parameter itself")
    outer = build(lambda b, h, m: quadratic(b, h, m) + (detach(m.w) * m.w).sum())
    second = W0 - 0.1 * (X0 * (W0 - DATA) + W0)
    assert_right(outer, lambda x, w: x * (w - DATA) + (W0 if w is W0 else second))
    end = second - 0.1 * (X0 * (second - DATA) + second)
    assert outer.evaluate(DATA, None) == pytest.approx(((end - 1) ** 2).sum(), rel=1e-5)


def test_work_done_in_another_thread_is_refused():
    def loss(batch, hyper, model):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(quadratic, batch, hyper, model).result()

    with pytest.raises(boat.SelfCheckError, match="frozen"):
        build(loss).step(DATA, None)


def test_a_no_grad_block_stops_the_gradient():
    def loss(batch, hyper, model):
        with ms._no_grad():
            fixed = hyper.x * 1
        return quadratic(batch, hyper, model) + (fixed * model.w).sum()

    with ms._no_grad():  # around the step, it has no effect
        assert_right(build(loss), lambda x, w: x * (w - DATA) + X0)


def test_a_gradient_inside_an_eager_loss_is_refused():
    slope = ms.grad(lambda w: (w**3).sum())
    outer = build(
        lambda b, h, m: quadratic(b, h, m) + slope(m.w * 1).sum(), mode="eager", check=False
    )
    with pytest.raises(boat.UnsupportedOperationError, match="takes a gradient itself"):
        outer.step(DATA, None)
    assert slope(Tensor(1.0)) == 3


@MODES
def test_a_loss_may_overwrite_its_batch(mode):
    def loss(batch, hyper, model):
        batch[1] = batch[1] * 2
        return quadratic(batch, hyper, model)

    batch = Tensor(DATA / [1, 2, 1], ms.float32)
    assert_right(build(loss, mode=mode), scaled(1), batch, 1e-3)
    np.testing.assert_array_equal(batch.asnumpy(), DATA / [1, 2, 1])


def test_a_write_to_an_intermediate_is_followed():
    def loss(batch, hyper, model):
        gap = model.w - batch
        gap[0] = gap[0] * 2
        gap *= 0.5
        return 2 * (hyper.x * gap**2).sum()

    assert_right(build(loss), scaled(np.array([4, 1, 1])))


@MODES
def test_a_write_to_a_parameter_is_refused(mode):
    outer = build(lambda b, h, m: ops.assign(m.w, b).sum() + quadratic(b, h, m), mode=mode)
    with pytest.raises(boat.UnsupportedOperationError, match="writes to Parameter 'w'"):
        outer.step(DATA, None)
    np.testing.assert_array_equal(outer.inner.model.w.asnumpy(), W0.astype("f"))


class Metered(Holder):
    def __init__(self):
        super().__init__(w=W0)
        self.last = Parameter(Tensor(0.0), name="last", requires_grad=False)
        self.count = Parameter(Tensor(0, ms.int32), name="count", requires_grad=False)

    def construct(self):
        self.last = self.w.sum()
        ops.assign_add(self.count, Tensor(1, ms.int32))


@MODES
def test_a_loss_may_store_a_metric(mode):
    outer = build(lambda b, h, m: m() or quadratic(b, h, m), model=(model := Metered()), mode=mode)
    assert_right(outer, scaled(1), tolerance=1e-3)
    assert (float(model.last), int(model.count)) == (0, 0)
    outer.step(DATA, None)
    assert float(model.last) == pytest.approx((W0 - 0.1 * X0 * (W0 - DATA)).sum())
    assert int(model.count) == 2


@MODES
@pytest.mark.parametrize("first", [True, False])
def test_a_loss_may_not_read_what_it_stores(mode, first):
    def loss(batch, hyper, model):
        before = model.last * 1
        model()
        return quadratic(batch, hyper, model) + (before if first else model.last)

    with pytest.raises(boat.UnsupportedOperationError, match="writes to Parameter 'last'"):
        build(loss, model=Metered(), mode=mode).step(DATA, None)


@MODES
def test_a_used_model_can_be_copied_and_pickled(mode):
    outer = build(lambda b, h, m: m() or quadratic(b, h, m), model=(model := Metered()), mode=mode)
    outer.step(DATA, None)
    then = model.w.asnumpy().copy()
    copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    outer.step(DATA, None)
    for other in copies:
        np.testing.assert_array_equal(other.w.asnumpy(), then)


def test_float16_parameters_are_refused_and_float16_arithmetic_works():
    model = nn.Dense(3, 1, dtype=ms.float16)
    with pytest.raises(boat.BoatError, match="float32"):
        boat.InnerOptimizer(model, quadratic, nn.SGD(model.trainable_params(), 0.1))

    class Square(nn.Cell):
        def construct(self, gap):
            return gap * gap

    square = Square().to_float(ms.float16)
    outer = build(lambda b, h, m: 0.5 * (h.x * square(m.w - b)).sum())
    assert_right(outer, scaled(1), tolerance=5e-3)


@pytest.mark.filterwarnings("ignore::boat_ms.PerformanceWarning")
def test_pipelines_in_other_threads_do_not_enter_a_trace():
    rows = np.arange(8, dtype="f").reshape(8, 1)
    pipeline = ms.dataset.NumpySlicesDataset(rows, ["row"], shuffle=False)
    pipeline = pipeline.map(lambda row: (ops.square(Tensor(row)) + 1).asnumpy())
    totals = []

    def consume():
        totals.append(sum(float(nn.ReLU()(row).sum()) for (row,) in pipeline))

    def loss(batch, hyper, model):
        gap = model.w - batch
        thread = threading.Thread(target=consume)
        thread.start()
        thread.join()
        return 0.5 * (hyper.x * gap**2).sum()

    assert_right(build(loss, check=False), scaled(1))
    assert set(totals) == {(rows**2 + 1).sum()}


def test_tensor_work_in_another_thread_goes_on_at_each_stage_of_a_trace(monkeypatch):
    results, switch = [], capture.set_jit_context

    def prefetch():
        with ThreadPoolExecutor(1) as pool:
            work = pool.submit(lambda: (Tensor(DATA, ms.float32) * 2).reshape(-1)[1:].asnumpy())
            results.append(tuple(work.result()))

    monkeypatch.setattr(
        capture, "set_jit_context", lambda new: (prefetch(), switch(new), prefetch())
    )
    assert_right(build(quadratic, check=False), scaled(1))
    assert set(results) == {(-4, 1)}


ROWS = np.array([[1.0, 2, 3], [3, -2, 0], [0, 1, 5], [2, 2, -1]])


@MODES
@pytest.mark.parametrize(
    ("policy", "training", "own", "moves"),
    [
        ("running", True, True, 2),
        ("running", False, False, 0),
        ("batch", False, True, 0),
        ("frozen", True, False, 0),
    ],
)
def test_batch_norm_policies(mode, policy, training, own, moves):
    norm = nn.BatchNorm1d(3).set_train(training)
    outer = build(lambda b, *cells: quadratic(norm(b)[0], *cells), mode=mode, batch_norm=policy)
    target = (ROWS - ROWS.mean(0))[0] / ROWS.std(0) if own else ROWS[0]
    assert_right(outer, lambda x, w: x * (w - target), ROWS, 1e-3)
    outer.inner.adapt(ROWS)
    assert not norm.moving_mean.asnumpy().any()
    outer.step(ROWS, None)
    kept = 0.9**moves
    np.testing.assert_allclose(norm.moving_mean.asnumpy(), (1 - kept) * ROWS.mean(0), rtol=1e-5)
    variance = kept + (1 - kept) * ROWS.var(0, ddof=1)
    np.testing.assert_allclose(norm.moving_variance.asnumpy(), variance, rtol=1e-5)


def test_dropout_is_seeded_fresh_at_each_step_and_replayed_in_reverse():
    dropout = nn.Dropout(p=0.5).set_train()

    def maml(seed, mode="compiled"):
        model = Holder(w=np.ones(64))
        optimizers = nn.SGD([model.w], 0.25), nn.SGD([model.w], 1e-9)
        inner = boat.InnerOptimizer(
            model, lambda *_: 0.5 * (dropout(model.w) * model.w).sum(), optimizers[0],
            steps=2, seed=seed, mode=mode,
        )  # fmt: skip
        return boat.OuterOptimizer(model, lambda *_: model.w.sum(), optimizers[1], inner)

    outer = maml(1)
    # Each entry is halved once for each mask that keeps it, and so is its derivative.
    first = flat(outer.hypergradient(None, None))
    assert set(first) == {1, 0.5, 0.25}
    assert first.sum() == pytest.approx(outer.step(None, None).outer_loss)
    assert relative_error(flat(maml(1, "eager").hypergradient(None, None)), first) < 1e-3
    for other in outer, maml(2):
        assert (flat(other.hypergradient(None, None)) != first).any()


def test_the_eager_mode_takes_a_scalar_initialisation():
    model = Holder(w=2.0)
    square, sgd = (lambda *_: model.w**2), lambda: nn.SGD([model.w], 0.1)
    inner = boat.InnerOptimizer(model, square, sgd(), steps=1, mode="eager")
    (grad,) = boat.OuterOptimizer(model, square, sgd(), inner).hypergradient(None, None)
    assert float(grad) == pytest.approx(4 * 0.8**2, rel=1e-3)


def test_the_eager_mode_warns_when_a_kink_spoils_its_differences():
    outer = build(
        lambda b, h, m: quadratic(b, h, m) + ops.relu(m.w - Tensor(W0 + 1e-4, ms.float32)).sum(),
        mode="eager",
    )
    with pytest.warns(boat.BoatWarning, match="when the step is halved"):
        outer.hypergradient(DATA, None)
