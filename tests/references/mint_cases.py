"""The ``mint`` cases that the reference script and the tests share. NumPy only.

A case is an expression that PyTorch evaluates too, with ``mint`` as ``torch``. Where the two are
spelled differently, PyTorch's form follows ``<-``. ``P`` holds MindSpore's primitives.
"""

import zlib

import numpy as np

_TEXT = """
    mint.acos(u); mint.acosh(u + 1); mint.asin(u); mint.asinh(x); mint.atan(x); mint.atan2(x, y)
    mint.atanh(u); mint.exp2(u); mint.log2(u); mint.log10(u); mint.logaddexp(x, y); mint.frac(x)
    mint.logaddexp2(x, y); mint.sinc(u - 0.5); mint.erfc(x); mint.isneginf(x); mint.sign(x) * y
    mint.add(x, 2, alpha=3); mint.sub(x, 2.5); mint.sub(x, y, alpha=2); mint.mul(x, 2); mint.div(x, 3)
    mint.div(x, 2, rounding_mode="floor") * y; mint.floor_divide(long, 2); mint.floor_divide(long, long + 1)
    mint.fmod(x, 0.75); mint.fmod(x, w); mint.remainder(x, 0.75); mint.remainder(x, w)
    mint.remainder(3, w) <- (w * 0 + 3) % w; mint.pow(u, 1.5); mint.pow(2, u); mint.lerp(x, y, 0.25); mint.lerp(x, y, u)
    mint.xlogy(x, 2.0); mint.xlogy(2.0, u); mint.addcdiv(x, y, u, value=2); mint.float_power(u, 2)
    mint.bitwise_and(long, 2); mint.bitwise_or(long, 5); mint.bitwise_xor(long, long + 1)
    mint.bitwise_and(mask, x > 0); mint.bitwise_or(long, long - 3); mint.bitwise_xor(long, 1)
    mint.bitwise_not(long); mint.bitwise_not(mask); mint.where(mask, x, 2.0); mint.where(mask, 1, y)
    mint.less(x, 1); mint.greater_equal(x, 1); mint.eq(x, 1); mint.ne(x, 1); mint.le(x, y)
    mint.logical_and(mask, x); mint.logical_or(mask, x); mint.logical_xor(mask, mask[0]); mint.isinf(x)
    mint.clamp(x, -u, u); mint.round(x) * y; mint.cos(u); mint.sin(u); mint.floor(x) * y
    mint.any(mask); mint.all(mask); mint.any(mask, 1); mint.all(mask, 0); mint.count_nonzero(x, 1)
    P.AddScalar()(x, 2, 3) <- x + 6; P.SubScalar()(x, 2, 3) <- x - 6; P.LessScalar()(x, 1) <- x < 1
    P.DivMods()(x, 2, "trunc") <- (x / 2).trunc(); P.GreaterEqualScalar()(x, 1) <- x >= 1
    P.FmodScalar()(x, 2) <- x.fmod(2); P.FmodTensor()(x, w) <- x.fmod(w); P.EqualExt()(u, u) <- mask.any()
    P.RemainderTensorScalar()(x, 2) <- x % 2; P.RemainderTensorTensor()(x, w) <- x % w
    P.RemainderScalarTensor()(3, w) <- (w * 0 + 3) % w; P.SelectV2()(mask, x, y) <- mint.where(mask, x, y)
    P.XLogYScalarOther()(x, 2.0) <- x.xlogy(2.0); P.XLogYScalarSelf()(2.0, u) <- 2 * u.log()
    P.PowTensorScalar()(u, 1.5) <- u**1.5; P.PowScalarTensor()(2, u) <- 2**u
    P.AddcmulExt()(x, y, u, 2) <- x + 2 * y * u; P.ExpandAs()(w, x) <- w.expand_as(x)
    P.ViewAs()(x, y.T) <- x.reshape(4, 3); P.FloorDivScalar()(x, 2) <- (x / 2).floor()
    P.AddcdivExt()(x, y, u, 2) <- x + 2 * y / u; P.LerpScalar()(x, y, 0.25) <- x.lerp(y, 0.25)
    P.BitwiseNot()(long) <- ~long; P.Copy()(x) <- x; P.TypeAs()(long, x) <- long.double()
    P.MaskedFillScalar()(x, mask, 2) <- x.masked_fill(mask, 2); (z := x * 1, z[1].copy_(w), z)[2]

    F.gelu(x); F.gelu(x, approximate="tanh"); F.elu(x, 0.5); F.selu(x); F.mish(x); F.silu(x)
    F.leaky_relu(x, 0.2); F.hardtanh(x, -1, 3); F.relu6(x); F.logsigmoid(x); F.threshold(x, 1, 2)
    F.log_softmax(x, 1); F.log_softmax(cube, 0); F.softmax(x, 0); F.prelu(x, w); F.softplus(x)
    F.hardshrink(u); F.hardswish(u); F.hardsigmoid(u); F.softshrink(x); F.glu(x); F.normalize(x)
    ops.swiglu(x) <- F.silu(x[:, :2]) * x[:, 2:]

    mint.var(x); mint.var(cube, (0, 2), correction=0, keepdim=True); mint.std(x, 1); mint.var_mean(x, 0)
    mint.std_mean(x); mint.norm(x); mint.norm(x, 1, 1); mint.linalg.vector_norm(cube, 3, (1, 2), True)
    P.Norm()(x, 2.0, (1,)) <- x.norm(2, 1); mint.logsumexp(x, 1); mint.logsumexp(cube, (0, 1), True)
    mint.nansum(x, 1); P.Nansum()(x) <- x.nansum(); mint.cumsum(x, 1); mint.cumsum(mask, 0)
    mint.cumprod(u, 1); mint.prod(u, 1); mint.mean(x, 1); mint.amax(x, 1); mint.amin(x, 0)
    mint.argmax(x); mint.argmax(x, 1, True); mint.argmin(x, 0); mint.argsort(x, 1, True, True) <- x.argsort(dim=1, descending=True, stable=True)
    mint.sort(x, dim=0, stable=True); mint.sort(x, descending=True, stable=True); mint.topk(u, 2)
    mint.topk(u, 1, 0, False); mint.kthvalue(u, 2); u.kthvalue(1, 0, True); mint.median(x); mint.median(u, 1)
    mint.cummax(x, 1); mint.cummin(x, 0); mint.diff(x); mint.trace(x); mint.cdist(x, u)

    mint.addmm(w, x.T, y, beta=2, alpha=3); mint.addmv(w, x.T, y[:, 0]); mint.dot(w, x[0]); mint.mv(x, w)
    mint.baddbmm(w[:3], cube, cube.transpose(1, 2), beta=0.5); mint.addbmm(w, cube.transpose(1, 2), cube)
    mint.outer(w, x[:, 0]); mint.mm(x, y.T); mint.bmm(cube, cube.transpose(1, 2)); mint.cross(x, y)
    P.Vdot()(w, x[0]) <- w @ x[0]; mint.einsum("bij,kj->bik", cube, x); mint.einsum("ij,ij", [x, y])
    mint.inverse(u[:, :3] + mint.eye(3).flip((0,)) * 3); mint.linalg.inv(kernel[:, :, :2, :2] + 9 * mint.eye(2))
    mint.triangular_solve(x, u[:, :3] + 1)[0]; mint.triangular_solve(cube, u[:, :3], False, True, True)[0]

    x.repeat(2, 1, 2); x.repeat((1, 2)); mint.tile(x, (2,)); mint.roll(x, (1, -2), (0, 1)); mint.roll(x, 5)
    mint.repeat_interleave(x, 2, 0); P.RepeatInterleaveInt()(x, 2) <- x.repeat_interleave(2)
    P.RepeatInterleaveTensor()(x, Tensor([2, 0, 1]), 0) <- x[[0, 0, 2]]; mint.tril(x, -1); mint.triu(x, 1)
    mint.diag(w, 1); mint.diag(x, -1); mint.flip(x, (0,)); mint.stack([x, y], 1); mint.cat([x, y], 1)
    mint.flatten(cube, 1); mint.squeeze(x[None], 0); mint.unsqueeze(x, 1); mint.permute(cube, (2, 0, 1))
    mint.split(x, 3, 1); mint.split(x, [1, 2]); mint.chunk(x, 2); mint.unbind(x, 1); mint.select(x, 0, 1)
    mint.narrow(x, 1, 1, 2); mint.broadcast_to(w, (2, 4)); mint.hstack([x, y]); mint.dstack([x, y])
    mint.clone(x); mint.ravel(x.T); mint.swapaxes(x, 0, 1); x.T.contiguous(); x.type_as(u); x.to(u)
    mint.full((2, 4), 1.5) * w; mint.full((2,), 3); mint.full_like(x, 2) * y; x.new_full((4,), 2) * w
    P.FillTensor()((2,), x[0, 0]) <- x[0, 0].expand(2); mint.arange(1, 8, 2); mint.arange(0.5, 4) * w
    mint.linspace(0, 1, 4) * w; mint.ones_like(x) + mint.zeros_like(y); x.new_zeros((2,)); mint.ones(4) * w
    w.dot(x[0]); x.scatter_add(1, long[:, None], y[:, :1]); x.index_add(1, long, y[:, :3])
    x.div(2, rounding_mode="floor"); x.div(u, rounding_mode="trunc"); x.clone(); x.addcdiv(y, u)
    P.SliceExt()(x, 1, 1, 9, 2) <- x[:, 1::2]; P.SliceExtView()(x, 0, -2, 3, 1) <- x[-2:]
    P.Index()(cube, (long % 2, long % 3)) <- cube[long % 2, long % 3]; P.InnerIndex()(x, (long[:0], long)) <- x[:, long]
    P.GatherNdExt()(cube, words[:, :2] % 2) <- cube[words[:, 0] % 2, words[:, 1] % 2]
    P.Convolution()(image, kernel, None, 2, 1) <- F.conv2d(image, kernel, None, 2, 1)
    P.Convolution()(image[:, :2], kernel, w, 2, 1, 1, True) <- F.conv_transpose2d(image[:, :2], kernel, w, 2, 1)
    P.ConvolutionStr()(image, kernel, None, 1, "same") <- F.conv2d(image, kernel, padding="same")
    P.AddLayerNormV2()(x, y, w, w)[0] <- F.layer_norm(x + y, (4,), w, w)
    mint.index_select(x, 1, long); mint.take(x, long - 1); mint.gather(x, 1, long[:, None])
    mint.scatter_add(x, 1, long[:, None], y[:, :1]); mint.scatter(x, 1, long[:, None], y[:, :1])
    mint.index_add(x, 1, long, y[:, :3], alpha=2); P.IndexAddExt()(x, 0, long % 3, y) <- x.index_add(0, long % 3, y)
    P.IndexFillScalar()(x, 1, long, 2) <- x.index_fill(1, long, 2); P.IndexFillTensor()(x, 1, long, y[0, 0]) <- x.index_fill(1, long, y[0, 0])
    P.MaskedScatter()(x, mask, y) <- x.masked_scatter(mask, y); x.masked_fill(mask, 2)
    F.embedding(long, x.T); F.embedding(long[None], x.T, 1); F.one_hot(long, 5); F.pixel_shuffle(kernel, 2)
    F.pad(x, (1, 2, -1, 1), value=2); F.pad(cube, (1, 2), "reflect"); F.pad(image, (1, 2, 0, 3), "reflect")
    F.pad(cube, (2, 0), "replicate"); F.pad(image, (1, 0, 2, 1), "replicate"); F.pad(cube, (1, 2), "circular")
    F.pad(volume, (1, 0, 1, 1, 0, 2), "reflect"); F.pad(volume, (1, 0, 1, 1, 0, 2), "replicate")

    F.conv2d(image, kernel, w[:2], 2, (1, 2)); F.conv2d(image[0], kernel[:, :2], groups=2, dilation=(1, 2))
    F.conv2d(image, kernel, padding="same"); F.conv2d(image, kernel, stride=2, padding="valid")
    F.conv1d(image[:, :, 0], kernel[:, :, 0], w[:2], 2, 1); F.conv1d(image[0, :, 0], kernel[:, :, 0], padding="same")
    F.conv3d(volume, volume[:, :, :2, :2, :2], padding=1); F.conv3d(volume, volume[:, :, :2, :2, :1], padding="same")
    F.conv_transpose2d(image[:, :2], kernel, w, 2, 1, 1); F.conv_transpose2d(image[:, :2], kernel, groups=2, dilation=2)
    F.max_pool2d(image, 2); F.max_pool2d(image, 3, 2, 1, ceil_mode=True, return_indices=True)
    F.max_pool2d(image[0], (2, 3), 1, dilation=2); P.MaxPoolWithIndices(2, 2)(image) <- F.max_pool2d(image, 2, return_indices=True)
    P.MaxPoolWithMask(2, 1)(image)[0] <- F.max_pool2d(image, 2, 1)
    F.max_unpool2d(*F.max_pool2d(image, 2, return_indices=True), 2)
    F.avg_pool2d(image, 2); F.avg_pool2d(image, 3, 2, 1, True); F.avg_pool2d(image, 3, 2, 1, True, False)
    F.avg_pool2d(image[0], 2, 1, divisor_override=3); F.avg_pool1d(cube, 3, 2, 1); F.avg_pool3d(volume, 2, 1, 1)
    F.adaptive_avg_pool1d(cube, 3); F.adaptive_avg_pool2d(image, (3, 4)); F.adaptive_avg_pool2d(image, 1)
    F.adaptive_avg_pool3d(volume, (2, 1, 2)); F.adaptive_max_pool1d(cube, 3, True); F.adaptive_max_pool2d(image, 2)
    F.unfold(image, (2, 3), 1, 1, 2); F.fold(F.unfold(image, 2, 2, 1), (5, 6), 2, 2, 1)
    F.interpolate(image, (7, 4), mode="bilinear"); F.interpolate(image, (3, 9), mode="bilinear", align_corners=True)
    F.interpolate(image, scale_factor=1.5, mode="bilinear"); F.interpolate(image, (7, 4), mode="bicubic")
    F.interpolate(cube, 7, mode="linear"); F.interpolate(image, scale_factor=2.0); F.interpolate(volume, 4, mode="trilinear")
    F.grid_sample(image, grid); F.grid_sample(image, grid, padding_mode="border", align_corners=True)
    F.grid_sample(image, 3 * grid, padding_mode="reflection"); F.grid_sample(image, grid, "nearest")
    F.grid_sample(image, 3 * grid, padding_mode="reflection", align_corners=True)
    F.grid_sample(volume, grid.reshape(1, 2, 2, 2, 3))

    F.layer_norm(cube, (4,), w, w * w); F.layer_norm(cube, (3, 4)); F.group_norm(image, 2, w, w * w)
    ops.rms_norm(x, w)[0] <- F.rms_norm(x, (4,), w, 1e-6); P.AddRmsNorm()(x, y, w)[0] <- F.rms_norm(x + y, (4,), w, 1e-6)
    F.batch_norm(image, None, None, w, w * w, True); F.batch_norm(x, counts * 0.5, counts * 0.5, w)
    F.batch_norm(image[:, :, 0], None, None, training=True); F.linear(cube, x, w[:3])
    F.mse_loss(x, y); F.l1_loss(x, y, reduction="none"); F.smooth_l1_loss(x, y); F.soft_margin_loss(x, mask * 2.0 - 1)
    F.kl_div(x, u, reduction="batchmean"); F.kl_div(x, u, reduction="sum", log_target=True)
    F.cross_entropy(x, long); F.cross_entropy(x, long, counts * 0.5, ignore_index=1, label_smoothing=0.1)
    F.cross_entropy(x, u, reduction="none"); F.cross_entropy(cube.transpose(1, 2), long.repeat(2, 1))
    F.nll_loss(image[:, :, :1, :3], long.repeat(2, 1, 1), reduction="sum")
    F.cosine_embedding_loss(u, u.flip((0,)) - 0.4, long % 2 * 2 - 1, 0.1); F.binary_cross_entropy_with_logits(x, u)

    (x * 1).add_(y, alpha=2); (x * 1).sub_(2); (x * 1).mul_(y); (x * 1).div_(u); (u * 1).exp_(); (u * 1).log_()
    (long * 1).floor_divide_(2); (x * 1).remainder_(2); (x * 1).sigmoid_(); (x * 1).tanh_(); (x * 1).floor_() * y
    (x * 1).sign_() * y; (x * 1).clamp_(-0.7, 2); (x.T @ y).addmm_(y.T, u); (x * 1).fill_(2) * y; (x * 1).zero_()
    (x * 1).fill_diagonal_(2); (x * 1).masked_fill_(mask, 2); (x * 1).masked_scatter_(mask, y)
    (x * 1).index_fill_(1, long, 2); (x * 1).index_add_(1, long, y[:, :3]); (x * 1).index_copy_(1, long[:2], y[:, :2])
    (x * 1).index_put_((long[:2] % 3, long[:2]), w[:2]); (x * 1).index_put_((long * 0, long), w[:3], True)
    (x * 1).put_(long[:2], w[:2]); (x * 1).scatter_(1, long[:, None], y[:, :1]); (x * 1).scatter_(1, long[:, None], 2)
    (x * 1).scatter_add_(1, long[:, None], y[:, :1]); F.relu(x * 1, True); F.elu(x * 1, 2.0, True); F.silu(x * 1, True)
    F.hardtanh_(x * 1); F.threshold_(x * 1, 1, 2); P.InplaceMul()(x * 1, y) <- x * y
    (z := x * 1, z[1].add_(w), z)[2]; (z := x * 1, row := z[1], z.mul_(z), row)[3] <- x[1] * x[1]

    ops.rotary_position_embedding(image, image.cos(), image.sin()) <- rotated(image, 0)
    ops.rotary_position_embedding(image, image.cos(), image.sin(), 1) <- rotated(image, 1)
    ops.flash_attention_score(q, k, k * k, 4, input_layout="BNSD", scalar_value=0.5) <- attention(q, k, 0.5)
    ops.flash_attention_score(q, k, k * k, 4, attn_mask=mask, input_layout="BNSD") <- attention(q, k, 1, ~mask)
    ops.flash_attention_score(q, k, k * k, 4, q[..., :1] * w, input_layout="BNSD") <- attention(q, k, 1, q[..., :1] * w)
    ops.flash_attention_score(q, k, k * k, 4, attn_mask=mask, input_layout="BNSD", sparse_mode=2) <- attention(q, k, 1, (u > 0).tril())
    ops.flash_attention_score(q, k, k * k, 4, attn_mask=mask, input_layout="BNSD", sparse_mode=3) <- attention(q, k, 1, (u > 0).tril(1))
    ops.flash_attention_score(*(z.transpose(1, 2).reshape(2, -1, 2 * z.shape[1]) for z in (q, k, k * k)), 4) <- attention(q, k, 1).transpose(1, 2).flatten(2)
    ops.flash_attention_score(*(z.permute(2, 0, 1, 3).reshape(-1, 2, 2 * z.shape[1]) for z in (q, k, k * k)), 4, input_layout="SBH") <- attention(q, k, 1).permute(2, 0, 1, 3).flatten(2)

    on_device("LSTMAscend", steps, (u[:, :2], u[:, 2:]), grid.tile((3,))) <- recurrent(steps, (u[:, :2], u[:, 2:]), grid.tile((3,)))
    on_device("GRUAscend", steps, u[:, :2], grid.tile((3,))) <- recurrent(steps, u[:, :2], grid.tile((3,)))
    on_device("GRUCPUGPU", steps, u[:, :2], grid.tile((3,))) <- recurrent(steps, u[:, :2], grid.tile((3,)))
    ops.cholesky(u @ u.T + mint.eye(3)) <- mint.linalg.cholesky(u @ u.T + mint.eye(3))
    ops.cholesky(grid @ grid.mT + mint.eye(3), True) <- mint.linalg.cholesky(grid @ grid.mT + mint.eye(3), upper=True)
    ops.cholesky_solve(x, u[:, :3].tril() + mint.eye(3)) <- x.cholesky_solve(u[:, :3].tril() + mint.eye(3))
    ops.cholesky_inverse(u[:, :3].triu() + mint.eye(3), True) <- (u[:, :3].triu() + mint.eye(3)).cholesky_inverse(True)
    P.SolveTriangular()(u[:, :3] + 1, x[:, 0], 1, True) <- mint.linalg.solve((u[:, :3] + 1).tril().T, x[:, 0])
    ops.ctc_loss(F.log_softmax(steps, 2), words, frames, letters, 0, "none")[0] <- F.ctc_loss(F.log_softmax(steps, 2), words, frames, letters, 0, "none")
    ops.ctc_loss(F.log_softmax(steps, 2), words - 1, frames - 2, letters, 3, "mean", True)[0] <- F.ctc_loss(F.log_softmax(steps, 2), words - 1, frames - 2, letters, 3, "mean", True)
"""
_PARTS = [part.strip() for part in _TEXT.replace("\n", ";").split(";") if part.strip()]
#: PyTorch's form of each case.
CASES = {part.split(" <- ")[0]: part.split(" <- ")[-1] for part in _PARTS}

#: The values that take the place of ordinary ones. Derivatives are compared at the first two.
KINDS = {
    "ordinary": None,
    "ties": [0.0, 0, 1, 1, -1, 3, -3, 6, 0.5, -0.5, 2.5],
    "far": [60.0, -60, 20, -20, 0, 1],
    "masked": [-np.inf, 0, 1, -2, 0.5, 3, -1, 0.25],
    "nan": [np.nan, 0, 1, -2, 0.5, 3, -1, 4, 0.25],
}
_SHAPES = {"x": (3, 4), "y": (3, 4), "cube": (2, 3, 4), "image": (2, 4, 5, 6), "steps": (6, 3, 4)}
_SHAPES |= {"kernel": (2, 4, 2, 3), "volume": (1, 2, 3, 4, 3), "q": (2, 4, 3, 2), "k": (2, 2, 4, 2)}


def _random(name):
    return np.random.RandomState(zlib.crc32(name.encode()))  # NumPy never changes this stream


def arrays(kind):
    random = _random(kind)
    found = {
        name: random.choice(KINDS[kind], shape) if KINDS[kind] else random.normal(size=shape)
        for name, shape in _SHAPES.items()
    }
    found |= {"u": random.uniform(0.2, 0.8, (3, 4)), "w": random.uniform(0.5, 2, 4)}
    found |= {"grid": random.uniform(-1.2, 1.2, (2, 2, 3, 2))}
    found = {name: array.astype("f") for name, array in found.items()}
    return found | {
        "counts": np.array([1, 2, 1, 3]),
        "long": np.r_[random.permutation(4)[:2], 1],
        "mask": np.array([random.permutation([True, False, False, True]) for _ in range(3)]),
        "words": np.array([[1, 1, 2], [3, 2, 1], [2, 3, 3]])[random.permutation(3)],
        "frames": random.permutation([6, 5, 5]),
        "letters": random.permutation([3, 3, 0] if kind == "far" else [3, 3, 1]),
    }


def weights(size):
    """Those of the loss ``sum(z + z * z / 4)``, where ``z`` is the weighted result."""
    return _random("weights").uniform(0.5, 1.5, size).astype("f")


def direction(name, shape):
    return _random(f"direction {name}").normal(size=shape).astype("f")


def sample(result):
    """At most 24 entries, from all over the result."""
    flat = np.ravel(result)
    return flat[np.sort(_random("sample").permutation(flat.size)[:24])].astype("f")


def sketch(arrays):
    """Six random projections, in which an error in any entry shows."""
    flat = np.concatenate([np.ravel(array) for array in arrays])
    return (_random("sketch").normal(size=(6, flat.size)) @ flat).astype("f")
