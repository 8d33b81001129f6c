"""Sparse Tensors: their parts stay traceable, and CSR products need no kernel of their own."""

from __future__ import annotations

import functools
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import COOTensor, CSRTensor, Tensor, ops

from boat_ms._engine.frontend.sandbox import Original, Sandbox, substitutes
from boat_ms._mindspore import layers
from boat_ms.errors import BoatValueError

_PARTS = {COOTensor: ("indices", "values"), CSRTensor: ("indptr", "indices", "values")}


def _remember(
    names: tuple[str, ...], box: Sandbox, original: Original, new: Any, *args: Any, **kwargs: Any
) -> None:
    original(new, *args, **kwargs)
    box.sparse[id(new)] = (new, dict(zip(names, args, strict=False)) | kwargs)


def _recall(name: str, box: Sandbox, original: Original, matrix: Any) -> Any:
    """The stock property makes a copy, which has lost its link to the parameters."""
    part = box.sparse.get(id(matrix), (matrix, {}))[1].get(name)
    return part if isinstance(part, Tensor) else original(matrix)


for _kind, _names in _PARTS.items():
    substitutes(_kind, method="__init__")(functools.partial(_remember, _names))
    for _name in _names:
        substitutes(_kind, method=_name)(functools.partial(_recall, _name))


def _rows(pointers: Tensor, count: int) -> Tensor:
    """The row of each stored value: how many rows have ended at or before it."""
    ones = Tensor(np.ones(pointers.shape[0] - 1, np.float32))
    ends = ops.unsorted_segment_sum(ones, pointers[1:], count + 1)
    return ops.cumsum(ends, 0)[:count].astype(ms.int32)


@substitutes(layers.CSRMM, layers.CSRMV, missing=True)
def _product(box: Sandbox, original: Original, op: Any, *args: Any) -> Tensor:
    pointers, columns, values, shape, dense = args
    if dense.ndim != 2 or dense.shape[0] != shape[1]:
        raise BoatValueError(f"A CSRTensor of shape {shape} cannot multiply shape {dense.shape}.")
    terms = ops.gather(dense, columns, 0) * values.reshape(-1, 1)
    return ops.unsorted_segment_sum(terms, _rows(pointers, values.shape[0]), shape[0])


@substitutes(CSRTensor, method="to_dense")
def _to_dense(box: Sandbox, original: Original, matrix: CSRTensor) -> Tensor:
    values, columns = matrix.values, matrix.indices.astype(ms.int32)
    index = ops.stack((_rows(matrix.indptr, values.shape[0]), columns), 1)
    return ops.scatter_nd(index, values, matrix.shape)
