"""A node that is one call of a named kernel, on row-major operands."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from boat_ms._engine.ir.graph import Node, Op, make

#: Its parameters: the kernel, its attributes, its arguments with ``...`` for each node, and which
#: of several results is meant.
CALL = Op("call")


def call(
    kernel: str,
    attributes: Sequence[Any],
    args: Sequence[Any],
    shape: Sequence[int],
    dtype: Any = None,
    pick: int | None = None,
) -> Node:
    """The result has the first operand's type, unless ``dtype`` is given."""
    nodes = [x for x in args if isinstance(x, Node)]
    template = tuple(... if isinstance(x, Node) else x for x in args)
    params = kernel, tuple(attributes), template, pick
    return make(CALL, nodes, params, shape, nodes[0].dtype if dtype is None else dtype)
