"""The outer update as a pure rule, against the stock optimizer's own steps."""

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn, ops
from mindspore.experimental import optim
from support.stock_optimizers import CASES, RATES, gradients, grouped, parameters

from boat_ms._mindspore import storage
from boat_ms._rules import NativeOptimizer
from boat_ms.errors import BoatValueError

INEXACT = ["rmsprop", "rmsprop-momentum", "rmsprop-centered", "x-rmsprop-groups"]
EXACT = {name: make for name, make in CASES.items() if name not in INEXACT} | {
    "x-rmsprop-momentum": lambda p: optim.RMSprop(grouped(p, {"momentum": 0.8}), 0.05, 0.7),
}


@pytest.fixture(autouse=True)
def numpy_rules(monkeypatch):
    """A rule is plain arithmetic, so NumPy can run it with nothing to compile."""
    monkeypatch.setattr("boat_ms._rules.formulas.xp", np)


def step_purely(native, step, wrap=np.asarray):
    update, grads = native.pure_update(), gradients(native, step)
    assert tuple(update.slots) == update.rule.slots
    assert next(iter(update.settings)) == "lr"
    shapes = {(value.shape, value.dtype.name) for value in update.settings.values()}
    assert shapes == {((len(native.groups),), "float32")}
    slots = {name: list(values) for name, values in update.slots.items()}
    for number, group in enumerate(native.groups):
        h = {key: values[number] for key, values in update.settings.items()}
        for i in group:
            state = tuple(values[i].asnumpy().copy() for values in update.slots.values())
            y, state = update.rule.update(native.parameters[i].asnumpy(), grads[i], state, h)
            storage.write(native.parameters[i], wrap(y))
            for values, value in zip(slots.values(), state, strict=True):
                values[i] = wrap(value)
    update.commit(slots)


def step_natively(native, step):
    native.apply([ms.Tensor(g) for g in gradients(native, step)])


def assert_same_state(native, twin):
    for ours, theirs in zip(native.parameters, twin.parameters, strict=True):
        np.testing.assert_allclose(ours.asnumpy(), theirs.asnumpy(), rtol=2e-6, atol=2e-6)
    ours, theirs = native.state_dict(), twin.state_dict()
    arrays, expected = ours.pop("arrays"), theirs.pop("arrays")
    assert (ours, arrays.keys()) == (theirs, expected.keys())
    for place, array in expected.items():
        assert arrays[place].dtype == array.dtype
        np.testing.assert_allclose(arrays[place], array, atol=2e-6 * abs(array).max(), rtol=0)


@pytest.mark.parametrize("case", EXACT)
def test_pure_steps_leave_the_stock_state_and_alternate_with_stock_steps(case):
    native, twin = (NativeOptimizer(EXACT[case](parameters())) for _ in range(2))
    for step in range(7):
        if step in (2, 5):
            step_natively(native, step)
        else:
            step_purely(native, step, ms.Tensor if step == 4 else np.asarray)
        step_natively(twin, step)
        assert_same_state(native, twin)


@pytest.mark.parametrize(
    "case", ["sgd", "sgd-groups", "sgd-nesterov", "adam", "adamw", "x-sgd-groups", "x-adam"]
)
def test_changed_settings_are_followed(case):
    native, twin = (NativeOptimizer(EXACT[case](parameters())) for _ in range(2))
    last = len(native.groups) - 1
    changes = [("lr", 0.03), ("momentum", 0.6), ("weight_decay", 0.2), ("momentum", 0.0, last)]
    for step, change in enumerate([*changes, ("momentum", 0.3), ("weight_decay", 0.0)]):
        for each in native, twin:
            each.set(*change)
        step_purely(native, step)
        step_natively(twin, step)
        assert_same_state(native, twin)


def test_the_stock_optimizers_own_scheduler_and_a_loaded_state_are_followed():
    optimizer = optim.Adam(parameters(), 0.5)
    native, scheduler = NativeOptimizer(optimizer), optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    first, saved = native.pure_update().settings, native.state_dict()
    step_purely(native, 0)
    scheduler.step()
    assert native.pure_update().settings["lr"] == 0.25
    native.load_state_dict(saved)
    np.testing.assert_equal(native.pure_update().settings, first)


class Signed(nn.SGD):
    def construct(self, gradients):
        return super().construct(tuple(ops.sign(g) for g in gradients))


@pytest.mark.filterwarnings("error")
def test_other_optimizers_must_step_themselves():
    for make in [*(CASES[case] for case in INEXACT), nn.Adadelta, Signed]:
        assert NativeOptimizer(make(parameters())).pure_update() is None
    native = NativeOptimizer(nn.Adam(grouped(parameters())))
    native.set("momentum", 0.5, 1)
    assert native.pure_update() is None
    native = NativeOptimizer(optimizer := nn.SGD(parameters()))
    optimizer.register_forward_pre_hook(lambda cell, inputs: None)
    assert native.pure_update() is None


def test_a_list_of_rates_runs_out():
    native = NativeOptimizer(nn.SGD(parameters(), RATES[:1]))
    step_purely(native, 0)
    with pytest.raises(BoatValueError, match="run out"):
        native.pure_update()
