"""The two layers of `Callback`, as the dispatcher runs them."""

import mindspore as ms
import numpy as np
import pytest
from support.quadratic_run import BATCH, Run, loss_at, outer_loss

from boat_ms import callbacks as cb
from boat_ms.callbacks import Callback, Event, Phase, handles
from boat_ms.callbacks._dispatch import Hooks
from boat_ms.errors import BoatError, BoatWarning, CheckpointError


class Spy(Callback):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.seen = []

    def on(self, event, phase, optimizer):
        self.seen.append((event.value, phase.value, optimizer.step_count))


class Steps(Callback):
    def call(self, optimizer, **kwargs):
        return self.get_opt_step(optimizer)


class Counter(Callback):
    count = 0

    def call(self, **kwargs):
        self.count += 1

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def giving(function):
    class Giver(Callback):
        def update_grads(self, grads, **kwargs):
            return function(grads)

    return Giver()


def raising(error, event):
    class Raiser(Callback):
        @handles(event, phase=Phase.OUTER)
        def stop(self, event, phase, optimizer):
            raise error

    return Raiser(f"raises {error.__name__}")


def test_the_order_of_events_on_both_levels():
    spy = Spy()
    Run([spy], inner=[spy]).run(1, validation=[BATCH])

    def events(phase, step, names):
        return [(name, phase, step) for name in names.split()]

    rest = "backward_begin backward_end step_end"
    assert spy.seen == [
        ("fit_begin", "outer", 0),
        ("fit_begin", "inner", 0),
        ("epoch_begin", "outer", 0),
        *events("outer", 1, "step_begin loss_begin"),
        *events("inner", 1, f"step_begin loss_begin {rest}"),
        *events("inner", 2, f"step_begin loss_begin {rest}"),
        *events("outer", 1, rest),
        *events("validation", 1, "epoch_begin step_begin loss_begin step_end epoch_end"),
        ("epoch_end", "outer", 1),
        ("fit_end", "inner", 2),
        ("fit_end", "outer", 1),
    ]


@pytest.mark.parametrize("level", ["inner", "outer"])
def test_the_order_of_events_when_gradients_accumulate(level):
    spy = Spy()
    optimizer = Run([spy]) if level == "outer" else Run(inner=[spy]).inner
    for _ in range(2):
        optimizer.backward(*[BATCH] * (1 + (level == "outer")))
    optimizer.apply_gradients()
    backward = ["loss_begin", "backward_begin", "backward_end"]
    assert spy.seen == [(name, level, 1) for name in ["step_begin", *2 * backward, "step_end"]]


def test_steering_runs_in_order_between_the_gradient_and_the_update():
    calls = []

    class Both(Callback):
        def on(self, event, phase, optimizer):
            calls.append(event.value)

        def call(self, **kwargs):
            calls.append(sorted(kwargs))
            return 5

        def update_cost_fn(self, callback_result, **kwargs):
            calls.append(("cost_fn", callback_result))

        def update_grads(self, callback_result, **kwargs):
            calls.append(("grads", callback_result))

        def update_optimizer(self, callback_result, **kwargs):
            calls.append(("optimizer", callback_result))

    optimizer = Run([Both()])
    optimizer.one()
    assert calls == [
        *["step_begin", "loss_begin", "backward_begin", "backward_end"],
        ["cost", "cost_fn", "grads", "optimizer", "trainables"],
        *[("cost_fn", 5), ("grads", 5), ("optimizer", 5), "step_end"],
    ]
    assert optimizer.callback_history == {"Both": [5]}


def test_each_level_counts_its_own_steps_and_a_trigger_adds_to_them():
    class Triggered(Steps):
        def trigger(self, optimizer, **kwargs):
            return optimizer.step_count == 1

    optimizer = Run([Steps("a", 2), Triggered("b", 3)], inner=[Steps("a", 3)])
    optimizer.run(2).run(2)
    assert optimizer.callback_history == {"a": [2, 4], "b": [1, 3]}
    assert optimizer.inner.callback_history == {"a": [3, 6]}


def test_steps_per_call_thins_only_the_events_of_training_steps():
    spy = Spy(steps_per_call=2)
    spy.events = [Event.STEP_END, Event.EPOCH_END]
    Run([spy]).run(3, validation=[BATCH])
    assert spy.seen == [
        ("step_end", "outer", 2),
        ("step_end", "validation", 3),
        ("epoch_end", "validation", 3),
        ("epoch_end", "outer", 3),
    ]
    assert spy.handled_events() == set(spy.events)


def test_handlers_are_chosen_by_event_and_phase_and_inherited():
    seen = []

    class Parent(Callback):
        def __init__(self):  # no super().__init__()
            pass

        @handles(Event.STEP_END, phase=Phase.VALIDATION)
        @handles(Event.FIT_END)
        def note(self, event, phase, optimizer):
            seen.append("parent")

    class Child(Parent):
        def note(self, event, phase, optimizer):
            seen.append((event, phase))

    Run([Child()]).run(1, validation=[BATCH])
    assert seen == [(Event.STEP_END, Phase.VALIDATION), (Event.FIT_END, Phase.OUTER)]


class Always(Callback):
    def trigger(self, **kwargs):
        return False


class FitOnly(Spy):
    events = (Event.FIT_END,)


@pytest.mark.parametrize(
    ("callbacks", "steps"),
    [
        ([], []),
        ([Callback(), FitOnly(), cb.StopOnNaN()], []),
        ([Steps(steps_per_call=3), Spy(steps_per_call=5)], [3, 5, 6]),
        ([Always(steps_per_call=100)], [1, 2, 3, 4, 5, 6]),
        ([cb.Throttled(Always(), every=3)], [3, 6]),
        ([cb.Conditional(Steps(steps_per_call=2), bool)], [2, 4, 6]),
        ([cb.GradientFlow(steps_per_call=5)], [4, 5]),
    ],
)
def test_may_fire(callbacks, steps):
    hooks = Hooks(callbacks, Run().inner)
    assert [step for step in range(1, 7) if hooks.may_fire(step)] == steps
    assert bool(hooks) == bool(callbacks)


def test_functions_get_the_arguments_that_they_name():
    def cost_of(cost):
        return cost

    history = Run([cost_of, lambda **kwargs: len(kwargs)]).run(2).callback_history
    assert history == {"cost_of": pytest.approx([7, loss_at(2)]), "<lambda>": [5, 5]}


def test_a_new_loss_holds_from_the_next_step():
    class Swap(Callback):
        def update_cost_fn(self, **kwargs):
            return lambda batch, hyper, model: -outer_loss(batch, hyper, model)

    history = Run([Swap(), lambda cost: cost]).run(2).callback_history
    assert history["<lambda>"] == pytest.approx([7, -loss_at(2)])


def _replace_items(grads):
    grads[0], grads[1] = grads[0] * 2, grads[1] * 2


def _write_into(grads):
    for grad in grads:
        ms.ops.assign(grad, grad * 2)


def _augmented(grads):
    for index in range(2):
        grads[index] *= 2


@pytest.mark.parametrize(
    "double",
    [
        lambda grads: tuple(2 * grad for grad in grads),
        lambda grads: [2 * grad.asnumpy().astype(float) for grad in grads],
        _replace_items,
        _write_into,
        _augmented,
    ],
)
def test_every_way_to_change_gradients_is_seen(double):
    optimizer = Run([giving(double), lambda grads: float(grads[1][0])])
    optimizer.one()
    assert optimizer.callback_history["<lambda>"] == [6.0]
    assert optimizer.grads[0].dtype == ms.float32
    np.testing.assert_allclose(optimizer.model.w.asnumpy(), [0.8, -1.6], rtol=1e-6)
    with pytest.raises(BoatError, match="changed a gradient"):
        Run(inner=[giving(double)]).one()


def test_returning_the_same_gradients_is_no_change():
    assert Run(inner=[giving(list)]).one().metrics["inner_loss"] == pytest.approx(loss_at(3))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda grads: grads[:1], "1 gradients for 2"),
        (lambda grads: grads.clear(), "0 gradients for 2"),
        (lambda grads: grads[::-1], r"shape \(1,\) as the gradient of 'w'"),
        (lambda grads: [grads[0], None], "NoneType as the gradient of 'b'"),
        (lambda grads: grads[0], "Tensor as gradients"),
    ],
)
def test_bad_gradients_are_refused(function, message):
    with pytest.raises(BoatError, match=f"outer callback 'Giver' gave .*{message}"):
        Run([giving(function)]).one()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Run([Spy(), Spy()]), "tag 'Spy'"),
        (lambda: Run([Spy]), r"Pass Spy\(\)"),
        (lambda: Run(Spy()), "must be a list"),
        (lambda: Run([3]), "is no callback"),
        (lambda: Run([lambda loss: 0]), "Name its arguments"),
        (lambda: Run(inner=[cb.EarlyStopping()]), "not work on the inner level"),
        (lambda: Callback(steps_per_call=0), "at least 1"),
        (lambda: Callback(steps_per_call=1.5), "whole number"),
        (lambda: Callback(5), "tag"),
        (lambda: handles(print), "one or more events"),
        (lambda: handles(Event.FIT_END, phase="outer"), "must be a Phase"),
    ],
)
def test_bad_callbacks_are_refused(build, message):
    with pytest.raises(BoatError, match=message):
        build()


def test_a_cancel_at_the_end_of_a_step_waits_for_the_others_and_the_widest_wins():
    spy = Spy()
    stops = [raising(error, Event.STEP_END) for error in (cb.CancelStep, cb.CancelFit)]
    Run([*stops, spy]).run(5)
    assert spy.seen[-2:] == [("step_end", "outer", 1), ("fit_end", "outer", 1)]


def test_a_cancel_within_a_step_is_immediate():
    spy = Spy()
    optimizer = Run([raising(cb.CancelStep, Event.LOSS_BEGIN), spy])
    optimizer.one()
    assert spy.seen == [("step_begin", "outer", 1)]


def test_the_end_of_a_fit_reaches_everyone_despite_errors():
    spy = FitOnly()
    callbacks = [raising(cb.CancelFit, Event.FIT_END), raising(KeyError, Event.FIT_END), spy]
    with pytest.raises(KeyError):
        Run(callbacks).run(1)
    assert spy.seen == [("fit_end", "outer", 1)]


def test_the_progress_bar_of_a_fit_does_not_stay():
    optimizer = Run()
    optimizer.fit(optimizer.data, steps=1, progress=True)
    assert optimizer.callbacks == ()


def test_what_needs_pickle_is_dropped_with_a_warning(tmp_path):
    class Holder(Counter):
        handle = print

        def state_dict(self):
            return {**super().state_dict(), "handle": self.handle}

        def load_state_dict(self, state):
            super().load_state_dict(state)
            self.handle = state["handle"]

    def build():
        return Run([Holder(), lambda cost_fn, grads: {"f": cost_fn, "g": grads[1] > 0}])

    with pytest.warns(BoatWarning, match="'handle' in the state of 'Holder'.*callback_history"):
        build().run(2).save(tmp_path / "a.ckpt")
    resumed = build().loaded(tmp_path / "a.ckpt")
    assert resumed.callbacks[0].count == 2
    entries = resumed.callback_history["<lambda>"]
    assert [list(entry) for entry in entries] == [["g"], ["g"]]
    assert entries[0]["g"].dtype == ms.bool_


@pytest.mark.parametrize(
    "spoil",
    [
        lambda state: state["callbacks"]["b"]["state"].update(count=1) or state.pop("history"),
        lambda state: state["callbacks"]["b"].update(state={"other": 1}),
        lambda state: state["callbacks"]["b"].update({"class": "Other"}),
    ],
)
def test_a_failed_load_changes_nothing(spoil):
    optimizer = Run([Counter("a"), Counter("b"), Steps()]).run(1)
    hooks = Hooks(optimizer.callbacks, optimizer)
    state = hooks.state_dict()
    optimizer.run(1)
    before = hooks.state_dict()
    hooks.check_state_dict(state)
    spoil(state)
    with pytest.raises(CheckpointError):
        hooks.load_state_dict(state)
    assert hooks.state_dict() == before


def test_other_callbacks_than_were_saved_give_warnings():
    state = Hooks([Counter("a")], Run()).state_dict()
    with pytest.warns(BoatWarning) as caught:
        Hooks([Counter("b")], Run()).check_state_dict(state)
    assert "['a'] are not attached" in str(caught[0].message)
    assert "['b'] have no state" in str(caught[1].message)
