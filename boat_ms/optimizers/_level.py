"""What the inner and the outer optimizer have in common: callbacks and the manual controls."""

from __future__ import annotations

import abc
import contextlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from mindspore import Parameter, Tensor, ops

from boat_ms import constraints
from boat_ms._engine.transforms.space import Space
from boat_ms._rules import DifferentiableOptimizer, NativeOptimizer
from boat_ms._support import checks
from boat_ms.callbacks import Callback, CancelStep, Event, Phase
from boat_ms.callbacks._dispatch import Hooks
from boat_ms.distributed._communicator import Communicator
from boat_ms.errors import BoatRuntimeError, BoatTypeError, BoatValueError, NonFiniteError
from boat_ms.utils import op_utils


def unique_names(names: Iterable[str]) -> list[str]:
    """The names, with a number added to each one that is in use."""
    used: set[str] = set()
    result = []
    for name in names:
        numbered = (f"{name}#{n}" for n in itertools.count(2))
        candidate = next(c for c in itertools.chain([name], numbered) if c not in used)
        used.add(candidate)
        result.append(candidate)
    return result


class Level(abc.ABC):
    """One level of a bilevel problem."""

    #: ``"inner"`` or ``"outer"``.
    level: str

    def __init__(
        self,
        model: Any,
        loss: Callable[..., Any],
        optimizer: Any,
        driver: DifferentiableOptimizer | NativeOptimizer,
        constrained: Any,
        callbacks: Iterable[Any] | None,
        team: Communicator,
    ) -> None:
        if not callable(loss):
            raise BoatTypeError(
                f"The {self.level} loss must be a function of (batch, hyper, model), not {loss!r}."
            )
        #: This level's Cell.
        self.model = model
        #: The stock MindSpore optimizer.
        self.optimizer = optimizer
        #: The current step, or between steps the last one, from 1 over the whole run.
        self.step_count = 0
        #: The current or last epoch of ``fit``, from 1.
        self.epoch = 1
        #: How many steps the running ``fit`` will take, if that is known.
        self.total_steps: int | None = None
        #: The figures of the current or last step.
        self.metrics: dict[str, float] = {}
        #: The data of the current step. A callback may replace it when the step begins.
        self.batch: Any = None
        #: The gradients of the current step, once they are known.
        self.grads: list[Tensor] = []
        self._cost_fn = self._first_cost_fn = loss
        self._driver = driver
        self._space = Space(driver.parameters)
        self._constraints = constraints._layout(constrained, self._space, self.level)
        #: A unique name for each of :meth:`trainable_variables`.
        self.parameter_names = unique_names(q.name for q in driver.parameters)
        self._phase = Phase(self.level)
        self._team = team
        self._hooks = Hooks(callbacks, self, first=team.first)
        #: Whether a step has begun and not ended, and whether one of its calls is running.
        self._open = self._running = False
        self._require_trainable()

    @property
    def callbacks(self) -> tuple[Callback, ...]:
        """This level's callbacks."""
        return self._hooks.callbacks

    @property
    def callback_history(self) -> dict[str, list[Any]]:
        """What each callback's ``call`` has returned, by tag."""
        return self._hooks.history

    def trainable_variables(self) -> list[Parameter]:
        """The parameters that this level optimises: those that its MindSpore optimizer holds."""
        return list(self._space.parameters)

    def zero_grad(self) -> None:
        """Clear the ``.grad`` of this level's parameters, giving up a step that they began."""
        for parameter in self._space.parameters:
            parameter.grad = None
        if self._open and not self._running:
            self.step_count, self._open = self.step_count - 1, False

    def clip_grad_value(self, max_value: float) -> None:
        """Clamp every entry of every ``.grad`` to ``[-max_value, max_value]``."""
        bound = checks.number("max_value", max_value)
        self._finite_norm()
        for parameter in self._with_grad():
            parameter.grad = ops.clamp(parameter.grad, -bound, bound)

    def clip_grad_norm(self, max_norm: float) -> float:
        """Scale all ``.grad`` to a joint norm of at most ``max_norm``. Return the old norm."""
        bound, norm = checks.number("max_norm", max_norm), self._finite_norm()
        if norm > bound:
            for parameter in self._with_grad():
                parameter.grad = parameter.grad * (bound / norm)
        return norm

    def apply_gradients(self) -> None:
        """Take one step along the accumulated ``.grad``, which stay as they are."""
        if not self._with_grad():
            raise BoatRuntimeError(
                f"No {self.level} parameter has a gradient to apply. Call `backward` first."
            )
        self._finite_norm()
        held = [getattr(q, "grad", None) for q in self._space.parameters]
        pairs = zip(self._space.parameters, held, strict=True)
        with self._stepping(self.batch if self._open else None):
            self._apply([ops.zeros_like(q) if grad is None else grad for q, grad in pairs])

    def get_lr(self, group: int = 0) -> float:
        """The learning rate that the next step will use."""
        return self._driver.get("lr", group)

    def set_lr(self, value: float) -> None:
        """Set the learning rate, from the next step on. It replaces a schedule."""
        self._set("lr", value, None)

    def set_momentum(self, value: float) -> None:
        """Set the momentum, which for Adam is beta1."""
        self._set("momentum", value, None)

    def set_weight_decay(self, value: float) -> None:
        """Set the weight decay."""
        self._set("weight_decay", value, None)

    def set_lr_group(self, group: int, value: float) -> None:
        """Set the learning rate of one parameter group."""
        self._set("lr", value, group)

    def set_momentum_group(self, group: int, value: float) -> None:
        """Set the momentum of one parameter group."""
        self._set("momentum", value, group)

    def set_weight_decay_group(self, group: int, value: float) -> None:
        """Set the weight decay of one parameter group."""
        self._set("weight_decay", value, group)

    def _set(self, name: str, value: float, group: int | None) -> None:
        self._driver.set(name, value, group)

    def _require_trainable(self) -> None:
        if not any(q.requires_grad for q in self._space.parameters):
            raise BoatValueError(
                f"No {self.level} parameter is trainable: all that the {self.level} optimizer "
                "holds are frozen. Unfreeze them with `op_utils.require_model_grad`."
            )

    def _every_parameter(self) -> list[Parameter]:
        """The model's, frozen ones and statistics included, and then the optimizer's others."""
        held = self.model.get_parameters() if hasattr(self.model, "get_parameters") else ()
        return list({id(q): q for q in (*held, *self._space.parameters)}.values())

    def _with_grad(self) -> list[Parameter]:
        return [q for q in self._space.parameters if getattr(q, "grad", None) is not None]

    def _finite_norm(self) -> float:
        held = self._with_grad()
        return self._require_finite([q.grad for q in held], [q.name for q in held], "gradient")

    def _require_finite(self, grads: Sequence[Tensor], names: Sequence[str], what: str) -> float:
        """The joint norm."""
        norms = []
        for grad, name in zip(grads, names, strict=True):
            # Scaled, so that a large finite gradient can still be clipped.
            top = float(ops.abs(grad).max()) if grad.size else 0.0
            norms.append(top * float(op_utils.l2_reg([grad / (top or 1.0)])) ** 0.5)
            if not math.isfinite(norms[-1]):
                raise NonFiniteError(
                    f"The {self.level} {what} of {name!r} is not finite. Nothing was changed."
                )
        return math.hypot(*norms)

    def _emit(self, *events: Event) -> None:
        for event in events:
            self._hooks.emit(event, self._phase)

    @contextlib.contextmanager
    def _stepping(self, batch: Any) -> Iterator[None]:
        """Begin a step, unless `backward` already has. One that fails does not count."""
        if self._running:
            raise BoatRuntimeError(
                f"A callback began an {self.level} step within another. Steer the running one with "
                "`update_grads`, or step from a loop of your own."
            )
        before, was_open = self.step_count, self._open
        try:
            self.batch, self._running = batch, True
            with self._team.together("a step's end"):
                if not was_open:
                    self.step_count, self.metrics, self.grads, self._open = before + 1, {}, [], True
                    self._emit(Event.STEP_BEGIN)
                yield
        except CancelStep:
            self._open = False
        except BaseException:
            if self._open and not was_open:
                self.step_count, self._open = before, False
            raise
        finally:
            self._running = False

    def _steer(self, grads: list[Tensor]) -> tuple[Any, list[Tensor], bool]:
        self.grads = grads
        cost_fn, self.grads, changed = self._hooks.steer(
            cost_fn=self._cost_fn,
            cost=self.metrics.get(f"{self.level}_loss"),
            trainables=self._space.parameters,
            grads=grads,
        )
        if changed:
            self._require_finite(self.grads, self.parameter_names, "gradient from a callback")
        return cost_fn, self.grads, changed

    def _backward_step(
        self, batches: Sequence[Any], clip: Callable[[float], Any] | None = None, bound: float = 0
    ) -> Any:
        checks.number("The bound to clip at", bound)  # before anything changes
        self.zero_grad()
        result = self.backward(*batches)
        if self._open:  # a callback may have cancelled the step
            if clip is not None:
                clip(bound)
            self.apply_gradients()
        return result

    backward: Callable[..., Any]

    @abc.abstractmethod
    def _apply(self, grads: list[Tensor]) -> None:
        """Let callbacks steer, update the parameters, and end the open step."""
