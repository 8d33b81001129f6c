"""Loops over pytrees: a Scan under ``jit``, and a Python loop on lazy arrays."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from boat_ms._engine.ir import primitives as p
from boat_ms._engine.ir import scan as ir
from boat_ms._engine.ir.graph import BOOL, INDEX, Node
from boat_ms._engine.transforms import lazy
from boat_ms._support import tree

#: A loop's index: a number in a Python loop, and a node in a Scan.
Index = Any

_tasks = contextvars.ContextVar("tasks", default=0)


class UntraceableError(Exception):
    """The code cannot run under ``jit``, though it can on lazy arrays."""


@contextlib.contextmanager
def over_tasks(count: int) -> Iterator[None]:
    """Say that the loops traced in this block will be mapped over this many tasks."""
    token = _tasks.set(count)
    try:
        yield
    finally:
        _tasks.reset(token)


def is_rolled(length: int) -> bool:
    """Whether a loop becomes a Scan. A short one shares more work when it is written out."""
    # Written out, the tasks' adapted matrices can stay in factors.
    return lazy.is_tracing() and length > (5 if _tasks.get() else 2)


def at_least(index: Index, low: int) -> Index:
    return p.maximum(index, low) if isinstance(index, Node) else max(index, low)


def as_index(index: Index) -> Any:
    """The index as an integer array."""
    return lazy.array(index if isinstance(index, Node) else INDEX.type(index))


def row(stacked: Any, index: Index) -> Any:
    return ir.row(stacked, as_index(index)) if lazy.is_tracing() else stacked[index]


class _Listed(list[Any]):
    """The outputs of a Python loop."""

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, Node):
            return super().__getitem__(index)
        columns = zip(*(tree.leaves(entry) for entry in self), strict=True)
        return tree.unflatten(self[0], (_picked(column, index) for column in columns))


def _picked(column: tuple[Any, ...], index: Node) -> Any:
    first = column[0]
    if all(leaf is first for leaf in column) or not isinstance(first, Node | int | float):
        return first
    nodes = [as_index(leaf) if type(leaf) is int else lazy.array(leaf) for leaf in column]
    return ir.row(p.stack(nodes), index)


@tree.container
@dataclass(frozen=True)
class _Stacked:
    """The outputs of a Scan: one pytree, with a leading axis on each node."""

    entries: Any
    length: int

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: Index) -> Any:
        index = index if isinstance(index, Node) else range(self.length)[index]
        return tree.map(lambda stacked: row(stacked, index), self.entries, Node)


def scan(
    body: Callable[[Any, Index], tuple[Any, Any]],
    carry: Any,
    length: int,
    *,
    reverse: bool = False,
    until: Callable[[Any], Any] | None = None,
) -> tuple[Any, Any]:
    """Run ``carry, output = body(carry, k)`` for each ``k`` in ``range(length)``.

    In a built-in method the body is traced once, and the loop is one node of the step's graph.

    Args:
        body: It must keep the nesting and the shapes of the carry.
        carry: Arrays, in any nesting of tuples, lists and dicts.
        length: The number of iterations.
        reverse: Go from the last ``k`` to the first.
        until: Maps the carry to a boolean array. Once that is true the loop may end, so further
            iterations must change nothing, and the outputs must not be used.

    Returns:
        The last carry, and a sequence with the output for each ``k``.
    """
    if is_rolled(length):
        return _rolled(body, carry, length, reverse, until)
    outputs: list[Any] = [None] * length
    done: Any = None
    ended = None if until is None or lazy.is_tracing() else lambda: done.numpy().all()
    for k in lazy.loop(range(length)[:: -1 if reverse else 1], ended):
        carry, outputs[k] = body(carry, k)
        done = until and until(carry)
    return carry, _Listed(outputs)


def _rolled(body: Any, carry: Any, length: int, reverse: bool, until: Any) -> tuple[Any, _Stacked]:
    init, entries = tree.leaves(carry, Node), []
    flag = [] if until is None else [p.full((), False, BOOL)]

    def step(k: Node, *nodes: Node) -> tuple[list[Node], list[Node]]:
        new, output = body(tree.unflatten(carry, nodes, Node), k)
        if [x.kind for x in tree.leaves(new, Node)] != [x.kind for x in init]:
            raise UntraceableError
        entries.append(output)
        return [*tree.leaves(new, Node), *(until(new) for _ in flag)], tree.leaves(output, Node)

    last, stacked = ir.scan(
        step,
        [*init, *flag],
        length,
        reverse=reverse,
        until=len(init) if flag else None,
        budget=ir.RESIDUAL_BUDGET // (_tasks.get() or 1),
    )
    outputs = _Stacked(tree.unflatten(entries[0], stacked, Node), length)
    return tree.unflatten(carry, last, Node), outputs
