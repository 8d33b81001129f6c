"""MAML on Omniglot, 5-way 1-shot (Finn, Abbeel and Levine 2017).

Of 1,623 characters, 1,100 train, 100 validate and 423 test, each in four rotations.
--quick uses the bundled digits.
"""

import itertools
from pathlib import Path

import _common
import numpy as np
from mindspore import nn

from boat_ms import datasets, plots, recipes


def dense(side, widths):
    layers, before = [nn.Flatten()], side * side
    for width in widths:
        layers += [nn.Dense(before, width, has_bias=False), nn.BatchNorm1d(width), nn.ReLU()]
        before = width
    return nn.SequentialCell(layers), before


def convolutional(side, widths):
    layers, before = [], 1
    for width in widths:
        layers += [nn.Conv2d(before, width, 3, stride=2), nn.BatchNorm2d(width), nn.ReLU()]
        before, side = width, (side + 1) // 2
    return nn.SequentialCell(*layers, nn.Flatten()), before * side * side


#: For each network: its builder, its widths, the tasks in a step, the steps and the peak rate.
NETWORKS = {
    "dense": (dense, [256, 128, 64, 64], 32, 40_000, 0.002),
    "conv": (convolutional, [64, 64, 64, 64], 8, 16_000, 0.002),
}


def characters(args):
    """Images as [classes, drawings, side, side], for training, validation and the test."""
    if args.quick:
        pixels, labels = datasets.load_digits()
        images = np.stack([pixels[labels == c][:20] for c in range(10)]).reshape(10, 20, 8, 8) / 16
        return images[:5], images[5:, :10], images[5:, 10:]
    images = datasets.load_omniglot(args.data).images
    train, validation, test = np.split(np.random.default_rng(0).permutation(images), [1100, 1200])
    shifts = itertools.product([-1, 0, 1] if args.shift else [0], repeat=2)
    return np.concatenate([np.roll(train, s, (2, 3)) for s in shifts], axis=1), validation, test


def main(argv=None):
    parser = _common.parser(__doc__, "maml_omniglot")
    add = parser.add_argument
    add("--data", type=Path, help="Omniglot's folder or npz (default: download)")
    add("--network", choices=NETWORKS, default="conv", help="(default: conv)")
    add("--steps", type=_common.positive, help="outer steps (default: by the network)")
    add("--no-shift", dest="shift", action="store_false", help="do not shift training images")
    add("--checkpoint", type=Path, help="a file to save to and resume from")
    args = _common.start(parser, argv)
    build, widths, tasks, steps, rate = NETWORKS[args.network]
    if args.quick:
        widths, tasks, steps = [16], 8, 40
    steps = args.steps or steps

    train, validation, test = characters(args)
    body, features = build(train.shape[-1], widths)
    # Classes are numbered at random, so the best head to start from favours none of them.
    model = nn.SequentialCell(body, nn.Dense(features, 5, "zeros", "zeros"))
    maml = recipes.FewShotLearner(model, "maml", inner_lr=0.4, outer_lr=_common.cosine(rate, steps))

    def sampler(images, seed=0):
        return datasets.FewShotTasks(images, ways=5, tasks=tasks, rotations=True, seed=seed)

    def validate():
        return maml.score(sampler(validation), tasks=40 if args.quick else 800).mean

    curve = _common.train(maml, sampler(train, args.seed), steps, validate, args.checkpoint)
    judged = sampler(validation if args.tuning else test, seed=1)
    result = maml.score(judged, tasks=80 if args.quick else 4000, steps=3)
    print(f"5-way 1-shot accuracy after 3 steps: {result}")
    series = {"validation accuracy": list(curve.values())}
    plots.curves(series, x=list(curve), xlabel="outer step").savefig(args.output)
    return {"accuracy": result.mean}


if __name__ == "__main__":
    main()
