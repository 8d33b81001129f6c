"""Where fitting stands: its epoch, that epoch's figures, and the place in the data."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

from boat_ms.callbacks._values import to_floats
from boat_ms.optimizers._data import Position, Reshuffled, Stream, random_state, set_random_state


class Means:
    """Running means of named figures."""

    def __init__(self, sums: dict[str, list[float]] | None = None) -> None:
        self.sums = {} if sums is None else sums

    def add(self, figures: dict[str, float], weight: float = 1) -> None:
        for name, value in to_floats(figures).items():
            total, count = self.sums.get(name, (0.0, 0.0))
            self.sums[name] = [total + weight * value, count + weight]

    def result(self) -> dict[str, float]:
        return {name: total / count for name, (total, count) in self.sums.items()}


@dataclass
class Progress:
    """Where fitting stands. It outlives a call of ``fit``, and goes into checkpoints."""

    epochs_begun: int = 0
    #: Steps of the unfinished epoch, or None between epochs.
    epoch_steps: int | None = None
    #: The batches of training data that had been drawn when that epoch began.
    epoch_start: int = 0
    #: Its figures, apart from the last step's, to which callbacks may still be adding.
    sums: dict[str, list[float]] = field(default_factory=dict)
    latest: dict[str, float] = field(default_factory=dict)
    #: How far whole steps have read each stream.
    positions: dict[str, Position] = field(default_factory=dict)
    #: Those of the latest fit. There are none after ``load``.
    streams: dict[str, Stream] = field(default_factory=dict)
    fitting: bool = False

    def step_taken(self, metrics: dict[str, float]) -> None:
        if self.fitting and self.epoch_steps is not None:
            self.epoch_steps, self.latest = self.epoch_steps + 1, metrics
            self.mark()

    def mark(self) -> None:
        self.positions = {name: stream.position() for name, stream in self.streams.items()}

    def fold(self) -> None:
        """Add the last step's figures to the sums."""
        latest, self.latest = self.latest, {}
        Means(self.sums).add(latest)

    def state_dict(self) -> dict[str, Any]:
        state = {k: v for k, v in vars(self).items() if k not in ("streams", "fitting")}
        return state | {"latest": to_floats(self.latest)}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Progress:
        positions = {name: Position(*place) for name, place in state["positions"].items()}
        return replace(cls(**state), positions=positions)

    def open(self, data: dict[str, Any]) -> None:
        """Make the streams of a fit, going on with those that read the same data."""
        known = {n: s for n, s in self.streams.items() if n in data and s.data is data[n]}
        streams = {name: known.get(name) or Stream(name, data[name]) for name in data}
        if not self.streams:  # a new or a loaded run
            for stream in streams.values():
                if isinstance(stream.data, Reshuffled):
                    stream.data.rewind()
            now = random_state()
            try:
                for name in filter(self.positions.__contains__, streams):
                    streams[name].go_to(self.positions[name])
            finally:
                set_random_state(now)
        elif "train_data" not in known:
            self.epoch_steps = None
        self.streams = streams
        self.mark()
