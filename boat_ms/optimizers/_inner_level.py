"""The owner of an inner level's state."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from mindspore import Tensor, ops

from boat_ms._bilevel.loss import Key, Loss
from boat_ms._bilevel.spec import LevelSpec, Link
from boat_ms._bilevel.state import InnerState
from boat_ms._bilevel.step import Solved
from boat_ms._engine.transforms import lazy
from boat_ms._engine.transforms.lazy import Array
from boat_ms._engine.transforms.space import Space
from boat_ms._mindspore import storage
from boat_ms.optimizers._lifecycle import Lifecycle

#: What random draws are for. Each purpose has draws of its own.
TRAINING, JUDGING, VALIDATING = range(3)


class InnerLevel:
    """A specification, its state and its callbacks. Only `write` and `load` change the state."""

    def __init__(self, spec: LevelSpec, seed: int, lifecycle: Lifecycle) -> None:
        self.spec, self.lifecycle = spec, lifecycle
        self.state = InnerState(seed, count=spec.optimizer.start)
        self.steps = 0
        #: The ids of the Parameters that steps have written, statistics and metrics included.
        self.written: set[int] = set()
        #: The outer parameters that `adapt` and `backward` read: those of the latest user.
        self.link = Link(spec, None, Space([]))
        #: While callbacks see an iterate: the Parameters' own values, and the iterate's count.
        self._hidden: list[Tensor] | None = None
        self._shown_count = 0

    def loss(self, link: Link) -> Loss:
        return link.loss(self.lifecycle.cost_fn)

    def key(self, purpose: int, tasks: Sequence[int] = (0,), place: int = 0) -> Key:
        return Key((self.state.seed, self.state.solves, purpose, place), tasks)

    def start(self) -> Sequence[Array]:
        """The arrays that together are where a solve starts."""
        if self.spec.warm_start:
            return self.spec.space.arrays()
        if self.state.origin is not None:
            return [self.state.origin]
        with lazy.session(compiled=False):
            return [self.spec.space.read()]

    def updates_by(self, link: Link, point: Any) -> int:
        """How many updates the optimizer has made in all, at this point of a solve."""
        afresh = point.restarted or link.restarts
        return int((self.spec.optimizer.start if afresh else self.state.count) + point.count)

    def may_fire(self, steps: int) -> bool:
        """Whether a callback may run within this many further steps."""
        hooks, first = self.lifecycle.hooks, self.lifecycle.view.step_count + 1
        return bool(hooks) and any(map(hooks.may_fire, range(first, first + steps)))

    def commit(self, link: Link, solved: Solved, *, initialisation: bool = False) -> None:
        """Keep a solve. A parameter that is upstream too is written only if ``initialisation``."""
        state = self.state
        if solved.parameters:
            if not self.spec.warm_start:
                state = replace(state, origin=self.start()[0])
            if not link.restarts:
                state = replace(
                    state, slots=solved.end.slots, count=self.updates_by(link, solved.end)
                )
        rows = zip(self.spec.space.parameters, solved.parameters, link.shared, strict=False)
        writes = [(q, array) for q, array, shared in rows if initialisation or not shared]
        self.write([*writes, *solved.end.statistics.values()], state)

    def write(self, values: Sequence[tuple[Any, Any]], state: InnerState) -> None:
        storage.write_all([(parameter, array.value()) for parameter, array in values])
        self.written.update(id(parameter) for parameter, _ in values)
        self.state = replace(state, solves=state.solves + 1)

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        """Undo the counting of steps, and what their callbacks set, unless a commit follows."""
        lifecycle, optimizer = self.lifecycle, self.spec.optimizer
        state, count, cost_fn = self.state, lifecycle.view.step_count, lifecycle.cost_fn
        settings = optimizer.state_dict() if lifecycle.hooks else None
        try:
            yield
        except BaseException:
            if self.state is state:
                lifecycle.view.step_count, lifecycle.cost_fn = count, cost_fn
                if settings is not None:
                    optimizer.load_state_dict(settings)
            raise

    @property
    def count(self) -> int:
        """The optimizer's updates so far, as a callback would see them."""
        return self.state.count if self._hidden is None else self._shown_count

    @contextlib.contextmanager
    def showing(self) -> Iterator[None]:
        """Take back the iterates that callbacks are shown. A callback may itself run a solve."""
        enclosing, self._hidden = self._hidden, None
        try:
            yield
        finally:
            self.hide()
            self._hidden = enclosing

    def show(self, y: Array, count: int) -> None:
        """Put an iterate in the Parameters, for callbacks to see."""
        space = self.spec.space
        if self._hidden is None:
            self._hidden = [ops.deepcopy(q) for q in space.parameters]
        space.write(space.tensors(y))
        self._shown_count = count

    def hide(self) -> None:
        if self._hidden is not None:
            self.spec.space.write(self._hidden)
            self._hidden = None

    def state_dict(self) -> dict[str, Any]:
        state = self.state
        return self.lifecycle.state_dict() | {
            "steps": self.steps,
            "seed": state.seed,
            "solves": state.solves,
            "count": state.count,
            "slots": {name: array.numpy() for name, array in state.slots.items()},
            "origin": None if state.origin is None else state.origin.numpy(),
            "optimizer": self.spec.optimizer.state_dict(),
        }

    def load(self, saved: dict[str, Any], epoch: int) -> None:
        self.lifecycle.load(saved, epoch)
        self.spec.optimizer.load_state_dict(saved["optimizer"])
        slots = {name: lazy.array(array) for name, array in saved["slots"].items()}
        origin = None if saved["origin"] is None else lazy.array(saved["origin"])
        self.state = InnerState(saved["seed"], saved["solves"], slots, saved["count"], origin)
        self.steps = saved["steps"]
