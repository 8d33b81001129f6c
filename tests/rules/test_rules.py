"""The mirrors against the stock optimizers that they stand for."""

import json

import mindspore as ms
import numpy as np
import pytest
from mindspore import mint, nn, ops
from mindspore.experimental import optim
from support.stock_optimizers import CASES, RATES, flat, gradients, grouped, parameters, step_stock

from boat_ms._engine.transforms import xp
from boat_ms._rules import DifferentiableOptimizer
from boat_ms._rules.schedules import single
from boat_ms.errors import BoatError, BoatTypeError, BoatValueError, BoatWarning, CheckpointError


def factors(mirror, step):
    """The rule's numbers for one step: a float each, or a tuple with one for each group."""
    rows = {key: tuple(map(single, row.ravel())) for key, row in mirror.table(step, 1).items()}
    return {key: row if len(row) > 1 else row[0] for key, row in rows.items()}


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
        h = {key: self.spread(value) for key, value in factors(mirror, self.count).items()}
        state = tuple(self.state[slot] for slot in mirror.slots)
        self.y, state = mirror.rule.update(self.y, xp.array(flat(grads)), state, h)
        self.state = dict(zip(mirror.slots, state, strict=True))
        self.count += 1
        return self.y.numpy()


def assert_same(actual, expected):
    # The stock kernels take 1 - 0.999 in float32, which is 1.3e-5 off, and steps are below 1.
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=5e-6)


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
    first, later = factors(mirror, 0), factors(mirror, 3)
    assert {key for key in first if first[key] != later[key]} == mirror.varying()
    assert {type(value) for value in first.values()} == {tuple if mirror.groups[1:] else float}
    rule = mirror.rule
    mirror.set("lr", 0.375)
    changed = factors(mirror, 3)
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
    assert (factors(mirror, 0), mirror.slots) == ({"lr": 0.1}, ())
    mirror.set("weight_decay", 0.2)
    mirror.set("momentum", 0.9)
    rule = mirror.rule
    mirror.set("weight_decay", 0)
    assert (mirror.rule, mirror.slots) == (rule, ("buffer",))
    assert factors(mirror, 0) == {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.0}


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
    assert factors(mirror, 0)["lr"] == (0.1, 0.5)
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
    assert factors(mirror, 0)["lr"] == 0.1

    optimizer = optim.Adam(parameters(), 0.1)
    scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    mirror = DifferentiableOptimizer(optimizer)
    mirror.set("lr", 0.5)
    scheduler.step()
    optimizer.param_groups[0]["eps"] = 0.125
    mirror.refresh()
    assert (factors(mirror, 0)["lr"], factors(mirror, 0)["eps"]) == (0.25, 0.125)
    optimizer.param_groups[0]["lr"] = 0.75
    assert mirror.get("lr") == 0.75


@pytest.mark.filterwarnings("ignore:MindSpore's .* ignores")
@pytest.mark.parametrize("case", CASES)
def test_a_table_holds_the_settings_of_its_steps(case):
    mirror = DifferentiableOptimizer(CASES[case](parameters()))
    for start, count in [(0, 3), (2, 4), (2, 4), (5, 0)]:
        table = mirror.table(start, count)
        assert list(table) == list(factors(mirror, 0))
        for key, array in table.items():
            rows = (count,) * (key in mirror.varying())
            assert (array.shape, array.dtype) == ((*rows, len(mirror.groups)), np.float32)
            for n in range(count):
                expected = np.float32(factors(mirror, start + n)[key])
                np.testing.assert_array_equal(array[n] if rows else array, expected)
    mirror.set("lr", 0.375)
    assert np.all(mirror.table(5, 0)["lr"] == 0.375)


@pytest.mark.parametrize(
    "schedule",
    [
        nn.CosineDecayLR(0.01, 0.1, 2000),
        nn.ExponentialDecayLR(0.1, 0.5, 512, is_stair=True),
        nn.InverseDecayLR(0.1, 0.5, 100),
        nn.NaturalExpDecayLR(0.1, 0.001, 4, is_stair=True),
        nn.PolynomialDecayLR(0.1, 0.01, 700, 2.0, update_decay_steps=True),
        nn.WarmUpLR(0.1, 1024),
    ],
)
def test_a_stock_schedule_read_in_blocks_has_its_own_values(schedule):
    rates = DifferentiableOptimizer(nn.SGD(parameters(), schedule)).table(1022, 4)["lr"]
    expected = [schedule(ms.Tensor([step], ms.int32)).asnumpy() for step in range(1022, 1026)]
    np.testing.assert_allclose(rates, expected, rtol=1e-6)


def test_a_list_that_runs_out_says_so():
    mirror = DifferentiableOptimizer(nn.SGD(parameters(), [0.1, 0.2]))
    assert factors(mirror, 1)["lr"] == mirror.get("lr", step=1) == 0.2
    with pytest.raises(BoatValueError, match="2 learning rates has run out"):
        mirror.require_rates(3)
    mirror.require_rates(2)
    np.testing.assert_array_equal(mirror.table(0, 3)["lr"], np.float32([[0.1], [0.2], [0.2]]))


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
    assert (fresh.rule, factors(fresh, 2)) == (mirror.rule, factors(mirror, 2))
    mirror.load_state_dict(untouched)
    assert (mirror.rule, factors(mirror, 2)) == (make().rule, factors(make(), 2))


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
