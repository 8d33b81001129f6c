"""What a step and a fit return."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from boat_ms.linalg import SolveInfo


@dataclass(frozen=True)
class StepResult:
    """The figures of one outer step. Over ``Tasks`` the losses are means.

    Attributes:
        step: The step's number, from 1 over the whole run.
        outer_loss: The outer loss at the end of the inner solve, before the outer parameters move.
        inner_loss: The inner loss at the same point.
        solve: How the linear solve went, if the method has one.
        metrics: All figures by name, with those that callbacks added.
        cancelled: Whether a callback cancelled the step before it changed anything.
        inner_residual: How far the inner parameters are from stationary: the norm of the inner
            gradient there. It is known under an implicit method, and when a callback reads it.
        task_losses: The outer loss of each of this worker's tasks.
    """

    step: int
    outer_loss: float
    inner_loss: float
    solve: SolveInfo | None = None
    metrics: dict[str, float] = field(default_factory=dict, repr=False)
    cancelled: bool = False
    inner_residual: float | None = None
    task_losses: tuple[float, ...] = field(default=(), repr=False)


class History(list[StepResult]):
    """The result of each step of a fit. ``history["outer_loss"]`` lists one figure.

    Attributes:
        epochs: For each finished epoch, the means of its figures and of its validation pass.
    """

    def __init__(self) -> None:
        super().__init__()
        self.epochs: list[dict[str, float]] = []

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, str):
            return super().__getitem__(index)
        for rows in [result.metrics for result in self], self.epochs:
            if found := [row[index] for row in rows if index in row]:
                return found
        raise KeyError(index)
