"""``mint`` where MindSpore has no kernel: state, randomness, writes, errors and prediction."""

import mindspore as ms
import numpy as np
import pytest
from mindspore import Tensor, mint, nn, ops
from support.layers import KEY, Traced, check
from support.operations import SCOPE, lines

import boat_ms as boat
from boat_ms._engine.frontend.sandbox import Sandbox
from boat_ms._mindspore import dispatch
from boat_ms.errors import BoatValueError, UnsupportedOperationError

F = mint.nn.functional
X = np.random.default_rng(0).normal(size=(6, 3, 4)).astype("f")


@pytest.mark.parametrize("momentum", [0.1, None])
def test_batch_norm_keeps_its_statistics_and_its_count(momentum):
    layer = mint.nn.BatchNorm1d(3, momentum=momentum).set_train()
    stock = nn.SGD(layer.trainable_params(), 0.1)
    inner = boat.InnerOptimizer(layer, lambda x, hyper, model: (model(x) ** 3).mean(), stock)
    mean, variance = np.zeros(3), np.ones(3)
    for count, x in enumerate([X, 2 * X + 1], 1):
        inner.backward(x)
        mean += (x.mean((0, 2)) - mean) * (momentum or 1 / count)
        variance += (x.var((0, 2), ddof=1) - variance) * (momentum or 1 / count)
    assert layer.num_batches_tracked.item() == 2
    np.testing.assert_allclose(layer.running_mean.asnumpy(), mean, 1e-5)
    np.testing.assert_allclose(layer.running_var.asnumpy(), variance, 1e-5)


def test_batch_norm_outside_a_loss_trains_and_predicts():
    layer = mint.nn.BatchNorm1d(3, momentum=1.0)
    with boat.supply_kernels():
        layer.set_train()(Tensor(X))
        out = layer.set_train(False)(Tensor(X)).asnumpy()
    spread = np.sqrt(X.var((0, 2), ddof=1, keepdims=True) + 1e-5)
    np.testing.assert_allclose(out, (X - X.mean((0, 2), keepdims=True)) / spread, atol=1e-5)
    assert layer.num_batches_tracked.item() == 1


#: The mean and the variance of each.
DRAWS = {
    "F.dropout(x + 1, 0.2)": (1, 0.25),
    "F.dropout(x + 1, 0.5, inplace=True)": (1, 1),
    "F.dropout2d(x.reshape(50, -1, 1, 1) + 1)": (1, 1),
    "mint.rand(4000)": (0.5, 1 / 12),
    "mint.randn(40, 100)": (0, 1),
    "mint.rand_like(x) + mint.randn_like(x)": (0.5, 13 / 12),
    "mint.randint(1, 4, (4000,))": (2, 2 / 3),
    "mint.randint_like(x, 0, 2)": (0.5, 0.25),
    "mint.randperm(4000) / 4000": (0.5, 1 / 12),
    "mint.normal(1.0, 2.0, (4000,))": (1, 4),
    "mint.normal(x + 1, x + 2)": (1, 4),
    "mint.bernoulli(x + 0.2)": (0.2, 0.16),
    "mint.multinomial(Tensor([1.0, 0, 3]), 4000, True)": (1.5, 0.75),
    "mint.multinomial(x[:, None] + Tensor([1.0, 0, 3]), 2)[:, 1]": (0.5, 0.75),
    "(x * 1).normal_(1, 2)": (1, 4),
    "(x * 1).uniform_(-1, 1)": (0, 1 / 3),
    "(x * 1).bernoulli_(0.2)": (0.2, 0.16),
    "(x * 1).exponential_(2)": (0.5, 0.25),
    "(x * 1).random_(1, 4)": (2, 2 / 3),
}


@pytest.mark.parametrize("expression", DRAWS)
def test_random_operations_have_their_law_and_can_be_replayed(expression):
    def draw(context):
        with context:
            return eval(expression, SCOPE | {"x": ops.zeros(4000)}).asnumpy()

    first, again, other = (draw(Sandbox(key, "running").active()) for key in (KEY, KEY, (1,)))
    assert (first == again).all() and (first != other).any()
    for values in first, draw(boat.supply_kernels()):
        np.testing.assert_allclose([values.mean(), values.var()], DRAWS[expression], 0.15, 0.08)


def test_dropout_is_differentiated_with_its_mask():
    assert check(mint.nn.Dropout(0.3).set_train(), X, random=True).trace.draws


@boat.supply_kernels()
def test_draws_outside_a_loss_follow_the_seed():
    def draws(seed):
        ms.manual_seed(seed)
        return mint.rand(3).tolist(), mint.rand(3).tolist()

    assert draws(1) == draws(1) != draws(2)
    assert draws(1)[0] != draws(1)[1]


WRITES = lines("w.add_(1); w[0].mul_(2); w.zero_(); F.relu(w, True); w.normal_(); w.copy_(w * 2)")


@pytest.mark.parametrize("expression", WRITES)
def test_an_in_place_write_to_a_parameter_is_refused(expression):
    w = ms.Parameter(Tensor(X), name="w")
    refusal = pytest.raises(UnsupportedOperationError, match="writes to Parameter 'w'")
    with refusal, Sandbox(KEY, "running").active():
        eval(expression, SCOPE | {"w": w})
    assert (w.asnumpy() == X).all()


def test_augmented_assignment_writes_in_place_on_ascend(monkeypatch):
    def layer(x):
        total = alias = ops.exp(x)
        total += x
        total *= total
        total -= 1
        total /= 2
        return alias

    monkeypatch.setattr(dispatch, "on_ascend", lambda: True)
    # That also turns off the emulation of the copy that a write takes.
    monkeypatch.setattr(dispatch.primitive("Clone"), "__call__", lambda op, x: x * 1)
    check(layer, X, stock=lambda x: ((ops.exp(x) + x) ** 2 - 1) / 2)


@pytest.mark.parametrize("inside", [True, False])
def test_an_operation_with_no_kernel_and_no_rule_names_its_layer(inside):
    class Head(nn.Cell):
        def construct(self, x):
            return mint.linalg.qr(x)[0]

    model = nn.SequentialCell(nn.Dense(4, 4), Head(), nn.ReLU())
    ms.set_context(pynative_synchronize=False)  # as by default, when errors come late
    try:
        with pytest.raises(boat.BoatError, match="LinalgQr in Cell SequentialCell > Head has no"):
            Traced(model, X) if inside else boat.supply_kernels()(model)(Tensor(X))
    finally:
        ms.set_context(pynative_synchronize=True)


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("mint.cumsum(x, 3)", "has no axis 3"),
        ("F.conv1d(x, x[:2, :2])", "takes 2 channels, not 3"),
        ("F.max_pool2d(x, 5)", "does not fit"),
        ("mint.topk(x, 5)", "k is out of range"),
        ("F.embedding(Tensor([3]), x[0])", "out of range"),
        ("F.one_hot(Tensor([-1]), 3)", "out of range"),
        ("(x[0] * 1).add_(x)", "cannot be written"),
    ],
)
def test_bad_arguments_are_named(expression, message):
    with pytest.raises(BoatValueError, match=message), boat.supply_kernels():
        eval(expression, SCOPE | {"x": Tensor(X)})


def test_an_option_with_no_rule_is_refused():
    with pytest.raises(UnsupportedOperationError, match="no rule for the options"):
        Traced(lambda table: F.embedding(Tensor([0]), table, max_norm=1.0), X[0])


def test_nothing_is_supplied_after_the_block():
    with boat.supply_kernels():
        assert F.gelu(Tensor([0.0])).item() == 0
    with pytest.raises(RuntimeError, match="unregistered"):
        F.gelu(Tensor([0.0])).item()
