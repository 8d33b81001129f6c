"""The base class of callbacks, with its steering layer and its event layer."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeVar

from mindspore import Tensor

from boat_ms.callbacks._arguments import check_callable, check_count
from boat_ms.callbacks._events import STEP_EVENTS, Event, Phase
from boat_ms.callbacks._protocol import OptimizerView
from boat_ms.callbacks._subscription import Host, Route, Subscription
from boat_ms.errors import BoatTypeError, BoatValueError

__all__ = ["TRAINING", "Callback", "FunctionCallback", "handles", "subscribe"]

TRAINING = (Phase.INNER, Phase.OUTER)

_Handler = TypeVar("_Handler", bound=Callable[..., None])
_MARK = "_handled"
_STEERING_METHODS = ("__call__", "call", "update_cost_fn", "update_grads", "update_optimizer")
_STEERING_ARGUMENTS = ("optimizer", "cost_fn", "cost", "trainables", "grads")


def handles(
    *events: Event, phase: Phase | Collection[Phase] | None = None
) -> Callable[[_Handler], _Handler]:
    """Declare a method of a `Callback` as the handler of some events.

    The method takes ``(event, phase, optimizer)``, as `Callback.on` does.

    Args:
        *events: The events to handle.
        phase: The phase or phases in which to handle them. All, by default.

    Example:
        >>> from boat_ms.callbacks import Callback, Event, Phase, handles
        >>> class Report(Callback):
        ...     @handles(Event.EPOCH_END, phase=Phase.VALIDATION)
        ...     def report(self, event, phase, optimizer):
        ...         print(optimizer.metrics["validation_loss"])
    """
    if not events or not all(isinstance(event, Event) for event in events):
        raise BoatTypeError(
            f"handles takes one or more events, not {events!r}. "
            "Write, for example, @handles(Event.STEP_END, phase=Phase.OUTER)."
        )
    chosen = tuple(Phase) if phase is None else phase
    phases = tuple(chosen) if isinstance(chosen, Collection) else (chosen,)
    if not all(isinstance(each, Phase) for each in phases):
        raise BoatTypeError(f"handles: phase must be a Phase such as Phase.OUTER, not {phase!r}.")
    routes = frozenset((event, each) for event in events for each in phases)

    def declare(method: _Handler) -> _Handler:
        vars(method)[_MARK] = routes | vars(method).get(_MARK, frozenset())
        return method

    return declare


class Callback:
    """Watches or steers either level. Override what you need of its two layers.

    **Steering** runs between the gradient and the update, on steps that are a multiple of
    ``steps_per_call`` or for which `trigger` is true: `call`, then `update_cost_fn`,
    `update_grads` and `update_optimizer`. They take the keyword arguments ``optimizer``,
    ``cost_fn``, ``cost``, ``trainables``, ``grads`` and, after `call`, ``callback_result``.
    Name the ones you need and end with ``**kwargs``.

    **Events** go to the methods declared with `handles`, and then to `on`. The events of an
    inner or outer step are sent only if its number is a multiple of ``steps_per_call``;
    `trigger` has no say, as it needs the gradient. Fit, epoch and validation events are
    always sent. A handler may raise `CancelStep`, `CancelEpoch` or `CancelFit`.

    The compiled inner loop pauses only on steps where a callback may fire. With `trigger`
    overridden, that is every step.

    Args:
        tag: The key in ``callback_history`` and in checkpoints. The class name, by default.
        steps_per_call: Fire on every so many steps.

    Attributes:
        events: The events that `on` receives. ``None`` means all.
        order: Callbacks receive an event by rising ``order``, then as they were listed.
            Steering always goes as listed.
        levels: The levels that this callback may be attached to.
        first_worker_only: Whether, of several workers, only the first runs it.

    Example:
        >>> from boat_ms.callbacks import Callback
        >>> class Clip(Callback):
        ...     def call(self, cost, **kwargs):
        ...         return {"cost": float(cost)}
        ...
        ...     def update_grads(self, grads, **kwargs):
        ...         return [grad.clip(-1.0, 1.0) for grad in grads]
        >>> Clip(steps_per_call=10).tag
        'Clip'
    """

    # Class-level defaults keep a subclass working that never calls ``super().__init__``.
    tag: str = "Callback"
    steps_per_call: int = 1
    events: Collection[Event] | None = None
    order: int = 0
    levels: Collection[str] = ("inner", "outer")
    first_worker_only: bool = False
    _handlers: Mapping[Route, Sequence[str]] = {}

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "tag" not in vars(cls):
            cls.tag = cls.__name__
        # By name, so that an override without the decorator keeps its parent's events.
        declared = {
            name: vars(member)[_MARK]
            for base in reversed(cls.__mro__)
            for name, member in vars(base).items()
            if inspect.isfunction(member) and _MARK in vars(member)
        }
        handlers: dict[Route, list[str]] = {}
        for name, routes in declared.items():
            for route in routes:
                handlers.setdefault(route, []).append(name)
        cls._handlers = handlers

    def __init__(self, tag: str | None = None, steps_per_call: int = 1) -> None:
        if tag is not None:
            if not isinstance(tag, str) or not tag:
                raise BoatTypeError(
                    f"{type(self).__name__}: tag must be a non-empty string, not {tag!r}."
                )
            self.tag = tag
        self.steps_per_call = check_count(self, "steps_per_call", steps_per_call)

    def __call__(self, **kwargs: Any) -> dict[str, Any]:
        """Steer one step, if it is this callback's turn.

        Returns:
            Those of ``callback_result``, ``cost_fn`` and ``grads`` that the callback gave.
        """
        if not (self._due(self.get_opt_step(kwargs["optimizer"])) or self.trigger(**kwargs)):
            return {}
        result = self.call(**kwargs)
        given = {} if result is None else {"callback_result": result}
        kwargs["callback_result"] = result
        if (cost_fn := self.update_cost_fn(**kwargs)) is not None:
            given["cost_fn"] = kwargs["cost_fn"] = cost_fn
        if (grads := self.update_grads(**kwargs)) is not None:
            given["grads"] = kwargs["grads"] = grads
        self.update_optimizer(**kwargs)
        return given

    def get_opt_step(self, optimizer: OptimizerView, **kwargs: Any) -> int:
        """Return the level's step number, counted from 1 over the whole run."""
        return optimizer.step_count

    def trigger(self, **kwargs: Any) -> bool:
        """Return whether to steer on a step that is no multiple of ``steps_per_call``."""
        return False

    def call(self, **kwargs: Any) -> Any:
        """Look at the step. A result other than ``None`` joins ``callback_history[tag]``."""
        return None

    def update_cost_fn(self, **kwargs: Any) -> Callable[..., Tensor] | None:
        """Return the loss to use from the next step on, or ``None`` to keep it."""
        return None

    def update_grads(self, **kwargs: Any) -> Sequence[Tensor] | None:
        """Return the gradients for later callbacks and the update, or ``None`` to keep them."""
        return None

    def update_optimizer(self, **kwargs: Any) -> None:
        """Change the optimizer, for example with ``optimizer.set_lr``."""

    def on(self, event: Event, phase: Phase, optimizer: OptimizerView) -> None:
        """Receive each event that ``events`` lists. Does nothing by default."""

    def on_error(self, error: BaseException, optimizer: OptimizerView) -> None:
        """See an error before it leaves ``fit``. Raise `CancelFit` to stop cleanly instead."""

    def handled_events(self) -> frozenset[Event]:
        """Return the events that this callback handles, in any phase."""
        return frozenset(event for event, _ in self._routes())

    def state_dict(self) -> dict[str, Any]:
        """Return what a resumed run needs, as JSON-ready values and NumPy arrays."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what `state_dict` returned."""

    def _subscribe(self, host: Host) -> Subscription:
        """Called each time it is attached. Built-in callbacks narrow the answer."""
        if host.level not in self.levels:
            raise BoatValueError(
                f"The callback {self.tag!r} does not work on the {host.level} level. "
                f"Attach it to the {' or '.join(self.levels)} optimizer."
            )
        unscheduled = any(map(self._overrides, ("__call__", "trigger", "get_opt_step")))
        return Subscription(
            self._routes(),
            steers=any(map(self._overrides, (*_STEERING_METHODS, "trigger"))),
            receive=self._receive,
            may_fire=(lambda step: True) if unscheduled else self._due,
        )

    def _overrides(self, name: str) -> bool:
        return getattr(getattr(self, name), "__func__", None) is not getattr(Callback, name)

    def _due(self, step: int) -> bool:
        return step % self.steps_per_call == 0

    def _routes(self) -> frozenset[Route]:
        routes = frozenset(self._handlers)
        events = tuple(Event) if self.events is None else self.events
        if not isinstance(events, Collection) or not all(isinstance(e, Event) for e in events):
            raise BoatTypeError(
                f"{self.tag}: events must be a list such as [Event.STEP_END], not {events!r}."
            )
        if self._overrides("on"):
            routes |= {(event, phase) for event in events for phase in Phase}
        return routes

    def _receive(self, event: Event, phase: Phase, optimizer: OptimizerView) -> None:
        in_training_step = event in STEP_EVENTS and phase is not Phase.VALIDATION
        if in_training_step and not self._due(self.get_opt_step(optimizer)):
            return
        for name in self._handlers.get((event, phase), ()):
            getattr(self, name)(event, phase, optimizer)
        if self.events is None or event in self.events:
            self.on(event, phase, optimizer)


def subscribe(callback: Callback, host: Host) -> Subscription:
    """Attach a callback. A function, so that the class that users extend gains no public name."""
    return callback._subscribe(host)  # noqa: SLF001


class FunctionCallback(Callback):
    """A plain function as a callback's `call`.

    A function in ``callbacks`` is wrapped like this by itself. Wrap it yourself to choose
    the tag or ``steps_per_call``.

    Args:
        function: Takes any of ``optimizer``, ``cost_fn``, ``cost``, ``trainables`` and
            ``grads``, by name.
        tag: The function's name, by default.
        steps_per_call: Fire on every so many steps.

    Example:
        >>> from boat_ms.callbacks import FunctionCallback
        >>> callback = FunctionCallback(lambda cost: float(cost), tag="cost", steps_per_call=10)
    """

    def __init__(
        self, function: Callable[..., Any], *, tag: str | None = None, steps_per_call: int = 1
    ) -> None:
        check_callable(self, "function", function)
        name = getattr(function, "__name__", type(function).__name__)
        super().__init__(name if tag is None else tag, steps_per_call)
        self.function = function
        signature = inspect.signature(function)
        takes_all = any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values())
        self._wanted = [n for n in _STEERING_ARGUMENTS if takes_all or n in signature.parameters]
        try:
            signature.bind(**dict.fromkeys(self._wanted))
        except TypeError as error:
            raise BoatTypeError(
                f"The callback {name}{signature} cannot be called: {error}. Name its "
                f"arguments from {', '.join(_STEERING_ARGUMENTS)}, or take **kwargs."
            ) from None

    def call(self, **kwargs: Any) -> Any:
        """Call the function with the arguments that it names."""
        return self.function(**{name: kwargs[name] for name in self._wanted})
