"""Runs graphs and their derivatives."""

import numpy as np
import pytest
from mindspore import Tensor

from boat_ms._engine import backends
from boat_ms._engine.backends import Executable
from boat_ms._engine.ir import autodiff, passes
from boat_ms._engine.ir import primitives as p
from boat_ms._engine.ir.graph import Program, placeholder


def execute(inputs, outputs, values, compiled=False):
    """``compiled`` chooses among the default backends, or is a backend."""
    backend = compiled if isinstance(compiled, backends.Backend) else backends.default(compiled)
    results = Executable(Program(tuple(inputs), tuple(outputs)), backend)(
        [Tensor.from_numpy(np.array(value, order="C")) for value in values]
    )
    assert [tuple(result.shape) for result in results] == [node.shape for node in outputs]
    return [np.array(result.asnumpy()) for result in results]


def run(inputs, outputs, values, compiled=False):
    return execute(inputs, passes.decomposed(outputs), values, compiled)


def assert_close(ours, theirs, story=""):
    scale = max(1.0, np.abs(theirs).max(initial=0))
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=5e-5 * scale, err_msg=str(story))


def derivatives(e):
    """Inputs, values for them, and the nodes of the value, a gradient and a Hessian product."""
    floats = [node for node in e.inputs if node.is_float]
    weight = placeholder("weight", e.output.shape)
    u = [placeholder(("u", i), node.shape) for i, node in enumerate(floats)]
    # The sine makes the cotangent depend on the inputs, so every rule is differentiated again.
    slopes = autodiff.backward([p.sin(e.output)], [weight], floats)
    extra = [np.asarray(e.random.standard_normal(node.shape), "f") for node in (weight, *u)]
    outputs = [e.output, *slopes, *autodiff.backward(slopes, u, floats)]
    return [*e.inputs, weight, *u], [*e.sample(), *extra], outputs


def seeds(quick, slow):
    return [*range(quick), *(pytest.param(s, marks=pytest.mark.slow) for s in range(quick, slow))]
