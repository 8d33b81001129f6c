"""The progress bar."""

import os
import sys
from dataclasses import replace
from typing import Any

from tqdm.auto import tqdm

from boat_ms.callbacks._base import TRAINING, Callback, handles
from boat_ms.callbacks._events import Event, Phase
from boat_ms.callbacks._protocol import OptimizerView
from boat_ms.callbacks._subscription import Host, Subscription

__all__ = ["ProgressBar"]


def _pace(file: Any) -> dict[str, float]:
    """A log keeps every redraw, so it gets fewer than a terminal or a notebook."""
    stream = sys.stderr if file is None else file
    terminal = hasattr(stream, "isatty") and stream.isatty()
    notebook = "ipykernel" in sys.modules and stream in (sys.stdout, sys.stderr)
    return {} if terminal or notebook or "TQDM_MININTERVAL" in os.environ else {"mininterval": 10}


class ProgressBar(Callback):
    """Shows the steps taken and the latest losses. ``fit`` adds one by default.

    Outside a terminal or a notebook it redraws every ten seconds; ``mininterval`` changes that.

    Args:
        show: The metrics beside the bar. By default, those whose names end in ``loss``.
        tag: The class name, by default.
        steps_per_call: Advance on every so many steps.
        **options: Passed to ``tqdm``, such as ``file``, ``desc`` or ``leave``.

    Example:
        >>> from boat_ms.callbacks import ProgressBar
        >>> bar = ProgressBar(show=["outer_loss", "solve_residual"], leave=False)
    """

    order = 50
    first_worker_only = True

    def __init__(
        self,
        *,
        show: list[str] | None = None,
        tag: str | None = None,
        steps_per_call: int = 1,
        **options: Any,
    ) -> None:
        super().__init__(tag, steps_per_call)
        self.show = [show] if isinstance(show, str) else show
        self._options = options
        self._bar: Any = None
        self._step = 0
        self._shown: dict[str, str] = {}

    def close(self) -> None:
        """Finish the bar. ``fit`` does so itself."""
        bar, self._bar = self._bar, None
        if bar is not None:
            bar.close()

    @handles(Event.FIT_BEGIN)
    def _begin(self, event: Event, phase: Phase, optimizer: OptimizerView) -> None:
        self.close()
        self._open(optimizer, optimizer.step_count)

    @handles(Event.STEP_END, phase=TRAINING)
    @handles(Event.EPOCH_END, phase=Phase.VALIDATION)
    def _advance(self, event: Event, phase: Phase, optimizer: OptimizerView) -> None:
        if self._bar is None:
            self._open(optimizer, max(optimizer.step_count - self.steps_per_call, 0))
        for name, value in optimizer.metrics.items():
            if self._shows(name):
                self._shown[name] = f"{float(value):.4g}"
        self._bar.set_postfix(self._shown, refresh=False)
        self._catch_up(optimizer)

    @handles(Event.FIT_END)
    def _end(self, event: Event, phase: Phase, optimizer: OptimizerView) -> None:
        if self._bar is not None:
            self._catch_up(optimizer)
        self.close()

    def _subscribe(self, host: Host) -> Subscription:
        return replace(super()._subscribe(host), may_read=self._shows)

    def _shows(self, metric: str) -> bool:
        return metric.endswith("loss") if self.show is None else metric in self.show

    def _open(self, optimizer: OptimizerView, step: int) -> None:
        defaults = {"total": optimizer.total_steps, "desc": optimizer.level, "unit": "step"}
        self._bar = tqdm(**{**defaults, **_pace(self._options.get("file")), **self._options})
        self._step, self._shown = step, {}

    def _catch_up(self, optimizer: OptimizerView) -> None:
        self._bar.update(optimizer.step_count - self._step)
        self._step = optimizer.step_count
