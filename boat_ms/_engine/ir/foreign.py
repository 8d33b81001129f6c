"""Nodes whose meaning lies outside the primitives: a framework's kernel, or a user's derivative."""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from boat_ms._engine.ir import primitives as p
from boat_ms._engine.ir.graph import Node, Op, Program, Shape, make


class Kernel(abc.ABC):
    """A function with one result that the graph cannot see into. Equal ones compare equal."""

    #: Whether it treats leading axes as a batch, so that one call can serve all tasks.
    batches = False

    @property
    @abc.abstractmethod
    def runnable(self) -> Callable[..., Any]:
        """The function, on the framework's Tensors."""

    @abc.abstractmethod
    def pullback(self, i: int, shape: Shape, dtype: np.dtype) -> Kernel:
        """From the arguments and the result's cotangent to that of argument ``i``."""

    def vjp(self, node: Node, g: Node, i: int) -> Node:
        return call(self.pullback(i, *node.kind), [*node.args, g], *node.args[i].kind)


def call(kernel: Kernel, args: Sequence[Node], shape: Sequence[int], dtype: Any) -> Node:
    return make(FOREIGN, args, (kernel,), shape, dtype)


def _foreign_batch(node: Node, *args: Node) -> Node:
    def row(task: int) -> list[Node]:
        pairs = zip(args, node.args, strict=True)
        return [p.reshape(p.narrow(new, 0, task, task + 1), old.shape) for new, old in pairs]

    if node.params[0].batches:
        return call(node.params[0], args, (args[0].shape[0], *node.shape), node.dtype)
    tasks = range(args[0].shape[0])
    return p.stack([call(node.params[0], row(task), node.shape, node.dtype) for task in tasks])


FOREIGN = Op("foreign", vjp=lambda node, g, i: node.params[0].vjp(node, g, i), batch=_foreign_batch)


@dataclass(frozen=True)
class Bprop:
    """A Cell's ``bprop`` as a program from (inputs..., output, cotangent) to input cotangents."""

    label: str
    program: Program
    #: Whether the forward pass left MindSpore, so that only ``bprop`` knows its derivative.
    opaque: bool


def with_bprop(bprop: Bprop, output: Node, inputs: Sequence[Node]) -> Node:
    return make(BPROP, (output, *inputs), (bprop,), output.shape, output.dtype)


BPROP = Op(
    "bprop",
    vjp=lambda node, g, i: node.params[0].program(*node.args[1:], node, g)[i - 1],
    switches=(0,),
    decompose=lambda output, *rest: output,
    pin=lambda node, args, base: args[0],
)
#: Stands for a value that cannot be computed. It is an error only if the loss needs it.
REFUSED = Op("refused")
