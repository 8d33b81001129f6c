"""Attributing a prediction to the training samples."""

from __future__ import annotations

import abc
import contextlib
import itertools
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from mindspore import Tensor, nn, ops

from boat_ms._engine.frontend.batch import to_tensor
from boat_ms._support import checks
from boat_ms.datasets._checks import as_array
from boat_ms.errors import BoatValueError
from boat_ms.methods import CG, Method, Unroll
from boat_ms.optimizers._modes import without_dropout
from boat_ms.optimizers._solvers import LBFGS
from boat_ms.optimizers.inner import InnerOptimizer
from boat_ms.optimizers.outer import OuterOptimizer
from boat_ms.recipes._base import refuse
from boat_ms.recipes._batches import Batches, columns
from boat_ms.recipes._supervised import (
    Criterion,
    criterion,
    holder,
    mean_loss,
    outputs_of,
    trainable,
)
from boat_ms.utils import op_utils


def _whole(*arrays: Any) -> tuple[np.ndarray, ...]:
    """The arrays, checked to have a row for each sample."""
    return next(iter(Batches(*arrays, size=sys.maxsize)))


class _Attribution(abc.ABC):
    """The hypergradient of a query's loss in a weight for each training sample, all at one."""

    def __init__(
        self,
        model: nn.Cell,
        samples: int,
        loss: Criterion | None,
        optimizer: Any,
        method: Method,
        weight_decay: float = 0.0,
        data: Sequence[Tensor] = (),
        **inner_options: Any,
    ) -> None:
        """A batch is (inputs, targets, rows) or, with the first two as ``data``, only rows."""
        losses, penalised = criterion(loss), getattr(optimizer, "parameters", ())

        def weighted(batch: Any, hyper: Any, model: Any) -> Tensor:
            inputs, targets, rows = (
                (*(ops.gather(x, batch, 0) for x in data), batch) if data else batch
            )
            each = losses(outputs_of(model, inputs), targets)
            if each.shape[:1] != rows.shape:
                raise BoatValueError(
                    f"`loss` gave the shape {each.shape} for {rows.shape[0]} samples. It must give "
                    'a loss for each one: use reduction="none".'
                )
            each = each.reshape(rows.shape[0], -1).mean(axis=1)
            value = (ops.gather(hyper.values[0], rows, 0) * each).mean()
            return value + weight_decay / 2 * op_utils.l2_reg(penalised) if weight_decay else value

        weights = holder([np.ones(samples)], "sample_weights")
        inner = InnerOptimizer(model, weighted, optimizer, **inner_options)
        idle = nn.SGD(weights.trainable_params(), 0.0)
        self._outer = OuterOptimizer(
            weights, without_dropout(mean_loss(loss)), idle, inner, method=method
        )
        self._weights = weights.values[0]

    @abc.abstractmethod
    def _run(self) -> tuple[Any, dict[str, Any]]:
        """The first training batch, and the options that give the others."""

    def scores(self, inputs: Any, targets: Any) -> np.ndarray:
        """For each query, the derivative of its loss in each training sample's weight.

        Leaving out a set of samples changes that loss by about minus the sum of their scores, so a
        sample with a negative score helps the prediction.

        Args:
            inputs: The queries, with a row for each.
            targets: Their labels or targets.

        Returns:
            An array ``[queries, training samples]``.
        """
        inputs, targets = _whole(inputs, targets)
        first, options = self._run()
        queries = ((inputs[i : i + 1], targets[i : i + 1]) for i in range(len(inputs)))
        found = (self._outer.hypergradient(first, query, **options) for query in queries)
        return np.stack([grads[0].asnumpy() for grads in found])

    @contextlib.contextmanager
    def retrained(self, weights: Any = 1.0) -> Iterator[nn.Cell]:
        """Give the model trained under these sample weights, for the length of a ``with`` block.

        A weight of 0 leaves a sample out. This measures what :meth:`scores` predicts.
        """
        given, shape = as_array(weights, "weights"), self._weights.shape
        if given.shape not in ((), shape) or not np.isfinite(given).all():
            raise BoatValueError(
                f"`weights` must be {shape[0]} finite numbers, one for each sample."
            )
        first, options = self._run()
        with contextlib.ExitStack() as stack:
            ops.assign(self._weights, Tensor(np.full(shape, given, np.float32)))
            try:
                model = stack.enter_context(
                    self._outer.inner.adapted(first, **options, **self._solving())
                )
            finally:
                ops.assign(self._weights, ops.ones(shape))
            yield model

    def _solving(self) -> dict[str, Any]:
        return {}


class Influence(_Attribution):
    """Attributes a prediction by influence functions, at a minimum of the training loss.

    The score of sample i is ``-dF/dy · inverse(H) · dloss_i/dy / n``. It is accurate for a convex
    model, and rough for a network: there, use :class:`Replay`. Koh and Liang 2017, *Understanding
    Black-box Predictions via Influence Functions*.

    Args:
        model: The Cell. Call :meth:`train` unless it is at the minimum already.
        train: ``(inputs, targets)`` as arrays, or batches of them in a fixed order.
        loss: ``loss(outputs, targets)``, with a value for each sample. By default cross entropy
            for integer labels, and squared error for floats.
        weight_decay: The training loss has half of this times the squared parameters.
        method: An implicit method, by default ``CG(200, 1e-4)``. Give it ``damping`` for a network.
        **inner_options: Passed to :class:`~boat_ms.InnerOptimizer`, such as ``micro_batch``.

    Example:
        >>> import numpy as np
        >>> from mindspore import nn
        >>> from boat_ms import recipes
        >>> inputs, targets = np.ones((3, 1)), np.array([0.0, 1.0, 5.0])
        >>> influence = recipes.Influence(nn.Dense(1, 1), (inputs, targets))
        >>> influence.train()
        >>> int(influence.scores(inputs[:1], targets[:1]).argmax())  # the most harmful sample
        2
    """

    def __init__(
        self,
        model: nn.Cell,
        train: Any,
        *,
        loss: Criterion | None = None,
        weight_decay: float = 1e-3,
        method: Method | None = None,
        **inner_options: Any,
    ) -> None:
        refuse(inner_options, steps="method")
        inputs, targets = _whole(*columns(train, "train"))
        self._batch = tuple(
            map(to_tensor, (inputs, targets, np.arange(len(inputs), dtype=np.int32)))
        )
        solver, decay = LBFGS(trainable(model)), checks.number("weight_decay", weight_decay)
        method = CG(200, 1e-4) if method is None else method
        super().__init__(model, len(inputs), loss, solver, method, decay, steps=0, **inner_options)

    def train(self) -> None:
        """Take the model to the minimum, by L-BFGS."""
        self._outer.inner.adapt(self._batch, steps=1)

    def _run(self) -> tuple[Any, dict[str, Any]]:
        return self._batch, {}

    def _solving(self) -> dict[str, Any]:
        return {"steps": 1}


class Replay(_Attribution):
    """Attributes a prediction exactly, by differentiating through a whole minibatch training run.

    The run starts from the model's present parameters, which it never changes, and is the same
    each time, dropout included. ``retrained()`` gives its result. The scores predict well where
    training is smooth: prefer tanh or GELU to ReLU, and a moderate rate. Each query costs a few
    training runs. Ilyas and Engstrom 2025, *MAGIC: Near-Optimal Data Attribution for Deep
    Learning*.

    Args:
        model: The Cell, before training.
        train: ``(inputs, targets)`` as arrays, or batches of them in a fixed order.
        loss: As for :class:`Influence`.
        inner_optimizer: By default SGD at 0.05, with momentum 0.9.
        epochs: Passes over the training samples.
        batch_size: The most samples in a batch.
        recompute: As for :class:`~boat_ms.Unroll`; ``"log"`` keeps the fewest iterates.
        seed: Seeds the batches and dropout.
        **inner_options: Passed to :class:`~boat_ms.InnerOptimizer`.

    Example:
        >>> import numpy as np
        >>> from mindspore import nn
        >>> from boat_ms import recipes
        >>> inputs, targets = np.ones((3, 1)), np.array([0.0, 1.0, 5.0])
        >>> replay = recipes.Replay(nn.Dense(1, 1), (inputs, targets), epochs=100)
        >>> int(replay.scores(inputs[:1], targets[:1]).argmax())
        2
    """

    def __init__(
        self,
        model: nn.Cell,
        train: Any,
        *,
        loss: Criterion | None = None,
        inner_optimizer: Any = None,
        epochs: int = 5,
        batch_size: int = 100,
        recompute: bool | str = True,
        seed: int = 0,
        **inner_options: Any,
    ) -> None:
        refuse(inner_options, steps="epochs")
        inputs, targets = _whole(*columns(train, "train"))
        batches = Batches(np.arange(len(inputs), dtype=np.int32), size=batch_size, seed=seed)
        passes = itertools.repeat(batches, checks.count("epochs", epochs, 1))
        # A batch is only the rows of its samples, so that a long run's batches take no memory.
        self._rows = [rows for (rows,) in itertools.chain.from_iterable(passes)]
        parameters = trainable(model, inner_optimizer)
        if inner_optimizer is None:
            inner_optimizer = nn.SGD(parameters, 0.05, momentum=0.9)
        options: Any = {
            "steps": len(self._rows),
            "seed": seed,
            "data": [*map(to_tensor, (inputs, targets))],
        } | inner_options
        super().__init__(
            model, len(inputs), loss, inner_optimizer, Unroll(recompute=recompute), **options
        )

    def _run(self) -> tuple[Any, dict[str, Any]]:
        return self._rows[0], {"later_batches": self._rows[1:]}
