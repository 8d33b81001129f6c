"""What an inner callback changes is differentiated through or refused, under each method."""

import numpy as np
import pytest
from mindspore import Parameter, Tensor, nn, ops
from support.problems import Ridge, central_difference, flat, relative_error, ridge_loss, val_loss
from support.quadratic_run import SGD

import boat_ms as boat
from boat_ms._engine.backends import Executable
from boat_ms.callbacks import CancelStep, Event, handles

METHODS = {
    "unroll": boat.Unroll,
    "recompute": lambda: boat.Unroll(recompute=True),
    "cg": lambda: boat.CG(4),
    "neumann": lambda: boat.Neumann(2, 0.3),
}
each_method = pytest.mark.parametrize("method", METHODS)


def build(method, *callbacks, steps=3, **options):
    problem, options = Ridge(), options | {"outer_optimizer": lambda x: SGD(0.1, x)}
    outer = problem.build(
        METHODS[method](), steps=steps, callbacks=callbacks, check=False, **options
    )
    return problem, outer


def expected(problem, method, plan):
    """The hypergradient after steps of (rate, shift of the log-penalty, data)."""

    def solve(x):
        w = np.zeros(4)
        for rate, shift, data in plan:
            w = w - rate * data.gradient(x + shift, w)
        return w

    if method in ("unroll", "recompute"):
        return central_difference(lambda x: problem.outer_loss(solve(x)), problem.x0)
    (_, shift, data), (inputs, targets), w = plan[-1], problem.val, solve(problem.x0)
    hessian, slope = data.hessian(problem.x0 + shift), inputs.T @ (inputs @ w - targets) / 30
    terms = (np.linalg.matrix_power(np.eye(4) - 0.3 * hessian, i) for i in range(3))
    inverse = np.linalg.inv(hessian) if method == "cg" else 0.3 * sum(terms)
    return -np.exp(problem.x0 + shift) * w * (inverse @ slope)


def assert_follows(problem, outer, method, plan):
    outer.step(problem.train, problem.val)
    assert relative_error(flat(outer.grads), expected(problem, method, plan)) < 1e-4


@each_method
def test_a_watcher_sees_each_iterate_once_and_replay_fires_nothing(method):
    def watch(optimizer, trainables, grads):
        return optimizer.step_count, flat(trainables), flat(grads)

    problem, outer = build(method, watch)
    assert_follows(problem, outer, method, [(0.4, 0, problem)] * 3)
    steps, points, grads = zip(*outer.inner.callback_history["watch"], strict=True)
    assert steps == (1, 2, 3) and not points[0].any()
    for point, grad, after in zip(
        points, grads, [*points[1:], flat([problem.model.w])], strict=True
    ):
        assert relative_error(grad, problem.gradient(problem.x0, point)) < 1e-5
        assert relative_error(after, point - 0.4 * grad) < 1e-5


@each_method
def test_a_changed_rate_and_loss_are_followed(method):
    def heavier(batch, hyper, model):
        return ridge_loss(batch, hyper, model) + 0.5 * (ops.exp(hyper.x) * model.w**2).sum()

    class Change(boat.Callback):
        def update_optimizer(self, optimizer, **kwargs):
            optimizer.set_lr(0.1)

        def update_cost_fn(self, **kwargs):
            return heavier

    problem, outer = build(method, Change(steps_per_call=2))
    plan = [(0.4, 0, problem), (0.1, 0, problem), (0.1, np.log(2), problem)]
    assert_follows(problem, outer, method, plan)


@each_method
def test_a_replaced_batch_is_for_its_step_alone_and_a_cancelled_step_is_skipped(method):
    other = Ridge(1)

    class Meddle(boat.Callback):
        @handles(Event.STEP_BEGIN)
        def replace(self, event, phase, optimizer):
            if optimizer.step_count == 1:
                optimizer.batch = other.train

        @handles(Event.BACKWARD_END)
        def cancel(self, event, phase, optimizer):
            if optimizer.step_count == 2:
                raise CancelStep

    problem, outer = build(method, Meddle())
    assert_follows(problem, outer, method, [(0.4, 0, other), (0.4, 0, problem)])


class Halve(boat.Callback):
    def update_grads(self, grads, **kwargs):
        return [grad / 2 for grad in grads]


def overwrite(trainables):
    ops.assign(trainables[0], trainables[0] + 1)


@each_method
@pytest.mark.parametrize(
    ("callback", "message"),
    [(Halve(steps_per_call=2), "changed a gradient"), (overwrite, "wrote to the inner parameters")],
)
def test_what_cannot_be_followed_is_refused(method, callback, message):
    problem, outer = build(method, callback)
    with pytest.raises(boat.BoatError, match=message):
        outer.step(problem.train, problem.val)
    assert outer.inner.step_count == outer.step_count == 0 and not flat([problem.model.w]).any()


def test_freezing_in_the_middle_of_a_solve_is_refused():
    problem, outer = build(
        "unroll", lambda optimizer: boat.op_utils.stop_model_grad(optimizer.model)
    )
    with pytest.raises(boat.BoatError, match="froze or unfroze"):
        outer.step(problem.train, problem.val)


def test_adapting_takes_changed_gradients():
    problem, outer = build("unroll", Halve())
    outer.inner.adapt(problem.train, steps=1)
    want = -0.2 * problem.gradient(problem.x0, np.zeros(4))
    assert relative_error(flat([problem.model.w]), want) < 1e-5


def test_the_solve_pauses_only_where_a_callback_may_fire(monkeypatch):
    def graphs_run(*callbacks):
        problem, outer = build("unroll", *callbacks, steps=6)
        calls, run = [], Executable.run
        with monkeypatch.context() as patch:
            patch.setattr(Executable, "run", lambda e, args: calls.append(e) or run(e, args))
            outer.step(problem.train, problem.val)
        return calls

    def every(count):
        return boat.callbacks.FunctionCallback(lambda: None, steps_per_call=count)

    plain = graphs_run()
    assert graphs_run(every(7), boat.callbacks.StopOnNaN()) == plain
    assert len(plain) < len(graphs_run(every(6))) < len(graphs_run(every(3)))


def test_each_task_fires_its_own_steps():
    problem, outer = build("unroll", lambda optimizer, cost: (optimizer.step_count, cost))
    tasks = boat.Tasks([problem.train, Ridge(1).train]), boat.Tasks([problem.val] * 2)
    want = flat(outer.hypergradient(*tasks))
    outer.step(*tasks)
    steps, costs = zip(*outer.inner.callback_history["<lambda>"], strict=True)
    assert steps == (1, 2, 3, 4, 5, 6)
    assert costs[3] == pytest.approx(0.5 * np.mean(Ridge(1).train[1] ** 2), 1e-5)
    assert relative_error(flat(outer.grads), want) < 1e-5


def test_a_callback_sees_the_rate_of_its_step_and_may_run_a_solve_itself():
    def look(optimizer):
        outer.hypergradient(problem.train, problem.val)
        if optimizer.step_count == 6:
            raise KeyError
        return optimizer.get_lr()

    rates = [0.4, 0.1, 0.2]
    problem, outer = build(
        "unroll", look, warm_start=False, inner_optimizer=lambda w: nn.SGD(w, rates)
    )
    assert_follows(problem, outer, "unroll", [(rate, 0, problem) for rate in rates])
    assert outer.inner.callback_history["look"] == pytest.approx(rates)
    before = problem.model.w.tolist()
    with pytest.raises(KeyError):
        outer.step(problem.train, problem.val)
    assert problem.model.w.tolist() == before


def shifted_by(source, method, callback, **options):
    def loss(batch, hyper, model):
        penalty = ops.exp(hyper.x + source["shift"]) * model.w**2
        return val_loss(batch, hyper, model) + 0.5 * penalty.sum()

    problem = Ridge()
    descent = nn.SGD([problem.model.w], 0.4)
    inner = boat.InnerOptimizer(
        problem.model, loss, descent, steps=3, callbacks=[callback], check=False, **options
    )
    optimizer = SGD(0.1, [problem.hyper.x])
    return problem, boat.OuterOptimizer(
        problem.hyper, val_loss, optimizer, inner, method=METHODS[method]()
    )


@pytest.mark.parametrize("method", ["unroll", "cg"])
def test_a_python_value_that_the_loss_reads_is_followed_from_the_next_step(method):
    source = {"shift": Tensor(0.0)}
    problem, outer = shifted_by(source, method, lambda: source.update(shift=source["shift"] + 1))
    assert_follows(problem, outer, method, [(0.4, shift, problem) for shift in range(3)])


@pytest.mark.parametrize("mode", ["compiled", "eager"])
def test_overwriting_a_tensor_that_the_loss_reads_is_refused(mode):
    shift = Parameter(Tensor(0.0), name="shift", requires_grad=False)
    problem, outer = shifted_by(
        {"shift": shift}, "unroll", lambda: ops.assign(shift, shift + 1), mode=mode
    )
    with pytest.raises(RuntimeError, match="overwrote a value that the inner loss reads"):
        outer.step(problem.train, problem.val)
    assert not flat([problem.model.w]).any()


def test_overwriting_the_batch_in_place_is_refused():
    def double(optimizer):
        optimizer.batch[0][:] = optimizer.batch[0] * 2

    problem, outer = build("unroll", double)
    with pytest.raises(RuntimeError, match="overwrote a value"):
        outer.step([Tensor(part.astype(np.float32)) for part in problem.train], problem.val)
