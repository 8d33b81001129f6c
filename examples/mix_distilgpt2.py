"""Learning a mixture of text sources for a language model.

distilgpt2 trains with LoRA on CLINC150's ten domains and on one source of scrambled text. The
target is 60% one domain and 40% another, which the mixer is not told. It needs the `pretrained`
extra; --quick uses a tiny random model instead.
"""

import _common
import _text
import numpy as np
from mindspore import Parameter, Tensor, nn, ops
from tqdm.auto import tqdm

import boat_ms as boat
from boat_ms import func, plots, recipes

LENGTH, RANK = 12, 8
#: The target's shares, by the number of the domain: banking, and kitchen_and_dining.
TARGET = {1: 0.6, 4: 0.4}


class LoRA(nn.Cell):
    """A frozen layer from n to 3n features, plus a trained one of low rank (Hu et al. 2022)."""

    def __init__(self, layer, rng):
        super().__init__()
        narrow, wide = sorted(layer.weight.shape)
        self.layer = layer
        self.down = Parameter(np.float32(rng.normal(0, narrow**-0.5, (narrow, RANK))))
        self.up = Parameter(np.zeros((RANK, wide), np.float32))

    def construct(self, x):
        return self.layer(x) + x @ self.down @ self.up


def build(args):
    """The model, in which only adapters on the attention's inputs train, and the tokenizer."""
    model, tokenize = _text.pretrained(args, "GPT2LMHeadModel")
    for parameter in model.get_parameters():
        parameter.requires_grad = False
    rng = np.random.default_rng(args.seed)
    for cell in [cell for _, cell in model.cells_and_names() if hasattr(cell, "c_attn")]:
        cell.c_attn = LoRA(cell.c_attn, rng)
    model.update_parameters_name()
    return model, tokenize


def rows_by_domain(args, split, tokenize, rng):
    """Each domain's texts, shuffled, one to a line, and cut into rows that need no padding."""
    texts, domains, names = _text.clinc150(args, split, toy_texts=2500)
    (newline,), found = [[0]] if args.quick else tokenize(["\n"]), {}
    for number, name in enumerate(names):
        lines = tokenize(rng.permutation(texts[domains == number]))
        tokens = np.int32([token for line in lines for token in newline + line])
        found[name] = tokens[: len(tokens) // (LENGTH + 1) * (LENGTH + 1)].reshape(-1, LENGTH + 1)
    return found


def target_of(rows, count):
    parts = list(rows.values())
    return np.concatenate([parts[k][: round(share * count)] for k, share in TARGET.items()])


def shifted(rows):
    return rows[:, :-1], rows[:, 1:]


def token_losses(outputs, targets):
    logits = outputs[0].reshape(targets.size, -1)
    return ops.cross_entropy(logits, targets.reshape(-1), reduction="none").reshape(targets.shape)


def mean_loss(batch, hyper, model):
    return token_losses(model(batch[0]), batch[1]).mean()


def judge(model, rows):
    """A function that gives the model's nats for each token. ``func`` compiles it, once."""
    each = func.vmap(lambda row: mean_loss(shifted(row[None]), None, model))
    parts = [Tensor(rows[start : start + 50]) for start in range(0, len(rows), 50)]
    return lambda: float(np.concatenate([each(part).asnumpy() for part in parts]).mean())


@boat.supply_kernels()
def main(argv=None):
    parser = _common.parser(__doc__, "mix_distilgpt2")
    _text.add_options(parser, "distilbert/distilgpt2")
    parser.add_argument("--steps", type=_common.positive, default=120, help="training steps")
    parser.add_argument("--batch", type=_common.positive, default=36, help="rows, from 11")
    args = _common.start(parser, argv)
    (model, tokenize), rng = build(args), np.random.default_rng(args.seed)
    start = [parameter * 1 for parameter in model.trainable_params()]

    # The mixer's target is taken out of the training texts, so that no source has it.
    rows = rows_by_domain(args, "train", tokenize, rng)
    held = 300
    target = target_of(rows, held / max(TARGET.values()))
    sources = {name: part[held:] for name, part in rows.items()}
    tokens = np.concatenate(list(sources.values()))
    sources["scrambled"] = rng.choice(tokens.ravel(), (len(tokens) // 10, LENGTH + 1))
    split = "validation" if args.tuning else "test"
    test = target_of(rows_by_domain(args, split, tokenize, np.random.default_rng(0)), held)

    def adam():
        rates = _common.cosine(0.05 if args.quick else 0.005, args.steps)
        return nn.Adam(model.trainable_params(), rates)

    test_loss = judge(model, test)
    figures = {"loss before training": test_loss()}
    mixer = recipes.DataMixer(
        model,
        {name: shifted(part) for name, part in sources.items()},
        shifted(target),
        loss=token_losses,
        batch_size=args.batch,
        inner_optimizer=adam(),
        outer_lr=_common.cosine(0.2, args.steps),
        seed=args.seed,
    )
    path = [mixer.weights()]
    for _ in tqdm(range(args.steps), unit="step"):
        mixer.fit(steps=1, progress=False)
        path.append(mixer.weights())
    figures["loss with the learned mixture"] = test_loss()

    for parameter, value in zip(model.trainable_params(), start, strict=True):
        ops.assign(parameter, value)
    fewest = min(map(len, sources.values()))
    uniform = np.concatenate([part[:fewest] for part in sources.values()])
    batches = recipes.Batches(*shifted(uniform), size=args.batch, seed=args.seed)
    _text.fine_tune(model, mean_loss, adam(), batches, args.steps)
    figures["loss with uniform mixing"] = test_loss()

    print("Weights:", ", ".join(f"{name} {value:.3f}" for name, value in path[-1].items()))
    for name, value in figures.items():
        print(f"Target {name}: {value:.3f}")
    named = [*(list(sources)[k] for k in TARGET), "scrambled"]
    series = {name: np.array([weights[name] for weights in path]) for name in named}
    series["the other eight together"] = 1 - sum(series.values())
    plots.curves(series, x=range(len(path)), ylabel="weight").savefig(args.output)
    return figures | {name: values[-1] for name, values in series.items()}


if __name__ == "__main__":
    main()
