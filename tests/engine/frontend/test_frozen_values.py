"""A Python value that a loss reads is followed when it changes, or refused. It is never frozen."""

import argparse
import collections
import configparser
import contextvars
import copy
import cProfile
import dataclasses
import functools
import logging
import operator
import os
import sys
import threading
import types
import warnings
import weakref

import mindspore as ms
import numpy as np
import pytest
from mindspore import Parameter, Tensor, nn, ops
from support.checked_problem import DATA, W0, assert_right, build, quadratic, scaled
from support.problems import Holder

import boat_ms as boat
from boat_ms._engine.backends import Executable
from boat_ms._engine.frontend.batch import take_apart
from boat_ms._engine.frontend.guards import Guard
from boat_ms._engine.frontend.trace import UserFunction
from boat_ms._engine.transforms.traces import TraceCache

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


class Config:
    def __init__(self):
        self._values = {"scale": 1.0}

    def __getitem__(self, key):
        return self._values[key]

    def __getattr__(self, key):
        return self._values[key]

    def change(self, value):
        self._values["scale"] = value


def subscripted_object():
    config = Config()
    return lambda: config["scale"], config.change


def computed_attribute():
    config = Config()
    return lambda: config.scale, config.change


def read_by(function):
    """``function(options)`` reads an option whose name it does not hold."""

    def source():
        options = argparse.Namespace(w_0=1.0)
        return lambda: function(options), lambda value: setattr(options, "w_0", value)

    return source


BY_REFLECTION = [
    read_by(lambda options: getattr(options, f"w_{len('')}")),
    read_by(lambda options, get=getattr: get(options, f"w_{len('')}")),
    read_by(lambda options: sum(vars(options).values())),
    read_by(lambda options: sum(options.__dict__.values())),
    read_by(lambda options: operator.attrgetter(f"w_{len('')}")(options)),
    read_by(lambda options: sum(vars(copy.copy(options)).values())),
]


def environment_variable():
    os.environ["BOAT_TEST_SCALE"] = "1"
    return lambda: float(os.getenv("BOAT_TEST_SCALE")), lambda v: os.environ.update(
        BOAT_TEST_SCALE=str(v)
    )


def library_object():
    parser = configparser.ConfigParser({"scale": "1"})
    return lambda: parser.getfloat("DEFAULT", "scale"), lambda v: parser.set("", "scale", str(v))


def object_in_a_long_queue():
    items = collections.deque(types.SimpleNamespace(scale=1.0) for _ in range(5000))
    return lambda: items[4321].scale, lambda value: setattr(items[4321], "scale", value)


def memoized_singleton():
    settings = functools.cache(lambda: types.SimpleNamespace(scale=1.0))
    return lambda: settings().scale, lambda value: setattr(settings(), "scale", value)


def weakly_held():
    config = Config()
    reference = weakref.ref(config)
    return lambda: reference().scale, config.change


def imported_inside():
    module = sys.modules["boat_test_settings"] = types.ModuleType("boat_test_settings")
    module.scale = 1.0

    def read():
        from boat_test_settings import scale

        return scale

    return read, lambda value: setattr(module, "scale", value)


def attribute_of_a_parameter():
    parameter = Parameter(0.0)
    parameter.scale = 1.0
    return lambda: parameter.scale, lambda value: setattr(parameter, "scale", value)


def large_array():
    values = np.ones(1 << 20)
    return lambda: float(values[123]), lambda value: values.__setitem__(123, value)


def view_of_a_teacher():
    teacher = Holder(scale=1.0)
    return lambda: teacher.scale.data, lambda value: teacher.scale.set_data(Tensor(value))


def value_that_the_loss_writes_too():
    state = types.SimpleNamespace(calls=0)

    def read():
        state.calls += 1
        return 2.0 if state.calls > 1000 else 1.0

    return read, lambda value: setattr(state, "calls", 1000)


@pytest.mark.filterwarnings("error::boat_ms.PerformanceWarning")
@pytest.mark.parametrize(
    "source",
    [
        *(closure, a_global, attribute, shadowed_class_attribute, slot, dict_entry, new_dict_entry),
        *(long_list, numpy_array, rebound_tensor, assigned_parameter, parameter_given_new_data),
        *(parameter_read_on_the_host, option_of_a_stock_cell, forward_hook, train_mode),
        *(subscripted_object, computed_attribute, *BY_REFLECTION, environment_variable),
        *(library_object, object_in_a_long_queue, memoized_singleton, weakly_held, imported_inside),
        *(attribute_of_a_parameter, large_array, view_of_a_teacher, value_that_the_loss_writes_too),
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


def a_file(path):
    path.write_text("1")
    return lambda: float(path.read_text()), lambda value: path.write_text(str(value))


def context_variable(path):
    variable = contextvars.ContextVar("scale", default=1.0)
    return lambda: variable.get(), variable.set


def thread_local(path):
    local = threading.local()
    local.scale = 1.0
    return lambda: local.scale, lambda value: setattr(local, "scale", value)


def unseen_operation(path):
    teacher = Holder(scale=1.0)
    return lambda: teacher.scale.move_to("CPU"), lambda v: teacher.scale.set_data(Tensor(v))


def rare_randomness(path):
    chance = np.zeros(1)
    return lambda: 1.0 + float(np.random.rand() < chance[0]), lambda value: chance.fill(1)


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        (a_file, "io.open"),
        (context_variable, "ContextVar"),
        (thread_local, "local is a _local"),
        (unseen_operation, "makes a Tensor"),
        (rare_randomness, "RandomState.rand"),
    ],
)
def test_a_loss_that_reads_what_no_guard_sees_is_traced_at_every_step(source, reason, tmp_path):
    read, change = source(tmp_path / "scale")
    outer = build(lambda *args: read() * quadratic(*args))
    with pytest.warns(boat.PerformanceWarning, match=f"every step.*{reason}") as caught:
        for _ in range(3):
            assert_right(outer, scaled(1))
        change(2.0)
        assert_right(outer, scaled(2))
    assert len(caught) == 1


@pytest.mark.filterwarnings("ignore::boat_ms.PerformanceWarning")
def test_every_shape_is_traced_again_in_case_a_guard_is_blind(monkeypatch):
    read, change = closure()
    weight, batches = Parameter([1.0]), [take_apart(np.ones(n, "f")) for n in range(1, 7)]
    loss = UserFunction(
        lambda x: (x * weight).sum() * (read() if len(x) == 6 else 1), (weight,), "f"
    )
    traces = TraceCache(loss, check=True)
    for batch in batches:
        traces.use(batch)
    monkeypatch.setattr(Guard, "changed", lambda guard: [])
    change(2.0)
    with pytest.raises(boat.SelfCheckError, match="has frozen"):
        for _ in range(200):  # in this order, the checks that they share all fall on the first
            traces.use(batches[4])
            traces.use(batches[5])


@pytest.mark.filterwarnings("error::boat_ms.PerformanceWarning")
def test_ordinary_code_is_not_traced_again(capsys):
    logger, runs = logging.getLogger("boat_test"), []
    options = argparse.Namespace(step=0, w_0=1.0, generator=np.random.default_rng())
    Pair = collections.namedtuple("Pair", "gap weight")

    def loss(batch, hyper, model):
        runs.append(print(batch.shape))
        logger.warning("%s", batch.shape)
        assert isinstance([], collections.abc.Sequence)
        weight = getattr(options, f"w_{len('')}") * Tensor.from_numpy(np.ones(3, "f"))
        pair = Pair(model.w - batch, weight * hyper.x)
        return 0.5 * functools.reduce(operator.mul, [pair.gap, *pair]).sum()

    outer = build(loss, check=False)
    assert_right(outer, scaled(1))
    before = len(runs)
    for options.step in range(1, 4):
        assert_right(outer, scaled(1))
    assert len(runs) == before


def test_a_profiler_stays_on():
    with cProfile.Profile():
        before = sys.getprofile()
        assert_right(build(quadratic, check=False), scaled(1))
        assert sys.getprofile() is before


@pytest.mark.parametrize("mode", ["compiled", "eager"])
def test_a_replaced_parameter_is_an_error(mode):
    outer = build(quadratic, mode=mode)
    outer.hypergradient(DATA, None)
    del outer.model.x
    outer.model.x = Parameter(Tensor(W0, ms.float32), name="x")
    with pytest.raises(boat.BoatError, match="'x' is being trained, but Holder no longer holds"):
        outer.hypergradient(DATA, None)


def test_a_change_that_the_guard_misses_is_refused_until_recompile():
    options = argparse.Namespace(scale=1.0)
    outer = build(lambda *args: float("{0.scale}".format(options)) * quadratic(*args))  # noqa: UP030, UP032
    for _ in range(3):
        assert_right(outer, scaled(1))
    options.scale = 2.0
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
    assert len(runs) == 2


def test_a_loss_that_switches_modes_leaves_them_as_they_were():
    dropout = nn.Dropout(p=0.5).set_train()

    def loss(batch, hyper, model):
        dropout.set_train(False)
        return quadratic(dropout(batch), hyper, model)

    assert_right(build(loss), scaled(1), Tensor(DATA, ms.float32))
    assert dropout.training
