"""The training loop: epochs, validation, and the place in the data."""

from __future__ import annotations

import contextlib
import itertools
import signal
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from boat_ms._engine.frontend.batch import take_apart
from boat_ms._support import checks
from boat_ms.callbacks import CancelEpoch, CancelFit, CancelStep, Event, Phase, ProgressBar
from boat_ms.callbacks._values import to_floats
from boat_ms.errors import BoatTypeError, BoatValueError
from boat_ms.optimizers import _interrupts as interrupts
from boat_ms.optimizers._data import (
    Position,
    Stream,
    check_data,
    is_endless,
    random_state,
    rewind,
    set_random_state,
)
from boat_ms.optimizers._results import History
from boat_ms.tasks import Tasks

if TYPE_CHECKING:
    from boat_ms.optimizers.outer import OuterOptimizer


class Means:
    """Running means of named figures."""

    def __init__(self, sums: dict[str, list[float]] | None = None) -> None:
        self.sums = {} if sums is None else sums

    def add(self, figures: dict[str, float], weight: float = 1) -> None:
        for name, value in to_floats(figures).items():
            total, count = self.sums.get(name, (0.0, 0.0))
            self.sums[name] = [total + weight * value, count + weight]

    def result(self) -> dict[str, float]:
        return {name: total / count for name, (total, count) in self.sums.items()}


@dataclass
class Progress:
    """Where fitting stands. It outlives a call of ``fit``, and goes into checkpoints."""

    epochs_begun: int = 0
    #: Steps of the unfinished epoch, or None between epochs.
    epoch_steps: int | None = None
    #: The batches of training data that had been drawn when that epoch began.
    epoch_start: int = 0
    #: Its figures, apart from the last step's, to which callbacks may still be adding.
    sums: dict[str, list[float]] = field(default_factory=dict)
    latest: dict[str, float] = field(default_factory=dict)
    #: How far whole steps have read each stream.
    positions: dict[str, Position] = field(default_factory=dict)
    #: Those of the latest fit. There are none after ``load``.
    streams: dict[str, Stream] = field(default_factory=dict)
    fitting: bool = False

    def step_taken(self, metrics: dict[str, float]) -> None:
        if self.fitting and self.epoch_steps is not None:
            self.epoch_steps, self.latest = self.epoch_steps + 1, metrics
            self.mark()

    def mark(self) -> None:
        self.positions = {name: stream.position() for name, stream in self.streams.items()}

    def fold(self) -> None:
        """Add the last step's figures to the sums."""
        latest, self.latest = self.latest, {}
        Means(self.sums).add(latest)

    def state_dict(self) -> dict[str, Any]:
        state = {k: v for k, v in vars(self).items() if k not in ("streams", "fitting")}
        return state | {"latest": to_floats(self.latest)}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Progress:
        positions = {name: Position(*place) for name, place in state["positions"].items()}
        return replace(cls(**state), positions=positions)

    def open(self, data: dict[str, Any]) -> None:
        """Make the streams of a fit, going on with those that read the same data."""
        known = {n: s for n, s in self.streams.items() if n in data and s.data is data[n]}
        streams = {name: known.get(name) or Stream(name, data[name]) for name in data}
        if not self.streams:  # a new or a loaded run
            for stream in streams.values():
                rewind(stream.data)
            now = random_state()
            try:
                for name in filter(self.positions.__contains__, streams):
                    streams[name].go_to(self.positions[name])
            finally:
                set_random_state(now)
        elif "train_data" not in known:
            self.epoch_steps = None
        self.streams = streams
        self.mark()


class Fit:
    """One call of ``fit``."""

    def __init__(
        self, outer: OuterOptimizer, train: Any, val: Any, validation: Any, inner_batches: str
    ) -> None:
        self._outer, self._progress, self._team = outer, outer._progress, outer._team
        self._fresh = checks.choice("inner_batches", inner_batches, "same", "fresh") == "fresh"
        given = {"train_data": train, "val_data": val, "validation": validation}
        self._data = {n: d for n, d in given.items() if d is not None or n == "train_data"}
        for name, data in self._data.items():
            check_data(name, data)
        if is_endless(validation):
            raise BoatValueError("The `validation` sampler never ends. Give it `batches=`.")
        self._history = History()

    def run(
        self, steps: int | None, epochs: int | None, per_epoch: int | None, bar: bool
    ) -> History:
        if steps is None and epochs is None:
            raise BoatValueError("`fit` needs to know when to stop. Give `steps` or `epochs`.")
        for name, value in ("steps", steps), ("epochs", epochs), ("steps_per_epoch", per_epoch):
            if value is not None:
                checks.count(name, value, int(name == "steps_per_epoch"))
        if steps is None and per_epoch is None and is_endless(self._data["train_data"]):
            raise BoatValueError(
                "The sampler never ends, so neither would an epoch. Pass `steps` or "
                "`steps_per_epoch`."
            )
        outer = self._outer
        self._progress.open(self._data)
        self._train = self._progress.streams["train_data"]
        self._left, self._per_epoch = steps, per_epoch
        self._by_pass = epochs is not None and per_epoch is None
        if epochs is None and per_epoch is None:
            epochs = 1
        total = self._total(steps, epochs)
        has_bar = any(isinstance(callback, ProgressBar) for callback in outer.callbacks)
        with (
            outer._hooks.extended([ProgressBar()] if bar and not has_bar else []),
            interrupts.noted() as self._interrupted,
            contextlib.suppress(CancelFit),
            self._announced(total),
        ):
            for _ in itertools.count() if epochs is None else range(epochs):
                if self._left == 0 or self._agree(over=False)[0]:
                    break
                self._epoch()
        if self._interrupted:
            raise KeyboardInterrupt
        return self._history

    def _total(self, steps: int | None, epochs: int | None) -> int | None:
        length = self._train.length() if self._by_pass and not self._fresh else self._per_epoch
        done = self._progress.epoch_steps or 0
        limits = [steps, None if epochs is None or length is None else epochs * length - done]
        return min((max(limit, 0) for limit in limits if limit is not None), default=None)

    @contextlib.contextmanager
    def _announced(self, total: int | None) -> Iterator[None]:
        outer, inner = self._outer, self._outer.inner
        outer.total_steps, inner.total_steps = total, total and total * inner.steps
        self._progress.fitting = True
        with contextlib.ExitStack() as stack:
            stack.callback(self._close)
            with self._team.together("a fit's start"):
                for level in outer, inner:
                    stack.callback(level._emit, Event.FIT_END)
                    level._emit(Event.FIT_BEGIN)
            try:
                yield
            except CancelFit:
                raise
            except Exception as error:
                inner._hooks.on_error(error)
                outer._hooks.on_error(error)
                raise

    def _close(self) -> None:
        self._outer.total_steps = self._outer.inner.total_steps = None
        self._progress.fitting = False

    def _agree(self, *, over: bool) -> tuple[bool, bool]:
        """Whether any worker was interrupted, and whether the first one's epoch is over."""
        votes = self._team.gather("the gap between steps", (bool(self._interrupted), over))
        if (stop := any(vote for vote, _ in votes)) and not self._interrupted:
            self._interrupted.append(signal.SIGINT)
        return stop, votes[0][1]

    def _epoch_over(self) -> bool:
        progress = self._progress
        if self._per_epoch is not None:
            return (progress.epoch_steps or 0) >= self._per_epoch
        if self._by_pass:
            return self._train.pass_ended_since(progress.epoch_start)
        return self._left == 0

    def _epoch(self) -> None:
        outer, progress = self._outer, self._progress
        if progress.epoch_steps is None:
            progress.epochs_begun += 1
            progress.epoch_steps, progress.epoch_start = 0, self._train.drawn
            progress.sums, progress.latest = {}, {}
        outer.epoch = outer.inner.epoch = progress.epochs_begun
        try:
            with self._team.together("an epoch's last step"):
                outer._emit(Event.EPOCH_BEGIN)
                while True:
                    stop, over = self._agree(over=not self._interrupted and self._epoch_over())
                    if over:
                        break
                    if stop or self._left == 0:
                        return  # the epoch stays open for a later fit
                    self._step()
        except CancelEpoch:
            if self._by_pass:
                self._train.give_up_pass()
        progress.fold()
        outer.metrics = Means(progress.sums).result()
        if "validation" in self._data:
            with contextlib.suppress(CancelEpoch), self._team.together("a validation pass"):
                self._validate()
        progress.epoch_steps = None
        progress.mark()
        self._history.epochs.append(outer.metrics)
        with contextlib.suppress(CancelEpoch), self._team.together("an epoch's end"):
            outer._emit(Event.EPOCH_END)

    def _draw(self) -> tuple[Any, Any]:
        item = self._train.draw()
        if "val_data" in self._data:
            return item, self._progress.streams["val_data"].draw()
        if not isinstance(item, tuple | list) or len(item) != 2:
            raise BoatTypeError(
                "Without `val_data`, `train_data` must yield (train_batch, val_batch) pairs."
            )
        return item[0], item[1]

    def _step(self) -> None:
        outer, progress = self._outer, self._progress
        more = self._train.draw if "val_data" in self._data else lambda: self._draw()[0]
        self._left = self._left and self._left - 1
        progress.fold()
        outer._step(*self._draw(), more if self._fresh else None, self._history.append)
        if self._history[-1].cancelled:
            progress.step_taken({})

    def _validate(self) -> None:
        outer, phase = self._outer, Phase.VALIDATION
        emit, training, means = outer._hooks.emit, outer.metrics, Means()
        try:
            emit(Event.EPOCH_BEGIN, phase)
            for outer.batch in self._progress.streams["validation"].whole_pass():
                with contextlib.suppress(CancelStep):
                    outer.metrics = {}
                    emit(Event.STEP_BEGIN, phase)
                    emit(Event.LOSS_BEGIN, phase)
                    outer.metrics["validation_loss"], weight = self._judge(outer.batch)
                    emit(Event.STEP_END, phase)
                    means.add(outer.metrics, weight)
        finally:
            outer.metrics = training
        training.update(Means(self._team.pooled(means.sums)).result())
        emit(Event.EPOCH_END, phase)

    def _judge(self, batch: Any) -> tuple[float, int]:
        """The outer loss on a held-out batch, and how many samples or tasks that is."""
        outer, inner = self._outer, self._outer.inner
        if isinstance(batch, tuple | list) and len(batch) == 2 and isinstance(batch[0], Tasks):
            return float(outer.evaluate(*batch).mean()), len(batch[0])
        parts = take_apart(batch)
        with inner._session():
            F = outer._loss.bind(parts, inner._key(0, 2))
            loss = float(F.value(outer._space.read(), inner._space.read()))
        return loss, next((x.shape[0] for x in parts.data if getattr(x, "shape", ())), 1)
