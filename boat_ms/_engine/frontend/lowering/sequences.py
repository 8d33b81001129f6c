"""The CTC loss, and the kernels behind recurrent layers. Each is one Scan over time."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from boat_ms._engine.frontend.lowering.indexing import in_range
from boat_ms._engine.frontend.lowering.registry import Call, lowers
from boat_ms._engine.ir import primitives as p
from boat_ms._engine.ir.graph import INDEX, Node
from boat_ms._engine.ir.scan import row, scan

# The logarithm of zero, but finite, so that no derivative is NaN.
_NEVER = -1e30


def _log_sum(terms: Node, axis: int) -> Node:
    top = p.stop_gradient(p.largest(terms, axis))
    return p.drop_axes(top + p.log(p.total(p.exp(terms - top), axis)), [axis])


@lowers("CTCLossV2")
def _ctc(call: Call, scores: Node, targets: Node, *lengths: Any) -> Node:
    """The forward algorithm, over each target with a blank around every label."""
    (steps, batch, classes), longest, blank = scores.shape, targets.shape[1], call.op.blank
    frames, labels = (
        p.reshape(
            in_range(n if isinstance(n, Node) else p.constant(call.static(n)), most + 1), (-1, 1)
        )
        for n, most in zip(lengths, (steps, longest), strict=True)
    )
    targets = in_range(p.where(p.arange(longest) < labels, targets, blank), classes)
    states = p.stack([p.full(targets.shape, blank, INDEX), targets], 2)
    states, count = p.pad(p.reshape(states, (batch, -1)), 1, 0, 1, blank), 2 * longest + 1
    emitted = p.take_along(scores, p.broadcast(states, (steps, batch, count)), 2)
    emitted = p.cast(emitted, np.promote_types(scores.dtype, "f"))
    emitted = p.where(emitted < _NEVER, _NEVER, emitted)

    def delayed(x: Node, by: int, fill: float) -> Node:
        return p.narrow(p.pad(x, 1, by, 0, fill), 1, 0, count)

    may_skip = ~p.equal(states, delayed(states, 2, blank))

    def step(t: Node, alpha: Node) -> tuple[list[Node], list[Node]]:
        ways = [
            alpha,
            delayed(alpha, 1, _NEVER),
            p.where(may_skip, delayed(alpha, 2, _NEVER), _NEVER),
        ]
        return [p.where(t < frames, _log_sum(p.stack(ways), 0) + row(emitted, t), alpha)], []

    start = p.pad(p.full((batch, 1), 0, emitted.dtype), 1, 0, count - 1, _NEVER)
    (alpha,), _ = scan(step, [start], steps)
    final = (p.arange(count) <= 2 * labels) & (p.arange(count) >= 2 * labels - 1)
    loss = -_log_sum(p.where(final, alpha, _NEVER), 1)
    return p.where(loss > -0.5 * _NEVER, math.inf, loss)


def _lstm(drive: Node, w: Node, h: Node, c: Node, order: Sequence[int]) -> list[Node]:
    """At each step: h, c, the input gate, the candidate, the forget and output gates, tanh(c)."""

    def step(t: Node, h: Node, c: Node) -> tuple[list[Node], list[Node]]:
        parts = p.split(row(drive, t) + p.matmul(h, w), [h.shape[-1]] * 4, -1)
        write, keep, show = (p.sigmoid(parts[order[k]]) for k in (0, 2, 3))
        new = p.tanh(parts[order[1]])
        c = keep * c + write * new
        h = show * p.tanh(c)
        return [h, c], [h, c, write, new, keep, show, p.tanh(c)]

    return scan(
        step, [p.cast(p.reshape(x, x.shape[-2:]), drive.dtype) for x in (h, c)], drive.shape[0]
    )[1]


def _gru(drive: Node, w: Node, bias: Any, h: Node, reset_first: bool = True) -> list[Node]:
    """At each step: h, the update and reset gates, the candidate, and what the reset scales."""

    def step(t: Node, h: Node) -> tuple[list[Node], list[Node]]:
        a, b = (p.split(x, [h.shape[-1]] * 3, -1) for x in (row(drive, t), p.matmul(h, w) + bias))
        reset, update = [p.sigmoid(a[k] + b[k]) for k in (0, 1)][:: 1 if reset_first else -1]
        new = p.tanh(a[2] + reset * b[2])
        h = new + update * (h - new)
        return [h], [h, update, reset, new, b[2]]

    return scan(step, [p.cast(p.reshape(h, h.shape[-2:]), drive.dtype)], drive.shape[0])[1]


def _require_plain(op: Any, lengths: Any) -> None:
    usual = {"keep_prob": 1.0, "cell_clip": -1.0, "num_proj": 0, "time_major": True}
    usual |= {"use_peephole": False, "reset_after": True, "cell_depth": 1, "forget_bias": 0.0}
    if lengths is not None or any(op.attrs.get(name, v) != v for name, v in usual.items()):
        raise NotImplementedError


@lowers("DynamicRNN", kernel=False)
def _ascend_lstm(call: Call, x: Node, w: Node, b: Node, lengths: Any, *state: Node) -> list[Node]:
    _require_plain(call.op, lengths)
    w_in, w_state = p.split(w, [x.shape[-1], w.shape[0] - x.shape[-1]])
    results = _lstm(p.matmul(x, w_in) + b, w_state, state[0], state[1], (0, 1, 2, 3))
    return [results[0], *results]


@lowers("DynamicGRUV2", kernel=False)
def _ascend_gru(call: Call, x: Node, w_in: Node, w_state: Node, *args: Any) -> list[Node]:
    b_in, b_state = (0 if b is None else b for b in args[:2])
    _require_plain(call.op, args[2])
    results = _gru(p.matmul(x, w_in) + b_in, w_state, b_state, args[3], call.op.gate_order == "rzh")
    return [results[0], *results]


def _unpacked(op: Any, x: Node, packed: Node, gates: int) -> tuple[Node, Node, Any]:
    """The inputs' drive, and the state's weight and bias, from one layer's flat weights."""
    if op.num_layers != 1 or op.bidirectional or getattr(op, "proj_size", 0):
        raise NotImplementedError
    width = gates * op.hidden_size
    sizes = [width * op.input_size, width * op.hidden_size]
    sizes += [width] * ((packed.size - sum(sizes)) // width)  # cuDNN has two biases, the CPU one
    w_in, w_state, *biases = p.split(p.reshape(packed, (-1,)), sizes)
    b_in, b_state = [*(biases if op.has_bias else ()), 0, 0][:2]
    drive = p.matmul(x, p.reshape(w_in, (width, -1)), transpose_b=True) + b_in
    return drive, p.transpose(p.reshape(w_state, (width, -1)), (1, 0)), b_state


def _last(x: Node) -> Node:
    return p.narrow(x, 0, x.shape[0] - 1, x.shape[0])


@lowers("LSTM")
def _packed_lstm(call: Call, x: Node, h: Node, c: Node, packed: Node) -> list[Node]:
    drive, w, bias = _unpacked(call.op, x, packed, 4)
    hs, cs, *_ = _lstm(drive + bias, w, h, c, (0, 2, 1, 3))
    return [hs, _last(hs), _last(cs)]


@lowers("CudnnGRU", kernel=False)
def _packed_gru(call: Call, x: Node, h: Node, packed: Node) -> list[Node]:
    hs = _gru(*_unpacked(call.op, x, packed, 3), h)[0]
    return [hs, _last(hs), *[p.full((1, 1), 0, x.dtype)] * 2]  # the last two are workspaces
