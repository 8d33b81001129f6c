"""Traces a function of Tensors and Parameters into a graph."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple

import mindspore as ms
from mindspore import Parameter, Tensor, ops

from boat_ms._engine.frontend import substitutes  # noqa: F401  (registers them)
from boat_ms._engine.frontend.activity import Activity
from boat_ms._engine.frontend.batch import FlatBatch, copied
from boat_ms._engine.frontend.bprop import run_with_bprop
from boat_ms._engine.frontend.hooks import require_observer
from boat_ms._engine.frontend.loops import Interpret, traced_recompute, traced_scan
from boat_ms._engine.frontend.missing import explaining_empty_batch
from boat_ms._engine.frontend.sandbox import Sandbox, write_error
from boat_ms._engine.frontend.tracer import Site, Step, Tracer
from boat_ms._engine.ir import foreign, passes
from boat_ms._engine.ir import primitives as p
from boat_ms._engine.ir.graph import FLOAT, Node, Program, fresh, inputs_of, placeholder, rewrite
from boat_ms._engine.ir.random import Draw
from boat_ms._mindspore import autograd, capture, dtypes, transforms
from boat_ms._support import tree
from boat_ms.errors import UnsupportedOperationError


class Graph(NamedTuple):
    """What a function computes. Two runs that computed the same thing give equal graphs."""

    parameters: tuple[Node, ...]
    #: The batch's data, the captured Tensors, and the random draws, in that order.
    others: tuple[Node, ...]
    #: One for each Tensor in the function's result.
    outputs: tuple[Node, ...]
    #: The next value of each running statistic.
    statistics: tuple[Node, ...]

    @property
    def output(self) -> Node:
        """The result as float32; several Tensors as one vector."""
        outputs = [p.cast(node, FLOAT) for node in self.outputs]
        return outputs[0] if len(outputs) == 1 else p.concat([p.reshape(x, (-1,)) for x in outputs])

    def program(self, outputs: Sequence[Node], *more: Node) -> Program:
        return Program((*self.parameters, *self.others, *more), tuple(outputs))


@dataclass(eq=False)
class Trace:
    """One run of a function: its graph, and what the graph's other inputs stand for."""

    graph: Graph
    #: The function's result, as a pytree with the graph's outputs in place of its Tensors.
    result: Any
    captured: list[Tensor]
    draws: list[Draw]
    statistics: list[Parameter]
    #: The inputs whose values reached the host, and where. The graph holds for those values only.
    reads: dict[Node, str]
    #: The Python code that it ran.
    activity: Activity
    #: The ids of the captured Tensors that it made over NumPy arrays.
    wrapped: set[int]
    #: Whether it holds a transform, so that MindSpore's gradient of it is no reference.
    transformed: bool

    @property
    def moving(self) -> list[str]:
        """Where it read a parameter or a draw on the host, so that it holds at one point only."""
        return [
            at for node, at in self.reads.items() if node.params[0][0] in ("parameter", "noise")
        ]


class _Metrics:
    """Follows the Parameters that a function writes, to refuse it if its result reads one."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        #: By id: the node of each before its first write.
        self.first: dict[int, Node] = {}
        # A stand-in for each value that was written, with its Parameter and that value.
        self._writes: dict[Node, tuple[Parameter, Node]] = {}

    def store(self, target: Parameter) -> None:
        tracer = self._tracer
        if self.first.setdefault(id(target), old := tracer.node(target)) not in tracer.captured:
            raise write_error(target)  # a frozen Parameter of an optimizer
        tracer.bind(target, new := fresh(old))
        self._writes[new] = target, tracer.node(tracer.box.statistics[id(target)][1])

    def resolved(self, statistics: Sequence[Node], outputs: Sequence[Node]) -> tuple[Node, ...]:
        read = inputs_of(outputs) | self._tracer.reads.keys() if self._writes else set()
        values: dict[Node, Node] = {}
        for node, (target, value) in self._writes.items():
            if node in read or self.first[id(target)] in read:
                raise write_error(target)
            values[node] = rewrite([value], values)[0]
        return rewrite(statistics, values)


@dataclass(frozen=True)
class UserFunction:
    """``call(batch)``, from a pytree to a pytree, as a function of these Parameters too."""

    call: Callable[[Any], Any]
    parameters: tuple[Parameter, ...]
    #: For messages, such as "the inner loss".
    name: str
    batch_norm: str = "running"
    #: How a trace gets the values of a loop without running it eagerly.
    interpret: Interpret | None = None

    def run(self, batch: Any) -> Tensor:
        """Call it, and give the result in the form of `Graph.output`. This needs a sandbox."""
        with self._refusing(*((op, "__call__") for op in transforms.GRADIENTS)):
            tensors = [x.astype(ms.float32) for x in tree.leaves(self.call(batch), Tensor)]
        return tensors[0] if len(tensors) == 1 else ops.cat([x.reshape(-1) for x in tensors])

    def _refusing(self, *ways: tuple[Any, str]) -> AbstractContextManager[None]:
        def refuse(*args: Any, **kwargs: Any) -> None:
            raise UnsupportedOperationError(
                f"{self.name.capitalize()} takes a gradient itself on MindSpore's eager tape, "
                'whose derivatives of a gradient are silently wrong. Use mode="compiled", and take '
                "it with `mindspore.grad` or `boat_ms.func`."
            )

        tape: tuple[Any, str] = (autograd, "run_backward")
        return capture.patched(dict.fromkeys([*ways, tape], refuse))

    def trace_copy(
        self, parts: FlatBatch, data: Sequence[Tensor], key: Sequence[int] = (0,), **records: Any
    ) -> tuple[Trace, Tracer, Any]:
        """Trace on a copy of the data, which the function may overwrite."""
        copies = copied(data)
        return self.trace(parts.rebuilt(copies), copies, key, originals=data, **records)

    def trace(
        self,
        batch: Any,
        data: Sequence[Tensor],
        key: Sequence[int],
        history: list[Step] | None = None,
        sites: list[Site] | None = None,
        originals: Sequence[Tensor] | None = None,
    ) -> tuple[Trace, Tracer, Any]:
        """Run it at the parameters' present values. ``data`` are the Tensors in ``batch``.

        It fills the lists ``history`` and ``sites``. ``originals`` are what ``data`` are copies of.
        """
        box = Sandbox(key, self.batch_norm, quick=True)
        tracer = Tracer(box, history)
        box.on_bprop = functools.partial(run_with_bprop, tracer)
        box.scan = functools.partial(traced_scan, tracer, self.interpret)
        box.recompute = functools.partial(traced_recompute, tracer)
        box.on_hook = functools.partial(require_observer, tracer)
        metrics = _Metrics(tracer)
        box.on_store = metrics.store

        def declare(role: str, tensors: Sequence[Tensor]) -> tuple[Node, ...]:
            nodes = []
            for i, tensor in enumerate(tensors):
                nodes.append(placeholder((role, i), tensor.shape, dtypes.to_numpy(tensor.dtype)))
                frozen = role == "parameter" and not tensor.requires_grad
                tracer.bind(tensor, p.stop_gradient(nodes[-1]) if frozen else nodes[-1])
            return tuple(nodes)

        given, parameters = declare("batch", data), declare("parameter", self.parameters)
        tracer.sites, resolved = sites, tracer.variables.resolved
        tracer.given.update(zip(given, data if originals is None else originals, strict=True))
        tracer.given.update(zip(parameters, self.parameters, strict=True))
        with explaining_empty_batch(self.name, data), tracer.active(), self._refusing():
            result = self.call(batch)
            nodes = resolved([tracer.node(x) for x in tree.leaves(result, Tensor)])
            symbolic = tree.unflatten(result, nodes, Tensor)
            moved = [tracer.node(new) for _, new in box.statistics.values()]
            for q in self.parameters:
                for hook in capture.hooks(q) if q.requires_grad else ():
                    if tracer.node(q) in inputs_of(tree.leaves(symbolic, Node)):
                        box.on_hook(hook, f"on Parameter {q.name!r}", [q], 0)
        outputs = tuple(tree.leaves(symbolic, Node))
        statistics = resolved(metrics.resolved(resolved(moved), outputs))
        needed = passes.every_node([*outputs, *statistics])
        for node in needed:
            if node.op is foreign.REFUSED:
                raise UnsupportedOperationError(f"In {self.name}, {node.params[0]}")
        live = {*needed, *tracer.reads, *metrics.first.values()}
        captured = {node: tensor for node, tensor in tracer.captured.items() if node in live}
        draws = [draw for draw, _ in box.noise.draws]
        noise = [placeholder(("noise", i), shape) for i, (_, shape) in enumerate(draws)]
        trace = Trace(
            Graph(parameters, (*given, *captured, *noise), outputs, statistics),
            symbolic,
            list(captured.values()),
            draws,
            [parameter for parameter, _ in box.statistics.values()],
            tracer.reads,
            tracer.activity,
            tracer.wrapped,
            bool(tracer.transforms),
        )
        return trace, tracer, result
