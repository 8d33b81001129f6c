"""Runs that a release has stored. As a script, it stores them with the importable package.

Usage: python tests/release/stored_runs.py tests/release/data/COMMIT
"""

import sys
from pathlib import Path

import numpy as np
from mindspore import Parameter, Tensor, nn, ops
from mindspore.experimental import optim

import boat_ms as boat
from boat_ms import callbacks as cb
from boat_ms import methods

SAVED_AT, FURTHER = 4, 4
_RANDOM = np.random.default_rng(0)
BATCHES = [(_RANDOM.normal(size=(8, 3)), _RANDOM.normal(size=(8, 1))) for _ in range(5)]
DATA = BATCHES, BATCHES[::-1][:3]
TASKS = [[boat.Tasks(data[i : i + 2]) for i in range(2)] for data in DATA]


def val_loss(batch, hyper, model):
    return ops.mse_loss(model(batch[0]), batch[1])


def train_loss(batch, hyper, model):
    return val_loss(batch, hyper, model) + (ops.exp(hyper.x) * model[0].weight ** 2).sum()


def build(method, inner_optimizer, outer_optimizer, *, norm=False, maml=False, **options):
    deep = [nn.Dense(3, 2, has_bias=False), *[nn.BatchNorm1d(2)] * norm, nn.Tanh(), nn.Dense(2, 1)]
    model, hyper = nn.SequentialCell(deep if norm or maml else [nn.Dense(3, 1)]), nn.Cell()
    random = np.random.default_rng(1)
    start = [random.normal(size=q.shape) for q in model.trainable_params()]
    boat.op_utils.copy_parameter_from_list(model.set_train(), start)
    hyper.x = Parameter(Tensor(np.float32([-1, -2, -3])), name="x")
    hyper, loss = (model, val_loss) if maml else (hyper, train_loss)
    optimizer = inner_optimizer(model.trainable_params())
    inner = boat.InnerOptimizer(model, loss, optimizer, steps=3, seed=0, check=False, **options)
    callbacks = [cb.Recorder(), cb.Scheduler("inner.lr", lambda n: 0.1 / n**0.5)]
    optimizer = outer_optimizer(hyper.trainable_params())
    return boat.OuterOptimizer(
        hyper, val_loss, optimizer, inner, method=method, callbacks=callbacks
    )


def sgd(parameters):
    return nn.SGD(parameters, 0.1, momentum=0.5)


def adam(parameters):
    return nn.Adam(parameters, 0.05)


def adamw(parameters):
    return optim.AdamW(parameters, 0.05, weight_decay=0.1)


RUNS = {
    "unroll": lambda: build(boat.Unroll(), adam, adam, norm=True, callbacks=[cb.Recorder()]),
    "amigo": lambda: build(boat.AmIGO(boat.CG(2)), sgd, adamw),
    "f2sa": lambda: build(boat.F2SA(), sgd, sgd),
    "iaptt": lambda: build(methods.DI(methods.PTT()), sgd, adam),
    "cold": lambda: build(boat.Neumann(3), adam, sgd, warm_start=False),
    "maml": lambda: build(boat.Unroll(), sgd, adam, maml=True),
}


def fit(name, outer, steps):
    """Take steps, and give the values of all parameters."""
    train, val = TASKS if name == "maml" else DATA
    fresh = "fresh" if name == "amigo" else "same"
    outer.fit(train, val, steps=steps, steps_per_epoch=3, inner_batches=fresh, progress=False)
    every = [*outer.model.get_parameters(), *outer.inner.model.get_parameters()]
    return np.concatenate([q.asnumpy().ravel() for q in every])


if __name__ == "__main__":
    folder, ends = Path(sys.argv[1]), {}
    folder.mkdir(exist_ok=True)
    for name, make in RUNS.items():
        fit(name, outer := make(), SAVED_AT)
        outer.save(folder / f"{name}.ckpt")
        ends[name] = fit(name, outer, FURTHER)
    np.savez(folder / "ends.npz", **ends)
