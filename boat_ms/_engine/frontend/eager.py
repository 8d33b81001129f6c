"""First derivatives of a function by eager MindSpore."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import mindspore as ms
from mindspore import Tensor, ops

from boat_ms._engine.frontend.sandbox import Sandbox
from boat_ms._engine.frontend.trace import UserFunction
from boat_ms._mindspore import closed_tape


@contextlib.contextmanager
def _eager_mode() -> Iterator[None]:
    """In graph mode MindSpore would compile the gradient, out of the sandbox's reach."""
    graph = ms.get_context("mode") == ms.GRAPH_MODE
    try:
        if graph:
            ms.set_context(mode=ms.PYNATIVE_MODE)
        yield
    finally:
        if graph:
            ms.set_context(mode=ms.GRAPH_MODE)


def value_and_gradients(
    function: UserFunction,
    batch: Any,
    key: Sequence[int],
    weights: Tensor | None = None,
    box: Sandbox | None = None,
) -> tuple[Tensor, list[Tensor]]:
    """The function's values, and the gradient of their weighted sum in each of its parameters."""
    free = [q for q in function.parameters if q.requires_grad]
    values: list[Tensor] = []

    def run() -> Tensor:
        values.append(function.run(batch))
        return (values[0] if weights is None else values[0] * weights).reshape(-1).sum()

    with (box or Sandbox(key, function.batch_norm)).active(), _eager_mode():
        grads = closed_tape.gradients(run, free) if free else []
        if not free:
            run()
    found = dict(zip(map(id, free), grads, strict=True))
    listed = [found[id(q)] if id(q) in found else ops.zeros_like(q) for q in function.parameters]
    return ops.stop_gradient(values[0]), listed
