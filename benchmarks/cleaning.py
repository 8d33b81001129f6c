"""LabelCleaner's defaults beside cleanlab, with one convolutional network on Fashion-MNIST.

Of 5,000 training labels, 40% are wrong, and 500 other samples are trusted. cleanlab gets
out-of-fold probabilities from five copies of the network, each trained on the trusted samples too.
It needs `pip install cleanlab`.
"""

import argparse
from pathlib import Path

import mindspore as ms
import numpy as np
from cleanlab.filter import find_label_issues
from mindspore import Tensor, nn, ops

import boat_ms as boat
from boat_ms import datasets, recipes

EPOCHS = 10


def network() -> nn.Cell:
    layers = []
    for given, made in (1, 16), (16, 32):
        layers += [nn.Conv2d(given, made, 3, 2), nn.BatchNorm2d(made), nn.ReLU()]
    return nn.SequentialCell([*layers, nn.Flatten(), nn.Dense(32 * 7 * 7, 10)]).set_train()


def probabilities(inputs: np.ndarray, labels: np.ndarray, asked: np.ndarray) -> np.ndarray:
    model, batches = network(), recipes.Batches(inputs, labels)
    run = [batch for _ in range(EPOCHS) for batch in batches]
    rates = (0.02 * np.linspace(1, 0, len(run))).tolist()
    sgd = nn.SGD(model.trainable_params(), rates, momentum=0.9, weight_decay=0.003)
    trainer = boat.InnerOptimizer(
        model, lambda batch, _, m: ops.cross_entropy(m(batch[0]), batch[1]), sgd, batch_norm="batch"
    )
    with trainer.adapted(run[0], steps=len(run), later_batches=run[1:]):
        return ops.softmax(model(Tensor(asked)), 1).asnumpy()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="the folder of the IDX files (default: download)")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    ms.set_seed(args.seed)
    images, labels = datasets.load_fashion_mnist(args.data)
    # The first and the last 5,000 images serve only to choose settings.
    rows = 5000 + np.random.default_rng(args.seed).permutation(50_000)[:5500]
    pixels = ((images[rows] - images[rows].mean()) / images[rows].std()).astype(np.float32)[:, None]
    inputs, trusted = pixels[:5000], (pixels[5000:], labels[rows[5000:]])
    noisy, wrong = datasets.corrupt_labels(labels[rows[:5000]], 0.4, seed=args.seed)

    cleaner = recipes.LabelCleaner(network(), (inputs, noisy), trusted, seed=args.seed)
    cleaner.fit(epochs=EPOCHS, progress=False)
    folds = []
    for fold in range(5):
        rest = np.arange(5000) // 1000 != fold
        own = np.r_[inputs[rest], trusted[0]], np.r_[noisy[rest], trusted[1]]
        folds.append(probabilities(*own, inputs[~rest]))
    found = {"LabelCleaner": cleaner.suspects()}
    for rule in "prune_by_noise_rate", "predicted_neq_given":
        flags = find_label_issues(noisy, np.concatenate(folds), filter_by=rule, n_jobs=1)
        found[f"cleanlab, {rule}"] = np.flatnonzero(flags)
    for name, suspects in found.items():
        print(f"{name}: F1 {2 * wrong[suspects].sum() / (len(suspects) + wrong.sum()):.3f}")


if __name__ == "__main__":
    main()
