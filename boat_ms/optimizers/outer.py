"""The outer optimizer."""

from __future__ import annotations

import contextlib
import functools
import math
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from mindspore import Tensor

from boat_ms._bilevel.spec import Link
from boat_ms._engine.transforms.space import Space
from boat_ms._rules import NativeOptimizer
from boat_ms._support import checks
from boat_ms.callbacks import Event
from boat_ms.constraints import projections
from boat_ms.errors import BoatRuntimeError, BoatTypeError, BoatValueError
from boat_ms.methods import Method, Unroll, lookup
from boat_ms.optimizers import _checkpoint as checkpoint
from boat_ms.optimizers import _estimate as estimate
from boat_ms.optimizers import _nonfinite as nonfinite
from boat_ms.optimizers import _suitability as suitability
from boat_ms.optimizers._data import drawing
from boat_ms.optimizers._fit import Fit
from boat_ms.optimizers._inner_level import InnerLevel
from boat_ms.optimizers._level import Commit, Level, every_parameter
from boat_ms.optimizers._outer_level import Outcome, OuterLevel
from boat_ms.optimizers._results import History, StepResult
from boat_ms.optimizers._runner import Stage
from boat_ms.optimizers.inner import InnerOptimizer

Methods = Method | str | Sequence[Method | str | None] | None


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
            apply here too. A list gives several levels, which are solved in order: each loss may
            read the models before it, the outer loss gets the last one, and a training batch is
            a list with one for each level.
        method: How to get the hypergradient, such as :class:`Unroll` (the default) or
            :class:`CG`, or the name of a registered method. A list has one for each inner level.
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
        inner: InnerOptimizer | Sequence[InnerOptimizer],
        *,
        method: Methods = None,
        callbacks: Iterable[Any] | None = None,
        constraints: Any = None,
    ) -> None:
        self._several = isinstance(inner, list | tuple)
        levels = _levels(inner if isinstance(inner, list | tuple) else [inner])
        native, communicator = NativeOptimizer(optimizer), levels[0].lifecycle.communicator
        super().__init__(hyper, loss, optimizer, native, callbacks, communicator)
        space = upstream = Space(native.parameters)
        stages = []
        for level, chosen in zip(levels, _methods(method, len(levels)), strict=True):
            stages.append(Stage(level, Link(level.spec, hyper, upstream), chosen))
            upstream = Space([*upstream.parameters, *level.spec.space.parameters])
        suitability.require(stages, tasks=False)
        constrained = projections(constraints, space, self.level)
        self._core = OuterLevel(space, native, constrained, stages, self._lifecycle)
        self._core.attach()
        #: The present step's, once it is committed.
        self._outcome: Outcome | None = None
        communicator.align(every_parameter(self))

    @property
    def inners(self) -> tuple[InnerOptimizer, ...]:
        """The inner levels, in the order in which they are solved."""
        # One inner optimizer may serve several outer ones in turn, as when comparing methods.
        self._core.attach()
        return tuple(stage.level.lifecycle.view for stage in self._core.stages)

    @property
    def inner(self) -> InnerOptimizer:
        """The inner level; of several, the last."""
        return self.inners[-1]

    @property
    def methods(self) -> tuple[Method, ...]:
        """The hypergradient method of each inner level."""
        return tuple(stage.method for stage in self._core.stages)

    @property
    def method(self) -> Method:
        """The (last) inner level's method. It or its options may be changed between steps."""
        return self.methods[-1]

    @method.setter
    def method(self, method: Methods) -> None:
        stages = self._core.stages
        chosen = _methods(method, len(stages))
        pairs = zip(stages, chosen, strict=True)
        suitability.require([replace(stage, method=each) for stage, each in pairs], tasks=False)
        for place, each in enumerate(chosen):
            self._core.set_method(place, each)

    @property
    def iteration(self) -> int:
        """How many hypergradients have been used. Methods run their schedules by it."""
        return self._core.state.iteration

    @iteration.setter
    def iteration(self, value: int) -> None:
        self._core.state = replace(self._core.state, iteration=checks.count("iteration", value))

    @property
    def epochs_done(self) -> int:
        """How many epochs of :meth:`fit` have ended, over the whole run."""
        progress = self._core.progress
        return progress.epochs_begun - (progress.epoch_steps is not None)

    def step(self, train_batch: Any, val_batch: Any) -> StepResult:
        """Solve the inner problem on one batch, and move the outer parameters once.

        Args:
            train_batch: The batch for every inner step, or a :class:`Tasks`.
            val_batch: The batch for the outer loss, or a :class:`Tasks` of the same length.
        """
        results: list[StepResult] = []
        self._step(train_batch, val_batch, None, results.append)
        return results[0]

    def hypergradient(
        self, train_batch: Any, val_batch: Any, *, later_batches: Iterable[Any] | None = None
    ) -> list[Tensor]:
        """The gradient that :meth:`step` would apply, one Tensor for each outer parameter.

        It changes nothing, and fires no callback. With ``later_batches``, each inner step after
        the first takes the next of those, as in a training run.
        """
        with self._lifecycle.communicator.together("the end of `hypergradient`"):
            batches = self._batches(train_batch, val_batch)
            later = drawing(later_batches)
            return estimate.compute(self._core, batches, commit=False, next_batch=later).grads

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
        if not (metric is None or callable(metric)):
            raise BoatTypeError(f"`metric` must be a function like the loss, not {metric!r}.")
        core, count = self._core, None if steps is None else checks.count("steps", steps)
        judge = core.loss if metric is None else core.stages[-1].compile(metric, "the metric")
        return estimate.evaluate(core, self._batches(train_batch, val_batch), judge, count)

    def losses(self, train_batch: Any, val_batch: Any) -> tuple[float, float]:
        """The (last) inner loss and the outer loss as the parameters are, with no inner solve."""
        core, batches = self._core, self._batches(train_batch, val_batch)
        inner_loss = core.stages[-1].level.loss(core.stages[-1].link)
        return core.value(inner_loss, batches[-2]), core.value(core.loss, batches[-1])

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
        fit = Fit(self._core, self._step, train_data, val_data, validation, inner_batches)
        return fit.run(steps, epochs, steps_per_epoch, progress)

    def backward(self, train_batch: Any, val_batch: Any) -> StepResult:
        """Advance the inner level as :meth:`step` does, and add the hypergradient to ``.grad``."""
        self._outcome = None
        self._backward((train_batch, val_batch))
        return self._result()

    def skip_update(self) -> None:
        """End the step that ``backward`` began, and leave ``.grad`` for other code to apply."""
        self._lifecycle.open &= self._lifecycle.running

    def backward_step(self, train_batch: Any, val_batch: Any) -> StepResult:
        """``zero_grad``, ``backward`` and ``apply_gradients``, all or nothing."""
        return self._clipped_step((train_batch, val_batch))

    def backward_step_clip(self, train_batch: Any, val_batch: Any, max_value: float) -> StepResult:
        """``backward_step`` with ``clip_grad_value`` before the update."""
        return self._clipped_step((train_batch, val_batch), self.clip_grad_value, max_value)

    def backward_step_clip_norm(
        self, train_batch: Any, val_batch: Any, max_norm: float
    ) -> StepResult:
        """``backward_step`` with ``clip_grad_norm`` before the update."""
        return self._clipped_step((train_batch, val_batch), self.clip_grad_norm, max_norm)

    def recompile(self) -> None:
        """Trace the losses again at the next step, after a value that they read has changed."""
        self._core.loss.forget()
        for stage in self._core.stages:
            stage.link.forget()
            for function in stage.functions.values():
                function.forget()

    def save(self, path: str | os.PathLike[str], *, frozen: bool = True) -> None:
        """Write all that an exact resume needs. A kill at any moment leaves the old file whole.

        Name it ``*.ckpt`` for ``mindspore.load_checkpoint`` to read its weights. Of several
        workers, only the first writes.

        Args:
            path: The file.
            frozen: If False, keep only a digest of each frozen weight, which :meth:`load` checks
                against the model. Running statistics and all that an optimizer holds are stored.
        """
        checks.choice("frozen", frozen, True, False)
        self._require_between_steps("saved")
        if self._lifecycle.communicator.first:
            checkpoint.save(self._core, path, frozen=frozen)

    def load(self, path: str | os.PathLike[str]) -> None:
        """Restore what :meth:`save` wrote, into optimizers built as they were then.

        Raises:
            CheckpointError: The file is damaged, foreign or from another problem, or a frozen
                weight that it leaves out has other values. Nothing changes.
        """
        self._require_between_steps("loaded")
        if self._core.progress.fitting:
            raise BoatRuntimeError(
                "A checkpoint cannot be loaded while `fit` runs, as it holds a place in the data. "
                "End the fit with CancelFit, load, and fit again."
            )
        checkpoint.load(self._core, path)

    def _require_between_steps(self, verb: str) -> None:
        if self._lifecycle.open:
            raise BoatRuntimeError(
                f"A checkpoint cannot be {verb} in the middle of an outer step. Do it when the "
                "step ends, or after `apply_gradients` or `zero_grad`."
            )

    def _batches(self, train: Any, val: Any) -> list[Any]:
        """One for each inner level, and then the outer loss's."""
        if not self._several:
            return [train, val]
        if not isinstance(train, list | tuple) or len(train) != len(self._core.stages):
            raise BoatValueError(
                f"There are {len(self._core.stages)} inner levels, so the training batch must be a "
                "list with one batch for each."
            )
        return [*train, val]

    def _step(
        self,
        train: Any,
        val: Any,
        next_batch: Callable[[], Any] | None,
        record: Callable[[Any], None],
    ) -> None:
        """Take a step, and ``record`` its result even if a callback then ends the fit."""
        self._outcome = None
        try:
            with self._lifecycle.stepping((train, val)), self._transaction():
                outcome = self._estimate(next_batch)
                self._finish(outcome.grads, lambda: self._commit(outcome), outcome=outcome)
        except BaseException:
            if self._outcome is not None:
                record(self._result())
            raise
        record(self._result())

    def _clipped_step(self, batches: Any, *clipping: Any) -> StepResult:
        self._outcome = None
        self._backward_step(batches, *clipping)
        return self._result()

    def _transaction(self) -> contextlib.AbstractContextManager[None]:
        return self._core.transaction()

    def _estimate(self, next_batch: Callable[[], Any] | None) -> Outcome:
        self._lifecycle.emit(Event.LOSS_BEGIN)
        batches = self._batches(*self.batch)
        outcome = estimate.compute(self._core, batches, commit=True, next_batch=next_batch)
        self.metrics.update(outcome.metrics)
        self._lifecycle.show(outcome.grads)
        return outcome

    def _gradients(self) -> tuple[list[Tensor], Commit]:
        outcome = self._estimate(None)
        return outcome.grads, lambda: self._commit(outcome)

    def _update(self, grads: list[Tensor], outcome: Outcome | None = None) -> Commit:
        core = self._core
        if outcome is None or outcome.huge:
            nonfinite.inspect_squares(self.parameter_names, grads)
        updated = outcome.updated if outcome and core.is_current(outcome) else core.prepare(grads)
        return functools.partial(core.update, grads, updated)

    def _commit(self, outcome: Outcome) -> None:
        self._core.commit(outcome)
        self._outcome = outcome

    def _result(self) -> StepResult:
        outcome, self._outcome = self._outcome, None
        return StepResult(
            self.step_count,
            self.metrics.get("outer_loss", math.nan),
            self.metrics.get("inner_loss", math.nan),
            None if outcome is None else outcome.solve,
            self.metrics,
            cancelled=outcome is None,
            inner_residual=self.metrics.get("inner_residual"),
            task_losses=() if outcome is None else tuple(outcome.losses),
        )


def _levels(inners: Sequence[Any]) -> list[InnerLevel]:
    if not inners or not all(isinstance(inner, InnerOptimizer) for inner in inners):
        given = inners[0] if len(inners) == 1 else inners
        raise BoatTypeError(
            f"`inner` must be a boat_ms.InnerOptimizer or a list of them, not {given!r}."
        )
    if len(set(map(id, inners))) < len(inners):
        raise BoatValueError("`inner` lists one optimizer twice. Build one for each level.")
    levels = [inner._core for inner in inners]  # noqa: SLF001
    teams = [level.lifecycle.communicator for level in levels]
    if len({(team.several, team.sharded) for team in teams}) > 1:
        raise BoatValueError("The inner levels differ in `parallel`. Give them all the same.")
    return levels


def _methods(given: Any, count: int) -> list[Method]:
    listed = list(given) if isinstance(given, list | tuple) else [given] * count
    if len(listed) != count:
        raise BoatValueError(
            f"There are {len(listed)} methods for {count} inner levels. Give one, or one for each."
        )
    found = [Unroll() if m is None else lookup(m)() if isinstance(m, str) else m for m in listed]
    for method in found:
        if not isinstance(method, Method):
            raise BoatTypeError(f"`method` must be an object such as boat.CG(), not {method!r}.")
    return found
