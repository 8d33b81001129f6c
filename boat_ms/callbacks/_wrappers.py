"""Callbacks that run another one only some of the time."""

import math
import time
from collections.abc import Callable, Mapping
from typing import Any

from boat_ms.callbacks._arguments import check_callable, check_count
from boat_ms.callbacks._base import Callback, subscribe
from boat_ms.callbacks._dispatch import as_callback
from boat_ms.callbacks._events import STEP_EVENTS, Event, Phase
from boat_ms.callbacks._protocol import OptimizerView
from boat_ms.callbacks._subscription import Host, Subscription
from boat_ms.callbacks._values import to_number
from boat_ms.errors import BoatValueError

__all__ = ["Conditional", "Throttled"]


class _Wrapper(Callback):
    """Stands in for a callback, and passes on what ``_allows`` lets through."""

    def __init__(self, callback: Any, tag: str | None) -> None:
        self.callback = as_callback(callback)
        super().__init__(self.callback.tag if tag is None else tag)
        self.order, self.levels = self.callback.order, self.callback.levels
        self.first_worker_only = self.callback.first_worker_only

    def __call__(self, **kwargs: Any) -> dict[str, Any]:
        """Let the wrapped callback steer, if allowed."""
        optimizer = kwargs["optimizer"]
        allowed = self._allows(Event.BACKWARD_END, Phase(optimizer.level), optimizer)
        return self.callback(**kwargs) if allowed else {}

    def on_error(self, error: BaseException, optimizer: OptimizerView) -> None:
        """Pass the error on."""
        self.callback.on_error(error, optimizer)

    def handled_events(self) -> frozenset[Event]:
        """Return the wrapped callback's events."""
        return self.callback.handled_events()

    def state_dict(self) -> dict[str, Any]:
        """Return the wrapped callback's state."""
        return self.callback.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the wrapped callback's state."""
        self.callback.load_state_dict(state)

    def _allows(self, event: Event, phase: Phase, optimizer: OptimizerView) -> bool:
        raise NotImplementedError

    def _lets_through(self, step: int) -> bool:
        return True

    def _subscribe(self, host: Host) -> Subscription:
        wrapped = subscribe(self.callback, host)

        def may_fire(step: int) -> bool:
            return self._lets_through(step) and wrapped.may_fire(step)

        def receive(event: Event, phase: Phase, optimizer: OptimizerView) -> None:
            if _in_training_step(event, phase) and not may_fire(optimizer.step_count):
                return
            if event in (Event.FIT_BEGIN, Event.FIT_END) or self._allows(event, phase, optimizer):
                wrapped.receive(event, phase, optimizer)

        # Not the wrapped one's `may_read`: a condition may look at any metric.
        return Subscription(wrapped.routes, wrapped.steers, receive, may_fire)


def _in_training_step(event: Event, phase: Phase) -> bool:
    return event in STEP_EVENTS and phase is not Phase.VALIDATION


class Conditional(_Wrapper):
    """Runs a callback only while a condition holds.

    The condition is asked before each event that the callback handles, and before it steers.
    Fit events and errors always get through, so that it can set up and clean up.

    Args:
        callback: A callback or a function.
        condition: Takes the optimizer, and returns whether to run.
        tag: The wrapped callback's, by default.

    Example:
        >>> from boat_ms.callbacks import Conditional, EarlyStopping
        >>> after_warm_up = Conditional(EarlyStopping(), lambda opt: opt.step_count > 100)
    """

    def __init__(
        self, callback: Any, condition: Callable[[OptimizerView], Any], *, tag: str | None = None
    ) -> None:
        super().__init__(callback, tag)
        check_callable(self, "condition", condition)
        self.condition = condition

    def _allows(self, event: Event, phase: Phase, optimizer: OptimizerView) -> bool:
        return bool(self.condition(optimizer))


class Throttled(_Wrapper):
    """Runs a callback on fewer training steps. Fit, epoch and validation events all get through.

    A step gets through whole or not at all. With ``seconds``, which steps do depends on the
    clock, so a callback that changes the run would make it irreproducible.

    Args:
        callback: A callback or a function.
        every: Only on steps that are a multiple of this, whatever its ``trigger`` says.
        seconds: At most once in this time.
        tag: The wrapped callback's, by default.

    Example:
        >>> from boat_ms.callbacks import MetricsPrinter, Throttled
        >>> quiet = Throttled(MetricsPrinter(), seconds=30)
    """

    def __init__(
        self,
        callback: Any,
        *,
        every: int | None = None,
        seconds: float | None = None,
        tag: str | None = None,
    ) -> None:
        super().__init__(callback, tag)
        if every is None and seconds is None:
            raise BoatValueError("Throttled needs every, seconds or both.")
        if seconds is not None and not to_number(seconds, "Throttled: seconds") > 0:
            raise BoatValueError(f"Throttled: seconds must be above 0, not {seconds}.")
        self.every = 1 if every is None else check_count(self, "every", every)
        self.seconds = seconds
        self._next_time = -math.inf
        self._decisions: dict[Phase, tuple[int, bool]] = {}

    def _lets_through(self, step: int) -> bool:
        return step % self.every == 0

    def _allows(self, event: Event, phase: Phase, optimizer: OptimizerView) -> bool:
        if not _in_training_step(event, phase):
            return True
        step = optimizer.step_count
        decided, allowed = self._decisions.get(phase, (None, False))
        if decided != step:
            now = time.monotonic()
            allowed = self._lets_through(step) and now >= self._next_time
            self._decisions[phase] = step, allowed
            if allowed:
                self._next_time = now + (self.seconds or 0.0)
        return allowed
