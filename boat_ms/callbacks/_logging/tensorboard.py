"""The TensorBoard backend."""

import json
import os
import time
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np

from boat_ms._support.archive import as_path
from boat_ms.callbacks._base import handles
from boat_ms.callbacks._events import Event, Phase
from boat_ms.callbacks._logging.base import Histogram, Logger, LogPoint
from boat_ms.callbacks._protocol import OptimizerView
from boat_ms.errors import BoatImportError, BoatValueError

__all__ = ["TensorBoardLogger"]


class TensorBoardLogger(Logger):
    """Logs to TensorBoard, through the optional package tensorboardX.

    Each level counts its own steps, and so is a run of its own in the subfolder ``inner`` or
    ``outer``. An epoch's means are tagged ``epoch/<name>``. After a resume, TensorBoard hides
    what was logged since the checkpoint.

    Args:
        directory: The folder for ``tensorboard --logdir``. Give each run its own.
        **options: Those of `Logger`.

    Example:
        >>> from boat_ms.callbacks import TensorBoardLogger
        >>> logger = TensorBoardLogger("runs/first", histograms_every=50)
    """

    def __init__(self, directory: str | os.PathLike[str], **options: Any) -> None:
        super().__init__(**options)
        try:
            from tensorboardX import record_writer, summary
            from tensorboardX.proto import event_pb2
        except ImportError as error:
            raise BoatImportError(
                "TensorBoardLogger needs tensorboardX. Run `pip install tensorboardX`, or use "
                "CSVLogger or JSONLinesLogger."
            ) from error
        self.directory = as_path(directory).absolute()
        if self.directory.exists() and not self.directory.is_dir():
            raise BoatValueError(f"TensorBoardLogger: {self.directory} is a file. Give a folder.")
        # SummaryWriter queues events for a thread, so a kill would lose steps that a checkpoint
        # already counts as logged. These write at once.
        self._new_writer, self._summary, self._proto = (
            record_writer.RecordWriter,
            summary,
            event_pb2,
        )
        self._writers: dict[str, Any] = {}
        weakref.finalize(self, _close_all, self._writers)

    def write_metrics(self, point: LogPoint, metrics: Mapping[str, float]) -> None:
        """Write a scalar for each metric."""
        prefix = "epoch/" if point.per == "epoch" else ""
        summary = self._summary.Summary()
        for name, value in metrics.items():
            summary.value.add(tag=prefix + name, simple_value=value)
        self._write(point, summary)

    def write_hyperparameters(self, point: LogPoint, values: Mapping[str, Any]) -> None:
        """Write the text ``hyperparameters``, as JSON."""
        # TensorBoard renders Markdown, but leaves an indented block as text.
        lines = json.dumps(dict(values), indent=2).splitlines()
        text = "\n".join(f"    {line}" for line in lines)
        self._write(point, self._summary.text("hyperparameters", text))

    def write_histogram(self, point: LogPoint, name: str, histogram: Histogram) -> None:
        """Write a histogram."""
        edges, count = histogram.edges, sum(histogram.counts)
        summary = self._summary.histogram_raw(
            name,
            min=edges[0],
            max=edges[-1],
            num=count,
            sum=histogram.mean * count,
            sum_squares=(histogram.std * histogram.std + histogram.mean * histogram.mean) * count,
            bucket_limits=edges[1:],
            bucket_counts=histogram.counts,
        )
        self._write(point, summary)

    def write_picture(self, point: LogPoint, name: str, pixels: np.ndarray) -> None:
        """Write an image."""
        summary = self._summary.Summary()
        summary.value.add(tag=name, image=self._summary.make_image(pixels))
        self._write(point, summary)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go back to that point. Nothing on disk changes before the next write."""
        super().load_state_dict(state)
        self.close()

    def close(self) -> None:
        """Close the event files, as the end of a fit does. A later write starts new ones."""
        _close_all(self._writers)

    @handles(Event.FIT_END)
    def _end(self, event: Event, phase: Phase, optimizer: OptimizerView) -> None:
        self.close()

    def _write(self, point: LogPoint, summary: Any) -> None:
        events = [{"step": point.step, "summary": summary}]
        if point.level not in self._writers:
            folder = self.directory / point.level
            folder.mkdir(parents=True, exist_ok=True)
            # TensorBoard reads a run's files in the order of their names.
            seconds, rest = divmod(time.time_ns(), 10**9)
            path = folder / f"events.out.tfevents.{seconds}.{rest:09d}.{os.getpid()}"
            self._writers[point.level] = self._new_writer(str(path))
            # A session's start makes TensorBoard drop what it has from that step on.
            first = self._last_steps.get(point.level, point.step - 1) + 1
            start = self._proto.SessionLog(status=self._proto.SessionLog.START)
            events[:0] = [{"file_version": "brain.Event:2"}, {"step": first, "session_log": start}]
        writer = self._writers[point.level]
        for fields in events:
            writer.write(self._proto.Event(wall_time=time.time(), **fields).SerializeToString())
        writer.flush()


def _close_all(writers: dict[str, Any]) -> None:
    while writers:
        writers.popitem()[1].close()
