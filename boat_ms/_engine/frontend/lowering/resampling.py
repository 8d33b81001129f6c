"""Adaptive average pooling and interpolation.

Each is one matrix for each spatial axis. The matrices are measured by running the stock kernel on
indicator images, so every rule for corners, padding and rounding is exactly the device's own.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from boat_ms._engine.frontend.lowering.registry import Call, lowers
from boat_ms._engine.ir import primitives as p
from boat_ms._engine.ir.graph import INDEX, Node

_RANKS = {
    **dict.fromkeys(["ResizeLinear1D", "UpsampleNearest1D"], 1),
    **dict.fromkeys(["AdaptiveAvgPool2D", "UpsampleNearest2D", "ResizeBicubic"], 2),
    **dict.fromkeys(["ResizeBilinearV2", "ResizeNearestNeighbor", "ResizeNearestNeighborV2"], 2),
    **dict.fromkeys(["AdaptiveAvgPool3D", "UpsampleNearest3D", "UpsampleTrilinear3D"], 3),
}


def _measured(call: Call, size: tuple[int, ...], axis: int) -> np.ndarray:
    """``matrix[i, o]``: how input ``i`` enters output ``o``, at the start of the other axes."""
    n = size[axis]
    stripes = np.eye(n, dtype=np.float32).reshape(
        n, 1, *np.where(np.arange(len(size)) == axis, n, 1)
    )
    response = call.rerun(np.broadcast_to(stripes, (n, 1, *size)))
    return np.moveaxis(response[:, 0], axis + 1, 1).reshape(n, response.shape[axis + 2], -1)[..., 0]


def applied(x: Node, matrix: np.ndarray, axis: int) -> Node:
    """``x`` times ``matrix[input, output]`` along an axis."""
    n, m = matrix.shape
    if ((matrix != 0).sum(0) == 1).all() and (matrix.sum(0) == 1).all():
        return p.take(x, p.constant(matrix.argmax(0), INDEX), axis)
    blocks = np.arange(n)[:, None] // max(n // m, 1) == np.arange(m)
    if n % m == 0 and (matrix == blocks * matrix[0, 0]).all():
        split = p.reshape(x, (*x.shape[:axis], m, n // m, *x.shape[axis + 1 :]))
        return p.total(split, axis + 1, keep=False) * float(matrix[0, 0])
    labels = list(range(x.ndim))
    out = [-1 if label == axis else label for label in labels]
    return p.contract(x, p.constant(matrix, x.dtype), labels, [axis, -1], out)


@lowers(*_RANKS)
def _resample(call: Call, x: Node, *_: Any) -> Node:
    rank = _RANKS[call.name]
    if call.shape[:-rank] != x.shape[:-rank] or getattr(call.op, "data_format", 0) in (1, "NHWC"):
        raise NotImplementedError
    size = x.shape[-rank:]
    matrices = [_measured(call, size, axis) for axis in range(rank)]
    # Every measurement includes the other axes' weight at their first output.
    corner = matrices[0][:, 0].sum()
    if not corner > 0:
        raise NotImplementedError
    for axis, matrix in enumerate(matrices):
        x = applied(x, matrix / corner if axis else matrix, x.ndim - rank + axis)
    return x
