"""Keeps the traces of a function, and decides when it must be traced again."""

from __future__ import annotations

import hashlib
import warnings
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from mindspore import Tensor

from boat_ms._engine.frontend import sandbox
from boat_ms._engine.frontend.batch import FlatBatch, differing_field
from boat_ms._engine.frontend.guards import Guard, Slot
from boat_ms._engine.frontend.trace import Graph, Trace, UserFunction
from boat_ms._engine.transforms import selfcheck
from boat_ms.errors import PerformanceWarning

_MOST_TRACES, _MOST_GRAPHS, _MOST_PLACES = 32, 64, 1000
_GRAPHS_BEFORE_WARNING = 6
_RETRACES_BEFORE_WARNING = 20
_READS_BEFORE_GIVING_UP = 3
_CHECK_EVERY = 200
#: A trace that has served this many batches was worth making.
_SETTLED = 8
_HOST = "a value read on the host"


@dataclass
class _Entry:
    trace: Trace
    watch: Guard
    #: A digest of the values that the loss read on the host, for which alone the trace holds.
    digest: bytes
    #: The captured Tensors' shapes and types, which `set_data` and `set_dtype` can change in place.
    kinds: list[tuple[Any, Any]]
    #: Whether the loss must be traced at every point.
    unsettled: bool
    #: How many new graphs in a row a value read on the host has caused.
    rereads: int
    #: How many traces in a row were out of date almost at once.
    retraces: int
    uses: int = 0


class TraceCache:
    """The checked traces of a function, one for each signature of its batch."""

    def __init__(self, function: UserFunction, *, check: bool) -> None:
        self.function, self._check = function, check
        self._entries: OrderedDict[Hashable, _Entry] = OrderedDict()
        #: The graphs seen, and whether the second derivatives of each have been checked.
        self._graphs: dict[Graph, bool] = {}
        #: Watched places that were tried, and those that the loss itself writes to. Holding a slot
        #: keeps its container alive, so that no other can take its place.
        self._probed: set[Hashable] = set()
        self._written: dict[Hashable, Slot] = {}
        self._signature: tuple[Hashable, ...] = ()
        self._warned: set[str] = set()

    def forget(self) -> None:
        """Trace again at the next use."""
        self._entries.clear()

    def lookup(self, parts: FlatBatch) -> Trace | None:
        """The trace that holds for this batch now. None if it must be traced at every point."""
        entry = self._entry(parts)
        return None if entry.unsettled else entry.trace

    def use(self, parts: FlatBatch) -> Trace | None:
        """As `lookup`, for a batch that the graph is about to run on. Some uses are checked."""
        if (entry := self._entry(parts)).unsettled:
            return None
        self._recheck(entry, parts)
        return entry.trace

    def check_curvature(self, trace: Trace, parts: FlatBatch, places: Sequence[int]) -> None:
        """Check, once for each graph, the second derivatives along the parameters in ``places``."""
        if self._check and not self._graphs.get(trace.graph):
            selfcheck.second_order(self.function, trace, parts.tensors(), places)
            self._graphs[trace.graph] = True

    def guard(self, parts: FlatBatch) -> Callable[[], bool]:
        """A function that tells whether a Python value that the trace froze has changed since."""
        entry = self._entry(parts)
        return lambda: not entry.unsettled and bool(entry.watch.changed())

    def _entry(self, parts: FlatBatch) -> _Entry:
        f = self.function
        trainable = tuple([q.requires_grad for q in f.parameters])
        key = (parts.signature, trainable, sandbox.replacements())
        old, changed = self._entries.get(key), []
        if old is None:
            cause = differing_field(self._signature, parts.signature)
        elif old.unsettled:
            return old
        elif changed := old.watch.changed():
            cause = changed[0].name
        elif _kinds(old.trace) != old.kinds:
            cause = "the shape or type of a Tensor that it reads"
        elif old.trace.reads and _digest(old.trace, parts.tensors()) != old.digest:
            cause = _HOST
        else:
            self._entries.move_to_end(key)
            return old
        self._entries.pop(key, None)
        # A loss that logs or counts changes a watched value at each run; find that out once.
        places = {slot.place for slot in changed}
        entry = self._entries[key] = self._trace(parts, cause, old, not places <= self._probed)
        self._probed |= places
        self._signature = parts.signature
        if len(self._entries) > _MOST_TRACES:
            self._entries.popitem(last=False)
        return entry

    def _trace(self, parts: FlatBatch, cause: str, old: _Entry | None, probe: bool) -> _Entry:
        f, data = self.function, parts.tensors()
        trace = f.trace_copy(parts, data)[0]
        if self._check and trace.graph not in self._graphs:
            try:
                watch = self._checked(trace, parts, data)
            except selfcheck.FrozenError:
                # A first run may fill a cache, and so differ from all later ones.
                trace = f.trace_copy(parts, data)[0]
                watch = self._checked(trace, parts, data)
        else:
            watch = self._watch(trace, parts)
            if probe and selfcheck.same(trace, f.trace_copy(parts, data)[0]):
                self._disregard(watch)
        new = trace.graph not in self._graphs
        self._graphs.setdefault(trace.graph, False)
        if len(self._graphs) > _MOST_GRAPHS:
            del self._graphs[next(iter(self._graphs))]
        rereads, retraces = (old.rereads, old.retraces) if old and old.uses < _SETTLED else (0, 0)
        rereads += new and cause == _HOST
        unsettled = bool(trace.moving) or rereads >= _READS_BEFORE_GIVING_UP
        digest = _digest(trace, data)
        entry = _Entry(trace, watch, digest, _kinds(trace), unsettled, rereads, retraces + 1)
        self._advise(entry, cause)
        return entry

    def _checked(self, trace: Trace, parts: FlatBatch, data: list[Tensor]) -> Guard:
        watch = self._watch(trace, parts)
        selfcheck.first_order(self.function, trace, parts, data)
        self._disregard(watch)
        return watch

    def _watch(self, trace: Trace, parts: FlatBatch) -> Guard:
        f = self.function
        watch = Guard([f.call, *parts.objects()], trace.cells)
        watch.ignore(self._written)
        return watch

    def _disregard(self, watch: Guard) -> None:
        """After a run that gave the same graph: what it changed, the loss does not depend on."""
        if len(self._written) + len(self._probed) > _MOST_PLACES:
            self._written, self._probed = {}, set()
        self._written |= {slot.place: slot for slot in watch.changed()}
        watch.ignore(self._written)

    def _recheck(self, entry: _Entry, parts: FlatBatch) -> None:
        """Now and then, make sure that the loss still computes what was compiled."""
        entry.uses += 1
        if not self._check or not (entry.uses in (2, 8, 32) or entry.uses % _CHECK_EVERY == 0):
            return
        if not selfcheck.same(entry.trace, self.function.trace_copy(parts, parts.tensors())[0]):
            entry.uses -= 1  # so that it fails again until `forget`
            raise selfcheck.frozen_error(self.function, "than when it was traced")
        self._disregard(entry.watch)

    def _advise(self, entry: _Entry, cause: str) -> None:
        name, trace = self.function.name.capitalize(), entry.trace
        remedy = "Pass what varies in the batch, as a float or as a Tensor of one shape."
        if entry.unsettled:
            self._warn(
                "host",
                f"{name} reads a Tensor's value on the host "
                f"{(trace.moving or list(trace.reads.values()))[0]} (`if`, `float`, `.asnumpy()` "
                "or a boolean mask), so it runs uncompiled and is traced at every step. As in "
                "eager MindSpore, no gradient flows through a value that was read. For speed, use "
                "`ops.where` or multiply by the mask.",
            )
        elif len(self._graphs) >= _GRAPHS_BEFORE_WARNING:
            self._warn(
                "recompile",
                f"{name} has been compiled {len(self._graphs)} times, now because {cause} "
                f"changed. {remedy}",
            )
        elif entry.retraces >= _RETRACES_BEFORE_WARNING:
            if cause == _HOST:
                cause, remedy = f"{cause} {next(iter(trace.reads.values()))}", "Remove that read."
            self._warn("retrace", f"{name} is traced at every step, as {cause} changes. {remedy}")

    def _warn(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warnings.warn(message, PerformanceWarning, stacklevel=2)


def _kinds(trace: Trace) -> list[tuple[Any, Any]]:
    return [(tensor.shape, tensor.dtype) for tensor in trace.captured]


def _digest(trace: Trace, data: Sequence[Tensor]) -> bytes:
    digest = hashlib.blake2b()
    graph: Graph = trace.graph
    for node, tensor in zip(graph.others, [*data, *trace.captured], strict=False):
        if node in trace.reads:
            digest.update(np.ascontiguousarray(tensor.asnumpy()).tobytes())
    return digest.digest()
