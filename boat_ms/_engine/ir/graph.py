"""Immutable expression graphs.

Nodes are hash-consed: equal expressions are the same object. So work is never repeated within a
graph, and two traces of a function agree exactly when their outputs are identical.
"""

from __future__ import annotations

import hashlib
import math
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from boat_ms._engine.ir.operators import OPERATORS, Operators

Shape = tuple[int, ...]
FLOAT = np.dtype("float32")
INDEX = np.dtype("int32")
BOOL = np.dtype("bool")
BFLOAT = np.dtype(ml_dtypes.bfloat16)
HALVES = (np.dtype("float16"), BFLOAT)


def is_float(dtype: np.dtype) -> bool:
    return dtype.kind == "f" or dtype == BFLOAT  # whose kind is "V"


#: A shape and an element type.
Kind = tuple[Shape, np.dtype]


@dataclass(frozen=True, eq=False)
class Op:
    """A primitive operation and its rules."""

    name: str
    #: ``build(*args, *params)`` makes the node again, simplifying where it can.
    build: Callable[..., Node] | None = None
    #: ``vjp(node, cotangent, i)`` is the cotangent of argument ``i``. None: piecewise constant.
    vjp: Callable[[Node, Node, int], Node] | None = None
    #: ``batch(node, *args)`` applies the op along a new leading axis. Without it the op's
    #: decomposition is mapped; without that, the op works entry by entry.
    batch: Callable[..., Node] | None = None
    #: Whether ``batch`` also takes arguments that lack that axis.
    mixed: bool = False
    #: Arguments that only choose a branch, so carry no derivative.
    switches: tuple[int, ...] = ()
    #: ``decompose(*args, *params)`` restates the op in simpler ones, for a backend that lacks it.
    decompose: Callable[..., Node] | None = None
    #: ``pin(node, args, base)`` is a kinked op on ``args``, held to its branch at ``base``.
    pin: Callable[[Node, Sequence[Node], Sequence[Node]], Node] | None = None
    #: ``work(node)`` counts the multiplications of an op that is better stored than recomputed.
    work: Callable[[Node], int] | None = None
    #: ``results(node)`` lists the results of an op with several, which `item` reads. Such an op
    #: has the next two rules in place of ``vjp``, and its other rules give a `pack`.
    results: Callable[[Node], Sequence[Kind]] | None = None
    #: ``reach(node, moving)`` marks the results that depend smoothly on the marked arguments.
    reach: Callable[[Node, Sequence[bool]], Sequence[bool]] | None = None
    #: ``pullback(node, cotangents by place, moving)`` gives the marked arguments' cotangents.
    pullback: Callable[..., Sequence[Node | None]] | None = None


class Node(Operators):
    """The result of an operation. Make one through ``primitives``."""

    __slots__ = ("__weakref__", "args", "dtype", "op", "params", "shape", "size")
    op: Op
    args: tuple[Node, ...]
    params: tuple[Any, ...]
    shape: Shape
    size: int
    dtype: np.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def is_float(self) -> bool:
        return is_float(self.dtype)

    @property
    def kind(self) -> Kind:
        return self.shape, self.dtype

    def _apply(self, name: str, *args: Any) -> Node:
        return OPERATORS[name](*args)

    def __bool__(self) -> bool:
        raise TypeError("A symbolic value has no truth value yet. Choose with `where` instead.")

    def __repr__(self) -> str:
        return f"<{self.op.name} {self.dtype}{list(self.shape)}>"


_NODES: weakref.WeakValueDictionary[Hashable, Node] = weakref.WeakValueDictionary()


def make(
    op: Op, args: Sequence[Node], params: tuple[Any, ...], shape: Sequence[int], dtype: Any
) -> Node:
    """The one node for this expression."""
    shape, dtype = tuple(map(int, shape)), np.dtype(dtype)
    # Ids, not nodes: the table must keep nothing alive, and a live node keeps its arguments.
    key = (op, tuple(map(id, args)), params, shape, dtype)
    node = _NODES.get(key)
    if node is None:
        node = _NODES[key] = Node()
        node.op, node.args, node.params = op, tuple(args), params
        node.shape, node.size, node.dtype = shape, math.prod(shape), dtype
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


def make_multiple(op: Op, args: Sequence[Node], params: tuple[Any, ...]) -> Node:
    """The one node for an operation with several results."""
    return make(op, args, params, (), object)


def pack(results: Sequence[Node]) -> Node:
    """These nodes as the results of one. Reading them leaves no trace of it in the graph."""
    return make_multiple(_PACK, results, ())


def item(node: Node, i: int) -> Node:
    """One result of an operation with several."""
    if node.op is _PACK:
        return node.args[i]
    assert node.op.results is not None
    return make(ITEM, (node,), (i,), *node.op.results(node)[i])


_PACK = Op("pack")
ITEM = Op("item", item)


def placeholder(name: Hashable, shape: Sequence[int], dtype: Any = FLOAT) -> Node:
    """An input of a graph."""
    return make(INPUT, (), (name,), shape, dtype)


def fresh(like: Node, *leading: int) -> Node:
    """A new input of this kind, with further leading axes."""
    return placeholder(object(), (*leading, *like.shape), like.dtype)


def ordered(outputs: Iterable[Node], stop: Callable[[Node], bool] | None = None) -> list[Node]:
    """Every node that the outputs need, each after its arguments; none from behind ``stop``."""
    order: list[Node] = []
    seen: set[Node] = set()
    path: list[Node] = []
    pending = [iter(outputs)]
    while pending:
        for node in pending[-1]:
            if node in seen:
                continue
            seen.add(node)
            if node.args and (stop is None or not stop(node)):
                path.append(node)
                pending.append(iter(node.args))
                break
            order.append(node)
        else:
            pending.pop()
            if path:
                order.append(path.pop())
    return order


def inputs_of(outputs: Iterable[Node]) -> set[Node]:
    return {node for node in ordered(outputs) if node.op is INPUT}


def rebuild(node: Node, args: Sequence[Node]) -> Node:
    """The same operation on other arguments of the same shapes."""
    if tuple(args) == node.args:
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
    for node in ordered(outputs, given.__contains__):
        if node not in new:
            new[node] = rule(node, [new[arg] for arg in node.args])
    return tuple(new[node] for node in outputs)


class Program(NamedTuple):
    """A graph seen as a function."""

    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]

    def __call__(self, *args: Node) -> tuple[Node, ...]:
        return rewrite(self.outputs, dict(zip(self.inputs, args, strict=True)))
