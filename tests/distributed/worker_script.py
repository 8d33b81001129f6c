"""The script that the tests run under msrun. Its cases also run alone, for comparison."""

import itertools
import json
import os
import signal
import sys
from pathlib import Path

import numpy as np
from mindspore import nn, ops
from support.problems import Holder, flat

import boat_ms as boat
from boat_ms import callbacks as cb
from boat_ms.distributed import DataParallel, rank, size

_RANDOM = np.random.default_rng(0)
# More weights than fit in one frame, so that both ways to sum are used.
TRAIN = _RANDOM.normal(size=(11, 3)), _RANDOM.normal(size=11), np.arange(11, dtype=np.int32) * 100
VAL = _RANDOM.normal(size=(7, 3)), _RANDOM.normal(size=7)


class SGD(nn.Optimizer):
    def construct(self, grads):
        for parameter, grad in zip(self.parameters, grads, strict=True):
            ops.assign(parameter, parameter - self.get_lr() * grad)


def errors(batch, model):
    return (ops.tanh(batch[0] @ model.w) - batch[1]) ** 2


def train_loss(batch, hyper, model):
    weighted = ops.sigmoid(hyper.x[batch[2]]) * errors(batch, model)
    return weighted.mean() + 0.5 * boat.op_utils.l2_reg([model.w])


def val_loss(batch, hyper, model):
    return errors(batch, model).mean() + 0.01 * (hyper.x[:3] ** 2).sum()


def build(method=None, *, loss=train_loss, callbacks=(), inner=(), seed=None, **options):
    random = np.random.default_rng(rank())  # the first worker's values must win
    model, hyper = Holder(w=0.3 * random.normal(size=3)), Holder(x=random.normal(size=1100))
    level = boat.InnerOptimizer(
        model,
        loss,
        nn.SGD([model.w], 0.3, 0.5),
        steps=2,
        check=False,
        callbacks=inner,
        seed=seed,
        parallel=DataParallel(**options),
    )
    stock = SGD(1.0, [hyper.x])
    return boat.OuterOptimizer(hyper, val_loss, stock, level, method=method, callbacks=callbacks)


def part(batch, cut):
    """Worker 0 has the samples before the cut, and worker 1 the rest."""
    rows = slice(None) if size() == 1 else slice(cut, None) if rank() else slice(cut)
    return tuple(array[rows] for array in batch)


def state(outer):
    """Everything that should match one process, with the outer parameters as their change."""
    start = np.random.default_rng(0).normal(size=1103)[3:].astype(np.float32)
    return {
        "x": (flat([outer.model.x]) - start).tolist(),
        "w": flat([outer.inner.model.w]).tolist(),
        "steps": [outer.step_count, outer.inner.step_count],
        "figures": [outer.metrics[name] for name in sorted(outer.metrics)],
    }


def unrolled_samples():
    outer = build(callbacks=[cb.Recorder()])
    outer.step(TRAIN, VAL)
    outer.inner.adapt(TRAIN, steps=1)
    outer.inner.backward_step(TRAIN)
    return state(outer)


def own_samples():
    score = cb.Metrics({"size": lambda b, h, m: (b[1].mean(), len(b[1]))}, training=False)
    outer = build(boat.CG(3), sharded=True, callbacks=[score])
    train = [part(TRAIN, 5)] * (2 + rank())  # the first worker's pass is the epoch
    outer.fit(train, [part(VAL, 3)], epochs=1, validation=[part(VAL, 3)], progress=False)
    return state(outer)


def tasks():
    outer = build()
    shifted = [(TRAIN[0] + n / 4, *TRAIN[1:]) for n in range(3)]
    outer.step(boat.Tasks(shifted), boat.Tasks.stacked(tuple(np.stack([a] * 3) for a in VAL)))
    outer.step(boat.Tasks([TRAIN]), boat.Tasks([VAL]))  # fewer tasks than workers
    return state(outer)


EQUAL = unrolled_samples, own_samples, tasks


def variants():
    """Every method and inner option, over samples and over tasks: its state, or its refusal."""
    methods = sorted(set(map(boat.methods.lookup, boat.methods.names())), key=lambda c: c.__name__)
    cases = {cls.__name__: (cls, {}) for cls in methods}
    cases |= {
        "transform": (boat.Unroll, {"transform": lambda g, h, k: [g[0].clamp(-0.1, 0.1)]}),
        "prox": (boat.CG, {"prox": boat.L1(0.05)}),
        "micro_batch": (boat.Unroll, {"micro_batch": 2}),
        "LBFGS": (boat.CG, {}),
        "chain": (boat.Unroll, {}),
    }
    shifted = boat.Tasks([(TRAIN[0] + n / 4, *TRAIN[1:]) for n in range(3)])
    kinds = {"samples": (TRAIN, VAL), "tasks": (shifted, boat.Tasks([VAL] * 3))}
    found = {}
    for (name, (cls, options)), (kind, (train, val)) in itertools.product(
        cases.items(), kinds.items()
    ):
        model = Holder(w=[0.3, -0.2, 0.1])
        shared = cls in (boat.FirstOrder, boat.Reptile, boat.IMAML)
        hyper = model if shared else Holder(x=np.linspace(-1, 1, 3))

        def loss(batch, hyper, model):
            return (
                errors(batch, model).mean()
                + (ops.exp(hyper.trainable_params()[0]) * model.w**2).sum()
            )

        def level(model, loss, name=name, options=options):
            optimizer = boat.LBFGS([model.w]) if name == "LBFGS" else nn.SGD([model.w], 0.1)
            steps = 1 if name in ("DM", "MESO", "ALTO") else 2
            return boat.InnerOptimizer(
                model, loss, optimizer, steps=steps, parallel=DataParallel(), **options
            )

        inner = level(model, loss)
        if name == "chain":
            later = level(
                Holder(w=np.ones(3)),
                lambda b, h, m, first=model: errors(b, m).mean() + ((m.w - first.w) ** 2).sum(),
            )
            inner, train = [inner, later], [train, train]
        # ALTO needs an outer loss that reads x.
        judge = loss if name == "ALTO" else lambda b, h, m: errors(b, m).mean()
        try:
            stock = SGD(0.1, hyper.trainable_params())
            outer = boat.OuterOptimizer(hyper, judge, stock, inner, method=cls())
            for _ in range(2):
                outer.step(train, val)
            found[f"{name} over {kind}"] = flat([*outer.grads, outer.inner.model.w]).tolist()
        except boat.BoatError as error:
            found[f"{name} over {kind}"] = str(error)
    return found


class OnSecond(boat.Callback):
    """Acts on the second worker alone, at step 2."""

    def __init__(self, event, action):
        super().__init__()
        self.events, self.action = [event], action

    def on(self, event, phase, optimizer):
        if rank() == 1 and optimizer.step_count == 2:
            if isinstance(self.action, type):
                raise self.action
            self.action(optimizer)


def outcome(outer, train=TRAIN, val=VAL, steps=3):
    ending = "finished"
    try:
        outer.fit([train], [val], steps=steps, progress=False)
    except (Exception, KeyboardInterrupt) as error:
        ending = f"{type(error).__name__}: {error}"
    return state(outer) | {"ending": ending, "figures": []}


def failures():
    event, bad = cb.Event, (np.where(np.arange(11)[:, None] == 9, np.nan, TRAIN[0]), *TRAIN[1:])

    def acting(event, action):
        return outcome(build(check=False, callbacks=[OnSecond(event, action)]))

    def nudged():
        outer = build()
        ops.assign(outer.model.x, outer.model.x + rank())
        return outcome(outer) | {"x": []}

    def interrupt(optimizer):
        signal.raise_signal(signal.SIGINT)

    skipping = OnSecond(event.BACKWARD_END, cb.CancelStep)
    return {
        "nan in samples": outcome(build(), bad),
        "nan in a task": outcome(build(), boat.Tasks([TRAIN, bad]), boat.Tasks([VAL, VAL])),
        "stop": acting(event.STEP_END, cb.CancelFit),
        "error": acting(event.BACKWARD_END, KeyError),
        "ctrl-c": acting(event.STEP_BEGIN, interrupt),
        "inner cancel": outcome(build(check=False, inner=[skipping]), steps=1),
        "sum": outcome(build(loss=lambda *args: train_loss(*args) * len(args[0][0]))),
        "other batches": outcome(build(), part(TRAIN, 5)),
        "other parameters": nudged(),
    }


def resumable(folder, *callbacks):
    """Four steps with dropout, going on from the folder's checkpoint."""

    def loss(batch, hyper, model):
        return train_loss((ops.dropout(batch[0], 0.2), *batch[1:]), hyper, model)

    saver = cb.Checkpointer(folder, every=1)
    outer = build(
        loss=loss, seed=0, callbacks=[saver, cb.CSVLogger(folder / "log.csv"), *callbacks]
    )
    if saver.latest() is not None:
        outer.load(saver.latest())
    data = [TRAIN, (-TRAIN[0], *TRAIN[1:]), (TRAIN[0] / 2, *TRAIN[1:])]
    history = outer.fit(data, [VAL], steps=4 - outer.step_count, progress=False)
    return state(outer) | {"taken": len(history)}


if __name__ == "__main__":
    boat.distributed.init()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    job, folder = sys.argv[1], Path(sys.argv[2])
    if job == "kill":
        kill = OnSecond(cb.Event.BACKWARD_END, lambda _: os.kill(os.getpid(), signal.SIGKILL))
        results = resumable(folder / "broken", kill)
    elif job == "variants":
        results = variants()
    else:
        results = {case.__name__: case() for case in EQUAL} | failures()
        results |= {name: resumable(folder / name) for name in ("broken", "unbroken")}
    (folder / f"{job}-{rank()}.json").write_text(json.dumps(results))
