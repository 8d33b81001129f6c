"""Notices when what a loss reads beside its arguments changes in the middle of a solve."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from mindspore import Tensor

from boat_ms._engine.frontend.trace import Trace
from boat_ms._engine.transforms.lazy import Array
from boat_ms._engine.transforms.objective import Objective

#: Tells whether something has changed since it was made.
Guard = Callable[[], bool]


def tensors_of(trace: Trace, data: Sequence[Any]) -> Guard:
    """For a compiled loss, whose objectives all read the user's Tensors' own memory."""
    read = [t for t in (*trace.captured, *data) if isinstance(t, Tensor)]
    fixed = [t for t in read if not any(t is q for q in trace.statistics)]
    before = [(tensor, tensor.asnumpy().tobytes()) for tensor in fixed]
    return lambda: any(tensor.asnumpy().tobytes() != old for tensor, old in before)


def results_of(loss: Objective, x: Array, y: Array) -> Guard:
    """For an uncompiled loss, which may read anything: it must give the same at this point."""

    def results() -> list[np.ndarray]:
        again = loss.redrawn(0)  # which remembers no earlier answer
        return [again.value(x, y).numpy(), again.grad_y(x, y).numpy()]

    before = results()
    return lambda: any(
        np.linalg.norm(new - old) > 1e-5 * np.linalg.norm(old)
        for new, old in zip(results(), before, strict=True)
    )
