"""The outer optimizer."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from mindspore import Tensor, ops

from boat_ms import constraints, methods
from boat_ms._bilevel.loss import Loss
from boat_ms._engine.frontend.batch import FlatBatch, take_apart
from boat_ms._engine.transforms import lazy, xp
from boat_ms._rules import NativeOptimizer, formulas
from boat_ms._support import checks
from boat_ms.callbacks import Event
from boat_ms.errors import BoatRuntimeError, BoatTypeError, BoatValueError
from boat_ms.methods import Method, Setup, State
from boat_ms.optimizers import _checkpoint as checkpoint
from boat_ms.optimizers import _estimate as estimate
from boat_ms.optimizers import _interrupts as interrupts
from boat_ms.optimizers import _nonfinite as nonfinite
from boat_ms.optimizers._fit import Fit, Progress
from boat_ms.optimizers._level import Level
from boat_ms.optimizers._results import History, StepResult
from boat_ms.optimizers.inner import InnerOptimizer
from boat_ms.tasks import Tasks
from boat_ms.utils import op_utils


class OuterOptimizer(Level):
    """The outer level: it minimises ``loss``, taken after the inner solve, by hypergradients.

    A batch is a Tensor or NumPy array, or any nesting of tuples, lists and dicts of them, with
    plain Python values beside them. A step that raises leaves both levels as they were.

    Args:
        hyper: The outer Cell, which the losses get as their second argument. For MAML it is the
            model itself.
        loss: ``loss(batch, hyper, model)``, in ordinary Python, giving one number.
        optimizer: Any MindSpore optimizer. The parameters that it holds are the outer variables.
        inner: The inner level. Its ``mode``, ``check``, ``batch_norm``, ``seed`` and ``parallel``
            apply here too.
        method: How to get the hypergradient, such as :class:`Unroll` (the default) or
            :class:`CG`, or the name of a registered method.
        callbacks: Callbacks for the outer steps.
        constraints: A :class:`Box`, :class:`Positive` or :class:`Simplex` for all outer
            parameters, or a dict from Parameter to one. Each step ends with a projection.

    Example:
        >>> import numpy as np
        >>> from mindspore import nn, ops
        >>> import boat_ms as boat
        >>> model = nn.Dense(1, 1)
        >>> def loss(batch, hyper, model):
        ...     return ops.mse_loss(model(batch[0]), batch[1])
        >>> inner = boat.InnerOptimizer(model, loss, nn.SGD(model.trainable_params(), 0.1), steps=1)
        >>> maml = boat.OuterOptimizer(model, loss, nn.SGD(model.trainable_params(), 0.3), inner)
        >>> data = np.array([[-1.0], [1.0]])
        >>> tasks = boat.Tasks([(data, 2 * data), (data, 4 * data)])
        >>> history = maml.fit([tasks], [tasks], steps=30, progress=False)
        >>> round(float(model.weight), 3)
        3.0
    """

    level = "outer"

    def __init__(
        self,
        hyper: Any,
        loss: Callable[..., Any],
        optimizer: Any,
        inner: InnerOptimizer,
        *,
        method: Method | str | None = None,
        callbacks: Iterable[Any] | None = None,
        constraints: Any = None,
    ) -> None:
        if not isinstance(inner, InnerOptimizer):
            raise BoatTypeError(f"`inner` must be a boat_ms.InnerOptimizer, not {inner!r}.")
        method = methods._default() if method is None else method
        method = methods.lookup(method)() if isinstance(method, str) else method
        if not isinstance(method, Method):
            raise BoatTypeError(f"`method` must be an object such as boat.CG(), not {method!r}.")
        self._stock = NativeOptimizer(optimizer)
        super().__init__(hyper, loss, optimizer, self._stock, constraints, callbacks, inner._team)
        self._inner, self._method = inner, method
        before = inner._hyper, inner._outer_space
        try:
            inner._attach(hyper, self._space)
            method.check(self._setup(tasks=False))
        except BaseException:
            inner._attach(*before)
            raise
        self._team.align(self._every_parameter())
        self._loss = self._compile(loss)
        self._metrics: dict[Any, Loss] = {}
        self._state: State | None = None
        #: How many hypergradients have been used. Methods run their schedules by it.
        self._iteration = 0
        self._reaches = False
        self._progress = Progress()

    @property
    def inner(self) -> InnerOptimizer:
        """The inner level."""
        # One inner optimizer may serve several outer ones in turn, as when comparing methods.
        if self._inner._outer_space is not self._space:
            self._inner._attach(self.model, self._space)
        return self._inner

    @property
    def method(self) -> Method:
        """The hypergradient method. Its options may be changed between steps."""
        return self._method

    @property
    def epochs_done(self) -> int:
        """How many epochs of :meth:`fit` have ended, over the whole run."""
        return self._progress.epochs_begun - (self._progress.epoch_steps is not None)

    def step(self, train_batch: Any, val_batch: Any) -> StepResult:
        """Solve the inner problem on one batch, and move the outer parameters once.

        Args:
            train_batch: The batch for every inner step, or a :class:`Tasks`.
            val_batch: The batch for the outer loss, or a :class:`Tasks` of the same length.
        """
        results: list[StepResult] = []
        self._step(train_batch, val_batch, None, results.append)
        return results[0]

    def hypergradient(self, train_batch: Any, val_batch: Any) -> list[Tensor]:
        """The gradient that :meth:`step` would apply, one Tensor for each outer parameter.

        It changes nothing, and fires no callback.
        """
        with self._team.together("the end of `hypergradient`"):
            return estimate.compute(self, train_batch, val_batch, real=False).grads

    def evaluate(
        self,
        train_batch: Any,
        val_batch: Any,
        *,
        steps: int | None = None,
        metric: Callable[..., Any] | None = None,
    ) -> np.ndarray:
        """The outer loss after an inner solve, for each task. It changes nothing.

        Args:
            train_batch: The batch to adapt to, or a :class:`Tasks`.
            val_batch: The batch to judge on, or a :class:`Tasks` of the same length.
            steps: The number of inner steps, by default the inner optimizer's.
            metric: A function like the loss to compute in its place, such as an accuracy.

        Returns:
            One value for each task; a single batch counts as one.

        Raises:
            NonFiniteError: A solve or a value met a NaN or an infinity.
        """
        inner = self.inner
        count = inner.steps if steps is None else checks.count("steps", steps)
        judge = self._loss if metric is None else self._metric(metric)
        values = np.empty(len(train_batch) if isinstance(train_batch, Tasks) else 1)
        with inner._session():
            for group in estimate.task_groups(self, train_batch, val_batch, judge, callbacks=False):
                first = group.members[0]
                solve = inner._solve(group.train, real=False, task=first)
                F = judge.bind(group.val, inner._key(first, 1))
                y = estimate.adapted(self, solve, F, group, count)
                found = xp.stack([F.value(solve.x, y), nonfinite.total(y)])
                del solve, y
                if not nonfinite.finite(found.tensor()):
                    nonfinite.inspect_parameters(self)
                    nonfinite.inspect_solve(inner, group.train, count, task=first)
                    nonfinite.inspect_batches("validation", [group.val])
                    raise nonfinite.error(
                        f"{judge.function.name} after the inner solve",
                        f"{nonfinite.LOWER_RATE} {nonfinite.SINGULARITY}",
                    )
                values[group.members] = found.numpy()[..., 0]
        return values

    def fit(
        self,
        train_data: Any,
        val_data: Any = None,
        *,
        steps: int | None = None,
        epochs: int | None = None,
        steps_per_epoch: int | None = None,
        validation: Any = None,
        inner_batches: str = "same",
        progress: bool = True,
    ) -> History:
        """Take outer steps over data, which restarts when it runs out.

        A later call with the same data objects, or the first after :meth:`load`, goes on where the
        data stopped. Ctrl-C lets the running step finish and then raises ``KeyboardInterrupt``.
        So does SIGTERM, unless you handle it, because MindSpore turns Ctrl-C into that.

        Args:
            train_data: A ``mindspore.dataset`` pipeline or any re-iterable of batches; ``[batch]``
                for a single one.
            val_data: The same for the outer loss. If None, ``train_data`` yields pairs of both.
            steps: Stop after this many steps. Without ``epochs``, they count as one epoch.
            epochs: Stop after this many epochs. An epoch is one pass over ``train_data``.
            steps_per_epoch: Make an epoch this many steps instead.
            validation: Held-out batches, on which the outer loss is averaged after each epoch. A
                pair of :class:`Tasks` is adapted to first.
            inner_batches: ``"same"``: one batch for all inner steps of an outer step. ``"fresh"``:
                each draws its own, and a linear solve uses the last.
            progress: Show a progress bar.
        """
        fit = Fit(self, train_data, val_data, validation, inner_batches)
        return fit.run(steps, epochs, steps_per_epoch, progress)

    def backward(self, train_batch: Any, val_batch: Any) -> StepResult:
        """Advance the inner level as :meth:`step` does, and add the hypergradient to ``.grad``."""
        outcome = None
        with self._stepping((train_batch, val_batch)), self.inner._attempt():
            found = self._estimate(None)
            self._team.barrier("a hypergradient")
            with interrupts.deferred():
                op_utils.update_tensor_grads(self._space.parameters, found.grads)
                self._commit_inner(outcome := found)
        return self._result(outcome)

    def backward_step(self, train_batch: Any, val_batch: Any) -> StepResult:
        """``zero_grad``, ``backward`` and ``apply_gradients``."""
        result: StepResult = self._backward_step([train_batch, val_batch])
        return result

    def backward_step_clip(self, train_batch: Any, val_batch: Any, max_value: float) -> StepResult:
        """``backward_step`` with ``clip_grad_value`` before the update."""
        result: StepResult = self._backward_step(
            [train_batch, val_batch], self.clip_grad_value, max_value
        )
        return result

    def backward_step_clip_norm(
        self, train_batch: Any, val_batch: Any, max_norm: float
    ) -> StepResult:
        """``backward_step`` with ``clip_grad_norm`` before the update."""
        result: StepResult = self._backward_step(
            [train_batch, val_batch], self.clip_grad_norm, max_norm
        )
        return result

    def recompile(self) -> None:
        """Trace the losses again at the next step, after a value that they read has changed."""
        for loss in self._loss, self.inner._loss, self.inner._rate, *self._metrics.values():
            if loss is not None:
                loss.forget()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write all that an exact resume needs. A kill at any moment leaves the old file whole.

        Name it ``*.ckpt`` for ``mindspore.load_checkpoint`` to read its weights. Of several
        workers, only the first writes.
        """
        self._require_between_steps("saved")
        if self._team.first:
            checkpoint.save(self, path)

    def load(self, path: str | os.PathLike[str]) -> None:
        """Restore what :meth:`save` wrote, into optimizers built as they were then.

        Raises:
            CheckpointError: The file is damaged, foreign or from another problem. Nothing changes.
        """
        self._require_between_steps("loaded")
        if self._progress.fitting:
            raise BoatRuntimeError(
                "A checkpoint cannot be loaded while `fit` runs, as it holds a place in the data. "
                "End the fit with CancelFit, load, and fit again."
            )
        checkpoint.load(self, path)

    def _require_between_steps(self, verb: str) -> None:
        if self._open:
            raise BoatRuntimeError(
                f"A checkpoint cannot be {verb} in the middle of an outer step. Do it when the "
                "step ends, or after `apply_gradients` or `zero_grad`."
            )

    def _step(
        self, train: Any, val: Any, more: Callable[[], Any] | None, record: Callable[[Any], None]
    ) -> None:
        """Take a step, and ``record`` its result even if a callback then ends the fit."""
        outcome, before = None, self._iteration
        try:
            with self._stepping((train, val)), self.inner._attempt():
                outcome = self._estimate(more)
                self._apply(outcome.grads, outcome)
        finally:
            if taken := self._iteration != before:
                record(self._result(outcome))
        if not taken:
            record(self._result(None))

    def _estimate(self, more: Callable[[], Any] | None) -> estimate.Outcome:
        self._emit(Event.LOSS_BEGIN)
        outcome = estimate.compute(self, *self.batch, real=True, more=more)
        self.metrics.update(outcome.metrics)
        self._emit(Event.BACKWARD_BEGIN)
        self.grads = outcome.grads
        self._emit(Event.BACKWARD_END)
        return outcome

    def _apply(self, grads: list[Tensor], outcome: estimate.Outcome | None = None) -> None:
        cost_fn, grads, _ = self._steer(grads)
        if outcome is None or outcome.huge:
            nonfinite.inspect_squares(self.parameter_names, grads)
        self._team.barrier("an outer update")
        frozen = [(q, q * 1) for q in self._space.parameters if not q.requires_grad]
        with interrupts.deferred():
            self._stock.apply(grads)
            if self._constraints is not None:
                self._project()
            for parameter, value in frozen:  # momentum and decay would move them
                ops.assign(parameter, value)
            if outcome is not None:
                self._commit_inner(outcome)
            if cost_fn is not self._cost_fn:
                self._cost_fn, self._loss = cost_fn, self._compile(cost_fn)
            self._progress.step_taken(self.metrics)
            self._open = False
        self._emit(Event.STEP_END)

    def _project(self) -> None:
        with self.inner._session():
            x = lazy.apply(constraints._project, self._space.read(), layout=self._constraints)
            self._space.write(self._space.tensors(x))

    def _commit_inner(self, outcome: estimate.Outcome) -> None:
        if outcome.inner is None:
            self.inner._solves += 1
        else:
            self.inner._commit(outcome.inner, initialisation=False)
            self._state = outcome.state
        self._iteration += 1

    def _result(self, outcome: estimate.Outcome | None) -> StepResult:
        return StepResult(
            self.step_count,
            self.metrics.get("outer_loss", math.nan),
            self.metrics.get("inner_loss", math.nan),
            None if outcome is None else outcome.solve,
            self.metrics,
            cancelled=outcome is None,
        )

    def _compile(self, loss: Callable[..., Any]) -> Loss:
        return self.inner._compile(loss, "the outer loss")

    def _metric(self, metric: Callable[..., Any]) -> Loss:
        if not callable(metric):
            raise BoatTypeError(f"`metric` must be a function like the loss, not {metric!r}.")
        if metric not in self._metrics:
            if len(self._metrics) >= 8:
                self._metrics.clear()
            self._metrics[metric] = self.inner._compile(metric, "the metric")
        return self._metrics[metric]

    def _setup(self, *, tasks: bool) -> Setup:
        inner = self.inner
        rule = inner._mirror.rule
        return Setup(
            steps=inner.steps,
            warm_start=inner.warm_start,
            initialisation=any(at is not None for at in inner._shared),
            learned_rate=inner._rate is not None,
            constrained=inner._constraints is not None,
            decoupled_decay=rule.decay and getattr(rule, "decoupled", False),
            tasks=tasks,
            outer_size=self._space.size,
            inner_size=inner._space.size,
            adaptive=type(rule) is not formulas.SGD,
            shared_size=sum(
                math.prod(self._space.shapes[at]) for at in inner._shared if at is not None
            ),
            outer_shapes=self._space.shapes,
            inner_shapes=inner._space.shapes,
        )

    def _require_reach(self, used: dict[Loss, FlatBatch]) -> None:
        """Refuse, once, a problem whose hypergradient is zero whatever the data."""
        inner = self.inner
        if not self._reaches and all(at is None for at in inner._shared):
            uses = [*used.items(), (inner._rate, take_apart(None))]
            if not any(loss is not None and loss.reads_outer(batch) for loss, batch in uses):
                raise BoatValueError(
                    f"No outer parameter reaches either loss: {self.parameter_names} are not used, "
                    "or only where no gradient flows. Read them in a loss, through its `hyper` "
                    "argument. To learn a rate, pass `learning_rate=` to the InnerOptimizer."
                )
        self._reaches = True
