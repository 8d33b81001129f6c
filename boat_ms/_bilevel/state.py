"""What the levels remember between steps, beside their Parameters. A step never changes it."""

from __future__ import annotations

from dataclasses import dataclass, field

from boat_ms._engine.transforms.lazy import Array
from boat_ms.methods import State


@dataclass(frozen=True)
class InnerState:
    """An inner level's."""

    #: The seed and the number of solves so far, which together key a solve's random draws.
    seed: int
    solves: int = 0
    #: The optimizer's state vectors, and how many updates it has made.
    slots: dict[str, Array] = field(default_factory=dict)
    count: int = 0
    #: Without a warm start: the parameters from which every solve starts, once there was one.
    origin: Array | None = None


@dataclass(frozen=True)
class OuterState:
    """The outer level's."""

    #: The state of each inner level's method, or None before its first step.
    methods: tuple[State | None, ...]
    #: How many hypergradients have been used. Methods run their schedules by it.
    iteration: int = 0
    #: How often each shape of step has been taken, which decides whether it is compiled.
    shapes: dict[str, int] = field(default_factory=dict)
