"""Sorts the tasks of a step into groups that can run along one task axis."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from boat_ms._bilevel.loss import Batch
from boat_ms._engine.frontend.batch import FlatBatch, stack, take_apart, unstacked
from boat_ms.errors import BoatValueError
from boat_ms.tasks import Tasks, stacked_batch


class Group(NamedTuple):
    """One task, or several as stacks."""

    #: The batch of each inner level, and that of the outer loss.
    train: Sequence[Batch]
    val: Batch
    #: Which of the step's tasks these are.
    members: list[int]


def groups(batches: Sequence[Any], stackable: Callable[[Sequence[FlatBatch]], bool]) -> list[Group]:
    """``batches`` has one for each inner level, and then the outer loss's."""

    def group(parts: Sequence[Batch], members: list[int]) -> Group:
        return Group(parts[:-1], parts[-1], members)

    if not any(kinds := [isinstance(batch, Tasks) for batch in batches]):
        return [group([take_apart(batch) for batch in batches], [0])]
    if not all(kinds):
        raise BoatValueError(
            "Only one of the step's batches is a Tasks. Wrap all of them, or none."
        )
    count = len(batches[-1])
    if odd := [len(batch) for batch in batches if len(batch) != count]:
        raise BoatValueError(
            f"There are {odd[0]} training tasks and {count} validation tasks. "
            "Give one of each for every task."
        )
    wholes = [whole for whole in map(stacked_batch, batches) if whole is not None]
    if len(wholes) == len(batches):
        stacks = [unstacked(whole) for whole in wholes]
        if stackable([each.first for each in stacks]):
            return [group(stacks, list(range(count)))]
    tasks = [[take_apart(batch) for batch in task] for task in zip(*batches, strict=True)]
    alike: dict[Any, list[int]] = {}
    for i, task in enumerate(tasks):
        alike.setdefault(tuple(parts.signature for parts in task), []).append(i)
    found = []
    for members in alike.values():
        if len(members) > 1 and stackable(tasks[members[0]]):
            columns = zip(*(tasks[i] for i in members), strict=True)
            found.append(group([stack(column) for column in columns], members))
        else:
            found += [group(tasks[i], [i]) for i in members]
    return found
