"""Tracks how each value lies in memory, so that data moves only when a kernel needs it to.

Reshapes, transposes and broadcasts only change a view's strides. A channels-last convolution can
therefore feed BatchNorm and ReLU, written channels-first, with no copy between them.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from mindspore import Tensor

from boat_ms._engine.ir.graph import Shape
from boat_ms._mindspore import compiler


@dataclass(eq=False)
class Buffer:
    """Dense memory, with the variable that holds it in each shape it has been given."""

    dtype: np.dtype
    names: dict[Shape, str] = field(default_factory=dict)
    #: The content of a constant, which is rearranged on the host for free.
    value: np.ndarray | None = None
    #: Whether something else owns the memory, so that it must not be handed out as a result.
    borrowed: bool = False


class View(NamedTuple):
    """A value that covers all of a buffer. Axes that repeat, or have size one, have stride 0."""

    buffer: Buffer
    shape: Shape
    strides: Shape

    @property
    def order(self) -> list[int]:
        """The stored axes, outermost first."""
        return sorted((a for a, s in enumerate(self.strides) if s), key=lambda a: -self.strides[a])

    @property
    def stored(self) -> int:
        return self.extent(self.order)

    def extent(self, axes: Sequence[int]) -> int:
        return math.prod(self.shape[axis] for axis in axes)


def dense(buffer: Buffer, shape: Shape, order: Sequence[int] | None = None) -> View:
    """A view that stores the axes in ``order`` and repeats along the others."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(range(len(shape)) if order is None else order):
        if shape[axis] != 1:
            strides[axis], step = step, step * shape[axis]
    return View(buffer, shape, tuple(strides))


def reshaped(view: View, shape: Shape) -> View | None:
    """The view in another shape, or None if that takes a copy."""
    runs: list[list[int]] = []  # [size, stride] of each stretch that memory walks evenly
    for n, stride in zip(view.shape, view.strides, strict=True):
        if n != 1 and runs and runs[-1][1] == n * stride:
            runs[-1] = [runs[-1][0] * n, stride]
        elif n != 1:
            runs.append([n, stride])
    strides = []
    for n in shape:
        if n == 1:
            strides.append(0)
            continue
        if runs[0][0] % n:
            return None
        runs[0][0] //= n
        strides.append(runs[0][0] * runs[0][1])
        if runs[0][0] == 1:
            runs.pop(0)
    return View(view.buffer, shape, tuple(strides))


def runs_of(axes: Sequence[int], kind: Any) -> list[list[int]]:
    """Neighbouring axes of the same ``kind(axis)``, which a kernel can treat as one."""
    return [list(group) for _, group in itertools.groupby(axes, kind)]


class Names(tuple[str, ...]):
    """Several variables as one argument."""

    def __str__(self) -> str:
        return f"({''.join(f'{name}, ' for name in self)})"


class Instruction(NamedTuple):
    """``result = function(*args)``, or item ``pick`` of that. Strings in ``args`` are names."""

    result: str
    function: str
    args: tuple[Any, ...]
    pick: int | None

    def __str__(self) -> str:
        item = "" if self.pick is None else f"[{self.pick}]"
        return f"{self.result} = {self.function}({', '.join(map(str, self.args))}){item}"


class Writer:
    """Collects the kernel calls of one function, and the objects that they name."""

    def __init__(self, device: str) -> None:
        self.device = device
        self.instructions: list[Instruction] = []
        self.objects: dict[str, Any] = {}
        #: By name: each variable's shape and type, and each primitive's kind and attributes.
        self.kinds: dict[str, tuple[Shape, np.dtype]] = {}
        self.kernels: dict[str, tuple[str, tuple[Any, ...]]] = {}
        self._known: dict[Hashable, Any] = {}

    def refer(self, key: Hashable, make: Any) -> str:
        """The name of a global object, made on first use."""
        if key not in self._known:
            self._known[key] = name = f"g{len(self.objects)}"
            self.objects[name] = make()
        return str(self._known[key])

    def primitive(self, kind: str, *attributes: Any) -> str:
        name = self.refer((kind, attributes), lambda: compiler.primitive(kind, *attributes))
        self.kernels[name] = kind, attributes
        return name

    def argument(self, name: str, shape: Shape, dtype: np.dtype) -> Buffer:
        self.kinds[name] = (shape, dtype)
        return Buffer(dtype, {shape: name}, borrowed=True)

    def call(
        self,
        function: str,
        args: Sequence[Any],
        shape: Shape,
        dtype: np.dtype,
        pick: int | None = None,
    ) -> Buffer:
        key = ("call", function, tuple(args), pick)
        if key not in self._known:
            name = f"v{len(self.instructions)}"
            self.instructions.append(Instruction(name, function, tuple(args), pick))
            self.kinds[name] = (shape, dtype)
            self._known[key] = Buffer(dtype, {shape: name})
        buffer: Buffer = self._known[key]
        return buffer

    def variables(self, instruction: Instruction) -> list[str]:
        """The Tensors that an instruction reads."""
        names = (n for a in instruction.args for n in (a if isinstance(a, Names) else [a]))
        return [name for name in names if isinstance(name, str) and name in self.kinds]

    def _constant(self, key: Hashable, value: np.ndarray) -> str:
        name = self.refer(key, lambda: Tensor(value.copy()))
        self.kinds[name] = (value.shape, value.dtype)
        return name

    def filled(self, shape: Shape, value: float, dtype: np.dtype) -> str:
        return self._constant((shape, value, dtype), np.full(shape, value, dtype))

    def name(self, buffer: Buffer, shape: Shape) -> str:
        """A variable that holds the buffer in this shape."""
        if shape not in buffer.names:
            if buffer.value is not None:
                name = self._constant((buffer, shape), buffer.value.reshape(shape))
            else:
                args = [next(iter(buffer.names.values())), shape]
                name = self.call(self.primitive("Reshape"), args, shape, buffer.dtype).names[shape]
            buffer.names[shape] = name
        return buffer.names[shape]

    def arranged(self, view: View, order: Sequence[int]) -> View:
        """The same value with its stored axes in ``order``."""
        present, wanted = view.order, [axis for axis in order if view.strides[axis]]
        if present == wanted:
            return view
        blocks = runs_of(present, lambda axis: wanted.index(axis) - present.index(axis))
        moves = tuple(sorted(range(len(blocks)), key=lambda b: wanted.index(blocks[b][0])))
        shape = tuple(view.extent(block) for block in blocks)
        source = view.buffer
        if source.value is not None:
            buffer = Buffer(source.dtype, value=source.value.reshape(shape).transpose(moves))
        else:
            args = [self.name(source, shape), moves]
            moved = tuple(shape[b] for b in moves)
            buffer = self.call(self.primitive("Transpose"), args, moved, source.dtype)
            buffer.borrowed |= source.borrowed  # run eagerly, it gives a view
        return dense(buffer, view.shape, wanted)

    def solid(self, view: View, order: Sequence[int] | None = None) -> View:
        """The same value with all of the axes in ``order`` stored, in that order."""
        axes = [
            a for a in (range(len(view.shape)) if order is None else order) if view.shape[a] > 1
        ]
        view = self.arranged(view, axes)
        if view.order == axes:
            return view
        blocks = runs_of(axes, lambda axis: view.strides[axis] == 0)
        large = tuple(view.extent(block) for block in blocks)
        small = tuple(view.extent(block) if view.strides[block[0]] else 1 for block in blocks)
        source = view.buffer
        if source.value is not None and math.prod(large) <= 1 << 16:
            buffer = Buffer(source.dtype, value=np.broadcast_to(source.value.reshape(small), large))
        else:
            spread = self.primitive("BroadcastTo", large)
            buffer = self.call(spread, [self.name(source, small)], large, source.dtype)
            buffer.borrowed = True  # run eagerly, it gives a view
        return dense(buffer, view.shape, axes)

    def grouped(self, view: View, *groups: Sequence[int]) -> str:
        """A variable that holds the value with one dimension for each group of axes."""
        view = self.solid(view, [axis for group in groups for axis in group])
        return self.name(view.buffer, tuple(view.extent(group) for group in groups))

    def plain(self, view: View) -> str:
        """A variable that holds the value in its own shape."""
        return self.name(self.solid(view).buffer, view.shape)
