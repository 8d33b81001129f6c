"""A stock optimizer's settings at one moment, as a rule and the numbers that it takes."""

from dataclasses import replace
from typing import Any

import numpy as np
from mindspore import nn

from boat_ms._rules.base import Rule
from boat_ms._rules.catalogue import Entry
from boat_ms._rules.formulas import SGD
from boat_ms._rules.schedules import Schedule
from boat_ms._rules.settings import Settings

__all__ = ["TERMS", "BoundRule", "read_options", "rounds_rates"]

# The switches that follow from values which can change during a run.
TERMS = ("scaled", "decay", "momentum", "dampened", "mixed", "annealed")


def read_options(entry: Entry, optimizer: Any, groups: int) -> list[dict[str, float]]:
    """Return each group's options, other than its rate, momentum and weight decay."""
    if isinstance(optimizer, nn.Optimizer):
        return [entry.options(optimizer, None) | {"scale": 1 / optimizer.loss_scale}] * groups
    return [
        entry.options(optimizer, group) | {"scale": -1.0 if group["maximize"] else 1.0}
        for group in optimizer.param_groups
    ]


def rounds_rates(optimizer: Any) -> bool:
    """Beside a scheduled group, ``nn`` passes a constant rate through lr + 1 - 1 in float32."""
    return isinstance(optimizer, nn.Optimizer) and optimizer.is_group_lr and optimizer.dynamic_lr


class BoundRule:
    """A rule with each group's options and settings. Any change of them makes a new one.

    Args:
        entry: How to read the optimizer's class.
        optimizer: The stock optimizer.
        settings: Its settings in force.
        options: The result of ``read_options``.
        previous: A rule whose terms stay on even if they are zero now.

    Attributes:
        rule: The rule.
        groups: Each group's options and constant settings.
        varying: The factors whose value depends on the step.
    """

    def __init__(
        self,
        entry: Entry,
        optimizer: Any,
        settings: Settings,
        options: list[dict[str, float]],
        previous: Rule | None = None,
    ) -> None:
        self.groups = groups = [dict(group) for group in options]
        self._schedules: list[dict[str, Schedule]] = [{} for _ in groups]
        rounded = rounds_rates(optimizer)
        for name, values in settings.values.items():
            for index, value in enumerate(values):
                if isinstance(value, Schedule):
                    self._schedules[index][name] = value
                elif name == "lr" and rounded and value == settings.stock[name][index]:
                    groups[index][name] = float(np.float32(value) + np.float32(1)) - 1
                else:
                    groups[index][name] = value
        # Without groups, `nn` exempts parameters with "beta" or "gamma" in their name from decay.
        ungrouped = isinstance(optimizer, nn.Optimizer) and not optimizer.is_group
        rule = replace(
            entry.rule(groups),
            scaled=any(group["scale"] != 1 for group in groups),
            decay=any(value != 0 for value in settings.values["weight_decay"]),
            masked=ungrouped and not all(optimizer.decay_flags),
        )
        self.rule: Rule = rule if previous is None else _keep_terms(rule, previous)
        self.varying = self.rule.varying.union(*self._schedules)
        self._span: tuple[int, int] | None = None
        self._table: dict[str, np.ndarray] = {}

    def factors(self, step: int, **measured: float) -> list[dict[str, float]]:
        """Return each group's ``h`` for one step, with ``measured`` among its options."""
        return [
            self.rule.factors(group | measured | {k: s(step) for k, s in schedules.items()}, step)
            for group, schedules in zip(self.groups, self._schedules, strict=True)
        ]

    def table(self, start: int, count: int) -> dict[str, np.ndarray]:
        """Return ``h`` for ``count`` steps; see :meth:`DifferentiableOptimizer.table`."""
        # A schedule can be edited in place, so its values are read each time.
        same = self._span == (start, count) and not any(self._schedules)
        if self._table and (same or not self.varying):
            return self._table
        steps = np.arange(start, start + count)
        columns = [
            self.rule.factors(group | {k: s.over(steps) for k, s in schedules.items()}, steps)
            for group, schedules in zip(self.groups, self._schedules, strict=True)
        ]
        table = dict(self._table)
        for key in columns[0]:
            if key in self.varying:
                table[key] = np.empty((count, len(columns)), np.float32)
                for index, column in enumerate(columns):
                    table[key][:, index] = column[key]
            elif key not in table:
                table[key] = np.array([column[key] for column in columns], np.float32)
        self._span, self._table = (start, count), table
        return table


def _keep_terms(rule: Rule, previous: Rule) -> Rule:
    kept: dict[str, Any] = {term: True for term in TERMS if getattr(previous, term, False)}
    if isinstance(rule, SGD) and kept.get("momentum") and not rule.momentum:
        kept["mixed"] = True
    return replace(rule, **kept)
