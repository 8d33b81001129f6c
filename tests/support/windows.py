"""Random convolutions and poolings, each with its transposes."""

import numpy as np

from boat_ms._engine.ir import autodiff
from boat_ms._engine.ir import primitives as p
from boat_ms._engine.ir.graph import placeholder


def window_case(seed, large=False, dtype=np.float32):
    """Inputs, outputs, and values for the inputs."""
    random = np.random.default_rng(seed)
    rank = 2 if large else random.integers(1, 4)
    kernel, stride, dilation = (random.integers(1, most, rank) for most in (4, 3, 3))
    span = (kernel - 1) * dilation + 1
    size = span + random.integers(0, 4, rank) + 150 * large
    before, after = random.integers(0, kernel, (2, rank))
    out = (size + before + after - span) // stride + 1
    window = p.Window.of(size, out, kernel, stride, dilation, before)
    groups, (c, o) = random.integers(1, 4), random.integers(1, 4, 2) if seed % 3 else (1, 1)
    x, w = (
        placeholder("x", (2, groups * c, *size), dtype),
        placeholder("w", (groups * o, c, *kernel), dtype),
    )
    results = [p.convolve(x, w, window, groups), p.sum_pool(x, window)]
    if (window.table() >= 0).any(1).all():
        results += p.max_pool(x, window)
    slopes = [autodiff.gradient(p.sin(y / 4), [x, w]) for y in results if y.is_float]
    values = [random.standard_normal(node.shape, "f") for node in (x, w)]
    if seed % 2:  # ties
        values[0] = np.floor(values[0])
    return [x, w], [*results, *(part for pair in slopes for part in pair)], values
