"""The second derivative of one foreign operation, as central differences in the graph."""

from __future__ import annotations

import numpy as np

from boat_ms._engine.ir import foreign
from boat_ms._engine.ir import primitives as p
from boat_ms._engine.ir.graph import Node


def pullback_vjp(f: foreign.Kernel, along: int, node: Node, v: Node, i: int, double: bool) -> Node:
    """The vjp of ``node``, which is the pullback ``g' df/dx`` of ``f`` in its argument ``along``.

    Mixed derivatives commute, so that is the derivative in the direction ``v`` of the pullback in
    argument ``i``; or, if that argument is ``g``, of ``f`` itself.
    """
    last = len(node.args) - 1
    kernel = f if i == last else f.pullback(i, *node.args[last].kind)
    args = [p.cast(a, np.float64) if double and a.is_float else a for a in node.args]
    x, v = args[along], p.cast(v, args[along].dtype)
    # About the cube root of the precision, relative to the typical entry.
    typical, longest = p.mean(p.absolute(x), keep=False), p.reshape(p.largest(p.absolute(v)), ())
    reach = (1e-6 if x.dtype == np.float64 else 3e-3) * p.where(typical > 0, typical, 1)
    reach, longest = p.stop_gradient(reach), p.stop_gradient(p.where(longest > 0, longest, 1))

    def at(sign: int) -> Node:
        moved = [*args[:along], x + v / longest * (sign * reach), *args[along + 1 :]]
        return foreign.call(kernel, moved[:last] if i == last else moved, *args[i].kind)

    return p.cast((at(1) - at(-1)) / (2 * reach) * longest, node.args[i].dtype)
