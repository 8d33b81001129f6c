"""The controls with which users write their own loops, on both levels."""

import numpy as np
import pytest
from mindspore import Tensor, nn
from mindspore.experimental import optim
from support.optimizers import Affine, assert_close, fit_loss, ridge, snapshot, values
from support.problems import Ridge, flat

import boat_ms as boat
from boat_ms._engine.backends import Executable

pytestmark = pytest.mark.filterwarnings("error::boat_ms.errors.BoatWarning")


def held(level):
    return flat([parameter.grad for parameter in level.trainable_variables()])


@pytest.fixture(params=["inner", "outer"])
def rig(request):
    """A level with two groups and rate 0.1, its batches, and its gradient as a function."""
    problem = Affine()
    w, b = problem.model.trainable_params()
    stock = optim.SGD([{"params": [w]}, {"params": [b]}], 0.1)
    if request.param == "inner":
        level = boat.InnerOptimizer(problem.model, fit_loss, stock, check=False)
        return level, [problem.train], lambda y: problem.gradient(problem.train, y)
    inner = boat.InnerOptimizer(problem.model, fit_loss, nn.SGD([w, b], 0.5), steps=1, check=False)
    design = np.column_stack([problem.train[0], np.ones(30)])
    factor = np.eye(5) - 0.5 * design.T @ design / 30

    def gradient(y):
        return factor @ problem.gradient(problem.val, y - 0.5 * problem.gradient(problem.train, y))

    outer = boat.OuterOptimizer(problem.model, fit_loss, stock, inner)
    return outer, [problem.train, problem.val], gradient


def test_gradients_accumulate_into_one_step(rig):
    level, batches, gradient = rig
    start = values(level)
    for _ in range(2):
        level.backward(*batches)
    assert_close(held(level), 2 * gradient(start))
    assert values(level).tolist() == start.tolist()
    boat.op_utils.average_grad(level.model, 2)
    level.apply_gradients()
    assert_close(start - values(level), 0.1 * gradient(start))
    assert level.step_count == 1
    level.zero_grad()
    with pytest.raises(RuntimeError, match="Call `backward` first"):
        level.apply_gradients()


def test_the_three_kinds_of_step(rig):
    level, batches, gradient = rig
    for name, bound, clipped in [
        ("backward_step", [], lambda g: g),
        ("backward_step_clip", [0.05], lambda g: g.clip(-0.05, 0.05)),
        ("backward_step_clip_norm", [0.05], lambda g: g * 0.05 / np.linalg.norm(g)),
        ("backward_step_clip_norm", [1e3], lambda g: g),
    ]:
        start = values(level)
        getattr(level, name)(*batches, *bound)
        assert_close(start - values(level), 0.1 * clipped(gradient(start)))
    assert level.step_count == 4


def test_clipping_takes_one_norm_over_huge_gradients_and_refuses_nan(rig):
    level = rig[0]
    w, b = level.trainable_variables()
    w.grad, b.grad = Tensor([3e30, 0, 0, 0], w.dtype), Tensor([4e30], b.dtype)
    assert level.clip_grad_norm(1.0) == pytest.approx(5e30)
    assert_close(held(level), [0.6, 0, 0, 0, 0.8])
    b.grad = b.grad * np.nan
    for call in level.apply_gradients, lambda: level.clip_grad_value(1.0):
        with pytest.raises(boat.NonFiniteError, match=f"{level.level} gradient of 'b'"):
            call()
    with pytest.raises(ValueError, match="at least 0"):
        level.backward_step_clip(*rig[1], -1.0)
    assert level.step_count == 0


def test_settings_hold_from_the_next_step_and_compile_nothing(rig):
    level, batches, gradient = rig
    velocity = np.zeros(5)

    def step(rate, momentum, decay):
        nonlocal velocity
        start = values(level)
        rate, momentum, decay = (np.repeat(pair, [4, 1]) for pair in (rate, momentum, decay))
        velocity = momentum * velocity + gradient(start) + decay * start
        level.backward_step(*batches)
        assert_close(start - values(level), rate * velocity)

    level.set_momentum(0.5)
    level.set_weight_decay(0.25)
    step((0.1, 0.1), (0.5, 0.5), (0.25, 0.25))
    compiled = Executable.compilations
    level.set_lr(0.2)
    step((0.2, 0.2), (0.5, 0.5), (0.25, 0.25))
    level.set_lr_group(1, 0.3)
    level.set_momentum_group(0, 0.9)
    level.set_weight_decay_group(1, 0.0)
    step((0.2, 0.3), (0.9, 0.5), (0.25, 0.0))
    assert Executable.compilations == compiled
    assert (level.get_lr(), level.get_lr(1)) == pytest.approx((0.2, 0.3))


def test_inner_settings_and_method_options_compile_nothing_in_an_outer_step():
    problem, outer = ridge(
        boat.CG(4, damping=0.1), inner_optimizer=lambda w: nn.SGD(w, 0.4, 0.5, weight_decay=0.1)
    )
    outer.step(problem.train, problem.val)
    compiled = Executable.compilations
    for value in 0.3, 0.2, 0.1:
        outer.inner.set_lr(value)
        outer.inner.set_momentum(value)
        outer.inner.set_weight_decay(value)
        outer.method.tol, outer.method.damping = 1e-4 + value, 1 - value
        outer.step(problem.train, problem.val)
    assert Executable.compilations == compiled


def test_backward_step_equals_step(tmp_path):
    (problem, outer), (_, twin) = ridge(seed=0), ridge(seed=0)
    for batch in problem.train, Ridge(1).train:
        assert outer.backward_step(batch, problem.val) == twin.step(batch, problem.val)
    assert snapshot(outer, tmp_path) == snapshot(twin, tmp_path)


def test_a_checkpoint_waits_until_the_gradients_are_applied_or_dropped(tmp_path):
    problem, outer = ridge()
    outer.backward(problem.train, problem.val)
    with pytest.raises(RuntimeError, match="middle of an outer step"):
        outer.save(tmp_path / "a.ckpt")
    outer.zero_grad()
    outer.save(tmp_path / "a.ckpt")
    assert outer.step_count == 0


def test_gradients_set_by_hand_pass_through_callbacks():
    cb = boat.callbacks
    callbacks = [cb.SanityCheck(), cb.Metrics(), cb.GradientFlow(), cb.ToDevice(), cb.Recorder()]
    problem, outer = ridge(outer={"callbacks": callbacks})
    boat.op_utils.update_grads([np.ones(4)], problem.hyper)
    outer.apply_gradients()
    assert_close(values(outer), problem.x0 - 0.1, 1e-6)
    assert callbacks[-1].steps[0]["grad_norm"] == 2


def test_parameters_given_new_data_between_steps_are_read_and_written_there():
    (problem, outer), (_, twin) = ridge(seed=0), ridge(seed=0)
    for _ in range(3):
        assert outer.step(problem.train, problem.val) == twin.step(problem.train, problem.val)
        for parameter in (*outer.trainable_variables(), *outer.inner.trainable_variables()):
            parameter.set_data(Tensor(parameter.asnumpy().copy()))
    assert (values(outer) == values(twin)).all()
