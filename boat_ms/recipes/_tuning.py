"""Tuning weight decay and learning rates by their hypergradients."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from mindspore import Parameter, Tensor, nn, ops

from boat_ms._support import checks
from boat_ms.constraints import Box
from boat_ms.errors import BoatValueError
from boat_ms.methods import Method, Unroll
from boat_ms.optimizers._level import unique_names
from boat_ms.optimizers._modes import without_dropout
from boat_ms.optimizers.inner import InnerOptimizer
from boat_ms.recipes._base import Recipe, refuse
from boat_ms.recipes._supervised import Criterion, adam, holder, mean_loss, trainable


class _Logarithms:
    """A positive setting for each of some parameters, learned as logarithms that they may share."""

    def __init__(self, parameters: Sequence[Parameter], per: str, initial: float, name: str):
        checks.choice("per", per, "model", "layer", "weight")
        start = math.log(checks.number("initial", initial, positive=True))
        self._names = unique_names(q.name for q in parameters)
        self._shared = per == "model"
        shapes = [q.shape if per == "weight" else () for q in parameters]
        self.cell = holder((np.full(s, start) for s in shapes[: 1 if self._shared else None]), name)

    def tensors(self) -> list[Tensor]:
        values = [ops.exp(value) for value in self.cell.values]
        return values * len(self._names) if self._shared else values

    def by_name(self) -> dict[str, np.ndarray]:
        return {name: x.asnumpy() for name, x in zip(self._names, self.tensors(), strict=True)}

    def optimizer(self, rate: float) -> nn.Optimizer:
        # Gradients in a logarithm are tiny where the setting is; the usual epsilon would stall it.
        rate = checks.number("outer_lr", rate, positive=True)
        return adam(self.cell.trainable_params(), rate, beta2=0.99, eps=1e-12)


class WeightDecayTuner(Recipe):
    """Trains a model while it learns the L2 penalty ``sum(decay * weight ** 2) / 2``.

    Call ``fit(train_batches, validation_batches, steps=...)`` with batches of
    ``(inputs, targets)``. Parameters with fewer than two axes, such as biases, get no penalty.
    The validation loss is taken with dropout off.

    Lorraine et al. 2020, *Optimizing Millions of Hyperparameters by Implicit Differentiation*.

    Args:
        model: The Cell to train. It is changed.
        per: One decay for the ``"model"``, for each ``"layer"`` (that is, each Parameter) or for
            each ``"weight"``. The last can overfit a small validation set.
        initial: The decay to start from.
        maximum: The greatest decay. Above about 2 over the inner rate, the inner steps diverge.
        loss: ``loss(outputs, targets)``. By default cross entropy for integer targets, and squared
            error for floats.
        inner_optimizer: By default SGD at 0.05 with momentum 0.9.
        inner_steps: Inner steps for each outer step.
        outer_lr: Adam's rate for the logarithms of the decays.
        method: By default :class:`~boat_ms.Unroll`. For a convex loss, :class:`~boat_ms.CG` is
            more exact.
        callbacks: Callbacks for the outer steps.
        **inner_options: Passed to :class:`~boat_ms.InnerOptimizer`.

    Example:
        >>> from mindspore import nn
        >>> from boat_ms import datasets, recipes
        >>> pixels, labels = datasets.load_digits()
        >>> train, val = (pixels[:200] / 16, labels[:200]), (pixels[-200:] / 16, labels[-200:])
        >>> tuner = recipes.WeightDecayTuner(nn.Dense(64, 10), initial=1.0)
        >>> history = tuner.fit([train], [val], steps=30, progress=False)
        >>> bool(tuner.decays()["weight"] < 0.2)
        True
    """

    def __init__(
        self,
        model: nn.Cell,
        *,
        per: str = "layer",
        initial: float = 1e-3,
        maximum: float = 10.0,
        loss: Criterion | None = None,
        inner_optimizer: Any = None,
        inner_steps: int = 20,
        outer_lr: float = 0.1,
        method: Method | None = None,
        callbacks: Iterable[Any] | None = None,
        **inner_options: Any,
    ) -> None:
        refuse(inner_options, steps="inner_steps")
        parameters, fit = trainable(model, inner_optimizer), mean_loss(loss)
        weights = [q for q in parameters if q.ndim > 1] or parameters
        self._decays = decays = _Logarithms(weights, per, initial, "log_decay")
        if checks.number("maximum", maximum, positive=True) < initial:
            raise BoatValueError(f"initial={initial} is above maximum={maximum}. Raise `maximum`.")

        def penalised(batch: Any, hyper: Any, model: Any) -> Tensor:
            pairs = zip(decays.tensors(), weights, strict=True)
            return fit(batch, hyper, model) + sum((d * ops.square(w)).sum() for d, w in pairs) / 2

        if inner_optimizer is None:
            inner_optimizer = nn.SGD(parameters, 0.05, momentum=0.9)
        super().__init__(
            decays.cell,
            without_dropout(fit),
            decays.optimizer(outer_lr),
            InnerOptimizer(model, penalised, inner_optimizer, steps=inner_steps, **inner_options),
            method=Unroll() if method is None else method,
            callbacks=callbacks,
            constraints=Box(high=math.log(maximum)),
        )

    def decays(self) -> dict[str, np.ndarray]:
        """The present decay of each penalised parameter, by name."""
        return self._decays.by_name()


class LearningRateTuner(Recipe):
    """Learns the rates at which ``inner_steps`` steps give the lowest validation loss.

    Call ``fit(train_batches, validation_batches, steps=...)`` with batches of
    ``(inputs, targets)``, and ``inner_batches="fresh"`` for minibatches. Each outer step trains
    from the model's first values again, and leaves the result in the model. The rates suit that
    number of steps: a much longer run usually wants others. The validation loss is taken with
    dropout off.

    Maclaurin et al. 2015, *Gradient-based Hyperparameter Optimization through Reversible Learning*.

    Args:
        model: The Cell to train. It is changed.
        per: One rate for the ``"model"``, for each ``"layer"`` (that is, each Parameter) or for
            each ``"weight"``.
        initial: The rate to start from. Start low: a run that diverges has no useful gradient.
        loss: ``loss(outputs, targets)``. By default cross entropy for integer targets, and squared
            error for floats.
        inner_optimizer: The optimizer whose rate is replaced. By default SGD with momentum 0.9.
        inner_steps: The length of a training run.
        outer_lr: Adam's rate for the logarithms of the rates.
        method: By default :class:`~boat_ms.Unroll`.
        callbacks: Callbacks for the outer steps.
        **inner_options: Passed to :class:`~boat_ms.InnerOptimizer`.

    Example:
        >>> from mindspore import nn
        >>> from boat_ms import datasets, recipes
        >>> pixels, labels = datasets.load_digits()
        >>> train, val = (pixels[:200] / 16, labels[:200]), (pixels[-200:] / 16, labels[-200:])
        >>> tuner = recipes.LearningRateTuner(nn.Dense(64, 10), initial=0.01)
        >>> history = tuner.fit([train], [val], steps=30, progress=False)
        >>> bool(tuner.rates()["weight"] > 0.05)
        True
    """

    _rate_argument = "`initial`"

    def __init__(
        self,
        model: nn.Cell,
        *,
        per: str = "layer",
        initial: float = 1e-2,
        loss: Criterion | None = None,
        inner_optimizer: Any = None,
        inner_steps: int = 20,
        outer_lr: float = 0.1,
        method: Method | None = None,
        callbacks: Iterable[Any] | None = None,
        **inner_options: Any,
    ) -> None:
        refuse(inner_options, steps="inner_steps", learning_rate="initial")
        parameters, fit = trainable(model, inner_optimizer), mean_loss(loss)
        self._rates = rates = _Logarithms(parameters, per, initial, "log_rate")
        if inner_optimizer is None:
            inner_optimizer = nn.SGD(parameters, float(initial), momentum=0.9)
        inner = InnerOptimizer(
            model,
            fit,
            inner_optimizer,
            steps=inner_steps,
            learning_rate=lambda hyper: rates.tensors(),
            **{"warm_start": False, **inner_options},
        )
        method = Unroll() if method is None else method
        super().__init__(
            rates.cell,
            without_dropout(fit),
            rates.optimizer(outer_lr),
            inner,
            method=method,
            callbacks=callbacks,
        )

    def rates(self) -> dict[str, np.ndarray]:
        """The present rate of each parameter, by name."""
        return self._rates.by_name()
