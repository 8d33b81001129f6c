"""Lazy arrays: when work runs, what is compiled, and what a failure leaves behind."""

import threading

import numpy as np
import pytest
from mindspore import Tensor
from support.engine import parameter

from boat_ms._engine.backends import Executable
from boat_ms._engine.ir import vmap
from boat_ms._engine.transforms import lazy, xp
from boat_ms._engine.transforms.space import Space
from boat_ms.errors import BoatRuntimeError, BoatTypeError

A, B = np.array([1.0, -2.0, 3.0]), np.array([0.5, 4.0, -1.0])


def formulas(m, a, b):
    return [
        2 - a / b,
        np.float32(3) * a + 1 / b,
        -(a**2),
        m.where((a > 0) & ~(b >= 0), a, b),
        m.where((a < 0) | (b <= -1), 1.0, b),
        m.maximum(a, b) + m.minimum(a, 0.0),
        m.sqrt(m.abs(a)) * m.sign(b),
        m.log(m.exp(a)),
        m.dot(a, b) + m.sum(a),
        m.matmul(m.stack([a, b]), a),
        m.zeros_like(a),
    ]


@pytest.mark.parametrize("compiled", [False, True])
def test_arithmetic_is_numpy_s(compiled):
    with lazy.session(compiled=compiled):
        found = formulas(xp, xp.array(A), xp.array(B))
    for ours, theirs in zip(found, formulas(np, A, B), strict=True):
        np.testing.assert_allclose(ours.numpy(), theirs, rtol=1e-5)


def test_other_numbers_compile_nothing():
    assert float(xp.sum(xp.array(A) * 2.5 + 1)) == 8
    before = Executable.compilations
    for scale in 0.0, 1, -1.0, 7.5:
        assert float(xp.sum(xp.array(A) * scale + 3)) == 2 * scale + 9
    assert Executable.compilations == before


def test_the_same_operations_wired_otherwise_are_another_graph():
    a, b = xp.array(A), xp.array(B)
    for wiring in lambda a, b: (a - b) * a, lambda a, b: (a - b) * b, lambda a, b: (a - a) * b:
        np.testing.assert_allclose(wiring(a, b).numpy(), wiring(A, B))


def test_host_data_is_copied_when_it_is_used():
    buffer, a = A.copy(), xp.array(B)
    first = a + buffer
    buffer[:] = 0
    second = a + buffer
    np.testing.assert_allclose([first.numpy(), second.numpy()], [A + B, B])


def test_a_value_read_is_a_copy():
    a = xp.array(A) + 1
    a.numpy()[:] = 0
    np.testing.assert_allclose(a.numpy(), A + 1)


def test_pending_work_sees_parameters_as_they_were_before_a_write():
    space = Space([parameter(A)])
    old = space.read()
    space.write([Tensor(B.astype("f"))])
    np.testing.assert_allclose([old.numpy(), space.read().numpy()], [A, B])


def test_several_values_are_not_one_number():
    for read in float, bool:
        with pytest.raises(BoatTypeError, match="3 values"):
            read(xp.array(A) > 0)


def test_a_failed_session_drops_its_work_and_the_next_one_runs():
    with pytest.raises(KeyError), lazy.session(compiled=False):
        lost = xp.array(A) + 1
        raise KeyError
    for use in lost.numpy, lambda: lost + 1:
        with pytest.raises(BoatRuntimeError, match="lost"):
            use()
    assert float(xp.sum(xp.array(A))) == 2


def iterate(steps, until=None):
    a = xp.array(np.zeros(7))
    for i in xp.loop(steps, until and (lambda: until(a))):  # noqa: B023
        a = a * 0.5 + float(i)
    return a.numpy()[0]


@pytest.mark.parametrize("steps", [0, 1, 20, 23, 60, [3, 1, 2]])
def test_a_loop_runs_every_step_in_order(steps):
    expected = 0
    for i in range(steps) if isinstance(steps, int) else steps:
        expected = expected * 0.5 + i
    assert iterate(steps) == pytest.approx(expected)


def test_a_longer_loop_compiles_nothing_more():
    iterate(40)
    before = Executable.compilations
    assert iterate(400) == pytest.approx(2 * 399 - 2)
    assert Executable.compilations == before


def test_a_loop_ends_between_chunks_when_asked():
    assert 0 < iterate(400, lambda a: a.numpy()[0] > 0) < 100


def test_tasks_spread_to_what_depends_on_them():
    rows, shared = lazy.per_task(Tensor(np.stack([A, B]).astype("f"))), xp.array(B)
    each, common = xp.dot(rows, shared), shared * 2
    mean = lazy.apply(vmap.task_mean, each)
    assert each.shape == ()
    np.testing.assert_allclose(each.numpy(), [A @ B, B @ B])
    np.testing.assert_allclose(common.numpy(), 2 * B)
    assert float(mean) == pytest.approx((A @ B + B @ B) / 2)
    np.testing.assert_allclose((each - mean).numpy().sum(), 0, atol=1e-5)


def test_each_thread_has_its_own_pending_work():
    mine, theirs = xp.array(A) + 1, []
    thread = threading.Thread(target=lambda: theirs.append((xp.array(B) * 2).numpy()))
    thread.start()
    thread.join()
    assert "pending" in repr(mine)
    np.testing.assert_allclose([mine.numpy(), theirs[0]], [A + 1, 2 * B])
