"""Arithmetic on a list of Tensors that stands for one vector."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

from mindspore import Tensor, ops

from boat_ms.errors import BoatValueError
from boat_ms.utils._checks import matching, tensor_list

__all__ = ["cat_list_to_tensor", "list_tensor_matmul", "list_tensor_norm"]


# ms.jit compiles this source. Its parser cannot take the full checks, so `constexpr` hides them.
_tensor_list, _matching = ops.constexpr(tensor_list), ops.constexpr(matching)


def _tensors(values: Any, name: str) -> list[Tensor]:
    if isinstance(values, (list, tuple)):
        tensors = [x for x in values if isinstance(x, Tensor)]
        if len(tensors) == len(values):
            return tensors
    return _tensor_list(values, name)


def _alike(values: Any, targets: list[Tensor]) -> list[Tensor]:
    if isinstance(values, (list, tuple)) and _shapes(values) == _shapes(targets):
        return list(values)
    return _matching(values, "list2", targets, "Tensor", allow_none=False)


def _shapes(values: Any) -> list[Any]:
    return [x.shape if isinstance(x, Tensor) else None for x in values]


@ops.constexpr
def _refuse_order(p: Any) -> None:
    raise BoatValueError(f"p must be a number above 0, not {p!r}.")


def cat_list_to_tensor(list_tx: Iterable[Tensor]) -> Tensor:
    """All entries of the Tensors, in order, as one vector."""
    parts = [tensor.reshape(-1) for tensor in _tensors(list_tx, "list_tx")]
    return ops.cat(parts) if parts else ops.zeros(0)


def list_tensor_matmul(list1: Iterable[Tensor], list2: Iterable[Tensor]) -> Tensor:
    """The inner product of two lists of Tensors with equal shapes.

    Raises:
        BoatValueError: If the counts or the shapes differ.
    """
    first = _tensors(list1, "list1")
    second = _alike(list2, first)
    return (cat_list_to_tensor(first) * cat_list_to_tensor(second)).sum()


def list_tensor_norm(list_tensor: Iterable[Tensor], p: float = 2) -> Tensor:
    """The p-norm of all entries together, which is not the sum of each Tensor's norm.

    Example:
        >>> import mindspore as ms
        >>> from boat_ms.utils import list_tensor_norm
        >>> float(list_tensor_norm([ms.Tensor([3.0]), ms.Tensor([[-4.0]])]))
        5.0
    """
    if not isinstance(p, (int, float)) or not p > 0:
        _refuse_order(p)
    sizes = cat_list_to_tensor(_tensors(list_tensor, "list_tensor")).abs()
    return sizes.max() if p == math.inf and sizes.size else (sizes**p).sum() ** (1 / p)
