"""What the examples with pretrained models share. Their quick modes use the stand-ins here."""

import itertools
import os
from pathlib import Path

import numpy as np
from mindspore import Tensor, nn, ops

import boat_ms as boat
from boat_ms import datasets

TOY_WORDS, TOY_WIDTH = 61, 32


def add_options(parser, model):
    parser.add_argument(
        "--model", default=model, help="a name on Hugging Face, or a folder (default: %(default)s)"
    )
    parser.add_argument("--data", type=Path, help="the folder of CLINC150 (default: download)")


def pretrained(args, kind):
    """The model, of this class of mindone.transformers, and a function from texts to their ids."""
    if args.quick:
        model = TinyTransformer(generates=kind.endswith("LMHeadModel"))
        return model, lambda texts: [[int(word) for word in text.split()] for text in texts]
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # or it warns when the compiler starts
    try:
        from mindone import transformers
        from transformers import AutoTokenizer
    except ImportError as error:
        raise SystemExit(f'{error}. Run `pip install ".[pretrained]"`, or pass --quick.') from None
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = getattr(transformers, kind).from_pretrained(args.model)
    return model, lambda texts: tokenizer(list(texts))["input_ids"]


def clinc150(args, split, toy_texts=100):
    """The texts and their domains. Under --quick, each domain prefers six words of its own."""
    if not args.quick:
        data = datasets.load_clinc150(args.data, split=split)
        return data.texts, data.domains, data.domain_names
    rng = np.random.default_rng(list(split.encode()))
    domains = np.arange(10 * toy_texts, dtype=np.int32) // toy_texts
    own = 1 + 6 * domains[:, None] + rng.integers(6, size=(len(domains), 8))
    words = np.where(rng.random(own.shape) < 0.8, own, rng.integers(1, TOY_WORDS, own.shape))
    texts = [" ".join(map(str, row[: rng.integers(4, 9)])) for row in words]
    return np.array(texts, object), domains, tuple(f"domain {i}" for i in range(10))


class TinyTransformer(nn.Cell):
    """One random layer of attention, called as the real models are."""

    def __init__(self, generates):
        super().__init__()
        table = np.random.default_rng(0).normal(size=(TOY_WORDS, TOY_WIDTH)).astype(np.float32)
        self.embedding = nn.Embedding(TOY_WORDS, TOY_WIDTH, embedding_table=Tensor(table))
        self.c_attn = nn.Dense(TOY_WIDTH, 3 * TOY_WIDTH)
        self.head = nn.Dense(TOY_WIDTH, TOY_WORDS) if generates else None

    def construct(self, ids, attention_mask=None):
        x = self.embedding(ids)
        query, key, value = ops.chunk(self.c_attn(x), 3, -1)
        seen = Tensor(np.tri(ids.shape[1], dtype=np.float32))
        seen = seen if attention_mask is None else attention_mask[:, None, :]
        x = x + ops.softmax(query @ key.swapaxes(1, 2) / TOY_WIDTH**0.5 + 1e4 * (seen - 1)) @ value
        return (x if self.head is None else self.head(x),)


def fine_tune(model, loss, optimizer, batches, steps):
    """Ordinary training, for the baselines."""
    trainer = boat.InnerOptimizer(model, loss, optimizer)
    endless = itertools.chain.from_iterable(itertools.repeat(batches))
    for batch in itertools.islice(endless, steps):
        trainer.backward_step(batch)
