"""A small DARTS search (Liu, Simonyan and Yang 2019) for a convolutional cell, on digits.

Each edge mixes six operations by a softmax of outer variables. Each node then keeps its two
strongest edges. That cell is trained from the start, and so are random cells of the same form.
"""

import _common
import numpy as np
from mindspore import Parameter, nn, ops
from tqdm.auto import tqdm

import boat_ms as boat
from boat_ms import plots, recipes

OPERATIONS = ["none", "skip", "max pool", "average pool", "separable conv", "dilated conv"]
WIDTH = 8


def normalised(*layers):
    """No learned scale, which could undo the mix. Testing uses the batch's statistics too."""
    return nn.SequentialCell(*layers, nn.BatchNorm2d(WIDTH, affine=False)).set_train()


def convolution(dilation):
    depthwise = nn.Conv2d(WIDTH, WIDTH, 3, dilation=dilation, group=WIDTH)
    return normalised(nn.ReLU(), depthwise, nn.Conv2d(WIDTH, WIDTH, 1))


class Network(nn.Cell):
    """A convolution, a cell in which each node reads all earlier ones, and a pooled classifier."""

    def __init__(self, nodes):
        super().__init__()
        self.links = [(source, node) for node in range(1, nodes + 1) for source in range(node)]
        self.stem = normalised(nn.Conv2d(1, WIDTH, 3, stride=2))
        pools = nn.MaxPool2d(3, 1, "same"), nn.AvgPool2d(3, 1, "same")
        self.pools = nn.CellList([normalised(pool) for pool in pools])
        self.separable = nn.CellList([convolution(1) for _ in self.links])
        self.dilated = nn.CellList([convolution(2) for _ in self.links])
        self.head = nn.Dense(nodes * WIDTH, 10)

    def construct(self, x, mixes):
        nodes, pooled = {0: self.stem(x.reshape(-1, 1, 8, 8))}, {}
        for i, (source, node) in enumerate(self.links):
            x = nodes[source]
            if source not in pooled:
                pooled[source] = [pool(x) for pool in self.pools]
            results = x, *pooled[source], self.separable[i](x), self.dilated[i](x)
            mixed = sum(mixes[i][k] * result for k, result in enumerate(results, 1))  # 0 is "none"
            nodes[node] = nodes.get(node, 0) + mixed
        return self.head(ops.relu(ops.cat(list(nodes.values())[1:], 1)).mean(axis=(2, 3)))


def derive(scores, links):
    """One-hot mixes: each node's two strongest edges, with their best operation but "none"."""
    cell = np.zeros(len(links), int)
    for node in range(1, links[-1][1] + 1):
        edges = np.flatnonzero([link[1] == node for link in links])
        kept = edges[np.argsort(scores[edges, 1:].max(axis=1))[-2:]]
        cell[kept] = 1 + scores[kept, 1:].argmax(axis=1)
    return np.eye(len(OPERATIONS), dtype=np.float32)[cell]


def search_loss(batch, architecture, model):
    return ops.cross_entropy(model(batch[0], ops.softmax(architecture.alpha)), batch[1])


def cell_loss(batch, hyper, model):
    return ops.cross_entropy(model(batch[0], batch[2]), batch[1])


def main(argv=None):
    parser = _common.parser(__doc__, "darts_cell")
    parser.add_argument("--steps", type=_common.positive, default=300, help="search steps")
    parser.add_argument("--cells", type=_common.positive, default=15, help="random cells")
    args = _common.start(parser, argv)
    sizes = (1, 200, 5, 60) if args.quick else (3, args.steps, args.cells, 100)
    nodes, steps, cells, epochs = sizes
    train, val, test = _common.digits(args, 450, 450)

    model, architecture = Network(nodes), nn.Cell()
    shape = len(model.links), len(OPERATIONS)
    architecture.alpha = Parameter(ops.zeros(shape), name="alpha")
    inner_adam = nn.Adam(model.trainable_params(), 0.02)
    # Differentiating one inner step is DARTS's second-order approximation, made exact.
    inner = boat.InnerOptimizer(model, search_loss, inner_adam, steps=1)
    adam = nn.Adam(architecture.trainable_params(), 0.01)
    outer = boat.OuterOptimizer(architecture, search_loss, adam, inner, method=boat.Unroll())
    outer.fit(*[recipes.Batches(*d, size=64, seed=args.seed) for d in (train, val)], steps=steps)
    found = derive(ops.softmax(architecture.alpha).asnumpy(), model.links)
    for (source, node), mix in zip(model.links, found, strict=True):
        print(f"node {source} -> node {node}: {OPERATIONS[mix.argmax()]}")

    # A cell is a one-hot mix in the batch, so one compiled graph trains them all from one start.
    fresh = Network(nodes)
    adam = nn.Adam(fresh.trainable_params(), _common.cosine(0.06, epochs))
    trainer = boat.InnerOptimizer(fresh, cell_loss, adam, steps=epochs)

    def accuracy(mixes):
        with trainer.adapted((*train, mixes)):
            return _common.accuracy(lambda x: fresh(x, mixes.tolist()), test)

    scores = np.random.default_rng(args.seed).random((cells, *shape))
    candidates = [found, *(derive(score, model.links) for score in scores)]
    best, *others = [accuracy(cell) for cell in tqdm(candidates, unit="cell")]
    print(f"The found cell: {best:.1%}, above {sum(best > a for a in others)} random ones")
    print(f"{cells} random cells: median {np.median(others):.1%}, best {max(others):.1%}")
    series = {"random cells": sorted(others), "found cell": [best] * cells}
    plots.curves(series, xlabel="rank", ylabel="accuracy").savefig(args.output)
    return {"found": best, "median": float(np.median(others))}


if __name__ == "__main__":
    main()
