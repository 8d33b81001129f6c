"""Where the outer and inner parameters stand among those of a traced function."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

from boat_ms._engine.frontend.trace import Graph
from boat_ms._engine.ir.graph import Node, placeholder
from boat_ms._engine.transforms.space import Space

T = TypeVar("T")


class Layout:
    """The outer parameters, then the inner ones. One that both levels hold is an inner one."""

    def __init__(self, x: Space, y: Space) -> None:
        self.x, self.y = x, y
        self._own = [
            i for i, q in enumerate(x.parameters) if y.position(q) is None and x.position(q) == i
        ]
        self.parameters = (*(x.parameters[i] for i in self._own), *y.parameters)
        #: The places of the inner parameters.
        self.inner = range(len(self._own), len(self.parameters))

    def split(self, values: Sequence[T], unused: Sequence[T]) -> tuple[list[T], list[T]]:
        """A value for each parameter as (outer, inner), from ``unused`` where they are shared."""
        own = dict(zip(self._own, values, strict=False))
        return [own.get(i, value) for i, value in enumerate(unused)], list(values[len(own) :])

    def nodes(self, graph: Graph) -> tuple[list[Node], list[Node]]:
        unused = [placeholder(("shared", i), shape) for i, shape in enumerate(self.x.shapes)]
        return self.split(graph.parameters, unused)
