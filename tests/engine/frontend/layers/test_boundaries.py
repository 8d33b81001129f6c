"""Indices out of range, and what a call of a loss leaves behind."""

import mindspore as ms
import numpy as np
import pytest
from mindspore import Tensor, mint, nn, ops
from support.layers import KEY, Traced, execute
from support.operations import lines

from boat_ms._engine.frontend import sandbox
from boat_ms._mindspore import capture, releases, storage
from boat_ms.errors import BoatValueError, UnsupportedOperationError


def written(x, i):
    x = x * 1
    x[i] = 0.0
    return x


INDEXED = {
    "cross_entropy": lambda x, i: ops.cross_entropy(x, i),
    "nll_loss": lambda x, i: ops.nll_loss(x, i, reduction="sum"),
    "mint nll_loss": lambda x, i: mint.nn.functional.nll_loss(x, i),
    "sparse softmax": nn.SoftmaxCrossEntropyWithLogits(True, "mean"),
    "one-hot softmax": nn.SoftmaxCrossEntropyWithLogits(True),
    "gather": lambda x, i: ops.gather(x, i, 0),
    "gather_elements": lambda x, i: ops.gather_elements(x, 1, i[:, None]),
    "subscript": lambda x, i: x[i],
    "two subscripts": lambda x, i: x[i * 0, i],
    "write": written,
    "scatter": lambda x, i: ops.scatter(x, 1, i[:, None], x[:, :1]),
}


@pytest.mark.parametrize("name", INDEXED)
@pytest.mark.parametrize("size", [3, 70])
def test_index_out_of_range_in_a_later_batch(name, size):
    traced = Traced(INDEXED[name], np.ones((size, size)), np.arange(size, dtype=np.int32))
    program, args = traced.graph.program(traced.slopes), traced.arguments()
    for bad in [size, -size - 1] + [-1] * (name.endswith(("entropy", "loss", "softmax"))):
        args[1][0] = bad
        with pytest.raises(BoatValueError, match="out of range"):
            execute(program, args)


@pytest.mark.parametrize("name", INDEXED)
def test_a_wide_index_does_not_wrap_around(name):
    traced = Traced(INDEXED[name], np.ones((3, 3)), np.arange(3))
    for bad in 2**32, -(2**32):
        with pytest.raises(BoatValueError, match="out of range"):
            execute(traced.graph.program(traced.slopes), [np.ones((3, 3), "f"), np.arange(3) + bad])


SIZED = lines("""
    ops.topk(x, k)[0]; x[:k]; x.sum(k - 1); x.new_zeros((k,)) + x.sum(); mint.narrow(x, 0, k, 1)
    x.triu(k); mint.sum(x, k - 1); x.unsqueeze(k); ops.one_hot(k - 1, k) * x.sum()
    ops.topk(x * k, k)[0]; ops.arange(k) * x.sum()
""")
# Before these releases, the operations take no Tensor there.
if releases.RELEASE >= (2, 7, 1):
    SIZED += lines("""
        ops.tile(x, (k, 1)); x.reshape(k, -1); x.view(k, -1); ops.broadcast_to(x, (k, 4, 4))
        ops.ones((k,)) * x.sum(); x.transpose(0, k - 1); ops.slice(x, (0, 0), (k, 1))
        ops.tile(k, (k,)) * x.sum()
    """)
if releases.RELEASE >= (2, 8):
    SIZED.append("mint.chunk(x, k)[0]")


@pytest.mark.parametrize("expression", SIZED)
def test_a_tensor_used_as_a_size_counts_as_read(expression):
    layer = eval(f"lambda x, k: {expression}")
    traced = Traced(layer, np.ones((4, 4)), np.array(2))
    assert list(traced.trace.reads) == [traced.graph.others[0]]


def test_label_out_of_range_in_a_compiled_graph():
    traced = Traced(ops.cross_entropy, np.ones((2, 3)), np.array([0, 1], np.int32))
    for bad in 3, -1:
        args = [np.ones((2, 3), np.float32), np.array([0, bad], np.int32)]
        with pytest.raises(BoatValueError, match="out of range"):
            execute(traced.graph.program(traced.slopes), args, compiled=True)


def test_label_out_of_range_in_the_first_batch():
    with pytest.raises(BoatValueError, match="out of range"):
        Traced(ops.cross_entropy, np.ones((2, 3)), np.array([0, 3], np.int32))
    assert Traced(ops.cross_entropy, np.ones((2, 3)), np.array([0, 2], np.int32)).slopes


def patched_places():
    places = [*sandbox._SUBSTITUTES, (nn.Cell, "__call__"), (nn.Cell, "set_train")]
    places += [(Tensor, name) for name in (*capture.HOST_READS, "__init__")]
    return [vars(owner).get(name) for owner, name in places]


@pytest.mark.parametrize("fails", [False, True])
def test_no_patch_outlives_a_call(fails):
    before, during = patched_places(), []

    def layer(x):
        during.extend(patched_places())
        out = ops.dropout(x)
        if fails:
            raise KeyError("the user's own")
        return out

    if fails:
        with pytest.raises(KeyError, match="the user's own"):
            Traced(layer, np.ones(3))
    else:
        Traced(layer, np.ones(3))
    assert all(a is not b for a, b in zip(before, during, strict=True))
    assert all(a is b for a, b in zip(before, patched_places(), strict=True))
    assert ms.grad(lambda x: (x * x).sum())(Tensor([2.0])).item() == 4


def test_the_private_places_of_substitutes_have_not_moved():
    assert not [place for place in sandbox._SUBSTITUTES if not hasattr(*place)]


def test_the_storage_of_a_view_can_be_found():
    base = Tensor(np.zeros((3, 4), np.float32)) + 1
    assert storage.address(base[1:, 2]) == storage.address(base) != storage.address(base + 1)
    assert storage.positions(base[1:, 2]).tolist() == [6, 10]


def write_through_a_view(x):
    x[0][1] = 5.0
    return x


@pytest.mark.parametrize("layer", [write_through_a_view, lambda x: x[0].copy_(x[1] * 5)])
def test_a_write_to_a_view_of_a_parameter_is_refused_and_changes_nothing(layer):
    weight = ms.Parameter(Tensor(np.ones((2, 2), np.float32)), name="weight")
    with (
        pytest.raises(UnsupportedOperationError, match="writes to Parameter 'weight'"),
        sandbox.Sandbox(KEY, "running").active(),
    ):
        layer(weight)
    assert (weight.asnumpy() == 1).all()


def test_a_draw_that_cannot_be_replayed_is_refused():
    with pytest.raises(UnsupportedOperationError, match="cannot be replayed"):
        Traced(lambda x: x * ops.standard_laplace((3,)).lgamma(), np.ones(3))


def test_einsum_names_an_equation_that_does_not_fit():
    with pytest.raises(BoatValueError, match="does not fit"):
        Traced(lambda x: ops.einsum("ijk->i", x), np.ones((2, 2)))
