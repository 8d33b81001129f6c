"""Which training images made this prediction? Two answers, each held to real retraining.

Influence functions score a logistic model, against leaving out one image at a time. Replay
differentiates a small network's whole training run, against retrainings that each drop 1%.
--quick uses the bundled digits in place of 5,000 Fashion-MNIST images.
"""

from pathlib import Path

import _common
import numpy as np
from mindspore import Tensor, nn, ops
from scipy import stats

from boat_ms import datasets, plots, recipes


def load(args):
    """Centred training samples, and the queries."""
    if args.quick:
        train, held_out = _common.digits(args, 200)
        return train, [column[:3] for column in held_out]
    images, labels = datasets.load_fashion_mnist(args.data)
    rows = np.random.default_rng(args.seed).permutation(55_000)[:5000]
    held_out = images[55_000:], labels[55_000:]
    if not args.tuning:
        held_out = datasets.load_fashion_mnist(args.data, split="test")
    sets = [(images[rows], labels[rows]), [column[: args.queries] for column in held_out]]
    mean = images[rows].reshape(-1, 784).mean(axis=0)
    return [(((x.reshape(-1, 784) - mean) / 255).astype(np.float32), y) for x, y in sets]


def compare(recipe, queries, kept):
    """The predicted and the measured change of each query's loss, under each row of weights."""

    def losses(weights):
        with recipe.retrained(weights) as model:
            outputs = model(Tensor(queries[0].astype(np.float32)))
            return ops.cross_entropy(outputs, Tensor(queries[1]), reduction="none").asnumpy()

    measured = np.array([losses(weights) for weights in kept]) - losses(1.0)
    return (kept - 1) @ recipe.scores(*queries).T, measured


def mean_correlation(correlation, predicted, measured):
    return float(
        np.mean([correlation(*pair)[0] for pair in zip(predicted.T, measured.T, strict=True)])
    )


def main(argv=None):
    parser = _common.parser(__doc__, "attribution")
    add = parser.add_argument
    add("--data", type=Path, help="the folder of the IDX files (default: download)")
    add("--queries", type=_common.positive, default=20, help="predictions to attribute")
    args = _common.start(parser, argv)
    train, queries = load(args)
    (samples, features), random = train[0].shape, np.random.default_rng(args.seed)
    retrainings = 12 if args.quick else 100

    influence = recipes.Influence(nn.Dense(features, 10), train, weight_decay=0.01)
    influence.train()
    left_out = random.permutation(samples)[:retrainings]
    one_out = compare(influence, queries, 1.0 - (np.arange(samples) == left_out[:, None]))

    network = nn.SequentialCell(nn.Dense(features, 64), nn.Tanh(), nn.Dense(64, 10))
    sgd = nn.SGD(network.trainable_params(), 0.02, momentum=0.9)
    replay = recipes.Replay(
        network, train, inner_optimizer=sgd, epochs=6, batch_size=samples // 50, seed=args.seed
    )
    kept = random.permuted(np.tile(np.arange(samples) >= samples // 100, (retrainings, 1)), axis=1)
    subsets = compare(replay, queries, kept.astype(float))

    with replay.retrained() as model:
        accuracy = _common.accuracy(model, (np.float32(train[0]), train[1]))
    print(f"The network's training accuracy: {accuracy:.3f}")
    figures = {
        "Leave-one-out correlation of influence": mean_correlation(stats.pearsonr, *one_out),
        "Linear datamodeling score of replay": mean_correlation(stats.spearmanr, *subsets),
    }
    for name, value in figures.items():
        print(f"{name}: {value:.4f}")
    order = np.argsort(subsets[1][:, 0])
    series = {"measured": subsets[1][order, 0], "predicted by replay": subsets[0][order, 0]}
    plots.curves(series, xlabel="retraining", ylabel="change in a query's loss").savefig(
        args.output
    )
    return figures


if __name__ == "__main__":
    main()
