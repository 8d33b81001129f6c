"""Every lowering against eager MindSpore, on other values than those it was traced on.

All cases are traced into one program, which then meets ties, extremes, infinities and NaN.
"""

import functools
import itertools
import re

import numpy as np
import pytest
from mindspore import Tensor
from support import hard_values, operations
from support.hard_values import BACKENDS, evaluated
from support.operations import lines

from boat_ms._engine.backends import Executable
from boat_ms._engine.frontend.lowering import LOWERINGS
from boat_ms._mindspore.dispatch import primitive

# Those whose derivatives other tests check, or that have none.
MORE = lines("""
    ops.median(wide, 1); x // 0.1; x % 0.1
    ops.div(x, 0.1, rounding_mode="trunc"); ops.div(x, 0.1, rounding_mode="floor"); ops.Mod()(x, u)
    ops.div(x, w * 0 + 0.1, rounding_mode="trunc"); ops.div(x, w * 0 + 0.1, rounding_mode="floor")
    ops.topk(ties, 2); ops.topk(wide, 9); ops.topk(wide, 9, sorted=False); ops.topk(wide, 50)
    ops.sort(wide); ops.sort(wide, descending=True); x % 24; x % y; ops.fmod(x, y); x // y
    x.to(dtype=ms.float64); x.to(ms.float64); x.sum(dim=1, keepdim=True); x.clamp(min=0.0)
    P.Atan2()(x, u); P.DiagonalView()(x, 1); ops.Depend()(x, y); ops.Flatten()(cube); ops.inv(u)
    ops.EmbeddingLookup()(x, label, 1); ops.Identity()(x); ops.RealDiv()(x, u); ops.Primitive("TensorMove")(x)
    ops.ReduceAny()(mask, 1); ops.ReduceProd()(u, 0); ops.reverse_sequence(x, label, 1)
    ops.tensor_scatter_sub(x, pairs, w[:3]); ops.tensor_scatter_elements(x, label[:, None], y[:, :1], 1)
    ops.SparseToDense()(pairs, w[:3], x.shape); ops.TensorShape()(x)
    P.View()(x, (-1,)); P.InplaceCopy()(x * 1, w)
    P.UpsampleNearest1D()(cube, (7,)); P.Chunk()(x, 2); P.SplitTensor()(x, 2); P.SplitWithSize()(w[:3], (1, 2))
    mint.empty(2).shape[0] * x; mint.empty_like(x).ndim * x; x.new_empty((2,)).size * x
    ops.operations.Conv2DBackpropInput(2, 1)(image, image[:, :, :1, :1].reshape(4, 2, 1, 1), image[:, :2].shape)
    ops.LSTM(3, 1, 1, True, False, 0.0)(volume[0, 0], x[None, :4, :1], y[None, :4, :1], wide[0, :20, None, None])[:3]
    unpatched(P.SelectExtView(), x, 0, -1); unpatched(P.UnstackExtView(), x, 1)
    x.max(dim=1, keepdim=True); x.transpose(dim0=0, dim1=1); x.flatten(start_dim=0)
""")
LAYERS = lines("""
    ops.adaptive_avg_pool2d(image, (3, 2)); ops.adaptive_avg_pool3d(volume, 2)
    ops.adaptive_max_pool2d(image, 3, True); ops.adaptive_max_pool3d(volume, 2, True)
    ops.avg_pool2d(image, 2, 2); nn.AvgPool2d(3, 2, "same")(image); ops.avg_pool3d(volume, 2)
    ops.MaxPool(3, 2, "same")(image); ops.MaxPool3D(2, 2)(volume)
    ops.MaxPoolWithArgmax(2)(image)[0]
    ops.max_pool2d(image, 3, 2, 1, 1, True); ops.max_pool3d(volume, 2, 1, 0, 1, False, True)
    ops.conv2d(image, image[:, :, :2, :3]); ops.conv3d(volume, volume[:, :, :2, :2, :1])
    ops.Conv2DTranspose(2, 1)(image, image[:, :, :1, :1].reshape(4, 2, 1, 1), image[:, :2].shape)
    ops.Conv3DTranspose(4, 2, 1)(volume, image[:, :, :1, :1].reshape(4, 2, 1, 1, 1))
    ops.BatchNorm()(x, w, w, w, w)[0]; ops.LayerNorm(1, 1)(x, w, w)[0]; ops.bias_add(x, w)
    ops.group_norm(image, 2); ops.mish(x)
    ops.interpolate(image, (4, 9)); ops.interpolate(cube, 7); ops.interpolate(volume, (3, 2, 5))
    ops.interpolate(image, (4, 9), mode="bilinear"); ops.interpolate(cube, 7, mode="linear")
    ops.interpolate(image, (4, 9), mode="bicubic"); ops.interpolate(volume, 3, mode="trilinear")
    ops.ResizeNearestNeighbor((3, 8))(image); ops.interpolate(image, 3, mode="nearest-exact")
""")
TYPES = {"mask": bool, "byte": np.uint8, "char": np.int8, "int": np.int32, "big": np.int64}
TYPES |= {"half": np.float16, "x": np.float32, "double": np.float64}
PAIRS = [*itertools.combinations(TYPES, 2), *itertools.product(TYPES, ["300", "-3", "2.5"])]
MIXED = [f"{a} {sign} {b}" for a, b in PAIRS for sign in ("<", "==", "+", "*")]
MIXED += [f"{a} {sign} 300" for a in ("byte", "char") for sign in (">", ">=", "<=", "!=")]
MIXED += [f"{a} {sign} 7" for a in list(TYPES)[1:] for sign in ("%", "//", "/")]
MIXED += [f"{a}.{f}" for a in TYPES for f in ("sum(1)", "max()", "min()", "argmin(1)", "abs()")]
CASES = [*operations.ACTIVATIONS, *operations.OPERATIONS, *operations.NO_STOCK_GRADIENT]
CASES = hard_values.offered([*CASES, *MORE, *LAYERS, *MIXED])

OVERFLOW_IN_STOCK = ["mish", "logsigmoid", "LogSigmoid", "MultiLabelSoft", "EntropyWithLogits(True"]
FLOATS = {
    "ties": [0.0, 0, 1, 1, -1, 3, -3, 6, 0.5, -0.5, 2.5],
    "far": [100.0, -100, 20, -20, 0, 1],
    "huge": [1.7e9, -1.7e9, 3e8, 1e7 + 1, -5e6 - 0.5, 5],
    "masked": [-np.inf, 0, 1, -2, 0.5, 3, -1, 0.25],
    "infinite": [np.inf, -np.inf, 0, 1, -2, 0.5, 3, -1, 0.25],
    "nan": [np.nan, 0, 1, -2, 0.5, 3, -1, 4, 0.25],
}


def arrays(kind=None, seed=0):
    found = operations.arrays(np.random.default_rng(0))
    found["volume"] = np.random.default_rng(1).standard_normal((1, 4, 3, 4, 3))
    found |= {name: found["u"] * 9 + 1 for name in TYPES if name not in found}
    random = np.random.default_rng(seed)
    for name, array in found.items():
        dtype = np.dtype(
            TYPES.get(name, "f" if np.asarray(array).dtype.kind == "f" else array.dtype)
        )
        if kind is None:
            pass
        elif dtype.kind == "f" and name not in ("u", "w"):  # those are probabilities and weights
            array = random.choice(FLOATS[kind], np.shape(array))
        elif name in TYPES and dtype.kind in "iu":
            low, high = max(np.iinfo(dtype).min, -(2**40)), min(np.iinfo(dtype).max, 2**40)
            array = random.choice(
                np.array([0, 1, 2, 44, 100, low, high, low // 3], dtype), array.shape
            )
        else:
            array = random.permutation(array)
        with np.errstate(over="ignore"):
            found[name] = np.asarray(array, dtype)
    return found


@functools.cache
def stock(kind):
    """By case. One that MindSpore refuses for these types or values is absent."""
    given, found = {name: Tensor(a) for name, a in arrays(kind).items()}, {}
    for expression in CASES:
        try:
            found[expression] = [t.asnumpy().copy() for t in evaluated(expression, given)]
        except (TypeError, RuntimeError, ValueError):
            assert kind or expression in MIXED, expression
    return found


@functools.cache
def traced():
    return hard_values.traced(stock(None), arrays())


def faults(kind, expression, ours, theirs):
    """Where the results differ. Only an error that shows, as NaN, may replace a finite number."""
    assert ours.dtype == theirs.dtype
    if kind == "nan" and re.search(
        "sort|median|max_pool|MaxPool", expression
    ):  # stock's order is then undefined
        return np.zeros(0, int)
    if ours.dtype.kind != "f":
        return np.flatnonzero(ours != theirs)
    finite = np.isfinite(theirs)
    tolerance = 2e-3 if ours.dtype == np.float16 else 1e-4
    floor = 0.1 * tolerance * np.abs(theirs[finite]).max(initial=1)
    right = np.isclose(ours, theirs, tolerance, floor) | (~finite & ~np.isfinite(ours))
    if kind in ("infinite", "nan") or not finite.all():
        right |= np.isnan(ours)
    if any(name in expression for name in OVERFLOW_IN_STOCK):
        right |= ~finite
    return np.flatnonzero(~right)


@pytest.mark.parametrize("backend", BACKENDS)
def test_lowerings_match_stock_on_hard_values(backend):
    trace, _ = traced()
    assert not trace.reads
    run = Executable(trace.graph.program(trace.graph.outputs), BACKENDS[backend]())
    wrong = []
    for kind in FLOATS:
        results = iter(run([*map(Tensor, arrays(kind).values()), *trace.captured]))
        for expression, nodes in trace.result.items():
            ours = [next(results).asnumpy() for _ in nodes]
            for a, b in zip(ours, stock(kind).get(expression, ()), strict=False):
                if (at := faults(kind, expression, a, b)[:3]).size:
                    wrong.append(f"{kind}: {expression}: {a.flat[at]}, not {b.flat[at]}")
                    break
    assert not wrong, "\n".join(wrong)


#: What these give rests on the values that they read, so the trace is checked, not run again.
READING = {
    "ops.masked_select(x, mask)": lambda x, mask, **_: x[mask],
    "mint.unique(long)": lambda long, **_: np.unique(long),
    "mint.bincount(long, x[:, 0])": lambda long, x, **_: np.bincount(long, x[:, 0]),
    "mint.where(mask)": lambda mask, **_: np.nonzero(mask)[0],
    "F.one_hot(long)": lambda long, **_: np.eye(long.max() + 1)[long],
}


@pytest.mark.parametrize("expression", READING)
def test_a_lowering_that_reads_values_says_so(expression):
    given = arrays("ties")
    trace, _ = hard_values.traced([expression], given)
    run = Executable(trace.graph.program(trace.graph.outputs), BACKENDS["interpreter"]())
    assert trace.reads
    assert np.allclose(run.run(list(given.values()))[0], READING[expression](**given))


@pytest.mark.since(2, 10, "some cases need a later release")
def test_every_lowering_has_a_case():
    tried = traced()[1] | hard_values.traced_mint()[1] | hard_values.traced(READING, arrays())[1]
    rules = {LOWERINGS[name] for name in tried & set(LOWERINGS)}
    # A name that only C++ can call is covered through another name of its lowering.
    tried |= {name for name in LOWERINGS if LOWERINGS[name] in rules and not primitive(name)}
    assert sorted(set(LOWERINGS) - tried) == []
