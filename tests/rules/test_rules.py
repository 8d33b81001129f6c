"""The mirrors against the stock optimizers that they stand for."""

import json

import mindspore as ms
import numpy as np
import pytest
from mindspore import mint, nn, ops
from mindspore.experimental import optim

from boat_ms._engine.transforms import xp
from boat_ms._rules import DifferentiableOptimizer
from boat_ms.errors import BoatError, BoatTypeError, BoatValueError, BoatWarning, CheckpointError

# `nn` exempts a name with "gamma" from weight decay unless there are groups.
# The weight is long enough for both a kernel's vectorised blocks and its remainder.
SHAPES = {"weight": (5, 7), "norm.gamma": (3,), "bias": (2,)}
RATES = [0.1, 0.05, 0.2, 0.01, 0.07, 0.03, 0.1, 0.02]


def parameters():
    rng = np.random.default_rng(0)
    return [
        ms.Parameter(ms.Tensor(rng.normal(size=shape), ms.float32), name=name)
        for name, shape in SHAPES.items()
    ]


def grouped(p, first=(), second=(), order=False):
    groups = [{"params": [p[2], p[1]], **dict(first)}, {"params": [p[0]], **dict(second)}]
    return groups + [{"order_params": p}] * order


def flat(arrays):
    return np.concatenate([np.ravel(array) for array in arrays]).astype(np.float32)


class Ramp(nn.Cell):
    def construct(self, step):
        return 0.05 * step.astype(ms.float32)


class Run:
    """Steps a mirror as the engine does."""

    def __init__(self, optimizer):
        self.mirror = DifferentiableOptimizer(optimizer)
        self.y = xp.array(flat(p.asnumpy() for p in self.mirror.parameters))
        self.state = {}
        self.count = self.mirror.start

    def spread(self, value):
        if isinstance(value, float):
            return xp.array(np.array(value, np.float32))
        of = {i: v for group, v in zip(self.mirror.groups, value, strict=True) for i in group}
        return xp.array(flat(np.full(p.size, of[i]) for i, p in enumerate(self.mirror.parameters)))

    def step(self, grads):
        mirror = self.mirror
        mirror.refresh()
        for slot in mirror.slots:
            self.state.setdefault(slot, xp.array(flat(mirror.initial(slot))))
        h = {key: self.spread(value) for key, value in mirror.settings(self.count).items()}
        state = tuple(self.state[slot] for slot in mirror.slots)
        self.y, state = mirror.rule.update(self.y, xp.array(flat(grads)), state, h)
        self.state = dict(zip(mirror.slots, state, strict=True))
        self.count += 1
        return self.y.numpy()


def gradients(optimizer, step):
    """Gradients of very different sizes, to show where epsilon sits, that shrink, for AMSGrad."""
    rng = np.random.default_rng(step)
    sizes = [np.resize([1, 1e-4, 3, 0, 1e-2], p.shape) for p in optimizer.parameters]
    return [(size * rng.normal(size=size.shape) / 2**step).astype(np.float32) for size in sizes]


def step_stock(optimizer, grads):
    optimizer(tuple(ms.Tensor(g) for g in grads))
    return flat(p.asnumpy() for p in optimizer.parameters)


def assert_same(actual, expected):
    # The stock kernels take 1 - 0.999 in float32, which is 1.3e-5 off, and steps are below 1.
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=5e-6)


CASES = {
    "sgd": lambda p: nn.SGD(p, 0.1),
    "sgd-dampened": lambda p: nn.SGD(p, 0.1, 0.9, 0.3, weight_decay=0.1, loss_scale=4.0),
    "sgd-dampening-alone": lambda p: nn.SGD(p, 0.1, dampening=0.3),
    "sgd-nesterov": lambda p: nn.SGD(p, RATES, 0.8, nesterov=True),
    "sgd-groups": lambda p: nn.SGD(
        grouped(p, {"lr": 0.3}, {"weight_decay": 0.2}, order=True), 0.1, 0.5, weight_decay=0.05
    ),
    "sgd-schedules": lambda p: nn.SGD(
        grouped(p, {"lr": RATES}), nn.ExponentialDecayLR(0.1, 0.5, 2)
    ),
    "momentum": lambda p: nn.Momentum(p, RATES, 0.9, weight_decay=Ramp(), loss_scale=2.0),
    "momentum-nesterov": lambda p: nn.Momentum(
        grouped(p, {"lr": RATES}, {"weight_decay": Ramp()}), 0.1, 0.9, use_nesterov=True
    ),
    "adam": lambda p: nn.Adam(p, 0.1),
    "adam-lazy": lambda p: nn.Adam(p, 0.1, use_lazy=True),
    "adam-nesterov": lambda p: nn.Adam(
        p, nn.CosineDecayLR(0.01, 0.1, 4), 0.8, 0.9, 1e-3, use_nesterov=True, weight_decay=0.1
    ),
    "adam-amsgrad": lambda p: nn.Adam(p, 0.1, 0.8, 0.5, 1e-3, use_amsgrad=True, loss_scale=8.0),
    "adam-both": lambda p: nn.Adam(p, 0.1, 0.8, 0.5, use_amsgrad=True, use_nesterov=True),
    "adamw": lambda p: nn.AdamWeightDecay(p, 0.02, weight_decay=0.3),
    "adamw-groups": lambda p: nn.AdamWeightDecay(
        grouped(p, {"weight_decay": Ramp()}, {"lr": 0.03}, order=True), RATES, 0.8, 0.9, 1e-3
    ),
    "rmsprop": lambda p: nn.RMSProp(p, 0.1),
    "rmsprop-momentum": lambda p: nn.RMSProp(p, RATES, 0.3, 0.7, 0.1, weight_decay=0.1),
    "rmsprop-centered": lambda p: nn.RMSProp(p, RATES, 0.5, 0.7, 0.01, centered=True),
    "adagrad": lambda p: nn.Adagrad(p, 0.0, 0.1),
    "adagrad-fixed": lambda p: nn.Adagrad(p, 0.5, 0.1, False, loss_scale=2.0, weight_decay=0.1),
    "x-sgd": lambda p: optim.SGD(p, 0.1, 0.9, 0.2, 0.1, maximize=True),
    "x-sgd-groups": lambda p: optim.SGD(
        grouped(p, {"momentum": 0.0, "dampening": 0.5}, {"nesterov": True, "lr": 0.2}), 0.1, 0.9
    ),
    "x-sgd-some-nesterov": lambda p: optim.SGD(grouped(p, {"nesterov": True}), 0.1, 0.9),
    "x-adam": lambda p: optim.Adam(
        grouped(p, {"betas": (0.5, 0.9), "maximize": True}, {"weight_decay": 0.1}), 0.1, eps=1e-3
    ),
    "x-adam-amsgrad": lambda p: optim.Adam(p, 0.1, (0.8, 0.5), amsgrad=True),
    "x-adamw": lambda p: optim.AdamW(p, 0.1, eps=1e-3, weight_decay=0.2, maximize=True),
    "x-adamw-amsgrad": lambda p: optim.AdamW(p, 0.1, (0.8, 0.5), amsgrad=True),
    "x-rmsprop": lambda p: optim.RMSprop(p, 0.01, eps=1e-3, weight_decay=0.1, maximize=True),
    "x-rmsprop-groups": lambda p: optim.RMSprop(
        grouped(p, {"centered": True}, {"momentum": 0.8}), 0.05, 0.7
    ),
    "x-adagrad": lambda p: optim.Adagrad(p, 0.1, eps=1e-4),
    "x-adagrad-annealed": lambda p: optim.Adagrad(p, 0.1, 0.3, 0.1, 0.2, maximize=True),
}


@pytest.mark.filterwarnings("ignore:MindSpore's .* ignores")
@pytest.mark.parametrize("case", CASES)
def test_mirror_gives_the_stock_iterates(case):
    optimizer = CASES[case](parameters())
    runs = [Run(optimizer)]
    # From its sixth step, nn.RMSProp moves epsilon about as it tries splits between threads.
    for step in range(5):
        if step == 3:
            runs.append(Run(optimizer))  # Carries on from an optimizer that has stepped.
        grads = gradients(optimizer, step)
        mirrored = [run.step(grads) for run in runs]
        expected = step_stock(optimizer, grads)
        for actual in mirrored:
            assert_same(actual, expected)


@pytest.mark.filterwarnings("ignore:MindSpore's .* ignores")
@pytest.mark.parametrize("case", CASES)
def test_settings_keep_their_contract(case):
    mirror = DifferentiableOptimizer(CASES[case](parameters()))
    first, later = mirror.settings(0), mirror.settings(3)
    assert {key for key in first if first[key] != later[key]} == mirror.varying()
    assert {type(value) for value in first.values()} == {tuple if mirror.groups[1:] else float}
    rule = mirror.rule
    mirror.set("lr", 0.375)
    changed = mirror.settings(3)
    assert np.all(np.array(changed.pop("lr")) == 0.375)
    assert changed == {key: value for key, value in later.items() if key != "lr"}
    assert {mirror.rule} == {rule}
    assert "lr" not in mirror.varying()


@pytest.mark.parametrize(
    "make",
    [
        lambda p: nn.SGD(p, 0.1, dampening=0.3),
        lambda p: nn.SGD(p, 0.1, 0.5, nesterov=True),
        lambda p: nn.Momentum(p, 0.1, 0.0),
        lambda p: optim.RMSprop(p, 0.01),
    ],
)
def test_momentum_can_come_and_go(make):
    optimizer, twin = make(parameters()), make(parameters())
    run = Run(optimizer)
    for step, momentum in enumerate([0.0, 0.9, 0.5, 0.0, 0.0, 0.9]):
        run.mirror.set("momentum", momentum)
        if isinstance(twin, nn.Optimizer):
            ops.assign(twin.momentum, ms.Tensor(momentum, ms.float32))
        else:
            twin.param_groups[0]["momentum"] = momentum
        grads = gradients(twin, step)
        assert_same(run.step(grads), step_stock(twin, grads))


@pytest.mark.parametrize(
    "case", ["momentum-nesterov", "adam-both", "adagrad-fixed", "x-adam-amsgrad"]
)
def test_an_option_that_mindspore_ignores_is_reported(case):
    with pytest.warns(BoatWarning, match="ignores"):
        DifferentiableOptimizer(CASES[case](parameters()))


def test_terms_are_dropped_until_they_are_used():
    mirror = DifferentiableOptimizer(nn.SGD(parameters()[:1], 0.1))
    assert (mirror.settings(0), mirror.slots) == ({"lr": 0.1}, ())
    mirror.set("weight_decay", 0.2)
    mirror.set("momentum", 0.9)
    rule = mirror.rule
    mirror.set("weight_decay", 0)
    assert (mirror.rule, mirror.slots) == (rule, ("buffer",))
    assert mirror.settings(0) == {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.0}


@pytest.mark.parametrize("cls", [nn.SGD, nn.AdamWeightDecay])
def test_groups_keep_the_users_order(cls):
    p = parameters()
    mirror = DifferentiableOptimizer(cls(grouped(p, {"lr": 0.3}, order=True), 0.1))
    assert mirror.groups == [[1, 2], [0]]
    assert [mirror.get("lr", group) for group in (0, 1)] == [0.3, 0.1]
    mirror = DifferentiableOptimizer(cls(grouped(p), 0.1))
    assert mirror.groups == [[0, 1], [2]]
    mirror.set("lr", 0.5, 1)
    mirror.set("momentum", 0.25, 0)
    mirror.refresh()
    assert mirror.settings(0)["lr"] == (0.1, 0.5)
    assert mirror.get("momentum", 0) == 0.25 != mirror.get("momentum", 1)


def test_groups_whose_order_is_lost_cannot_be_set_by_number():
    mirror = DifferentiableOptimizer(nn.AdamWeightDecay(grouped(parameters(), order=True)))
    with pytest.raises(BoatValueError, match="order_params"):
        mirror.set("lr", 0.5, 0)


def test_refresh_follows_the_stock_optimizer():
    optimizer = nn.Adam(parameters(), 0.1)
    mirror = DifferentiableOptimizer(optimizer)
    mirror.set("lr", 0.3)
    ops.assign(optimizer.learning_rate, ms.Tensor(0.1, ms.float32))
    mirror.refresh()
    assert mirror.settings(0)["lr"] == 0.1

    optimizer = optim.Adam(parameters(), 0.1)
    scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    mirror = DifferentiableOptimizer(optimizer)
    mirror.set("lr", 0.5)
    scheduler.step()
    optimizer.param_groups[0]["eps"] = 0.125
    mirror.refresh()
    assert (mirror.settings(0)["lr"], mirror.settings(0)["eps"]) == (0.25, 0.125)
    optimizer.param_groups[0]["lr"] = 0.75
    assert mirror.get("lr") == 0.75


def test_a_list_that_runs_out_says_so():
    mirror = DifferentiableOptimizer(nn.SGD(parameters(), [0.1, 0.2]))
    assert mirror.settings(1)["lr"] == mirror.get("lr") == 0.2
    with pytest.raises(BoatValueError, match="2 learning rates has run out"):
        mirror.settings(2)


class Signed(nn.SGD):
    def construct(self, gradients):
        return super().construct(tuple(ops.sign(g) for g in gradients))


@pytest.mark.parametrize(
    "make",
    [
        lambda p: "sgd",
        nn.Adadelta,
        Signed,
        mint.optim.AdamW,
        lambda p: nn.Adam(p, use_offload=True),
        lambda p: nn.SGD(grouped(p, {"grad_centralization": True})),
        lambda p: optim.AdamW(grouped(p, {"amsgrad": True})),
    ],
)
def test_what_cannot_be_mirrored_is_refused(make):
    optimizer = make(parameters())
    with pytest.raises(BoatTypeError, match="AdamWeightDecay, RMSProp"):
        DifferentiableOptimizer(optimizer)


@pytest.mark.parametrize(
    "arguments",
    [
        ("rate", 0.1),
        ("lr", -1),
        ("lr", float("nan")),
        ("lr", 1e60),
        ("lr", "0.1"),
        ("lr", True),
        ("lr", 0.1, 1),
        ("lr", 0.1, -1),
        ("lr", 0.1, "0"),
        ("momentum", 1.0),
    ],
)
def test_a_bad_setting_changes_nothing(arguments):
    mirror = DifferentiableOptimizer(nn.Adam(parameters(), 0.3))
    before = mirror.state_dict()
    with pytest.raises(BoatError):
        mirror.set(*arguments)
    assert mirror.state_dict() == before


def test_state_dict_restores_settings_and_rule():
    def make():
        return DifferentiableOptimizer(nn.SGD(grouped(parameters(), {"lr": RATES}), 0.1))

    mirror, fresh = make(), make()
    untouched = mirror.state_dict()
    mirror.set("momentum", 1 / 3, 1)
    mirror.set("lr", 1 / 7, 0)
    fresh.load_state_dict(json.loads(json.dumps(mirror.state_dict())))
    assert (fresh.rule, fresh.settings(2)) == (mirror.rule, mirror.settings(2))
    mirror.load_state_dict(untouched)
    assert (mirror.rule, mirror.settings(2)) == (make().rule, make().settings(2))


def test_a_foreign_state_changes_nothing():
    mirror = DifferentiableOptimizer(nn.Adam(parameters(), 0.3))
    before = mirror.state_dict()
    others = [
        nn.SGD(parameters()),
        nn.AdamWeightDecay(parameters()),
        nn.Adam(grouped(parameters())),
        nn.Adam(parameters(), RATES),
    ]
    damaged = before | {"settings": before["settings"] | {"lr": [0.5], "momentum": [2.0]}}
    for state in [
        None,
        {},
        damaged,
        *(DifferentiableOptimizer(other).state_dict() for other in others),
    ]:
        for method in (mirror.check_state_dict, mirror.load_state_dict):
            with pytest.raises(CheckpointError):
                method(state)
    assert mirror.state_dict() == before
