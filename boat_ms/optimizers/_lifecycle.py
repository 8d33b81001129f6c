"""The course of an optimizer's steps: their count, their events and their callbacks."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from mindspore import Tensor

from boat_ms.callbacks import CancelStep, Event, Phase
from boat_ms.callbacks._dispatch import Hooks
from boat_ms.callbacks._subscription import Host
from boat_ms.distributed._communicator import Communicator
from boat_ms.errors import BoatRuntimeError, BoatTypeError
from boat_ms.optimizers import _nonfinite as nonfinite


class Lifecycle:
    """Fires the callbacks of ``view``, an optimizer, and keeps the attributes that they read."""

    def __init__(
        self, view: Any, loss: Any, callbacks: Iterable[Any] | None, communicator: Communicator
    ) -> None:
        if not callable(loss):
            raise BoatTypeError(
                f"The {view.level} loss must be a function of (batch, hyper, model), not {loss!r}."
            )
        self.view, self.communicator = view, communicator
        host = Host(view.level, loss, communicator.size, communicator.first, communicator.pooled)
        self.hooks = Hooks(callbacks, view, host)
        #: The loss, which a callback may replace, and the one that the user gave.
        self.cost_fn: Callable[..., Any] = loss
        self.first_cost_fn = loss
        #: Whether a step has begun and not ended, and whether one of its calls is running.
        self.open = self.running = False
        self._phase = Phase(view.level)

    def emit(self, event: Event) -> None:
        self.hooks.emit(event, self._phase)

    @contextlib.contextmanager
    def stepping(self, batch: Any) -> Iterator[None]:
        """Begin a step, unless `backward` already has. One that fails does not count."""
        view = self.view
        if self.running:
            raise BoatRuntimeError(
                f"A callback began an {view.level} step within another. Steer the running one with "
                "`update_grads`, or step from a loop of your own."
            )
        before, was_open = view.step_count, self.open
        try:
            view.batch, self.running = batch, True
            with self.communicator.together("a step's end"):
                if not was_open:
                    view.step_count, view.metrics, view.grads, self.open = before + 1, {}, [], True
                    self.emit(Event.STEP_BEGIN)
                yield
        except CancelStep:
            self.open = False
        except BaseException:
            if self.open and not was_open:
                view.step_count, self.open = before, False
            raise
        finally:
            self.running = False

    def show(self, grads: list[Tensor]) -> None:
        """Tell the callbacks of the step's gradients."""
        self.emit(Event.BACKWARD_BEGIN)
        self.view.grads = grads
        self.emit(Event.BACKWARD_END)

    def steer(self, grads: list[Tensor]) -> tuple[Any, list[Tensor], bool]:
        """The next step's loss, the gradients to apply, and whether a callback changed one."""
        view = self.view
        view.grads = grads
        cost_fn, view.grads, changed = self.hooks.steer(
            cost_fn=self.cost_fn,
            cost=view.metrics.get(f"{view.level}_loss"),
            trainables=view.trainable_variables(),
            grads=grads,
        )
        if changed:
            what = f"{view.level} gradient from a callback"
            nonfinite.joint_norm(view.grads, view.parameter_names, what)
        return cost_fn, view.grads, changed

    def state_dict(self) -> dict[str, Any]:
        return {
            "step_count": self.view.step_count,
            "callbacks": self.hooks.state_dict(),
            "loss_replaced": self.cost_fn is not self.first_cost_fn,
        }

    def load(self, saved: dict[str, Any], epoch: int) -> None:
        self.hooks.load_state_dict(saved["callbacks"])
        self.view.step_count, self.view.epoch = saved["step_count"], epoch
