"""Each kernel call as a step for C: an entrywise map, a reduction, or a block of its own."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from boat_ms._engine.backends.native.fusion import blocks, products
from boat_ms._engine.backends.native.views import Instruction, Writer
from boat_ms._engine.ir.graph import Shape

_EXPRESSIONS = {
    "Add": "{0} + {1}",
    "Sub": "{0} - {1}",
    "Mul": "{0} * {1}",
    "RealDiv": "{0} / {1}",
    "Select": "{0} ? {1} : {2}",
    "ReLU": "{0} < 0 ? 0 : {0}",
    "ReluGrad": "{1} > 0 ? {0} : 0",
    "Maximum": "({0} > {1}) | ({0} != {0}) ? {0} : {1}",
    "Minimum": "({0} < {1}) | ({0} != {0}) ? {0} : {1}",
    "Sign": "({0} > 0) - ({0} < 0)",
    "Greater": "{0} > {1}",
    "GreaterEqual": "{0} >= {1}",
    "Equal": "{0} == {1}",
    "BitwiseXor": "{0} ^ {1}",
    "BitwiseAnd": "{0} & {1}",
    "RightShift": "{0} >> {1}",
    "LogicalAnd": "{0} & {1}",
    "LogicalOr": "{0} | {1}",
    "LogicalNot": "!{0}",
    "Cast": "{0}",
    "BroadcastTo": "{0}",
}
_FLOAT32_EXPRESSIONS = {
    "Sigmoid": "1 / (1 + expf(-{0}))",
    "Softplus": "({0} < 0 ? 0 : {0}) + log1pf(expf(-fabsf({0})))",
    "Pow": "powf({0}, {1})",
    **{name: name.lower() + "f({0})" for name in ("Exp", "Expm1", "Log", "Log1p", "Sqrt")},
    **{name: name.lower() + "f({0})" for name in ("Sin", "Cos", "Tanh", "Erf", "Floor")},
}


def c_type(dtype: np.dtype) -> str:
    names = {"float32": "float", "float64": "double", "bool": "uint8_t"}
    return names.get(dtype.name, f"{dtype.name}_t")


def row_major(shape: Sequence[int]) -> Shape:
    return tuple(math.prod(shape[a + 1 :]) if n > 1 else 0 for a, n in enumerate(shape))


class Access(NamedTuple):
    """Where a loop over some shape finds the entries of a variable."""

    variable: str
    strides: Shape
    offset: int = 0


@dataclass(eq=False)
class Step:
    """A kernel call that stays MindSpore's, unless a subclass says how C does it."""

    instruction: Instruction
    reads: list[str]
    #: About how many entries it touches.
    work: int

    @property
    def result(self) -> str:
        return self.instruction.result


@dataclass(eq=False)
class Block(Step):
    """C statements over the pointers ``x0, x1, ...`` (its reads) and ``y``."""

    body: str


@dataclass(eq=False)
class Loop(Step):
    """One expression for each entry of ``shape``, stored, summed or maximised into ``target``."""

    shape: Shape
    operands: list[Access]
    expression: str
    target: Access
    reduction: str | None = None


def step(w: Writer, instruction: Instruction, root: Callable[[str], str]) -> Step:
    """``root`` names the variable that owns the memory of a reshaped one."""
    name, attributes = w.kernels.get(instruction.function, ("", ()))
    variables = w.variables(instruction)
    reads, shapes = [root(v) for v in variables], [w.kinds[v][0] for v in variables]
    shape, dtype = w.kinds[instruction.result]

    def loop(over: Shape, operands: list[Access], code: str, reduction: str | None = None) -> Loop:
        target = Access(instruction.result, row_major(shape))
        return Loop(instruction, reads, math.prod(over), over, operands, code, target, reduction)

    expression = _EXPRESSIONS.get(name) or (dtype == "float32" and _FLOAT32_EXPRESSIONS.get(name))
    if expression:
        spread = [row_major((1,) * (len(shape) - len(s)) + s) for s in shapes]
        code = "{0} != 0" if name == "Cast" and dtype == "bool" else expression
        return loop(shape, list(map(Access, reads, spread)), code)
    if name == "Transpose":
        strides = tuple(row_major(shapes[0])[axis] for axis in instruction.args[1])
        return loop(shape, [Access(reads[0], strides)], "{0}")
    if name == "Slice":
        offset = int(np.dot(instruction.args[1], row_major(shapes[0])))
        return loop(shape, [Access(reads[0], row_major(shapes[0]), offset)], "{0}")
    if name in ("ReduceSum", "ReduceMax") and dtype.kind == "f":
        return loop(shapes[0], [Access(reads[0], row_major(shapes[0]))], "{0}", name)
    work = max(map(math.prod, [shape, *shapes]))
    call = blocks.Call(instruction.args, attributes, shapes, shape, dtype)
    write = products.product if name in ("MatMul", "BatchMatMul") else blocks.BLOCKS.get(name)
    if write is not None and (body := write(call)):
        return Block(instruction, reads, work, body)
    return Step(instruction, reads, work)
