"""Keeps the traces of a function, and decides when it must be traced again."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import warnings
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from mindspore import Tensor

from boat_ms._engine.frontend import sandbox
from boat_ms._engine.frontend.activity import Activity
from boat_ms._engine.frontend.batch import FlatBatch, differing_field
from boat_ms._engine.frontend.guards import Guard, Owners
from boat_ms._engine.frontend.reach import Reach
from boat_ms._engine.frontend.trace import Graph, Trace, UserFunction
from boat_ms._engine.transforms import nested, selfcheck, shortcuts  # noqa: F401  (substitutes)
from boat_ms._mindspore import capture, pool
from boat_ms._support import checks
from boat_ms._support.notice import NOTICE
from boat_ms.errors import PerformanceWarning

_MOST_TRACES, _MOST_GRAPHS = 128, 256
_GRAPHS_BEFORE_WARNING = 6
_RETRACES_BEFORE_WARNING = 20
_READS_BEFORE_GIVING_UP = 3
_OWN_COUNTS = 4
_MAKES = "it makes a Tensor by an operation that a trace does not see"
#: A trace that has served this many batches was worth making.
_SETTLED = 8
_HOST, _UNSEEN = "a value read on the host", "something out of sight"


@dataclass
class _Entry:
    trace: Trace
    guard: Guard
    #: Why the guard may not see all that the loss reads. If so, it is traced for every use.
    blind: str | None
    #: A digest of the values that the loss read on the host, for which alone the trace holds.
    digest: bytes
    #: Whether the loss must be traced at every point.
    unsettled: bool
    #: How many new graphs in a row a value read on the host has caused.
    rereads: int
    #: How many traces in a row were out of date almost at once.
    retraces: int
    #: Counts the uses after the first, to tell when it is to be checked again.
    reuses: Iterator[int]
    uses: int = 0
    #: Whether that check is due, or has failed.
    due: bool = False


@dataclass
class Seen:
    """What is known of a function's code, whichever closure it has."""

    #: Its graphs, and whether the second derivatives of each have been checked.
    graphs: dict[Graph, bool] = field(default_factory=dict)
    #: The graphs with checked second derivatives, without their sizes.
    forms: set[Hashable] = field(default_factory=set)
    warned: set[str] = field(default_factory=set)


class TraceCache:
    """The checked traces of a function, one for each signature of its batch."""

    def __init__(self, function: UserFunction, *, check: bool, seen: Seen | None = None) -> None:
        self.function, self._check = replace(function, interpret=shortcuts.interpret), check
        self._entries: OrderedDict[Hashable, _Entry] = OrderedDict()
        seen = seen or Seen()
        self._graphs, self._forms, self._warned = seen.graphs, seen.forms, seen.warned
        self._owners = owners(function)
        self._signature: tuple[Hashable, ...] = ()
        self._reuses = itertools.count(2)

    def forget(self) -> None:
        """Trace again at the next use."""
        self._entries.clear()

    def lookup(self, parts: FlatBatch) -> Trace | None:
        """The trace that holds for this batch now. None if it must be traced at every point."""
        entry = self._entry(parts)
        return None if entry.unsettled else entry.trace

    def use(self, parts: FlatBatch) -> Trace | None:
        """As `lookup`, for a batch that the graph is about to run on. Some uses are checked."""
        if (entry := self._entry(parts, using=True)).unsettled:
            self._owners.check()
            return None
        entry.uses += 1
        if self._check and entry.uses > 1:
            shared = checks.is_due(next(entry.reuses))
            if entry.due or shared or entry.uses % checks.PERIOD == 0:
                self._recheck(entry, parts)
        return entry.trace

    def check_curvature(self, trace: Trace, parts: FlatBatch, places: Sequence[int]) -> None:
        """Check, once for each graph, the second derivatives along the parameters in ``places``."""
        if self._check and not self._graphs.get(trace.graph):
            with NOTICE.if_slow():
                selfcheck.second_order(self.function, trace, parts.tensors(), places, self._forms)
            self._graphs[trace.graph] = True

    def guard(self, parts: FlatBatch) -> Callable[[], bool]:
        """A function that tells whether a Python value that the trace froze has changed since."""
        entry = self._entry(parts)
        if entry.unsettled:
            return lambda: False
        if entry.blind:
            return lambda: not self._still_holds(entry.trace, parts)
        return lambda: bool(entry.guard.changed())

    def _entry(self, parts: FlatBatch, using: bool = False) -> _Entry:
        trainable = tuple(map(capture.TRAINABLE, self.function.parameters))
        key = (parts.signature, trainable, sandbox.replacements())
        if (old := self._entries.get(key)) is None:
            cause = differing_field(self._signature, parts.signature)
        elif old.unsettled:
            return old
        elif changed := old.guard.changed():
            cause = changed[0].name
        elif old.trace.reads and _digest(old.trace, parts.tensors()) != old.digest:
            cause = _HOST
        elif old.blind and using:
            cause = _UNSEEN
        else:
            self._entries.move_to_end(key)
            return old
        self._entries.pop(key, None)
        self._owners.check()
        with NOTICE.if_slow() if old is None else contextlib.nullcontext():
            entry = self._entries[key] = self._trace(parts, cause, old)
        self._signature = parts.signature
        if len(self._entries) > _MOST_TRACES:
            self._entries.popitem(last=False)
        return entry

    def _trace(self, parts: FlatBatch, cause: str, old: _Entry | None) -> _Entry:
        data = parts.tensors()
        try:
            trace, guard, blind = self._guarded(parts, data, old)
        except selfcheck.FrozenError:
            # A first run may fill a cache, and so differ from all later ones.
            trace, guard, blind = self._guarded(parts, data, None, last=True)
        new = trace.graph not in self._graphs
        self._graphs.setdefault(trace.graph, False)
        if len(self._graphs) > _MOST_GRAPHS:
            del self._graphs[next(iter(self._graphs))]
        rereads, retraces = (old.rereads, old.retraces) if old and old.uses < _SETTLED else (0, 0)
        rereads += new and cause == _HOST
        unsettled = bool(trace.moving) or rereads >= _READS_BEFORE_GIVING_UP
        # Many shapes of one function would each repeat the early checks of the same code.
        reuses = itertools.count(2) if len(self._entries) < _OWN_COUNTS else self._reuses
        digest = _digest(trace, data)
        entry = _Entry(trace, guard, blind, digest, unsettled, rereads, retraces + 1, reuses)
        self._advise(entry, cause)
        return entry

    def _guarded(
        self, parts: FlatBatch, data: list[Tensor], old: _Entry | None, last: bool = False
    ) -> tuple[Trace, Guard, str | None]:
        """A trace, a guard on what it read, and why that may be blind."""
        f = self.function
        if old is not None:
            old.guard.accept()
        trace = f.trace_copy(parts, data)[0]
        replacements = [function for _, function in sandbox.replacements()]
        reach = Reach([f.call, *parts.objects(), *replacements], trace.activity, trace.captured)
        self._owners.add(reach.cells)
        guard, blind = Guard(reach.slots), reach.blind
        # The guard has the values from after the run, so a second run must give the same graph.
        if self._check and trace.graph not in self._graphs:
            again = selfcheck.first_order(f, trace, parts, data)
        elif old is not None and not old.guard.changed():
            return trace, guard, blind or (old.blind if old.blind == _MAKES else None)
        elif not selfcheck.same(trace, again := f.trace_copy(parts, data)[0]):
            if self._check or not last:
                raise selfcheck.frozen_error(f, "on a second run")
            return trace, guard, blind or "it computes something else at each run"
        guard.allow_writes()
        pairs = zip(trace.captured, again.captured, strict=False)
        if any(a is not b and id(a) not in trace.wrapped for a, b in pairs):
            blind = blind or _MAKES
        return trace, guard, blind

    def _still_holds(self, trace: Trace, parts: FlatBatch) -> bool:
        return selfcheck.same(trace, self.function.trace_copy(parts, parts.tensors())[0])

    def _recheck(self, entry: _Entry, parts: FlatBatch) -> None:
        """Now and then, make sure that the guard has missed nothing."""
        entry.due = True  # so that a failure repeats until `forget`
        if not self._still_holds(entry.trace, parts):
            raise selfcheck.frozen_error(self.function, "than when it was traced")
        entry.due = False
        pool.trim()
        entry.guard.allow_writes()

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
        elif entry.blind:
            self._warn(
                "blind",
                f"{name} is traced at every step, as no guard can see all that it reads: "
                f"{entry.blind}. For speed, do that outside the loss, and pass the result in the "
                "batch.",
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


def owners(function: UserFunction) -> Owners:
    """Guards the Cells that the function's closure holds now."""
    activity, found = Activity(), Owners(function.parameters)
    if (code := getattr(function.call, "__code__", None)) is not None:
        activity.codes[code] = {}
    found.add(Reach([function.call], activity).cells)
    return found


def _digest(trace: Trace, data: Sequence[Tensor]) -> bytes:
    digest = hashlib.blake2b()
    graph: Graph = trace.graph
    for node, tensor in zip(graph.others, [*data, *trace.captured], strict=False):
        if node in trace.reads:
            digest.update(np.ascontiguousarray(tensor.asnumpy()).tobytes())
    return digest.digest()
