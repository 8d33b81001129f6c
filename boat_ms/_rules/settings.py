"""The learning rate, momentum and weight decay of each group, as the user has set them."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
from mindspore import Tensor

from boat_ms._rules.families import Family, Value
from boat_ms._rules.schedules import Listed, Schedule
from boat_ms._support import checks
from boat_ms.errors import BoatError, BoatTypeError, BoatValueError, CheckpointError

__all__ = ["Settings"]

_LARGEST = float(np.finfo(np.float32).max)


class Settings:
    """The values in force: the stock optimizer's own, unless they were set to something else.

    A new value is written to the optimizer where it has room for it, so that its schedulers
    carry on from there. Otherwise it is kept here until the optimizer's own value changes.

    Attributes:
        values: For each setting, the number or schedule of each group.
        stock: The same, as the stock optimizer has them.
        version: Goes up whenever either changes.
    """

    def __init__(self, family: Family) -> None:
        self._family = family
        self.stock = {name: family.read(name) for name in family.names}
        self.values = {name: list(values) for name, values in self.stock.items()}
        self.version = 0

    def refresh(self) -> bool:
        """Take up what has changed on the stock optimizer, and return whether anything has."""
        changed = False
        for name, before in self.stock.items():
            now = self._family.read(name)
            if now != before:
                changed = True
                self.stock[name] = now
                self.values[name] = [
                    kept if new == old else new
                    for kept, old, new in zip(self.values[name], before, now, strict=True)
                ]
        self.version += changed
        return changed

    def require_rates(self, steps: int) -> None:
        """Raise if a list of rates is too short for this many steps in all."""
        for rates in self.values["lr"]:
            if isinstance(rates, Listed) and len(rates) < steps:
                raise BoatValueError(
                    f"The optimizer's list of {len(rates)} learning rates has run out at its step "
                    f"{len(rates) + 1}. Give one rate for every step that it takes (with warm "
                    "starts, inner steps count on across outer steps), or use a "
                    "LearningRateSchedule."
                )

    def get(self, name: str, group: int, step: int) -> float:
        """Return a group's value for the step after ``step`` finished ones."""
        self._check_name(name)
        value = self.values[name][self._check_group(group)]
        return value(step) if isinstance(value, Schedule) else value

    def proposed(self, name: str, value: Any, group: int | None) -> list[Value]:
        """Check a change, and return the groups' values after it."""
        self._check_name(name)
        number = self._check_value(name, value)
        self.refresh()
        values = list(self.values[name])
        if group is None:
            return [number] * len(values)
        values[self._check_group(group)] = number
        if not self._family.ordered:
            raise BoatValueError(
                f"With 'order_params', {self._title} forgets the order of its groups, so they "
                "have no numbers. Give each group its own constant 'lr', or drop 'order_params'."
            )
        return values

    def put(self, name: str, values: list[Value]) -> None:
        """Put checked values in force."""
        self._family.write(name, values)
        self.stock[name] = self._family.read(name)
        self.values[name] = values
        self.version += 1

    def state_dict(self) -> dict[str, list[float | None]]:
        """Return the values in force, with None for a schedule."""
        self.refresh()
        return {
            name: [None if isinstance(value, Schedule) else value for value in values]
            for name, values in self.values.items()
        }

    def parse(self, state: Any) -> dict[str, list[Value]]:
        """Check the result of ``state_dict``, and return the values to ``put``."""
        if not isinstance(state, Mapping) or set(state) != set(self.values):
            raise CheckpointError(f"The checkpoint does not hold the settings of {self._title}.")
        parsed: dict[str, list[Value]] = {}
        for name in self.values:
            saved, stock = state[name], self._family.read(name)
            if not isinstance(saved, list | tuple) or len(saved) != len(stock):
                raise CheckpointError(
                    f"The checkpoint's {name} is not for {len(stock)} parameter group(s). "
                    "Build the optimizer with the groups of the saved run."
                )
            parsed[name] = []
            for value, own in zip(saved, stock, strict=True):
                if value is None and not isinstance(own, Schedule):
                    raise CheckpointError(
                        f"The saved run had a schedule for {name}, and this optimizer has none. "
                        "Build it with the same schedule."
                    )
                if name == "lr" and isinstance(value, float) and -_LARGEST <= value < 0:
                    parsed[name].append(value)  # the outer level may have learned it
                    continue
                try:
                    parsed[name].append(own if value is None else self._check_value(name, value))
                except BoatError as error:
                    raise CheckpointError(f"The checkpoint is damaged. {error}") from error
        return parsed

    @property
    def _title(self) -> str:
        return type(self._family.optimizer).__name__

    def _check_name(self, name: str) -> None:
        if not isinstance(name, str) or name not in self.values:
            raise BoatValueError(
                f"{self._title} has no setting {name!r}. It has: {', '.join(self.values)}."
            )

    def _check_group(self, group: Any) -> int:
        count = len(self._family.groups)
        if checks.count("A parameter group's number", group) >= count:
            raise BoatValueError(
                f"There is no parameter group {group}: {self._title} has {count}, counted from 0."
            )
        return int(group)

    def _check_value(self, name: str, value: Any) -> float:
        if isinstance(value, Tensor | np.ndarray) and value.size == 1:
            value = value.item()
        if isinstance(value, bool) or not isinstance(value, Real):
            raise BoatTypeError(f"{name} must be a number, but got {value!r}.")
        if not 0 <= float(value) <= _LARGEST:
            raise BoatValueError(f"{name} must be finite and not negative, but got {value!r}.")
        number = self._family.rounded(name, float(value))
        if name == "momentum" and self._family.beta and number >= 1:
            raise BoatValueError(
                f"The momentum of {self._title} is its beta1 and must be below 1, but got {value}."
            )
        return number
