"""Exchanges among the workers, in which a failure on one reaches all.

Every exchange begins with a frame of one size. A worker that fails sends its error as such a frame,
which the others get wherever they next exchange, so nobody waits for ever.
"""

from __future__ import annotations

import contextlib
import json
import struct
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from mindspore import Tensor, ops

from boat_ms._mindspore import compiler
from boat_ms.callbacks import CancelEpoch, CancelFit, CancelStep
from boat_ms.errors import BoatRuntimeError, BoatValueError, CheckpointError, NonFiniteError

_HEADER = struct.Struct("<III")  # the kind of failure, the place, the length of the message
#: A sum of up to this many entries travels in a frame, which has room for a short message too.
_FRAMED = 1024
_ROOM = 4 * _FRAMED + 1024
# What is raised on the other workers for each kind. Of several, the first in this list wins.
_FAILURES: tuple[type[BaseException], ...] = (
    KeyboardInterrupt,
    CheckpointError,
    BoatValueError,
    BoatRuntimeError,
    NonFiniteError,
    CancelFit,
    CancelEpoch,
    CancelStep,
)
_FINE = len(_FAILURES)
_SHARED = "_boat_all_workers_know"


def _words(data: bytes, length: int) -> Tensor:
    """As int32, which the collectives carry unchanged."""
    return Tensor.from_numpy(np.frombuffer(data.ljust(length + -length % 4), np.int32).copy())


def known_to_all(error: BaseException) -> BaseException:
    setattr(error, _SHARED, True)
    return error


class Channel:
    """All workers must make the same exchanges, each named by its ``place``, in the same order."""

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self._gather, self._reduce = ops.AllGather(), ops.AllReduce()
        self._broadcast = ops.Broadcast(0)

    def gather_bytes(self, place: str, message: bytes = b"") -> list[bytes]:
        """Every worker's message."""
        frames = self._frames(_FINE, place, message)
        if (failure := self._failure(frames)) is not None:
            raise failure
        if len({mark for _, mark, _, _ in frames}) > 1:
            raise known_to_all(
                BoatRuntimeError(
                    f"The workers are out of step: worker {self.rank} is at {place}, and another "
                    "is elsewhere. All must make the same calls, with the same models, methods "
                    "and inner callbacks."
                )
            )
        lengths = [length for _, _, length, _ in frames]
        rows = [row for *_, row in frames]
        if max(lengths) > _ROOM:
            rows = self._rows(message, max(lengths))
        return [row[:length] for row, length in zip(rows, lengths, strict=True)]

    def gather(self, place: str, value: Any) -> list[Any]:
        """Every worker's value, which JSON can hold."""
        return [json.loads(row) for row in self.gather_bytes(place, json.dumps(value).encode())]

    def sum(self, place: str, tensor: Tensor, value: Any = None) -> tuple[Tensor, list[Any]]:
        """The sum of a float32 Tensor, the same to the last bit on every worker.

        Every worker's ``value`` comes with it, which saves the exchange of a `gather`.
        """
        message, framed = json.dumps(value).encode(), tensor.size <= _FRAMED
        entries = tensor.asnumpy().tobytes() if framed else b""
        rows = self.gather_bytes(f"{place} of shape {tensor.shape}", entries + message)
        values = [json.loads(row[len(entries) :]) for row in rows]
        if not framed:
            with compiler.blocking():
                return self._reduce(tensor), values
        with np.errstate(all="ignore"):
            total = np.sum([np.frombuffer(row, np.float32, tensor.size) for row in rows], axis=0)
        return Tensor.from_numpy(total.reshape(tensor.shape)), values

    def broadcast(self, place: str, data: bytes) -> bytes:
        """The first worker's data, of the same length as everyone's."""
        self.gather_bytes(f"{place} of {len(data)} bytes")
        if not data:
            return data
        return bytes(self._broadcast((_words(data, len(data)),))[0].asnumpy().data)[: len(data)]

    @contextlib.contextmanager
    def together(self, place: str) -> Iterator[None]:
        """A block that ends in the same way on all workers."""
        try:
            yield
        except BaseException as error:
            if getattr(error, _SHARED, False):
                raise
            kinds = (i for i, kind in enumerate(_FAILURES) if isinstance(error, kind))
            kind = next(kinds, _FAILURES.index(BoatRuntimeError))
            text = str(error) if isinstance(error, _FAILURES) else repr(error)
            frames = self._frames(kind, place, text.encode(errors="replace"))
            if min(frames)[0] < kind and (graver := self._failure(frames)) is not None:
                raise graver from error
            known_to_all(error)
            raise
        self.gather_bytes(place)

    def _rows(self, data: bytes, length: int) -> list[bytes]:
        with compiler.blocking():
            table = self._gather(_words(data, length)).asnumpy().reshape(self.size, -1)
        return [row.tobytes() for row in table]

    def _frames(self, kind: int, place: str, message: bytes) -> list[Any]:
        frame = _HEADER.pack(kind, zlib.crc32(place.encode()), len(message)) + message[:_ROOM]
        rows = self._rows(frame, _HEADER.size + _ROOM)
        return [(*_HEADER.unpack_from(row), row[_HEADER.size :]) for row in rows]

    def _failure(self, frames: list[Any]) -> BaseException | None:
        rank = min(range(self.size), key=lambda rank: frames[rank][0])
        kind, _, length, message = frames[rank]
        if kind == _FINE:
            return None
        text = message[:length].decode(errors="replace")
        return known_to_all(_FAILURES[kind](f"On worker {rank}: {text}"))
