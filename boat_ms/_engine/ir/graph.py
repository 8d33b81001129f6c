"""Immutable expression graphs.

Equal expressions are the same object. So work is never repeated within a graph, and two traces of
a loss agree exactly when their outputs are identical.
"""

from __future__ import annotations

import hashlib
import math
import sys
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from boat_ms._engine.ir.operators import Operators

Shape = tuple[int, ...]
FLOAT = np.dtype("float32")
INDEX = np.dtype("int32")
BOOL = np.dtype("bool")


@dataclass(frozen=True, eq=False)
class Op:
    """A primitive operation and its rules."""

    name: str
    #: ``build(*args, *params)`` makes the node again, simplifying where it can.
    build: Callable[..., Node] | None = None
    #: ``vjp(node, cotangent, i)`` is the cotangent of argument ``i``. None: piecewise constant.
    vjp: Callable[[Node, Node, int], Node] | None = None
    #: ``batch(node, *args)`` applies the op along a new leading axis. None: ``build`` does.
    batch: Callable[..., Node] | None = None
    #: Whether ``batch`` also takes arguments that lack that axis.
    mixed: bool = False
    #: Arguments that only choose a branch, so carry no derivative.
    switches: tuple[int, ...] = ()
    #: ``expand(*args, *params)`` restates the op in simpler ones, once derivatives are taken.
    expand: Callable[..., Node] | None = None
    #: ``pin(node, args, base)`` is a kinked op on ``args``, held to its branch at ``base``.
    pin: Callable[[Node, Sequence[Node], Sequence[Node]], Node] | None = None


class Node(Operators):
    """The result of an operation. Make one through ``primitives``."""

    __slots__ = ("__weakref__", "args", "dtype", "op", "params", "shape")
    op: Op
    args: tuple[Node, ...]
    params: tuple[Any, ...]
    shape: Shape
    dtype: np.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_float(self) -> bool:
        return self.dtype.kind == "f"

    def _apply(self, name: str, *args: Any) -> Node:
        # The primitives import this module, so they are looked up late.
        result: Node = getattr(sys.modules["boat_ms._engine.ir.primitives"], name)(*args)
        return result

    def __bool__(self) -> bool:
        raise TypeError("A symbolic value has no truth value yet. Choose with `where` instead.")

    def __repr__(self) -> str:
        return f"<{self.op.name} {self.dtype}{list(self.shape)}>"


_NODES: weakref.WeakValueDictionary[Hashable, Node] = weakref.WeakValueDictionary()


def make(
    op: Op, args: Sequence[Node], params: tuple[Any, ...], shape: Sequence[int], dtype: Any
) -> Node:
    """The one node for this expression."""
    shape, dtype = tuple(int(n) for n in shape), np.dtype(dtype)
    # Ids, not nodes: the table must keep nothing alive, and a live node keeps its arguments.
    key = (op, tuple(map(id, args)), params, shape, dtype)
    node = _NODES.get(key)
    if node is None:
        node = _NODES[key] = Node()
        node.op, node.args, node.params = op, tuple(args), params
        node.shape, node.dtype = shape, dtype
    return node


class Literal:
    """A NumPy array that compares by content."""

    __slots__ = ("_key", "value")

    def __init__(self, value: Any) -> None:
        self.value: np.ndarray = np.array(value, order="C")
        digest = hashlib.blake2b(self.value.tobytes(), digest_size=16).digest()
        self._key = (self.value.shape, self.value.dtype, digest)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Literal) and self._key == other._key


INPUT = Op("input")
CONSTANT = Op("constant")


def placeholder(name: Hashable, shape: Sequence[int], dtype: Any = FLOAT) -> Node:
    """An input of a graph."""
    return make(INPUT, (), (name,), shape, dtype)


def ordered(outputs: Iterable[Node]) -> list[Node]:
    """Every node that the outputs need, each after its arguments."""
    order: list[Node] = []
    seen: set[Node] = set()
    stack = [(node, False) for node in reversed(list(outputs))]
    while stack:
        node, ready = stack.pop()
        if ready:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            stack.extend((arg, False) for arg in reversed(node.args) if arg not in seen)
    return order


def inputs_of(outputs: Iterable[Node]) -> set[Node]:
    return {node for node in ordered(outputs) if node.op is INPUT}


def rebuild(node: Node, args: Sequence[Node]) -> Node:
    """The same operation on other arguments of the same shapes."""
    if all(new is old for new, old in zip(args, node.args, strict=True)):
        return node
    if node.op.build is None:
        return make(node.op, args, node.params, node.shape, node.dtype)
    return node.op.build(*args, *node.params)


def rewrite(
    outputs: Sequence[Node],
    given: Mapping[Node, Node],
    rule: Callable[[Node, Sequence[Node]], Node] = rebuild,
) -> tuple[Node, ...]:
    """Replace the ``given`` nodes, and remake every other one by ``rule``."""
    new = dict(given)
    for node in ordered(outputs):
        if node not in new:
            new[node] = rule(node, [new[arg] for arg in node.args])
    return tuple(new[node] for node in outputs)


class Program(NamedTuple):
    """A graph seen as a function."""

    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]

    def __call__(self, *args: Node) -> tuple[Node, ...]:
        return rewrite(self.outputs, dict(zip(self.inputs, args, strict=True)))
