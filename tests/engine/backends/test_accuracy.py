"""Functions keep their digits over their whole range, also when stock kernels compute them."""

import numpy as np
import pytest
from mindspore import nn, ops
from scipy import special
from support.graphs import run
from support.problems import Holder, flat

import boat_ms as boat
from boat_ms._engine.backends.native.backend import Native
from boat_ms._engine.ir import primitives as p
from boat_ms._engine.ir.graph import placeholder

EXACT = {
    p.tanh: np.tanh,
    p.expm1: np.expm1,
    p.log1p: np.log1p,
    p.softplus: lambda x: np.logaddexp(0, x),
    p.sigmoid: special.expit,
    p.exp: np.exp,
    p.erf: special.erf,
    p.sin: np.sin,
    p.cos: np.cos,
    p.asin: np.arcsin,
    p.acos: np.arccos,
    p.atan: np.arctan,
}


def evaluate(functions, values, compiled):
    x = placeholder("x", values.shape)
    results = run([x], [f(x) for f in functions], [values], compiled)
    with np.errstate(all="ignore"):
        exact = [EXACT[f](values.astype(float)) for f in functions]
    return zip(results, exact, strict=True)


@pytest.mark.parametrize("compiled", [False, True, Native(False), Native(True)])
def test_relative_error_from_tiny_arguments_to_large(compiled):
    sizes = np.geomspace(1e-12, 20, 4000, dtype="f")
    for ours, exact in evaluate(EXACT, np.r_[-sizes, 0, sizes].astype("f"), compiled):
        defined = np.isfinite(exact)
        np.testing.assert_allclose(ours[defined], exact[defined], rtol=2e-5)


@pytest.mark.parametrize("compiled", [False, True, Native(False), Native(True)])
def test_limits_and_poles(compiled):
    values = np.array([-np.inf, -1e30, -200, -2, -1, 0, 1e30, np.inf, np.nan], "f")
    for ours, exact in evaluate([p.tanh, p.expm1, p.log1p, p.softplus], values, compiled):
        np.testing.assert_allclose(ours, exact, rtol=2e-5, atol=1e-36)


def test_a_saturated_tanh_has_its_slope_without_a_compiler(monkeypatch):
    """The stock kernel makes these from a quarter too small to negative."""
    monkeypatch.setenv("BOAT_MS_FUSE", "0")
    start = np.array([4.6, -4.8, 4.99, 5.3])
    model, hyper = Holder(y=start), Holder(x=np.ones(4))

    def loss(batch, hyper, model):
        return (hyper.x * ops.tanh(model.y)).sum()

    inner = boat.InnerOptimizer(model, loss, nn.SGD([model.y], 0.1), steps=1)
    outer = boat.OuterOptimizer(hyper, lambda b, h, m: m.y.sum(), nn.SGD([hyper.x], 0.1), inner)
    found = flat(outer.hypergradient(start, start))
    # The slope is 1 - tanh ** 2, so two roundings of tanh near one are 0.3% of it.
    np.testing.assert_allclose(found, -0.1 / np.cosh(start) ** 2, rtol=3e-3)
