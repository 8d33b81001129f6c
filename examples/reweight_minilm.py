"""Fine-tuning a sentence encoder on wrong labels, with Meta-Weight-Net (Shu et al. 2019).

all-MiniLM-L6-v2 learns CLINC150's ten domains. Of the training labels 40% are wrong, and a few
other texts are trusted. It needs the `pretrained` extra; --quick uses a tiny random model instead.
"""

import _common
import _text
import numpy as np
from mindspore import Tensor, nn, ops

import boat_ms as boat
from boat_ms import datasets, func, plots, recipes

LENGTH, BATCH = 16, 32


class Classifier(nn.Cell):
    """A linear layer on the mean of the tokens' vectors."""

    def __init__(self, encoder, width):
        super().__init__()
        self.encoder, self.head = encoder, nn.Dense(width, 10, "zeros", "zeros")

    def construct(self, ids, mask):
        hidden = self.encoder(ids, attention_mask=mask)[0]
        return self.head((hidden * mask[:, :, None]).sum(axis=1) / mask.sum(axis=1)[:, None])


def build(args):
    """The classifier, in which only the head and the top layers train, and the tokenizer."""
    encoder, tokenize = _text.pretrained(args, "BertModel")
    if args.quick:
        return Classifier(encoder, _text.TOY_WIDTH), tokenize
    for parameter in encoder.get_parameters():
        parameter.requires_grad = False
    for layer in list(encoder.encoder.layer)[-args.layers :]:
        for parameter in layer.get_parameters():
            parameter.requires_grad = True
    return Classifier(encoder, encoder.config.hidden_size), tokenize


def padded(tokenize, texts):
    """Ids and mask at one length, so that one compiled graph serves all batches."""
    ids, mask = np.zeros((len(texts), LENGTH), np.int32), np.zeros((len(texts), LENGTH), np.float32)
    for row, tokens in enumerate(tokenize(texts)):
        kept = tokens[:-1][: LENGTH - 1] + tokens[-1:]  # the last one is the separator
        ids[row, : len(kept)], mask[row, : len(kept)] = kept, 1
    return ids, mask


def load(args, tokenize):
    """The noisy set, which of its labels are wrong, the trusted set and the set to judge on."""
    texts, labels, _ = _text.clinc150(args, "train")
    order = np.random.default_rng(args.seed).permutation(len(texts))
    trusted = np.concatenate([order[labels[order] == k][: args.trusted] for k in range(10)])
    rows = order[~np.isin(order, trusted)][: args.samples]
    noisy, wrong = datasets.corrupt_labels(labels[rows], 0.4, classes=10, seed=args.seed)
    others, answers, _ = _text.clinc150(args, "validation" if args.tuning else "test")
    sets = (texts[rows], noisy), (texts[trusted], labels[trusted]), (others, answers)
    return wrong, *((*padded(tokenize, x), y) for x, y in sets)


def judge(model, ids, mask, labels):
    """A function that gives the model's accuracy. ``func`` compiles the prediction, once."""
    predict = func.vmap(lambda ids, mask: model(ids[None], mask[None])[0])
    parts = [
        (Tensor(ids[start : start + 100]), Tensor(mask[start : start + 100]))
        for start in range(0, len(ids), 100)
    ]

    def accuracy():
        logits = np.concatenate([predict(*part).asnumpy() for part in parts])
        return float((logits.argmax(axis=1) == labels).mean())

    return accuracy


def cross_entropy(batch, hyper, model):
    return ops.cross_entropy(model(batch[0], batch[1]), batch[2])


def adam(model, rate, steps):
    """The head is new, so it gets a higher rate than the encoder."""
    groups = [
        {"params": model.encoder.trainable_params(), "lr": _common.cosine(rate, steps)},
        {"params": model.head.trainable_params(), "lr": _common.cosine(0.01, steps)},
    ]
    return nn.Adam(groups)


@boat.supply_kernels()
def main(argv=None):
    parser = _common.parser(__doc__, "reweight_minilm")
    _text.add_options(parser, "sentence-transformers/all-MiniLM-L6-v2")
    add = parser.add_argument
    add("--samples", type=_common.positive, default=3000, help="training texts, to 14,900")
    add("--trusted", type=_common.positive, default=10, help="trusted texts of each domain")
    add("--layers", type=_common.positive, default=1, help="top layers to train, of six")
    add("--steps", type=_common.positive, default=300, help="training steps")
    args = _common.start(parser, argv)
    if args.quick:
        args.trusted = 3
    model, tokenize = build(args)
    wrong, train, trusted, test = load(args, tokenize)
    start = [parameter * 1 for parameter in model.trainable_params()]

    def batches(data):
        return recipes.Batches(*data, size=BATCH, seed=args.seed)

    weighter = recipes.SampleWeighter(model, inner_optimizer=adam(model, 1e-3, args.steps))
    weighter.fit(batches(train), batches(trusted), steps=args.steps)
    accuracy = judge(model, *test)
    figures = {"learned weights": accuracy()}
    weights, wrong = weighter.weights([array[:500] for array in train]), wrong[:500]

    both = [np.concatenate(pair) for pair in zip(train, trusted, strict=True)]
    for name, data, rate, steps in [
        ("plain fine-tuning on both sets", both, 1e-3, args.steps),
        ("the trusted set alone", trusted, 1e-3, max(args.steps // 4, 1)),
    ]:
        for parameter, value in zip(model.trainable_params(), start, strict=True):
            ops.assign(parameter, value)
        _text.fine_tune(model, cross_entropy, adam(model, rate, steps), batches(data), steps)
        figures[name] = accuracy()
    for name, value in figures.items():
        print(f"Accuracy with {name}: {value:.2%}")
    groups = {"right labels": weights[~wrong], "wrong labels": weights[wrong]}
    for name, values in groups.items():
        print(f"Mean weight of {name}: {values.mean():.3f}")
    plots.histograms(groups, xlabel="learned weight").savefig(args.output)
    return figures


if __name__ == "__main__":
    main()
