"""Convolution and pooling as whole nodes."""

import itertools

import numpy as np
import pytest
from support.graphs import assert_close, execute

from boat_ms._engine.ir import primitives as p
from boat_ms._engine.ir import vmap
from boat_ms._engine.ir.graph import ordered, placeholder
from boat_ms._engine.ir.primitives import convolution

WINDOW = p.Window((5, 4), (3, 2), (2, 3), (2, 1), (2, 1), (1, 0))
X, W, Y = (2, 3, 4, 5, 4), (2, 6, 4, 2, 3), (2, 3, 6, 3, 2)
FORMS = [
    (convolution.conv, X, W),
    (convolution.conv_input, Y, W),
    (convolution.conv_weight, X, Y),
]


@pytest.mark.parametrize(("form", "mapped"), list(itertools.product(FORMS, [[0], [1], [0, 1]])))
def test_a_convolution_over_tasks_is_one_convolution(form, mapped):
    build, *shapes = form
    inputs = [placeholder(i, shape) for i, shape in enumerate(shapes)]
    node = build(*inputs, WINDOW)
    stacked = {inputs[i]: placeholder(i, (3, *shapes[i])) for i in mapped}
    (result,) = vmap.batched([node], stacked)
    assert [x.op for x in ordered([result]) if x.op.work] == [node.op]
    given = [stacked.get(x, x) for x in inputs]
    values = [np.random.default_rng(0).standard_normal(x.shape, "f") for x in given]
    for task, ours in enumerate(execute(given, [result], values)[0]):
        own = [value[task] if i in mapped else value for i, value in enumerate(values)]
        assert_close(ours, execute(inputs, [node], own)[0])
