"""The training loop: epochs, validation, and the place in the data."""

from __future__ import annotations

import contextlib
import itertools
import math
import signal
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from boat_ms._bilevel import samples
from boat_ms._engine.frontend.batch import take_apart
from boat_ms._support import checks
from boat_ms.callbacks import CancelEpoch, CancelFit, CancelStep, Event, Phase, ProgressBar
from boat_ms.callbacks._subscription import FitPlan
from boat_ms.errors import BoatTypeError, BoatValueError
from boat_ms.optimizers import _interrupts as interrupts
from boat_ms.optimizers._data import check_data, is_endless
from boat_ms.optimizers._outer_level import OuterLevel
from boat_ms.optimizers._progress import Means
from boat_ms.optimizers._results import History
from boat_ms.tasks import Tasks


class Fit:
    """One call of ``fit``."""

    def __init__(
        self,
        core: OuterLevel,
        step: Callable[..., None],
        train: Any,
        val: Any,
        validation: Any,
        inner_batches: str,
    ) -> None:
        self._core, self._take_step, self._progress = core, step, core.progress
        self._lifecycle, self._outer = core.lifecycle, core.lifecycle.view
        self._communicator = core.lifecycle.communicator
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
        length = self._train.length() if self._by_pass and not self._fresh else per_epoch
        total = self._total(steps, epochs, length)
        has_bar = any(isinstance(callback, ProgressBar) for callback in outer.callbacks)
        with (
            self._lifecycle.hooks.extended([ProgressBar()] if bar and not has_bar else []),
            interrupts.noted() as self._interrupted,
            contextlib.suppress(CancelFit),
            self._announced(total, self._plan(total, epochs, length)),
        ):
            for _ in itertools.count() if epochs is None else range(epochs):
                if self._left == 0 or self._agree(over=False)[0]:
                    break
                self._epoch()
        if self._interrupted:
            raise KeyboardInterrupt
        return self._history

    def _total(self, steps: int | None, epochs: int | None, length: int | None) -> int | None:
        done = self._progress.epoch_steps or 0
        limits = [steps, None if epochs is None or length is None else epochs * length - done]
        return min((max(limit, 0) for limit in limits if limit is not None), default=None)

    def _plan(self, total: int | None, epochs: int | None, length: int | None) -> FitPlan:
        done = self._progress.epoch_steps or 0
        if total is not None and not self._by_pass:
            length = length or done + total
        if total is not None and length:
            epochs = math.ceil((done + total) / length)
        last = None if epochs is None else self._outer.epochs_done + epochs
        return FitPlan(last, length, self._data["train_data"], self._data.get("validation"))

    @contextlib.contextmanager
    def _announced(self, total: int | None, plan: FitPlan) -> Iterator[None]:
        lifecycles = self._core.lifecycles
        self._outer.total_steps, self._progress.fitting = total, True
        for inner in self._outer.inners:
            inner.total_steps = total and total * inner.steps
        for lifecycle in lifecycles:  # an epoch has no set number of inner steps
            own = lifecycle is self._lifecycle
            lifecycle.hooks.host.plan = plan if own else replace(plan, epoch_steps=None)
        with contextlib.ExitStack() as stack:
            stack.callback(self._close)
            with self._communicator.together("a fit's start"):
                for lifecycle in lifecycles:
                    stack.callback(lifecycle.emit, Event.FIT_END)
                    lifecycle.emit(Event.FIT_BEGIN)
            try:
                yield
            except CancelFit:
                raise
            except Exception as error:
                for lifecycle in reversed(lifecycles):
                    lifecycle.hooks.on_error(error)
                raise

    def _close(self) -> None:
        self._progress.fitting = False
        for lifecycle in self._core.lifecycles:
            lifecycle.view.total_steps, lifecycle.hooks.host.plan = None, FitPlan()

    def _agree(self, *, over: bool) -> tuple[bool, bool]:
        """Whether any worker was interrupted, and whether the first one's epoch is over."""
        votes = self._communicator.gather("the gap between steps", (bool(self._interrupted), over))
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
        for lifecycle in self._core.lifecycles:
            lifecycle.view.epoch = progress.epochs_begun
        try:
            with self._communicator.together("an epoch's last step"):
                self._lifecycle.emit(Event.EPOCH_BEGIN)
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
            with contextlib.suppress(CancelEpoch), self._communicator.together("a validation pass"):
                self._validate()
        progress.epoch_steps = None
        progress.mark()
        self._history.epochs.append(outer.metrics)
        with contextlib.suppress(CancelEpoch), self._communicator.together("an epoch's end"):
            self._lifecycle.emit(Event.EPOCH_END)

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
        progress = self._progress
        more = self._train.draw if "val_data" in self._data else lambda: self._draw()[0]
        self._left = self._left and self._left - 1
        progress.fold()
        self._take_step(*self._draw(), more if self._fresh else None, self._history.append)
        if self._history[-1].cancelled:
            progress.step_taken({})

    def _validate(self) -> None:
        outer, phase = self._outer, Phase.VALIDATION
        emit, training, means = self._lifecycle.hooks.emit, outer.metrics, Means()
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
        training.update(Means(self._communicator.pooled(means.sums)).result())
        emit(Event.EPOCH_END, phase)

    def _judge(self, batch: Any) -> tuple[float, int]:
        """The outer loss on a held-out batch, and how many samples or tasks that is."""
        pair = isinstance(batch, tuple | list) and len(batch) == 2
        if pair and isinstance(batch[1], Tasks):
            return float(self._outer.evaluate(*batch).mean()), len(batch[1])
        return self._core.value(self._core.loss, batch), samples.count(take_apart(batch))
