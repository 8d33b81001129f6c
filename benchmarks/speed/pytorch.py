"""The workloads in plain PyTorch, in each form that could be the fastest."""

from __future__ import annotations

import numpy as np
import torch
from torch.nn import functional as F

from speed.workloads import BLOCKS, CG_STEPS, HEADS, NORM_EPSILON, OUTER_RATE, Workload


def stock_norm(data, scale, shift):
    return F.batch_norm(data, None, None, scale, shift, training=True)


def written_norm(data, scale, shift):
    """For vmap, under which the stock one's second derivative is wrong in PyTorch 2.13."""
    centred = data - data.mean((0, 2, 3), keepdim=True)
    factor = (centred.square().mean((0, 2, 3)) + NORM_EPSILON).rsqrt() * scale
    return torch.addcmul(shift[:, None, None], centred, factor[:, None, None])


def resnet(y, data):
    triples = zip(*[iter(y)] * 3, strict=False)

    def layer(data, stride=1):
        weight, *affine = next(triples)
        return stock_norm(F.conv2d(data, weight, None, stride, weight.shape[2] // 2), *affine)

    data = F.relu(layer(data))
    for _, stride in BLOCKS:
        inner = layer(F.relu(layer(data, stride)))
        data = F.relu(inner + (layer(data, stride) if stride > 1 else data))
    return data.mean((2, 3))


def transformer(y, tokens):
    """Attention is written out, as the fused kernel has no second derivative."""
    data = F.embedding(tokens, y[0])
    for i in range(1, len(y) - 2, 12):
        w = y[i : i + 12]
        q, k, v = F.linear(data, *w[:2]).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = (q * q.shape[-1] ** -0.5 @ k.mT).softmax(-1) @ v
        data = data + F.linear(mixed.transpose(1, 2).flatten(2), *w[2:4])
        data = F.layer_norm(data, data.shape[2:], *w[8:10])
        data = data + F.linear(F.relu(F.linear(data, *w[4:6])), *w[6:8])
        data = F.layer_norm(data, data.shape[2:], *w[10:12])
    return data.mean(1)


def lstm(y, tokens):
    hidden = cell = torch.zeros(len(tokens), y[2].shape[1])
    for given in F.linear(F.embedding(tokens.T, y[0]), y[1], y[3] + y[4]).unbind():
        i, f, g, o = torch.addmm(given, hidden, y[2].T).chunk(4, 1)
        cell = f.sigmoid() * cell + i.sigmoid() * g.tanh()
        hidden = o.sigmoid() * cell.tanh()
    return hidden


FEATURES = {"resnet": resnet, "transformer": transformer, "lstm": lstm}


def forward(kind, y, data, norm):
    if kind == "logistic":
        return F.linear(data, y[0])
    if kind == "conv":
        for i in range(0, 12, 3):
            data = F.conv2d(data, y[i], padding=1)
            data = norm(data, y[i + 1], y[i + 2])
            data = F.max_pool2d(F.relu(data), 2)
        return F.linear(data.flatten(1), *y[12:])
    if kind in FEATURES:
        data, y = FEATURES[kind](y, data), y[-2:]
    for i in range(0, len(y) - 2, 2):
        data = (F.tanh if kind == "mlp" else F.relu)(F.linear(data, y[i], y[i + 1]))
    return F.linear(data, *y[-2:])


def val_loss(kind, y, data, target, norm=stock_norm):
    losses = {"logistic": F.binary_cross_entropy_with_logits, "sine": F.mse_loss}
    return losses.get(kind, F.cross_entropy)(forward(kind, y, data, norm), target)


def train_loss(work, scales, y, data, target):
    """``scales`` are the sample weights or the penalties, computed once for each outer step."""
    if work.kind == "logistic":
        return val_loss(work.kind, y, data, target) + 0.5 * (scales * y[0].square()).sum()
    each = F.cross_entropy(forward(work.kind, y, data, None), target, reduction="none")
    loss = (scales * each).mean()
    return loss + work.penalty * sum(p.square().sum() for p in y) if work.penalty else loss


def scales_of(kind, x):
    return x.exp() if kind == "logistic" else x.sigmoid()


def _tensors(batch):
    return [
        torch.from_numpy(a).long() if a.dtype.kind == "i" else torch.from_numpy(a) for a in batch
    ]


class Base:
    def __init__(self, work: Workload) -> None:
        self.work, self.kind = work, work.kind
        self.train, self.val = _tensors(work.train), _tensors(work.val)
        self.y = [torch.tensor(p, requires_grad=True) for p in work.inner]
        self.x = self.y if work.outer is None else [torch.tensor(work.outer, requires_grad=True)]
        self.adam = torch.optim.Adam(self.x, OUTER_RATE, fused=True)

    def step(self) -> float:
        self.adam.zero_grad()
        loss = self.backward()
        self.adam.step()
        return loss.item()

    def gradient(self) -> list[np.ndarray]:
        return [p.grad.numpy() for p in self.x]

    def descend(self, y, loss, graph):
        grads = torch.autograd.grad(loss, y, create_graph=graph)
        return [torch.add(p, g, alpha=-self.work.rate) for p, g in zip(y, grads, strict=True)]


class Loop(Base):
    def backward(self):
        if self.work.outer is None:
            return self.maml()
        return self.implicit() if self.work.implicit else self.unrolled()

    def maml(self):
        total, tasks = 0, len(self.train[0])
        for data, target, *query in zip(*self.train, *self.val, strict=True):
            y = self.descend(self.y, val_loss(self.kind, self.y, data, target), True)
            loss = val_loss(self.kind, y, *query) / tasks
            loss.backward()
            total += loss.detach()
        return total

    def unrolled(self):
        y, scales = self.y, scales_of(self.kind, self.x[0])
        for _ in range(self.work.steps):
            y = self.descend(y, train_loss(self.work, scales, y, *self.train), True)
        loss = val_loss(self.kind, y, *self.val)
        loss.backward(inputs=self.x)
        self.y = [p.detach().requires_grad_() for p in y]
        return loss

    def implicit(self):
        y, scales = self.y, scales_of(self.kind, self.x[0])
        for _ in range(self.work.steps):
            grads = torch.autograd.grad(train_loss(self.work, scales.detach(), y, *self.train), y)
            with torch.no_grad():
                torch._foreach_add_(y, grads, alpha=-self.work.rate)
        del grads
        loss = val_loss(self.kind, y, *self.val)
        r = torch.cat([g.flatten() for g in torch.autograd.grad(loss, y)])
        # One graph of the gradient serves every Hessian product.
        slopes = torch.autograd.grad(
            train_loss(self.work, scales, y, *self.train), y, create_graph=True
        )

        def pieces(v):
            return [a.view_as(p) for a, p in zip(v.split([p.numel() for p in y]), y, strict=True)]

        v, direction, squared = torch.zeros_like(r), r.clone(), r @ r
        for _ in range(CG_STEPS):
            product = torch.autograd.grad(slopes, y, pieces(direction), retain_graph=True)
            product = torch.cat([h.flatten() for h in product])
            bend = direction @ product
            if bend <= 0:
                break
            v.add_(direction, alpha=(squared / bend).item())
            r.sub_(product, alpha=(squared / bend).item())
            before, squared = squared, r @ r
            direction.mul_(squared / before).add_(r)
        self.x[0].grad = -torch.autograd.grad(slopes, self.x, pieces(v))[0]
        return loss


class Vmap(Base):
    def __init__(self, work: Workload) -> None:
        if work.outer is not None:
            raise NotImplementedError
        super().__init__(work)

    def task(self, data, target, *query):
        grads = torch.func.grad(lambda y: val_loss(self.kind, y, data, target, written_norm))(
            self.y
        )
        y = [torch.add(p, g, alpha=-self.work.rate) for p, g in zip(self.y, grads, strict=True)]
        return val_loss(self.kind, y, *query, written_norm)

    def backward(self):
        loss = torch.vmap(self.task)(*self.train, *self.val).mean()
        loss.backward()
        return loss


FORMS = {"PyTorch loop": Loop, "PyTorch vmap": Vmap}
