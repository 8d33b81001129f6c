"""What the inner and the outer optimizer have in common: callbacks and the manual controls."""

from __future__ import annotations

import abc
import contextlib
import itertools
from collections.abc import Callable, Iterable
from typing import Any

from mindspore import Parameter, Tensor, ops

from boat_ms._rules import DifferentiableOptimizer, NativeOptimizer
from boat_ms._support import checks
from boat_ms.callbacks import Callback, Event
from boat_ms.distributed._communicator import Communicator
from boat_ms.errors import BoatRuntimeError, BoatValueError
from boat_ms.optimizers import _interrupts as interrupts
from boat_ms.optimizers import _nonfinite as nonfinite
from boat_ms.optimizers._lifecycle import Lifecycle
from boat_ms.utils import op_utils

#: Writes what has been computed so far. It cannot fail.
Commit = Callable[[], None]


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


def every_parameter(level: Level) -> list[Parameter]:
    """The model's, frozen ones and statistics included, and then the optimizer's others."""
    held = level.model.get_parameters() if hasattr(level.model, "get_parameters") else ()
    return list({id(q): q for q in (*held, *level.trainable_variables())}.values())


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
        callbacks: Iterable[Any] | None,
        communicator: Communicator,
    ) -> None:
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
        #: A unique name for each of :meth:`trainable_variables`.
        self.parameter_names = unique_names(q.name for q in driver.parameters)
        self._driver = driver
        self._lifecycle = Lifecycle(self, loss, callbacks, communicator)
        require_trainable(self)

    @property
    def callbacks(self) -> tuple[Callback, ...]:
        """This level's callbacks."""
        return self._lifecycle.hooks.callbacks

    @property
    def callback_history(self) -> dict[str, list[Any]]:
        """What each callback's ``call`` has returned, by tag."""
        return self._lifecycle.hooks.history

    def trainable_variables(self) -> list[Parameter]:
        """The parameters that this level optimises: those that its MindSpore optimizer holds."""
        return list(self._driver.parameters)

    def zero_grad(self) -> None:
        """Clear the ``.grad`` of this level's parameters, giving up a step that they began."""
        for parameter in self._driver.parameters:
            parameter.grad = None
        if self._lifecycle.open and not self._lifecycle.running:
            self.step_count, self._lifecycle.open = self.step_count - 1, False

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
        grads, lifecycle = self._accumulated(), self._lifecycle
        with lifecycle.stepping(self.batch if lifecycle.open else None):
            self._finish(grads)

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

    def _with_grad(self) -> list[Parameter]:
        return [q for q in self._driver.parameters if getattr(q, "grad", None) is not None]

    def _finite_norm(self) -> float:
        held, what = self._with_grad(), f"{self.level} gradient"
        return nonfinite.joint_norm([q.grad for q in held], [q.name for q in held], what)

    def _backward(self, batch: Any) -> None:
        with self._lifecycle.stepping(batch), self._transaction():
            grads, commit = self._gradients()
            self._lifecycle.communicator.barrier(f"an {self.level} gradient")
            with interrupts.deferred():
                op_utils.update_tensor_grads(self._driver.parameters, grads)
                commit()

    def _backward_step(
        self, batch: Any, clip: Callable[[float], Any] | None = None, bound: float = 0
    ) -> None:
        """Commit the gradient's side effects with the update, so that a failure changes nothing."""
        checks.number("The bound to clip at", bound)
        parameters = self._driver.parameters
        before = [getattr(q, "grad", None) for q in parameters]
        self.zero_grad()
        try:
            with self._lifecycle.stepping(batch), self._transaction():
                grads, commit = self._gradients()
                op_utils.update_tensor_grads(parameters, grads)
                if clip is not None:
                    clip(bound)
                self._finish(self._accumulated(), commit, before.clear)
        except BaseException:
            for parameter, grad in zip(parameters, before, strict=False):
                parameter.grad = grad
            raise

    def _accumulated(self) -> list[Tensor]:
        self._finite_norm()
        held = [(q, getattr(q, "grad", None)) for q in self._driver.parameters]
        return [ops.zeros_like(q) if grad is None else grad for q, grad in held]

    def _finish(self, grads: list[Tensor], *commits: Commit, **known: Any) -> None:
        """Let callbacks steer, update the parameters, and end the open step."""
        lifecycle = self._lifecycle
        cost_fn, grads, changed = lifecycle.steer(grads)
        update = self._update(grads, **({} if changed else known))
        lifecycle.communicator.barrier(f"an {self.level} update")
        with interrupts.deferred():
            for commit in update, *commits:
                commit()
            lifecycle.cost_fn, lifecycle.open = cost_fn, False
        lifecycle.emit(Event.STEP_END)

    @abc.abstractmethod
    def _transaction(self) -> contextlib.AbstractContextManager[None]:
        """Undoes what inner callbacks changed, unless their solve is committed."""

    @abc.abstractmethod
    def _gradients(self) -> tuple[list[Tensor], Commit]:
        """The gradients on ``self.batch``, shown to the callbacks."""

    @abc.abstractmethod
    def _update(self, grads: list[Tensor]) -> Commit:
        """The update along these gradients. If it raises when it is made, it changes nothing."""


def require_trainable(level: Level) -> None:
    if not any(q.requires_grad for q in level.trainable_variables()):
        raise BoatValueError(
            f"No {level.level} parameter is trainable: all that the {level.level} optimizer "
            "holds are frozen. Unfreeze them with `op_utils.require_model_grad`."
        )
