"""The sizes, the weights and the data, which both implementations share."""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

LAYERS, WIDTH, HEADS, WORDS, POSITIONS = 6, 768, 12, 50257, 1024
BATCH, LENGTH, RANK = 4, 64, 8
RATES = {"SGD": 0.01, "AdamW": 1e-4}
#: With AdamW's usual epsilon, its first step hardly depends on the samples' weights.
EPSILON, DECAY, OUTER_RATE = 1e-4, 0.01, 0.01


class Case(NamedTuple):
    lora: bool
    optimizer: str
    #: The type in which frozen weights are stored. Arithmetic is in float32.
    frozen: str = "float32"


CASES = {
    "lora": Case(True, "SGD"),
    "lora-adamw": Case(True, "AdamW"),
    "lora-bfloat16": Case(True, "SGD", "bfloat16"),
    "lora-float16": Case(True, "SGD", "float16"),
    "all": Case(False, "SGD"),
    "all-adamw": Case(False, "AdamW"),
}


def weights(case: Case) -> Iterator[tuple[str, np.ndarray, bool]]:
    """Each parameter's name, its values, and whether it trains. They are made one at a time."""
    shapes = {"words": (WORDS, WIDTH), "positions": (POSITIONS, WIDTH)}
    shapes |= {"norm.scale": (WIDTH,), "norm.bias": (WIDTH,)}
    dense = {"qkv": (1, 3), "merge": (1, 1), "widen": (1, 4), "narrow": (4, 1)}
    for i in range(LAYERS):
        for name, (a, b) in dense.items():
            shapes |= {
                f"{i}.{name}.weight": (a * WIDTH, b * WIDTH),
                f"{i}.{name}.bias": (b * WIDTH,),
            }
        shapes |= {f"{i}.norm{k}.{part}": (WIDTH,) for k in (1, 2) for part in ("scale", "bias")}
        if case.lora:
            shapes |= {f"{i}.down.lora": (WIDTH, RANK), f"{i}.up.lora": (RANK, 3 * WIDTH)}
    for name, shape in shapes.items():
        values = np.random.default_rng(zlib.crc32(name.encode())).random(shape, np.float32)
        values *= 0.07
        values += name.endswith("scale") - 0.035
        yield name, values, name.endswith("lora") or not case.lora


def batches() -> list[tuple[np.ndarray, np.ndarray]]:
    """Tokens and the next ones, for training and for validation."""
    # Zipf's law, by hand: `zipf` draws differently in NumPy 1 and 2, and the peers have the latter.
    texts = np.int32(WORDS ** np.random.default_rng(0).random((2, BATCH, LENGTH + 1)))
    return [(tokens[:, :-1].copy(), tokens[:, 1:].copy()) for tokens in texts]
