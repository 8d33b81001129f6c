"""The demo: half the labels of some handwritten digits are wrong, and a cleaner finds them."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops
from PIL import Image, ImageDraw, ImageFont

from boat_ms import datasets, recipes
from boat_ms._support import checks
from boat_ms.errors import BoatValueError
from boat_ms.optimizers.inner import InnerOptimizer

_TRUSTED, _TEST = 100, 697
# The L2 penalties that suit right and half-wrong labels, as found on held-out training samples.
_CLEAN_PENALTY, _NOISY_PENALTY = 0.001, 0.02


@dataclass(frozen=True)
class Findings:
    #: Test accuracy for each way to train.
    accuracies: dict[str, float]
    #: Places in the training set, the least trusted first.
    suspects: np.ndarray
    noisy: np.ndarray
    wrong: np.ndarray

    @property
    def found(self) -> int:
        return int(self.wrong[self.suspects].sum())

    @property
    def f1(self) -> float:
        return 2 * self.found / (len(self.suspects) + int(self.wrong.sum()))


def split(seed: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The training, trusted and test rows. The test rows are the same for every seed."""
    rest, test = np.split(np.random.default_rng(0).permutation(1797), [-_TEST])
    train, trusted = np.split(np.random.default_rng(seed).permutation(rest), [-_TRUSTED])
    return train, trusted, test


def experiment(train: np.ndarray, trusted: np.ndarray, test: np.ndarray, seed: int) -> Findings:
    pixels, labels = datasets.load_digits()
    inputs = (pixels - pixels[train].mean(axis=0)) / 16
    noisy, wrong = datasets.corrupt_labels(labels[train], 0.5, seed=seed)

    cleaner = recipes.LabelCleaner(
        _classifier(), (inputs[train], noisy), (inputs[trusted], labels[trusted]), seed=seed
    )
    cleaner.fit(epochs=30)
    suspects = cleaner.suspects()

    model = _classifier()
    sgd = nn.SGD(model.trainable_params(), 1.0, momentum=0.9)
    trainer = InnerOptimizer(model, _weighted_loss, sgd, steps=200)

    def accuracy(given: np.ndarray, used: np.ndarray, penalty: float) -> float:
        """Of a new model, trained on the trusted samples and the training samples in use."""
        weights = np.r_[used, np.ones(len(trusted))]
        data = inputs[np.r_[train, trusted]], np.r_[given, labels[trusted]]
        with trainer.adapted((*data, weights / weights.sum(), penalty)):
            guesses = model(Tensor(inputs[test])).asnumpy().argmax(axis=1)
        return float((guesses == labels[test]).mean())

    every, kept = np.ones(len(train)), np.isin(np.arange(len(train)), suspects, invert=True)
    accuracies = {
        "without cleaning": accuracy(noisy, every, _NOISY_PENALTY),
        "trusted samples alone": accuracy(noisy, 0 * every, _CLEAN_PENALTY),
        "with cleaning": accuracy(noisy, kept, _CLEAN_PENALTY),
        "with the true labels": accuracy(labels[train], every, _CLEAN_PENALTY),
    }
    return Findings(accuracies, suspects, noisy, wrong)


def _classifier() -> nn.Cell:
    return nn.Dense(64, 10, weight_init="zeros", bias_init="zeros")


def _weighted_loss(batch: Any, hyper: Any, model: Any) -> Tensor:
    inputs, labels, weights, penalty = batch
    losses = ops.cross_entropy(model(inputs), labels, reduction="none")
    return (weights * losses).sum() + penalty * ops.square(model.weight).sum() / 2


def picture(pixels: np.ndarray, given: np.ndarray, true: np.ndarray) -> Image.Image:
    """A sheet of digits, each over its given and its true label."""
    columns, side, width, height, margin, top = 10, 64, 84, 108, 20, 48
    size = 2 * margin + columns * width - (width - side), top + -(-len(pixels) // columns) * height
    sheet = Image.new("RGB", size, "white")
    draw = ImageDraw.Draw(sheet)
    try:
        font = ImageFont.load_default(14)
    except (TypeError, ImportError):  # sizes need Pillow 10.1 with FreeType
        font = ImageFont.load_default()
    title = f"The {len(pixels)} least trusted training samples. Red: the given label is wrong."
    draw.text((margin, 14), title, "black", font)
    for i, digit in enumerate(pixels):
        x, y = margin + i % columns * width, top + i // columns * height
        tile = Image.fromarray((240 - 15 * digit.reshape(8, 8)).astype(np.uint8))
        sheet.paste(tile.resize((side, side), Image.Resampling.NEAREST), (x, y))
        colour = "black" if given[i] == true[i] else "firebrick"
        draw.text((x + 8, y + side + 2), f"given {given[i]}", colour, font)
        draw.text((x + 8, y + side + 18), f"true {true[i]}", "dimgray", font)
    return sheet


def run(seed: int, output: Path) -> Findings:
    """Print the figures and save the picture."""
    ms.set_seed(checks.count("--seed", seed))
    if output.is_dir() or output.suffix.lower() != ".png":
        raise BoatValueError(f"--output must name a .png file, not {output}.")
    output.parent.mkdir(parents=True, exist_ok=True)
    train, trusted, test = split(seed)
    print(
        f"Handwritten digits: {len(train):,} for training, half of them with a wrong label; "
        f"{len(trusted)} trusted; {len(test)} for the test.\n"
        "Learning a weight for each training sample. The first step compiles.",
        flush=True,
    )
    result = experiment(train, trusted, test, seed)
    print("\nTest accuracy")
    for name, value in result.accuracies.items():
        print(f"  {name:<24}{value:.1%}")
    print(
        f"\nFlagged {len(result.suspects)} labels, with {result.found} of the "
        f"{result.wrong.sum()} wrong ones: F1 {result.f1:.3f}"
    )
    pixels, labels = datasets.load_digits()
    worst = result.suspects[:40]
    picture(pixels[train[worst]], result.noisy[worst], labels[train[worst]]).save(output)
    print(f"The least trusted samples are drawn in {output}")
    return result
