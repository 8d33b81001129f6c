"""A stock optimizer's next step as a pure rule, whose result is written back to its state."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor, nn
from mindspore.experimental import optim

from boat_ms._mindspore import storage
from boat_ms._rules.base import Rule
from boat_ms._rules.bound import BoundRule, read_options, rounds_rates
from boat_ms._rules.catalogue import Entry
from boat_ms._rules.families import Classic, Family
from boat_ms._rules.formulas import Adam, RMSProp
from boat_ms._rules.settings import Settings

__all__ = ["PureUpdate", "PureUpdates"]

Slots = Mapping[str, Sequence[np.ndarray | Tensor]]


@dataclass(frozen=True)
class PureUpdate:
    """One step of a stock optimizer, for the caller to compute with ``rule.update``.

    Attributes:
        rule: The rule.
        slots: For each of ``rule.slots``, one value per parameter: the optimizer's own state, or
            a constant such as the decay mask.
        settings: The rule's ``h``, ``"lr"`` first, as float32 arrays with one entry per group.
        commit: Takes the new slots, writes them, and advances the optimizer's counters. It does
            not write the parameters.
    """

    rule: Rule
    slots: dict[str, list[Tensor]]
    settings: dict[str, np.ndarray]
    commit: Callable[[Slots], None]


class PureUpdates:
    """Makes the :class:`PureUpdate` for each step of an optimizer whose class has a rule."""

    def __init__(self, entry: Entry, family: Family, settings: Settings) -> None:
        self._entry, self._family, self._settings = entry, family, settings
        self._optimizer = optimizer = family.optimizer
        self._classic = isinstance(family, Classic)
        self._on_cpu = ms.get_context("device_target") == "CPU"
        self._counter = getattr(optimizer, entry.counter) if entry.counter else None
        self._powers: dict[str, Parameter] = {
            name: getattr(optimizer, name)
            for name in ("beta1_power", "beta2_power") * isinstance(optimizer, nn.Adam)
        }
        self._options = read_options(entry, optimizer, len(family.groups))
        self._factors: dict[str, np.ndarray] = {}
        self._bind()

    def next(self) -> PureUpdate | None:
        """Return the next step under freshly read settings, or None if the rule would differ."""
        options = self._options
        if not self._classic:
            options = read_options(self._entry, self._optimizer, len(options))
        if (self._settings.version, options) != (self._version, self._options):
            self._options = options
            self._bind()
        if not self._exact:
            return None
        bound, step = self._bound, 0
        counters: list[tuple[Parameter, Any]] = []
        if self._counter is not None:
            step = self._counter.item()
            counters.append((self._counter, np.int32(step + 1)))
        powers = {}
        for (name, power), beta in zip(self._powers.items(), ("momentum", "beta2"), strict=False):
            product = np.float32(power.item() * bound.groups[0][beta])
            powers[name] = float(product)
            counters.append((power, product))
        if bound.varying or not self._factors:
            groups = bound.factors(step, **powers)
            rows = np.array([[h[key] for h in groups] for key in groups[0]], np.float32)
            self._factors = dict(zip(groups[0], rows, strict=True))
        written, flags = self._written, self._flags
        return PureUpdate(
            bound.rule,
            self._slots,
            self._factors,
            lambda slots: self._commit(slots, written, counters, flags),
        )

    def _bind(self) -> None:
        optimizer, settings, family = self._optimizer, self._settings, self._family
        self._version, self._exact = settings.version, False
        self._bound = bound = BoundRule(self._entry, optimizer, settings, self._options)
        self._exact = self._is_exact(bound.rule)
        if not self._exact:
            return
        if isinstance(bound.rule, Adam):
            # The kernels take 1 - beta in float32, where 1 - 0.999 is 1.3e-5 off.
            for group in bound.groups:
                for beta in ("momentum", "beta2"):
                    group[beta] = float(np.float32(group[beta]))
        self._factors = {}
        names = self._entry.slots
        self._written: dict[str, list[Parameter]] = {
            slot: list(getattr(optimizer, names[slot]))
            for slot in bound.rule.slots
            if slot in names
        }
        self._slots: dict[str, list[Tensor]] = dict(self._written)
        if "decay_mask" in bound.rule.slots:
            flags = zip(family.parameters, optimizer.decay_flags, strict=True)
            self._slots["decay_mask"] = [Tensor(np.full(p.shape, f, np.float32)) for p, f in flags]
        # SGD's kernel clears `stat` at its first step with momentum. Only dampening reads it.
        self._flags: list[list[Parameter]] = []
        if isinstance(optimizer, nn.SGD | optim.SGD) and "fresh" not in self._slots:
            self._flags = [
                [optimizer.stat[index] for index in members]
                for members, group in zip(family.groups, bound.groups, strict=True)
                if group["momentum"]
            ]

    def _is_exact(self, rule: Rule) -> bool:
        values = self._settings.values
        # These kernels move epsilon about, or meet a variance that rounding took below zero.
        if isinstance(rule, RMSProp) and (rule.classic or rule.centered):
            return False
        if self._powers and len(set(values["momentum"])) > 1:
            return False  # One power of beta1 cannot serve them all.
        return not (rounds_rates(self._optimizer) and values != self._settings.stock)

    def _commit(
        self,
        slots: Slots,
        written: dict[str, list[Parameter]],
        counters: list[tuple[Parameter, Any]],
        flags: list[list[Parameter]],
    ) -> None:
        pairs = [pair for k, held in written.items() for pair in zip(held, slots[k], strict=True)]
        fresh = [q for group in flags if storage.view(group[0]).flat[:1].all() for q in group]
        for q, number in [*counters, *((q, np.float32(0)) for q in fresh)]:
            filled = np.asarray(number) if self._on_cpu else Tensor(np.full(q.shape, number))
            pairs.append((q, filled))
        storage.write_all(pairs)
