"""A batch of tasks, for meta-learning."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from boat_ms._engine.frontend import batch as batches
from boat_ms._support import tree
from boat_ms.errors import BoatTypeError, BoatValueError

__all__ = ["Tasks"]


class Tasks(Sequence[Any]):
    """One batch for each of several tasks. Pass it in place of both batches of a step.

    Every task starts from the same inner parameters, the hypergradients are averaged, and nothing
    of the inner level is written back. Tasks of equal shapes run together along a task axis, with
    no change to the model.

    Args:
        tasks: The batches.

    Example:
        >>> import numpy as np
        >>> from boat_ms import Tasks
        >>> len(Tasks([(np.ones((5, 3)), np.zeros(5)) for _ in range(4)]))
        4
        >>> Tasks.stacked((np.ones((4, 5, 3)), np.zeros((4, 5))))[0][0].shape
        (5, 3)
    """

    def __init__(self, tasks: Iterable[Any]) -> None:
        if isinstance(tasks, dict) or batches.is_data(tasks) or not isinstance(tasks, Iterable):
            raise BoatTypeError(
                f"Tasks takes a list with one batch for each task, not {type(tasks).__name__}. "
                "For arrays that already have a task axis, use Tasks.stacked."
            )
        # An iterator may refill one buffer for each task.
        self._tasks = list(tasks if isinstance(tasks, Sequence) else map(batches.owned, tasks))
        self._whole: batches.FlatBatch | None = None
        self._count = len(self._tasks)
        if not self._count:
            raise BoatValueError("Tasks is empty. Give it at least one batch.")

    @classmethod
    def stacked(cls, batch: Any) -> Tasks:
        """Tasks from one batch whose arrays all have a leading task axis. This copies least."""
        whole = batches.take_apart(batch)
        lengths: set[tuple[int, ...]] = {getattr(array, "shape", ())[:1] for array in whole.data}
        if len(lengths) != 1 or lengths & {(), (0,)}:
            raise BoatValueError(
                "Tasks.stacked needs arrays whose first axes all count the tasks, but the shapes "
                f"are {[getattr(array, 'shape', ()) for array in whole.data]}."
            )
        tasks = cls([None])
        tasks._whole, tasks._count = whole, lengths.pop()[0]
        return tasks

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        if self._whole is None:
            return self._tasks[index]
        if isinstance(index, slice):
            return [self[i] for i in range(self._count)[index]]
        at = range(self._count)[index]
        return batches.map_data(lambda array: array[at, ...], self._whole.batch)

    def __repr__(self) -> str:
        return f"Tasks({self._count} tasks)"


def stacked_batch(tasks: Tasks) -> batches.FlatBatch | None:
    """Internal: the one batch that ``Tasks.stacked`` was given."""
    return tasks._whole  # noqa: SLF001


def map_tasks(function: Callable[[Any], Any], batch: Any) -> Any:
    """Internal: apply a function of a batch to it, or within each ``Tasks`` in it."""

    def mapped(tasks: Tasks) -> Tasks:
        whole = stacked_batch(tasks)
        return (
            Tasks([*map(function, tasks)])
            if whole is None
            else Tasks.stacked(function(whole.batch))
        )

    return tree.map(mapped, function(batch), Tasks)
