"""A Lasso with a penalty for each feature, against scikit-learn's LassoCV with one for all.

Of 100 correlated features, 8 matter. Both see the same 200 samples and the same five folds. The
penalties follow the hypergradient of the cross-validation error. They start at four times
LassoCV's: from there they fall for the features that matter, while from LassoCV's own they would
fit the noise.
"""

import _common
import numpy as np
from mindspore import Parameter, nn, ops
from sklearn.linear_model import LassoCV
from sklearn.model_selection import KFold

import boat_ms as boat
from boat_ms import plots

FEATURES, RELEVANT, SAMPLES = 100, 8, 200


def load(args):
    """The samples to learn from, and those to judge on."""
    random = np.random.default_rng(args.seed)
    truth = np.zeros(FEATURES)
    truth[random.permutation(FEATURES)[:RELEVANT]] = random.choice(
        [-1, 1], RELEVANT
    ) * random.uniform(0.5, 2, RELEVANT)
    root = np.linalg.cholesky(0.5 ** np.abs(np.subtract.outer(*[np.arange(FEATURES)] * 2)))
    inputs = [random.normal(size=(n, FEATURES)) @ root.T for n in (SAMPLES, 5000, 5000)]
    own, validation, test = ((x, x @ truth + random.normal(size=len(x))) for x in inputs)
    return own, validation if args.tuning else test


def squared_error(batch, hyper, model):
    return ((model(batch[0])[:, 0] - batch[1]) ** 2).mean() / 2


def main(argv=None):
    parser = _common.parser(__doc__, "weighted_lasso")
    parser.add_argument("--steps", type=_common.positive, default=20, help="outer steps")
    args = _common.start(parser, argv)
    (inputs, targets), held_out = load(args)
    single = LassoCV(cv=KFold(5), fit_intercept=False).fit(inputs, targets)

    model = nn.Dense(FEATURES, 1, "zeros", has_bias=False)
    log_penalty = Parameter(
        ops.ones(FEATURES) * float(np.log(4 * single.alpha_)), name="log_penalty"
    )
    rate = float(0.7 * SAMPLES / np.linalg.norm(inputs, 2) ** 2)
    sgd = nn.SGD(model.trainable_params(), rate)
    inner = boat.InnerOptimizer(model, squared_error, sgd, steps=500, prox=boat.L1(ops.exp))
    descent = nn.SGD([log_penalty], 10.0)
    outer = boat.OuterOptimizer(log_penalty, squared_error, descent, inner, method=boat.CG(50))

    def error(weights):
        return float(np.mean((held_out[0] @ weights - held_out[1]) ** 2))

    folds = zip(*KFold(5).split(inputs), strict=True)
    train, val = (boat.Tasks([(inputs[rows], targets[rows]) for rows in part]) for part in folds)
    errors = []
    for _ in range(5 if args.quick else args.steps):
        outer.step(train, val)
        with inner.adapted((inputs, targets)):
            weights = model.weight.asnumpy()[0].copy()
        errors.append(error(weights))

    figures = {"weighted Lasso": errors[-1], "LassoCV": error(single.coef_)}
    for (name, value), found in zip(figures.items(), (weights, single.coef_), strict=True):
        print(f"{name}: test error {value:.4f}, with {np.count_nonzero(found)} features")
    series = {"weighted Lasso": errors, "LassoCV": [figures["LassoCV"]] * len(errors)}
    plots.curves(series, ylabel="mean squared error").savefig(args.output)
    return figures


if __name__ == "__main__":
    main()
