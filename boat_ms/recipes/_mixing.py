"""Learning in what proportions to train on several sources of data."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from mindspore import Tensor, nn, ops

from boat_ms._engine.frontend.batch import is_data
from boat_ms._support import checks
from boat_ms.datasets._checks import as_array
from boat_ms.errors import BoatTypeError, BoatValueError
from boat_ms.methods import Method, Unroll
from boat_ms.optimizers._data import EndlessError, Reshuffled
from boat_ms.optimizers._modes import without_dropout
from boat_ms.optimizers._results import History
from boat_ms.optimizers.inner import InnerOptimizer
from boat_ms.recipes._base import Recipe, refuse
from boat_ms.recipes._batches import Batches
from boat_ms.recipes._supervised import Criterion, adam, each_loss, holder, mean_loss, trainable

#: However many of its multiples are taken, they lie nearly evenly modulo one.
_GOLDEN = (5**0.5 - 1) / 2


def _arrays(data: Any, name: str) -> list[np.ndarray]:
    if not isinstance(data, tuple | list) or len(data) < 2 or not all(map(is_data, data)):
        raise BoatTypeError(
            f"{name} must be arrays (inputs, targets), or (first, second, ..., targets)."
        )
    arrays = [as_array(part, name) for part in data]
    lengths = {array.shape[:1] for array in arrays}
    if len(lengths) != 1 or lengths & {(), (0,)}:
        raise BoatValueError(
            f"{name} must have samples, with a row in each array, but its shapes are "
            f"{[array.shape for array in arrays]}."
        )
    return arrays


def _alike(sources: Mapping[Hashable, Any]) -> list[list[np.ndarray]]:
    """Each source's arrays, whose rows must fit into one batch."""
    found = [_arrays(data, f"The source {name!r}") for name, data in sources.items()]
    rows = [[(x.shape[1:], x.dtype.kind in "iub") for x in arrays] for arrays in found]
    for name, own, arrays in zip(sources, rows, found, strict=True):
        if own != rows[0]:
            first, other = (
                ", ".join(f"{x.dtype} {x.shape}" for x in a) for a in (found[0], arrays)
            )
            raise BoatValueError(
                f"The source {name!r} has {other}, but the first has {first}. They share batches, "
                "so give their rows one shape and kind of number: pad texts to one length."
            )
    return found


class _Stratified(Reshuffled):
    """Endless batches with a sample of every source, and the rest drawn by the present weights."""

    def __init__(
        self,
        sources: list[list[np.ndarray]],
        weights: Callable[[], np.ndarray],
        size: int,
        seed: int,
    ) -> None:
        self._sources, self._weights, self._size, self._seed = sources, weights, size, seed
        rng = np.random.default_rng(seed)
        self._orders, self._drawn = [rng.permutation(len(arrays[0])) for arrays in sources], 0

    def rewind(self) -> None:
        self._drawn = 0

    def __len__(self) -> int:
        raise EndlessError("A mixture's batches never end.")

    def __iter__(self) -> Iterator[tuple[np.ndarray, ...]]:
        return (self._draw() for _ in itertools.count())

    def _draw(self) -> tuple[np.ndarray, ...]:
        # A batch depends on its number and the weights alone, so that a checkpoint resumes exactly.
        self._drawn += 1
        rng, count = np.random.default_rng([self._seed, self._drawn]), len(self._sources)
        spare = self._size - count
        # Systematic sampling: each count is within one of its expectation.
        points = (rng.random() + np.arange(spare)) / max(spare, 1)
        chosen = np.searchsorted(np.cumsum(self._weights())[:-1], points)
        counts = 1 + np.bincount(chosen, minlength=count)
        parts = []
        for arrays, order, n in zip(self._sources, self._orders, counts, strict=True):
            # Readers that start far apart each move on by one, so that a sample returns late. A
            # source whose samples are repeated early would seem to be used up.
            starts = (np.arange(n) * _GOLDEN % 1 * len(order)).astype(int)
            rows = order[(starts + self._drawn) % len(order)]
            parts.append([array[rows] for array in arrays])
        shares = np.repeat(np.diag(self._size / counts), counts, axis=0).astype(np.float32)
        return (*map(np.concatenate, zip(*parts, strict=True)), shares)


class DataMixer(Recipe):
    """Trains a model on several sources while it learns the mixture that suits a target best.

    The inner loss is ``sum(weight[s] * mean loss on source s)``, where the weights are a softmax.
    The outer loss is the loss on the target, with dropout off. A batch has at least one sample of
    every source, so that a source can recover, and the rest are drawn by the present weights.

    With one inner step, a source gains weight when its gradient agrees with the target's, as in
    Fan et al. 2024, *DoGE: Domain Reweighting with Generalization Estimation*.

    Args:
        model: The Cell to train. It is changed.
        sources: A dict or a list of sources. Each is arrays ``(inputs, targets)`` or
            ``(first, second, ..., targets)``, with any number of rows of the same shapes.
        target: Such arrays, of the data that the model is meant for.
        loss: ``loss(outputs, targets)``, with the samples on its first axis. By default cross
            entropy for integer targets, and squared error for floats.
        batch_size: The samples in a training batch, and the most in one of the target. It must be
            at least the number of sources.
        inner_optimizer: By default SGD at 0.05 with momentum 0.9.
        inner_steps: Inner steps for each outer step.
        outer_lr: Adam's rate for the logits of the weights, or a list with one for each step.
        method: By default :class:`~boat_ms.Unroll`.
        callbacks: Callbacks for the outer steps.
        seed: Seeds the batches and dropout.
        **inner_options: Passed to :class:`~boat_ms.InnerOptimizer`.

    Example:
        >>> from mindspore import nn
        >>> from boat_ms import datasets, recipes
        >>> pixels, labels = datasets.load_digits()
        >>> inputs = (pixels - pixels.mean(axis=0)) / 16
        >>> sources = {"good": (inputs[:500], labels[:500]), "bad": (inputs[:500], labels[1:501])}
        >>> mixer = recipes.DataMixer(nn.Dense(64, 10), sources, (inputs[-200:], labels[-200:]))
        >>> history = mixer.fit(steps=100, progress=False)
        >>> mixer.weights()["bad"] < 0.1
        True
    """

    def __init__(
        self,
        model: nn.Cell,
        sources: Mapping[Any, Any] | Sequence[Any],
        target: Any,
        *,
        loss: Criterion | None = None,
        batch_size: int = 256,
        inner_optimizer: Any = None,
        inner_steps: int = 1,
        outer_lr: float | Sequence[float] = 0.05,
        method: Method | None = None,
        callbacks: Iterable[Any] | None = None,
        seed: int = 0,
        **inner_options: Any,
    ) -> None:
        refuse(inner_options, steps="inner_steps")
        parameters, losses = trainable(model, inner_optimizer), each_loss(loss)
        if not isinstance(sources, Mapping | list | tuple):
            raise BoatTypeError(
                f"`sources` must be a dict or a list, not {type(sources).__name__}."
            )
        named = sources if isinstance(sources, Mapping) else dict(enumerate(sources))
        if len(named) < 2:
            raise BoatValueError(f"A mixture needs at least two sources, not {len(named)}.")
        if checks.count("batch_size", batch_size) < len(named):
            raise BoatValueError(
                f"A batch of {batch_size} cannot hold a sample of each of {len(named)} sources. "
                "Raise `batch_size`; `micro_batch` bounds the memory."
            )
        self._names = list(named)
        self._train = _Stratified(
            _alike(named), self._mixture, batch_size, checks.count("seed", seed)
        )
        self._target = Batches(*_arrays(target, "`target`"), size=batch_size, seed=seed + 1)

        def mixed(batch: Any, hyper: Any, model: Any) -> Tensor:
            shares: Any = batch[-1] if isinstance(batch, tuple | list) and len(batch) > 2 else None
            if getattr(shares, "shape", ())[1:] != (len(named),):
                raise BoatValueError(
                    f"A training batch must end with the shares of its samples in the {len(named)} "
                    "sources: see `DataMixer.fit`."
                )
            each = losses(batch[:-1], model)
            return ((shares * ops.softmax(hyper.values[0])).sum(axis=1) * each).mean()

        if inner_optimizer is None:
            inner_optimizer = nn.SGD(parameters, 0.05, momentum=0.9)
        inner = InnerOptimizer(
            model, mixed, inner_optimizer, steps=inner_steps, seed=seed, **inner_options
        )
        logits = holder([np.zeros(len(named))], "source_logits")
        if isinstance(outer_lr, list | tuple):
            rate: Any = [checks.number("Each outer_lr", each) for each in outer_lr]
        else:
            rate = checks.number("outer_lr", outer_lr, positive=True)
        super().__init__(
            logits,
            without_dropout(mean_loss(loss)),
            # The hypergradient is as small as the inner rate; the usual epsilon would stall it.
            adam(logits.trainable_params(), rate, beta1=0.5, beta2=0.9, eps=1e-15),
            inner,
            method=Unroll() if method is None else method,
            callbacks=callbacks,
        )

    def fit(self, train_data: Any = None, val_data: Any = None, **options: Any) -> History:
        """As :meth:`OuterOptimizer.fit`, by default on the data that the mixer was given.

        Args:
            train_data: Other batches of ``(inputs, targets, shares)``, such as streamed ones. If
                ``k`` of the ``n`` samples come from source ``s``, their ``shares[:, s]`` are
                ``n / k``, and those of the other samples are 0.
            val_data: Other batches of the target.
            **options: ``steps``, and the rest.
        """
        self._check_mode(stacklevel=3)
        train = self._train if train_data is None else train_data
        return super().fit(train, self._target if val_data is None else val_data, **options)

    def weights(self) -> dict[Any, float]:
        """Each source's weight, by its key or its place in ``sources``. They start equal."""
        return dict(zip(self._names, self._mixture().tolist(), strict=True))

    def _mixture(self) -> np.ndarray:
        logits = self.model.values[0].asnumpy().astype(float)
        powers: np.ndarray = np.exp(logits - logits.max())
        return powers / float(powers.sum())
