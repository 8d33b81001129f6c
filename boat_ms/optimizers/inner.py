"""The inner optimizer."""

from __future__ import annotations

import contextlib
import math
import secrets
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import mindspore as ms
from mindspore import Tensor, ops

from boat_ms._bilevel.loss import Loss
from boat_ms._engine.frontend.batch import FlatBatch, Stack, take_apart
from boat_ms._engine.transforms import lazy
from boat_ms._engine.transforms.lazy import Array
from boat_ms._engine.transforms.space import Space
from boat_ms._rules import DifferentiableOptimizer
from boat_ms._support import checks
from boat_ms.callbacks import Event
from boat_ms.distributed import DataParallel
from boat_ms.distributed._communicator import ALONE, communicator_for
from boat_ms.errors import BoatTypeError, BoatValueError
from boat_ms.methods._dynamics import Iterate
from boat_ms.optimizers import _interrupts as interrupts
from boat_ms.optimizers import _modes as modes
from boat_ms.optimizers import _nonfinite as nonfinite
from boat_ms.optimizers._level import Level
from boat_ms.optimizers._rates import rate_function
from boat_ms.optimizers._solve import Kept, Solve
from boat_ms.tasks import Tasks
from boat_ms.utils import op_utils


class InnerOptimizer(Level):
    """The inner level: it minimises ``loss`` over the parameters that ``optimizer`` holds.

    The optimizer is mirrored by a differentiable rule that gives the same iterates. The mirror
    starts from the stock optimizer's state and then keeps its own.

    Args:
        model: The inner Cell, which the losses get as their third argument.
        loss: ``loss(batch, hyper, model)``, in ordinary Python, giving one number.
        optimizer: SGD, Momentum, Adam, AdamW, RMSProp or Adagrad, from ``nn`` or
            ``experimental.optim``.
        steps: Inner steps for each outer step.
        warm_start: Keep the parameters and the optimizer's state between outer steps. If False,
            every solve starts from the values that the first one started from. A parameter that
            the outer optimizer holds too is an initialisation: each solve starts from it with a
            fresh optimizer state, and never overwrites it.
        callbacks: Callbacks for the inner steps.
        learning_rate: A learned rate in place of the optimizer's: an outer Parameter, or a function
            of ``hyper``. It gives one number, or a list with a Tensor for each inner parameter,
            which broadcasts to it.
        constraints: A :class:`Box`, :class:`Positive` or :class:`Simplex` for all parameters, or a
            dict from Parameter to one. Each step ends with a projection, which is differentiated.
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
        callbacks: Iterable[Any] | None = None,
        learning_rate: Any = None,
        constraints: Any = None,
        batch_norm: str = "running",
        mode: str = "compiled",
        check: bool = True,
        seed: int | None = None,
        parallel: DataParallel | None = None,
    ) -> None:
        self.steps = steps
        self._warm_start = checks.choice("warm_start", warm_start, True, False)
        self._batch_norm = checks.choice("batch_norm", batch_norm, "running", "batch", "frozen")
        self._mode = checks.choice("mode", mode, "compiled", "eager")
        self._check = checks.choice("check", check, True, False)
        seed = ms.get_seed() if seed is None else checks.count("seed", seed)
        team = communicator_for(parallel)
        self._seed: int = team.gather("the seed", secrets.randbits(63) if seed is None else seed)[0]
        self._mirror = DifferentiableOptimizer(optimizer)
        super().__init__(model, loss, optimizer, self._mirror, constraints, callbacks, team)
        team.align(self._every_parameter())
        self._given_rate = learning_rate
        #: How many solves have been kept. It makes each one's dropout masks new.
        self._solves = 0
        #: The optimizer's state, and without a warm start the first values of the parameters.
        self._slots: dict[str, Array] = {}
        self._first_slots: dict[str, Array] = {}
        self._count = self._mirror.start
        self._origin: Array | None = None
        #: While callbacks see an iterate: the Parameters' own values, and the iterate's count.
        self._shown: list[Tensor] | None = None
        self._shown_count = 0
        self._attach(None, Space([]))

    @property
    def steps(self) -> int:
        """Inner steps for each outer step. It may be changed between steps."""
        return self._steps

    @steps.setter
    def steps(self, value: int) -> None:
        self._steps = checks.count("The inner steps", value)

    @property
    def warm_start(self) -> bool:
        """Whether each solve goes on from the last."""
        return bool(self._warm_start)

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
        with self._attempt():
            with self._team.together("the end of `adapt`"):
                loss, kept = self._adapt(self._own(batch), steps, counted=True)
            with interrupts.deferred():
                self._commit(kept, initialisation=True)
        return loss

    @contextlib.contextmanager
    def adapted(self, batch: Any, *, steps: int | None = None) -> Iterator[Any]:
        """Give the model adapted to this batch for the length of a ``with`` block.

        Within it BatchNorm follows ``batch_norm``, as in the losses. Afterwards the parameters, the
        statistics, the modes and the optimizer are as they were. No callback fires.
        """
        kept = self._adapt(batch, steps, counted=False)[1]
        every = self.model.get_parameters() if hasattr(self.model, "get_parameters") else ()
        # Predicting in training mode would move the running statistics.
        rest = Space([q for q in every if not q.requires_grad and q.dtype == ms.float32])
        own_statistics = {"batch": True, "frozen": False, "running": None}[self._batch_norm]
        with (
            self._space.holding(kept.parameters),
            rest.holding(rest.parameters),
            modes.switched(self.model, statistics=own_statistics, others=None),
        ):
            yield self.model

    def backward(self, batch: Any) -> float:
        """Add the inner loss's gradient on this batch to each ``.grad``, and return the loss."""
        with self._stepping(batch):
            self._emit(Event.LOSS_BEGIN)
            with self._session():
                parts = self._one_task(self._own(self.batch))
                solve, y = self._solve(parts, real=False, team=self._team), self._space.read()
                loss = solve.f.value(solve.x, y)
                grads = self._space.split(solve.f.grad_y(solve.x, y))
                statistics = solve.f.statistics(solve.x, y, {})
            tensors = [grad.tensor() for grad in grads]
            if not math.isfinite(float(loss)):
                raise nonfinite.error("the inner loss", nonfinite.SINGULARITY)
            self._require_finite(tensors, self.parameter_names, "gradient")
            self.metrics["inner_loss"] = float(loss)
            self._emit(Event.BACKWARD_BEGIN)
            self.grads = tensors
            self._emit(Event.BACKWARD_END)
            self._team.barrier("an inner gradient")
            op_utils.update_tensor_grads(self._space.parameters, tensors)
            for parameter, value in statistics.values():
                ops.assign(parameter, value.tensor())
            self._solves += 1
            return float(loss)
        return math.nan  # a callback cancelled the step

    def backward_step(self, batch: Any) -> float:
        """``zero_grad``, ``backward`` and ``apply_gradients``."""
        return float(self._backward_step([batch]))

    def backward_step_clip(self, batch: Any, max_value: float) -> float:
        """``backward_step`` with ``clip_grad_value`` before the update."""
        return float(self._backward_step([batch], self.clip_grad_value, max_value))

    def backward_step_clip_norm(self, batch: Any, max_norm: float) -> float:
        """``backward_step`` with ``clip_grad_norm`` before the update."""
        return float(self._backward_step([batch], self.clip_grad_norm, max_norm))

    def get_lr(self, group: int = 0) -> float:
        """The learning rate that the next step will use; for a learned one, its mean."""
        if self._rate is None:
            count = self._count if self._shown is None else self._shown_count
            return self._mirror.get("lr", group, step=count)
        return float(self._rate.call(None, self._hyper, self.model).mean())

    def _set(self, name: str, value: float, group: int | None) -> None:
        if name == "lr" and self._rate is not None:
            raise BoatValueError(
                "The inner learning rate is learned, so it cannot be set. Change the outer "
                "parameter that gives it."
            )
        super()._set(name, value, group)

    def _apply(self, grads: list[Tensor]) -> None:
        cost_fn, grads, _ = self._steer(grads)
        with self._session():
            solve = self._solve(None, real=False)
            here = Iterate(self._space.read(), self._slots, self._count)
            end = solve.plain_step(here, self._space.join(grads))
            kept, size = solve.keep(end), nonfinite.total(end.y, *end._slots.values())
        if not math.isfinite(float(size)):
            raise nonfinite.error("the inner update", nonfinite.LOWER_RATE)
        self._team.barrier("an inner update")
        with interrupts.deferred():
            self._use(cost_fn)
            self._commit(kept.ready(), initialisation=True, restart=False)
            self._open = False
        self._emit(Event.STEP_END)

    def _adapt(self, batch: Any, steps: int | None, *, counted: bool) -> tuple[float, Kept]:
        count = self.steps if steps is None else checks.count("steps", steps)
        parts = self._one_task(batch)
        with self._showing(), self._session():
            team = self._team if counted else ALONE
            solve = self._solve(parts, real=counted, any_gradient=True, team=team)
            end = solve.run(count)
            loss, kept = solve.f.value(solve.x, end.y), solve.keep(end)
            if not math.isfinite(float(nonfinite.total(loss, end.y, *end._slots.values()))):
                nonfinite.inspect_solve(self, parts, count, team=team)
                raise nonfinite.error("the end of the inner solve", nonfinite.LOWER_RATE)
        return float(loss), kept.ready()

    def _own(self, batch: Any) -> Any:
        """This worker's part of the batch."""
        return self._team.begin([batch], self._space.parameters, False).batches[0]

    def _one_task(self, batch: Any) -> FlatBatch:
        if isinstance(batch, Tasks):
            raise BoatTypeError(
                "The inner optimizer adapts to one task at a time. Loop over the Tasks, or use "
                "`outer.evaluate`."
            )
        return take_apart(batch)

    def _solve(self, batch: FlatBatch | Stack | None, **options: Any) -> Solve:
        return Solve(self, self._outer_space.read(), batch, **options)

    def _key(self, task: int, use: int) -> tuple[int, ...]:
        """Seeds the draws of a loss: ``use`` is 0 when inner, 1 when outer, 2 when validating."""
        return self._seed, self._solves, task, use

    @contextlib.contextmanager
    def _session(self) -> Iterator[None]:
        with interrupts.survivable(), lazy.session(compiled=self._mode == "compiled"):
            yield

    @contextlib.contextmanager
    def _attempt(self) -> Iterator[None]:
        """Undo what inner steps and their callbacks changed, unless their solve is committed."""
        solves, count, cost_fn = self._solves, self.step_count, self._cost_fn
        settings = self._mirror.state_dict() if self._hooks else None
        try:
            yield
        except BaseException:
            if self._solves == solves:
                self.step_count = count
                self._use(cost_fn)
                if settings is not None:
                    self._mirror.load_state_dict(settings)
            raise

    @contextlib.contextmanager
    def _showing(self) -> Iterator[None]:
        """Take back the iterates that callbacks are shown. A callback may itself run a solve."""
        enclosing, self._shown = self._shown, None
        try:
            yield
        finally:
            self._hide()
            self._shown = enclosing

    def _show(self, point: Iterate) -> None:
        """Put an iterate in the Parameters, for callbacks to see."""
        if self._shown is None:
            self._shown = [q * 1 for q in self._space.parameters]
        self._space.write(self._space.tensors(point.y))
        self._shown_count = point._count

    def _hide(self) -> None:
        if self._shown is not None:
            self._space.write(self._shown)
            self._shown = None

    def _commit(self, kept: Kept, *, initialisation: bool, restart: bool | None = None) -> None:
        if not self._warm_start and self._origin is None:
            self._origin = kept.origin
        for parameter, value, at in zip(
            self._space.parameters, kept.parameters, self._shared, strict=True
        ):
            if initialisation or at is None:
                ops.assign(parameter, value)
        for parameter, value in kept.statistics:
            ops.assign(parameter, value)
        if not (self._restarts if restart is None else restart):
            self._slots, self._count = kept.slots, kept.count
        self._solves += 1

    @property
    def _restarts(self) -> bool:
        """Whether each solve starts with the optimizer's first state."""
        return not self._warm_start or any(at is not None for at in self._shared)

    def _attach(self, hyper: Any, outer_space: Space) -> None:
        """Become the inner level of an outer optimizer over these parameters."""
        self._hyper, self._outer_space = hyper, outer_space
        #: For each inner parameter, its place among the outer ones if it is one.
        self._shared = tuple(outer_space.position(q) for q in self._space.parameters)
        self._loss = self._compile(self._cost_fn, "the inner loss")
        rate = rate_function(self._given_rate, self.optimizer, self._space, outer_space)
        self._rate = None
        if rate is not None:
            # Of the outer parameters alone, so that one which both levels hold gets its gradient.
            self._rate = self._compile(rate, "the inner rate", scalar=False, y=Space([]))

    def _compile(self, call: Any, name: str, *, scalar: bool = True, y: Any = None) -> Loss:
        spaces = self._outer_space, y or self._space
        options: Any = {"batch_norm": self._batch_norm, "mode": self._mode, "check": self._check}
        return Loss(call, self._hyper, self.model, *spaces, name, scalar=scalar, **options)

    def _use(self, cost_fn: Callable[..., Any]) -> None:
        if cost_fn is not self._cost_fn:
            self._cost_fn, self._loss = cost_fn, self._compile(cost_fn, "the inner loss")
