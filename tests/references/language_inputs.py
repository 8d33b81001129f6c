"""The language-model problems that the reference script and the tests share. NumPy only.

Each weighs four training sequences, takes two steps of SGD, and asks for the gradient of a
validation loss in those weights.
"""

import re

import numpy as np

STEPS = 2
RATES = {"llama": 0.5, "bert": 0.05, "gpt2": 0.01}
HUB = {"bert": "sentence-transformers/all-MiniLM-L6-v2", "gpt2": "distilbert/distilgpt2"}
#: The small decoder's vocabulary, width, heads, heads of keys and values, and layers.
WORDS, WIDTH, HEADS, GROUPS, LAYERS = 17, 16, 4, 2, 2


def batch(model, role):
    """Tokens, and which of them are no padding."""
    random = np.random.RandomState(role == "val")
    tokens = random.randint(*((0, WORDS) if model == "llama" else (2000, 6000)), (4, 8))
    return tokens, (np.arange(8) < np.array([[8], [5], [7], [6]])).astype(np.int64)


def trained(name):
    """Whether a pretrained model's parameter moves: those of its first and last layers do."""
    return bool(re.search(r"\.[05]\.", name))
