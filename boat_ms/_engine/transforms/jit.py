"""Functions of pytrees of arrays: traced once for each signature, then run as one call."""

from __future__ import annotations

import functools
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

from boat_ms._engine.ir.graph import Node, Program, placeholder
from boat_ms._engine.transforms import lazy
from boat_ms._engine.transforms.launch import Launcher, launcher
from boat_ms._engine.transforms.lazy import Lazy
from boat_ms._support import tree

_MOST_SIGNATURES = 64


def _flatten(value: Any, arrays: list[Lazy], signature: list[Any]) -> None:
    """Every leaf that is not an array is static, so is a part of the signature."""
    signature.append(type(value))
    if (children := tree.children(value)) is None:
        signature.append(value)
        return
    for key, child in children:
        if type(child) is Lazy:
            arrays.append(child)
            signature += key, child.kind, child.tasks
        else:
            signature.append(key)
            _flatten(child, arrays, signature)
    signature.append(...)


class Jit:
    """``function(*args)`` for pytrees with lazy arrays in them, giving such a pytree.

    The function must be pure, and cannot read an array's value. It runs compiled or interpreted,
    as the session does.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._traced: OrderedDict[Hashable, _Traced] = OrderedDict()

    def __call__(self, *args: Any) -> Any:
        arrays: list[Lazy] = []
        parts: list[Hashable] = []
        _flatten(args, arrays, parts)
        if (traced := self._traced.get(signature := tuple(parts))) is None:
            traced = self._traced[signature] = _Traced(self._function, args, arrays)
            if len(self._traced) > _MOST_SIGNATURES:
                self._traced.popitem(last=False)
        return traced.run(arrays)


class _Traced:
    def __init__(self, function: Callable[..., Any], args: Any, arrays: list[Lazy]) -> None:
        inputs = tuple(placeholder(("leaf", i), *array.kind) for i, array in enumerate(arrays))
        with lazy.tracing():
            result = function(*tree.unflatten(args, inputs, Lazy))
        self._program = Program(inputs, tuple(tree.leaves(result, Node)))
        self._build = tree.builder(result, Node)
        self._kinds = [node.kind for node in self._program.outputs]
        self._tasks = tuple(array.tasks for array in arrays)
        self._launchers: dict[bool, Launcher] = {}

    def run(self, arrays: list[Lazy]) -> Any:
        if (compiled := lazy.is_compiling()) not in self._launchers:
            self._launchers[compiled] = launcher(self._program, self._tasks, compiled)
        results = list(map(Lazy, self._kinds))
        lazy.launch(self._launchers[compiled], arrays, results)
        return self._build(iter(results))


@dataclass(frozen=True)
class _Skeleton:
    """Arguments without their arrays."""

    signature: Hashable
    args: Any = field(compare=False)


class _Hole:
    """Marks the place of an array in a skeleton."""


def _on_leaves(*nodes: Node, call: Callable[..., Any], skeleton: _Skeleton) -> Any:
    return call(*tree.unflatten(skeleton.args, nodes, _Hole))


def staged(function: Callable[..., Any]) -> Callable[..., Any]:
    """Record a pure function of pytrees, which gives an array or a tuple, as one lazy operation."""

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        if lazy.is_tracing():
            return function(*args)
        arrays: list[Lazy] = []
        signature: list[Hashable] = []
        _flatten(args, arrays, signature)
        skeleton = _Skeleton(tuple(signature), tree.map(lambda _: _Hole(), args, Lazy))
        return lazy.apply(_on_leaves, *arrays, call=function, skeleton=skeleton)

    return call
