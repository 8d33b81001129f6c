"""The self-check catches planted faults, says where they are, and raises no false alarm."""

import contextlib
import types

import mindspore as ms
import numpy as np
import pytest
from mindspore import Tensor, nn, ops
from support.checked_problem import DATA, W0, X0, assert_right, build, quadratic
from support.engine import objective, parameter

import boat_ms as boat
from boat_ms._engine.frontend import eager, loops
from boat_ms._engine.frontend.lowering import LOWERINGS
from boat_ms._engine.ir import primitives as p
from boat_ms._engine.ir import scan
from boat_ms._engine.ir.graph import placeholder
from boat_ms._engine.transforms import lazy
from boat_ms._mindspore import capture, releases


def through(layer, share=1.0):
    return lambda b, hyper, model: (
        quadratic(b, hyper, model) + share * (hyper.x * layer(model.w)).sum()
    )


def slope(derivative):
    return lambda x, w: x * (w - DATA + derivative(w))


class Cube(nn.Cell):
    def __init__(self, factor=3):
        super().__init__()
        self.factor = factor

    def construct(self, x):
        return x**3

    def bprop(self, x, out, g):
        return (self.factor * x * x * g,)


class HostSine(nn.Cell):
    def construct(self, x):
        return Tensor(np.sin(x.asnumpy()))

    def bprop(self, x, out, g):
        return (Tensor(np.cos(x.asnumpy())) * g,)


@contextlib.contextmanager
def replaced(layer, function):
    boat.register_replacement(layer, function)
    try:
        yield
    finally:
        boat.register_replacement(layer, None)


@contextlib.contextmanager
def planted(function, rule):
    """Give a primitive another derivative."""
    op = function(placeholder("probe", ())).op
    before = op.vjp
    object.__setattr__(op, "vjp", rule)
    try:
        yield
    finally:
        object.__setattr__(op, "vjp", before)


def test_a_right_bprop_is_differentiated_again():
    assert_right(build(through(Cube())), slope(lambda w: 3 * w * w))


def test_a_wrong_bprop_is_named_and_nothing_changes():
    outer = build(through(Cube(2.8)))
    for _ in range(2):
        with pytest.raises(boat.SelfCheckError, match="bprop of Cell Cube is not the derivative"):
            outer.step(DATA, None)
    np.testing.assert_array_equal(outer.inner.model.w.asnumpy(), W0.astype("f"))
    np.testing.assert_array_equal(outer.model.x.asnumpy(), X0.astype("f"))


def test_the_check_can_be_turned_off():
    assert np.isfinite(build(through(Cube(2.8)), check=False).step(DATA, None).outer_loss)


@pytest.mark.parametrize("eager_gradient", [True, False])
def test_a_loop_does_not_vouch_for_itself(eager_gradient, monkeypatch):
    """A trace takes a loop's values from its graph."""
    layer = nn.RNN(1, 2)

    def ignore_the_carry(step, init, length):
        return real(
            lambda k, *carry: step(k, *(p.stop_gradient(x) * 0 for x in carry)), init, length
        )

    def fail(*args):
        raise RuntimeError("no backward kernel")

    def loss(b, hyper, model):
        steps = layer(ops.ones((5, 1, 1)))[0]
        return quadratic(b, hyper, model) + 100 * (steps * steps).sum()

    real = scan.scan
    monkeypatch.setattr(loops, "scan", types.SimpleNamespace(scan=ignore_the_carry, row=scan.row))
    if not eager_gradient:
        monkeypatch.setattr(eager, "value_and_gradients", fail)
    layer.w_hh_list[0].set_data(Tensor(np.eye(2, dtype="f")))
    layer.w_ih_list[0].set_data(Tensor(np.ones((2, 1), "f") / 4))
    for bias in (*layer.b_ih_list, *layer.b_hh_list):
        bias.set_data(ops.zeros(2))
    with pytest.raises(boat.SelfCheckError, match="compiled value differs"):
        build(loss).step(DATA, None)


def test_a_wrong_lowering_is_located(monkeypatch):
    monkeypatch.setitem(LOWERINGS, "Tanh", lambda call, x: p.sin(x))
    where = r"first at Tanh in Cell Tanh at test_selfcheck\.py:\d+"
    with pytest.raises(boat.SelfCheckError, match=where):
        build(through(nn.Tanh())).step(DATA, None)


def test_a_wrong_choice_among_ties_is_blamed_on_the_operation_that_chose(monkeypatch):
    right = LOWERINGS["TopK"]

    def reversed_order(*args):
        return [p.take(x, p.constant([2, 1, 0], "int32"), 0) for x in right(*args)]

    monkeypatch.setitem(LOWERINGS, "TopK", reversed_order)
    outer = build(through(lambda w: w[ops.TopK()(Tensor([1.0, 1, 1]), 3)[1][1:]][1]))
    with pytest.raises(boat.SelfCheckError, match="first at TopK"):
        outer.step(DATA, None)


def test_a_wrong_gradient_of_a_large_convolution_is_caught(monkeypatch):
    right, conv = LOWERINGS["Conv2D"], nn.Conv2d(8, 8, 3)
    images = Tensor(np.random.default_rng(0).normal(size=(8, 8, 24, 24)), ms.float32)
    monkeypatch.setitem(
        LOWERINGS, "Conv2D", lambda call, x, w: right(call, (x + p.stop_gradient(x)) / 2, w)
    )
    with pytest.raises(boat.SelfCheckError, match="disagree about Conv2D"):
        build(through(lambda w: 10 * conv(images * w[0]).var())).step(DATA, None)


def test_rounding_in_a_difference_quotient_raises_no_alarm():
    def second_difference(w):
        return (ops.tanh(w + 1e-2) - 2 * ops.tanh(w) + ops.tanh(w - 1e-2)) / 1e-4

    right = slope(lambda w: (6 * np.tanh(w) ** 2 - 2) / np.cosh(w) ** 2)
    assert_right(build(through(second_difference)), right, tolerance=1e-2)


@pytest.fixture
def tf32(monkeypatch):
    """Eager products round their operands to ten bits, as they do by default on accelerators."""

    def coarse(original):
        def call(op, *args):
            with capture.observing(lambda *_: None):
                rounded = [x + ops.stop_gradient(short(x) - x) for x in args]
                result = original(op, *rounded)
            return releases.jit_context().run_op(op, result, *args)

        return call

    def short(x):
        wide = x * 8193  # Veltkamp's splitting
        return wide - (wide - x)

    monkeypatch.setattr(ops.Conv2D, "__call__", coarse(ops.Conv2D.__call__))


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 12))]
)
def test_coarse_products_raise_no_alarm_and_hide_no_fault(tf32, seed):
    test_no_false_alarm("batch norm", seed)
    with planted(p.tanh, lambda node, g, i: g * (1 - node)), pytest.raises(boat.SelfCheckError):
        build(through(ops.tanh)).step(DATA, None)


def test_a_check_that_has_passed_is_not_made_again(monkeypatch):
    passes, grad = [], ms.grad
    monkeypatch.setattr(ms, "grad", lambda *args: passes.append(0) or grad(*args))
    loss = through(ops.cos, 0.125)
    build(loss).hypergradient(DATA, None)
    assert passes
    passes.clear()
    assert_right(build(loss), slope(lambda w: -0.125 * np.sin(w)))
    assert not passes


def test_a_wrong_first_derivative_is_caught():
    with (
        planted(p.tanh, lambda node, g, i: g * (1 - node)),
        pytest.raises(
            boat.SelfCheckError, match=r"gradient differs .* 'w'. They disagree about Tanh at"
        ),
    ):
        build(through(ops.tanh)).step(DATA, None)


def test_a_wrong_gradient_of_a_small_parameter_is_caught():
    def loss(batch, hyper, model):
        return (model.w**2).sum() + 1e-3 * (ops.tanh(hyper.x) * model.w).sum()

    with (
        planted(p.tanh, lambda node, g, i: g * (1 - node)),
        pytest.raises(boat.SelfCheckError, match=r"gradient differs .* 'x'"),
    ):
        build(loss).step(DATA, None)


@pytest.mark.parametrize("share", [1.0, 0.1])
@pytest.mark.parametrize(
    "rule",
    [
        lambda node, g, i: g * p.stop_gradient(1 - node * node),
        lambda node, g, i: g * (1 - node * p.stop_gradient(node)),
    ],
)
def test_a_rule_that_is_wrong_only_at_second_order_is_caught(rule, share):
    with planted(p.tanh, rule), pytest.raises(boat.SelfCheckError, match="second derivatives"):
        build(through(ops.tanh, share)).step(DATA, None)


def test_a_lost_mixed_derivative_is_caught():
    def loss(batch, hyper, model):
        return (model.w**2).sum() + 0.01 * (ops.tanh(model.w) * hyper.x).sum()

    with (
        planted(p.tanh, lambda node, g, i: p.stop_gradient(g) * (1 - node * node)),
        pytest.raises(boat.SelfCheckError, match=r"second derivatives .* 'x'"),
    ):
        build(loss).step(DATA, None)


def test_an_operation_with_no_rule_uses_mindspore_s(monkeypatch):
    monkeypatch.delitem(LOWERINGS, "Sin")
    assert_right(build(through(ops.sin)), slope(np.cos))


def test_a_missing_second_derivative_is_differenced_with_a_warning(monkeypatch, tmp_path, capfd):
    class Head(nn.Cell):
        def construct(self, x):
            return ops.elu(x)

    for name in [name for name in LOWERINGS if name.startswith("Elu")]:
        monkeypatch.delitem(LOWERINGS, name)
    monkeypatch.chdir(tmp_path)
    with pytest.warns(boat.BoatWarning, match="differences of its gradient") as caught:
        assert_right(build(through(Head())), slope(lambda x: np.exp(np.minimum(x, 0))))
    message = str(caught[0].message)
    assert "second derivative of Elu" in message
    assert "in Cell Head at test_selfcheck.py:" in message
    assert "register_replacement" in message
    assert message.count("\n") < 4 and ".cc" not in message
    assert (list(tmp_path.iterdir()), capfd.readouterr().err) == ([], "")
    right = slope(lambda w: np.where(w > 0, 1, np.exp(w)))
    assert_right(build(through(Head()), mode="eager"), right, tolerance=1e-3)


def test_a_replacement_serves_a_layer_that_leaves_mindspore():
    layer = HostSine()
    outer = build(through(layer))
    with pytest.raises(boat.UnsupportedOperationError, match="bprop of Cell HostSine"):
        outer.step(DATA, None)
    with replaced(HostSine, lambda cell, x: ops.sin(x)):
        assert_right(outer, slope(np.cos))
        assert HostSine.construct.__name__ == "construct"
    with (
        replaced(HostSine, lambda cell, x: ops.cos(x)),
        pytest.raises(boat.SelfCheckError, match="replacement gives another value"),
    ):
        outer.step(DATA, None)
    assert_right(build(through(layer), mode="eager"), slope(np.cos), tolerance=1e-3)


@pytest.mark.parametrize("args", [(nn.ReLU(), ops.relu), (nn.ReLU, 3)])
def test_a_bad_replacement_is_refused(args):
    with pytest.raises(TypeError, match="must be a"):
        boat.register_replacement(*args)


def network(kind):
    if kind == "mlp":
        layers = [nn.Flatten(), nn.Dense(72, 32), nn.ReLU(), nn.Dropout(p=0.3), nn.Dense(32, 32)]
        return nn.SequentialCell([*layers, nn.ReLU(), nn.Dense(32, 3)])
    layers = []
    for channels in 2, 4:
        layers += [nn.Conv2d(channels, 4, 3, has_bias=True)]
        layers += [nn.BatchNorm2d(4)] * (kind == "batch norm") + [nn.ReLU(), nn.MaxPool2d(2, 2)]
    return nn.SequentialCell([*layers, nn.Flatten(), nn.Dropout(p=0.2), nn.Dense(4, 3)])


@pytest.mark.parametrize("kind", ["mlp", "pooling", "batch norm"])
@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 30))]
)
def test_no_false_alarm(kind, seed):
    random = np.random.default_rng(seed)
    model, weights = network(kind).set_train(), parameter(np.zeros(6))
    for q in model.trainable_params():
        if q.ndim > 1:
            spread = random.choice([0.3, 1, 3]) * (q.shape[0] / q.size) ** 0.5
            ops.assign(q, Tensor(random.normal(0, spread, q.shape), ms.float32))
    images = random.normal(size=(6, 2, 6, 6))
    images = (images > 0.5) * 1.0 if seed % 2 else images  # flat regions make ties

    def loss(batch, hyper, model):
        losses = ops.cross_entropy(model(batch[0]), batch[1], reduction="none")
        return (ops.sigmoid(weights) * losses).mean()

    batch = images, random.integers(0, 3, 6).astype(np.int32)
    with lazy.session(compiled=False):
        f, x, y = objective(loss, model.trainable_params(), [weights], batch, model=model)
        assert np.isfinite(f.hvp(x, y, y).numpy()).all()
