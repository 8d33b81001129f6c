"""Writes the float64 gradients that test_references.py compares with. It needs PyTorch.

Run it as ``python tests/references/make_references.py [model ...]``.
"""

import sys
from pathlib import Path

import numpy as np
import reference_inputs as inputs
import torch
from torch.nn import functional as F


class Weights(dict):
    """Parameters under their MindSpore names, made when first asked for."""

    def __init__(self, *given):
        super().__init__(*given)
        self.gated = {}

    def relu(self, norm, x):
        """Notes its input under the name of the bias that shifts it."""
        self.gated[f"{norm}.beta"] = x.detach()
        return F.relu(x)

    def __call__(self, name, *shape):
        if name not in self:
            self[name] = torch.tensor(inputs.value(name, shape)).double().requires_grad_()
        return self[name]


def dense(w, name, x, n):
    return F.linear(x, w(f"{name}.weight", n, x.shape[-1]), w(f"{name}.bias", n))


def conv_norm(w, conv, norm, x, n, size=3, stride=1):
    x = F.conv2d(x, w(f"{conv}.weight", n, x.shape[1], size, size), None, stride, size // 2)
    return F.batch_norm(x, None, None, w(f"{norm}.gamma", n), w(f"{norm}.beta", n), True)


def block(w, name, x, n, stride):
    h = w.relu(f"{name}.bn1", conv_norm(w, f"{name}.conv1", f"{name}.bn1", x, n, 3, stride))
    if stride > 1:
        x = conv_norm(w, f"{name}.down_sample.0", f"{name}.down_sample.1", x, n, 1, stride)
    return w.relu(f"{name}.bn2", x + conv_norm(w, f"{name}.conv2", f"{name}.bn2", h, n))


def conv4(w, x):
    for i in range(0, 16, 4):
        x = F.max_pool2d(F.relu(conv_norm(w, i, i + 1, x, 6)), 2)
    return dense(w, 17, x.flatten(1), 3)


def resnet(w, x):
    x = block(w, 4, block(w, 3, F.relu(conv_norm(w, 0, 1, x, 4)), 4, 1), 8, 2)
    return dense(w, 7, x.mean((2, 3)), 3)


def resnet18(w, x):
    x = w.relu("bn1", conv_norm(w, "conv1", "bn1", x, 64, 7, 2))
    x = F.max_pool2d(F.pad(x, (0, 1, 0, 1), value=-torch.inf), 3, 2)  # "same" pads at the end
    for i in range(4):
        x = block(w, f"layer{i + 1}.0", x, 64 << i, 2 if i else 1)
        x = block(w, f"layer{i + 1}.1", x, 64 << i, 1)
    return dense(w, "classifier", x.mean((2, 3)), 3)


def transformer(w, x):
    def norm(name, x):
        return F.layer_norm(x, (8,), w(f"{name}.gamma", 8), w(f"{name}.beta", 8))

    for i in range(2):
        at = f"body.layers.{i}"
        packed = w(f"{at}.self_attn.in_proj_weight", 24, 8), w(f"{at}.self_attn.in_proj_bias", 24)
        q, k, v = F.linear(x, *packed).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        mixed = (torch.softmax(q @ k.mT / 2, -1) @ v).transpose(1, 2).flatten(2)
        x = norm(f"{at}.norm1", x + dense(w, f"{at}.self_attn.out_proj", mixed, 8))
        hidden = F.relu(dense(w, f"{at}.dense1", x, 16))
        x = norm(f"{at}.norm2", x + dense(w, f"{at}.dense2", hidden, 8))
    return dense(w, "head", x.mean(1), 3)


def lstm(w, x):
    layer = torch.nn.LSTM(5, 6, batch_first=True).double()
    given = {name: w(f"body.{name}", *q.shape) for name, q in layer.named_parameters()}
    return dense(w, "head", torch.func.functional_call(layer, given, x)[0].mean(1), 3)


def losses(model, w, role):
    data, labels = map(torch.tensor, inputs.batch(model.__name__, role))
    return F.cross_entropy(model(w, data.double()), labels.long(), reduction="none")


def gradient(value, w, **options):
    return torch.autograd.grad(value, list(w.values()), **options)


def descend(w, slopes, rate):
    return Weights({k: q - rate * g for (k, q), g in zip(w.items(), slopes, strict=True)})


def maml(model):
    w = start = Weights()
    for _ in range(inputs.STEPS):
        value = losses(model, w, "train").mean()
        w = descend(w, gradient(value, w, create_graph=True), inputs.RATE)
    grads = gradient(losses(model, w, "val").mean(), start)
    return {name: grad.numpy() for name, grad in zip(start, grads, strict=True)}


@torch.no_grad()
def clear_kinks(model, w):
    """Shift each channel's bias, so that no ReLU's input is near zero. Returns the biases.

    Among 750,000 inputs some are otherwise within float32's rounding of zero, and one of those on
    the other side moves the hypergradient by 2%.
    """

    def channels(name, role):
        losses(model, w, role)
        return w.gated[name].transpose(0, 1).flatten(1)

    losses(model, w, "train")
    shifts = torch.linspace(-0.25, 0.25, 2001).double()
    for name in list(w.gated):
        values = torch.cat([channels(name, "train"), channels(name, "val")], 1)
        margins, best = torch.stack([(values + s).abs().amin(1) for s in shifts]).max(0)
        assert margins.min() > 1e-3, name
        w[name].copy_((w[name] + shifts[best]).float())
    return {name: w[name].float().numpy() for name in w.gated}


def implicit(model, damping=1e4):
    """The damped conjugate-gradient hypergradient of a weight for each sample."""

    def flat(parts):
        return torch.cat([part.ravel() for part in parts])

    w, x = Weights(), torch.ones(inputs.INPUTS[model.__name__][0]).double().requires_grad_()
    biases = clear_kinks(model, w)
    slope = flat(gradient((x * losses(model, w, "train")).mean(), w, create_graph=True))
    direction = residual = b = flat(gradient(losses(model, w, "val").mean(), w))
    v = torch.zeros_like(b)
    for _ in range(inputs.CG_STEPS):
        product = flat(gradient(slope @ direction, w, retain_graph=True)) + damping * direction
        size = residual @ residual
        length = size / (direction @ product)
        assert length > 0, "the damping is too small"
        v, residual = v + length * direction, residual - length * product
        direction = residual + (residual @ residual) / size * direction
    grad, blind = (-torch.autograd.grad(slope @ u, x, retain_graph=True)[0] for u in (v, b))
    without = blind.numpy() / damping
    return {"grad": grad.numpy(), "without_hessian": without, "damping": damping, **biases}


if __name__ == "__main__":
    torch.set_num_threads(1)
    for name in sys.argv[1:] or inputs.INPUTS:
        arrays = (implicit if name == "resnet18" else maml)(globals()[name])
        np.savez_compressed(Path(__file__).with_name(f"{name}.npz"), **arrays)
