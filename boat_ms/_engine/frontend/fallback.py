"""The node for a result of an operation that has no lowering."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import Any

import numpy as np
from mindspore import Tensor

from boat_ms._engine.frontend.foreign import REMEDIES, Foreign
from boat_ms._engine.frontend.lowering import LOWERINGS, Call
from boat_ms._engine.ir import foreign
from boat_ms._engine.ir import primitives as p
from boat_ms._engine.ir.graph import INPUT, Node, make
from boat_ms._mindspore import compiler, dtypes
from boat_ms._support import tree

_RANDOM = re.compile(
    "Rand|Dropout|Bernoulli|Multinomial|Uniform|Normal(?!i)|Poisson|Gamma$|Laplace$|Shuffle$"
    "|Exponential|Cauchy|Sampler$|Generator"
)
# The shape of the result depends on the values, so these count as reading them.
_RAGGED = re.compile("NonZero|Unique|Bincount|ListDiff|^Range$")


def fallback(
    call: Call, label: str, args: Any, copy: Callable[[Node], np.ndarray], out: Tensor, result: Any
) -> Node:
    """A constant, a foreign call, or a refusal that is raised only if the loss needs ``out``.

    ``copy`` gives the value of an argument, which does not count as reading it.
    """
    if call.name not in LOWERINGS:
        compiler.synchronize()  # if it has no kernel either, that is raised within its Cell
    kind = out.shape, dtypes.to_numpy(out.dtype)
    nodes = tree.leaves(args, Node)
    if _RANDOM.search(call.name):
        reason = f"{label} draws random numbers that cannot be replayed in the reverse pass. "
        reason += "Use dropout, `ops.randn` or `ops.rand`, or put the numbers in the batch."
        return make(foreign.REFUSED, (), (reason,), *kind)
    if _RAGGED.search(call.name) and kind[1].kind != "f":
        for node in nodes:
            call.value(node)
        return p.constant(dtypes.array(out))
    if _is_constant(nodes):
        return p.constant(dtypes.array(out))
    op = call.op or compiler.primitive_for(call.name, args)
    if op is None or _RAGGED.search(call.name) or call.name.startswith("Inplace"):
        reason = f"{label} cannot be compiled.\n{REMEDIES}"
        return make(foreign.REFUSED, (), (reason,), *kind)
    for node in () if call.name in LOWERINGS else nodes:
        if node.dtype.kind in "iu" and node.ndim <= 1 and node.size <= max(out.ndim, 1):
            call.value(node)  # it may be a size, or an axis, that set the shape of the result
    index = None if result is out else [item is out for item in result].index(True)
    return _foreign(op, label, args, index, list(map(copy, nodes)), kind)


def _is_constant(nodes: list[Node]) -> bool:
    """Breadth first, as a parameter is usually near, and the whole graph may be long."""
    queue, seen = list(nodes), set(nodes)
    for node in queue:
        if node.op in (INPUT, foreign.REFUSED):
            return False
        queue += (fresh := set(node.args) - seen)
        seen |= fresh
    return True


def _foreign(
    op: Any, label: str, args: Any, index: int | None, example: list[np.ndarray], kind: Any
) -> Node:
    nodes: list[Node] = []
    objects: dict[str, Any] = {"op": op}

    def source(arg: Any) -> str:
        if isinstance(arg, Node):
            nodes.append(arg)
            return f"a{len(nodes) - 1}"
        if isinstance(arg, tuple | list):
            return "(" + "".join(f"{source(item)}, " for item in arg) + ")"
        objects[name := f"c{len(objects)}"] = arg
        return name

    given = ", ".join(map(source, compiler.own_arguments(op, args)))
    code = f"op({given})" + ("" if index is None else f"[{index}]")
    key: Any = (type(op), repr(op), code, repr(objects), tuple((n.shape, n.dtype) for n in nodes))
    names = [f"a{i}" for i in range(len(nodes))]
    define = functools.partial(compiler.define, names, [f"return {code}"], objects)
    return foreign.call(Foreign(key, label, define, example), nodes, *kind)
