"""Settings that depend on the step, read on the host."""

from abc import ABC, abstractmethod
from functools import lru_cache
from typing import Any

import numpy as np
from mindspore import Parameter, Tensor, nn

from boat_ms._mindspore.optimizers import quiet

__all__ = ["Computed", "Listed", "Schedule", "single"]

_REMEMBERED_STEPS = 16384
_BLOCK = 1024
_ELEMENTWISE = (
    nn.CosineDecayLR,
    nn.ExponentialDecayLR,
    nn.InverseDecayLR,
    nn.NaturalExpDecayLR,
    nn.PolynomialDecayLR,
    nn.WarmUpLR,
)


@lru_cache(256)
def single(value: Any) -> float:
    """Round to float32 and return the shortest decimal for it, so that 0.1 reads back as 0.1."""
    return float(str(np.float32(value)))


class Schedule(ABC):
    """A setting as a function of the number of finished steps."""

    @abstractmethod
    def __call__(self, step: int) -> float: ...

    @abstractmethod
    def over(self, steps: np.ndarray) -> np.ndarray:
        """Return the values for a range of steps."""

    @abstractmethod
    def refresh(self) -> None:
        """Forget whatever the user may have changed since."""


class Listed(Schedule):
    """A list of learning rates, one per step. Past its end it gives the last one."""

    def __init__(self, rates: Parameter) -> None:
        self._parameter = rates
        self.refresh()

    def __len__(self) -> int:
        return len(self._rates)

    def __call__(self, step: int) -> float:
        return single(self._rates[min(step, len(self) - 1)])

    def over(self, steps: np.ndarray) -> np.ndarray:
        return self._rates.take(steps, mode="clip")

    def refresh(self) -> None:
        self._rates = self._parameter.asnumpy()


class Computed(Schedule):
    """A Cell that maps the step to a value, which is divided by ``unit``."""

    def __init__(self, cell: nn.Cell, unit: float = 1.0) -> None:
        self._cell, self._unit = cell, unit
        self._adjustable = any(True for _ in cell.get_parameters())
        # A user's Cell may branch on the step, so it gets one at a time.
        self._width = _BLOCK if type(cell) in _ELEMENTWISE else 1
        self._block = lru_cache(_REMEMBERED_STEPS // self._width)(self._compute)

    def __call__(self, step: int) -> float:
        return single(self._block(step // self._width)[step % self._width])

    def over(self, steps: np.ndarray) -> np.ndarray:
        if not len(steps):
            return np.empty(0)
        first, last = int(steps[0]) // self._width, int(steps[-1]) // self._width
        values = np.concatenate([*map(self._block, range(first, last + 1))])
        return values[steps - first * self._width]

    def refresh(self) -> None:
        if self._adjustable:
            self._block.cache_clear()

    def _compute(self, block: int) -> np.ndarray:
        # Blocks have fixed bounds, so that a step's value does not depend on where a run began.
        steps = np.arange(block * self._width, (block + 1) * self._width, dtype=np.int32)
        with quiet():
            values = self._cell(Tensor(steps))
        return values.asnumpy().astype(np.float64).reshape(self._width) / self._unit
