"""A level's parameters, seen as one flat vector."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import mindspore as ms
from mindspore import Parameter, Tensor

from boat_ms._engine.ir import primitives as p
from boat_ms._engine.ir.graph import FLOAT, Node, Shape
from boat_ms._engine.transforms import lazy
from boat_ms._engine.transforms.lazy import Array, Lazy
from boat_ms._mindspore import capture, storage
from boat_ms.errors import BoatTypeError


def join(*parts: Node) -> Node:
    return p.concat([p.reshape(part, (-1,)) for part in parts] or [p.full((0,), 0)])


def cut(flat: Node, *, shapes: Sequence[Shape]) -> list[Node]:
    pieces = p.split(flat, [math.prod(shape) for shape in shapes])
    return [p.reshape(piece, shape) for piece, shape in zip(pieces, shapes, strict=True)]


def _spread(*values: Node, shapes: Sequence[Shape]) -> Node:
    return join(*(p.broadcast(v, shape) for v, shape in zip(values, shapes, strict=True)))


class Space:
    """Converts between parameters and flat vectors. Parameters are told apart by identity."""

    def __init__(self, parameters: Sequence[Parameter]) -> None:
        self.parameters = list(parameters)
        for parameter in self.parameters:
            if parameter.dtype != ms.float32:
                raise BoatTypeError(
                    f"Parameter {parameter.name!r} is {parameter.dtype}. Hypergradients need "
                    "float32: they underflow in half precision, and MindSpore's optimizers reject "
                    "float64. Keep the parameters in float32, and cast inside the model if needed."
                )
            if parameter.has_init:
                parameter.init_data()
            storage.make_contiguous(parameter)
        self.shapes: tuple[Shape, ...] = tuple(tuple(q.shape) for q in self.parameters)
        self.size = sum(math.prod(shape) for shape in self.shapes)
        self._positions = {id(q): i for i, q in enumerate(self.parameters)}
        self._live = [
            Lazy((s, FLOAT), q) for s, q in zip(self.shapes, self.parameters, strict=True)
        ]

    def position(self, parameter: Any) -> int | None:
        """Where a parameter stands in this level, or None."""
        return self._positions.get(id(parameter))

    def arrays(self) -> list[Lazy]:
        """An array for each parameter, which has its value at the time of the next flush."""
        # Generated code would read the memory as it was laid out before.
        for parameter, shape in zip(self.parameters, self.shapes, strict=True):
            if parameter.shape != shape or parameter.dtype != ms.float32:
                raise BoatTypeError(
                    f"Parameter {parameter.name!r} has become {parameter.dtype} {parameter.shape}, "
                    f"and was Float32 {shape}. Change it back, or build the optimizers again."
                )
        return self._live

    def read(self) -> Array:
        """The parameters as one vector."""
        return self.join(self.arrays())

    def frozen(self) -> tuple[bool, ...]:
        return tuple([not trainable for trainable in map(capture.TRAINABLE, self.parameters)])

    def join(self, parts: Sequence[Any]) -> Array:
        """One vector from an array or Tensor for each parameter."""
        flat: Array = lazy.apply(join, *parts)
        return flat

    def split(self, flat: Array) -> list[Array]:
        """An array for each parameter."""
        return list(lazy.apply(cut, flat, shapes=self.shapes))

    def spread(self, values: Sequence[Any]) -> Array:
        """One vector from a number, or anything that broadcasts, for each parameter."""
        flat: Array = lazy.apply(_spread, *values, shapes=self.shapes)
        return flat

    def tensors(self, flat: Array) -> list[Tensor]:
        """A Tensor for each parameter."""
        return [part.tensor() for part in self.split(flat)]

    def write(self, tensors: Sequence[Tensor]) -> None:
        """Copy values into the parameters."""
        lazy.flush()  # pending work must still see the old values
        for parameter, tensor in zip(self.parameters, tensors, strict=True):
            storage.write(parameter, tensor)

    @contextlib.contextmanager
    def holding(self, tensors: Sequence[Tensor]) -> Iterator[None]:
        """Lend the parameters these values."""
        before = [parameter * 1 for parameter in self.parameters]
        try:
            for parameter, tensor in zip(self.parameters, tensors, strict=True):
                storage.write(parameter, tensor)
            yield
        finally:
            for parameter, tensor in zip(self.parameters, before, strict=True):
                storage.write(parameter, tensor)
