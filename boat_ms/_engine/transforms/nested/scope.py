"""One run of a function on new variables, within a trace."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from mindspore import Parameter, Tensor, ops

from boat_ms._engine import backends
from boat_ms._engine.backends import Executable
from boat_ms._engine.frontend import tracer as tracing
from boat_ms._engine.frontend.hooks import require_observer
from boat_ms._engine.frontend.tracer import Site
from boat_ms._engine.ir import autodiff, foreign, passes
from boat_ms._engine.ir import primitives as p
from boat_ms._engine.ir.graph import INPUT, Node, Program, ordered
from boat_ms._mindspore import capture
from boat_ms._support import tree
from boat_ms.errors import BoatTypeError, UnsupportedOperationError


class Scope:
    """Make variables with `vary`, then `run` the function, and then transform its ``outputs``."""

    def __init__(self) -> None:
        tracer = tracing.current()
        assert tracer is not None
        self.tracer, self._table = tracer, tracer.variables
        #: By id: each Tensor that the function gets as a variable, and that variable.
        self._varied: dict[int, tuple[Tensor, Node]] = {}
        self._frozen: set[Node] = set()
        self._site: Site | None = None
        self.result: Any = None
        self.outputs: tuple[Node, ...] = ()

    def vary(self, tensor: Tensor, itself: bool = False) -> Tensor:
        """A copy of a Tensor that is a new variable.

        With ``itself``, and for a Parameter, the Tensor is that variable wherever it is read.
        """
        shared = itself or isinstance(tensor, Parameter)
        if shared and id(tensor) in self._varied:
            return tensor
        variable = self._table.new(self.tracer.node(tensor), tensor)
        with self.tracer.paused():
            given = tensor if shared else _copy(tensor)
        self._varied[id(given)] = given, variable
        if isinstance(tensor, Parameter) and not (itself or tensor.requires_grad):
            self._frozen.add(variable)
        return given

    def row(self, tensor: Tensor, origin: Node, axis: int) -> Tensor:
        """The last row of a Tensor, as a variable that stands for each row."""
        with self.tracer.paused():
            value = tensor[(*[slice(None)] * axis, -1)]
            value, given = _copy(value), _copy(value)
        variable = self._table.new(origin, value, p.drop_axes(p.narrow(origin, 0, 0, 1), [0]))
        self._table.mapped.add(variable)
        self._varied[id(given)] = given, variable
        return given

    def variable(self, given: Tensor) -> Node:
        return self._varied[id(given)][1]

    def run(self, fn: Callable[..., Any], args: Sequence[Any], kwargs: Any = None) -> None:
        tracer, count = self.tracer, self.tracer.transforms
        with self._bound():
            self.result = fn(*args, **(kwargs or {}))
            self.outputs = self._table.resolved(list(map(tracer.node, self.tensors)))
        if not self.outputs:
            raise BoatTypeError(
                f"The function returned {type(self.result).__name__}. It must return a Tensor, or "
                "several in a tuple, list or dict, computed with MindSpore operations."
            )
        refuse_unknown(self.outputs)
        if tracer.sites is not None:
            varied = [given for given, _ in self._varied.values()]
            call = (fn, args, kwargs or {}, varied) if tracer.transforms == count else None
            variables = [x for _, x in self._varied.values() if x.is_float]
            self._site = Site(*self.closed(self.outputs), variables, call, bool(self._table.open))
            tracer.sites.append(self._site)
        tracer.transforms += 1

    def differentiated_twice(self) -> None:
        if self._site is not None:
            self._site.twice = True

    def expect_last_rows(self, batched: Sequence[Node]) -> None:
        """Tell the self-check that the outputs are the last rows of these nodes."""
        if self._site is not None:
            rows = [
                p.narrow(x, 0, x.shape[0] - 1, x.shape[0]) if x.ndim > y.ndim else x
                for x, y in zip(batched, self.outputs, strict=True)
            ]
            self._site.rows = self.closed(rows)

    @property
    def tensors(self) -> list[Tensor]:
        return tree.leaves(self.result, Tensor)

    @contextlib.contextmanager
    def _bound(self) -> Iterator[None]:
        tracer, variables = self.tracer, {x for _, x in self._varied.values()}
        self._table.open |= variables
        with contextlib.ExitStack() as stack:
            stack.callback(self._table.open.difference_update, variables)
            for given, variable in self._varied.values():
                if given is self._table.values[variable]:
                    stack.callback(tracer.bind, given, self._table.origins[variable])
                    for hook in capture.hooks(given):
                        name = getattr(given, "name", "a Tensor")
                        require_observer(tracer, hook, f"on {name!r}", [given], 0)
                tracer.bind(
                    given, p.stop_gradient(variable) if variable in self._frozen else variable
                )
            tracer.activity.names.add("requires_grad")
            yield

    def nodes(self, tensors: Any) -> list[Node]:
        """The outputs that are these Tensors of the result."""
        places = {id(tensor): i for i, tensor in enumerate(self.tensors)}
        return [self.outputs[places[id(x)]] for x in tree.leaves(tensors, Tensor)]

    def backward(
        self, outputs: Sequence[Node], seeds: Sequence[Node], wrt: Sequence[Node]
    ) -> list[Node]:
        with self.tracer.paused(), capture.suspended():  # a foreign kernel compiles its derivative
            return autodiff.backward(outputs, seeds, wrt)

    def closed(self, nodes: Sequence[Node]) -> tuple[Program, list[Tensor]]:
        """The nodes as a program, and its arguments in this run."""
        inputs = tuple(x for x in ordered(nodes) if x.op is INPUT)
        return Program(inputs, tuple(nodes)), self.tracer.values(inputs)

    def finish(self, nodes: Sequence[Node]) -> list[Tensor]:
        """Real Tensors that the trace knows as these nodes."""
        refuse_unknown(nodes)
        program, args = self.closed(nodes)
        with self.tracer.paused(), capture.suspended():
            tensors = list(Executable(program, backends.default(compiled=False))(args))
        for tensor, node in zip(tensors, self._table.resolved(nodes), strict=True):
            self.tracer.bind(tensor, node if capture.gradients_on() else p.stop_gradient(node))
        return tensors


def refuse_unknown(nodes: Sequence[Node]) -> None:
    for node in passes.every_node(nodes):
        if node.op is foreign.REFUSED:
            raise UnsupportedOperationError(f"In a transformed function, {node.params[0]}")


def _copy(tensor: Tensor) -> Tensor:
    return ops.deepcopy(tensor) if tensor.size else Tensor(tensor)
