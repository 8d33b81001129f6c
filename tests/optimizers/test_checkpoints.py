"""Saving, and resuming bit for bit."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import mindspore as ms
import mindspore.dataset as ds
import numpy as np
import pytest
import resumable_run
from mindspore import nn
from support.optimizers import assert_close, ridge, snapshot, values
from support.problems import Holder, Ridge, ridge_loss, val_loss

import boat_ms as boat
from boat_ms import callbacks as cb
from boat_ms._support import archive
from boat_ms.methods import Estimate, xp

pytestmark = pytest.mark.filterwarnings("error::boat_ms.errors.BoatWarning")

PROBLEM = Ridge()
BATCHES = [Ridge(seed).train for seed in range(3)]


def test_a_run_resumes_in_a_new_process_after_a_kill(tmp_path):
    def start(*arguments):
        command = [sys.executable, resumable_run.__file__, tmp_path / "broken", *arguments]
        path = str(Path(boat.__file__).parents[1])
        return subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": path})

    assert start("7").returncode == -signal.SIGKILL  # in the middle of the second epoch
    assert sorted(os.listdir(tmp_path / "broken")) == ["step-00000005.ckpt", "step-00000006.ckpt"]
    assert start().returncode == 0
    seed = ds.config.get_seed()
    try:
        resumable_run.run(tmp_path / "unbroken")
    finally:
        ds.config.set_seed(seed)
    broken, unbroken = (tmp_path / run / "step-00000012.ckpt" for run in ("broken", "unbroken"))
    assert broken.read_bytes() == unbroken.read_bytes()


class Averaged(boat.Method):
    """A method with a state."""

    def initial_state(self, problem):
        return {"mean": xp.zeros_like(problem.x)}

    def hypergradient(self, problem, state):
        found = boat.Unroll().hypergradient(problem, {})
        mean = 0.5 * (state["mean"] + found.grad)
        return Estimate(mean, found.end, {"mean": mean})


def momentum(w):
    return nn.SGD(w, 0.4, 0.5)


@pytest.mark.parametrize(
    "build",
    [
        lambda: {"inner_optimizer": momentum, "outer_optimizer": lambda x: nn.Adam(x, 0.1)},
        lambda: {"inner_optimizer": lambda w: nn.SGD(w, nn.ExponentialDecayLR(0.4, 0.5, 20))},
        lambda: {"warm_start": False},
        lambda: {"method": Averaged()},
    ],
    ids=["momenta", "schedule", "cold", "method"],
)
def test_ten_steps_and_ten_more_equal_twenty(build, tmp_path):
    first, resumed = (ridge(seed=seed, **build())[1] for seed in (0, 1))
    val = [PROBLEM.val]
    first.set_lr(0.25)
    first.fit(BATCHES, val, steps=10, progress=False)
    first.save(tmp_path / "a.ckpt")
    first.fit(BATCHES, val, steps=10, progress=False)
    resumed.step(PROBLEM.train, PROBLEM.val)  # a load must overwrite what this leaves
    resumed.load(tmp_path / "a.ckpt")
    resumed.fit(BATCHES, val, steps=10, progress=False)
    assert snapshot(resumed, tmp_path) == snapshot(first, tmp_path)


class Reshuffled:
    def __init__(self, random):
        self.random = random

    def __iter__(self):
        return (BATCHES[i] for i in self.random.permutation(3))


class Shorten(boat.Callback):
    events = (cb.Event.STEP_END,)

    def on(self, event, phase, optimizer):
        if optimizer.step_count == 2 and phase is cb.Phase.OUTER:
            raise cb.CancelEpoch


@pytest.mark.parametrize(
    "data",
    [
        lambda: BATCHES,
        lambda: Reshuffled(np.random),
        lambda: Reshuffled(np.random.default_rng(0)),
    ],
    ids=["list", "global", "own"],
)
def test_every_place_in_the_data_resumes(data, tmp_path):
    def run(path=None):
        outer = ridge(seed=0, outer={"callbacks": [Shorten(), Saver()]})[1]
        if path is not None:
            outer.load(path)
        outer.fit(data(), data(), epochs=3 - outer.epochs_done, validation=data(), progress=False)
        return snapshot(outer, tmp_path)

    class Saver(boat.Callback):
        @cb.handles(cb.Event.STEP_END, cb.Event.EPOCH_END, phase=cb.Phase.OUTER)
        def save(self, event, phase, optimizer):
            # A cancel that is on its way is no part of the state.
            if saving and (optimizer.step_count != 2 or event is cb.Event.EPOCH_END):
                optimizer.save(tmp_path / f"at-{optimizer.step_count}-{event.value}.ckpt")

    np.random.seed(0)
    saving = True
    unbroken = run()
    saving, paths = False, sorted(tmp_path.glob("at-*"))
    assert len(paths) == 10
    for path in paths:
        np.random.seed(1)
        assert run(path) == unbroken, path.name


def test_plain_mindspore_loads_the_weights(tmp_path):
    problem, outer = ridge()
    outer.step(problem.train, problem.val)
    outer.save(tmp_path / "a.ckpt")
    model = Holder(w=np.zeros(4), x=np.zeros(4))
    assert ms.load_param_into_net(model, ms.load_checkpoint(str(tmp_path / "a.ckpt"))) == ([], [])
    assert model.w.tolist() == problem.model.w.tolist()
    assert model.x.tolist() == problem.hyper.x.tolist()


def other_size():
    return Ridge(features=5).build(steps=3, check=False)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (other_size, r"'w' is float32 \(4,\), but float32 \(5,\)"),
        (lambda: ridge(boat.CG())[1], "method: CG. Here: Unroll"),
        (lambda: ridge(warm_start=False)[1], "warm_start"),
        (lambda: ridge(inner_optimizer=nn.Adam)[1], "inner optimizer"),
        (lambda: ridge(outer_optimizer=nn.Adam)[1], "is for Adam"),
        (lambda: ridge(outer={"callbacks": [cb.EarlyStopping(tag="Recorder")]})[1], "that tag"),
    ],
)
def test_a_file_of_another_problem_changes_nothing(build, message, tmp_path):
    build().save(tmp_path / "other.ckpt")
    problem, outer = ridge(outer={"callbacks": [cb.Recorder()]})
    outer.step(problem.train, problem.val)
    before = snapshot(outer, tmp_path)
    with pytest.raises(boat.CheckpointError, match=message):
        outer.load(tmp_path / "other.ckpt")
    assert snapshot(outer, tmp_path) == before


def test_a_function_that_only_one_run_gives_the_method_is_a_mismatch(tmp_path):
    def mixture(batch, hyper, model):
        return val_loss(batch[0], hyper, model)

    plain, mixed = (Ridge().build(boat.methods.GDA(loss=loss)) for loss in (None, mixture))
    for saved, other, side in (plain, mixed, "this problem"), (mixed, plain, "the saved run"):
        saved.save(tmp_path / "run.ckpt")
        saved.load(tmp_path / "run.ckpt")
        with pytest.raises(boat.errors.CheckpointError, match=f"Only {side} gives GDA a function"):
            other.load(tmp_path / "run.ckpt")
    assert (plain.method.loss, mixed.method.loss) == (None, mixture)


def test_a_damaged_or_foreign_file_changes_nothing(tmp_path):
    problem, outer = ridge()
    whole, path = snapshot(outer, tmp_path), tmp_path / "bad.ckpt"
    weights = archive.read(tmp_path / "snapshot.ckpt")[0]
    outer.step(problem.train, problem.val)
    before = snapshot(outer, tmp_path)
    for write, message in [
        (lambda: path.write_bytes(whole[:-9]), "truncated"),
        (lambda: path.write_bytes(whole[:60] + b"?" + whole[61:]), "corrupted"),
        (lambda: archive.write(path, weights, {}), "not written by `outer.save`"),
        (lambda: ms.save_checkpoint(problem.model, str(path)), "not a boat_ms checkpoint"),
        (path.unlink, "does not exist"),
    ]:
        write()
        with pytest.raises(boat.BoatError, match=message):
            outer.load(path)
        assert snapshot(outer, tmp_path) == before


def test_a_loss_that_a_callback_replaced_is_reported(tmp_path):
    class Swap(boat.Callback):
        def update_cost_fn(self, **kwargs):
            return ridge_loss

    problem, outer = ridge(outer={"callbacks": [Swap()]})
    outer.step(problem.train, problem.val)
    outer.save(tmp_path / "a.ckpt")
    with pytest.warns(boat.BoatWarning, match="replaced the outer loss"):
        ridge(outer={"callbacks": [Swap()]})[1].load(tmp_path / "a.ckpt")


def test_loading_within_a_fit_is_refused(tmp_path):
    class Load(boat.Callback):
        events = (cb.Event.STEP_END,)

        def on(self, event, phase, optimizer):
            optimizer.load(tmp_path / "snapshot.ckpt")

    outer = ridge(outer={"callbacks": [Load()]})[1]
    snapshot(outer, tmp_path)
    with pytest.raises(RuntimeError, match="while `fit` runs"):
        outer.fit(BATCHES, BATCHES, steps=1, progress=False)


def format_1_run():
    """The run whose fourth step is in the committed file. Never write that file again."""
    callbacks = [cb.Recorder(), cb.EarlyStopping(), cb.GradientFlow()]
    return ridge(
        boat.CG(4),
        seed=0,
        inner_optimizer=momentum,
        outer_optimizer=lambda x: nn.Adam(x, 0.1),
        outer={"callbacks": callbacks},
    )[1]


def test_a_file_of_format_1_still_loads():
    resumed, unbroken = format_1_run(), format_1_run()
    resumed.load(Path(__file__).parent / "data" / "format-1.ckpt")
    assert (resumed.step_count, resumed.epochs_done, len(resumed.callbacks[0].steps)) == (4, 1, 4)
    for outer in resumed, unbroken:
        outer.fit(BATCHES, [PROBLEM.val], epochs=3 - outer.epochs_done, progress=False)
    # Not bit for bit, as another machine may have written it.
    assert_close(values(resumed), values(unbroken), 1e-5)
    assert_close(values(resumed.inner), values(unbroken.inner), 1e-5)
