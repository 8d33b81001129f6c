"""A trace leaves gradient hooks out, so it refuses any that may change a gradient."""

from __future__ import annotations

import dis
import itertools
import types
from collections.abc import Callable, Sequence
from typing import Any

from mindspore import Tensor, ops

from boat_ms._engine.frontend.tracer import Tracer
from boat_ms._engine.ir.graph import fresh
from boat_ms._support import tree
from boat_ms.errors import UnsupportedOperationError


def require_observer(
    tracer: Tracer, hook: Callable[..., Any] | None, place: str, args: Sequence[Any], changed: int
) -> None:
    """Trace ``hook(*args)``, with gradients in place of the Tensors.

    It must give back None or ``args[changed]``, whatever their values are.
    """
    if hook is None or not _only_observes(tracer, hook, args, changed):
        raise UnsupportedOperationError(
            f"A gradient hook {place} may change the gradient, which a compiled loss would leave "
            "out. Remove it, and change inner gradients with `transform=` of the InnerOptimizer, "
            'or write its effect with `ops.stop_gradient`; or pass `mode="eager"`.'
        )


def _only_observes(
    tracer: Tracer, hook: Callable[..., Any], args: Sequence[Any], changed: int
) -> bool:
    def gradient(like: Tensor) -> Tensor:
        with tracer.paused():
            tensor = ops.ones_like(like)
        tracer.bind(tensor, fresh(tracer.node(like)))
        return tensor

    tracer.activity.roots.append(hook)
    given = tree.map(gradient, args, Tensor)
    watched, reads = tree.leaves(given[changed], Tensor), dict(tracer.reads)
    before = list(map(tracer.node, watched))
    with tracer.activity.part() as codes:
        result = hook(*given)
    after = watched if result is None else tree.leaves(result, Tensor)
    read, tracer.reads = len(tracer.reads) > len(reads), reads
    if read and not (list(map(id, after)) == list(map(id, watched)) and all(map(_is_fixed, codes))):
        return False
    return list(map(tracer.node, after)) == before


def _is_fixed(code: types.CodeType) -> bool:
    """Whether code has no branch, or returns only None and its arguments."""
    steps = list(dis.get_instructions(code))
    allowed = {None, *code.co_varnames[: code.co_argcount]}
    allowed -= {step.argval for step in steps if step.opname == "STORE_FAST"}
    return not any("JUMP" in step.opname for step in steps) or all(
        end.argval is None
        if end.opname == "RETURN_CONST"
        else last.opname.startswith("LOAD") and last.argval in allowed and not end.is_jump_target
        for last, end in itertools.pairwise(steps)
        if end.opname in ("RETURN_VALUE", "RETURN_CONST")
    )
