"""Settings that depend on the step, read on the host."""

from abc import ABC, abstractmethod
from functools import lru_cache
from typing import Any

import numpy as np
from mindspore import Parameter, Tensor, nn

from boat_ms._mindspore.optimizers import quiet
from boat_ms.errors import BoatValueError

__all__ = ["Computed", "Listed", "Schedule", "single"]

_REMEMBERED_STEPS = 16384


def single(value: Any) -> float:
    """Round to float32 and return the shortest decimal for it, so that 0.1 reads back as 0.1."""
    return float(str(np.float32(value)))


class Schedule(ABC):
    """A setting as a function of the number of finished steps."""

    @abstractmethod
    def __call__(self, step: int) -> float: ...

    @abstractmethod
    def refresh(self) -> None:
        """Forget whatever the user may have changed since."""


class Listed(Schedule):
    """A list of learning rates, one per step."""

    def __init__(self, rates: Parameter) -> None:
        self._parameter = rates
        self.refresh()

    def __len__(self) -> int:
        return len(self._rates)

    def __call__(self, step: int) -> float:
        if step >= len(self):
            raise BoatValueError(
                f"The optimizer's list of {len(self)} learning rates has run out at its step "
                f"{step + 1}. Give one rate for every step that it takes (with warm starts, inner "
                "steps count on across outer steps), or use a LearningRateSchedule."
            )
        return single(self._rates[step])

    def refresh(self) -> None:
        self._rates = self._parameter.asnumpy()


class Computed(Schedule):
    """A Cell that maps the step to a value, which is divided by ``unit``."""

    def __init__(self, cell: nn.Cell, unit: float = 1.0) -> None:
        self._cell, self._unit = cell, unit
        self._adjustable = any(True for _ in cell.get_parameters())
        self._remembered = lru_cache(_REMEMBERED_STEPS)(self._compute)

    def __call__(self, step: int) -> float:
        return self._remembered(step)

    def refresh(self) -> None:
        if self._adjustable:
            self._remembered.cache_clear()

    def _compute(self, step: int) -> float:
        with quiet():
            value = self._cell(Tensor(np.array([step], np.int32)))
        return single(value.item() / self._unit)
