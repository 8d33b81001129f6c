"""Callbacks that compute, keep and print metrics."""

import contextlib
import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TextIO

import numpy as np
from mindspore import nn
from tqdm.auto import tqdm

from boat_ms.callbacks._arguments import check_callable, check_choice
from boat_ms.callbacks._base import Callback, handles
from boat_ms.callbacks._events import Event, Phase
from boat_ms.callbacks._protocol import OptimizerView
from boat_ms.callbacks._subscription import Host, Subscription
from boat_ms.callbacks._values import to_floats, to_number, to_numpy
from boat_ms.errors import BoatTypeError, BoatValueError
from boat_ms.tasks import Tasks

__all__ = ["Metrics", "MetricsPrinter", "Recorder", "row_kind"]


def row_kind(event: Event, phase: Phase) -> str | None:
    """Name the row of metrics that an event completes. Single validation steps have none."""
    if event is Event.STEP_END:
        return None if phase is Phase.VALIDATION else "step"
    if event is Event.EPOCH_END:
        return "validation" if phase is Phase.VALIDATION else "epoch"
    return None


class Metrics(Callback):
    """Adds ``grad_norm``, ``lr`` and metrics of your own to ``optimizer.metrics``.

    Each is computed at the end of a step, before other callbacks read the metrics. Yours are
    also computed on each validation batch, and their mean is ``validation_<name>``.

    A metric takes one of two forms. ``metric(batch, hyper, model)`` is written like the outer
    loss, and gets the validation batch with both Cells in eval mode; it needs the outer level.
    ``metric(optimizer)`` works on both levels. Either returns a number, or ``(number, weight)``
    to weigh validation batches of different sizes.

    Args:
        metrics: Your metrics by name.
        training: Whether to compute yours on training steps as well as in validation.
        tag: The class name, by default.
        steps_per_call: Compute on every so many training steps.

    Example:
        >>> from boat_ms.callbacks import Metrics
        >>> def accuracy(batch, hyper, model):
        ...     data, label = batch
        ...     return (model(data).argmax(1) == label).float().mean(), len(label)
        >>> callback = Metrics({"accuracy": accuracy})
    """

    order = -10

    def __init__(
        self,
        metrics: Mapping[str, Callable[..., Any]] | None = None,
        *,
        training: bool = True,
        tag: str | None = None,
        steps_per_call: int = 1,
    ) -> None:
        super().__init__(tag, steps_per_call)
        if metrics is not None and not isinstance(metrics, Mapping):
            raise BoatTypeError(f"Metrics takes a dict of name: function, not {metrics!r}.")
        self._metrics = dict(metrics or {})
        self._like_loss = {name for name, f in self._metrics.items() if self._is_like_loss(name, f)}
        if taken := {"loss", "outer_loss", "inner_loss"} & set(self._metrics):
            raise BoatValueError(f"Metrics: {sorted(taken)} would hide a loss. Use another name.")
        self.training = training
        self.levels = ("outer",) if self._like_loss else ("inner", "outer")
        self._sums: dict[str, tuple[float, float]] = {}
        self._pooled: Callable[[dict[str, Any]], dict[str, Any]] = dict

    def _subscribe(self, host: Host) -> Subscription:
        self._pooled = host.pooled
        return super()._subscribe(host)

    def _is_like_loss(self, name: str, metric: Any) -> bool:
        check_callable(self, f"the metric {name!r}", metric)
        for count in (3, 1):
            with contextlib.suppress(TypeError):
                inspect.signature(metric).bind(*[None] * count)
                return count == 3
        raise BoatTypeError(
            f"Metrics: {name!r} must take (batch, hyper, model) or (optimizer), "
            f"not {inspect.signature(metric)}."
        )

    @handles(Event.STEP_END)
    def _measure(self, event: Event, phase: Phase, optimizer: OptimizerView) -> None:
        if phase is Phase.VALIDATION:
            for name, (value, weight) in self._evaluate(optimizer.batch, optimizer).items():
                optimizer.metrics[f"validation_{name}"] = value
                total, count = self._sums.get(name, (0.0, 0.0))
                self._sums[name] = total + value * weight, count + weight
            return
        norms = (np.linalg.norm(to_numpy(grad).astype(np.float64)) for grad in optimizer.grads)
        optimizer.metrics.update(grad_norm=math.hypot(*norms), lr=float(optimizer.get_lr()))
        # There is no batch when gradients that were set by hand are applied.
        if self.training and (phase is Phase.INNER or optimizer.batch is not None):
            batch = optimizer.batch[1] if phase is Phase.OUTER else optimizer.batch
            for name, (value, _) in self._evaluate(batch, optimizer).items():
                optimizer.metrics[name] = value

    @handles(Event.EPOCH_BEGIN, Event.EPOCH_END, phase=Phase.VALIDATION)
    def _average(self, event: Event, phase: Phase, optimizer: OptimizerView) -> None:
        sums, self._sums = self._sums, {}
        if event is Event.EPOCH_END:
            pooled = self._pooled(sums)
            for name, (total, count) in pooled.items():
                optimizer.metrics[f"validation_{name}"] = total / count if count else math.nan

    def _evaluate(self, batch: Any, optimizer: Any) -> dict[str, tuple[float, float]]:
        results = {}
        for name, metric in self._metrics.items():
            if name not in self._like_loss:
                result = metric(optimizer)
            elif isinstance(batch, Tasks):
                raise BoatValueError(
                    f"The outer metric {name!r} cannot score a Tasks batch: no task's adapted "
                    "model is kept. Write it as metric(optimizer), and adapt the model there."
                )
            else:
                with _eval_mode(optimizer.model), _eval_mode(optimizer.inner.model):
                    result = metric(batch, optimizer.model, optimizer.inner.model)
            pair = result if isinstance(result, tuple) and len(result) == 2 else (result, 1.0)
            value, weight = (float(to_number(part, f"The metric {name!r}")) for part in pair)
            results[name] = value, weight
        return results


@contextlib.contextmanager
def _eval_mode(model: nn.Cell) -> Iterator[None]:
    """Keep a metric from moving BatchNorm statistics or drawing dropout masks."""
    modes = [(cell, cell.training) for _, cell in model.cells_and_names()]
    if any(training for _, training in modes):
        model.set_train(False)
    try:
        yield
    finally:
        for cell, training in modes:  # parents come first, and set their children too
            if cell.training != training:
                cell.set_train(training)


class Recorder(Callback):
    """Keeps the metrics of every step and epoch in memory, and in checkpoints.

    Args:
        tag: The class name, by default.
        steps_per_call: Keep every so many steps.

    Attributes:
        steps: A dict for each step, with ``step``, ``epoch`` and its metrics.
        epochs: The same for each epoch, with the means and the validation metrics.

    Example:
        >>> from boat_ms.callbacks import Recorder
        >>> recorder = Recorder()
        >>> recorder.steps
        []
    """

    order = 50

    def __init__(self, *, tag: str | None = None, steps_per_call: int = 1) -> None:
        super().__init__(tag, steps_per_call)
        self.steps: list[dict[str, float]] = []
        self.epochs: list[dict[str, float]] = []

    def series(self, name: str, *, per: str | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Return the step numbers at which a metric was recorded, and its values.

        Args:
            name: The metric.
            per: ``"step"`` or ``"epoch"``. By default, steps if they have the metric.
        """
        tables = {"step": self.steps, "epoch": self.epochs}
        if per is not None:
            tables = {per: tables[check_choice(self, "per", per, *tables)]}
        for table in tables.values():
            if rows := [row for row in table if name in row]:
                return np.array([r["step"] for r in rows]), np.array([r[name] for r in rows])
        known = sorted({key for table in tables.values() for row in table for key in row})
        raise BoatValueError(f"{self.tag} has recorded no {name!r}. It has {known}.")

    def state_dict(self) -> dict[str, Any]:
        """Return the records."""
        return {"steps": list(self.steps), "epochs": list(self.epochs)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the records."""
        self.steps, self.epochs = list(state["steps"]), list(state["epochs"])

    @handles(Event.STEP_END, Event.EPOCH_END)
    def _record(self, event: Event, phase: Phase, optimizer: OptimizerView) -> None:
        if (kind := row_kind(event, phase)) in ("step", "epoch"):
            position = {"step": optimizer.step_count, "epoch": optimizer.epoch}
            table = self.steps if kind == "step" else self.epochs
            table.append({**to_floats(optimizer.metrics), **position})


class MetricsPrinter(Callback):
    """Prints the metrics as a table, above any progress bar.

    Args:
        columns: The metrics to print. All, by default.
        per: ``"step"`` prints a row for each step and each validation pass, and ``"epoch"``
            a row of means for each epoch.
        file: Where to print. Standard output, by default.
        tag: The class name, by default.
        steps_per_call: Print every so many steps.

    Example:
        >>> from boat_ms.callbacks import MetricsPrinter
        >>> printer = MetricsPrinter(["outer_loss", "validation_loss"], per="epoch")
    """

    order = 50
    first_worker_only = True

    def __init__(
        self,
        columns: list[str] | None = None,
        *,
        per: str = "step",
        file: TextIO | None = None,
        tag: str | None = None,
        steps_per_call: int = 1,
    ) -> None:
        super().__init__(tag, steps_per_call)
        self.columns = [columns] if isinstance(columns, str) else columns
        self.per = check_choice(self, "per", per, "step", "epoch")
        self.file = file
        self._header: list[str] = []

    @handles(Event.STEP_END, Event.EPOCH_END)
    def _print(self, event: Event, phase: Phase, optimizer: OptimizerView) -> None:
        if row_kind(event, phase) not in (
            ("step", "validation") if self.per == "step" else ("epoch",)
        ):
            return
        metrics = to_floats(optimizer.metrics)
        header = list(dict.fromkeys(self.columns or [*self._header, *metrics]))
        titles = [name if name.isprintable() else repr(name) for name in ["epoch", "step", *header]]
        widths = [5, 7, *(max(len(title), 11) for title in titles[2:])]
        cells = [str(optimizer.epoch), str(optimizer.step_count)]
        cells += [f"{metrics[name]:.5g}" if name in metrics else "" for name in header]
        for row in [cells] if header == self._header else [titles, cells]:
            line = "  ".join(cell.rjust(width) for cell, width in zip(row, widths, strict=True))
            tqdm.write(line.rstrip(), file=self.file)
        self._header = header
