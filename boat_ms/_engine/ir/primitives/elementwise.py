"""Operations that work entry by entry.

A node's arguments all have its shape. Broadcasts are explicit, and cost nothing in a backend.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from boat_ms._engine.ir.graph import BOOL, FLOAT, HALVES, Node, Op, is_float, make
from boat_ms._engine.ir.operators import OPERATORS
from boat_ms._engine.ir.primitives.structure import BROADCAST, broadcast, full, scalar_of

Operand = Node | float
Vjp = Callable[[Node, Node, int], Node]

#: The MindSpore primitive that runs each operation.
KERNELS: dict[Op, str] = {}
_KINDS = "buif"


def _signed_size(dtype: np.dtype) -> int:
    return dtype.itemsize * (dtype.kind == "i")


def _common_dtype(args: Sequence[Operand]) -> np.dtype:
    """As in MindSpore: the higher kind wins, and a Python number never widens a tensor."""
    dtypes = [arg.dtype for arg in args if isinstance(arg, Node)] or [FLOAT]
    best = max(
        dtypes,
        key=lambda dtype: (_KINDS.index("f" if is_float(dtype) else dtype.kind), dtype.itemsize),
    )
    if all(half in dtypes for half in HALVES) and best in HALVES:
        return FLOAT
    if best.kind == "i":  # room for the unsigned ones too
        best = max((np.promote_types(best, t) for t in dtypes), key=_signed_size)
    numbers = {np.asarray(arg).dtype.kind for arg in args if not isinstance(arg, Node)}
    if "f" in numbers and not is_float(best):
        return FLOAT
    return np.dtype("int64") if "i" in numbers and best.kind == "b" else best


def align(*args: Operand, floating: bool = False) -> list[Node]:
    """The arguments as nodes of one shape and one type."""
    if len(args) == 2 and type(a := args[0]) is Node and type(b := args[1]) is Node:
        aligned = a.kind == b.kind and (a.is_float or not floating)
        if aligned:  # as it is whenever a graph is rebuilt
            return [a, b]
    dtype = _common_dtype(args)
    if floating and not is_float(dtype):
        dtype = FLOAT
    shapes = {arg.shape for arg in args if isinstance(arg, Node)}
    shape = shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)
    return [
        broadcast(cast(arg, dtype), shape) if isinstance(arg, Node) else full(shape, arg, dtype)
        for arg in args
    ]


def _node(op: Op, fold: Callable[..., Any], args: Sequence[Node], dtype: Any = None) -> Node:
    dtype = dtype or args[-1].dtype
    scalars = [scalar_of(arg) for arg in args]
    if all(scalar is not None for scalar in scalars):
        with np.errstate(all="ignore"):
            return full(args[0].shape, fold(*map(np.asarray, scalars)), dtype)
    if all(arg.op is BROADCAST for arg in args):  # compute once what the result repeats
        shape = np.broadcast_shapes(*(arg.args[0].shape for arg in args))
        small = [broadcast(arg.args[0], shape) for arg in args]
        return broadcast(make(op, small, (), shape, dtype), args[0].shape)
    return make(op, args, (), args[0].shape, dtype)


def _op(kernel: str, build: Callable[..., Node], vjp: Vjp | None = None, **rules: Any) -> Op:
    op = Op(kernel, build, vjp, **rules)
    KERNELS[op] = kernel
    return op


def _define(
    kernel: str,
    fold: Callable[..., Any],
    vjp: Vjp | None = None,
    *,
    dtype: Any = None,
    **rules: Any,
) -> Callable[..., Node]:
    """An operation with no simplifications of its own. Smooth ones work on floats."""
    smooth = vjp is not None and "pin" not in rules

    def build(*args: Operand) -> Node:
        return _node(op, fold, align(*args, floating=smooth), dtype)

    op = _op(kernel, build, vjp, **rules)
    return build


def cast(x: Node, dtype: Any) -> Node:
    dtype = np.dtype(dtype)
    if x.dtype == dtype:
        return x
    if (scalar := scalar_of(x)) is not None:
        return full(x.shape, scalar, dtype)
    return make(CAST, (x,), (dtype,), x.shape, dtype)


def widens(x: Node) -> bool:
    """Whether ``x`` is a float32 copy of something in half precision."""
    return x.op is CAST and x.dtype == FLOAT and x.args[0].dtype in HALVES


def _factor(x: Node) -> tuple[Any, Node]:
    """``x`` as a known number times the rest."""
    if x.op is MUL and (scalar := scalar_of(x.args[0])) is not None:
        return scalar, x.args[1]
    return 1, x


def add(a: Operand, b: Operand) -> Node:
    a, b = align(a, b)
    if a.dtype == BOOL:
        return logical_or(a, b)
    for one, other in (a, b), (b, a):
        if scalar_of(other) == 0:
            return one
        if _factor(other)[0] == -1:
            return _node(SUB, np.subtract, (one, other.args[1]))
    return _node(ADD, np.add, (a, b))


def sub(a: Operand, b: Operand) -> Node:
    a, b = align(a, b)
    if scalar_of(a) == 0 or scalar_of(b) == 0 or _factor(b)[0] == -1:
        return add(a, neg(b))
    return _node(SUB, np.subtract, (a, b))


def mul(a: Operand, b: Operand) -> Node:
    a, b = align(a, b)
    if a.dtype == BOOL:
        return logical_and(a, b)
    if scalar_of(b) is not None:
        a, b = b, a
    if (scalar := scalar_of(a)) is not None:
        factor, rest = _factor(b)
        if 1e-6 < abs(scalar * factor) < 1e4:  # merging must not overflow, even in float16
            if scalar * factor == 1:
                return rest
            a, b = full(a.shape, scalar * factor, a.dtype), rest
    return _node(MUL, np.multiply, (a, b))


def neg(x: Node) -> Node:
    return mul(-1, x)


def div(a: Operand, b: Operand) -> Node:
    a, b = align(a, b, floating=True)
    scalar = scalar_of(b)
    if scalar is not None and a.dtype == FLOAT and 1e-30 < abs(scalar) < 1e30:
        return mul(a, 1 / scalar)
    return _node(DIV, np.divide, (a, b))


def quotient(a: Operand, b: Operand) -> Node:
    """``a / b`` rounded exactly once, for results that are then compared or floored."""
    return _node(DIV, np.divide, align(a, b, floating=True))


def power(x: Operand, exponent: Operand) -> Node:
    x, exponent = align(x, exponent)
    n = scalar_of(exponent)
    # Products keep every derivative finite at zero, where x ** (n - 2) need not be.
    if n == 0:
        return full(x.shape, 1, x.dtype)
    if n in (1, 2, 3, 4):
        return x if n == 1 else mul(power(x, n // 2), power(x, n - n // 2))
    if n == 0.5:
        return sqrt(x)
    return _node(POW, np.float_power, (x, exponent))


def _power_vjp(node: Node, g: Node, i: int) -> Node:
    x, exponent = node.args
    if i == 0:
        return g * (exponent * power(x, where(equal(exponent, 0), 1, exponent) - 1))
    return g * node * log(where(x > 0, x, 1))


def where(condition: Node, a: Operand, b: Operand) -> Node:
    a, b = align(a, b)
    shape = np.broadcast_shapes(condition.shape, a.shape)
    condition, a, b = (broadcast(x, shape) for x in (cast(condition, BOOL), a, b))
    if (known := scalar_of(condition)) is not None:
        return a if known else b
    return make(WHERE, (condition, a, b), (), shape, a.dtype)


def gate(x: Operand, switch: Operand) -> Node:
    """``x`` where ``switch`` is positive, else zero: a faster ``where``, for finite ``x``."""
    x, switch = align(x, switch, floating=True)
    if x.op is GATE and x.args[1] is switch:
        return x
    return _node(GATE, lambda a, b: a * (b > 0), (x, switch))


def relu(x: Node) -> Node:
    return gate(x, x) if x.is_float else maximum(x, 0)


def absolute(x: Node) -> Node:
    if x.dtype.kind in "bu":
        return x
    return x * sign(x) if x.is_float else maximum(x, -x)


def round_to_even(x: Node) -> Node:
    low = floor(x)
    odd = low - 2 * floor(low * 0.5) > 0
    return low + cast((x - low > 0.5) | (equal(x - low, 0.5) & odd), x.dtype)


def stop_gradient(x: Node) -> Node:
    if not x.is_float or scalar_of(x) is not None:
        return x
    return make(STOP, (x,), (), x.shape, x.dtype)


def _extreme(kernel: str, fold: Callable[..., Any], larger: bool) -> Callable[..., Node]:
    def share(args: Sequence[Node], i: int) -> Node:
        """How much of the result argument ``i`` makes up; half in a tie."""
        mine, other = (args[i], args[1 - i]) if larger else (args[1 - i], args[i])
        return 0.5 * (cast(mine > other, mine.dtype) + cast(mine >= other, mine.dtype))

    def pin(node: Node, args: Sequence[Node], base: Sequence[Node]) -> Node:
        first = share(base, 0)
        blend = where(first > 0.75, args[0], 0.5 * (args[0] + args[1]))
        return where(first < 0.25, args[1], blend)

    return _define(kernel, fold, lambda node, g, i: g * share(node.args, i), pin=pin)


def _root_vjp(node: Node, g: Node, i: int) -> Node:
    return g * gate(0.5 / (node + 1e-30), node)


CAST = _op("Cast", cast, lambda node, g, i: cast(g, node.args[0].dtype))
ADD = _op("Add", add, lambda node, g, i: g)
SUB = _op("Sub", sub, lambda node, g, i: -g if i else g)
MUL = _op("Mul", mul, lambda node, g, i: g * node.args[1 - i])
DIV = _op("RealDiv", quotient, lambda n, g, i: -(g / n.args[1] * n) if i else g / n.args[1])
POW = _op("Pow", power, _power_vjp)
WHERE = _op(
    "Select",
    where,
    lambda n, g, i: where(n.args[0], *((g, 0) if i == 1 else (0, g))),
    switches=(0,),
)
GATE = _op("ReluGrad", gate, lambda node, g, i: gate(g, node.args[1]), switches=(1,))
STOP = Op(
    "stop_gradient", stop_gradient, batch=lambda node, x: stop_gradient(x), decompose=lambda x: x
)

exp = _define("Exp", np.exp, lambda node, g, i: g * node)
expm1 = _define("Expm1", np.expm1, lambda node, g, i: g * (node + 1))
log = _define("Log", np.log, lambda node, g, i: g / node.args[0])
log1p = _define("Log1p", np.log1p, lambda node, g, i: g / (node.args[0] + 1))
sqrt = _define("Sqrt", np.sqrt, lambda node, g, i: g * (0.5 / node))
#: The square root, with its derivative at zero taken as zero.
safe_sqrt = _define("Sqrt", np.sqrt, _root_vjp)
sin = _define("Sin", np.sin, lambda node, g, i: g * cos(node.args[0]))
cos: Callable[..., Node] = _define("Cos", np.cos, lambda node, g, i: g * -sin(node.args[0]))
asin = _define("Asin", np.arcsin, lambda n, g, i: g / sqrt(1 - power(n.args[0], 2)))
acos = _define("ACos", np.arccos, lambda n, g, i: -g / sqrt(1 - power(n.args[0], 2)))
atan = _define("Atan", np.arctan, lambda n, g, i: g / (1 + power(n.args[0], 2)))
tanh = _define("Tanh", np.tanh, lambda node, g, i: g * (1 - node * node))
sigmoid = _define(
    "Sigmoid", lambda x: 1 / (1 + np.exp(-x)), lambda node, g, i: g * (node * (1 - node))
)
softplus = _define(
    "Softplus", lambda x: np.logaddexp(x, 0), lambda node, g, i: g * sigmoid(node.args[0])
)
erf = _define(
    "Erf", math.erf, lambda n, g, i: g * (2 / math.sqrt(math.pi) * exp(-power(n.args[0], 2)))
)
maximum = _extreme("Maximum", np.maximum, larger=True)
minimum = _extreme("Minimum", np.minimum, larger=False)
sign = _define("Sign", np.sign)
floor = _define("Floor", np.floor)
floor_div = _define("FloorDiv", np.floor_divide)
greater = _define("Greater", np.greater, dtype=BOOL)
greater_equal = _define("GreaterEqual", np.greater_equal, dtype=BOOL)
equal = _define("Equal", np.equal, dtype=BOOL)
logical_and = _define("LogicalAnd", np.logical_and, dtype=BOOL)
logical_or = _define("LogicalOr", np.logical_or, dtype=BOOL)
logical_not = _define("LogicalNot", np.logical_not, dtype=BOOL)
bit_xor = _define("BitwiseXor", np.bitwise_xor)
#: An arithmetic shift of a signed integer.
shift_right = _define("RightShift", np.right_shift)
_integer_and = _define("BitwiseAnd", np.bitwise_and)


def bit_and(a: Operand, b: Operand) -> Node:
    a, b = align(a, b)
    return (_integer_and if a.dtype.kind in "iu" else logical_and)(a, b)


OPERATORS.update(add=add, sub=sub, mul=mul, div=div, power=power, neg=neg)
OPERATORS.update(greater=greater, greater_equal=greater_equal)
OPERATORS.update(bit_and=bit_and, bit_xor=bit_xor, shift_right=shift_right)
OPERATORS.update(logical_or=logical_or, logical_not=logical_not)
