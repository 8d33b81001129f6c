"""A fault in the code that really runs is caught before its first result, and is named."""

import dataclasses

import numpy as np
import pytest

import boat_ms as boat
from boat_ms._engine import backends
from boat_ms._engine.backends.interpreter.backend import Interpreter
from boat_ms._engine.ir import primitives as p
from boat_ms._engine.ir import scan, vmap
from boat_ms._engine.ir.graph import Program, placeholder
from boat_ms._engine.transforms.launch import Launcher

A, X, W = placeholder("a", (12, 12)), placeholder("x", (12,)), placeholder("w", (12,))
RANDOM = np.random.default_rng(0)
ARGS = [RANDOM.standard_normal(node.shape, np.float32) for node in (A, X, W)]


@dataclasses.dataclass(frozen=True)
class Faulty(Interpreter):
    """Stands for a compiler that gets one operation wrong by a factor."""

    name: str = ""
    factor: float = 1.02
    compiled = True

    def kernel(self, node):
        right = super().kernel(node)
        return (lambda *args: right(*args) * self.factor) if node.op.name == self.name else right


def run(outputs, backend, args=ARGS, tasks=(0, 0, 0)):
    return Launcher(Program((A, X, W), tuple(outputs)), tasks, backend).run(args, "the step")


def times(matrix, vector):
    return p.contract(matrix, vector, "ij", "j", "i")


def test_a_wrong_kernel_is_named():
    with pytest.raises(boat.SelfCheckError, match=r"the step .* first at the operation Sin of f"):
        run([p.exp(p.sin(times(A, X)))], Faulty(name="Sin"))


def test_a_wrong_kernel_inside_a_loop_is_named():
    (last,), _ = scan.scan(lambda k, x: ([p.tanh(0.1 * times(A, x))], []), [X], 50)
    with pytest.raises(boat.SelfCheckError, match="first at the operation Tanh"):
        run([last], Faulty(name="Tanh"))


def test_a_small_update_is_judged_by_its_own_size():
    with pytest.raises(boat.SelfCheckError, match="Sin"):
        run([W - 1e-3 * p.sin(X)], Faulty(name="Sin"))


def test_the_layers_after_a_sequence_are_checked_on_all_of_it():
    _, (states,) = scan.scan(lambda k, h: ([p.cos(h + A)], [h]), [A], 9)
    with pytest.raises(boat.SelfCheckError, match="Sin"):
        run([p.sin(p.narrow(states, 0, 8, 9))], Faulty(name="Sin"))


@pytest.mark.parametrize("count", [2, 7])
def test_a_fault_in_the_task_axis_is_caught(count, monkeypatch):
    args = [ARGS[0], RANDOM.standard_normal((count, 12), np.float32), ARGS[2]]
    mean, _ = run([vmap.task_mean(p.sin(X) * W), p.cos(X)], Interpreter(), args, (0, count, 0))
    np.testing.assert_allclose(mean, np.sin(args[1]).mean(0) * args[2], rtol=1e-4)
    right = vmap.batched

    def reversed_tasks(*given):
        return tuple(p.take(x, p.constant(range(count)[::-1], "int32"), 0) for x in right(*given))

    monkeypatch.setattr(vmap, "batched", reversed_tasks)
    with pytest.raises(boat.SelfCheckError, match="Sin"):
        run([p.sin(X)], Interpreter(), args, (0, count, 0))


@pytest.mark.parametrize("seed", range(5))
def test_rounding_in_ill_conditioned_programs_raises_no_alarm(seed):
    random = np.random.default_rng(seed)
    basis = np.linalg.qr(random.standard_normal((12, 12)))[0]
    matrix = (basis * np.logspace(0, 7, 12) @ basis.T).astype("f")
    solution, residual, direction = p.zeros_like(X), X, X
    for _ in range(14):  # conjugate gradients
        image, square = times(A, direction), p.total(residual * residual)
        length = square / p.total(direction * image)
        solution, residual = solution + length * direction, residual - length * image
        direction = residual + p.total(residual * residual) / square * direction
    quotient = (p.tanh(X + 1e-6 * W) - p.tanh(X)) / 1e-6
    noise = p.sign(p.softmax(X + 100 * W, 0) - p.exp(p.log_softmax(X + 100 * W, 0)))
    results = run([solution, residual, quotient, noise], backends.default(), [matrix, *ARGS[1:]])
    assert np.isfinite(results[0]).all()
