"""A Python value that a loss reads is followed when it changes, or refused. It is never frozen."""

import dataclasses
import os
import types
import warnings

import mindspore as ms
import numpy as np
import pytest
from mindspore import Tensor, nn, ops
from support.checked_problem import DATA, W0, assert_right, build, quadratic, scaled
from support.problems import Holder

import boat_ms as boat
from boat_ms._engine.backends import Executable

SCALE = 1.0


def closure():
    scale = 1.0

    def change(value):
        nonlocal scale
        scale = value

    return lambda: scale, change


def a_global():
    globals()["SCALE"] = 1.0
    return lambda: SCALE, lambda value: globals().update(SCALE=value)


def attribute():
    options = types.SimpleNamespace(inner=types.SimpleNamespace(scale=1.0))
    return lambda: options.inner.scale, lambda value: setattr(options.inner, "scale", value)


def shadowed_class_attribute():
    options = type("Options", (), {"scale": 1.0})()
    return lambda: options.scale, lambda value: setattr(options, "scale", value)


def slot():
    options = dataclasses.make_dataclass("Options", ["scale"], slots=True)(1.0)
    return lambda: options.scale, lambda value: setattr(options, "scale", value)


def dict_entry():
    table = {"unmentioned": 1.0}
    return lambda: sum(table.values()), lambda value: table.update(unmentioned=value)


def new_dict_entry():
    table = {}
    return lambda: table.get("scale", 1.0), lambda value: table.update(scale=value)


def long_list():
    values = [1.0] * 500
    return lambda: values[300], lambda value: values.__setitem__(300, value)


def numpy_array():
    values = np.ones(50_000)
    return lambda: float(values[123]), lambda value: values.__setitem__(123, value)


def rebound_tensor():
    box = [Tensor(1.0)]
    return lambda: box[0], lambda value: box.__setitem__(0, Tensor(value))


def assigned_parameter():
    teacher = Holder(scale=1.0)
    return lambda: teacher.scale, lambda value: ops.assign(teacher.scale, Tensor(value))


def parameter_given_new_data():
    teacher = Holder(scale=1.0)
    return lambda: teacher.scale, lambda value: teacher.scale.set_data(Tensor(value))


def parameter_read_on_the_host():
    teacher = Holder(scale=1.0)
    return lambda: float(teacher.scale), lambda value: ops.assign(teacher.scale, Tensor(value))


def option_of_a_stock_cell():
    cell = nn.LeakyReLU(1.0)
    return lambda: -cell(Tensor([-1.0])).sum(), lambda value: setattr(cell, "alpha", value)


def forward_hook():
    cell = nn.Identity()
    return lambda: cell(Tensor(1.0)), lambda v: cell.register_forward_hook(lambda c, i, o: o * v)


def train_mode():
    class Switch(nn.Cell):
        def construct(self):
            return 2.0 if self.training else 1.0

    cell = Switch()
    return cell, lambda value: cell.set_train()


@pytest.mark.parametrize(
    "source",
    [
        *(closure, a_global, attribute, shadowed_class_attribute, slot, dict_entry, new_dict_entry),
        *(long_list, numpy_array, rebound_tensor, assigned_parameter, parameter_given_new_data),
        *(parameter_read_on_the_host, option_of_a_stock_cell, forward_hook, train_mode),
    ],
)
def test_a_change_is_followed_at_once(source):
    read, change = source()
    outer = build(lambda *args: read() * quadratic(*args), check=False)
    assert_right(outer, scaled(1))
    change(2.0)
    assert_right(outer, scaled(2))


def test_an_object_in_the_batch_is_followed():
    options = types.SimpleNamespace(scale=1.0)
    outer = build(lambda batch, *cells: batch[1].scale * quadratic(batch[0], *cells))
    for options.scale in 1.0, 2.0:
        assert_right(outer, scaled(options.scale), (DATA, options))


@pytest.mark.parametrize("mode", ["compiled", "eager"])
def test_a_parameter_in_the_batch_keeps_its_gradient(mode):
    outer = build(lambda b, hyper, model: 0.5 * (b[1] * (model.w - b[0]) ** 2).sum(), mode=mode)
    assert_right(outer, scaled(1), (DATA, outer.model.x), 1e-3)


def test_a_change_out_of_sight_is_refused_until_recompile(monkeypatch):
    monkeypatch.setenv("BOAT_TEST_SCALE", "1")
    outer = build(lambda *args: float(os.environ["BOAT_TEST_SCALE"]) * quadratic(*args))
    for _ in range(3):
        assert_right(outer, scaled(1))
    monkeypatch.setenv("BOAT_TEST_SCALE", "2")
    with pytest.raises(boat.SelfCheckError, match=r"outer\.recompile"):
        for _ in range(5):
            outer.hypergradient(DATA, None)
    with pytest.raises(boat.SelfCheckError):
        outer.step(DATA, None)
    outer.recompile()
    assert_right(outer, scaled(2))


@pytest.mark.filterwarnings("ignore::boat_ms.PerformanceWarning")
@pytest.mark.parametrize("way", ["compiled", "eager", "host"])
def test_numpy_randomness_is_refused(way):
    random = np.random.default_rng(0)

    def loss(*args):
        value = random.uniform(1, 2) * quadratic(*args)
        return value if way != "host" or value > 0 else -value

    with pytest.raises(boat.SelfCheckError, match="second run"):
        build(loss, mode="eager" if way == "eager" else "compiled").step(DATA, None)


@pytest.mark.parametrize(
    "read",
    [
        lambda w: float(w[0]),
        lambda w: w[0].item(),
        lambda w: float(np.asarray(w)[0]),
        lambda w: Tensor.from_numpy(w.asnumpy())[0],
        lambda w: w.tolist()[0],
    ],
)
def test_a_parameter_read_on_the_host_is_read_at_every_point(read):
    outer = build(lambda b, hyper, model: (1 + read(model.w)) * quadratic(b, hyper, model))
    # No gradient flows through what was read: these are the values on the unmoved path.
    second = W0[0] - 0.1 * (1 + W0[0]) * 0.5 * (W0[0] - DATA[0])
    with pytest.warns(boat.PerformanceWarning, match=r"host at test_frozen_values\.py:\d+"):
        assert_right(outer, lambda x, w: scaled(1 + (W0[0] if w is W0 else second))(x, w))


def test_a_branch_on_the_batch_is_taken_anew_for_each():
    outer = build(lambda b, *cells: (2.0 if b.sum() > 0 else 1.0) * quadratic(b, *cells))
    with warnings.catch_warnings():
        warnings.simplefilter("error", boat.BoatWarning)
        for shift in 0, 3, 0.1, 4, -0.2, 5:
            factor, data = 2 if shift > 1 else 1, DATA + shift
            assert_right(outer, lambda x, w, k=factor, d=data: k * x * (w - d), data)


def test_a_float_in_the_batch_compiles_nothing():
    outer = build(lambda batch, *cells: batch[1] * quadratic(batch[0], *cells))
    assert_right(outer, scaled(1), (DATA, 1.0))
    before = Executable.compilations
    assert_right(outer, scaled(0.3), (DATA, 0.3))
    assert Executable.compilations == before


def test_repeated_recompiles_warn_and_name_the_field():
    outer = build(lambda b, *cells: b["epoch"] * quadratic(b["data"], *cells), check=False)
    with pytest.warns(boat.PerformanceWarning, match=r"6 times, now because batch\['epoch'\]"):
        for epoch in range(1, 7):
            outer.evaluate({"data": DATA, "epoch": epoch}, None, steps=0)


def test_constant_retracing_warns_and_names_the_value():
    options = types.SimpleNamespace(mask=None)
    outer = build(lambda *args: options.mask * quadratic(*args), check=False)
    with pytest.warns(boat.PerformanceWarning, match=r"every step, as options\.mask changes"):
        for i in range(20):
            options.mask = Tensor(float(i))
            outer.evaluate(DATA, None, steps=0)


@pytest.mark.parametrize("check", [True, False])
def test_a_model_that_stores_logs_and_caches_is_not_traced_for_ever(check):
    class Busy(Holder):
        def construct(self):
            if self.cache is None:
                self.cache = ops.exp(ops.zeros(3))
            self.last = self.w * self.cache
            self.log.append(self.last)
            return self.last

    model, hyper = Busy(w=W0), Holder(x=[0.5, 1.0, 1.5])
    model.cache, model.log = None, [0]
    inner = boat.InnerOptimizer(
        model,
        lambda b, hyper, model: 0.5 * (hyper.x * (model() - b) ** 2).sum(),
        nn.SGD([model.w], 0.1),
        steps=2,
        check=check,
    )
    outer = boat.OuterOptimizer(
        hyper, lambda b, hyper, model: ((model() - 1) ** 2).sum(), nn.SGD([hyper.x], 0.1), inner
    )
    for _ in range(10):
        assert_right(outer, scaled(1))
    runs = len(model.log)
    assert_right(outer, scaled(1))
    assert len(model.log) == runs


def test_a_global_that_only_shares_an_attribute_s_name_is_not_watched(monkeypatch):
    runs = []
    monkeypatch.setitem(globals(), "x", 0)
    outer = build(lambda b, hyper, m: runs.append(0) or (hyper.x * m.w**2).sum(), check=False)
    for step in range(3):
        globals()["x"] = step
        outer.evaluate(DATA, None, steps=0)
    assert len(runs) == 1


def test_a_loss_that_switches_modes_leaves_them_as_they_were():
    dropout = nn.Dropout(p=0.5).set_train()

    def loss(batch, hyper, model):
        dropout.set_train(False)
        return quadratic(dropout(batch), hyper, model)

    assert_right(build(loss), scaled(1), Tensor(DATA, ms.float32))
    assert dropout.training
