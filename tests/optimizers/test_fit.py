"""The training loop, its data, and Ctrl-C."""

import multiprocessing
import signal
import time

import mindspore.dataset as ds
import numpy as np
import pytest
from support.optimizers import Descent, assert_close, descend, ridge, snapshot, values
from support.problems import Ridge, central_difference

import boat_ms as boat
from boat_ms._engine.backends import Executable
from boat_ms.callbacks import CancelEpoch, CancelFit, CancelStep, Event, Phase, handles
from boat_ms.datasets import SinusoidTasks

pytestmark = pytest.mark.filterwarnings("error::boat_ms.errors.BoatWarning")


class Watcher(boat.Callback):
    """Notes the first target of each training batch, and acts on chosen steps."""

    def __init__(self, actions=(), event=Event.STEP_END):
        super().__init__()
        self.seen, self.actions, self.event = [], dict(actions), event

    def on(self, event, phase, optimizer):
        if phase is Phase.OUTER and event is Event.STEP_BEGIN:
            self.seen.append(float(optimizer.batch[0][1][0]))
        if phase is Phase.OUTER and event is self.event:
            self.actions.pop(optimizer.step_count, lambda: None)()


def raising(error):
    def action():
        raise error

    return action


def watched(*args, **kwargs):
    watcher = Watcher(*args, **kwargs)
    return ridge(outer={"callbacks": [watcher]})[1], watcher.seen


PROBLEM = Ridge()
NUMBERED = [(PROBLEM.train[0], np.full(30, float(n))) for n in range(3)]
VAL = [PROBLEM.val]


def test_fit_equals_a_loop_of_steps_and_shows_a_bar(capsys):
    (problem, outer), (_, twin) = ridge(), ridge()
    history = outer.fit(NUMBERED, VAL, steps=4)
    results = [twin.step(NUMBERED[n % 3], problem.val) for n in range(4)]
    assert history == results and values(outer).tolist() == values(twin).tolist()
    assert history["outer_loss"] == [result.outer_loss for result in results]
    assert history.epochs[0]["outer_loss"] == pytest.approx(np.mean(history["outer_loss"]))
    assert "4/4" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("limits", "steps", "epochs"),
    [
        ({"epochs": 2}, 6, 2),
        ({"epochs": 2, "steps": 4}, 4, 1),
        ({"epochs": 2, "steps": 3}, 3, 1),
        ({"epochs": 2, "steps_per_epoch": 2}, 4, 2),
        ({"steps": 5, "steps_per_epoch": 2}, 5, 2),
        ({"steps": 0}, 0, 0),
    ],
)
def test_limits(limits, steps, epochs):
    outer, seen = watched()
    history = outer.fit([(batch, PROBLEM.val) for batch in NUMBERED], progress=False, **limits)
    assert seen == [n % 3 for n in range(steps)]
    assert len(history.epochs) == outer.epochs_done == epochs


def test_a_later_fit_goes_on_in_the_same_data_and_starts_other_data():
    outer, seen = watched()
    outer.fit(NUMBERED, VAL, epochs=1, steps=2, progress=False)
    outer.step(NUMBERED[0], PROBLEM.val)
    assert len(outer.fit(NUMBERED, VAL, epochs=1, progress=False)) == outer.epochs_done == 1
    outer.fit(NUMBERED, VAL, steps=1, progress=False)
    outer.fit(list(NUMBERED), VAL, steps=1, progress=False)
    assert seen == [0, 1, 0, 2, 0, 0]


def test_validation_weighs_batches_by_their_size():
    problem, outer = ridge()
    held_out = [tuple(a[:20] for a in problem.val), tuple(a[20:] for a in problem.val)]
    history = outer.fit([problem.train], VAL, epochs=2, validation=held_out, progress=False)
    assert history["validation_loss"] == pytest.approx(history["outer_loss"], 1e-5)


def test_validation_adapts_to_a_pair_of_tasks():
    problem, outer = ridge()
    pair = boat.Tasks([problem.train]), boat.Tasks([problem.val])
    history = outer.fit([pair], steps=1, validation=[pair], progress=False)
    want = problem.outer_loss(descend(problem, values(outer), [0.4] * 3))
    assert history["validation_loss"] == pytest.approx([want], 1e-5)


def test_a_pipeline_reshuffles_and_its_smaller_last_batch_compiles_once():
    outer, seen = watched()
    columns = tuple(column.astype(np.float32) for column in PROBLEM.train)
    seed = ds.config.get_seed()
    ds.config.set_seed(1)
    try:
        data = ds.NumpySlicesDataset(columns, shuffle=True).batch(12)
        outer.fit(data, VAL, epochs=1, progress=False)
        compiled = Executable.compilations
        history = outer.fit(data, VAL, epochs=2, progress=False)
    finally:
        ds.config.set_seed(seed)
    assert Executable.compilations == compiled
    assert len(history) == 6 and seen[:3] != seen[3:6] != seen[6:]


@pytest.mark.parametrize("method", [boat.Unroll(), boat.CG(4)], ids=["unroll", "cg"])
def test_fresh_batches(method):
    problem, outer = ridge(method)
    drawn = [Ridge(seed) for seed in range(3)]

    def solution(x):
        w = np.zeros(4)
        for each in drawn:
            w = descend(each, x, [0.4], w)
        return w

    want = central_difference(lambda x: problem.outer_loss(solution(x)), problem.x0)
    if isinstance(method, boat.CG):  # the linear solve has the last batch
        w, (data, target) = solution(problem.x0), problem.val
        slope = data.T @ (data @ w - target) / 30
        want = -np.exp(problem.x0) * w * np.linalg.solve(drawn[-1].hessian(problem.x0), slope)
    outer.fit([each.train for each in drawn], VAL, epochs=1, inner_batches="fresh", progress=False)
    assert outer.step_count == 1
    assert_close(outer.grads, want)


def test_a_nan_in_a_later_fresh_batch_is_named():
    data = [PROBLEM.train, (PROBLEM.train[0], np.full(30, np.nan))]
    with pytest.raises(boat.NonFiniteError, match="the training batch"):
        ridge()[1].fit(data, VAL, steps=1, inner_batches="fresh", progress=False)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (PROBLEM.train, {"steps": 1}, "looks like one batch"),
        (3, {"steps": 1}, "must be a mindspore.dataset"),
        ([], {"steps": 1}, "has no batches"),
        (iter(NUMBERED), {"steps": 4}, "A generator can be read once"),
        (NUMBERED, {"epochs": 2, "validation": iter(VAL)}, "`validation` ran out"),
        (NUMBERED, {}, "when to stop"),
        (NUMBERED, {"steps": -1}, "at least 0"),
        (NUMBERED, {"steps": 1, "inner_batches": "new"}, "'same' or 'fresh'"),
        ([boat.Tasks(NUMBERED)], {"steps": 1, "inner_batches": "fresh"}, "Tasks need"),
    ],
)
def test_bad_arguments_are_refused(data, options, message):
    with pytest.raises(boat.BoatError, match=message):
        ridge()[1].fit(data, VAL, progress=False, **options)


class TestCancels:
    def test_a_cancelled_step_counts_and_changes_no_parameter(self):
        outer, _ = watched({1: raising(CancelStep)}, Event.BACKWARD_END)
        (result,) = outer.fit(NUMBERED, VAL, steps=1, progress=False)
        assert result.cancelled and (outer.step_count, outer.inner.step_count) == (1, 0)
        assert not values(outer.inner).any()
        assert_close(values(outer), PROBLEM.x0, 1e-7)

    def test_the_epoch_after_a_cancelled_one_starts_a_new_pass(self):
        outer, seen = watched({2: raising(CancelEpoch)})
        history = outer.fit(NUMBERED, VAL, epochs=2, validation=VAL, progress=False)
        assert seen == [0, 1, 0, 1, 2] and len(history["validation_loss"]) == 2

    @pytest.mark.parametrize(("event", "steps"), [(Event.STEP_END, 2), (Event.BACKWARD_END, 1)])
    def test_a_cancelled_fit_returns_its_whole_steps(self, event, steps):
        outer, _ = watched({2: raising(CancelFit)}, event)
        assert len(outer.fit(NUMBERED, VAL, steps=5, progress=False)) == steps
        assert (outer.step_count, outer.inner.step_count) == (steps, 3 * steps)

    def test_an_inner_callback_can_end_the_fit(self):
        class Stop(boat.Callback):
            @handles(Event.STEP_END)
            def stop(self, event, phase, optimizer):
                raise CancelFit

        problem, outer = ridge(callbacks=[Stop(steps_per_call=5)])
        assert len(outer.fit([problem.train], VAL, steps=5, progress=False)) == 1
        assert_close(values(outer.inner), descend(problem, problem.x0, [0.4] * 3))


@pytest.fixture
def ctrl_c():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda: signal.raise_signal(signal.SIGINT) or time.sleep(0.05)  # until it is handled
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


class TestCtrlC:
    # By BACKWARD_END a graph has run, and MindSpore has put in its own handler.
    @pytest.mark.parametrize("event", [Event.STEP_BEGIN, Event.BACKWARD_END])
    def test_fit_finishes_the_step_and_can_go_on(self, ctrl_c, event):
        (outer, _), (twin, _) = watched({2: ctrl_c}, event), watched()
        with pytest.raises(KeyboardInterrupt):
            outer.fit(NUMBERED, VAL, epochs=2, progress=False)
        assert (outer.step_count, outer.total_steps) == (2, None)
        for each in outer, twin:
            each.fit(NUMBERED, VAL, epochs=2, progress=False)
        assert values(outer).tolist() == values(twin).tolist()

    def test_a_process_forked_within_fit_can_be_terminated(self, ctrl_c):
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(30,))
        outer, _ = watched({1: lambda: (child.start(), child.terminate(), child.join())})
        outer.fit(NUMBERED, VAL, steps=2, progress=False)
        assert child.exitcode == -signal.SIGTERM

    def test_a_second_one_drops_the_running_step(self, ctrl_c):
        outer, _ = watched({2: lambda: (ctrl_c(), ctrl_c())}, Event.BACKWARD_END)
        with pytest.raises(KeyboardInterrupt):
            outer.fit(NUMBERED, VAL, steps=5, progress=False)
        assert (outer.step_count, outer.inner.step_count) == (1, 3)

    def test_outside_fit_it_drops_the_step_and_spares_the_process(self, ctrl_c, tmp_path):
        def interrupt(optimizer):  # a graph has run by now
            assert signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL
            ctrl_c()

        problem, outer = ridge(callbacks=[interrupt])
        before = snapshot(outer, tmp_path)
        with pytest.raises(KeyboardInterrupt):
            outer.step(problem.train, problem.val)
        assert snapshot(outer, tmp_path) == before
        outer.hypergradient(problem.train, problem.val)
        with pytest.raises(KeyboardInterrupt):
            ctrl_c()

    def test_it_waits_for_an_update_that_has_begun(self, ctrl_c, monkeypatch, tmp_path):
        (problem, outer), (_, twin) = ridge(seed=0), ridge(seed=0)
        construct = Descent.construct

        def interrupted(self, grads):
            construct(self, grads)
            if self is outer.optimizer:
                ctrl_c()

        monkeypatch.setattr(Descent, "construct", interrupted)
        with pytest.raises(KeyboardInterrupt):
            outer.step(problem.train, problem.val)
        twin.step(problem.train, problem.val)
        assert snapshot(outer, tmp_path) == snapshot(twin, tmp_path)


@pytest.mark.parametrize("options", [{"epochs": 1}, {"steps": 1, "validation": SinusoidTasks()}])
def test_a_pass_over_an_endless_sampler_is_refused(options):
    with pytest.raises(boat.BoatError, match="never ends"):
        Ridge().build(boat.Unroll()).fit(SinusoidTasks(), **options)
