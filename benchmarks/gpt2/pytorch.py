"""The step in plain PyTorch."""

from __future__ import annotations

import torch
from torch.nn import functional

from gpt2 import problem
from gpt2.problem import BATCH, HEADS, LAYERS, LENGTH, WIDTH, Case


def losses(batch, table):
    def weight(name):
        return table[name].float()

    def dense(x, name):
        return torch.addmm(weight(f"{name}.bias"), x, weight(f"{name}.weight"))

    def norm(x, name):
        return functional.layer_norm(x, [WIDTH], weight(f"{name}.scale"), weight(f"{name}.bias"))

    words, mask = weight("words"), torch.full((LENGTH, LENGTH), -1e9).triu(1)
    x = (functional.embedding(batch[0], words) + weight("positions")[:LENGTH]).reshape(-1, WIDTH)
    for i in range(LAYERS):
        qkv = dense(normed := norm(x, f"{i}.norm1"), f"{i}.qkv")
        if f"{i}.down.lora" in table:
            qkv = qkv + normed @ weight(f"{i}.down.lora") @ weight(f"{i}.up.lora")
        q, k, v = qkv.reshape(BATCH, LENGTH, 3, HEADS, -1).permute(2, 0, 3, 1, 4)
        # The fused attention has no second derivative.
        seen = (q @ k.mT / 8 + mask).softmax(-1) @ v
        x = x + dense(seen.transpose(1, 2).reshape(-1, WIDTH), f"{i}.merge")
        wide = dense(norm(x, f"{i}.norm2"), f"{i}.widen")
        x = x + dense(functional.gelu(wide, approximate="tanh"), f"{i}.narrow")
    logits = functional.linear(norm(x, "norm"), words)
    each = functional.cross_entropy(logits, batch[1].reshape(-1), reduction="none")
    return each.reshape(BATCH, -1).mean(1)


class Step:
    def __init__(self, case: Case) -> None:
        self.case, self.table, self.moments, self.count = case, {}, {}, 0
        for name, values, trains in problem.weights(case):
            tensor = torch.from_numpy(values)
            frozen = getattr(torch, case.frozen)
            self.table[name] = tensor.requires_grad_() if trains else tensor.to(frozen)
        self.batches = [[torch.tensor(x).long() for x in batch] for batch in problem.batches()]
        self.scores = torch.zeros(BATCH, requires_grad=True)

    def updated(self, name, grad):
        weight, rate = self.table[name].detach(), problem.RATES[self.case.optimizer]
        if self.case.optimizer == "SGD":
            return weight.add(grad, alpha=-rate)
        mean, square = self.moments.get(name, (0, 0))
        mean, square = 0.9 * mean + 0.1 * grad, 0.999 * square + 0.001 * grad.square()
        self.moments[name] = mean.detach(), square.detach()
        # The tiny term keeps the root's derivative finite where the gradient is zero.
        root = (square / (1 - 0.999**self.count) + 1e-30).sqrt() + problem.EPSILON
        decayed = weight * (1 - rate * problem.DECAY)
        return decayed.addcdiv(mean, root, value=-rate / (1 - 0.9**self.count))

    def __call__(self) -> list[float]:
        """Take a step, and give the samples' scores."""
        self.count += 1
        trained = {name: x for name, x in self.table.items() if x.requires_grad}
        loss = (self.scores.sigmoid() * losses(self.batches[0], self.table)).mean()
        grads = torch.autograd.grad(loss, list(trained.values()), create_graph=True)
        after = {name: self.updated(name, grad) for name, grad in zip(trained, grads, strict=True)}
        del grads
        loss = losses(self.batches[1], self.table | after).mean()
        (slope,) = torch.autograd.grad(loss, self.scores)
        with torch.no_grad():
            self.scores -= problem.OUTER_RATE * slope
        self.table |= {name: x.detach().requires_grad_() for name, x in after.items()}
        return self.scores.tolist()
