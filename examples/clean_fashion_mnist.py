"""Hyper-cleaning Fashion-MNIST (the experiment of Liu et al. 2021).

Half of 5,000 training labels are wrong, and 5,000 trusted samples tell which.
--quick uses the bundled digits in their place. --paper treats the data as the authors do: plain
pixels, a "corrupted" label that may be right by chance, and a test set from the training file.
"""

from pathlib import Path

import _common
import numpy as np
from mindspore import nn, ops

import boat_ms as boat
from boat_ms import datasets, plots, recipes


class TwoLayers(nn.Cell):
    """The paper's linear model. Multiplying its two matrices first saves most of the work."""

    def __init__(self, features):
        super().__init__()
        self.first, self.second = nn.Dense(features, 300), nn.Dense(300, 10)

    def construct(self, x):
        return x @ (self.second.weight @ self.first.weight).T + self.second(self.first.bias[None])


def load(args):
    """Centred training, trusted and test sets."""
    if args.quick:
        return _common.digits(args, 750, 100)
    images, labels = datasets.load_fashion_mnist(args.data)
    # The last 5,000 training images serve only to choose settings.
    order = np.random.default_rng(args.seed).permutation(55_000)
    trusted, pool, spare = np.split(order, [5000, 45_000])
    rows = pool[: args.samples], trusted, slice(55_000, None) if args.tuning else spare
    sets = [(images[part], labels[part]) for part in rows]
    if not (args.tuning or args.paper):
        sets[2] = datasets.load_fashion_mnist(args.data, split="test")
    sets = [(x.reshape(-1, 784) / np.float32(255), y) for x, y in sets]
    if not args.paper:  # square roots, at one length: shape then counts for more than brightness
        sets = [(14 * np.sqrt(x / x.sum(axis=1, keepdims=True)), y) for x, y in sets]
    return [(x - sets[0][0].mean(axis=0), y) for x, y in sets]


def sgd(model, steps):
    """A falling rate lets the model settle, so that its last iterate can be tested."""
    rates = _common.cosine(0.05, steps)
    return nn.SGD(model.trainable_params(), rates, momentum=0.9, weight_decay=0.008)


def baseline(inputs, labels, steps):
    """The same model and optimizer, with no weights on the samples."""
    model, batches = TwoLayers(inputs.shape[1]), recipes.Batches(inputs, labels, size=1000)
    passes = steps // len(batches) + 1

    def loss(batch, hyper, model):
        return ops.cross_entropy(model(batch[0]), batch[1])

    trainer = boat.InnerOptimizer(model, loss, sgd(model, passes * len(batches)), steps=1)
    for _ in range(passes):
        for batch in batches:
            trainer.adapt(batch)
    return model


def main(argv=None):
    parser = _common.parser(__doc__, "clean_fashion_mnist")
    add = parser.add_argument
    add("--data", type=Path, help="the folder of the IDX files (default: download)")
    add("--samples", type=_common.positive, default=5000, help="training samples, to 40,000")
    add("--epochs", type=_common.positive, default=40, help="passes over the training samples")
    add("--paper", action="store_true", help="the authors' pixels, label noise and test set")
    add("--checkpoint", type=Path, help="a file to save to and resume from")
    args = _common.start(parser, argv)

    (inputs, labels), trusted, test = load(args)
    noisy, wrong = datasets.corrupt_labels(labels, 0.5, seed=args.seed)
    if args.paper:
        noisy[wrong] = np.random.default_rng([args.seed, 1]).integers(10, size=wrong.sum())
    batch_size, epochs = (250, 10) if args.quick else (1000, args.epochs)
    steps = epochs * len(recipes.Batches(noisy, size=batch_size))
    model = TwoLayers(inputs.shape[1])
    cleaner = recipes.LabelCleaner(
        model,
        (inputs, noisy),
        trusted,
        confidence=0.2,  # a large trusted set needs little of it
        batch_size=batch_size,
        inner_optimizer=sgd(model, 10 * steps),
        inner_steps=10,
        outer_lr=1.0,
        # The model learns from the trusted loss too, as IAPTT's does through its initialisation.
        method=boat.methods.GDA(alpha=0.6, decay=1.0),
        seed=args.seed,
    )
    _common.train(cleaner, None, steps, lambda: _common.accuracy(model, trusted), args.checkpoint)

    weights = cleaner.weights()
    kept, everything = weights >= 0.5, (np.r_[inputs, trusted[0]], np.r_[noisy, trusted[1]])
    figures = {
        "Accuracy": _common.accuracy(model, test),
        "F1 of keeping the right labels": 2 * kept[~wrong].sum() / (kept.sum() + (~wrong).sum()),
    }
    for name, data in ("without cleaning", everything), ("of the trusted samples alone", trusted):
        figures[f"Accuracy {name}"] = _common.accuracy(baseline(*data, 10 * steps), test)
    for name, value in figures.items():
        print(f"{name}: {100 * value:.2f}")
    groups = {"right labels": weights[~wrong], "corrupted labels": weights[wrong]}
    plots.histograms(groups, xlabel="learned weight").savefig(args.output)
    return figures


if __name__ == "__main__":
    main()
