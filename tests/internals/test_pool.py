"""Trimming MindSpore's memory pool."""

import numpy as np
from mindspore import Tensor

from boat_ms._mindspore import pool


def test_trimming_leaves_the_tensors_between_idle_pieces_as_they_are(monkeypatch):
    sizes = np.random.default_rng(0).integers(1, 3 << 20, 12)
    tensors = [Tensor(np.full(size, i, "f")) + 1 for i, size in enumerate(sizes)]
    kept = tensors[::2]
    del tensors
    monkeypatch.setattr(pool, "_settled", -(1 << 40))
    pool.trim()
    assert pool._settled > 0
    for i, tensor in enumerate(kept):
        assert (tensor.asnumpy() == 2 * i + 1).all()
        assert ((tensor * 2).asnumpy() == 4 * i + 2).all()
