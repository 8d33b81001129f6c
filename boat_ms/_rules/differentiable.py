"""A stock optimizer, read as a differentiable rule with its settings and starting state."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

import numpy as np
from mindspore import Parameter, nn

from boat_ms._rules.base import Rule
from boat_ms._rules.bound import TERMS, BoundRule, read_options
from boat_ms._rules.catalogue import entry_for, eps_after_root, warn_of_ignored_option
from boat_ms._rules.families import family_of
from boat_ms._rules.settings import Settings
from boat_ms.errors import CheckpointError

__all__ = ["DifferentiableOptimizer"]


class DifferentiableOptimizer:
    """Gives the iterates of a stock optimizer through a :class:`Rule`, and never steps it.

    A term that is zero (weight decay, SGD's momentum) is left out of the rule. Once on, it stays
    on, so that settings which come and go do not change the rule again.

    Args:
        optimizer: SGD, Momentum, Adam, AdamWeightDecay, RMSProp or Adagrad from ``nn``, or SGD,
            Adam, AdamW, RMSprop or Adagrad from ``experimental.optim``.

    Attributes:
        stock: The optimizer.
        parameters: The optimizer's parameters.
        groups: Indices into ``parameters``, in the order in which the user gave the groups.
        start: The steps that the optimizer had taken, or 0 if it does not count them.

    Raises:
        BoatTypeError: The optimizer, or one of its options, has no rule.
    """

    def __init__(self, optimizer: Any) -> None:
        self._entry = entry_for(optimizer)
        warn_of_ignored_option(optimizer)
        self.stock = optimizer
        family = family_of(optimizer)
        self._settings = Settings(family)
        self.parameters: list[Parameter] = family.parameters
        self.groups: list[list[int]] = family.groups
        counter = self._entry.counter
        self.start: int = int(getattr(optimizer, counter).item()) if counter else 0
        self._classic = isinstance(optimizer, nn.Optimizer)
        self._options = read_options(self._entry, optimizer, len(self.groups))
        self._rebuild(None)

    @property
    def rule(self) -> Rule:
        """The rule for the present settings."""
        return self._bound.rule

    @property
    def slots(self) -> tuple[str, ...]:
        """The names of the rule's state vectors."""
        return self.rule.slots

    def initial(self, slot: str) -> list[np.ndarray]:
        """Return a copy of the stock optimizer's present value of a slot, per parameter."""
        if slot == "decay_mask":
            flags = zip(self.parameters, self.stock.decay_flags, strict=True)
            return [np.full_like(parameter.asnumpy(), flag) for parameter, flag in flags]
        if slot in ("eps_under", "eps_after"):
            arrays, eps = [p.asnumpy() for p in self.parameters], self.stock.epsilon
            after, under = (eps, 0) if slot == "eps_after" else (0, eps)
            return [np.where(eps_after_root(a), after, under).astype(a.dtype) for a in arrays]
        return [np.array(p.asnumpy()) for p in getattr(self.stock, self._entry.slots[slot])]

    def table(self, start: int, count: int) -> dict[str, np.ndarray]:
        """Return the rule's ``h``, ``"lr"`` first, for ``count`` steps after ``start`` others.

        The arrays are float32, of shape (count, groups) for the keys in ``varying`` and (groups,)
        for the rest. They are cached, so do not write to them. A list of rates that runs out
        repeats its last entry; ``require_rates`` checks for that.
        """
        return self._bound.table(start, count)

    def require_rates(self, steps: int) -> None:
        """Raise if a list of rates is too short for this many steps in all."""
        self._settings.require_rates(steps)

    def varying(self) -> frozenset[str]:
        """Return the keys of ``table`` whose value depends on the step."""
        return self._bound.varying

    def refresh(self) -> None:
        """Take up what the user has changed on the stock optimizer."""
        changed = self._settings.refresh()
        # An `nn` optimizer compiles its other options in, so they cannot change.
        options = self._options
        if not self._classic:
            options = read_options(self._entry, self.stock, len(options))
        if changed or options != self._options:
            self._options = options
            self._rebuild(self.rule)

    def set(self, name: str, value: float, group: int | None = None) -> None:
        """Set ``"lr"``, ``"momentum"`` (Adam's beta1) or ``"weight_decay"``, ending its schedule.

        Args:
            name: The setting.
            value: Its new value.
            group: The group's number, or None for all groups.
        """
        self.refresh()
        self._settings.put(name, self._settings.proposed(name, value, group))
        self._rebuild(self.rule)

    def get(self, name: str, group: int = 0, *, step: int | None = None) -> float:
        """Return a setting.

        Args:
            name: The setting.
            group: The group's number.
            step: Where to read a schedule; by default, at ``start``.
        """
        self.refresh()
        return self._settings.get(name, group, self.start if step is None else step)

    def state_dict(self) -> dict[str, Any]:
        """Return the settings and the rule's switches as plain values."""
        self.refresh()
        return {
            "rule": type(self.rule).__name__,
            "switches": asdict(self.rule),
            "settings": self._settings.state_dict(),
        }

    def check_state_dict(self, state: Any) -> None:
        """Raise :class:`CheckpointError` if ``load_state_dict`` would; change nothing."""
        if not isinstance(state, Mapping) or not isinstance(state.get("switches"), Mapping):
            raise CheckpointError("The checkpoint does not hold an inner optimizer's settings.")
        saved, own, name = state["switches"], asdict(self.rule), type(self.rule).__name__
        if state.get("rule") != name or saved.keys() != own.keys():
            raise CheckpointError(
                f"The checkpoint's inner optimizer is of the kind {state.get('rule')!r}, and this "
                f"one of the kind {name!r}. Build the optimizer as in the saved run."
            )
        for key, value in saved.items():
            if not isinstance(value, bool) or (key not in TERMS and value != own[key]):
                raise CheckpointError(
                    f"The checkpoint's inner optimizer has {key}={value!r}, and this one has "
                    f"{key}={own[key]}. Build the optimizer as in the saved run."
                )
        self._settings.parse(state.get("settings"))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the result of ``state_dict``, and with it the rule and its slots."""
        self.check_state_dict(state)
        for name, values in self._settings.parse(state["settings"]).items():
            self._settings.put(name, values)
        self._rebuild(replace(self.rule, **state["switches"]))

    def _rebuild(self, previous: Rule | None) -> None:
        self._bound = BoundRule(self._entry, self.stock, self._settings, self._options, previous)
