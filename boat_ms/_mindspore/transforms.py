"""The private operations behind MindSpore's gradients and its vmap."""

from __future__ import annotations

import sys
from typing import Any

from mindspore.ops.composite.base import GradOperation, _Grad, _Vmap

#: Every eager gradient, such as ``ms.grad``'s, passes through a call of one of these.
GRADIENTS = (GradOperation, _Grad)
Vmap = _Vmap

_FUNCTIONS = sys.modules["mindspore.ops.function.grad.grad_func"]
#: Where this function says yes, ``ms.vjp`` uses one of `GRADIENTS` in place of the tape.
IN_GRAPH = [(_FUNCTIONS, name) for name in ["_run_in_jit"] if hasattr(_FUNCTIONS, name)]


def gradient_options(op: Any, position: Any = 0) -> tuple[Any, dict[str, bool], bool]:
    """The positions ("all", a tuple or None), the flags, and whether it serves ``ms.vjp``."""
    flags = {"sens_param": op.sens_param}
    positions: Any = "all" if op.get_all else None if op.get_by_list else (0,)
    if not isinstance(op, _Grad):
        return positions, flags, False
    if op.get_by_position:
        positions = position if isinstance(position, tuple) else (position,)
    flags |= {"has_aux": op.has_aux, "return_ids": op.return_ids, "value": op.get_value}
    return positions, flags, op.merge_forward
