"""The variables of transforms that run inside a trace, such as the argument of a gradient."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

from mindspore import Tensor

from boat_ms._engine.ir.graph import Node, fresh, inputs_of, rewrite


class Variables:
    """Each is a new input that stands for a node, so that derivatives in it are partial."""

    def __init__(self) -> None:
        #: What each stands for, and the value that it has in this run.
        self.origins: dict[Node, Node] = {}
        self.values: dict[Node, Tensor] = {}
        #: Those whose transforms are still running.
        self.open: set[Node] = set()
        #: Those that stand for one row of their origin.
        self.mapped: set[Node] = set()

    def new(self, origin: Node, value: Tensor, like: Node | None = None) -> Node:
        variable = fresh(origin if like is None else like)
        self.origins[variable], self.values[variable] = origin, value
        return variable

    def resolved(self, nodes: Sequence[Node], keep: Collection[Node] = ()) -> tuple[Node, ...]:
        """The nodes with the origins of closed variables in their place."""
        nodes = tuple(nodes)
        while self.origins and (
            found := inputs_of(nodes) & self.origins.keys() - self.open - {*keep}
        ):
            nodes = rewrite(nodes, {variable: self.origins[variable] for variable in found})
        return nodes

    def sources(self, nodes: Iterable[Node]) -> set[Node]:
        """The inputs that the nodes depend on, through every variable that is not mapped."""
        found = inputs_of(nodes)
        while inner := found & self.origins.keys() - self.mapped:
            found = (found - inner) | inputs_of(map(self.origins.__getitem__, inner))
        return found
