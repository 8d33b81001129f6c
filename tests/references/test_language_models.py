"""Hypergradients of language models written in ``mint``, against float64 PyTorch."""

import json
from pathlib import Path

import language_inputs as inputs
import mindspore as ms
import numpy as np
import pytest
import reference_inputs
from mindspore import Parameter, Tensor, mint, nn
from support.problems import Holder, relative_error

import boat_ms as boat

F = mint.nn.functional
REFERENCES = json.loads(Path(__file__).with_name("language.json").read_text())
WIDTH, SIZE = inputs.WIDTH, inputs.WIDTH // inputs.HEADS


class Norm(nn.Cell):
    def __init__(self):
        super().__init__()
        self.gamma = Parameter(mint.ones(WIDTH))

    def construct(self, x):
        return self.gamma * x * mint.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5)


def rotated(x):
    frequencies = 1 / 100 ** (mint.arange(0, SIZE, 2).float() / SIZE)
    angles = mint.outer(mint.arange(x.shape[2]).float(), frequencies).repeat(1, 2)
    first, second = mint.chunk(x, 2, -1)
    return x * angles.cos() + mint.cat([-second, first], -1) * angles.sin()


class Layer(nn.Cell):
    def __init__(self):
        super().__init__()
        self.before, self.after = Norm(), Norm()
        self.q, self.o = (mint.nn.Linear(WIDTH, WIDTH, False) for _ in range(2))
        self.k, self.v = (mint.nn.Linear(WIDTH, SIZE * inputs.GROUPS, False) for _ in range(2))
        self.gate, self.up = (mint.nn.Linear(WIDTH, 2 * WIDTH, False) for _ in range(2))
        self.down = mint.nn.Linear(2 * WIDTH, WIDTH, False)

    def construct(self, x, bias):
        h = self.before(x)
        q, k, v = (
            f(h).view(*x.shape[:2], -1, SIZE).transpose(1, 2) for f in (self.q, self.k, self.v)
        )
        k, v = (
            mint.repeat_interleave(z, inputs.HEADS // inputs.GROUPS, 1) for z in (rotated(k), v)
        )
        scores = mint.einsum("bhqd,bhkd->bhqk", rotated(q), k).mul_(SIZE**-0.5) + bias
        h = mint.matmul(F.dropout(F.softmax(scores, -1), 0.1, self.training), v)
        x += self.o(h.transpose(1, 2).contiguous().view(x.shape))
        h = self.after(x)
        return x + self.down(F.silu(self.gate(h)) * self.up(h))


class Llama(nn.Cell):
    def __init__(self):
        super().__init__()
        self.embedding = mint.nn.Embedding(inputs.WORDS, WIDTH)
        self.layers = nn.CellList([Layer() for _ in range(inputs.LAYERS)])
        self.norm = Norm()

    def construct(self, tokens, attention_mask):
        length, least = tokens.shape[1], float(np.finfo("f").min)
        bias = mint.triu(mint.full((length, length), least), 1).expand((len(tokens), 1, -1, -1))
        bias = bias.clone().masked_fill_(attention_mask[:, None, None] == 0, least)
        x = self.embedding(tokens)
        for layer in self.layers:
            x = layer(x, bias)
        return (F.linear(self.norm(x), self.embedding.weight),)


def next_token_losses(logits, tokens, mask):
    each = F.cross_entropy(logits[:, :-1].transpose(1, 2), tokens[:, 1:], reduction="none")
    return (each * mask[:, 1:]).sum(1) / mask[:, 1:].sum(1)


def class_losses(states, tokens, mask):
    pooled = (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
    return F.cross_entropy(5 * pooled[:, :3], tokens[:, 0] % 3, reduction="none")


def assert_matches(name, model, weights, losses):
    def each(batch, model):
        return losses(model(batch[0], attention_mask=batch[1])[0], *batch)

    def weighted(batch, hyper, model):
        return (hyper.x * each(batch, model)).mean()

    def plain(batch, hyper, model):
        return each(batch, model).mean()

    hyper, reference = Holder(x=np.ones(4)), REFERENCES[name]
    train, val = (inputs.batch(name, role) for role in ("train", "val"))
    stock = nn.SGD(weights, inputs.RATES[name])
    inner = boat.InnerOptimizer(model, weighted, stock, steps=inputs.STEPS)
    outer = boat.OuterOptimizer(hyper, plain, nn.SGD([hyper.x], 1.0), inner)
    (grad,) = outer.hypergradient(train, val)
    assert relative_error(reference["without_hessian"], reference["grad"]) > 0.02
    assert relative_error(grad.asnumpy(), reference["grad"]) < 1e-3
    with boat.supply_kernels():
        predicted = plain([*map(Tensor, val)], hyper, model).item()
    assert predicted == pytest.approx(reference["first_loss"], rel=1e-4)


@pytest.mark.filterwarnings("error::boat_ms.BoatWarning")
def test_a_small_llama():
    model = Llama()
    for name, q in model.parameters_and_names():
        q.set_data(Tensor(reference_inputs.value(name, q.shape), ms.float32))
    assert_matches("llama", model, model.trainable_params(), next_token_losses)


@pytest.mark.slow
@pytest.mark.filterwarnings("error::boat_ms.BoatWarning")
@pytest.mark.parametrize(
    ("name", "kind", "losses"),
    [("bert", "BertModel", class_losses), ("gpt2", "GPT2LMHeadModel", next_token_losses)],
)
def test_a_pretrained_model_from_mindone(name, kind, losses):
    transformers = pytest.importorskip("mindone.transformers")
    model = getattr(transformers, kind).from_pretrained(inputs.HUB[name])
    weights = [q for key, q in model.parameters_and_names() if inputs.trained(key)]
    assert_matches(name, model, weights, losses)
