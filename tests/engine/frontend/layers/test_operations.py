"""Each stock operation against the engine's, on seeded random shapes and values."""

import mindspore as ms
import numpy as np
import pytest
from mindspore import Tensor
from support.hard_values import offered
from support.layers import KEY, Traced, check, close
from support.operations import (
    ACTIVATIONS,
    NO_STOCK_GRADIENT,
    OPERATIONS,
    READS,
    WRONG_IN_STOCK,
    case,
)

from boat_ms._engine.frontend import eager


@pytest.mark.parametrize("expression", offered(ACTIVATIONS + OPERATIONS))
def test_operation_matches_stock(expression):
    check(*case(expression))


@pytest.mark.parametrize("expression", ACTIVATIONS)
def test_activation_matches_stock_at_its_kinks(expression):
    layer, x, *others = case(expression)
    check(layer, np.resize([0.0, 1, -1, 3, -3, 6, 0.5, -0.5], x.shape), *others)


@pytest.mark.parametrize("expression", ACTIVATIONS)
def test_activation_has_right_derivatives_far_out(expression):
    layer, x, *others = case(expression)
    far = Traced(layer, np.resize([100.0, -100, 0], x.shape), *others)
    directions = far.directions()
    value, *slopes = far.run([far.graph.output, *far.slopes])
    slope = sum((g * d).sum() for g, (_, d) in zip(slopes, directions, strict=True))
    assert np.isfinite(value)
    far.assert_derivative([far.graph.output], [slope], directions, "the gradient")
    product = far.run(far.hessian_product(directions), *directions)
    far.assert_derivative(far.slopes, product, directions, "the Hessian product")


@pytest.mark.parametrize("expression", READS)
def test_operation_that_reads_its_data_matches_stock(expression):
    check(*case(expression), reads=True)


@pytest.mark.parametrize("expression", offered(WRONG_IN_STOCK))
def test_gradient_is_right_where_the_stock_one_is_not(expression):
    check(*case(expression), stock_slope=False)


@pytest.mark.parametrize("expression", NO_STOCK_GRADIENT)
def test_gradient_is_right_where_stock_has_none(expression):
    check(*case(expression), stock_slope=False, uncompiled=False)


def test_a_copy_of_a_parameter_is_a_constant_as_in_stock():
    traced = Traced(lambda x: x.copy() * x, np.array([1.0, 2.0]))
    stock = ms.grad(traced.loss, None, traced.parameters)()
    close(traced.run(traced.slopes), [g.asnumpy() for g in stock], "the gradient")


@pytest.mark.parametrize(
    ("expression", "reference"),
    [
        # The stock kernel leaves ignored rows unwritten.
        ("F.nll_loss(x, long, w, 1, 'none')", "ops.nll_loss(x, long, w, 1, 'none')"),
        # Stock gives these a wrong value.
        ("x[::-1, 3:0:-2]", "ops.gather(ops.flip(x, (0,)), Tensor([3, 1]), 1)"),
        ("ops.pad(cube, (1, -1, 2, 0))", "ops.pad(cube[..., :-1] * 1, (1, 0, 2, 0))"),
        # These have no CPU kernel.
        (
            "ops.roll(x, (1, -2), (0, 1))",
            "x[list(range(-1, len(x) - 1))][:, [*range(2, x.shape[1]), 0, 1]]",
        ),
        ("mint.roll(x, 1)", "ops.cat([x.view(-1)[-1:], x.view(-1)[:-1]])"),
        (
            "ops.layer_norm(x, w.shape, w, w * w)",
            "(x - x.mean(1, True)) / (x.var(1, 0, True) + 1e-5).sqrt() * w + w * w",
        ),
        ("F.layer_norm(x, x.shape)", "(x - x.mean()) / (x.var() + 1e-5).sqrt()"),
        ("ops.rms_norm(x, w)[0]", "x * w / ((x * x).mean(1, True) + 1e-6).sqrt()"),
        ("nn.SoftMarginLoss()(x, y)", "ops.log(1 + ops.exp(-x * y)).mean()"),
        (
            "nn.TripletMarginLoss(eps=0.0)(x, y, u)",
            "ops.relu(ops.norm(x - y, 2, 1) - ops.norm(x - u, 2, 1) + 1).mean()",
        ),
    ],
)
def test_operation_matches_its_definition(expression, reference):
    layer, *inputs = case(expression)
    check(layer, *inputs, stock=case(reference)[0])


def test_mish_matches_its_definition_and_in_eager_mode_the_stock_kernel():
    """That kernel's slope is 1e-4 off at 6, as is the stock tanh's, so the definition uses exp."""
    definition = case("ties * (1 - 2 / (1 + (1 + ops.exp(ties)) ** 2))")[0]
    traced = check(*case("ops.mish(ties)"), stock=definition, uncompiled=False)
    ours = eager.value_and_gradients(traced.function, None, KEY)[1]
    stock = ms.grad(traced.loss, None, traced.parameters)()
    close([g.asnumpy() for g in ours], [g.asnumpy() for g in stock], "the eager mode's gradient")


def write_to_a_base(x, y):
    base = x * 1
    row, turned = base[1], base.T
    base[:, 2] = y[:, 0]
    return row * 2, turned * 3


def write_to_a_view(x, y):
    base = x * 1
    base[1][1:3] = y[0, :2]
    base.view(-1)[0] = y[1, 1]
    return base


def accumulate(x, y):
    total = x * 1
    total += y
    total[1] += y[0]
    return total


@pytest.mark.parametrize("function", [write_to_a_base, write_to_a_view, accumulate])
def test_a_write_reaches_every_view(function):
    check(function, *case("x + y")[1:], stock_slope=False, uncompiled=False)


def test_the_later_of_two_writes_to_one_place_stays():
    check(*case("changed(x, label % 2, y)"), stock_slope=False, uncompiled=False)


def test_fills_in_place():
    def filled(x, mask):
        return (x * 1).masked_fill_(mask, 2.0), (x * 1).fill_(3.0) * x, (x * 1).zero_() + x

    def stock(x, mask):
        return x.masked_fill(mask, 2.0), 3 * x, x

    check(filled, *case("x + mask")[1:], stock=stock)


def test_a_write_to_a_constant_freezes_no_value():
    def layer(x):
        buffer = Tensor(np.zeros((2, 3), np.float32))
        buffer[1] = x
        return buffer

    assert Traced(layer, np.ones(3)).graph == Traced(layer, np.arange(3.0)).graph
