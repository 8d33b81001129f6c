"""Few-shot learning: six ways to learn an initialisation."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import numpy as np
from mindspore import Parameter, Tensor, nn

from boat_ms._support import checks
from boat_ms.errors import BoatTypeError, BoatValueError
from boat_ms.methods import CG, IMAML, FirstOrder, Method, Reptile, Unroll
from boat_ms.optimizers._modes import predicting, without_dropout
from boat_ms.optimizers.inner import InnerOptimizer
from boat_ms.recipes._base import Recipe, refuse
from boat_ms.recipes._supervised import (
    FLOATS,
    Criterion,
    accuracy,
    adam,
    holder,
    mean_loss,
    trainable,
)
from boat_ms.tasks import Tasks

# Each algorithm's method, and its usual number of inner steps.
_ALGORITHMS: dict[str, tuple[Any, int]] = {
    "maml": (Unroll, 1),
    "fomaml": (FirstOrder, 1),
    "meta-sgd": (Unroll, 1),
    "anil": (Unroll, 5),
    "imaml": (lambda: IMAML(proximal=2.0, solver=CG(5, damping=1.0)), 10),
    "reptile": (Reptile, 5),
}


@dataclass(frozen=True, eq=False)
class Score:
    """A figure over test tasks. It prints as ``mean ± interval``.

    Attributes:
        values: The figure for each task.

    Example:
        >>> import numpy as np
        >>> from boat_ms.recipes import Score
        >>> print(Score(np.array([0.8, 1.0] * 50)))
        0.9000 ± 0.0197
    """

    values: np.ndarray = field(repr=False)

    @property
    def mean(self) -> float:
        """The mean over tasks."""
        return float(self.values.mean())

    @property
    def interval(self) -> float:
        """Half the width of the mean's 95% confidence interval, by the normal approximation."""
        count = len(self.values)
        return 1.96 * float(self.values.std(ddof=1)) / math.sqrt(count) if count > 1 else math.inf

    def __repr__(self) -> str:
        return f"{self.mean:.4f} ± {self.interval:.4f}"


class _Predictor(InnerOptimizer):
    @contextlib.contextmanager
    def adapted(self, batch: Any, **options: Any) -> Iterator[Any]:
        """The adapted model with dropout off, as ``score`` judges it."""
        with super().adapted(batch, **options) as model, predicting(model):
            yield model


class FewShotLearner(Recipe):
    """Learns an initialisation from which a few steps on a few examples solve a new task.

    Call ``fit(sampler, steps=...)`` with a sampler from :mod:`boat_ms.datasets`, or any re-iterable
    of ``(support, query)``: two :class:`~boat_ms.Tasks` of ``(inputs, targets)``. Then
    :meth:`score` it, or predict inside ``with learner.inner.adapted(support):``. Both predict
    with dropout off. BatchNorm always uses each batch's own statistics, as in the papers.

    Args:
        model: The Cell. It is changed.
        algorithm: One of these:

            - ``"maml"``, or ``"fomaml"`` without its second derivatives (Finn et al. 2017);
            - ``"meta-sgd"``, which also learns a rate for each weight (Li et al. 2017);
            - ``"anil"``, which adapts only the head (Raghu et al. 2020);
            - ``"imaml"``, with implicit gradients (Rajeswaran et al. 2019);
            - ``"reptile"``, which moves towards the adapted weights (Nichol et al. 2018).
        loss: ``loss(outputs, targets)``. By default cross entropy for integer targets, and squared
            error for floats.
        inner_lr: The rate of the inner SGD. Regression usually needs about 0.01, and iMAML on a
            convolutional network with BatchNorm about 0.02.
        inner_steps: By default 1; but 5 for ANIL and Reptile, and 10 for iMAML.
        outer_lr: Adam's rate: a number, a list with one for each step, or a schedule.
        head: For ANIL, the Cell to adapt. By default, the last layer defined that has a weight
            matrix or kernel.
        method: In place of the algorithm's own, as in ``IMAML(proximal=0.5)``.
        callbacks: Callbacks for the outer steps.
        **inner_options: Passed to :class:`~boat_ms.InnerOptimizer`.

    Example:
        >>> from mindspore import nn
        >>> from boat_ms import datasets, recipes
        >>> model = nn.SequentialCell(nn.Dense(1, 40), nn.ReLU(), nn.Dense(40, 1))
        >>> learner = recipes.FewShotLearner(model, "maml", inner_lr=0.01, outer_lr=0.01)
        >>> test = datasets.SinusoidTasks(tasks=25, seed=1)
        >>> before = learner.score(test, tasks=100)
        >>> history = learner.fit(datasets.SinusoidTasks(tasks=25), steps=200, progress=False)
        >>> learner.score(test, tasks=100).mean < before.mean
        True
    """

    _rate_argument = "`inner_lr`"

    def __init__(
        self,
        model: nn.Cell,
        algorithm: str = "maml",
        *,
        loss: Criterion | None = None,
        inner_lr: float = 0.1,
        inner_steps: int | None = None,
        outer_lr: Any = 1e-3,
        head: nn.Cell | None = None,
        method: Method | None = None,
        callbacks: Iterable[Any] | None = None,
        **inner_options: Any,
    ) -> None:
        own_method, own_steps = _ALGORITHMS[checks.choice("algorithm", algorithm, *_ALGORITHMS)]
        if head is not None and algorithm != "anil":
            raise BoatValueError(f'`head` is for "anil"; {algorithm!r} adapts the whole model.')
        refuse(inner_options, steps="inner_steps")
        if isinstance(outer_lr, Real | str):
            outer_lr = checks.number("outer_lr", outer_lr, positive=True)
        rate = checks.number("inner_lr", inner_lr, positive=True)
        learned, fit = trainable(model), mean_loss(loss)
        adapted = _head(model, head) if algorithm == "anil" else list(learned)
        options = {"batch_norm": "batch", **inner_options}
        if algorithm == "meta-sgd":
            refuse(inner_options, learning_rate="inner_lr")
            rates = holder((np.full(q.shape, rate) for q in adapted), "inner_rate")
            options["learning_rate"] = list(rates.values)
            learned += rates.values
        steps = own_steps if inner_steps is None else inner_steps
        super().__init__(
            model,
            fit,
            adam(learned, outer_lr),
            _Predictor(model, fit, nn.SGD(adapted, rate), steps=steps, **options),
            method=own_method() if method is None else method,
            callbacks=callbacks,
        )
        self._judges: dict[Any, Any] = {None: without_dropout(_accuracy_or(fit))}

    def score(
        self,
        sampler: Iterable[Any],
        *,
        tasks: int = 1000,
        steps: int | None = None,
        metric: Criterion | None = None,
    ) -> Score:
        """Adapt to each task's support set, and judge on its query set. It changes nothing.

        Args:
            sampler: Yields ``(support, query)``, as for ``fit``.
            tasks: How many tasks to use, if the sampler has as many.
            steps: Inner steps, by default as in training.
            metric: ``metric(outputs, targets)``. By default the accuracy for integer targets, and
                the loss for floats.
        """
        wanted = checks.count("tasks", tasks, 1)
        if metric not in self._judges:  # the same function each time, so that it is traced once
            self._judges[metric] = without_dropout(mean_loss(metric, "metric"))
        values = itertools.chain.from_iterable(
            self.evaluate(*_pair(item), steps=steps, metric=self._judges[metric])
            for item in sampler
        )
        found = np.fromiter(itertools.islice(values, wanted), float)
        if not len(found):
            raise BoatValueError("The sampler gave no tasks. A generator can be read only once.")
        return Score(found)


def _pair(item: Any) -> Sequence[Tasks]:
    if not isinstance(item, tuple | list) or [isinstance(x, Tasks) for x in item] != [True, True]:
        raise BoatTypeError(
            "The sampler must yield (support, query), both boat_ms.Tasks. For one pair, pass "
            "[(support, query)]."
        )
    return item


def _accuracy_or(loss: Any) -> Any:
    def judge(batch: Any, hyper: Any, model: Any) -> Tensor:
        targets = batch[-1] if isinstance(batch, tuple | list) else None
        classes = isinstance(targets, Tensor) and targets.dtype not in FLOATS
        return (mean_loss(accuracy) if classes else loss)(batch, hyper, model)

    return judge


def _head(model: nn.Cell, head: nn.Cell | None) -> list[Parameter]:
    if head is None:
        layers = [p for _, c in model.cells_and_names() if (p := c.trainable_params(recurse=False))]
        # A final normalization or PReLU is not the head.
        return list(([p for p in layers if any(q.ndim > 1 for q in p)] or layers)[-1])
    own = {id(q) for q in model.trainable_params()}
    found = head.trainable_params() if isinstance(head, nn.Cell) else []
    if not found or not all(id(q) in own for q in found):
        raise BoatValueError("`head` must be a Cell of the model that has trainable parameters.")
    return list(found)
