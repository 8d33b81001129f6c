"""Driving stock optimizers: steps, settings and exact resume."""

import collections
import logging
import pickle
import subprocess
import sys
from pathlib import Path

import mindspore as ms
import numpy as np
import pytest
from mindspore import mint, nn, ops
from mindspore.experimental import optim

from boat_ms._mindspore import optimizers as private
from boat_ms._mindspore.releases import api
from boat_ms._rules import NativeOptimizer
from boat_ms.errors import BoatError, BoatTypeError, BoatValueError, CheckpointError


def parameters(names=("weight", "bias")):
    rng = np.random.default_rng(0)
    return [
        ms.Parameter(ms.Tensor(rng.normal(size=shape), ms.float32), name=name)
        for name, shape in zip(names, [(2, 3), (3,)], strict=True)
    ]


def gradients(step):
    rng = np.random.default_rng(step + 1)
    return tuple(ms.Tensor(rng.normal(size=shape), ms.float32) for shape in [(2, 3), (3,)])


def values(holder):
    return np.concatenate([p.asnumpy().ravel() for p in holder.parameters])


def run(stock, steps):
    for step in steps:
        stock.apply(gradients(step))
    return values(stock)


def run_plainly(optimizer, steps):
    for step in steps:
        optimizer(gradients(step))
    return values(optimizer)


def two(p, **second):
    return [{"params": p[:1]}, {"params": p[1:], **second}]


class Averaging(nn.Optimizer):
    """Keeps its state in a Python number and in plain Tensors."""

    def __init__(self, params):
        super().__init__(0.1, params)
        self.count = 0
        self.sums = [ops.zeros_like(p) for p in params]

    def construct(self, grads):
        self.count += 1
        self.sums = [total + g for total, g in zip(self.sums, grads, strict=True)]
        for p, total in zip(self.parameters, self.sums, strict=True):
            ops.assign(p, p - self.get_lr() * total / self.count)


class Lazy(optim.Optimizer):
    """Makes its state at the first step, as PyTorch's optimizers do."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.1})

    def construct(self, grads):
        for p, g in zip(self.parameters, grads, strict=True):
            self.state[p]["sum"] = self.state[p].get("sum", 0) + g
            ops.assign(p, p - self.lrs[0] * self.state[p]["sum"])


OPTIMIZERS = {
    "SGD": lambda p: nn.SGD(p, [0.1, 0.2, 0.3, 0.1, 0.2, 0.3], 0.9, 0.1),
    "Momentum": lambda p: nn.Momentum(two(p, lr=0.2), nn.ExponentialDecayLR(0.1, 0.5, 1), 0.9),
    "Adam": lambda p: nn.Adam(p, 0.1, use_amsgrad=True),
    "AdamWeightDecay": lambda p: nn.AdamWeightDecay(two(p, weight_decay=0.1)),
    "RMSProp": lambda p: nn.RMSProp(p, centered=True),
    "AdaFactor": nn.AdaFactor,
    **{n: getattr(nn, n) for n in ("Adagrad", "Adadelta", "AdaMax", "ASGD", "FTRL")},
    **{n: getattr(nn, n) for n in ("ProximalAdagrad", "Rprop")},
    "x-SGD": lambda p: optim.SGD(two(p, lr=0.2), 0.1, 0.9, weight_decay=0.1),
    **{f"x-{n}": getattr(optim, n) for n in ("Adam", "AdamW", "RMSprop", "Adagrad", "Adadelta")},
    **{f"x-{n}": getattr(optim, n) for n in ("Adamax", "ASGD", "NAdam", "RAdam", "Rprop")},
    "Averaging": Averaging,
    "Lazy": Lazy,
}

WITHOUT_MOMENTUM = ("Adagrad", "Adadelta", "ASGD", "FTRL", "ProximalAdagrad")
REFUSED = {
    **{case: {"momentum"} for case in (*WITHOUT_MOMENTUM, "x-Adagrad", "x-Adadelta", "x-ASGD")},
    **{case: {"momentum", "weight_decay"} for case in ("Averaging", "Lazy")},
    "Rprop": {"lr", "momentum"},
    "x-Rprop": {"lr", "momentum", "weight_decay"},
    "AdaFactor": {"lr", "momentum", "weight_decay"},
}


def resumed(case, weights, state):
    stock = NativeOptimizer(OPTIMIZERS[case](parameters()))
    for parameter, weight in zip(stock.parameters, weights, strict=True):
        ops.assign(parameter, ms.Tensor(weight))
    stock.load_state_dict(state)
    return stock


def snapshot(stock):
    return [p.asnumpy().copy() for p in stock.parameters], stock.state_dict()


@pytest.fixture
def compiled_calls(monkeypatch):
    """The phases, one per graph, that compiled functions have run."""
    phases = set()
    original = api._JitExecutor.compile

    def compile_and_note(self, *args, **kwargs):
        phase = original(self, *args, **kwargs)
        phases.add(phase)
        return phase

    monkeypatch.setattr(api._JitExecutor, "compile", compile_and_note)
    return phases


@pytest.mark.parametrize("case", OPTIMIZERS)
def test_steps_are_the_optimizers_own_and_resume_exactly(case):
    stock = NativeOptimizer(OPTIMIZERS[case](parameters()))
    start = values(stock)
    grads = gradients(0)
    stock.apply(grads)
    assert np.all(values(stock) != start)
    for given, original in zip(grads, gradients(0), strict=True):
        np.testing.assert_array_equal(given.asnumpy(), original.asnumpy())
    run(stock, [1])
    saved = snapshot(stock)
    expected = run_plainly(OPTIMIZERS[case](parameters()), range(4))
    np.testing.assert_array_equal(run(stock, [2, 3]), expected)
    np.testing.assert_array_equal(run(resumed(case, *saved), [2, 3]), expected)


@pytest.mark.parametrize("case", OPTIMIZERS)
def test_every_setting_takes_effect_or_is_refused(case, compiled_calls):
    stock = NativeOptimizer(OPTIMIZERS[case](parameters()))
    run(stock, [0, 1])
    weights, state = snapshot(stock)

    def rewound():
        for parameter, weight in zip(stock.parameters, weights, strict=True):
            ops.assign(parameter, ms.Tensor(weight))
        stock.load_state_dict(state)
        return stock

    graphs = set(compiled_calls)
    unchanged, refused = run(stock, [2, 3]), set()
    for name in ("lr", "momentum", "weight_decay"):
        try:
            rewound().set(name, 0.4)
        except BoatValueError:
            refused.add(name)
            continue
        assert stock.get(name) == 0.4
        assert np.any(run(stock, [2, 3]) != unchanged), name
    np.testing.assert_array_equal(run(rewound(), [2, 3]), unchanged)
    assert compiled_calls == graphs
    assert refused == REFUSED.get(case, set())


@pytest.mark.parametrize(
    ("make", "changes", "make_changed"),
    [
        (
            lambda p: nn.Adam(p, [0.1, 0.2], loss_scale=4.0),
            [("lr", 0.3), ("momentum", 0.5), ("weight_decay", 0.2)],
            lambda p: nn.Adam(p, 0.3, 0.5, weight_decay=0.2, loss_scale=4.0),
        ),
        (
            lambda p: nn.SGD(two(p), 0.1),
            [("lr", 0.3, 1), ("weight_decay", 0.2, 1), ("momentum", 0.5)],
            lambda p: nn.SGD(two(p, lr=0.3, weight_decay=0.2), 0.1, 0.5),
        ),
        (
            lambda p: nn.AdamWeightDecay(two(p, lr=[0.1] * 3), [0.1, 0.2, 0.3], 0.5, 0.9),
            [("lr", 0.25, 1), ("weight_decay", 0.2, 1), ("momentum", 0.8)],
            lambda p: nn.AdamWeightDecay(
                two(p, lr=0.25, weight_decay=0.2), [0.1, 0.2, 0.3], 0.8, 0.9
            ),
        ),
        (nn.RMSProp, [("momentum", 0.5)], lambda p: nn.RMSProp(p, momentum=0.5)),
        (
            lambda p: optim.AdamW(two(p), betas=(0.75, 0.875)),
            [("lr", 0.3, 1), ("momentum", 0.5, 1), ("weight_decay", 0.2, 1)],
            lambda p: optim.AdamW(
                two(p, lr=0.3, betas=(0.5, 0.875), weight_decay=0.2), betas=(0.75, 0.875)
            ),
        ),
    ],
)
def test_setting_equals_building_with_the_value(make, changes, make_changed):
    stock = NativeOptimizer(make(parameters()))
    for change in changes:
        stock.set(*change)
    expected = run_plainly(make_changed(parameters()), range(3))
    np.testing.assert_allclose(run(stock, range(3)), expected, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize(
    "make",
    [
        lambda p, m: nn.SGD(p, [0.1, 0.2, 0.3], m, weight_decay=0.1),
        lambda p, m: nn.Momentum(p, 0.1, m),
        lambda p, m: nn.RMSProp(p, momentum=m),
        lambda p, m: nn.Adam(p, 0.1, m, 0.875),
        lambda p, m: nn.AdamWeightDecay(p, 0.1, m, weight_decay=0.1),
        lambda p, m: nn.AdaMax(p, 0.1, m),
    ],
)
def test_each_group_can_have_its_own_momentum(make):
    stock = NativeOptimizer(make(two(parameters()), 0.75))
    stock.set("momentum", 0.25, 1)
    first, second = (run_plainly(make(parameters(), m), range(3)) for m in (0.75, 0.25))
    expected = np.concatenate([first[:6], second[6:]])
    np.testing.assert_allclose(run(stock, range(3)), expected, rtol=1e-6, atol=1e-6)


class OwnRate(nn.Optimizer):
    """Reads a rate, but not the one that can be set."""

    def __init__(self, params):
        super().__init__(0.1, params)
        self.lr = 0.1

    def construct(self, grads):
        self.reported = self.get_lr()
        for p, g in zip(self.parameters, grads, strict=True):
            ops.assign(p, p - self.lr * g + np.random.normal())


class Patient(optim.Optimizer):
    """Steps by sign at every fourth call, and keeps state where no checkpoint would look."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.1, "momentum": 0.5, "calls": 0})
        self.recent = collections.deque(maxlen=2)
        self.noise = np.random.default_rng(0)

    def construct(self, grads):
        group = self.param_groups[0]
        group["calls"] += 1
        self.recent.append(grads)
        if group["calls"] % 4 == 0:
            for p, old, new in zip(self.parameters, *self.recent, strict=True):
                direction = ops.sign(new + group["momentum"] * old) + self.noise.normal()
                ops.assign(p, p - group["lr"] * direction)


class Clipped(nn.Adam):
    def construct(self, grads):
        return super().construct(tuple(g.clip(-1, 1) for g in grads))


def test_a_rate_that_is_read_to_no_effect_is_refused():
    stock = NativeOptimizer(OwnRate(parameters()))
    with pytest.raises(BoatValueError, match="whatever the value"):
        stock.set("lr", 0.5)
    assert stock.get("lr") == 0.1


@pytest.mark.parametrize("cls", [Patient, Clipped, Averaging, Lazy])
def test_finding_that_a_setting_is_honoured_leaves_no_trace(cls):
    stock, untouched = (NativeOptimizer(cls(parameters())) for _ in range(2))
    run(stock, [0])
    for name in ("lr", "momentum") if cls in (Patient, Clipped) else ("lr",):
        before = stock.get(name)
        stock.set(name, 0.25)
        stock.set(name, before)
    np.testing.assert_array_equal(run(stock, range(1, 5)), run(untouched, range(5)))


def test_a_subclass_saves_its_own_attributes_and_no_others():
    stock, clipped = (NativeOptimizer(cls(parameters())) for cls in (Averaging, Clipped))
    run(stock, [0]), run(clipped, [0])
    assert set(stock.state_dict()["attributes"]) == {"count", "sums"}
    assert not clipped.state_dict()["attributes"]


def test_state_does_not_depend_on_the_parameters_names():
    stock, renamed = (
        NativeOptimizer(nn.Adam(parameters())),
        NativeOptimizer(nn.Adam(parameters(("b", "a")))),
    )
    run(stock, [0])
    renamed.load_state_dict(stock.state_dict())
    np.testing.assert_equal(renamed.state_dict(), stock.state_dict())


def test_resume_in_a_new_process_is_exact_and_quiet(tmp_path):
    saved, expected = {}, {}
    for case in ("Adam", "Momentum", "x-SGD", "x-AdamW", "x-Adagrad"):
        stock = NativeOptimizer(OPTIMIZERS[case](parameters()))
        run(stock, [0])
        stock.set("lr", 1 / 3)
        if "Adam" in case:
            stock.set("momentum", 2 / 3)
            stock.set("weight_decay", 1 / 7)
        run(stock, [1])
        saved[case] = snapshot(stock)
        expected[case] = run(stock, [2, 3]).tolist()
    (tmp_path / "saved").write_bytes(pickle.dumps(saved))
    tests = Path(__file__).parents[1]
    script = f"""
import pickle, sys
sys.path[:0] = {[str(tests), str(tests.parent)]!r}
from rules.test_native_optimizers import resumed, run
stocks = {{case: resumed(case, *saved) for case, saved in pickle.load(open("saved", "rb")).items()}}
print("stepping", file=sys.stderr, flush=True)
print({{case: run(stock, [2, 3]).tolist() for case, stock in stocks.items()}})
"""
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    assert done.stdout.strip() == str(expected)
    assert done.stderr.endswith("stepping\n")


@pytest.mark.parametrize(
    ("make", "names"),
    [
        (lambda p: nn.SGD(p, 0.1, 0.9), ("momentum", "learning_rate")),
        (lambda p: nn.Adam(p, 0.1), ("global_step", "beta1_power")),
        (lambda p: optim.Adam(p, 0.1), ("state_step", "learning_rate_group_0")),
    ],
)
def test_parameters_may_be_named_like_the_optimizers_own(make, names):
    stock = NativeOptimizer(make(parameters(names)))
    np.testing.assert_array_equal(run(stock, range(3)), run_plainly(make(parameters()), range(3)))
    assert tuple(p.name for p in stock.parameters) == names


def test_parameters_may_share_a_name():
    stock = NativeOptimizer(nn.SGD(parameters(), 0.1, 0.9))
    stock.parameters[1].name = "weight"
    expected = run_plainly(nn.SGD(parameters(), 0.1, 0.9), range(3))
    np.testing.assert_array_equal(run(stock, range(3)), expected)
    assert [p.name for p in stock.parameters] == ["weight", "weight"]


@pytest.mark.parametrize("name", ["weight_decay", "eps"])
def test_a_parameter_that_the_optimizer_overwrote_is_refused(name):
    optimizer = nn.Adam([ms.Parameter(ms.Tensor(0.5, ms.float32), name=name)])
    with pytest.raises(BoatValueError, match=f"named '{name}'"):
        NativeOptimizer(optimizer)


@pytest.mark.parametrize("cls", [mint.optim.SGD, mint.optim.Adam, mint.optim.AdamW, nn.Lamb])
def test_optimizers_that_cannot_step_are_refused(cls):
    with pytest.raises(BoatTypeError, match="does not update"):
        NativeOptimizer(cls(parameters(), 0.1))


def test_bad_input_changes_nothing():
    with pytest.raises(BoatTypeError, match="Expected an optimizer"):
        NativeOptimizer(nn.Adam)
    stock = NativeOptimizer(nn.SGD(two(parameters()), [0.1, 0.2]))
    before = run(stock, [0])
    good = gradients(0)
    for grads in (good[:1], good[::-1], (good[0], None)):
        with pytest.raises(BoatError, match="gradient"):
            stock.apply(grads)
    with pytest.raises(BoatValueError, match="no parameter group 2"):
        stock.set("momentum", 0.5, 2)
    np.testing.assert_array_equal(values(stock), before)
    assert (stock.get("lr"), stock.get("momentum", 1)) == (0.2, 0.0)
    before = run(stock, [1])
    with pytest.raises(BoatValueError, match="run out"):
        stock.apply(good)
    np.testing.assert_array_equal(values(stock), before)


def test_a_foreign_state_changes_nothing():
    stock = NativeOptimizer(nn.Adam(parameters(), 0.3))
    run(stock, [0])
    before = stock.state_dict()
    fresh = NativeOptimizer(nn.Adam(parameters())).state_dict()
    others = [
        optim.Adam(parameters()),
        nn.Adam(parameters()[::-1]),
        nn.Adam(parameters(), use_amsgrad=True),
        nn.Adam(parameters(), use_nesterov=True),
        nn.Adam(two(parameters())),
    ]
    damaged = [fresh | {key: None} for key in fresh]
    for state in [None, {}, *damaged, *(NativeOptimizer(other).state_dict() for other in others)]:
        for method in (stock.check_state_dict, stock.load_state_dict):
            with pytest.raises(CheckpointError):
                method(state)
    np.testing.assert_equal(stock.state_dict(), before)


def test_private_mindspore_names_are_where_they_were(compiled_calls):
    cell = nn.SequentialCell(nn.Dense(1, 1))
    assert private.sub_cells(cell) == {"0": cell[0]}
    assert private.registered_parameters(cell[0])["bias"] is cell[0].bias
    assert callable(nn.Cell._set_attr_for_object)
    assert isinstance(ms.log._get_logger(), logging.Logger)

    @ms.jit
    def double(x):
        return 2 * x

    with private.uncompiled(cell):
        assert double(ms.Tensor(1.0)) == 2
    assert not compiled_calls
    assert double(ms.Tensor(1.0)) == 2
    assert compiled_calls
