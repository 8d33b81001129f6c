"""Data sets, task samplers and label noise for examples and experiments, as NumPy arrays."""

from boat_ms.datasets._clinc150 import Clinc150, load_clinc150
from boat_ms.datasets._digits import load_digits
from boat_ms.datasets._fashion_mnist import load_fashion_mnist
from boat_ms.datasets._noise import corrupt_labels
from boat_ms.datasets._omniglot import Omniglot, load_omniglot
from boat_ms.datasets._tasks import FewShotTasks, SinusoidTasks

__all__ = [
    "Clinc150",
    "FewShotTasks",
    "Omniglot",
    "SinusoidTasks",
    "corrupt_labels",
    "load_clinc150",
    "load_digits",
    "load_fashion_mnist",
    "load_omniglot",
]
