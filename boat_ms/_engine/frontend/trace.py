"""A user's function, and what one run of it recorded."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from mindspore import Parameter, Tensor, nn

from boat_ms._engine.frontend import (
    foreign,
    substitutes,  # noqa: F401  (registers them)
)
from boat_ms._engine.frontend.batch import FlatBatch, copied
from boat_ms._engine.frontend.noise import Draw
from boat_ms._engine.frontend.sandbox import Sandbox
from boat_ms._engine.frontend.tracer import Tracer
from boat_ms._engine.ir import primitives as p
from boat_ms._engine.ir.graph import FLOAT, Node, Program, ordered, placeholder
from boat_ms._engine.transforms.space import Space
from boat_ms._mindspore import autograd, capture, dtypes
from boat_ms.errors import BoatTypeError, BoatValueError, UnsupportedOperationError


class Formula(NamedTuple):
    """A loss as a graph. Two runs that computed the same thing give equal formulas."""

    x: tuple[Node, ...]
    y: tuple[Node, ...]
    #: The batch's data, the captured Tensors, and the random draws, in that order.
    others: tuple[Node, ...]
    output: Node
    #: The next value of each running statistic.
    statistics: tuple[Node, ...]

    def program(self, outputs: Sequence[Node], *more: Node) -> Program:
        return Program((*self.x, *self.y, *self.others, *more), tuple(outputs))


@dataclass
class Trace:
    formula: Formula
    captured: list[Tensor]
    draws: list[Draw]
    statistics: list[Parameter]
    #: The inputs whose values reached the host, and where. The formula holds for those values only.
    reads: dict[Node, str]
    cells: list[nn.Cell]

    @property
    def moving(self) -> list[str]:
        """Where it read values that change within a step, so that it holds at one point only."""
        return [at for node, at in self.reads.items() if node.params[0][0] in ("x", "y", "noise")]


@dataclass(frozen=True)
class Function:
    """``call(batch, hyper, model)`` as a function of the outer and inner parameters."""

    call: Callable[..., Any]
    hyper: Any
    model: Any
    x: Space
    y: Space
    #: For messages, such as "the inner loss".
    name: str
    batch_norm: str = "running"
    scalar: bool = True

    def run(self, batch: Any) -> Tensor:
        """Call it. This needs an active sandbox."""
        ways = (*capture.GRADIENTS, (autograd, "run_backward"))
        with capture.patched(dict.fromkeys(ways, self._refuse_gradient)):  # type: ignore[arg-type]
            result = self.call(batch, self.hyper, self.model)
        if not isinstance(result, Tensor):
            raise BoatTypeError(
                f"{self.name.capitalize()} returned {type(result).__name__}. It must return a "
                "Tensor, computed with MindSpore operations."
            )
        if self.scalar and result.size != 1:
            raise BoatValueError(
                f"{self.name.capitalize()} returned shape {result.shape}. It must be one number: "
                "end it with `.mean()` or `.sum()`."
            )
        return result

    def _refuse_gradient(self, *args: Any, **kwargs: Any) -> None:
        raise UnsupportedOperationError(
            f"{self.name.capitalize()} takes a gradient itself, and MindSpore's eager derivatives "
            "of a gradient are silently wrong. Write that derivative out, or use a finite "
            "difference of the model's outputs."
        )

    def trace_copy(
        self, parts: FlatBatch, data: Sequence[Tensor], key: Sequence[int] = (0,)
    ) -> tuple[Trace, Tracer, Tensor]:
        """Trace on a copy of the data, which the loss may overwrite."""
        copies = copied(data)
        return self.trace(parts.rebuilt(copies), copies, key)

    def trace(
        self, batch: Any, data: Sequence[Tensor], key: Sequence[int]
    ) -> tuple[Trace, Tracer, Tensor]:
        """Run it at the parameters' present values. ``data`` are the Tensors in ``batch``."""
        box = Sandbox(key, self.batch_norm)
        tracer = Tracer(box)

        def declare(role: str, tensors: Sequence[Tensor]) -> tuple[Node, ...]:
            nodes = []
            for i, tensor in enumerate(tensors):
                nodes.append(
                    node := placeholder((role, i), tensor.shape, dtypes.to_numpy(tensor.dtype))
                )
                frozen = role in ("x", "y") and not tensor.requires_grad
                tracer.bind(tensor, p.stop_gradient(node) if frozen else node)
            return tuple(nodes)

        # A parameter that both levels hold is read as the inner one, which is declared last.
        given, x, y = (
            declare("batch", data),
            declare("x", self.x.parameters),
            declare("y", self.y.parameters),
        )
        with tracer.active():
            result = self.run(batch)
            output = p.reshape(p.cast(tracer.node(result), FLOAT), () if self.scalar else (-1,))
            moved = [(tracer.node(old), tracer.node(new)) for old, new in box.statistics.values()]
        statistics = tuple(new for _, new in moved)
        needed = ordered([output, *statistics])
        for node in needed:
            if node.op is foreign.REFUSED:
                raise UnsupportedOperationError(f"In {self.name}, {node.params[0]}")
        live = {*needed, *tracer.reads}
        captured = {node: tensor for node, tensor in tracer.captured.items() if node in live}
        draws = [draw for draw, _ in box.noise.draws]
        noise = [placeholder(("noise", i), shape) for i, (_, shape) in enumerate(draws)]
        trace = Trace(
            Formula(x, y, (*given, *captured, *noise), output, statistics),
            list(captured.values()),
            draws,
            [parameter for parameter, _ in box.statistics.values()],
            tracer.reads,
            list(box.cells.values()),
        )
        return trace, tracer, result
