"""Takes a batch apart into the tensors that a graph reads and the structure that it fixes."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor, ops

from boat_ms._mindspore import storage
from boat_ms._support import tree

_PLAIN = (int, str, bytes, type(None), np.integer, np.bool_)


class _Identity:
    """Stands in a cache key for an object whose content we cannot see."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value


def is_data(value: Any) -> bool:
    """Whether a value in a batch is an input of the graph. Python floats are."""
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "biuf"
    # A Parameter keeps its identity, and with it its gradient.
    return isinstance(value, Tensor | float | np.floating) and not isinstance(value, Parameter)


def to_host(value: Any) -> np.ndarray:
    """A copy of host data as a dense array; numbers and float64 become float32."""
    host = np.asarray(value)
    narrow = isinstance(value, int) or (host.dtype.kind, host.itemsize) == ("f", 8)
    return np.array(host, np.float32 if narrow else host.dtype.newbyteorder("="), order="C")


def to_tensor(value: Any) -> Tensor:
    return Tensor.from_numpy(to_host(value))


def copied(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Tensors with memory of their own, none of which is another field or a captured Tensor."""
    return [ops.deepcopy(tensor) if tensor.size else Tensor(tensor) for tensor in tensors]


def map_data(function: Callable[[Any], Any], batch: Any) -> Any:
    """The batch with ``function`` applied to each piece of data, in a fixed order."""
    return tree.map(lambda value: function(value) if is_data(value) else value, batch)


def owned(batch: Any) -> Any:
    """The batch with copies of its data."""
    return map_data(lambda x: copied([x])[0] if isinstance(x, Tensor) else copy.copy(x), batch)


class FlatBatch(NamedTuple):
    """A batch taken apart."""

    batch: Any
    #: What a trace of it fixes: nesting, shapes, types and plain values.
    signature: tuple[Any, ...]
    data: Sequence[Any]

    def rebuilt(self, tensors: Sequence[Tensor]) -> Any:
        """The batch with these in place of its data."""
        supply: Iterator[Tensor] = iter(tensors)
        return map_data(lambda _: next(supply), self.batch)

    def tensors(self) -> list[Tensor]:
        return [x if isinstance(x, Tensor) else to_tensor(x) for x in self.data]

    def owned(self) -> FlatBatch:
        """A copy, which stays as it is when a loader refills its buffers."""
        return take_apart(owned(self.batch))

    def objects(self) -> list[Any]:
        """What else the batch holds: objects that may change while their identity does not."""
        return [field[-1].value for field in self.signature if isinstance(field[-1], _Identity)]


def take_apart(batch: Any) -> FlatBatch:
    fields: list[Any] = []
    data: list[Any] = []
    for path, value, is_leaf in tree.walk(batch):
        if not is_leaf:
            fields.append((path, type(value)))
        elif is_data(value):
            kind = (value.shape, value.dtype) if hasattr(value, "dtype") else ()
            fields.append((path, isinstance(value, Tensor), *kind))
            data.append(value)
        else:
            fields.append(
                (path, type(value), value if isinstance(value, _PLAIN) else _Identity(value))
            )
    return FlatBatch(batch, tuple(fields), data)


def differing_field(old: tuple[Any, ...], new: tuple[Any, ...]) -> str:
    """The first place where two signatures differ, as a user would write it."""
    path = next((b[0] for a, b in zip(old, new, strict=False) if a != b), ())
    return "batch" + "".join(f"[{key!r}]" for key in path)


class Stack(NamedTuple):
    """The batches of several tasks that share a signature."""

    first: FlatBatch
    #: Each piece of data, with a leading task axis.
    tensors: list[Tensor]
    count: int  # type: ignore[assignment]


def stack(tasks: Sequence[FlatBatch]) -> Stack:
    def stacked(column: Sequence[Any]) -> Tensor:
        if not isinstance(column[0], Tensor):
            return to_tensor(column)
        if ms.get_context("device_target") == "CPU" and column[0].dtype != ms.bfloat16:
            # MindSpore's kernel is set up anew for each call, which takes far longer.
            return Tensor.from_numpy(np.stack([storage.view(x) for x in column]))
        return ops.stack(column)

    columns = zip(*(task.data for task in tasks), strict=True)
    return Stack(tasks[0], [stacked(column) for column in columns], len(tasks))


class _Row(Sequence[Tensor]):
    """The first task's data, cut out only when a trace asks for it."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors = tensors

    def __len__(self) -> int:
        return len(self._tensors)

    def __getitem__(self, index: Any) -> Any:
        return self._tensors[index][0]


def unstacked(whole: FlatBatch) -> Stack:
    """A batch whose data all have a leading task axis, as a stack."""
    tensors = whole.tensors()
    # Only fields of data have a shape; it is their third entry.
    signature = tuple(
        (*f[:2], f[2][1:], *f[3:]) if isinstance(f[1], bool) else f for f in whole.signature
    )
    return Stack(FlatBatch(whole.batch, signature, _Row(tensors)), tensors, tensors[0].shape[0])
