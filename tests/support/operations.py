"""Stock operations to try. A case is an expression over ``arrays``, so it is also its own name."""

import zlib

import mindspore as ms
import numpy as np
from mindspore import Tensor, mint, nn, ops
from mindspore.ops import auto_generate

from boat_ms._mindspore import layers, releases


def arrays(random):
    n, c = random.integers(3, 6), random.integers(4, 7)
    normal = random.standard_normal
    return {
        "x": normal((n, c)),
        "y": normal((n, c)),
        "u": random.uniform(0.2, 0.8, (n, c)),
        "w": random.uniform(0.5, 2, c),
        "s": normal(()),
        "cube": normal((n, c, n)),
        "wide": normal((n, 70)),
        "image": normal((2, 4, random.integers(5, 8), random.integers(5, 8))),
        "ties": np.resize([0.0, 1, -1, 1, 3, -3, 6, 0.5, -0.5, 6, 0, 2.5, 1.5], (n, c)),
        "label": random.integers(0, c, n).astype(np.int32),
        "long": random.integers(0, c, n),
        "row": random.integers(-n, n, 3),
        "pairs": np.stack([random.permutation(n)[:3], random.integers(0, c, 3)], 1).astype("i"),
        "mask": np.resize(random.permutation([True, True, False, False, True]), (n, c)),
    }


def changed(x, key, value):
    x = x * 1
    x[key] = value
    return x


# Taken before any sandbox puts substitutes in their place.
_STOCK = {
    kind: kind.__call__ for kind in (auto_generate.SelectExtView, auto_generate.UnstackExtView)
}
_STOCK |= {kind: kind.construct for kind in layers.RECURRENT}


def unpatched(layer, *args):
    return _STOCK[type(layer)](layer, *args)


def on_device(name, x, state, numbers):
    """MindSpore's own code for one recurrent layer on Ascend or a GPU, in single precision."""
    layer = next(kind for kind in layers.RECURRENT if kind.__name__.endswith(name))()
    layer.dtype, layer.is_gpu = ms.float32, True
    rows = 8 if "LSTM" in name else 6
    w = numbers.reshape(-1, 8)[:rows]
    return unpatched(layer, x, state, None, w[:, :4], w[:, 4:6], w[:, 6], w[:, 7])[0]


SCOPE = {"ms": ms, "mint": mint, "nn": nn, "ops": ops, "Tensor": Tensor, "changed": changed}
SCOPE |= {"F": mint.nn.functional, "P": auto_generate}
SCOPE |= {"unpatched": unpatched, "on_device": on_device}


def case(expression):
    code = compile(expression, "<case>", "eval")
    given = arrays(np.random.default_rng(zlib.crc32(expression.encode())))
    names = [name for name in given if name in code.co_names]

    def layer(*inputs):
        return eval(code, SCOPE | dict(zip(names, inputs, strict=True)))

    return layer, *(given[name] for name in names)


def lines(text):
    return [case.strip() for case in text.replace("\n", ";").split(";") if case.strip()]


ACTIVATIONS = lines("""
    ops.relu(x); ops.relu6(x); ops.elu(x); ops.celu(x, 2.0); ops.gelu(x); nn.GELU()(x)
    ops.fast_gelu(x); ops.silu(x); ops.hardswish(x); ops.hardsigmoid(x); ops.tanh(x)
    ops.hardtanh(x); ops.hardshrink(x); ops.softshrink(x); ops.softsign(x); ops.softplus(x, 2)
    ops.leaky_relu(x); nn.LeakyReLU(0.1)(x); ops.tanhshrink(x); ops.sigmoid(x)
    ops.prelu(x, w); ops.threshold(x, 1.0, 2.0); ops.softmax(x); ops.log_softmax(x, 0)
    ops.softmin(x); ops.logsumexp(x, 1); ops.logsigmoid(x); nn.LogSigmoid()(x); x.abs()
    ops.clamp(x, -1, 1); x.clamp(0.0); mint.clamp(x, -1, 3); ops.clip_by_value(x, 0, 3)
""")

OPERATIONS = lines("""
    ops.glu(image, 1); F.glu(image, 1); nn.Softmax2d()(image); ops.acos(u); ops.asin(u); ops.atan(x)
    ops.acosh(u + 1); ops.asinh(ties); ops.atanh(u); ops.sinh(x); ops.cosh(x); ops.tan(u)
    ops.expm1(x); ops.log1p(u); ops.log2(u); ops.log10(u)
    ops.rsqrt(u); ops.erf(x); u ** y; 2 ** x; ties ** 2; x / u; 1 / u; ops.hypot(x, y)
    ops.ceil(ties) * x; ops.round(ties) * x; ops.trunc(x * 3) * y; ops.frac(x * 3); x % 0.7
    ops.fmod(x * 3, u); x // u * y; (label - 2) // 2 * s; (label - 2) % 3 * s; label / 2 * s
    ops.div(x, u, rounding_mode="trunc") * y; ops.xlogy(x, u); ops.logaddexp(x, y)
    ops.DivNoNan()(x, mask * u); ops.lerp(x, y, u); ops.addcmul(x, y, u, 2.0); ops.addn([x, y, u])
    ops.addcdiv(x, y, u, 2.0); ops.SquaredDifference()(x, y); mint.add(x, y, alpha=2)
    ops.maximum(ties, 1.0); ops.minimum(ties, ties.flip((0,))); ops.where(mask, x, y)
    x.masked_fill(mask, 2.0); ops.softmax(x.masked_fill(x < x.mean(1, True), float("-inf")))
    ops.nan_to_num(x); ops.isfinite(x) * y; ops.isnan(x) + y
    (mask & (x > 0) | (y < 0) ^ ~mask) * u; mask.any(0) * w; mask.all() + x; mask.sum() * x
    x.astype(ms.float64).astype(ms.float32); ops.stop_gradient(label * 2.0) * s
    x.sum(1); x.mean((0, 1)); mint.sum(cube, (0, 2), True); ties.prod(1); u.prod(); x.std()
    ops.std(x, 1, 1); ops.var(x, 0); ops.std_mean(x, 1); ties.max(); ties.min(); ops.amax(ties, 1)
    ops.amin(ties, 0); ops.max(ties, 1); ops.min(ties, 0, True); mint.max(ties, 1); ties.max(1)
    mint.min(ties, 1); x.argmax(1) * s; x.argmin(0) * s; ops.median(x, 1); ops.sort(ties, 0)
    ops.sort(ties, descending=True); ops.topk(ties, 2); ops.topk(x, 2, 0, False); x.argsort() * y
    x.cumsum(1); ops.CumSum(True, True)(x, 0); ops.cumprod(u, 1); ops.CumProd(True, True)(u, 0)
    ops.norm(x); ops.norm(x, 1, 1); ops.norm(x, 3, 1); ops.norm(x, 2, 0, True); ops.norm(x, "fro")
    ops.norm(x, float("inf"), 1); ops.L2Normalize(1)(x); ops.dist(x, y)
    ops.cosine_similarity(x, y); ops.cdist(x, y); ops.cdist(x, y, 1.0); ops.lrn(image, 1)
    x @ y.T; x @ w; ops.bmm(cube, cube.swapaxes(1, 2)); mint.matmul(cube, x); ops.outer(w, w)
    ops.dense(x, y, x[:, 0]); F.linear(x, y); ops.dot(x, y.T); ops.addmm(w, x.T, y); ops.kron(x, y)
    ops.tensor_dot(cube, x, 1); ops.MatMul(True)(x, y)
    x.view(-1); x.flatten(); x.T; mint.t(x); cube.permute(2, 0, 1); x.unsqueeze(1).squeeze(1)
    w.broadcast_to(x.shape); w.expand_as(x); (x * 2).copy(); ops.cat([x, y], 1)
    ops.stack([x, y], -1)
    ops.split(x, 2); ops.split(x, [1, x.shape[1] - 1], 1); ops.chunk(x, 2)
    mint.chunk(x, 2, -1); ops.unstack(x, 1); list(x)
    ops.narrow(x, 1, 1, 2); mint.narrow(x, 0, -2, 2)
    ops.tile(x, (2, 1, 3)); ops.flip(cube, (0, 2))
    ops.strided_slice(cube, (1, 0, 0), (2, 0, 2), (1, 1, 1), 4, 0, 2, 0, 1); ops.rot90(x, 1, (0, 1))
    ops.repeat_interleave(x, 2, 1); ops.tril(x, 1); ops.triu(cube, -1); ops.trace(x); x.trace()
    ops.diagonal(cube, 1, 0, 2); ops.diag(w); ops.diag_embed(x); ops.meshgrid(w, x[:, 0])
    ops.meshgrid(w, x[:, 0], indexing="ij"); ops.full_like(x, 2.0) * x; x.new_ones((2,)) * s
    ops.arange(x.shape[1]) * x; ops.eye(3) * s; ops.pixel_shuffle(image, 2)
    ops.pad(x, (1, 2)); ops.pad(cube, (1, 2), "reflect")
    ops.pad(image, (1, 2, 0, 3), "replicate"); ops.pad(image, (2, 1, 1, 0), "circular")
    nn.Pad(((1, 0), (2, 1)))(x); nn.Pad(((1, 0), (2, 1)), "SYMMETRIC")(x); nn.ZeroPad2d(1)(image)
    nn.ReflectionPad2d((1, 2, 0, 3))(image); nn.ReflectionPad1d(2)(cube)
    nn.ReplicationPad2d((1, 2, 0, 3))(image); nn.ConstantPad1d((1, 2), 0.5)(cube)
    ops.unfold(image, (2, 3), (2, 1), (1, 2), (1, 2))
    ops.gather(x, label, 1); ops.gather(x, label[:, None], 1, 1); x.index_select(1, long)
    ops.gather_elements(x, 1, label[:, None] - 2); mint.gather(wide, 1, long[:, None])
    ops.gather_elements(x, 0, label[None, :3] % 3); ops.gather_nd(cube, pairs); x.take(label)
    ops.one_hot(label - 1, x.shape[1]) * x; ops.one_hot(label, 7, 2.0, -1.0, 0) * s
    ops.scatter(x, 1, label[:, None], y[:, :1]); mint.scatter(x, 1, long[:, None], 2.0)
    ops.tensor_scatter_add(x, pairs, w[:3]); ops.tensor_scatter_update(x, pairs, w[:3])
    ops.scatter_nd(pairs, w[:3], x.shape); ops.unsorted_segment_sum(x, label, 7)
    ops.index_fill(x, 1, label[:1], 2.0)
    x[1]; x[-1, -2]; x[1:, ::2]; x[..., None]; x[None, :, 1]; x[True]; x[row]
    x[[0, 2]]; x[[0, 1], [-1, 2]]; x[:, label]; x[ops.arange(x.shape[0]), label]
    cube[row, :, row]; cube[0, :, row]; cube[:, 1, row]; cube[row[:, None], label]; cube[..., row]
    cube[row, None, 1]; cube[:, [0, 1], [1, 2]]
    x[Tensor([True, False] + [True] * (x.shape[0] - 2))]
    changed(x, 1, 0.0); changed(x, (slice(1, 3), -1), w[:2]); changed(x, (..., slice(0, 4, 2)), s)
    changed(x, mask, 2.0); changed(x, pairs[:, 0], y[:3]); changed(x, [0, 2], w)
    changed(x, (ops.arange(x.shape[0]), label), y[:, 0]); changed(ops.zeros(x.shape), 1, w)
    ms.COOTensor(pairs, Tensor([1.0, 2.0, 3.0]), x.shape).to_dense() @ x.T
    ops.SparseTensorDenseMatmul()(pairs, w[:3], x.shape, x.T)
    ops.SparseTensorDenseMatmul(True)(pairs, w[:3], x.shape, x)
    ops.mse_loss(x, y); nn.MSELoss("sum")(x, y); nn.L1Loss("none")(x, y); nn.RMSELoss()(x, y)
    ops.huber_loss(ties, 0 * y, "none"); ops.smooth_l1_loss(ties, 0 * y); ops.L2Loss()(x)
    nn.SmoothL1Loss(0.5, "mean")(x, y); ops.smooth_l1_loss(x, y, 2.0, "sum")
    ops.binary_cross_entropy(u, ops.sigmoid(y)); nn.BCELoss(reduction="none")(u, mask * 1.0)
    ops.binary_cross_entropy_with_logits(ties, u); nn.BCEWithLogitsLoss("none")(x, u)
    F.binary_cross_entropy_with_logits(x, mask * 1.0)
    ops.kl_div(x, mask * 0.5)
    nn.SoftmaxCrossEntropyWithLogits(True, "mean")(x, label)
    nn.SoftmaxCrossEntropyWithLogits(True)(x, label)
    F.nll_loss(x, long); nn.NLLLoss()(x, label)
    ops.cross_entropy(wide, label); nn.CrossEntropyLoss()(x, u)
    nn.MultiMarginLoss()(x, long); ops.multi_margin_loss(x, long, 2, 1, None, "none")
    nn.MarginRankingLoss(0.1)(x, y, mask * 2.0 - 1); nn.HingeEmbeddingLoss()(x, mask * 2.0 - 1)
    nn.CosineEmbeddingLoss()(x, y, label % 2 * 2 - 1); nn.FocalLoss()(x, label[:, None])
    nn.PoissonNLLLoss()(x, u); nn.MultiLabelSoftMarginLoss()(x, u); nn.DiceLoss()(u, y * y)
    nn.GaussianNLLLoss()(x, y, u)
""")

# MindSpore's eager gradient of these is wrong, or leaves out an argument.
WRONG_IN_STOCK = lines("""
    ops.selu(x); ops.L2Normalize(0, 4.0)(x); mint.split(x, 2, 1); mint.unbind(x)
    mint.select(x, 1, -1); ops.strided_slice(x, (0, 3), (2, 0), (1, -2))
    x[row[0]]; F.binary_cross_entropy(u, ops.sigmoid(y), x * x, "sum")
    ops.binary_cross_entropy_with_logits(x, u, y * y, w, "sum")
    ops.SigmoidCrossEntropyWithLogits()(x, u); ops.kl_div(x, u, "batchmean")
    nn.KLDivLoss("none")(x, u); ops.NLLLoss("sum")(x, label, w)[0]
    nn.SoftmaxCrossEntropyWithLogits()(x, u); cube[row[0], 1:, row[1]]
    ops.binary_cross_entropy(u, ops.sigmoid(y), x * x); ops.BCEWithLogitsLoss()(x, u, y, u)
    x[..., ::-1]; x[Tensor(-1)]; mint.split(x, [1, x.shape[1] - 1], 1); F.nll_loss(x, long, w)
    ops.gather(x, row, 0); x[[0, -1]]; ops.selu(ties); ops.logit(u); ops.logit(u, 0.3)
""")

NO_STOCK_GRADIENT = lines("""
    ops.isclose(x, y, 0.5) * u; ops.slice(x, (0, 1), (2, -1)); ops.cat([x[:0], x])
""")
if releases.RELEASE >= (2, 10):  # before that it has no kernel at all
    NO_STOCK_GRADIENT.append("F.softplus(x)")

READS = lines("""
    x[mask]; cube[mask]; x[mask[:, 0]]; x[:, mask[0]]; ops.masked_select(x, mask)
    x[mask].sum() / x[mask].shape[0]; changed(x, mask, y[mask]); x[label[0] % 2 :]
    ops.repeat_interleave(x, label + 1, 0); x[ops.nonzero(mask)[:, 0]]; ops.unique(label)[0] * s
""")
