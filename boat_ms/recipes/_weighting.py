"""Weighing samples by a small network of their loss."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor, nn, ops
from numpy.typing import ArrayLike

from boat_ms._engine.frontend.batch import take_apart
from boat_ms._support import checks
from boat_ms.constraints import Box
from boat_ms.datasets._checks import as_array
from boat_ms.errors import BoatTypeError, BoatValueError
from boat_ms.methods import Method, Unroll
from boat_ms.optimizers._modes import switched, without_dropout
from boat_ms.optimizers.inner import InnerOptimizer
from boat_ms.recipes._base import Recipe, refuse
from boat_ms.recipes._supervised import Criterion, adam, each_loss, mean_loss, trainable

#: The default network's logits stay within this, so that a weight at either end can come back.
_GREATEST_LOGIT = 5.0


class _RadialBasis(nn.Cell):  # type: ignore[misc]
    """A smooth curve through a learned logit at each of 24 losses, from 0 to about 150."""

    def __init__(self) -> None:
        super().__init__()
        self.centres = Tensor(np.linspace(0, 8, 24), ms.float32)
        self.logits = Parameter(np.zeros(24, np.float32), name="weight_logits")

    def construct(self, losses: Tensor) -> Tensor:
        distances = ops.asinh(10 * losses) - self.centres
        return (ops.softmax(-4 * ops.square(distances), 1) * self.logits).sum(axis=1)


def _logits(network: nn.Cell, losses: Tensor) -> Tensor:
    logits = network(losses.reshape(-1, 1))
    if not isinstance(logits, Tensor) or logits.size != losses.size:
        raise BoatValueError("`network` must map losses [n, 1] to one Tensor of n logits.")
    return logits.reshape(losses.shape)


class SampleWeighter(Recipe):
    """Trains a model while a small network learns how much a sample counts, given its loss.

    Call ``fit(train_batches, trusted_batches, steps=...)`` with batches of ``(inputs, targets)``
    or ``(first, second, ..., targets)``. The inner loss is the mean of ``weight(loss) * loss``, in
    which the network's input counts as a constant. The outer loss is the plain loss on the trusted
    samples, with dropout off. Nothing is stored for each sample, so one pass over the data is
    enough, and the data may be a stream.

    Shu et al. 2019, *Meta-Weight-Net: Learning an Explicit Mapping For Sample Weighting*. Here the
    weights are not normalised, and the model keeps the step that was differentiated.

    Args:
        model: The Cell to train. It is changed.
        loss: ``loss(outputs, targets)``, with the samples on its first axis. By default cross
            entropy for integer targets, and squared error for floats.
        network: A Cell from losses ``[n, 1]`` to the logits of their weights, such as the paper's
            perceptron. By default a radial basis network of the loss's logarithm, which starts at
            equal weights and cannot saturate.
        inner_optimizer: By default SGD at 0.05 with momentum 0.9.
        inner_steps: Inner steps for each outer step.
        outer_lr: Adam's rate for the network. For a perceptron, lower it to about 0.001.
        method: By default :class:`~boat_ms.Unroll`.
        callbacks: Callbacks for the outer steps.
        **inner_options: Passed to :class:`~boat_ms.InnerOptimizer`.

    Example:
        >>> from mindspore import nn
        >>> from boat_ms import datasets, recipes
        >>> pixels, labels = datasets.load_digits()
        >>> inputs = (pixels - pixels.mean(axis=0)) / 16
        >>> noisy, wrong = datasets.corrupt_labels(labels[:1000], 0.4)
        >>> train, trusted = (inputs[:1000], noisy), (inputs[-100:], labels[-100:])
        >>> weighter = recipes.SampleWeighter(nn.Dense(64, 10))
        >>> history = weighter.fit([train], [trusted], steps=200, progress=False)
        >>> weights = weighter.weights(train)
        >>> bool(weights[wrong].mean() < weights[~wrong].mean() / 2)
        True
    """

    def __init__(
        self,
        model: nn.Cell,
        *,
        loss: Criterion | None = None,
        network: nn.Cell | None = None,
        inner_optimizer: Any = None,
        inner_steps: int = 1,
        outer_lr: float = 0.1,
        method: Method | None = None,
        callbacks: Iterable[Any] | None = None,
        **inner_options: Any,
    ) -> None:
        refuse(inner_options, steps="inner_steps")
        parameters, losses = trainable(model, inner_optimizer), each_loss(loss)
        bounds = Box(-_GREATEST_LOGIT, _GREATEST_LOGIT) if network is None else None
        network = _RadialBasis() if network is None else network
        if not isinstance(network, nn.Cell) or not network.trainable_params():
            raise BoatTypeError(f"`network` must be a Cell with parameters, not {network!r}.")
        self._losses = losses

        def weighted(batch: Any, hyper: Any, model: Any) -> Tensor:
            each = losses(batch, model)
            # Not normalised: one step gains most from the hardest sample, which would get it all.
            return (ops.sigmoid(_logits(hyper, ops.stop_gradient(each))) * each).mean()

        if inner_optimizer is None:
            inner_optimizer = nn.SGD(parameters, 0.05, momentum=0.9)
        rate = checks.number("outer_lr", outer_lr, positive=True)
        super().__init__(
            network,
            without_dropout(mean_loss(loss)),
            # The hypergradient is as small as the inner rate; the usual epsilon would stall it.
            adam(network.trainable_params(), rate, beta2=0.99, eps=1e-15),
            InnerOptimizer(model, weighted, inner_optimizer, steps=inner_steps, **inner_options),
            method=Unroll() if method is None else method,
            callbacks=callbacks,
            constraints=bounds,
        )

    def weight_at(self, losses: ArrayLike) -> np.ndarray:
        """The weight, from 0 to 1, that a sample with each of these losses gets."""
        given = Tensor(as_array(losses, "losses"), ms.float32)
        with switched(self.model, statistics=False, others=False):
            return np.array(ops.sigmoid(_logits(self.model, given)).asnumpy())

    def weights(self, batch: Any) -> np.ndarray:
        """The weight of each sample of a batch, by its loss under the model as it predicts now."""
        model, parts = self.inner.model, take_apart(batch)
        with switched(model, statistics=self.inner.batch_norm == "batch", others=False):
            return self.weight_at(self._losses(parts.rebuilt(parts.tensors()), model))
