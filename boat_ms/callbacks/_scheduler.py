"""The callback that makes a setting follow a schedule."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import mindspore as ms
import numpy as np
from mindspore.nn.learning_rate_schedule import LearningRateSchedule

from boat_ms.callbacks._arguments import check_choice
from boat_ms.callbacks._base import TRAINING, Callback, handles
from boat_ms.callbacks._events import Event, Phase
from boat_ms.callbacks._protocol import OptimizerView
from boat_ms.callbacks._subscription import Host, Subscription
from boat_ms.callbacks._values import to_number
from boat_ms.errors import BoatTypeError, BoatValueError

__all__ = ["Scheduler"]

_CONTROLS = ("lr", "momentum", "weight_decay")
_UNCHANGED = object()


class Scheduler(Callback):
    """Sets a rate, a momentum or a method's option at the start of each step.

    The value depends only on the step or epoch number, so a resumed run carries on exactly.

    Args:
        target: ``"lr"``, ``"momentum"`` or ``"weight_decay"`` of this level. On the outer level
            also ``"method.<option>"``, and ``"inner.lr"`` or any other setting of the inner one.
        schedule: One of these:

            - a function of the step or epoch number, which counts from 1;
            - a list of values, such as ``nn.cosine_decay_lr`` gives, whose last one stays;
            - a dict ``{from_number: value}``, before whose first key nothing is set;
            - one of MindSpore's ``LearningRateSchedule`` Cells, which count from 0.
        per: Whether the schedule counts each ``"step"`` or ``"epoch"``.
        group: The parameter group. All, by default.
        tag: ``Scheduler(<target>)``, by default.
        steps_per_call: Set the value on every so many steps.

    Example:
        >>> from boat_ms.callbacks import Scheduler
        >>> decay = Scheduler("lr", lambda step: 0.1 * 0.99**step)
        >>> tighten = Scheduler("method.steps", {1: 5, 100: 20})
    """

    order = -20

    def __init__(
        self,
        target: str,
        schedule: Callable[[int], Any] | Sequence[Any] | Mapping[int, Any],
        *,
        per: str = "step",
        group: int | None = None,
        tag: str | None = None,
        steps_per_call: int = 1,
    ) -> None:
        default = f"Scheduler({target})" if group is None else f"Scheduler({target}, {group})"
        super().__init__(default if tag is None else tag, steps_per_call)
        self._owner, _, self._name = str(target).rpartition(".")
        self._is_control = self._owner in ("", "inner") and self._name in _CONTROLS
        if not (self._is_control or self._owner in ("inner", "method")):
            raise BoatValueError(
                f"Scheduler cannot set {target!r}. The target is one of {', '.join(_CONTROLS)}, "
                "inner.<setting> or method.<option>."
            )
        if group is not None and not self._is_control:
            raise BoatValueError(f"Scheduler: {target!r} has no groups. Leave out group.")
        self.target, self.group = target, group
        self.per = check_choice(self, "per", per, "step", "epoch")
        self.levels = ("outer",) if self._owner else ("inner", "outer")
        self._schedule = _as_function(schedule)

    @handles(Event.STEP_BEGIN, phase=TRAINING)
    def _apply(self, event: Event, phase: Phase, optimizer: OptimizerView) -> None:
        number = optimizer.step_count if self.per == "step" else optimizer.epoch
        value = self._schedule(number)
        if value is _UNCHANGED:
            return
        what = f"The {optimizer.level} schedule of {self.target} at {self.per} {number}"
        if self._is_control or isinstance(value, ms.Tensor | np.ndarray | np.generic | float):
            value = to_number(value, what)
            if not math.isfinite(value):
                raise BoatValueError(f"{what} is {value}. It must be finite.")
        owner = getattr(optimizer, self._owner) if self._owner else optimizer
        if not self._is_control:
            self._set_option(owner, value)
        elif self.group is None:
            getattr(owner, f"set_{self._name}")(value)
        else:
            getattr(owner, f"set_{self._name}_group")(self.group, value)

    def _subscribe(self, host: Host) -> Subscription:
        return replace(super()._subscribe(host), may_read=lambda metric: False)

    def _set_option(self, owner: Any, value: Any) -> None:
        if not hasattr(owner, self._name) or callable(getattr(owner, self._name)):
            names = [name for name in dir(owner) if not name.startswith("_")]
            options = [name for name in names if not callable(getattr(owner, name, None))]
            raise BoatValueError(
                f"Scheduler cannot set {self.target!r}: {type(owner).__name__} has no such "
                f"option. It has {', '.join(options)}."
            )
        setattr(owner, self._name, value)


def _as_function(schedule: Any) -> Callable[[int], Any]:
    if isinstance(schedule, LearningRateSchedule):
        return lambda number: schedule(ms.Tensor(number - 1, ms.int32))
    if isinstance(schedule, Mapping):
        if schedule and all(isinstance(key, int | np.integer) for key in schedule):
            stages = sorted(schedule.items(), reverse=True)
            return lambda n: next((value for start, value in stages if start <= n), _UNCHANGED)
    elif isinstance(schedule, list | tuple | range) or getattr(schedule, "ndim", 0) == 1:
        if values := list(schedule):
            return lambda number: values[min(number, len(values)) - 1]
    elif callable(schedule):
        return schedule
    raise BoatTypeError(
        f"Scheduler cannot follow {schedule!r}. Give a function of the step, a list of values, "
        "or a dict of step: value."
    )
