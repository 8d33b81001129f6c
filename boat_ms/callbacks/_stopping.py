"""Callbacks that end a fit."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from boat_ms.callbacks._arguments import check_count
from boat_ms.callbacks._base import Callback, handles
from boat_ms.callbacks._events import CancelFit, Event, Phase
from boat_ms.callbacks._monitor import Monitor
from boat_ms.callbacks._protocol import OptimizerView
from boat_ms.callbacks._subscription import Host, Subscription
from boat_ms.callbacks._values import to_floats
from boat_ms.errors import BoatWarning, NonFiniteError

__all__ = ["EarlyStopping", "StopOnNaN"]


class EarlyStopping(Callback):
    """Ends the fit when a metric has stopped improving. For the outer level.

    To keep the best state, add a `Checkpointer` with the same ``monitor``.

    Args:
        monitor: The metric to follow.
        patience: Stop at this many readings in a row without improvement.
        min_delta: An improvement is larger than this.
        mode: ``"min"`` or ``"max"``, whichever is better.
        per: Read it at each ``"step"`` or ``"epoch"``. By default, per epoch if its name starts
            with ``validation_``, and otherwise per step.
        tag: The class name, by default.
        steps_per_call: With ``per="step"``, read it on every so many steps.

    Attributes:
        stopped_step: The step at which it last stopped a fit, or ``None``.

    Example:
        >>> from boat_ms.callbacks import EarlyStopping
        >>> stop = EarlyStopping("validation_loss", patience=3)
    """

    order = 10
    levels = ("outer",)

    def __init__(
        self,
        monitor: str = "outer_loss",
        *,
        patience: int = 10,
        min_delta: float = 0.0,
        mode: str = "min",
        per: str | None = None,
        tag: str | None = None,
        steps_per_call: int = 1,
    ) -> None:
        super().__init__(tag, steps_per_call)
        self.patience = check_count(self, "patience", patience)
        self.stopped_step: int | None = None
        self._monitor = Monitor(self, monitor, mode=mode, per=per, min_delta=min_delta)
        self._waited = 0

    @property
    def best(self) -> float | None:
        """The best reading so far."""
        return self._monitor.best

    @property
    def best_step(self) -> int | None:
        """The step of the best reading."""
        return self._monitor.best_step

    def state_dict(self) -> dict[str, Any]:
        """Return the best reading and the time since."""
        own = {"waited": self._waited, "stopped_step": self.stopped_step}
        return {**self._monitor.state_dict(), **own}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the best reading and the time since."""
        self._monitor.load_state_dict(state)
        self._waited, self.stopped_step = state["waited"], state["stopped_step"]

    def _subscribe(self, host: Host) -> Subscription:
        followed = self._monitor.name
        return replace(super()._subscribe(host), may_read=lambda metric: metric == followed)

    @handles(Event.STEP_END, Event.EPOCH_END, phase=Phase.OUTER)
    def _check(self, event: Event, phase: Phase, optimizer: OptimizerView) -> None:
        improved = self._monitor.improved(event, optimizer)
        if improved is None:
            return
        self._waited = 0 if improved else self._waited + 1
        if self._waited >= self.patience:
            self.stopped_step = optimizer.step_count
            raise CancelFit(f"{self._monitor.name} has not improved in {self._waited} readings.")


class StopOnNaN(Callback):
    """Ends the fit with a warning, instead of an error, at a NaN or an infinity.

    It answers a ``NonFiniteError``, after which the state is that of the last whole step, and
    any metric whose name ends in ``loss``, the validation loss included.

    Args:
        tag: The class name, by default.

    Attributes:
        reason: Why it last stopped a fit, or ``None``.

    Example:
        >>> from boat_ms.callbacks import StopOnNaN
        >>> StopOnNaN().reason is None
        True
    """

    order = 10

    def __init__(self, *, tag: str | None = None) -> None:
        super().__init__(tag)
        self.reason: str | None = None

    def on_error(self, error: BaseException, optimizer: OptimizerView) -> None:
        """Turn a ``NonFiniteError`` into a clean stop."""
        if isinstance(error, NonFiniteError):
            self._stop(str(error))

    # An inner step raises by itself, so listening there would only pause the compiled loop.
    @handles(Event.STEP_END, phase=Phase.OUTER)
    @handles(Event.EPOCH_END, phase=Phase.VALIDATION)
    def _check(self, event: Event, phase: Phase, optimizer: OptimizerView) -> None:
        for name, value in to_floats(optimizer.metrics).items():
            if name.endswith("loss") and not math.isfinite(value):
                self._stop(f"{name} is {value} at outer step {optimizer.step_count}.")

    def _stop(self, reason: str) -> None:
        self.reason = reason
        warnings.warn(f"{self.tag} stopped the fit: {reason}", BoatWarning, stacklevel=2)
        raise CancelFit(reason)
