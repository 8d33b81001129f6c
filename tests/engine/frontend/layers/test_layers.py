"""Layers with options, against the stock ones, over seeded random shapes and options."""

import mindspore as ms
import numpy as np
import pytest
from mindspore import Tensor, mint, nn, ops
from support.layers import KEY, Traced, check, close, execute

from boat_ms._engine.frontend.sandbox import Sandbox
from boat_ms._engine.ir import passes
from boat_ms._engine.ir import primitives as p
from boat_ms._engine.ir.graph import ordered


class Dice:
    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        ms.set_seed(seed)

    def number(self, low, high):
        return int(self.random.integers(low, high + 1))

    def numbers(self, low, high, count):
        return tuple(self.number(low, high) for _ in range(count))

    def option(self, low, high, rank):
        return self.number(low, high) if rank == 1 else self.numbers(low, high, rank)

    def pick(self, *choices):
        return choices[self.number(0, len(choices) - 1)]

    def flag(self):
        return self.pick(False, True)

    def normal(self, *shape):
        return self.random.standard_normal(shape)

    def image(self, rank, channels=2):
        return self.normal(2, channels, *self.numbers(5, 8 if rank < 3 else 6, rank))

    def shaken(self, cell):
        """Away from the ones and zeros that layers start at."""
        for q in cell.trainable_params():
            ops.assign(q, Tensor(0.4 * self.normal(*q.shape), ms.float32))
        return cell


def seeds(count):
    return pytest.mark.parametrize("dice", range(count), indirect=True)


@pytest.fixture
def dice(request):
    return Dice(getattr(request, "param", 0))


ranks = pytest.mark.parametrize("rank", [1, 2, 3])


@seeds(12)
def test_cross_entropy(dice):
    classes, rest = dice.pick(3, 5, 80), dice.pick((), (), (3,), (2, 3))
    labels = dice.random.integers(0, classes, (4, *rest)).astype(dice.pick(np.int32, np.int64))
    ignored = dice.pick(-100, 1)
    labels.flat[1], labels.flat[2] = ignored, 0
    options = ignored, dice.pick("mean", "sum", "none"), dice.pick(0.0, 0.2)
    loss, weighted = dice.pick(ops.cross_entropy, ops.cross_entropy, ops.nll_loss), dice.flag()

    def layer(x, labels, weight):
        return loss(x, labels, weight if weighted else None, *options)

    check(layer, dice.normal(4, classes, *rest), labels, dice.random.uniform(0.5, 2, classes))


@seeds(3)
def test_cross_entropy_with_probabilities(dice):
    options = -100, dice.pick("mean", "sum", "none"), dice.pick(0.0, 0.2)
    inputs = dice.normal(3, 4), dice.random.dirichlet(np.ones(4), 3), dice.random.uniform(1, 2, 4)
    check(lambda *args: ops.cross_entropy(*args, *options), *inputs)


def test_cross_entropy_needs_no_slow_kernel(dice):
    traced = Traced(ops.cross_entropy, dice.normal(4, 3), np.array([0, 2, 1, 1], np.int32))
    names = {node.op.name for node in ordered(traced.slopes)}
    assert "log_softmax" in names
    assert not names & {"Select", "scatter", "Maximum"}


@ranks
@seeds(5)
@pytest.mark.parametrize("transposed", [False, True])
def test_convolution(dice, rank, transposed):
    kind = getattr(nn, f"Conv{rank}d" + "Transpose" * transposed)
    mode, groups = dice.pick("same", "valid", "pad"), dice.pick(1, 2) if rank < 3 else 1
    padding = dice.number(0, 1) if rank == 1 else dice.numbers(0, 1, 2 * rank)
    layer = kind(
        4,
        2,
        dice.option(2, 3, rank),
        stride=dice.option(1, 2, rank),
        pad_mode=mode,
        padding=padding if mode == "pad" else 0,
        dilation=dice.option(1, 2, rank) if rank < 3 else 1,
        group=groups,
        has_bias=dice.flag(),
    )
    check(dice.shaken(layer), dice.image(rank, 4))


def test_convolution_through_ops(dice):
    inputs = dice.image(2, 4), dice.normal(4, 1, 3, 2), dice.normal(4)
    check(lambda *args: ops.conv2d(*args, 2, "pad", (1, 2), 1, 4), *inputs)


@ranks
@seeds(6)
def test_max_pooling_with_ties(dice, rank):
    mode, options = dice.pick("same", "valid", "pad"), {}
    if mode == "pad":
        options = {"padding": dice.number(0, 1), "ceil_mode": dice.flag()}
        options |= {"dilation": dice.number(1, 2), "return_indices": dice.flag()}
    kind = getattr(nn, f"MaxPool{rank}d")
    layer = kind(dice.option(2, 3, rank), dice.option(1, 3, rank), mode, **options)
    check(layer, np.round(dice.image(rank)))


@seeds(3)
def test_max_pooling_through_ops(dice):
    options = dice.numbers(2, 3, 2), dice.numbers(1, 3, 2), dice.numbers(0, 1, 2), 1, True
    ceil = dice.flag()
    check(lambda x: ops.max_pool2d(x, *options, ceil), np.round(dice.image(2)))


@ranks
@seeds(6)
def test_average_pooling(dice, rank):
    mode, options = dice.pick("same", "valid", "pad"), {}
    if mode == "pad":
        options = {"padding": dice.number(0, 1), "ceil_mode": dice.flag()}
        options["count_include_pad"] = dice.flag()
    kind = getattr(nn, f"AvgPool{rank}d")
    check(kind(dice.option(2, 3, rank), dice.option(1, 2, rank), mode, **options), dice.image(rank))


@ranks
@seeds(2)
@pytest.mark.parametrize("kind", ["Avg", "Max"])
def test_adaptive_pooling(dice, rank, kind):
    layer = getattr(nn, f"Adaptive{kind}Pool{rank}d")(dice.option(1, 4, rank))
    image = dice.image(rank) if rank > 1 else dice.normal(2, 2, 24)
    check(layer, image, reads=(kind, rank) == ("Max", 3))  # that layer keeps its size in a Tensor


@seeds(2)
@pytest.mark.parametrize(
    ("rank", "mode"),
    [
        *((rank, mode) for rank in (1, 2, 3) for mode in ("nearest", "area") if rank > 1),
        *[(1, "nearest"), (1, "linear"), (2, "bilinear"), (3, "trilinear")],
        pytest.param(2, "bicubic", marks=pytest.mark.since(2, 7, 1, "its kernel is refused")),
        (2, "nearest-exact"),
    ],
)
def test_interpolation(dice, rank, mode):
    size = dice.numbers(3, 11, rank)
    corners = dice.flag() if "linear" in mode or mode == "bicubic" else None
    check(lambda x: ops.interpolate(x, size, mode=mode, align_corners=corners), dice.image(rank))


def test_interpolation_through_mint(dice):
    check(lambda x: mint.nn.functional.interpolate(x, scale_factor=2.0), dice.image(2))


@ranks
@pytest.mark.parametrize("training", [False, True])
def test_batch_norm(dice, rank, training):
    layer = dice.shaken(getattr(nn, f"BatchNorm{rank}d")(3, eps=0.01)).set_train(training)
    check(layer, dice.image(rank, 3) if rank > 1 else dice.normal(6, 3))


@seeds(3)
def test_layer_norm(dice):
    x, first = dice.image(2) * dice.pick(1, 0.05), dice.number(1, 3)
    check(dice.shaken(nn.LayerNorm(x.shape[first:], first, first, epsilon=0.01)), x)


@seeds(3)
def test_group_norm(dice):
    layer = nn.GroupNorm(dice.pick(1, 2, 4), 4, eps=0.01, affine=dice.flag())
    check(dice.shaken(layer), dice.image(dice.number(1, 3), 4))


@pytest.mark.since(2, 7, 1, "MindSpore cannot build the layer")
@ranks
def test_instance_norm_is_group_norm_by_channel(dice, rank):
    layer = dice.shaken(getattr(nn, f"InstanceNorm{rank}d")(3))
    check(layer, dice.image(rank, 3), stock=lambda x: ops.group_norm(x, 3, layer.gamma, layer.beta))


@seeds(4)
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent(dice, kind):
    first, seed = dice.flag(), dice.number(0, 99)
    layer = kind(3, 2, dice.number(1, 2), dice.flag(), first, bidirectional=dice.flag())
    lengths = np.array([2, 3, 1], np.int32)

    def run(x, lengths):
        return layer(x, None, lengths if seed % 2 else None)

    check(run, dice.normal(3, 3, 3), lengths, cell=layer, stock_slope=kind is not nn.LSTM)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_the_graph_of_a_recurrent_layer_does_not_grow_with_its_length(dice, kind):
    layer = kind(3, 2, bidirectional=True)

    def size(length):
        traced = Traced(layer, dice.normal(length, 2, 3))
        return len(passes.every_node(traced.hessian_product(traced.directions())))

    assert size(40) == size(5)


@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell, nn.RNNCell])
def test_recurrent_cell(dice, kind):
    layer = kind(3, 3)
    run = (lambda x, h: layer(x, (h, h * h))) if kind is nn.LSTMCell else layer
    check(run, dice.normal(2, 3), dice.normal(2, 3), cell=layer)


@seeds(3)
def test_attention_with_masks(dice):
    layer = dice.shaken(nn.MultiheadAttention(4, 2, batch_first=True, add_bias_kv=dice.flag()))
    future = Tensor(np.triu(np.ones((3, 3), bool), 1))

    def attend(x, padding):
        return layer(x, x, x, key_padding_mask=padding, attn_mask=future)

    check(attend, dice.normal(2, 3, 4), np.array([[0, 0, 1], [0, 0, 0]], bool), cell=layer)


def test_transformer(dice):
    layer = dice.shaken(nn.Transformer(4, 2, 1, 1, 6, 0.0, "gelu", batch_first=True))
    check(layer, dice.normal(2, 3, 4), dice.normal(2, 2, 4))


@pytest.mark.parametrize("options", [{}, {"use_one_hot": True}, {"padding_idx": 1}])
def test_embedding(dice, options):
    check(dice.shaken(nn.Embedding(6, 3, **options)), dice.random.integers(0, 6, (2, 5)))


@pytest.mark.parametrize(
    "equation",
    ["ij,kj->ik", "bij,bjk", "...i,...i->...", "ii->i", "iij,k->kj", "ab,bc,cd->da", "i...j->j..."],
)
def test_einsum(dice, equation):
    sizes = dict(zip("abcdijk.", dice.numbers(2, 4, 8), strict=True))
    terms = equation.replace("...", ".").partition("->")[0].split(",")
    inputs = [dice.normal(*(sizes[label] for label in term)) for term in terms]

    def stock(*tensors):
        return Tensor(np.einsum(equation, *(tensor.asnumpy() for tensor in tensors)))

    check(lambda *args: ops.einsum(equation, *args), *inputs, stock=stock, stock_slope=False)


@pytest.mark.parametrize("use", ["mm", "mv", "to_dense", "coo"])
def test_sparse_matrix_of_parameters(dice, use):
    pointers, columns = Tensor([0, 2, 2, 3], ms.int32), Tensor([0, 3, 1], ms.int32)
    places = Tensor([[0, 0], [0, 3], [2, 1]], ms.int32)

    def product(values, dense):
        if use == "coo":
            return ms.COOTensor(places, values, (3, 4)).to_dense() @ dense
        matrix = ms.CSRTensor(pointers, columns, values, (3, 4))
        return matrix.to_dense() @ dense if use == "to_dense" else getattr(matrix, use)(dense)

    def stock(values, dense):
        return ops.scatter_nd(places, values, (3, 4)) @ dense

    check(product, dice.normal(3), dice.normal(4, 1 if use == "mv" else 2), stock=stock)


RANDOM = {
    "Dropout": lambda x: nn.Dropout(p=0.3).set_train()(x),
    "dropout1d": lambda x: ops.dropout1d(x[0]),
    "Dropout2d": lambda x: nn.Dropout2d(0.4).set_train()(x),
    "dropout3d": lambda x: ops.dropout3d(x[None]),
    "rand_like": lambda x: x * ops.rand_like(x),
    "normal": lambda x: x + ops.normal(x.shape, 0.0, 2.0) * ops.randn(1),
    "uniform": lambda x: x * ops.uniform((1,), Tensor(1.0), Tensor(2.0)),
    "bernoulli": lambda x: x * ops.bernoulli(ops.stop_gradient(x), 0.6),
    "randint": lambda x: x[ops.randint(0, 2, (5,))],
    "randperm": lambda x: x[:, ops.randperm(2)],
    "shuffle": ops.shuffle,
    "multinomial": lambda x: x[ops.multinomial(Tensor([0.3, 0.7]), 4)],
    "gumbel_softmax": ops.gumbel_softmax,
    "rrelu": ops.rrelu,
}


@pytest.mark.parametrize("name", RANDOM)
def test_random_operation_is_replayed(dice, name):
    assert check(RANDOM[name], dice.image(2), random=True).trace.draws


def test_dropout_between_recurrent_layers(dice):
    layer = nn.LSTM(3, 2, 2, dropout=0.5).set_train()
    assert check(layer, dice.normal(2, 2, 3), random=True).trace.draws


def test_random_operations_have_their_distributions():
    n = 20000
    with Sandbox(KEY, "running").active():
        dropped = ops.dropout(ops.ones((n,)), 0.25).asnumpy()
        channels = ops.dropout2d(ops.ones((100, 200, 2, 2)), 0.25).asnumpy()
        integers = ops.randint(-1, 3, (n,)).asnumpy()
        chosen = ops.multinomial(Tensor([1.0, 0.0, 3.0]), n).asnumpy()
        coins = ops.bernoulli(ops.ones((n,)), 0.2).asnumpy()
        order = ops.randperm(50).asnumpy()
    assert (channels == channels[..., :1, :1]).all()
    for values in dropped, channels:
        np.testing.assert_allclose([values.mean(), (values == 0).mean()], [1, 0.25], atol=0.015)
    np.testing.assert_allclose(np.bincount(integers + 1) / n, [0.25] * 4, atol=0.015)
    np.testing.assert_allclose(np.bincount(chosen) / n, [0.25, 0, 0.75], atol=0.015)
    assert abs(coins.mean() - 0.2) < 0.015
    assert sorted(order) == list(range(50)) != list(order)


def test_compiled_kernels_agree_with_those_run_one_by_one(dice):
    conv, rnn = nn.Conv2d(2, 2, 3), nn.LSTM(4, 3, bidirectional=True)

    def everything(image, x, labels):
        features = ops.max_pool2d(ops.relu6(ops.group_norm(conv(image), 2)), 3, 2, 1)
        written = x * 1
        written[labels] = ops.sort(x, descending=True)[0].cumsum(1)
        return (
            ops.interpolate(features, (3, 5), mode="bilinear"),
            ops.cross_entropy(ops.gelu(written), labels, label_smoothing=0.1),
            rnn(ops.acos(ops.tanh(x))[:2, None])[0],
            ops.pad(ops.tril(x)[None], (1, 2), "reflect").prod(1),
            ops.binary_cross_entropy_with_logits(x, ops.one_hot(labels, 4).astype(ms.float32)),
        )

    labels = np.array([2, 0, 2], np.int32)
    traced = Traced(
        everything, dice.image(2), dice.normal(3, 4), labels, cell=nn.CellList([conv, rnn])
    )
    directions = traced.directions()
    outputs = [p.concat([p.reshape(h, (-1,)) for h in traced.hessian_product(directions)])]
    program = traced.graph.program(outputs, *(node for node, _ in directions))
    args = [*traced.arguments(), *(value for _, value in directions)]
    close(execute(program, args, compiled=True), execute(program, args), "the compiled product")
