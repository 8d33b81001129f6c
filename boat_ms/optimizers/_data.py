"""Draws batches from a user's data without end, and knows its place in it."""

from __future__ import annotations

import abc
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any, NamedTuple

import mindspore.dataset as ds
import numpy as np

from boat_ms._engine.frontend.batch import is_data, owned
from boat_ms.errors import BoatTypeError, BoatValueError
from boat_ms.tasks import Tasks, map_tasks

_END = object()


def one_pass(data: Any) -> Iterator[Any]:
    return Stream("data", data).whole_pass()


def random_state() -> tuple[Any, Any]:
    """The global generators, from which users' data often draws."""
    return random.getstate(), np.random.get_state()


def set_random_state(state: Any) -> None:
    random.setstate(state[0])
    np.random.set_state(state[1])


class Position(NamedTuple):
    """A place in a stream. Each number counts batches from the stream's start."""

    drawn: int = 0
    #: Where passes were given up.
    cuts: tuple[int, ...] = ()
    #: Where the latest pass began, and the global random state that may have shuffled it.
    pass_start: int = 0
    random: Any = None


def check_data(name: str, data: Any) -> None:
    # A tuple of arrays is one batch far more often than it is several.
    bare = isinstance(data, tuple) and any(map(is_data, data))
    if bare or is_data(data) or isinstance(data, Mapping | Tasks | str):
        raise BoatTypeError(f"`{name}` looks like one batch. Pass several, or `[batch]`.")
    if not isinstance(data, Iterable) and not hasattr(data, "__getitem__"):
        raise BoatTypeError(
            f"`{name}` must be a mindspore.dataset pipeline or a list of batches, not {data!r}."
        )


class EndlessError(BoatTypeError):
    """Raised by ``len`` of a sampler whose pass never ends."""


def is_endless(data: Any) -> bool:
    if isinstance(data, ds.Dataset):  # it may read itself through to find its length
        return False
    try:
        len(data)
    except Exception as error:
        return isinstance(error, EndlessError)
    return False


class Reshuffled(abc.ABC):
    """Data of this package whose order depends on how many passes it has given."""

    @abc.abstractmethod
    def rewind(self) -> None:
        """Make the next pass the first again."""


class Stream:
    """The batches of ``data``, pass after pass."""

    def __init__(self, name: str, data: Any) -> None:
        check_data(name, data)
        self.name, self.data = name, data
        #: Batches handed out.
        self.drawn = 0
        self._iterator: Iterator[Any] | None = None
        self._ahead: list[Any] = []
        self._cuts: tuple[int, ...] = ()
        self._start: tuple[int, Any] = (0, None)
        self._pipeline: Any = None
        self._plain = isinstance(data, list | tuple)

    def position(self) -> Position:
        return Position(self.drawn, self._cuts, *self._start)

    def whole_pass(self) -> Iterator[Any]:
        """The batches of a new pass."""
        self.give_up_pass()
        start = self.drawn
        while not self.pass_ended_since(start):
            yield self.draw()

    def pass_ended_since(self, drawn: int) -> bool:
        """Whether the pass is over that gave the batch after the first ``drawn``."""
        if self.drawn == drawn:
            return False
        self._look_ahead()
        return self._iterator is None or self._start[0] > drawn

    def give_up_pass(self) -> None:
        """Make the next batch the first of a new pass."""
        self._look_ahead()
        if self._iterator is not None:
            self._iterator, self._pipeline, self._ahead = None, None, []
            self._cuts += (self.drawn,)

    def length(self) -> int | None:
        if isinstance(self.data, ds.Dataset):
            return int(self.data.get_dataset_size())
        try:
            return len(self.data) if isinstance(self.data, Sized) else None
        except TypeError:  # an endless sampler
            return None

    def _look_ahead(self) -> None:
        """Close the present pass if it has no more batches."""
        if self._iterator is not None and not self._ahead:
            item = next(self._iterator, _END)
            if item is _END:
                self._iterator = None
            else:
                self._ahead.append(item)

    def draw(self) -> Any:
        self._look_ahead()
        if self._iterator is None:
            self._start = self.drawn, None if self._plain else random_state()
            self._iterator = self._new_pass()
            if (item := next(self._iterator, _END)) is _END:
                self._iterator = None
                raise BoatValueError(
                    f"`{self.name}` ran out and gave nothing when restarted. A generator can be "
                    "read once: pass a list, a dataset, or an object with `__iter__`."
                    if self.drawn
                    else f"`{self.name}` has no batches."
                )
            self._ahead.append(item)
        self.drawn += 1
        return self._ahead.pop()

    def go_to(self, place: Position) -> None:
        """Read through to a saved place, so that data shuffles as it did then."""
        if self._plain and self.data:
            self.drawn, self._cuts = place.pass_start, place.cuts
        cuts = set(place.cuts)
        while self.drawn < place.drawn:
            if self.drawn == place.pass_start and place.random is not None:
                self._look_ahead()
                set_random_state(place.random)
            self.draw()
            if self.drawn in cuts:
                self.give_up_pass()
        self._cuts = place.cuts

    def _new_pass(self) -> Iterator[Any]:
        if not isinstance(self.data, ds.Dataset):
            # A loader may refill its buffers while a step still needs an earlier batch.
            return iter(self.data) if self._plain else (map_tasks(owned, b) for b in self.data)
        # One iterator for all passes: under a seed, each new one would shuffle as the first did.
        if self._pipeline is None:
            self._pipeline = self.data.create_tuple_iterator(num_epochs=-1)
        return map(tuple, self._pipeline)


def drawing(batches: Iterable[Any] | None) -> Callable[[], Any] | None:
    """A function that gives the next of a user's ``later_batches``."""
    if batches is None:
        return None
    check_data("later_batches", batches)
    iterator = iter(batches.create_tuple_iterator() if isinstance(batches, ds.Dataset) else batches)

    def draw() -> Any:
        if (batch := next(iterator, _END)) is _END:
            raise BoatValueError(
                "`later_batches` ran out. Give one for each inner step after the first."
            )
        return batch if isinstance(batches, list | tuple) else owned(batch)

    return draw
