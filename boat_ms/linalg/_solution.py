"""What a linear solve returns."""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass

from boat_ms._engine.ir.graph import Node
from boat_ms._engine.transforms import xp
from boat_ms._engine.transforms.lazy import Array
from boat_ms._support import tree

Matvec = Callable[[Array], Array]
State = tuple[Array, ...]

#: Guards divisions. Its square is still a normal float32.
TINY = 1e-18


class Status(str, enum.Enum):
    """How a linear solve ended, from best to worst."""

    #: The residual is within the tolerance.
    CONVERGED = "converged"
    #: It ran all of its steps, as a truncated solve means to.
    MAX_STEPS = "max_steps"
    #: It met a direction with no curvature.
    SINGULAR = "singular"
    #: It met a direction with negative curvature.
    INDEFINITE = "indefinite"
    #: The iteration grew, because its step size is too large.
    DIVERGED = "diverged"

    @property
    def code(self) -> float:
        """The number that stands for this status in an array."""
        return float(list(Status).index(self))


@dataclass(frozen=True)
class SolveInfo:
    """How a linear solve went. Over several tasks, the worst of each figure."""

    status: Status
    #: ``|H v - b| / |b|``.
    residual: float
    iterations: int


@tree.container
@dataclass(frozen=True)
class Solution:
    """The result of a solve, still on the device."""

    value: Array
    #: A :attr:`Status.code`.
    status: Array
    #: ``|H v - b| / |b|``.
    residual: Array
    iterations: Array
    #: The largest curvature seen, from which a step size that converges follows.
    curvature: Array

    def info(self) -> SolveInfo:
        """Read the status and the residual."""
        figures = (self.status, self.residual, self.iterations)
        code, residual, iterations = (float(array.numpy().max()) for array in figures)
        return SolveInfo(list(Status)[int(code)], residual, int(iterations))


def is_set(option: object) -> bool:
    """Whether a numeric option is not zero. In a compiled step, such an option is a node."""
    return isinstance(option, Node) or bool(option)


@xp.staged
def unit(b: Array) -> tuple[Array, Array]:
    """``b`` at length one, or zero, and its length. Solvers work at this scale."""
    # Twice, since the square of a very small or very large entry leaves float32's range.
    rough = xp.sum(xp.abs(b)) + 1e-37
    length = xp.norm(b / rough)
    return b / rough / (length + TINY), rough * length
