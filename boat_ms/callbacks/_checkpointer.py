"""The callback that saves checkpoints."""

import os
import re
import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from boat_ms._support import checks
from boat_ms._support.archive import as_path
from boat_ms.callbacks._arguments import check_count
from boat_ms.callbacks._base import Callback, handles
from boat_ms.callbacks._events import Event, Phase
from boat_ms.callbacks._monitor import Monitor
from boat_ms.callbacks._protocol import OuterOptimizerView
from boat_ms.callbacks._subscription import Host, Subscription
from boat_ms.errors import BoatValueError, BoatWarning

__all__ = ["Checkpointer"]


class Checkpointer(Callback):
    """Saves ``step-<n>.ckpt`` every so many steps, and ``best.ckpt``. For the outer level.

    It runs after the other callbacks, so a checkpoint holds their state after that step. An old
    file is deleted only once the new one is whole, and only if this run wrote it.

    Args:
        directory: The folder, made if absent. Give each run its own.
        every: Save after every so many steps.
        keep_last: Keep only this many of the numbered files. All, by default.
        monitor: Save ``best.ckpt`` whenever this metric is at its best.
        mode: ``"min"`` or ``"max"``, whichever is better.
        per: Read ``monitor`` at each ``"step"`` or ``"epoch"``. By default, per epoch if its
            name starts with ``validation_``, and otherwise per step.
        at_end: Also save a numbered file when a fit ends, however it ends.
        frozen: If False, leave frozen weights out, as ``save`` does.
        tag: The class name, by default.

    Example:
        >>> from boat_ms.callbacks import Checkpointer
        >>> saver = Checkpointer("runs/first", every=100, keep_last=3, monitor="outer_loss")
        >>> if saver.latest() is not None:
        ...     outer.load(saver.latest())
    """

    order = 100
    first_worker_only = True
    levels = ("outer",)

    def __init__(
        self,
        directory: str | os.PathLike[str],
        *,
        every: int | None = None,
        keep_last: int | None = None,
        monitor: str | None = None,
        mode: str = "min",
        per: str | None = None,
        at_end: bool = False,
        frozen: bool = True,
        tag: str | None = None,
    ) -> None:
        super().__init__(tag)
        if every is None and monitor is None and not at_end:
            raise BoatValueError("Checkpointer would never save. Give every, monitor or at_end.")
        self.directory = as_path(directory).absolute()
        if self.directory.exists() and not self.directory.is_dir():
            raise BoatValueError(f"Checkpointer: {self.directory} is a file. Give a folder.")
        self.every = None if every is None else check_count(self, "every", every)
        self.keep_last = None if keep_last is None else check_count(self, "keep_last", keep_last)
        self.at_end = at_end
        self.frozen = checks.choice("Checkpointer: frozen", frozen, True, False)
        self._monitor = None if monitor is None else Monitor(self, monitor, mode=mode, per=per)
        self._saved: list[int] = []
        self._fresh = True

    @property
    def best_path(self) -> Path:
        """Where the best checkpoint goes."""
        return self.directory / "best.ckpt"

    def latest(self) -> Path | None:
        """Return the folder's numbered checkpoint with the highest step, if there is one."""
        paths = self.directory.glob("step-*.ckpt")
        steps = {int(m[1]): p for p in paths if (m := re.fullmatch(r"step-(\d+)", p.stem))}
        return steps[max(steps)] if steps else None

    def state_dict(self) -> dict[str, Any]:
        """Return the steps saved so far and the best reading."""
        best = {} if self._monitor is None else self._monitor.state_dict()
        return {"saved": list(self._saved), "fresh": self._fresh, **best}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the steps saved so far and the best reading."""
        if self._monitor is not None:
            self._monitor.load_state_dict(state)
        self._saved, self._fresh = [int(step) for step in state["saved"]], state["fresh"]

    @handles(Event.STEP_END, Event.EPOCH_END, Event.FIT_END, phase=Phase.OUTER)
    def _consider(self, event: Event, phase: Phase, optimizer: OuterOptimizerView) -> None:
        step = optimizer.step_count
        if self._fresh and (self.latest() or self.best_path.exists()):
            warnings.warn(
                f"{self.directory} has checkpoints that this run did not resume from, and they "
                "may be overwritten. Load one first, or give Checkpointer a new folder.",
                BoatWarning,
                stacklevel=2,
            )
        self._fresh = False
        numbered = (
            self.every is not None and step % self.every == 0
            if event is Event.STEP_END
            else event is Event.FIT_END and self.at_end
        )
        # The state changes first, as it is part of what is saved.
        before = self.state_dict()
        best = self._monitor is not None and self._monitor.improved(event, optimizer)
        if numbered and step not in self._saved:
            self._saved.append(step)
        options = {} if self.frozen else {"frozen": False}  # a subclass's `save` may lack it
        try:
            if best:
                optimizer.save(self.best_path, **options)
            if numbered:
                optimizer.save(self._path(step), **options)
        except BaseException:
            self.load_state_dict(before)
            raise
        while numbered and self.keep_last is not None and len(self._saved) > self.keep_last:
            self._path(self._saved.pop(0)).unlink(missing_ok=True)

    def _subscribe(self, host: Host) -> Subscription:
        followed = None if self._monitor is None else self._monitor.name
        return replace(super()._subscribe(host), may_read=lambda metric: metric == followed)

    def _path(self, step: int) -> Path:
        return self.directory / f"step-{step:08d}.ckpt"
