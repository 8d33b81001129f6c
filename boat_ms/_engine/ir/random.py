"""A counter-based random stream: each number is a hash of a key and its position.

The same integer arithmetic serves NumPy arrays and nodes, so a graph draws what a trace drew.
A key is two int32 words.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from boat_ms._engine.ir import primitives as p
from boat_ms._engine.ir.graph import FLOAT, INDEX, Node, Shape

#: "uniform" (on [0, 1)) or "normal", and a shape.
Draw = tuple[str, Shape]


def _mix(h: Any) -> Any:
    """MurmurHash3's finaliser. The masks make the shifts logical."""
    h = (h ^ (h >> 16) & 0xFFFF) * (0x85EBCA6B - (1 << 32))
    h = (h ^ (h >> 13) & 0x7FFFF) * (0xC2B2AE35 - (1 << 32))
    return h ^ (h >> 16) & 0xFFFF


def key(seed: int | Sequence[int]) -> np.ndarray:
    return np.random.SeedSequence(seed).generate_state(2).view(INDEX)


def fold(key: Any, n: Any) -> Any:
    """The ``n``-th of the keys that derive from this one."""
    return _mix(key + n) ^ key * 0x2545F491


def _uniform(key: Any, shape: Shape) -> Any:
    if isinstance(key, Node):
        steps = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        axes = (p.arange(n, a, len(shape), steps[a]) for a, n in enumerate(shape))
        first, second = (p.reshape(word, ()) for word in p.split(key, [1, 1]))
        return p.cast(_mix(_mix(sum(axes, first)) ^ second) & 0xFFFFFF, FLOAT) * 2.0**-24
    bits = _mix(_mix(np.arange(math.prod(shape), dtype=INDEX) + key[:1]) ^ key[1:]) & 0xFFFFFF
    return (bits.astype(FLOAT) * FLOAT.type(2.0**-24)).reshape(shape)


def draw(key: Any, index: int, kind: str, shape: Shape) -> Any:
    """The ``index``-th draw under a key."""
    first = _uniform(fold(key, 2 * index), shape)
    if kind == "uniform":
        return first
    m: Any = p if isinstance(key, Node) else np
    angle = _uniform(fold(key, 2 * index + 1), shape) * (2 * math.pi)
    return m.sqrt(-2 * m.log(1 - first)) * m.cos(angle)  # Box and Muller's transform


def draws(key: Node, *, kinds: Sequence[Draw]) -> list[Node]:
    return [draw(key, index, *kind) for index, kind in enumerate(kinds)]
