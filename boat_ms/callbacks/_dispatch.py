"""The dispatcher through which an optimizer runs its callbacks."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import mindspore as ms
import numpy as np
from mindspore import Tensor

from boat_ms.callbacks import _state
from boat_ms.callbacks._adapter import MindSporeCallback
from boat_ms.callbacks._base import Callback, FunctionCallback, subscribe
from boat_ms.callbacks._events import STEP_EVENTS, CancelEpoch, CancelFit, CancelStep, Event, Phase
from boat_ms.callbacks._protocol import OptimizerView
from boat_ms.callbacks._subscription import Host, Route, Subscription
from boat_ms.callbacks._values import to_numpy
from boat_ms.errors import BoatTypeError, BoatValueError

__all__ = ["Hooks", "as_callback"]

_T = TypeVar("_T")
_CANCELS = (CancelFit, CancelEpoch, CancelStep)  # widest first


def as_callback(item: Any) -> Callback:
    """Return ``item`` as a `Callback`, wrapping a function or a MindSpore callback."""
    if isinstance(item, Callback):
        return item
    if isinstance(item, ms.train.Callback):
        return MindSporeCallback(item)
    if isinstance(item, type):
        raise BoatTypeError(f"The callback {item.__name__} is a class. Pass {item.__name__}().")
    if callable(item):
        return FunctionCallback(item)
    raise BoatTypeError(
        f"{item!r} is no callback. Pass a Callback, a function or a mindspore.train.Callback."
    )


class Hooks:
    """The callbacks of one optimizer.

    Args:
        callbacks: Callbacks, plain functions or ``mindspore.train.Callback`` objects.
        optimizer: What they receive as ``optimizer``. Only its ``level`` is read here.
        host: What the built-in ones are told besides.

    Attributes:
        callbacks: The callbacks as listed, each wrapped as a `Callback`.
        history: The optimizer's ``callback_history``. Always the same dict.
    """

    def __init__(
        self, callbacks: Iterable[Any] | None, optimizer: OptimizerView, host: Host | None = None
    ) -> None:
        self._optimizer, self.host = optimizer, host or Host(optimizer.level)
        self._level = optimizer.level
        self.history: dict[str, list[Any]] = {}
        self._install(self._wrap(callbacks))

    def __bool__(self) -> bool:
        return bool(self.callbacks)

    @contextlib.contextmanager
    def extended(self, callbacks: Iterable[Any] | None) -> Iterator[None]:
        """Attach more callbacks for the length of a ``with`` block, such as one fit."""
        before = self.callbacks
        self._install(before + self._wrap(callbacks))
        try:
            yield
        finally:
            self._install(before)

    def may_fire(self, step: int) -> bool:
        """Return False if no step event and no steering could reach a callback on ``step``.

        Both follow ``steps_per_call``, but a callback with its own ``trigger`` may always fire.
        """
        return bool(self._in_steps) and any(each.may_fire(step) for each in self._in_steps)

    def may_intervene(self, step: int) -> bool:
        """Return False if no callback runs between the gradient and the update of ``step``."""
        return bool(self._before_update) and any(
            each.may_fire(step) for each in self._before_update
        )

    def may_read(self, metric: str) -> bool:
        """Return False if no callback could look at this metric, so it need not be computed."""
        return any(each.may_read(metric) for each in self._subscriptions)

    def emit(self, event: Event, phase: Phase) -> None:
        """Send an event.

        A cancel at ``STEP_END`` or ``EPOCH_END`` is raised after every callback has had the
        event, so that the last step is still logged and saved. ``FIT_END`` reaches every
        callback even after an error in one, and ignores cancels.
        """
        if not self._listeners or not (listeners := self._listeners.get((event, phase))):
            return
        if event is Event.FIT_END:
            with contextlib.ExitStack() as stack:
                for each in reversed(listeners):
                    stack.callback(self._end_fit, each, phase)
        elif event is Event.STEP_END or event is Event.EPOCH_END:
            _tell_all(listeners, lambda each: each.receive(event, phase, self._optimizer))
        else:
            for each in listeners:
                each.receive(event, phase, self._optimizer)

    def on_error(self, error: BaseException) -> None:
        """Show ``error`` to every callback, then raise the cancel of any that asked for one."""
        _tell_all(self._by_order, lambda each: each.on_error(error, self._optimizer))

    def steer(
        self, *, cost_fn: Any, cost: Any, trainables: Sequence[Any], grads: Sequence[Tensor]
    ) -> tuple[Any, list[Tensor], bool]:
        """Run the steering layer. The caller's list of gradients is left alone.

        Returns:
            The loss for the next step, the gradients to apply, and whether a callback
            replaced any gradient or wrote into one.
        """
        current = list(grads)
        if not self._steering:
            return cost_fn, current, False
        step = self._optimizer.step_count
        firing = [callback for callback, each in self._steering if each.may_fire(step)]
        if not firing:
            return cost_fn, current, False
        # ``grad *= 2`` keeps the Tensor's identity, so only the values can show it.
        values = [to_numpy(grad).tobytes() for grad in grads]
        for callback in firing:
            offered = list(current)
            answer = callback(
                optimizer=self._optimizer,
                cost_fn=cost_fn,
                cost=cost,
                trainables=list(trainables),
                grads=offered,
            )
            who = f"The {self._level} callback {callback.tag!r}"
            given = _checked_answer(who, answer)
            current = self._checked_grads(who, given.get("grads", offered), grads)
            cost_fn = given.get("cost_fn", cost_fn)
            if "callback_result" in given:
                self.history.setdefault(callback.tag, []).append(given["callback_result"])
        changed = any(
            new is not old or to_numpy(new).tobytes() != value
            for new, old, value in zip(current, grads, values, strict=True)
        )
        return cost_fn, current, changed

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of the callbacks' states and the history, fit for a checkpoint."""
        return _state.collect(self._level, self.callbacks, self.history)

    def check_state_dict(self, state: Mapping[str, Any]) -> None:
        """Raise ``CheckpointError`` if `load_state_dict` would, and change nothing."""
        _state.check(self._level, self.callbacks, state)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore `state_dict`, or raise ``CheckpointError`` and change nothing."""
        _state.restore(self._level, self.callbacks, self.history, state)
        self._open_history()

    def _wrap(self, callbacks: Any) -> tuple[Callback, ...]:
        if callbacks is None:
            return ()
        if not isinstance(callbacks, Iterable) or isinstance(callbacks, str):
            raise BoatTypeError(
                f"The {self._level} callbacks must be a list, not {callbacks!r}. "
                "Write callbacks=[...]."
            )
        return tuple(map(as_callback, callbacks))

    def _install(self, callbacks: tuple[Callback, ...]) -> None:
        tags = [callback.tag for callback in callbacks]
        for callback in callbacks:
            if tags.count(callback.tag) > 1:
                raise BoatValueError(
                    f"Two {self._level} callbacks have the tag {callback.tag!r}. Give one its "
                    "own with tag=..., or for a function with FunctionCallback(function, tag=...)."
                )
        subscriptions = [subscribe(callback, self.host) for callback in callbacks]
        running = [
            (callback, each)
            for callback, each in zip(callbacks, subscriptions, strict=True)
            if self.host.first_worker or not callback.first_worker_only
        ]
        by_order = sorted(running, key=lambda pair: pair[0].order)
        listeners: dict[Route, list[Subscription]] = {}
        for _, each in by_order:
            for route in each.routes:
                listeners.setdefault(route, []).append(each)
        phase = Phase(self._level)
        in_step = {(event, phase) for event in STEP_EVENTS}
        backward = {(Event.BACKWARD_BEGIN, phase), (Event.BACKWARD_END, phase)}
        self.callbacks, self._subscriptions, self._listeners = callbacks, subscriptions, listeners
        self._by_order = [callback for callback, _ in by_order]
        self._steering = [(callback, each) for callback, each in running if each.steers]
        # Silent ones too, as all workers must pause on the same steps.
        self._in_steps = [each for each in subscriptions if each.steers or each.routes & in_step]
        self._before_update = [each for _, each in running if each.steers or each.routes & backward]
        self._open_history()

    def _open_history(self) -> None:
        for callback, _ in self._steering:
            self.history.setdefault(callback.tag, [])

    def _end_fit(self, listener: Subscription, phase: Phase) -> None:
        with contextlib.suppress(*_CANCELS):
            listener.receive(Event.FIT_END, phase, self._optimizer)

    def _checked_grads(self, who: str, given: Any, originals: Sequence[Tensor]) -> list[Tensor]:
        remedy = "Give a list with one Tensor for each of `grads`, of the same shape."
        if not isinstance(given, list | tuple):
            raise BoatTypeError(f"{who} gave a {type(given).__name__} as gradients. {remedy}")
        if len(given) != len(originals):
            raise BoatValueError(
                f"{who} gave {len(given)} gradients for {len(originals)} parameters. {remedy}"
            )
        checked = []
        for index, (new, old) in enumerate(zip(given, originals, strict=True)):
            if new is not old:
                what = f"as the gradient of {self._optimizer.parameter_names[index]!r}"
                if not isinstance(new, Tensor | np.ndarray | np.floating):
                    raise BoatTypeError(f"{who} gave a {type(new).__name__} {what}. {remedy}")
                if tuple(new.shape) != tuple(old.shape):
                    raise BoatValueError(
                        f"{who} gave shape {new.shape} {what}, which has {old.shape}. {remedy}"
                    )
                if not isinstance(new, Tensor):
                    new = Tensor(np.array(new), old.dtype)
                elif new.dtype != old.dtype:
                    new = new.astype(old.dtype)
            checked.append(new)
        return checked


def _checked_answer(who: str, given: Any) -> Mapping[str, Any]:
    if given is None:
        return {}
    if not isinstance(given, Mapping) or set(given) - {"callback_result", "cost_fn", "grads"}:
        raise BoatTypeError(
            f"{who} returned {given!r} from __call__. Override `call` to record a result."
        )
    if "cost_fn" in given and not callable(given["cost_fn"]):
        raise BoatTypeError(
            f"{who} gave a {type(given['cost_fn']).__name__} as the loss. update_cost_fn "
            "returns a function of (batch, hyper, model), or None."
        )
    return given


def _tell_all(callbacks: Sequence[_T], tell: Callable[[_T], None]) -> None:
    """Tell every callback, then raise the widest cancel that any of them raised."""
    cancels: list[Exception] = []
    for callback in callbacks:
        try:
            tell(callback)
        except _CANCELS as cancel:
            cancels.append(cancel)
    for kind in _CANCELS:
        for raised in cancels:
            if isinstance(raised, kind):
                raise raised
