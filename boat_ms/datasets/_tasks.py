"""Seeded samplers of few-shot tasks."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike

from boat_ms._support import checks
from boat_ms.datasets._checks import as_array
from boat_ms.errors import BoatTypeError, BoatValueError
from boat_ms.optimizers._data import EndlessError
from boat_ms.tasks import Tasks

__all__ = ["FewShotTasks", "SinusoidTasks"]


class _Sampler(ABC):
    def __init__(self, tasks: int, batches: int | None, seed: int) -> None:
        self._tasks = checks.count("tasks", tasks, 1)
        self._batches = None if batches is None else checks.count("batches", batches, 1)
        self._seed = checks.count("seed", seed)

    def batch(self, index: int) -> tuple[Tasks, Tasks]:
        """The support sets and query sets that iteration yields at ``index``."""
        # A generator per batch gives any batch without drawing those before it.
        return self._draw(np.random.default_rng([self._seed, checks.count("index", index)]))

    def __iter__(self) -> Iterator[tuple[Tasks, Tasks]]:
        return map(self.batch, itertools.islice(itertools.count(), self._batches))

    def __len__(self) -> int:
        if self._batches is None:
            raise EndlessError("This sampler never ends. Give it `batches=` for a length.")
        return self._batches

    def __bool__(self) -> bool:
        return True

    @abstractmethod
    def _draw(self, rng: np.random.Generator) -> tuple[Tasks, Tasks]: ...


class FewShotTasks(_Sampler):
    """Batches of N-way K-shot classification tasks.

    Iteration yields ``(support, query)``: two :class:`~boat_ms.Tasks` with one
    ``(images, labels)`` for each task, as ``OuterOptimizer.fit`` takes them. Every pass yields the
    same batches, and ``batch(i)`` gives the i-th. A task's classes are numbered from 0 in random
    order, and its support and query sets share no example.

    Images are float32, with uint8 scaled to [0, 1] and ``[H, W]`` given a channel axis. Labels
    are int32.

    Args:
        images: ``[classes, examples, ...]``; or ``[examples, ...]`` if ``labels`` is given.
        labels: The class of each example. Classes may differ in size.
        ways: Classes in a task.
        shots: Support examples of each class.
        queries: Query examples of each class. By default, ``shots``.
        tasks: Tasks in a batch.
        batches: Batches in a pass. By default there is no end.
        rotations: Count each class turned by 90°, 180° and 270° as three more classes.
        seed: The seed of the whole sequence.

    Example:
        >>> from boat_ms.datasets import FewShotTasks, load_digits
        >>> support, query = FewShotTasks(*load_digits(), ways=5, shots=2, tasks=4).batch(0)
        >>> len(support), support[0][0].shape
        (4, (10, 64))
    """

    def __init__(
        self,
        images: ArrayLike,
        labels: ArrayLike | None = None,
        *,
        ways: int = 5,
        shots: int = 1,
        queries: int | None = None,
        tasks: int = 1,
        batches: int | None = None,
        rotations: bool = False,
        seed: int = 0,
    ) -> None:
        super().__init__(tasks, batches, seed)
        self._ways = checks.count("ways", ways, 1)
        self._shots = checks.count("shots", shots, 1)
        self._examples = self._shots + checks.count(
            "queries", shots if queries is None else queries, 1
        )
        self._turns = 4 if rotations else 1
        self._images, classes = _flat_examples(images, labels)
        self._by_class = np.argsort(classes, kind="stable")
        names, self._counts = np.unique(classes, return_counts=True)
        self._starts = np.cumsum(self._counts) - self._counts

        if len(names) * self._turns < self._ways:
            raise BoatValueError(
                f"ways={ways} needs as many classes, but there are {len(names) * self._turns}."
            )
        if self._counts.min() < self._examples:
            raise BoatValueError(
                f"shots + queries is {self._examples}, but class {names[self._counts.argmin()]} "
                f"has only {self._counts.min()} examples. Ask for fewer, or leave it out."
            )
        shape = self._images.shape[1:]
        if rotations and (len(shape) < 2 or shape[-1] != shape[-2]):
            raise BoatValueError(
                f"rotations needs square images, [H, H] or [C, H, H], but they are {shape}."
            )

    def _draw(self, rng: np.random.Generator) -> tuple[Tasks, Tasks]:
        available = np.full(self._tasks, len(self._counts) * self._turns)
        classes, turns = np.divmod(_distinct(rng, available, self._ways), self._turns)
        places = self._starts[classes, None] + _distinct(rng, self._counts[classes], self._examples)
        images = self._images[self._by_class[places]]  # [tasks, ways, examples, ...]
        for turn in range(1, self._turns):
            images[turns == turn] = np.rot90(images[turns == turn], turn, axes=(-2, -1))
        return _labelled(images[:, :, : self._shots]), _labelled(images[:, :, self._shots :])


class SinusoidTasks(_Sampler):
    """Batches of the regression tasks y = A sin(x − φ) of Finn, Abbeel and Levine (2017).

    A is uniform in [0.1, 5], φ in [0, π] and x in [−5, 5]. Iteration yields
    ``(support, query)``: two :class:`~boat_ms.Tasks` with one ``(x, y)`` for each task, both
    float32 ``[n, 1]``. Every pass yields the same batches, and ``batch(i)`` gives the i-th.

    Args:
        shots: Support points of a task.
        queries: Query points of a task. By default, ``shots``.
        tasks: Tasks in a batch.
        batches: Batches in a pass. By default there is no end.
        seed: The seed of the whole sequence.

    Example:
        >>> from boat_ms.datasets import SinusoidTasks
        >>> support, query = SinusoidTasks(shots=5, tasks=25).batch(0)
        >>> len(support), support[0][0].shape
        (25, (5, 1))
    """

    def __init__(
        self,
        *,
        shots: int = 10,
        queries: int | None = None,
        tasks: int = 1,
        batches: int | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(tasks, batches, seed)
        self._shots = checks.count("shots", shots, 1)
        self._queries = checks.count("queries", shots if queries is None else queries, 1)

    def _draw(self, rng: np.random.Generator) -> tuple[Tasks, Tasks]:
        amplitude = rng.uniform(0.1, 5, (self._tasks, 1, 1))
        phase = rng.uniform(0, np.pi, (self._tasks, 1, 1))

        def points(count: int) -> Tasks:
            x = rng.uniform(-5, 5, (self._tasks, count, 1)).astype(np.float32)
            return Tasks.stacked((x, (amplitude * np.sin(x - phase)).astype(np.float32)))

        return points(self._shots), points(self._queries)


def _flat_examples(images: ArrayLike, labels: ArrayLike | None) -> tuple[np.ndarray, np.ndarray]:
    """All examples along one axis, and the class of each."""
    if isinstance(images, tuple) and len(images) == 2 and np.ndim(images[1]) == 1:
        raise BoatTypeError("Pass the arrays one by one: `FewShotTasks(images, labels)`.")
    data = as_array(images, "images")
    if data.dtype.kind not in "biuf":
        hint = " Pass its `images`." if hasattr(images, "images") else ""
        raise BoatTypeError(
            f"images must be an array of numbers, got {type(images).__name__}.{hint}"
        )
    if data.ndim < (3 if labels is None else 2):
        raise BoatValueError(
            "images must be [classes, examples, ...], or [examples, ...] with labels, "
            f"but their shape is {data.shape}."
        )
    if labels is None:
        classes = np.repeat(np.arange(len(data)), data.shape[1])
        data = data.reshape(len(classes), *data.shape[2:])
    else:
        classes = as_array(labels, "labels")
        if classes.shape != data.shape[:1]:
            raise BoatValueError(
                f"labels must hold one class for each of the {len(data)} images, "
                f"but their shape is {classes.shape}."
            )
    return (data[:, None] if data.ndim == 3 else data), classes


def _distinct(rng: np.random.Generator, sizes: np.ndarray, count: int) -> np.ndarray:
    """For each size, ``count`` different numbers below it, in random order.

    Floyd's algorithm, run on all sizes at once. Its cost does not depend on the sizes.
    """
    chosen = np.empty((*sizes.shape, count), np.int64)
    for step in range(count):
        top = sizes - count + step
        draw = rng.integers(top + 1)
        taken = (chosen[..., :step] == draw[..., None]).any(axis=-1)
        chosen[..., step] = np.where(taken, top, draw)
    return rng.permuted(chosen, axis=-1)


def _labelled(images: np.ndarray) -> Tasks:
    tasks, ways, each, *shape = images.shape
    inputs = images.astype(np.float32, order="C").reshape(tasks, ways * each, *shape)
    if images.dtype == np.uint8:
        inputs /= 255
    labels = np.tile(np.repeat(np.arange(ways, dtype=np.int32), each), (tasks, 1))
    return Tasks.stacked((inputs, labels))
