"""Writes the float64 hypergradients that test_language_models.py compares with.

It needs PyTorch, and for the pretrained models ``transformers``. Run it as
``python tests/references/make_language_references.py [llama] [bert] [gpt2]``.
"""

import json
import sys
from pathlib import Path

import language_inputs as inputs
import reference_inputs
import torch
from torch.nn import functional as F


def next_token_losses(logits, tokens, mask):
    each = F.cross_entropy(logits[:, :-1].transpose(1, 2), tokens[:, 1:], reduction="none")
    return (each * mask[:, 1:]).sum(1) / mask[:, 1:].sum(1)


def llama():
    width, size = inputs.WIDTH, inputs.WIDTH // inputs.HEADS
    shapes = {"embedding.weight": (inputs.WORDS, width), "norm.gamma": (width,)}
    rows = {"q": width, "k": size * inputs.GROUPS, "v": size * inputs.GROUPS, "o": width}
    for i in range(inputs.LAYERS):
        shapes |= {f"layers.{i}.{n}.weight": (m, width) for n, m in rows.items()}
        shapes |= {f"layers.{i}.{n}.weight": (2 * width, width) for n in ("gate", "up")}
        shapes |= {f"layers.{i}.down.weight": (width, 2 * width)}
        shapes |= {f"layers.{i}.{n}.gamma": (width,) for n in ("before", "after")}

    def rotated(x):
        angles = torch.outer(torch.arange(8.0), 100 ** (-torch.arange(0, size, 2) / size))
        z = torch.complex(*x.chunk(2, -1)) * torch.polar(torch.ones(()), angles)
        return torch.cat([z.real, z.imag], -1)

    def losses(w, tokens, mask):
        x = w["embedding.weight"][tokens]
        visible = torch.ones(8, 8).tril().bool() & mask.bool()[:, None, None]
        for i in range(inputs.LAYERS):
            own = {name.split(".")[2]: w[name] for name in w if name.startswith(f"layers.{i}")}
            h = F.rms_norm(x, (width,), own["before"], 1e-5)
            q, k, v = (F.linear(h, own[n]).view(4, 8, -1, size).transpose(1, 2) for n in "qkv")
            with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
                h = F.scaled_dot_product_attention(
                    rotated(q), rotated(k), v, visible, enable_gqa=True
                )
            x = x + F.linear(h.transpose(1, 2).flatten(2), own["o"])
            h = F.rms_norm(x, (width,), own["after"], 1e-5)
            x = x + F.linear(F.silu(F.linear(h, own["gate"])) * F.linear(h, own["up"]), own["down"])
        logits = F.linear(F.rms_norm(x, (width,), w["norm.gamma"], 1e-5), w["embedding.weight"])
        return next_token_losses(logits, tokens, mask)

    values = {name: reference_inputs.value(name, shape) for name, shape in shapes.items()}
    return {name: torch.tensor(v).double().requires_grad_() for name, v in values.items()}, losses


def pretrained(name, kind, losses):
    import transformers

    model = getattr(transformers, kind).from_pretrained(
        inputs.HUB[name], attn_implementation="eager"
    )
    model = model.double().eval().requires_grad_(False)
    weights = {
        n: q.clone().requires_grad_() for n, q in model.named_parameters() if inputs.trained(n)
    }

    def run(w, tokens, mask):
        out = torch.func.functional_call(model, w, (tokens,), {"attention_mask": mask})
        return losses(out[0], tokens, mask)

    return weights, run


def bert():
    def losses(states, tokens, mask):
        pooled = (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        return F.cross_entropy(5 * pooled[:, :3], tokens[:, 0] % 3, reduction="none")

    return pretrained("bert", "BertModel", losses)


def gpt2():
    return pretrained("gpt2", "GPT2LMHeadModel", next_token_losses)


def hypergradient(name, second_order):
    w, losses = globals()[name]()
    train, val = ([torch.tensor(a) for a in inputs.batch(name, role)] for role in ("train", "val"))
    first_loss = losses(w, *val).mean().item()
    x = torch.ones(4, requires_grad=True)
    for _ in range(inputs.STEPS):
        at = w if second_order else {n: q.detach().requires_grad_() for n, q in w.items()}
        slopes = torch.autograd.grad(
            (x * losses(at, *train)).mean(), [*at.values()], create_graph=True
        )
        w = {n: q - inputs.RATES[name] * g for (n, q), g in zip(w.items(), slopes, strict=True)}
    return first_loss, torch.autograd.grad(losses(w, *val).mean(), x)[0].tolist()


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.set_default_dtype(torch.float64)
    path = Path(__file__).with_name("language.json")
    found = json.loads(path.read_text()) if path.exists() else {}
    for name in sys.argv[1:] or inputs.RATES:
        loss, grad = hypergradient(name, True)
        found[name] = {
            "first_loss": loss,
            "grad": grad,
            "without_hessian": hypergradient(name, False)[1],
        }
    path.write_text(json.dumps(found, indent=1) + "\n")
