"""Finding bad labels by learning a weight for each training sample."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops

from boat_ms._engine.frontend.batch import to_tensor
from boat_ms._support import checks
from boat_ms.errors import BoatValueError
from boat_ms.methods import Method, Unroll
from boat_ms.optimizers._data import Reshuffled
from boat_ms.optimizers._modes import switched, without_dropout
from boat_ms.optimizers._results import History
from boat_ms.optimizers.inner import InnerOptimizer
from boat_ms.recipes._base import Recipe, refuse
from boat_ms.recipes._batches import Batches, columns
from boat_ms.recipes._supervised import Criterion, criterion, holder, outputs_of, trainable
from boat_ms.utils import op_utils


class _Judging(Reshuffled):
    """Endless batches for the outer loss: trusted samples, and training inputs without labels."""

    def __init__(self, *sources: Batches) -> None:
        self._sources = sources

    def rewind(self) -> None:
        for source in self._sources:
            source.rewind()

    def __iter__(self) -> Iterator[tuple[np.ndarray, ...]]:
        endless = [itertools.chain.from_iterable(itertools.repeat(s)) for s in self._sources]
        return (sum(parts, ()) for parts in zip(*endless, strict=True))


def _balanced(weights: Tensor, labels: Tensor, classes: int) -> Tensor:
    """The weights, scaled to a mean near one within each class.

    Without this, whole classes rise and fall together, which drowns the evidence on single samples.
    One imagined sample of full weight leaves a class's only member a gradient.
    """
    member = ops.one_hot(labels.reshape(-1).astype(ms.int32), classes).astype(weights.dtype)
    scale = (member.sum(axis=0) + 1) / ((member * weights[:, None]).sum(axis=0) + 1)
    return weights * (member * scale).sum(axis=1)


def _clipped(grads: list[Tensor], hyper: Any, step: Tensor) -> list[Tensor]:
    scale = 0.5 * ops.rsqrt(ops.clamp(op_utils.l2_reg(grads), min=0.25))
    return [grad * scale for grad in grads]


class LabelCleaner(Recipe):
    """Learns a weight for each training sample, so that the model does well on trusted ones.

    The inner level trains ``model`` on the weighted loss. The outer loss is the loss on the trusted
    samples plus, for a classifier, ``confidence * (1 - greatest probability)`` on training inputs.
    A classifier's weights are rescaled within each class, so that they rank its samples and do not
    shift the balance of classes. Both levels draw minibatches. The outer loss is taken with
    dropout off.

    Franceschi et al. 2017, *Forward and Reverse Gradient-Based Hyperparameter Optimization*.

    Args:
        model: The Cell to train. It is changed.
        train: ``(inputs, labels)`` as arrays, or batches of them in a fixed order, such as an
            unshuffled ``mindspore.dataset`` pipeline, which are read into memory.
        trusted: The same, with labels known to be right.
        loss: ``loss(outputs, labels)``, with a value for each sample. By default cross entropy
            for integer labels, which makes the model a classifier, and squared error for floats.
        confidence: The factor of the term above, which needs no labels and keeps the weights from
            overfitting a small trusted set. By default 3 for a classifier, and otherwise 0.
        batch_size: The most samples in a batch.
        inner_optimizer: By default SGD at 0.1, with momentum 0.9 and weight decay 0.003. For a
            model with convolutions it clips the gradient's norm to 0.5, unless ``method`` or
            ``transform`` is given, when its rate is 0.02.
        inner_steps: Inner steps on each batch: by default 10, or 1 when the default optimizer
            trains convolutions.
        outer_lr: Adagrad's rate for the logits of the weights.
        method: By default :class:`~boat_ms.Unroll`.
        callbacks: Callbacks for the outer steps.
        seed: Seeds the batches and dropout.
        **inner_options: Passed to :class:`~boat_ms.InnerOptimizer`.

    Example:
        >>> from mindspore import nn
        >>> from boat_ms import datasets, recipes
        >>> pixels, labels = datasets.load_digits()
        >>> inputs = (pixels - pixels.mean(axis=0)) / 16
        >>> noisy, wrong = datasets.corrupt_labels(labels[:1000], 0.5)
        >>> train, trusted = (inputs[:1000], noisy), (inputs[-100:], labels[-100:])
        >>> cleaner = recipes.LabelCleaner(nn.Dense(64, 10), train, trusted)
        >>> history = cleaner.fit(epochs=10, progress=False)
        >>> bool(wrong[cleaner.suspects()[:100]].mean() > 0.9)
        True
    """

    def __init__(
        self,
        model: nn.Cell,
        train: Any,
        trusted: Any,
        *,
        loss: Criterion | None = None,
        confidence: float | None = None,
        batch_size: int = 256,
        inner_optimizer: Any = None,
        inner_steps: int | None = None,
        outer_lr: float = 0.5,
        method: Method | None = None,
        callbacks: Iterable[Any] | None = None,
        seed: int = 0,
        **inner_options: Any,
    ) -> None:
        refuse(inner_options, steps="inner_steps")
        parameters, losses = trainable(model, inner_optimizer), criterion(loss)
        inputs, labels = columns(train, "train")
        rows = np.arange(labels.shape[0] if labels.ndim else 0, dtype=np.int32)
        self._train = Batches(inputs, labels, rows, size=batch_size, seed=seed)
        sources = [Batches(*columns(trusted, "trusted"), size=batch_size, seed=seed + 1)]
        classifier = loss is None and labels.dtype.kind != "f" and labels.size == len(rows)
        self._labelled = (inputs, labels.ravel(), batch_size) if classifier else None
        if confidence is None:
            confidence = 3.0 if classifier else 0.0
        if sureness := checks.number("confidence", confidence):
            sources.append(Batches(inputs, size=batch_size, seed=seed + 2))
        self._judging = _Judging(*sources)

        def weighted(batch: Any, hyper: Any, model: Any) -> Tensor:
            inputs, labels, rows = batch
            outputs = outputs_of(model, inputs)
            each = losses(outputs, labels)
            if each.shape[:1] != rows.shape:
                raise BoatValueError(
                    f"`loss` gave the shape {each.shape} for {rows.shape[0]} samples. It must give "
                    'a loss for each one: use reduction="none".'
                )
            weights = ops.sigmoid(ops.gather(hyper.values[0], rows, 0))
            if classifier:
                weights = _balanced(weights, labels, outputs.shape[1])
            return (weights * each.reshape(rows.shape[0], -1).mean(axis=1)).mean()

        def judged(batch: Any, hyper: Any, model: Any) -> Tensor:
            value = losses(outputs_of(model, batch[0]), batch[1]).mean()
            if len(batch) == 2:
                return value
            probabilities = ops.softmax(outputs_of(model, batch[2]), 1)
            return value + sureness * (1 - probabilities.amax(1).mean())

        # Ten plain steps on one batch make a convolutional network diverge, or learn it by heart.
        convolutional = inner_optimizer is None and any(q.ndim > 2 for q in parameters)
        inner_steps = (1 if convolutional else 10) if inner_steps is None else inner_steps
        if inner_optimizer is None:
            if clips := convolutional and method is None and "transform" not in inner_options:
                inner_options["transform"] = _clipped
            inner_rate = 0.1 if clips or not convolutional else 0.02
            inner_optimizer = nn.SGD(parameters, inner_rate, momentum=0.9, weight_decay=0.003)
        inner = InnerOptimizer(
            model, weighted, inner_optimizer, steps=inner_steps, seed=seed, **inner_options
        )
        scores = holder([np.zeros(len(rows))], "sample_scores")
        # Adagrad moves a score only when its sample is in the batch, and by an amount that does
        # not depend on the gradient's scale. So one rate suits any number of samples.
        rate = checks.number("outer_lr", outer_lr, positive=True)
        optimizer = nn.Adagrad(scores.trainable_params(), accum=1e-30, learning_rate=rate)
        method = Unroll() if method is None else method
        super().__init__(
            scores, without_dropout(judged), optimizer, inner, method=method, callbacks=callbacks
        )

    def fit(self, train_data: Any = None, val_data: Any = None, **options: Any) -> History:
        """As :meth:`OuterOptimizer.fit`, by default on the data that the cleaner was given.

        Args:
            train_data: Other batches of ``(inputs, labels, rows)``, such as augmented ones, where
                ``rows`` are the samples' places in ``train``.
            val_data: Other batches of trusted ``(inputs, labels)``.
            **options: ``epochs`` or ``steps``, and the rest.
        """
        self._check_mode(stacklevel=3)
        train = self._train if train_data is None else train_data
        return super().fit(train, self._judging if val_data is None else val_data, **options)

    def weights(self) -> np.ndarray:
        """Each training sample's weight, from 0 to 1. All start at one half."""
        return 0.5 + 0.5 * np.tanh(self.model.values[0].asnumpy() / 2)

    def suspects(self, threshold: float = 0.5, *, confirm: bool = True) -> np.ndarray:
        """The rows of ``train`` whose labels look wrong, the least trusted first.

        Args:
            threshold: List the samples whose weight is below this.
            confirm: For a classifier, leave out those whose label the model predicts. A low weight
                alone may mean only that a sample is of little use.
        """
        if checks.number("threshold", threshold) > 1:
            raise BoatValueError(f"threshold is a weight from 0 to 1, not {threshold}.")
        order = np.argsort(self.model.values[0].asnumpy(), kind="stable")
        rows = order[self.weights()[order] < threshold]
        if not confirm or self._labelled is None or not len(rows):
            return rows
        inputs, labels, size = self._labelled
        model = self.inner.model
        with switched(model, statistics=self.inner.batch_norm == "batch", others=False):
            guesses = [
                outputs_of(model, to_tensor(inputs[part])).asnumpy().argmax(axis=1).ravel()
                for part in np.array_split(rows, range(size, len(rows), size))
            ]
        return rows[np.concatenate(guesses) != labels[rows]]
