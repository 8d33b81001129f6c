"""The inner optimizer."""

from __future__ import annotations

import contextlib
import functools
import math
import secrets
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import mindspore as ms
from mindspore import Tensor

from boat_ms._bilevel.spec import LevelSpec
from boat_ms._engine.frontend.batch import FlatBatch, take_apart
from boat_ms._engine.transforms.space import Space
from boat_ms._rules import DifferentiableOptimizer
from boat_ms._support import checks
from boat_ms.callbacks import Event
from boat_ms.constraints import projections
from boat_ms.distributed import DataParallel
from boat_ms.distributed._communicator import communicator_for
from boat_ms.errors import BoatTypeError, BoatValueError
from boat_ms.optimizers import _alone as alone
from boat_ms.optimizers import _interrupts as interrupts
from boat_ms.optimizers import _modes as modes
from boat_ms.optimizers import _solvers as solvers
from boat_ms.optimizers._data import drawing
from boat_ms.optimizers._inner_level import InnerLevel
from boat_ms.optimizers._level import Commit, Level, every_parameter
from boat_ms.optimizers._runner import Runner
from boat_ms.tasks import Tasks


class InnerOptimizer(Level):
    """The inner level: it minimises ``loss`` over the parameters that ``optimizer`` holds.

    The optimizer is mirrored by a differentiable rule that gives the same iterates. The mirror
    starts from the stock optimizer's state and then keeps its own.

    Args:
        model: The inner Cell, which the losses get as their third argument.
        loss: ``loss(batch, hyper, model)``, in ordinary Python, giving one number.
        optimizer: SGD, Momentum, Adam, AdamW, RMSProp or Adagrad, from ``nn`` or
            ``experimental.optim``. For the implicit methods it may be a :class:`Solver` or
            :class:`LBFGS`, whose whole solve counts as one step.
        steps: Inner steps for each outer step.
        warm_start: Keep the parameters and the optimizer's state between outer steps. If False,
            every solve starts from the values that the first one started from. A parameter that
            the outer optimizer holds too is an initialisation: each solve starts from it with a
            fresh optimizer state, and never overwrites it.
        keep_optimizer_state: If False, a warm start keeps only the parameters, and momentum and
            schedules start again in each solve.
        callbacks: Callbacks for the inner steps.
        learning_rate: A learned rate in place of the optimizer's: an outer Parameter, or a function
            of ``hyper``. It gives one number, or a list with a Tensor for each inner parameter,
            which broadcasts to it.
        transform: ``transform(grads, hyper, step)`` changes the list of gradients before each
            update, and is differentiated. ``step`` is an integer Tensor, from 0 in each solve.
        prox: A proximal map that follows each step of plain SGD: :class:`L1`, :class:`GroupLasso`,
            or ``prox(parameters, hyper, rate)``, which gives a Tensor for each parameter.
        constraints: A :class:`Box`, :class:`Positive` or :class:`Simplex` for all parameters, or a
            dict from Parameter to one. Each step ends with a projection, which is differentiated.
        micro_batch: Take both losses, and all their derivatives, on at most this many samples at a
            time, which bounds the memory. Each must be a mean over its samples, which is checked.
        batch_norm: ``"running"``: each layer follows its own mode, and in training mode its running
            statistics move once for each real inner step (never under ``Tasks`` or in ``adapt``).
            ``"batch"``: always the batch's statistics. ``"frozen"``: always the stored ones.
            The last two move nothing.
        mode: ``"compiled"``, or ``"eager"`` for MindSpore's eager first derivatives with
            finite-difference second ones. That is slow and less exact, but runs any loss.
        check: Run the self-check on each compiled loss.
        seed: Seeds dropout and other random draws in the losses. By default it comes from
            ``mindspore.set_seed`` if that was called.
        parallel: A :class:`~boat_ms.distributed.DataParallel`, to share the work of both levels
            among the workers of ``msrun``.

    Example:
        >>> import numpy as np
        >>> from mindspore import nn, ops
        >>> import boat_ms as boat
        >>> model = nn.Dense(1, 1)
        >>> def loss(batch, hyper, model):
        ...     return ops.mse_loss(model(batch[0]), batch[1])
        >>> optimizer = nn.SGD(model.trainable_params(), 0.3)
        >>> inner = boat.InnerOptimizer(model, loss, optimizer, steps=40)
        >>> data = np.array([[-1.0], [1.0]])
        >>> inner.adapt((data, 3 * data)) < 1e-6
        True
    """

    level = "inner"

    def __init__(
        self,
        model: Any,
        loss: Callable[..., Any],
        optimizer: Any,
        *,
        steps: int = 10,
        warm_start: bool = True,
        keep_optimizer_state: bool = True,
        callbacks: Iterable[Any] | None = None,
        learning_rate: Any = None,
        transform: Callable[..., Any] | None = None,
        prox: Callable[..., Any] | None = None,
        constraints: Any = None,
        micro_batch: int | None = None,
        batch_norm: str = "running",
        mode: str = "compiled",
        check: bool = True,
        seed: int | None = None,
        parallel: DataParallel | None = None,
    ) -> None:
        seed = ms.get_seed() if seed is None else checks.count("seed", seed)
        communicator = communicator_for(parallel)
        seed = communicator.gather("the seed", secrets.randbits(63) if seed is None else seed)[0]
        solver = optimizer if isinstance(optimizer, solvers.Solver) else None
        rule = DifferentiableOptimizer(optimizer if solver is None else solvers.stand_in(solver))
        super().__init__(model, loss, optimizer, rule, callbacks, communicator)
        space = Space(rule.parameters)
        spec = LevelSpec(
            model=model,
            space=space,
            optimizer=rule,
            solver=solver,
            projections=projections(constraints, space, self.level),
            warm_start=warm_start,
            keep_optimizer_state=keep_optimizer_state,
            learning_rate=learning_rate,
            transform=transform,
            prox=prox,
            micro_batch=micro_batch,
            batch_norm=batch_norm,
            mode=mode,
            check=check,
        )
        if solver is not None:
            solvers.require_suitable(spec, self._lifecycle)
        self._core = InnerLevel(spec, seed, self._lifecycle)
        self._runner = Runner()
        self.steps = steps
        communicator.align(every_parameter(self))

    @property
    def steps(self) -> int:
        """Inner steps for each outer step. It may be changed between steps."""
        return self._core.steps

    @steps.setter
    def steps(self, value: int) -> None:
        self._core.steps = checks.count("The inner steps", value)

    @property
    def warm_start(self) -> bool:
        """Whether each solve goes on from the last."""
        return bool(self._core.spec.warm_start)

    @property
    def batch_norm(self) -> str:
        """Which statistics BatchNorm uses in the losses."""
        return self._core.spec.batch_norm

    def adapt(self, batch: Any, *, steps: int | None = None) -> float:
        """Solve the inner problem on this batch and write the result into the model.

        No trajectory is kept, and BatchNorm's running statistics stay as they are. This overwrites
        an initialisation too: to leave the model untouched, use :meth:`adapted`.

        Args:
            batch: The batch for every step.
            steps: By default, the optimizer's.

        Returns:
            The inner loss at the end.

        Raises:
            NonFiniteError: The solve met a NaN or an infinity. Nothing changes.
        """
        core = self._core
        with core.transaction():
            with self._lifecycle.communicator.together("the end of `adapt`"):
                loss, solved = alone.solve(core, self._runner, self._own(batch), steps, commit=True)
            with interrupts.deferred():
                core.commit(core.link, solved, initialisation=True)
        return loss

    @contextlib.contextmanager
    def adapted(
        self, batch: Any, *, steps: int | None = None, later_batches: Iterable[Any] | None = None
    ) -> Iterator[Any]:
        """Give the model adapted to this batch for the length of a ``with`` block.

        Within it BatchNorm follows ``batch_norm``, as in the losses. Afterwards the parameters, the
        statistics, the modes and the optimizer are as they were. No callback fires. With
        ``later_batches``, each step after the first takes the next of those.
        """
        parts, later = _one_task(batch), drawing(later_batches)
        solved = alone.solve(self._core, self._runner, parts, steps, commit=False, later=later)[1]
        every = self.model.get_parameters() if hasattr(self.model, "get_parameters") else ()
        # Predicting in training mode would move the running statistics.
        rest = Space([q for q in every if not q.requires_grad and q.dtype == ms.float32])
        own_statistics = {"batch": True, "frozen": False, "running": None}[self.batch_norm]
        with (
            self._core.spec.space.holding([array.tensor() for array in solved.parameters]),
            rest.holding(rest.parameters),
            modes.switched(self.model, statistics=own_statistics, others=None),
        ):
            yield self.model

    def backward(self, batch: Any) -> float:
        """Add the inner loss's gradient on this batch to each ``.grad``, and return the loss."""
        self._backward(batch)
        return self._loss()

    def backward_step(self, batch: Any) -> float:
        """``zero_grad``, ``backward`` and ``apply_gradients``, all or nothing."""
        self._backward_step(batch)
        return self._loss()

    def backward_step_clip(self, batch: Any, max_value: float) -> float:
        """``backward_step`` with ``clip_grad_value`` before the update."""
        self._backward_step(batch, self.clip_grad_value, max_value)
        return self._loss()

    def backward_step_clip_norm(self, batch: Any, max_norm: float) -> float:
        """``backward_step`` with ``clip_grad_norm`` before the update."""
        self._backward_step(batch, self.clip_grad_norm, max_norm)
        return self._loss()

    def get_lr(self, group: int = 0) -> float:
        """The learning rate that the next step will use; for a learned one, its mean."""
        core = self._core
        if core.link.rate is None:
            return core.spec.optimizer.get("lr", group, step=core.count)
        return float(core.link.rate.call(None, core.link.hyper, self.model).mean())

    def _set(self, name: str, value: float, group: int | None) -> None:
        if self._core.spec.solver is not None:
            raise BoatValueError(f"{type(self.optimizer).__name__} has no {name} to set.")
        if name == "lr" and self._core.link.rate is not None:
            raise BoatValueError(
                "The inner learning rate is learned, so it cannot be set. Change the outer "
                "parameter that gives it."
            )
        super()._set(name, value, group)

    def _loss(self) -> float:
        """NaN if a callback cancelled the step before the loss."""
        return self.metrics.get("inner_loss", math.nan)

    def _own(self, batch: Any) -> FlatBatch:
        """This worker's part of the batch."""
        portion = self._lifecycle.communicator.begin([batch], self._driver.parameters, False)
        return _one_task(portion.batches[0])

    def _transaction(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def _gradients(self) -> tuple[list[Tensor], Commit]:
        core = self._core
        self._lifecycle.emit(Event.LOSS_BEGIN)
        self.metrics["inner_loss"], grads, statistics = alone.gradient(core, self._own(self.batch))
        self._lifecycle.show(grads)
        return grads, lambda: core.write(statistics, core.state)

    def _update(self, grads: list[Tensor]) -> Commit:
        return functools.partial(self._core.write, *alone.update(self._core, grads))


def _one_task(batch: Any) -> FlatBatch:
    if isinstance(batch, Tasks):
        raise BoatTypeError(
            "The inner optimizer adapts to one task at a time. Loop over the Tasks, or use "
            "`outer.evaluate`."
        )
    return take_apart(batch)
