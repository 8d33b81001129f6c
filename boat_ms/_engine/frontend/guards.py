"""Guards the Python values that a trace has frozen."""

from __future__ import annotations

import contextlib
import operator
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

from mindspore import Parameter, nn

from boat_ms._engine.frontend.reach import ABSENT, PLAIN, Slot
from boat_ms.errors import BoatRuntimeError

_WRITING: weakref.WeakSet[Guard] = weakref.WeakSet()


def _read(slot: Slot) -> Any:
    try:
        return slot.read(*slot.args)
    except (IndexError, ValueError):  # a list has shrunk, or a variable was deleted
        return ABSENT


def _equal(slot: Slot, new: Any, old: Any) -> bool:
    if new is old or type(new) is not type(old):
        return new is old
    if isinstance(old, list) and not slot.stored:
        return len(new) == len(old) and all(map(_equal_key, new, old))
    return (not slot.stored or isinstance(old, PLAIN)) and bool(new == old)


def _equal_key(new: Any, old: Any) -> bool:
    return new is old or (isinstance(old, (*PLAIN, tuple)) and new == old)


class Guard:
    """Tells which slots have changed since it was made."""

    def __init__(self, slots: Iterable[Slot]) -> None:
        # Slots with one reader are read by one `map`, with no Python call for each.
        groups: dict[Hashable, list[Slot]] = defaultdict(list)
        for slot in {slot.place: slot for slot in slots}.values():
            groups[slot.stored, slot.read, len(slot.args)].append(slot)
        self._groups = [
            (group, list(zip(*(slot.args for slot in group), strict=True)), list(map(_read, group)))
            for group in groups.values()
        ]
        self._written: set[Hashable] = set()

    def changed(self) -> list[Slot]:
        found = []
        for slots, columns, olds in self._groups:
            news = map(slots[0].read, *columns)
            try:
                if all(map(operator.is_, news, olds)) if slots[0].stored else list(news) == olds:
                    continue
            except (IndexError, ValueError, TypeError):
                pass
            for i, (slot, old) in enumerate(zip(slots, olds, strict=True)):
                if _equal(slot, new := _read(slot), old):
                    olds[i] = new
                else:
                    found.append(slot)
        return found

    def accept(self, chosen: Callable[[Slot], bool] = lambda slot: True) -> None:
        """Compare these slots with their present values from now on."""
        for slots, _, olds in self._groups:
            olds[:] = [_read(s) if chosen(s) else old for s, old in zip(slots, olds, strict=True)]

    def allow_writes(self) -> None:
        """After a run that gave the same graph: what it changed is a log or a cache.

        Later runs of a loss may change those slots again. A change by anything else still counts.
        """
        if changed := {slot.place for slot in self.changed()}:
            self._written |= changed
            self.accept(lambda slot: slot.place in changed)
            _WRITING.add(self)

    @contextlib.contextmanager
    def excusing(self) -> Iterator[None]:
        intact = self._written - {slot.place for slot in self.changed()}
        try:
            yield
        finally:
            self.accept(lambda slot: slot.place in intact)


@contextlib.contextmanager
def running_a_loss() -> Iterator[None]:
    """A block whose writes to logs and caches do not put other traces out of date."""
    with contextlib.ExitStack() as stack:
        for guard in list(_WRITING):
            stack.enter_context(guard.excusing())
        yield


class Owners:
    """Guards that Cells still hold the Parameters that are being trained."""

    def __init__(self, parameters: Sequence[Parameter]) -> None:
        self._ids = set(map(id, parameters))
        self._held: dict[int, tuple[nn.Cell, list[Parameter]]] = {}

    def add(self, cells: Iterable[nn.Cell]) -> None:
        covered = {id(q) for _, held in self._held.values() for q in held}
        for cell in cells:  # parents come first
            held = [q for q in cell.get_parameters() if id(q) in self._ids - covered]
            if held:
                self._held.setdefault(id(cell), (cell, []))[1].extend(held)
                covered.update(map(id, held))

    def check(self) -> None:
        for cell, held in self._held.values():
            present = set(map(id, cell.get_parameters()))
            for parameter in held:
                if id(parameter) not in present:
                    raise BoatRuntimeError(
                        f"Parameter {parameter.name!r} is being trained, but {type(cell).__name__} "
                        "no longer holds it, so its gradient would be zero. To change its value, "
                        "use `ops.assign`. To train a new Parameter, build the optimizers again."
                    )
