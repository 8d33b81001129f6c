"""Three levels: pretrain, fine-tune, and learn which pretraining samples to ignore.

A network is pretrained on 600 digits, of which half are harmful: their labels are shifted by one.
A second is fine-tuned on 20 target samples, and drawn towards the first. The outer level weighs
each pretraining sample by the fine-tuned network's validation loss (Zhao et al. 2020, *Learning by
Ignoring*).
"""

import _common
import mindspore as ms
import numpy as np
from mindspore import Parameter, nn, ops

import boat_ms as boat
from boat_ms import op_utils, plots


def cross_entropy(batch, hyper, model):
    return ops.cross_entropy(model(batch[0]), batch[1])


def pretraining_loss(batch, scores, model):
    each = ops.cross_entropy(model(batch[0]), batch[1], reduction="none")
    return (2 * ops.sigmoid(scores) * each).mean() + 0.002 * op_utils.l2_reg(
        model.trainable_params()
    )


def chain(samples, rate):
    pretrained, tuned = (
        nn.SequentialCell(nn.Dense(64, 32), nn.Tanh(), nn.Dense(32, 10)) for _ in range(2)
    )
    op_utils.copy_parameter_from_list(tuned, pretrained.trainable_params())

    def fine_tuning_loss(batch, scores, model):
        pairs = zip(model.trainable_params(), pretrained.trainable_params(), strict=True)
        return cross_entropy(batch, scores, model) + 0.2 * op_utils.l2_reg(
            [a - b for a, b in pairs]
        )

    levels = [
        boat.InnerOptimizer(model, loss, nn.SGD(model.trainable_params(), 0.3, momentum=0.5))
        for model, loss in ((pretrained, pretraining_loss), (tuned, fine_tuning_loss))
    ]
    scores = Parameter(ops.zeros(samples), name="scores")
    adam = nn.Adam([scores], rate, eps=1e-12)
    return boat.OuterOptimizer(scores, cross_entropy, adam, levels)


def main(argv=None):
    parser = _common.parser(__doc__, "pretrain_finetune")
    parser.add_argument("--steps", type=_common.positive, default=100, help="outer steps")
    args = _common.start(parser, argv)
    sets = [(x.astype(np.float32), y) for x, y in _common.digits(args, 600, 20, 200)]
    (inputs, labels), target, validation, test = sets
    harmful = np.arange(600) % 2 == 1
    source = inputs, np.where(harmful, (labels + 1) % 10, labels)

    figures = {}
    for name, rate in ("equal weights", 0.0), ("learned weights", 0.1):
        ms.set_seed(args.seed)
        outer = chain(len(inputs), rate)
        outer.fit([[source, target]], [validation], steps=40 if args.quick else args.steps)
        figures[f"Accuracy with {name}"] = _common.accuracy(outer.inner.model, test)
    weights = ops.sigmoid(outer.model).asnumpy()
    groups = {"sound samples": weights[~harmful], "harmful samples": weights[harmful]}
    figures |= {f"Mean weight of {name}": float(group.mean()) for name, group in groups.items()}
    for name, value in figures.items():
        print(f"{name}: {value:.3f}")
    plots.histograms(groups, xlabel="learned weight").savefig(args.output)
    return figures


if __name__ == "__main__":
    main()
