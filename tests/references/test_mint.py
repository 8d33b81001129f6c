"""``mint`` and Ascend's primitives against float64 PyTorch, whose results are stored.

All cases are traced into one program, which then meets other values.
"""

import functools
import gzip
import json
import re
from pathlib import Path

import mindspore as ms
import mint_cases as cases
import numpy as np
import pytest
from mindspore import Tensor, ops
from support.hard_values import BACKENDS, evaluated, offered, traced_mint

import boat_ms as boat
from boat_ms._engine.backends import Executable
from boat_ms._engine.ir import autodiff
from boat_ms._engine.ir import primitives as p
from boat_ms._engine.ir.graph import FLOAT

STORED = json.loads(gzip.decompress(Path(__file__).with_name("mint.json.gz").read_bytes()))
REFERENCES = {expression: STORED[expression] for expression in offered(STORED)}
ORDINARY = cases.arrays("ordinary")
FLOATS = [name for name, array in ORDINARY.items() if array.dtype.kind == "f"]
# Where NaN sorts, and which of several wins, differs among PyTorch's own kernels.
ORDER_OF_NAN = re.compile("sort|max_pool|MaxPool|argm|cumm")
# These have stock kernels, which pass over NaN.
DROP_NAN = re.compile(r"softshrink|amax|amin|F\.relu\(")


def trace():
    return traced_mint()[0]


def run(outputs, kind, backend):
    arguments = [*map(Tensor, cases.arrays(kind).values()), *trace().captured]
    return iter([x.asnumpy() for x in compiled(tuple(outputs), backend)(arguments)])


@functools.cache
def compiled(outputs, backend):
    return Executable(trace().graph.program(outputs), BACKENDS[backend]())


def right(ours, theirs, tolerance=2e-5):
    theirs = np.array(theirs)
    scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=1)
    return np.isclose(ours, theirs, tolerance, tolerance * scale, equal_nan=True)


def test_the_references_are_up_to_date():
    assert list(STORED) == list(cases.CASES)


def test_shapes_and_types():
    found = {e: [[x.dtype.kind, *x.shape] for x in nodes] for e, nodes in trace().result.items()}
    assert found == {e: reference["types"] for e, reference in REFERENCES.items()}
    assert not trace().reads


@pytest.mark.parametrize("backend", BACKENDS)
def test_values(backend):
    wrong = []
    for kind in cases.KINDS:
        results = run(trace().graph.outputs, kind, backend)
        for expression, nodes in trace().result.items():
            found = [cases.sample(next(results)) for _ in nodes]
            if kind == "nan" and (ORDER_OF_NAN.search(expression) or DROP_NAN.search(expression)):
                continue
            for ours, theirs in zip(found, REFERENCES[expression].get(kind, ()), strict=False):
                good = right(ours, theirs)
                if not np.isfinite(theirs).all():  # an error may spread, as long as it shows
                    good |= np.isnan(ours) | (np.isnan(theirs) & ~np.isfinite(ours).all())
                if not good.all():
                    wrong.append(f"{kind}: {expression}: {ours}, not {theirs}")
    assert not wrong, "\n".join(wrong)


@functools.cache
def derivatives():
    """For each case, the gradient and the Hessian product in each float array."""
    inputs = dict(zip(ORDINARY, trace().graph.others, strict=False))
    wrt = [inputs[name] for name in FLOATS]
    along = [p.constant(cases.direction(name, inputs[name].shape)) for name in FLOATS]
    found = []
    for nodes in trace().result.values():
        z = p.concat([p.reshape(p.cast(x, FLOAT), (-1,)) for x in nodes])
        z = z * p.constant(cases.weights(z.size))
        slopes = autodiff.gradient(p.total(z + z * z / 4), wrt)
        both = slopes, autodiff.backward(slopes, along, wrt)
        found += [p.concat([p.reshape(x, (-1,)) for x in parts]) for parts in both]
    return found


@pytest.mark.parametrize("kind", ["ordinary", "ties"])
def test_derivatives(kind):
    results, wrong = run(derivatives(), kind, "interpreter"), []
    for expression, reference in REFERENCES.items():
        gradient, product = (cases.sketch([next(results)]) for _ in range(2))
        if not right(gradient, reference[f"{kind} gradient"], 1e-4).all():
            wrong.append(f"the gradient of {expression}")
        if kind == "ordinary" and not right(product, reference["product"], 1e-4).all():
            wrong.append(f"the Hessian product of {expression}")
    assert not wrong, "\n".join(wrong)


@boat.supply_kernels()
def test_eager_values_and_gradients_outside_a_loss():
    wrong = []
    for expression, reference in REFERENCES.items():
        # MindSpore has no gradient for the first, and under `grad` no write reaches an older view.
        if expression.startswith("ops.cholesky(") or "row :=" in expression:
            continue
        given = {name: Tensor(array) for name, array in ORDINARY.items()}

        def loss(*floats, expression=expression, given=given):
            results = evaluated(expression, given | dict(zip(FLOATS, floats, strict=True)))
            z = ops.cat([x.astype(ms.float32).reshape(-1) for x in results])
            z = z * Tensor(cases.weights(z.size))
            return (z + z * z / 4).sum(), results

        gradient = ms.value_and_grad(loss, tuple(range(len(FLOATS))), None, True)
        (_, results), slopes = gradient(*(given[name] for name in FLOATS))
        ours = [cases.sample(x.asnumpy()) for x in results]
        gradient = cases.sketch([g.asnumpy() for g in slopes])
        if not all(right(*pair).all() for pair in zip(ours, reference["ordinary"], strict=True)):
            wrong.append(f"the value of {expression}")
        if not right(gradient, reference["ordinary gradient"], 1e-4).all():
            wrong.append(f"the gradient of {expression}")
    assert not wrong, "\n".join(wrong)
