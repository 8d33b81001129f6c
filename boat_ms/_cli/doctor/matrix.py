"""The layers that the doctor tries. Each is source code, because ``ms.jit`` compiles source."""

from __future__ import annotations

from typing import NamedTuple

from boat_ms._mindspore import releases

_ROWS, _SEQUENCE, _IMAGE, _VOLUME = (3, 4), (2, 3, 4), (1, 2, 4, 4), (1, 2, 3, 3, 3)
_WIDE = (2, 2, 16)


class Layer(NamedTuple):
    #: An expression in ``x``, ``cell``, ``labels`` (one per row) and ``target`` (shaped as ``x``).
    #: ``F`` is ``mint.nn.functional``.
    call: str
    shape: tuple[int, ...] = _ROWS
    #: An expression that builds ``cell``.
    cell: str = "None"


def _cell(cell: str, shape: tuple[int, ...] = _ROWS, call: str = "cell(x)") -> Layer:
    return Layer(call, shape, cell)


_LABELLED, _TARGETED, _FIRST = "cell(x, labels)", "cell(x, target)", "cell(x)[0]"

LAYERS = {
    "Dense": _cell("nn.Dense(4, 3)"),
    "reshape, transpose, sum": Layer("x.reshape(4, 3).T.sum(0)"),
    "bmm": Layer("ops.bmm(x, x.swapaxes(1, 2))", _SEQUENCE),
    "einsum": Layer("ops.einsum('ij,kj->ik', x, x)"),
    "Conv1d": _cell("nn.Conv1d(3, 2, 2)", _SEQUENCE),
    "Conv2d": _cell("nn.Conv2d(2, 2, 3)", _IMAGE),
    "Conv2d, grouped, dilated": _cell("nn.Conv2d(2, 2, 2, dilation=2, group=2)", _IMAGE),
    "Conv3d": _cell("nn.Conv3d(2, 2, 2)", _VOLUME),
    "Conv2dTranspose": _cell("nn.Conv2dTranspose(2, 2, 3, 2)", _IMAGE),
    "MaxPool2d": _cell("nn.MaxPool2d(2, 2)", _IMAGE),
    "MaxPool2d, overlapping": _cell("nn.MaxPool2d(3, 2, 'pad', 1)", _IMAGE),
    "AvgPool2d": _cell("nn.AvgPool2d(2, 2)", _IMAGE),
    "AdaptiveAvgPool2d": _cell("nn.AdaptiveAvgPool2d(3)", _IMAGE),
    "AdaptiveMaxPool2d": _cell("nn.AdaptiveMaxPool2d(3)", _IMAGE),
    "interpolate, bilinear": Layer("ops.interpolate(x, (5, 6), mode='bilinear')", _IMAGE),
    "BatchNorm2d": _cell("nn.BatchNorm2d(2).set_train()", _IMAGE),
    "LayerNorm": _cell("nn.LayerNorm((4,), epsilon=0.5)"),
    "layer_norm": Layer("ops.layer_norm(x, (4,))"),
    "GroupNorm": _cell("nn.GroupNorm(2, 2)", _IMAGE),
    "InstanceNorm2d": _cell("nn.InstanceNorm2d(2)", _IMAGE),
    "rms_norm": Layer("ops.rms_norm(x, target[0])[0]"),
    "L2Normalize": _cell("ops.L2Normalize(1)"),
    "ReLU": _cell("nn.ReLU()"),
    "LeakyReLU": _cell("nn.LeakyReLU()"),
    "ELU": _cell("nn.ELU()"),
    "SeLU": _cell("nn.SeLU()"),
    "GELU": _cell("nn.GELU()"),
    "SiLU": _cell("nn.SiLU()"),
    "HSwish": _cell("nn.HSwish()"),
    "softplus": Layer("ops.softplus(x)"),
    "softmax": Layer("ops.softmax(x)"),
    "log_softmax": Layer("ops.log_softmax(x)"),
    "logsumexp": Layer("ops.logsumexp(x, 1)"),
    "CrossEntropyLoss": _cell("nn.CrossEntropyLoss()", call=_LABELLED),
    "SoftmaxCrossEntropyWithLogits": _cell(
        "nn.SoftmaxCrossEntropyWithLogits(True)", call=_LABELLED
    ),
    "NLLLoss": _cell("nn.NLLLoss()", call=_LABELLED),
    "BCELoss": _cell("nn.BCELoss()", call="cell(ops.sigmoid(x), target)"),
    "BCEWithLogitsLoss": _cell("nn.BCEWithLogitsLoss()", call=_TARGETED),
    "MSELoss": _cell("nn.MSELoss()", call=_TARGETED),
    "SmoothL1Loss": _cell("nn.SmoothL1Loss()", call=_TARGETED),
    "kl_div": Layer("ops.kl_div(x, target, 'sum')"),
    # Ascend's recurrent kernels take sizes that are multiples of 16.
    "LSTM": _cell("nn.LSTM(16, 16, bidirectional=True)", _WIDE, _FIRST),
    "GRU": _cell("nn.GRU(16, 16)", _WIDE, _FIRST),
    "RNN": _cell("nn.RNN(16, 16)", _WIDE, _FIRST),
    "LSTMCell": _cell("nn.LSTMCell(16, 16)", _WIDE, "cell(x[0], (x[1], x[1]))[0]"),
    "MultiheadAttention": _cell("nn.MultiheadAttention(4, 2)", _SEQUENCE, "cell(x, x, x)[0]"),
    "TransformerEncoderLayer": _cell("nn.TransformerEncoderLayer(4, 2, 4, 0.0, 'gelu')", _SEQUENCE),
    "gather (Embedding)": Layer("ops.gather(x, labels, 0)"),
    "gather_elements": Layer("ops.gather_elements(x, 1, labels.reshape(3, 1))"),
    "slice, negative step": Layer("x[:, ::-2]"),
    "boolean mask": Layer("x[target > 0.5]"),
    "narrow": Layer("ops.narrow(x, 1, 1, 2)"),
    "pad, reflect": Layer("ops.pad(x, (1, 2), 'reflect')", _SEQUENCE),
    "roll": Layer("ops.roll(x, 1, 1)"),
    "cumsum": Layer("ops.cumsum(x, 1)"),
    "max along an axis": Layer("ops.max(x, 1)[0]"),
    "topk": Layer("ops.topk(x, 2)[0]"),
    "Tensor.sort": Layer("x.sort(0)[0]"),
    "Tensor.cumsum, tril": Layer("x.cumsum(1).tril()"),
    "+=, -=": Layer("operator.isub(operator.iadd(x * target, x * x), 0.5)"),
    "*=, /=": Layer("operator.itruediv(operator.imul(x * target, x), target)"),
    "masked_fill_": Layer("(x * x).masked_fill_(target > 0.5, 1.0)"),
    "mint Linear": _cell("mint.nn.Linear(4, 3)"),
    "mint Conv2d": _cell("mint.nn.Conv2d(2, 2, 3, 2, 1)", _IMAGE),
    "mint ConvTranspose2d": _cell("mint.nn.ConvTranspose2d(2, 2, 3, 2)", _IMAGE),
    "mint max_pool2d": Layer("F.max_pool2d(x, 2)", _IMAGE),
    "mint avg_pool2d": Layer("F.avg_pool2d(x, 3, 2, 1)", _IMAGE),
    "mint pad": Layer("F.pad(x, (1, 2))"),
    "mint BatchNorm2d": _cell("mint.nn.BatchNorm2d(2).set_train()", _IMAGE),
    "mint LayerNorm": _cell("mint.nn.LayerNorm((4,))"),
    "mint gelu": Layer("F.gelu(x)"),
    "mint embedding": Layer("F.embedding(labels, x)"),
    "mint log_softmax": Layer("F.log_softmax(x, 1)"),
    "mint mse_loss": Layer("F.mse_loss(x, target)"),
    "mint var": Layer("mint.var(x, 1)"),
    "mint baddbmm": Layer("mint.baddbmm(x[..., :3], x, x.swapaxes(1, 2))", _SEQUENCE),
}
if not releases.HAS_INSTANCE_NORM:
    del LAYERS["InstanceNorm2d"]
