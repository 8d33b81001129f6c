"""Sorts the tasks of a step into groups that can run along one task axis."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from boat_ms._engine.frontend.batch import FlatBatch, Stack, stack, take_apart, unstacked
from boat_ms.errors import BoatValueError
from boat_ms.tasks import Tasks


class Group(NamedTuple):
    """One task, or several as stacks."""

    train: FlatBatch | Stack
    val: FlatBatch | Stack
    #: Which of the step's tasks these are.
    members: list[int]


def groups(train: Any, val: Any, stackable: Callable[[FlatBatch, FlatBatch], bool]) -> list[Group]:
    if not isinstance(train, Tasks) and not isinstance(val, Tasks):
        return [Group(take_apart(train), take_apart(val), [0])]
    if not isinstance(train, Tasks) or not isinstance(val, Tasks):
        raise BoatValueError(
            "Only one of the step's two batches is a Tasks. Wrap both, or neither."
        )
    if len(train) != len(val):
        raise BoatValueError(
            f"There are {len(train)} training tasks and {len(val)} validation tasks. "
            "Give one of each for every task."
        )
    if train._whole is not None and val._whole is not None:
        first, second = unstacked(train._whole), unstacked(val._whole)
        if stackable(first.first, second.first):
            return [Group(first, second, list(range(len(train))))]
    pairs = [(take_apart(a), take_apart(b)) for a, b in zip(train, val, strict=True)]
    alike: dict[Any, list[int]] = {}
    for i, (a, b) in enumerate(pairs):
        alike.setdefault((a.signature, b.signature), []).append(i)
    found = []
    for members in alike.values():
        if len(members) > 1 and stackable(*pairs[members[0]]):
            trains, vals = zip(*(pairs[i] for i in members), strict=True)
            found.append(Group(stack(trains), stack(vals), members))
        else:
            found += [Group(*pairs[i], [i]) for i in members]
    return found
