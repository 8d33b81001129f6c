"""The analyzer of gradient flow."""

import copy
import dataclasses
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

import mindspore as ms
import numpy as np

from boat_ms._support import checks
from boat_ms.diagnostics import _advice, _plot
from boat_ms.diagnostics._history import BILEVEL, PER_PARAMETER, History, measure
from boat_ms.diagnostics._stats import GradientFlowStats, Thresholds
from boat_ms.diagnostics._summary import FEW, summarise
from boat_ms.errors import BoatTypeError, BoatValueError

__all__ = ["GradientFlowAnalyzer"]

_Tensors = Mapping[str, Any] | Sequence[Any]


class GradientFlowAnalyzer:
    """Follows a run's gradients, names those in trouble, and says what to change.

    Feed it with `record_step`, or attach the `GradientFlow` callback to either level. It keeps
    a few numbers for each parameter and step, and a copy of the last gradient.

    Args:
        max_history: How many of the latest steps to keep.
        window: How many of the latest steps the trends and flags are taken from.
        thresholds: Where to draw the lines.

    Example:
        >>> from boat_ms.diagnostics import GradientFlowAnalyzer
        >>> analyzer = GradientFlowAnalyzer()
        >>> for step in range(10):
        ...     gradient = (-1.0) ** step
        ...     analyzer.record_step({"w": gradient}, {"w": -0.1 * gradient})
        >>> analyzer.get_stats().oscillating
        ('w',)
    """

    def __init__(
        self, *, max_history: int = 1000, window: int = 20, thresholds: Thresholds | None = None
    ) -> None:
        self.max_history = checks.count("GradientFlowAnalyzer: max_history", max_history, 2)
        self.window = checks.count("GradientFlowAnalyzer: window", window, 2)
        if not isinstance(thresholds, Thresholds | None):
            raise BoatTypeError(
                f"GradientFlowAnalyzer: thresholds must be a Thresholds, not {thresholds!r}."
            )
        self.thresholds = thresholds or Thresholds()
        self.reset()

    def reset(self) -> None:
        """Forget every step."""
        self._history = History(self.max_history)
        self._start = History(FEW)
        self._count = 0
        self._previous: dict[str, np.ndarray] = {}
        self._failure: str | None = None

    def record_step(
        self,
        gradients: _Tensors,
        parameter_updates: _Tensors | None = None,
        *,
        parameters: _Tensors | None = None,
        metrics: Mapping[str, float] | None = None,
        step: int | None = None,
        previous_gradients: _Tensors | None = None,
    ) -> None:
        """Record one step.

        Args:
            gradients: Tensors or arrays, in a dict by name or in a list. The items of a list
                take the names of ``parameters`` if those differ, or else ``parameter_<i>``.
                A ``None`` is passed over.
            parameter_updates: What the step added to each parameter, in the same form.
            parameters: Their values before the step, for the update-to-weight ratios.
            metrics: Any of ``inner_residual``, ``solve_residual``, ``direct_norm`` and
                ``indirect_norm``. Other keys are ignored.
            step: The step's number. One more than the last, by default.
            previous_gradients: Those of the step before, if that one was not recorded.
        """
        names = _names(gradients, parameters)
        grads = _arrays("gradients", gradients, names)
        if not grads:
            raise BoatValueError("record_step got no gradients. Pass at least one.")
        updates = _arrays("parameter_updates", parameter_updates, names, like=grads)
        weights = _arrays("parameters", parameters, names, like=grads)
        if weights and (missing := [name for name in updates if name not in weights]):
            raise BoatValueError(f"record_step: parameters lacks {missing}. Pass all or none.")
        previous = _arrays("previous_gradients", previous_gradients, names, like=grads)
        total, each = measure(grads, previous or self._previous, updates, weights)
        given = metrics or {}
        total.update({key: float(given[key]) for key in BILEVEL if given.get(key) is not None})
        if step is None:
            step = self._history.records[-1]["step"] + 1 if self._history.records else 1
        record = {"step": int(step), "total": total, "parameters": each}
        self._history.records.append(record)
        if self._count < FEW:
            self._start.records.append(record)
        self._count += 1
        self._previous, self._failure = grads, None

    def record_failure(self, reason: str) -> None:
        """Note that a step met a NaN or an infinity before it had a gradient to record."""
        self._failure = str(reason)

    def step_count(self) -> int:
        """Return the number of steps recorded, including those no longer kept."""
        return self._count

    def get_stats(self) -> GradientFlowStats:
        """Return the statistics, the flags and the findings in words."""
        stats = summarise(self._history, self._start, self._count, self.window, self.thresholds)
        found = _advice.findings(stats, self.thresholds, self._failure)
        return dataclasses.replace(stats, findings=found)

    def export_for_visualization(self) -> dict[str, Any]:
        """Return the kept history as JSON-ready lists, each as long as ``steps``.

        The keys are ``steps``, ``gradient_norm``, ``update_norm``, ``update_ratio``, ``cosine``,
        ``non_finite``, ``inner_residual``, ``solve_residual``, ``direct_norm`` and
        ``indirect_norm``. Under ``parameters``, each name has its own norms, ratio and cosine.
        A value that is absent or non-finite is ``None``.
        """

        def series(figure: str, name: str | None = None) -> list[float | None]:
            values = self._history.series(figure, name)
            return [v if v is not None and math.isfinite(v) else None for v in values]

        return {
            "steps": self._history.steps(),
            **{figure: series(figure) for figure in (*PER_PARAMETER, *BILEVEL)},
            "non_finite": [
                not all(
                    math.isfinite(r["total"].get(k, 0)) for k in ("gradient_norm", "update_norm")
                )
                for r in self._history.records
            ],
            "parameters": {
                name: {figure: series(figure, name) for figure in PER_PARAMETER}
                for name in self._history.names()
            },
        }

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """Draw the history and the findings. Needs Matplotlib.

        Args:
            path: Also save the picture there.

        Returns:
            The ``matplotlib.figure.Figure``.
        """
        if not self._history.records:
            raise BoatValueError("There is nothing to plot. Record a step first.")
        figure = _plot.draw(self.export_for_visualization(), self.get_stats())
        if path is not None:
            figure.savefig(path)
        return figure

    def state_dict(self) -> dict[str, Any]:
        """Return everything recorded, for a checkpoint."""
        return copy.deepcopy(
            {
                "history": list(self._history.records),
                "start": list(self._start.records),
                "count": self._count,
                "previous": self._previous,
                "failure": self._failure,
            }
        )

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what `state_dict` returned."""
        own = copy.deepcopy(dict(state))
        self._history, self._start, self._count, self._previous, self._failure = (
            History(self.max_history, own["history"]),
            History(FEW, own["start"]),
            own["count"],
            own["previous"],
            own["failure"],
        )


def _listed(tensors: Any) -> Sequence[Any]:
    return tensors if isinstance(tensors, list | tuple) else [tensors]


def _names(gradients: Any, parameters: Any) -> list[str]:
    if isinstance(gradients, Mapping):
        return [str(name) for name in gradients]
    count = len(_listed(gradients))
    if isinstance(parameters, Mapping):
        names = [str(name) for name in parameters]
    else:
        names = [getattr(parameter, "name", "") for parameter in _listed(parameters)]
    usable = all(names) and len(set(names)) == len(names) == count
    return names if usable else [f"parameter_{index}" for index in range(count)]


def _arrays(
    what: str, tensors: Any, names: list[str], like: Mapping[str, np.ndarray] | None = None
) -> dict[str, np.ndarray]:
    """Copy ``tensors`` into arrays by name, with the shapes of ``like``."""
    if tensors is None:
        return {}
    if isinstance(tensors, Mapping):
        given = {str(name): value for name, value in tensors.items()}
        if unknown := [name for name in given if name not in names]:
            raise BoatValueError(f"record_step: {what} has {unknown}, but gradients has {names}.")
    elif len(_listed(tensors)) == len(names):
        given = dict(zip(names, _listed(tensors), strict=True))
    else:
        raise BoatValueError(
            f"record_step: {what} has {len(_listed(tensors))} items for {len(names)} gradients. "
            "Give one for each."
        )
    arrays = {}
    for name, value in given.items():
        if value is None or (like is not None and name not in like):
            continue
        if isinstance(value, ms.Tensor):
            value = (value.astype(ms.float32) if value.dtype == ms.bfloat16 else value).asnumpy()
        arrays[name] = array = np.array(value)
        if array.dtype.kind not in "iuf":
            raise BoatTypeError(f"record_step: {what}[{name!r}] must hold real numbers: {value!r}.")
        if like is not None and array.shape != like[name].shape:
            raise BoatValueError(
                f"record_step: {what}[{name!r}] has shape {array.shape}, but its gradient has "
                f"{like[name].shape}. Give them in the same order."
            )
    return arrays
