"""Inside a trace, MindSpore's own transforms are the engine's.

Its ``jvp``, ``vjp``, ``jacrev`` and ``jacfwd`` are written with the three operations here.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from mindspore import Parameter

from boat_ms._engine.frontend import tracer as tracing
from boat_ms._engine.frontend.sandbox import Original, Sandbox, substitutes
from boat_ms._engine.transforms.nested import derivatives, mapping
from boat_ms._mindspore import transforms
from boat_ms.errors import UnsupportedOperationError


@substitutes(*transforms.GRADIENTS)
def _gradient(
    box: Sandbox, original: Original, op: Any, fn: Any, weights: Any = None, *position: Any
) -> Callable[..., Any]:
    positions, flags, reruns = transforms.gradient_options(op, *position)
    held = weights if isinstance(weights, Parameter | None) else tuple(weights)
    options = derivatives.Gradient(positions, held if op.get_by_list else None, **flags)

    def call(*args: Any, **kwargs: Any) -> Any:
        if (tracer := tracing.current()) is None:  # it was kept, and is called after the trace
            return original(op, fn, weights, *position)(*args, **kwargs)
        draws = len(tracer.box.noise.draws)
        result = derivatives.gradient(fn, options, *args, **kwargs)
        if reruns and len(tracer.box.noise.draws) > draws:
            raise UnsupportedOperationError(
                "Inside a traced function, `mindspore.vjp` would draw other random numbers for "
                "its gradient than for its value. Use `boat_ms.func.vjp`."
            )
        return result

    return original(op, fn, weights, *position) if tracing.current() is None else call


@substitutes(transforms.Vmap)
def _vmap(
    box: Sandbox, original: Original, op: Any, fn: Any, in_axes: Any = 0, out_axes: Any = 0
) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        if tracing.current() is None:
            return original(op, fn, in_axes, out_axes)(*args, **kwargs)
        return mapping.mapped(fn, (in_axes, out_axes), *args, **kwargs)

    return call


for _owner, _name in transforms.IN_GRAPH:
    substitutes(_owner, method=_name)(lambda box, original: bool(tracing.current()) or original())
