"""The built-in callbacks, apart from the loggers and the analyzer."""

import collections
import io
import itertools
import math
import re

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn
from support.quadratic_run import BATCH, Reported, Run, loss_at

import boat_ms as boat
from boat_ms import Tasks
from boat_ms import callbacks as cb
from boat_ms._mindspore import releases
from boat_ms._support import archive
from boat_ms.callbacks import _wrappers
from boat_ms.callbacks._dispatch import Hooks
from boat_ms.errors import BoatError, BoatWarning, NonFiniteError

pytestmark = pytest.mark.filterwarnings("error::boat_ms.errors.BoatWarning")


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_the_progress_bar_counts_each_fit_and_works_without_one():
    out = io.StringIO()
    bar = cb.ProgressBar(file=out, steps_per_call=2)
    optimizer = Run([bar]).run(4).run(3, validation=[BATCH])
    first, second = (line.split("\r")[-1] for line in out.getvalue().split("\n")[:2])
    assert "4/4" in first and f"outer_loss={loss_at(4):.4g}" in first
    assert "3/3" in second and f"validation_loss={loss_at(8):.4g}" in second
    optimizer.one()
    bar.close()
    assert f"outer_loss={loss_at(8):.4g}" in out.getvalue()


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(
    ("stream", "options", "counts"),
    [
        (io.StringIO, {}, [0, 10, 20, 25]),
        (io.StringIO, {"mininterval": 5}, range(0, 26, 5)),
        (Terminal, {}, range(26)),
    ],
)
def test_the_progress_bar_spares_a_log_its_redraws(stream, options, counts, monkeypatch):
    out = stream()
    run = Run([cb.ProgressBar(file=out, miniters=1, **options)])
    monkeypatch.delenv("TQDM_MININTERVAL", raising=False)
    monkeypatch.setattr("tqdm.std.time", lambda: run.step_count)  # a second for each step
    run.run(25)
    assert {int(n) for n in re.findall(r"(\d+)/25", out.getvalue())} == set(counts)


def test_metrics_reach_callbacks_listed_before_them_and_are_weighted():
    recorder = cb.Recorder()
    metrics = cb.Metrics(
        {
            "level": lambda batch, hyper, model: (ms.Tensor(batch.mean()), len(batch)),
            "count": lambda optimizer: optimizer.step_count,
        }
    )
    Run([recorder, metrics]).run(2, epochs=2, validation=[np.zeros(3), np.ones(1)])
    assert recorder.steps[0]["grad_norm"] == pytest.approx(math.sqrt(14))
    assert (recorder.steps[0]["lr"], recorder.steps[0]["level"]) == pytest.approx((0.1, 1.0))
    assert recorder.series("validation_level")[1].tolist() == [0.25, 0.25]
    assert [a.tolist() for a in recorder.series("validation_count")] == [[2, 4], [2, 4]]
    assert recorder.series("outer_loss")[1] == pytest.approx([loss_at(n) for n in (1, 2, 3, 4)])
    assert recorder.series("outer_loss", per="epoch")[1][0] == pytest.approx((7 + loss_at(2)) / 2)
    with pytest.raises(BoatError, match=r"no 'typo'.*outer_loss"):
        recorder.series("typo")


def test_a_metric_sees_eval_mode_and_each_cell_gets_its_mode_back():
    optimizer = Run([cb.Metrics({"mode": lambda batch, hyper, model: model.training})])
    model = optimizer.inner.model
    model.frozen, model.live = nn.BatchNorm1d(2), nn.BatchNorm1d(2)
    model.set_train(True)
    model.frozen.set_train(False)
    optimizer.one()
    assert optimizer.metrics["mode"] == 0
    assert (model.training, model.frozen.training, model.live.training) == (True, False, True)
    with pytest.raises(BoatError, match="Tasks"):
        optimizer.step(Tasks([BATCH]), Tasks([BATCH]))


def test_the_printer_repeats_its_header_when_a_column_appears(capsys):
    Run([cb.MetricsPrinter()]).run(2, validation=[BATCH])
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    header = rows[0]
    assert header[:4] == ["epoch", "step", "outer_loss", "inner_loss"]
    assert rows[1][:4] == ["1", "1", "7", "4.5927"]
    assert rows[3] == [*header, "validation_loss"] and rows[4][-1] == "4.5927"
    Run([cb.MetricsPrinter(["outer_loss"], per="epoch")]).run(2)
    assert capsys.readouterr().out.split() == ["epoch", "step", "outer_loss", "1", "2", "6.335"]


@pytest.mark.parametrize(
    ("options", "stopped", "best"),
    [({}, 6, 2.9), ({"min_delta": 0.5}, 4, 3.0), ({"mode": "max"}, 3, 5.0)],
)
def test_early_stopping(options, stopped, best):
    stop = cb.EarlyStopping(patience=2, **options)
    optimizer = Run([stop, Reported(outer_loss=[5.0, 3.0, 3.0, 2.9, 4.0, 2.9, 0.0])]).run(7)
    assert (optimizer.step_count, stop.stopped_step, stop.best) == (stopped, stopped, best)


def test_early_stopping_follows_validation_by_epoch_and_reports_an_absent_metric():
    optimizer = Run([cb.EarlyStopping("validation_loss", patience=2, mode="max")])
    assert optimizer.run(2, epochs=9, validation=[BATCH]).step_count == 6
    with pytest.warns(BoatWarning, match=r"follows 'typo'.*outer_loss"):
        Run([cb.EarlyStopping("typo")]).run(2)


def test_stop_on_nan():
    options = {"train_data": [BATCH], "val_data": [BATCH, BATCH * math.nan], "steps": 5}
    with pytest.raises(NonFiniteError):
        Run().fit(**options)
    with pytest.warns(BoatWarning, match="arose in the validation batch"):
        assert len(Run([cb.StopOnNaN()]).fit(**options)) == 1
    with pytest.warns(BoatWarning, match="validation_loss is inf"):
        optimizer = Run([cb.StopOnNaN()]).run(2, epochs=3, validation=[BATCH * np.inf])
    assert optimizer.step_count == 2


def test_the_checkpointer_keeps_the_last_and_the_best_and_spares_other_files(tmp_path):
    saver = cb.Checkpointer(tmp_path, every=2, keep_last=2, monitor="outer_loss", at_end=True)
    assert saver.latest() is None
    (tmp_path / "step-00000001.ckpt").write_text("from another run")
    with pytest.warns(BoatWarning, match="did not resume"):
        Run([saver, Reported(outer_loss=[5.0, 4.0, 1.0, 2.0, 3.0, 2.0, 2.0])]).run(7)
    assert names(tmp_path) == ["best.ckpt", *(f"step-0000000{n}.ckpt" for n in (1, 6, 7))]
    assert archive.read(saver.best_path)[1]["outer"]["step_count"] == 3
    assert saver.latest().name == "step-00000007.ckpt"


def test_a_failed_save_deletes_nothing_and_is_not_counted(tmp_path, monkeypatch):
    saver = cb.Checkpointer(tmp_path, every=1, keep_last=1, monitor="outer_loss")
    optimizer = Run([saver]).run(1)
    before = saver.state_dict()
    monkeypatch.setattr(archive.os, "fsync", lambda file: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        optimizer.one()
    assert names(tmp_path) == ["best.ckpt", "step-00000001.ckpt"]
    assert saver.state_dict() == before


def test_a_resumed_run_equals_an_unbroken_one_with_every_stateful_callback(tmp_path):
    def build(folder):
        outer = [
            cb.Checkpointer(tmp_path / folder, every=2, keep_last=2, monitor="outer_loss"),
            cb.Recorder(),
            cb.Conditional(cb.EarlyStopping(mode="max", patience=7), lambda optimizer: True),
            cb.Scheduler("lr", lambda step: 0.5 / step),
            cb.GradientFlow(steps_per_call=5),
            cb.SanityCheck(),
            cb.CSVLogger(tmp_path / folder / "log.csv"),
            lambda cost: cost,
        ]
        return Run(outer, inner=[cb.Recorder(), cb.GradientFlow()])

    unbroken = build("a").run(20)
    broken = build("b")
    broken.fit(broken.data, steps=5, steps_per_epoch=20, progress=False)
    resumed = build("b").loaded(broken.callbacks[0].latest()).run(20)
    assert resumed.step_count == unbroken.step_count == 8
    for name in ("step-00000006.ckpt", "step-00000008.ckpt", "best.ckpt", "log.csv"):
        assert (tmp_path / "a" / name).read_bytes() == (tmp_path / "b" / name).read_bytes(), name
    assert set(names(tmp_path / "b")) - set(names(tmp_path / "a")) == {"log.csv.superseded"}


@pytest.mark.parametrize(
    ("schedule", "options", "rates"),
    [
        (lambda step: ms.Tensor(step / 8), {}, [0.125, 0.25, 0.375, 0.5]),
        ([0.3, 0.2], {}, [0.3, 0.2, 0.2, 0.2]),
        (np.array([0.3, 0.2]), {"per": "epoch"}, [0.3, 0.3, 0.2, 0.2]),
        ({4: 0.4, 2: 0.2}, {}, [0.1, 0.2, 0.2, 0.4]),
        (nn.ExponentialDecayLR(0.4, 0.5, 1), {}, [0.4, 0.2, 0.1, 0.05]),
    ],
)
def test_schedules(schedule, options, rates):
    callbacks = [cb.Scheduler("lr", schedule, **options), lambda optimizer: optimizer.get_lr()]
    history = Run(callbacks).run(2, epochs=2).callback_history
    assert history["<lambda>"] == pytest.approx(rates)


def test_scheduler_targets():
    optimizer = Run(
        [cb.Scheduler("method.steps", np.array([2, 1])), cb.Scheduler("inner.steps", {2: 1})],
        inner=[cb.Scheduler("weight_decay", [0.25], group=0)],
    ).run(2)
    assert (repr(optimizer.method.steps), optimizer.inner.step_count) == ("1", 3)
    assert float(optimizer.inner.model.b) == pytest.approx(3 * (1 - 0.1 * 1.25) ** 3)
    optimizer = Run([cb.Scheduler("inner.momentum", [0.5])]).one()
    assert float(optimizer.inner.model.b) == pytest.approx(2.7 - 0.1 * (2.7 + 0.5 * 3))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: cb.Scheduler("rate", [1]), "The target is"),
        (lambda: cb.Scheduler("lr", []), "cannot follow"),
        (lambda: cb.Scheduler("lr", 0.1), "cannot follow"),
        (lambda: cb.Scheduler("lr", [math.nan]), "finite"),
        (lambda: cb.Scheduler("lr", lambda step: None), "single number"),
        (lambda: cb.Scheduler("method.step", [1]), "It has .*steps, tol"),
        (lambda: cb.Scheduler("method.tol", [1], group=0), "no groups"),
        (lambda: cb.EarlyStopping(mode="low"), "'min' or 'max'"),
        (lambda: cb.EarlyStopping(min_delta=-1), "at least 0"),
        (lambda: cb.Checkpointer("runs"), "never save"),
        (lambda: cb.Checkpointer(__file__, every=1), "is a file"),
        (lambda: cb.Metrics({"a": lambda x, y: 0}), "must take"),
        (lambda: cb.Metrics({"a": lambda optimizer: BATCH}), "'a' must be a single number"),
        (lambda: cb.Metrics({"loss": lambda optimizer: 0}), "hide a loss"),
        (lambda: cb.Throttled(cb.Recorder()), "needs every"),
        (lambda: cb.ToDevice("cuda"), "'CPU' or"),
        (lambda: cb.ToDevice("Ascend"), "set_device"),
        (lambda: cb.SanityCheck({"scaled": lambda optimizer: False}), "'scaled' failed"),
        (lambda: cb.MindSporeCallback(print), "wraps a mindspore"),
    ],
)
def test_bad_arguments_are_refused(build, message):
    with pytest.raises(BoatError, match=message):
        Run([build()]).one()


def test_the_sanity_check_names_the_array_and_then_stands_aside():
    optimizer = Run([cb.SanityCheck()], inner=[cb.SanityCheck()])
    bad = ({"x": ms.Tensor([1.0, math.nan]), "name": "a"}, Tasks([[np.zeros((0, 2))]]))
    with pytest.raises(BoatError, match=r"train_batch\['x'\] has 1 NaN.*val_batch\[0\]\[0\] is em"):
        optimizer.step(*bad)
    hooks = Hooks(optimizer.inner.callbacks, optimizer.inner)
    assert hooks.may_fire(1)
    optimizer.one()
    optimizer.step(BATCH * math.nan, BATCH)  # the inner loss does not read its batch
    assert not hooks.may_fire(9)
    with pytest.warns(BoatWarning, match=r"zero for every parameter \(w, b\)"):
        Run([cb.SanityCheck()]).one(val=0 * BATCH)


def test_to_device_keeps_the_structure():
    pair = collections.namedtuple("pair", "data label")
    optimizer = Run([cb.ToDevice()])
    tasks = Tasks([{"pair": pair(np.arange(3.0)[::-1], np.arange(3)), "k": 2}])
    optimizer.step(tasks, Tasks.stacked(BATCH[None]))
    train, val = optimizer.batch
    moved = train[0]["pair"]
    assert (moved.data.dtype, moved.label.dtype) == (ms.float32, ms.int64)
    assert moved.data.asnumpy().tolist() == [2, 1, 0] and train[0]["k"] == 2
    assert isinstance(train, Tasks) and isinstance(val[0], ms.Tensor)
    optimizer = Run([cb.ToDevice("CPU", float_dtype=ms.float64)])
    data, label = optimizer.one((np.array([0.1]), ms.Tensor([1]))).batch[0]
    assert (data.asnumpy()[0], label.dtype) == (0.1, ms.int64)


def test_conditional_gates_both_layers():
    recorder = cb.Recorder()
    callbacks = [
        cb.Conditional(each, lambda optimizer: optimizer.metrics["outer_loss"] < 5)
        for each in (recorder, lambda optimizer: optimizer.step_count)
    ]
    assert Run(callbacks).run(4).callback_history == {"<lambda>": [3, 4]}
    assert [row["step"] for row in recorder.steps] == [3, 4]


def test_throttled_lets_whole_steps_through(monkeypatch):
    clock = collections.namedtuple("clock", "monotonic")(itertools.count().__next__)
    monkeypatch.setattr(_wrappers, "time", clock)
    flow, recorder = cb.GradientFlow(), cb.Recorder()
    Run([cb.Throttled(flow, seconds=3), cb.Throttled(recorder, every=3)]).run(7)
    assert flow.analyzer.export_for_visualization()["steps"] == [1, 4, 7]
    assert [row["step"] for row in recorder.steps + recorder.epochs] == [3, 6, 7]


def test_mindspores_own_monitors_run(capsys):
    callbacks = [ms.train.LossMonitor(), ms.train.TimeMonitor()]
    Run([*callbacks, Reported(outer_loss=[4.0, 3.0, 2.0, 1.0])]).run(
        2, epochs=2, validation=[BATCH]
    )
    lines = capsys.readouterr().out.splitlines()
    assert [line for line in lines if "loss is" in line] == [
        "epoch: 1 step: 1, loss is 4.0",
        "epoch: 1 step: 2, loss is 3.0",
        "epoch: 2 step: 1, loss is 2.0",
        "epoch: 2 step: 2, loss is 1.0",
    ]
    assert "'validation_loss': 3.01" in next(line for line in lines if "result: epoch 2" in line)
    assert sum(line.startswith("Train epoch time") for line in lines) == 2
    Run(inner=[ms.train.LossMonitor(2)]).one()
    assert capsys.readouterr().out.startswith("epoch: 1 step: 2, loss is 5.6")


def test_a_mindspore_callback_can_stop_the_fit_and_is_closed():
    seen = []

    class Stop(ms.train.Callback):
        def on_train_step_end(self, run_context):
            if run_context.original_args().cur_step_num == 3:
                run_context.request_stop()

        def on_eval_end(self, run_context):
            seen.append(run_context.original_args().metrics["validation_loss"])

        def __exit__(self, *error):
            seen.append("exit")

    assert Run([Stop()]).run(2, epochs=5, validation=[BATCH]).step_count == 3
    assert seen == [pytest.approx(loss_at(3)), "exit"]


FIELDS = """train_network epoch_num train_dataset loss_fn optimizer parallel_mode device_number
train_dataset_element last_save_ckpt_step latest_ckpt_file cur_epoch_num eval_network valid_dataset
metrics mode batch_num list_callback network cur_step_num dataset_sink_mode net_outputs"""


def test_a_mindspore_callback_gets_every_documented_field():
    seen = []

    class Look(ms.train.Callback):
        def on_train_begin(self, run_context):
            seen.append({name: run_context.original_args()[name] for name in FIELDS.split()})

    look = Look()
    run = Run([look]).run(2, epochs=3)
    run.run(2, epochs=2)
    assert [(fields["epoch_num"], fields["batch_num"]) for fields in seen] == [(3, 2), (5, 2)]
    assert seen[0]["list_callback"] == [look]
    assert callable(seen[0]["loss_fn"])
    assert seen[0]["train_dataset"].get_dataset_size() == 2


@pytest.mark.parametrize("kind", ["list", "pipeline", "own loop"])
def test_summary_collector_records_each_loss(kind, tmp_path):
    if kind == "pipeline" and releases.RELEASE < (2, 10):
        pytest.skip("its own description of a pipeline fails with today's protobuf")
    model = ms.nn.Dense(2, 1)

    def loss(batch, hyper, model):
        return (model(batch[0]) ** 2).mean()

    inner = boat.InnerOptimizer(model, loss, ms.nn.SGD(model.trainable_params(), 0.1), steps=1)
    collector = ms.SummaryCollector(str(tmp_path), collect_freq=1)
    rule = ms.nn.SGD(model.trainable_params(), 0.1)
    outer = boat.OuterOptimizer(model, loss, rule, inner, callbacks=[collector])
    rows = np.ones((2, 3, 2), np.float32)
    batches = [(batch,) for batch in rows]
    if kind == "own loop":
        for _ in range(4):
            outer.step(batches[0], batches[0])
        collector.__exit__()
    else:
        data = batches if kind == "list" else ms.dataset.NumpySlicesDataset((rows,))
        outer.fit(data, batches, epochs=2, validation=batches, progress=False)
    written = b"".join(path.read_bytes() for path in tmp_path.glob("*summary*_MS"))
    assert written.count(b"loss/auto") >= 4
