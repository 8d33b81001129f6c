"""What the optimizers ask of the workers. A process that is alone answers at no cost."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from mindspore import Parameter, Tensor

from boat_ms import distributed
from boat_ms._bilevel import samples
from boat_ms._bilevel.loss import Batch, Key, Loss
from boat_ms._engine.frontend.batch import FlatBatch, take_apart
from boat_ms._mindspore import compiler, storage
from boat_ms._support import checks
from boat_ms.distributed import _samples
from boat_ms.distributed._channel import Channel, known_to_all
from boat_ms.errors import BoatRuntimeError, BoatTypeError, BoatValueError
from boat_ms.methods._objective import Objective
from boat_ms.tasks import Tasks, stacked_batch

_NOTHING = contextlib.nullcontext()

#: By name: a weighted sum and its weight.
Sums = dict[str, Any]


class Portion(NamedTuple):
    """This worker's part of a step."""

    batches: Sequence[Any]
    #: Whether any worker's callbacks want the step's details.
    detailed: bool = False
    #: Under ``Tasks``: how many come before this worker's, how many there are, and its weight.
    before: int = 0
    total: int = 1
    weight: float = 1.0


class Communicator:
    """One process."""

    several = sharded = False
    first, size = True, 1

    def together(self, place: str) -> contextlib.AbstractContextManager[None]:
        """A block that ends in the same way on all workers."""
        return _NOTHING

    def barrier(self, place: str) -> None:
        """Raise what another worker has raised before this place."""

    def gather(self, place: str, value: Any) -> list[Any]:
        """Every worker's value."""
        return [value]

    def sum(self, place: str, tensor: Tensor, value: Any) -> tuple[Tensor, list[Any]]:
        """The sum of all workers' Tensors, and every worker's value."""
        return tensor, [value]

    def align(self, parameters: Iterable[Parameter]) -> None:
        """Take the first worker's values."""

    def begin(self, batches: Sequence[Any], state: Sequence[Parameter], detailed: bool) -> Portion:
        """Begin work on these batches, from parameters that all workers must agree on."""
        return Portion(batches, detailed)

    def own(self, batch: Any) -> Any:
        """This worker's part of a batch."""
        return batch

    def bind(self, loss: Loss, batch: Batch, key: Key) -> Objective:
        """The loss over all workers' samples."""
        return loss.bind(batch, key)

    def pooled(self, sums: Sums) -> Sums:
        """Sums over all validation batches, of which each worker has seen all or its own."""
        if not self.sharded:
            return sums
        every = self.gather("the end of validation", sums)
        names = dict.fromkeys(name for each in every for name in each)
        return {n: np.sum([each[n] for each in every if n in each], 0).tolist() for n in names}


ALONE = Communicator()


class _Workers(Communicator):
    several = True

    def __init__(self, options: distributed.DataParallel) -> None:
        self._channel = Channel(distributed.rank(), distributed.size())
        self.first, self.sharded = self._channel.rank == 0, options.sharded
        self.size = distributed.size()
        self._check, self._begun = options.check, 0
        #: The losses checked in this step, or None if none is due.
        self._checked: set[int] | None = None

    def together(self, place: str) -> contextlib.AbstractContextManager[None]:
        return self._channel.together(place)

    def barrier(self, place: str) -> None:
        self._channel.gather_bytes(place)

    def gather(self, place: str, value: Any) -> list[Any]:
        return self._channel.gather(place, value)

    def sum(self, place: str, tensor: Tensor, value: Any) -> tuple[Tensor, list[Any]]:
        return self._channel.sum(place, tensor, value)

    def align(self, parameters: Iterable[Parameter]) -> None:
        pairs = [(q, q.asnumpy()) for q in parameters]
        data = self._channel.broadcast("parameters", b"".join(a.tobytes() for _, a in pairs))
        start = 0
        for parameter, old in pairs:
            new = np.frombuffer(data, old.dtype, old.size, start).reshape(old.shape)
            storage.write(parameter, new)
            start += old.nbytes

    def begin(self, batches: Sequence[Any], state: Sequence[Parameter], detailed: bool) -> Portion:
        self._begun += 1
        due = self._check and checks.is_due(self._begun)
        self._checked = set() if due else None
        own, tasks = [self.own(batch) for batch in batches], isinstance(batches[0], Tasks)
        marks = [
            _digest(state) if due else None,
            _digest(_arrays(batches)) if due and not self.sharded else None,
        ]
        found = self.gather("a step's start", [len(own[0]) if tasks else 1, detailed, *marks])
        counts, wishes, *digests = zip(*found, strict=True)
        for each, problem in zip(digests, _DISAGREEMENTS, strict=True):
            if len(set(each) - {None}) > 1:
                self._begun -= 1  # so that it fails again
                raise known_to_all(BoatRuntimeError(problem))
        before, total = sum(counts[: self._channel.rank]), sum(counts)
        weight = counts[self._channel.rank] / total
        if tasks and not self.sharded and own[0] is batches[0]:
            before, total = 0, len(batches[0])
        return Portion(own, any(wishes), before, total, weight)

    def own(self, batch: Any) -> Any:
        if self.sharded:
            return batch
        tasks, rank, size = isinstance(batch, Tasks), self._channel.rank, self._channel.size
        parts = stacked_batch(batch) if tasks else take_apart(batch)
        total = len(batch) if tasks else samples.count(parts)  # type: ignore[arg-type]
        # Everyone takes all of a tiny batch. A part of one sample could not be checked.
        if total < (size if tasks else 2 * size):
            return batch
        start, stop = total * rank // size, total * (rank + 1) // size
        if parts is None:
            return Tasks(batch[start:stop])
        with compiler.blocking():
            part = samples.rows(parts, slice(start, stop))
        return Tasks.stacked(part) if tasks else part

    def bind(self, loss: Loss, batch: Batch, key: Key) -> Objective:
        assert isinstance(batch, FlatBatch)
        if not (count := samples.count(batch)):
            raise BoatValueError("This worker's batch is empty. Give every worker a sample.")
        own = loss.bind(batch, Key((*key.seed, self._channel.rank)))
        # A loss that is taken in micro-batches has been checked in less memory.
        if self._checked is not None and id(loss) not in self._checked and not loss.splits(batch):
            try:
                _samples.require_mean(loss.function, batch)
            except BoatValueError:
                self._begun -= 1
                raise
            self._checked.add(id(loss))
        total = sum(self.gather(f"the samples of {loss.function.name}", count))
        return _samples.Summed(own, count / total, self._channel)


_DISAGREEMENTS = (
    "The workers' parameters have come apart. Nothing was changed. Whatever writes to a parameter, "
    "a gradient or a setting must do the same on every worker.",
    "The workers were given different batches. Nothing was changed. Seed the data alike on all of "
    "them, or use DataParallel(sharded=True) if each has data of its own.",
)


def _arrays(batches: Iterable[Any]) -> Iterable[Any]:
    for batch in batches:
        yield from _arrays(batch) if isinstance(batch, Tasks) else take_apart(batch).data


def _digest(arrays: Iterable[Any]) -> int:
    digest = 0
    for array in arrays:
        host = array.asnumpy() if isinstance(array, Tensor) else np.asarray(array)
        digest = zlib.crc32(host.tobytes(), digest)
    return digest


def communicator_for(parallel: Any) -> Communicator:
    """The communicator that a user's ``parallel`` option asks for."""
    if not isinstance(parallel, distributed.DataParallel | None):
        raise BoatTypeError(
            f"`parallel` must be a boat_ms.distributed.DataParallel(), not {parallel!r}."
        )
    return ALONE if parallel is None or distributed.size() == 1 else _Workers(parallel)
