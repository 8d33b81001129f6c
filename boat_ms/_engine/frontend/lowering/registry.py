"""The table of lowerings, and what each is told about its operation."""

from __future__ import annotations

import dataclasses
import inspect
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from mindspore import Tensor

from boat_ms._engine.ir.graph import Node, Shape, fresh, ordered
from boat_ms._support import tree

Lowering = Callable[..., Any]
LOWERINGS: dict[str, Lowering] = {}
#: The operations that only Ascend has a kernel for. Elsewhere their lowering gives the value, so
#: it works out the shapes and types of the results by itself.
ASCEND_ONLY: set[str] = set()


@dataclass(frozen=True)
class Call:
    """One call of an operation."""

    name: str
    #: The primitive, whose attributes hold some options. None if C++ reported only a name.
    op: Any
    #: The shape and type of each real result.
    results: Sequence[tuple[Shape, np.dtype]]
    #: The value of an argument. Asking ties the trace to that value, as any host read does.
    value: Callable[[Node], np.ndarray]
    #: The same for a Tensor hidden inside an argument, such as a slice.
    read: Callable[[Tensor], np.ndarray]
    #: The stock operation's result for another first argument.
    rerun: Callable[[np.ndarray], np.ndarray]
    #: The Cell that ran it, or None.
    cell: Any
    ignored: set[Node] = field(default_factory=set)

    @property
    def shape(self) -> Shape:
        return self.results[0][0]

    @property
    def dtype(self) -> np.dtype:
        return self.results[0][1]

    def static(self, argument: Any) -> Any:
        """An axis, size or the like as plain Python, even if it was given as a Tensor."""
        if isinstance(argument, tuple | list):
            return tuple(self.static(item) for item in argument)
        if isinstance(argument, Tensor):
            return self.static(self.read(argument).tolist())
        return (
            self.static(self.value(argument).tolist()) if isinstance(argument, Node) else argument
        )

    def ignore(self, *arguments: Any) -> None:
        """Declare that the results do not depend on the values of these arguments."""
        self.ignored.update(tree.leaves(arguments, Node))


def lowers(*names: str, kernel: bool = True) -> Callable[[Lowering], Lowering]:
    """Register ``function([call,] *args)`` for the operations of these names.

    An argument whose annotation admits no Node is an option: it arrives as plain Python.
    ``kernel=False`` adds the names to `ASCEND_ONLY`.
    """

    def register(function: Lowering) -> Lowering:
        parameters = inspect.signature(function).parameters
        given = [q.annotation for name, q in parameters.items() if name != "call"]
        options = {
            i
            for i, annotation in enumerate(given)
            if isinstance(annotation, str) and not re.search("Node|Operand|Any", annotation)
        }

        def lowering(call: Call, *args: Any) -> Any:
            plain = [call.static(x) if i in options else x for i, x in enumerate(args)]
            return function(call, *plain) if "call" in parameters else function(*plain)

        LOWERINGS.update(dict.fromkeys(names, lowering))
        ASCEND_ONLY.update(() if kernel else names)
        return function

    return register


def directly(table: dict[str, Lowering], kernel: bool = True) -> None:
    """`lowers` for a table of functions, each under space-separated names."""
    for names, function in table.items():
        lowers(*names.split(), kernel=kernel)(function)


def aliases(**table: str) -> None:
    """Give each lowering further, space-separated names, which only Ascend has a kernel for."""
    for known, names in table.items():
        LOWERINGS.update(dict.fromkeys(names.split(), LOWERINGS[known]))
        ASCEND_ONLY.update(names.split())


def lower(call: Call, args: Sequence[Any]) -> list[Node | None]:
    """A node for each result; None where the engine has no rule."""
    nodes: list[Any] = _results(call, args)
    # A Tensor that is no part of the graph may have set a size or an option, which the lowering
    # then took from the real result. So it counts as read.
    for node in _left_out(call, args, nodes) if nodes else ():
        call.value(node)
    nodes += [None] * (len(call.results) - len(nodes))
    return [
        node if node is not None and node.shape == shape else None
        for node, (shape, _) in zip(nodes, call.results, strict=False)
    ]


def _results(call: Call, args: Sequence[Any]) -> list[Node]:
    try:
        nodes = LOWERINGS[call.name](call, *args) if call.name in LOWERINGS else ()
    except NotImplementedError:
        return []
    return [nodes] if isinstance(nodes, Node) else list(nodes)


def _left_out(call: Call, args: Sequence[Any], results: list[Node]) -> list[Node]:
    """The arguments that the results neither use nor are declared to ignore."""
    given = tree.leaves(args, Node)
    # The first argument is what the operation works on, even where it drops out, as in `x**0`.
    operands = (
        len(tree.leaves(args[:1], Node))
        if given and (given[0].is_float or not results[0].size)
        else 0
    )

    def unused(nodes: list[Node], outputs: list[Node], ignored: set[Node]) -> list[Node]:
        used = ignored.union(ordered(outputs, set(nodes).__contains__))
        return [node for node in nodes[operands:] if node.size and node not in used]

    repeated = len(set(given)) < len(given)
    if len(given) == operands or not (repeated or unused(given, results, call.ignored)):
        return []
    # Simplification can hide a use, and one node can have two roles. Stand-ins allow neither.
    real: dict[Node, Node] = {}

    def stand_in(node: Node) -> Node:
        real[new := fresh(node)] = node
        return new

    probe = dataclasses.replace(call, value=lambda node: call.value(real[node]), ignored=set())
    outputs = _results(probe, tree.map(stand_in, args, Node))
    return [real[node] for node in unused(list(real), outputs, probe.ignored)]
