"""A small problem whose inner loss a test writes, and its hypergradient in float64."""

import numpy as np
from mindspore import nn
from support.problems import Holder, central_difference, flat, relative_error

import boat_ms as boat

X0, W0 = np.array([0.5, 1.0, 1.5]), np.array([0.3, -0.6, 0.9])
DATA, RATE, STEPS = np.array([1.0, -2.0, 0.5]), 0.1, 2


def outer_loss(batch, hyper, model):
    return ((model.w - 1) ** 2).sum()


def quadratic(batch, hyper, model):
    return 0.5 * (hyper.x * (model.w - batch) ** 2).sum()


def build(loss, *, model=None, hyper=None, **options):
    model, hyper = model or Holder(w=W0), hyper or Holder(x=X0)
    inner = boat.InnerOptimizer(model, loss, nn.SGD([model.w], RATE), steps=STEPS, **options)
    return boat.OuterOptimizer(hyper, outer_loss, nn.SGD([hyper.x], 0.01), inner)


def expected(slope):
    """The hypergradient, given the inner gradient ``slope(x, w)``."""

    def after(x):
        w = W0
        for _ in range(STEPS):
            w = w - RATE * slope(x, w)
        return ((w - 1) ** 2).sum()

    return central_difference(after, X0)


def scaled(factor):
    """The gradient of ``factor * quadratic``."""
    return lambda x, w: factor * x * (w - DATA)


def assert_right(outer, slope, batch=DATA, tolerance=1e-4):
    assert relative_error(flat(outer.hypergradient(batch, None)), expected(slope)) < tolerance
