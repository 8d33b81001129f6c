"""An L2 penalty for each feature, against random search over one penalty in the same time.

The data are digits with 192 features of pure noise beside their 64 pixels.
"""

import time

import _common
import numpy as np
from mindspore import Parameter, Tensor, nn, ops

import boat_ms as boat
from boat_ms import plots


class Penalties(nn.Cell):
    def __init__(self, features):
        super().__init__()
        self.log = Parameter(-4 * ops.ones(features), name="log")


def val_loss(batch, hyper, model):
    return ops.cross_entropy(model(batch[0]), batch[1])


def train_loss(batch, hyper, model):
    return val_loss(batch, hyper, model) + (ops.exp(hyper.log) * ops.square(model.weight)).sum() / 2


def problem(features):
    model, hyper = nn.Dense(features, 10, "zeros", "zeros"), Penalties(features)
    sgd = nn.SGD(model.trainable_params(), 0.5, momentum=0.9)
    inner = boat.InnerOptimizer(model, train_loss, sgd, steps=20)
    adam, bounds = nn.Adam(hyper.trainable_params(), 0.1), boat.Box(-10.0, 1.0)
    return boat.OuterOptimizer(hyper, val_loss, adam, inner, method=boat.CG(), constraints=bounds)


def load(args):
    """The training, validation and test sets."""
    rng = np.random.default_rng(args.seed)
    return [
        (np.c_[x, rng.normal(0, 0.3, (len(x), 192))].astype(np.float32), y)
        for x, y in _common.digits(args, 300, 600)
    ]


def compare(args, sets, model, penalties, budget):
    """Search over one penalty for `budget` seconds, and report both results."""
    (train, val, test), rng = sets, np.random.default_rng(args.seed)
    search, trials = problem(256), []
    search.evaluate(train, val, steps=200)  # the search gets its compiling for free
    begun = time.perf_counter()
    while len(trials) < 10 or (time.perf_counter() - begun < budget and not args.quick):
        ops.assign(search.model.log, ops.ones(256) * (value := rng.uniform(-10, 1)))
        trials.append((search.evaluate(train, val, steps=200)[0], value))
    ops.assign(search.model.log, ops.ones(256) * min(trials)[1])
    search.inner.adapt(train, steps=200)

    models = {"per feature": model, "random search": search.inner.model}
    losses = {name: float(val_loss([*map(Tensor, test)], None, m)) for name, m in models.items()}
    print(f"Test loss with a penalty per feature ({budget:.1f} s): {losses['per feature']:.4f}")
    print(f"Test loss with the best of {len(trials)} single ones: {losses['random search']:.4f}")
    log = penalties.log.asnumpy()
    groups = {"pixels": log[:64], "noise": log[64:]}
    plots.histograms(groups, xlabel="logarithm of the learned penalty").savefig(args.output)
    return losses


def main(argv=None):
    parser = _common.parser(__doc__, "l2_per_feature")
    parser.add_argument("--steps", type=_common.positive, default=50, help="outer steps")
    args = _common.start(parser, argv)
    sets, outer, begun = load(args), problem(256), time.perf_counter()
    outer.fit([sets[0]], [sets[1]], steps=args.steps)
    return compare(args, sets, outer.inner.model, outer.model, budget=time.perf_counter() - begun)


if __name__ == "__main__":
    main()
