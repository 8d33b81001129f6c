"""Recurrent layers, as a scan over time. The inputs of all steps go through one product."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from mindspore import Tensor, ops

from boat_ms._engine.frontend.sandbox import Original, Sandbox, substitutes
from boat_ms._mindspore import layers

State = Sequence[Tensor]


def _lstm(state: State, drive: Tensor, feedback: Tensor) -> State:
    write, keep, new, show = ops.split(drive + feedback, state[0].shape[-1], 1)
    c = ops.sigmoid(keep) * state[1] + ops.sigmoid(write) * ops.tanh(new)
    return ops.sigmoid(show) * ops.tanh(c), c


def _gru(state: State, drive: Tensor, feedback: Tensor) -> State:
    a, b = (ops.split(x, state[0].shape[-1], 1) for x in (drive, feedback))
    new = ops.tanh(a[2] + ops.sigmoid(a[0] + b[0]) * b[2])
    return (new + ops.sigmoid(a[1] + b[1]) * (state[0] - new),)


_CELLS: dict[str, Callable[[State, Tensor, Tensor], State]] = {
    "LSTM": _lstm,
    "GRU": _gru,
    "RNN_TANH": lambda state, drive, feedback: (ops.tanh(drive + feedback),),
    "RNN_RELU": lambda state, drive, feedback: (ops.relu(drive + feedback),),
}


@substitutes(*layers.RECURRENT, method="construct")
def _layer(box: Sandbox, original: Original, layer: Any, x: Tensor, first: Any, *args: Any) -> Any:
    lengths, *weights = args
    w_in, w_state, b_in, b_state = (w if w is None else w.astype(x.dtype) for w in weights)
    mode = layers.RECURRENT[type(layer)]

    def step(state: State, drive: Tensor, running: Tensor | None = None) -> tuple[State, Tensor]:
        new = _CELLS[mode](state, drive, ops.dense(state[0], w_state, b_state))
        if running is None:
            return new, new[0]
        new = [ops.where(running, a, b) for a, b in zip(new, state, strict=True)]
        return new, new[0] * running.astype(x.dtype)

    arrays = [ops.dense(x, w_in, b_in)]
    if lengths is not None:
        arrays.append(ops.arange(x.shape[0]).reshape(-1, 1, 1) < lengths.reshape(1, -1, 1))
    state = [h.astype(x.dtype) for h in (first if mode == "LSTM" else [first])]
    last, outputs = box.scan(step, state, arrays)
    return outputs, tuple(last) if mode == "LSTM" else last[0]
