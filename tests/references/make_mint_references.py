"""Writes what float64 PyTorch gives for each of mint_cases.py. It needs PyTorch.

Run it as ``python tests/references/make_mint_references.py``.
"""

import gzip
import json
from pathlib import Path

import mint_cases as cases
import torch
from torch.nn import functional as F


def attention(q, k, scale, mask=None):
    return F.scaled_dot_product_attention(q, k, k * k, mask, scale=scale, enable_gqa=True)


def rotated(x, interleaved):
    a, b = (x[..., ::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
    turned = torch.stack([-b, a], -1 if interleaved else -2).flatten(-2)
    return x * x.cos() + turned * x.sin()


def recurrent(x, state, numbers):
    lstm = isinstance(state, tuple)
    w = numbers.reshape(-1, 8)[: 8 if lstm else 6]
    weights, state = (
        [w[:, :4], w[:, 4:6], w[:, 6], w[:, 7]],
        [h[None] for h in state] if lstm else state[None],
    )
    return (torch.lstm if lstm else torch.gru)(x, state, weights, True, 1, 0.0, True, False, False)[
        0
    ]


def evaluated(expression, kind, step=0.0):
    """The results, and the gradient of the loss, this far along the direction."""
    given = {name: torch.tensor(array) for name, array in cases.arrays(kind).items()}
    floats = [name for name, x in given.items() if x.is_floating_point()]
    for name in floats:
        along = torch.tensor(cases.direction(name, given[name].shape)).double()
        given[name] = (given[name].double() + step * along).requires_grad_()
    scope = {
        "mint": torch,
        "F": F,
        "attention": attention,
        "rotated": rotated,
        "recurrent": recurrent,
    }
    results = eval(expression, scope | given)
    results = [results] if isinstance(results, torch.Tensor) else list(results)
    z = torch.cat([x.double().ravel() for x in results])
    z = z * torch.tensor(cases.weights(len(z)))
    loss = (z + z * z / 4).sum()
    inputs = [given[name] for name in floats]
    loss = loss + 0 * given["u"].sum()  # so that a piecewise constant one has a gradient
    slopes = torch.autograd.grad(loss, inputs, materialize_grads=True)
    return [x.detach().numpy() for x in results], [g.numpy() for g in slopes]


def short(array):
    return [float(f"{value:.6g}") for value in array]


def reference(expression):
    found = {}
    for kind in cases.KINDS:
        try:
            results, slopes = evaluated(expression, kind)
        except RuntimeError:
            assert kind in ("masked", "nan"), expression
            continue
        found["types"] = [[x.dtype.kind, *x.shape] for x in results]
        found[kind] = [short(cases.sample(x)) for x in results]
        if kind in ("ordinary", "ties"):
            found[f"{kind} gradient"] = short(cases.sketch(slopes))
    # Differences, since PyTorch lacks some of these second derivatives.
    high, low = (evaluated(expression, "ordinary", step)[1] for step in (1e-7, -1e-7))
    found["product"] = short(cases.sketch([(a - b) / 2e-7 for a, b in zip(high, low, strict=True)]))
    return found


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.set_default_dtype(torch.float64)
    text = json.dumps({case: reference(theirs) for case, theirs in cases.CASES.items()})
    Path(__file__).with_name("mint.json.gz").write_bytes(gzip.compress(text.encode(), mtime=0))
