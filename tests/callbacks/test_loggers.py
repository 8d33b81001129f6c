"""The loggers, each read back by its format's own reader."""

import csv
import io
import json
import math
import sys

import numpy as np
import pytest
from PIL import Image
from support.quadratic_run import BATCH, Reported, Run, loss_at

from boat_ms import callbacks as cb
from boat_ms.errors import BoatError

PICTURE = np.array([[0.0, 1.0, 0.2]])
EVERYTHING = {
    "hyperparameters": {"note": "# <b>x</b>\n\n[a](b)", "seed": np.int64(3)},
    "histograms_every": 2,
    "pictures": {"../map": lambda optimizer: PICTURE},
    "pictures_every": 3,
}


def rows(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def records(path, kind):
    lines = path.read_text().splitlines()
    return [
        r for line in lines if (r := json.loads(line, parse_constant=pytest.fail))["kind"] == kind
    ]


def events(folder):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    return reader.EventAccumulator(str(folder), size_guidance={"histograms": 0}).Reload()


def test_tensorboard_reads_everything_back(tmp_path):
    logger = cb.TensorBoardLogger(tmp_path, **EVERYTHING)
    Run([logger], inner=[logger]).run(2, validation=[BATCH]).run(1)
    outer = events(tmp_path / "outer")
    assert [(s.step, s.value) for s in outer.Scalars("outer_loss")] == [
        (step, pytest.approx(loss_at(step))) for step in (1, 2, 3)
    ]
    assert [(s.step, s.value) for s in outer.Scalars("epoch/validation_loss")] == [
        (2, pytest.approx(loss_at(3)))
    ]
    assert len(events(tmp_path / "inner").Scalars("inner_loss")) == 6
    histogram = outer.Histograms("gradients/w")[0].histogram_value
    assert (histogram.min, histogram.max, histogram.sum) == pytest.approx((-1.8, 0.9, -0.9))
    assert (sum(histogram.bucket), histogram.sum_squares) == pytest.approx((2, 4.05))
    image = Image.open(io.BytesIO(outer.Images("../map")[0].encoded_image_string))
    assert np.asarray(image)[0, :, 0].tolist() == [0, 255, 51]
    (text,) = outer.Tensors("hyperparameters/text_summary")
    text = text.tensor_proto.string_val[0].decode()
    assert all(line.startswith("    ") for line in text.splitlines())
    assert json.loads(text).items() >= {"seed": 3, "method.steps": 1, "optimizer": "SGD"}.items()


def test_tensorboard_missing(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "tensorboardX", None)
    with pytest.raises(ImportError, match="pip install tensorboardX"):
        cb.TensorBoardLogger(tmp_path)


def test_json_lines_are_strict_json(tmp_path):
    path = tmp_path / "new" / "log.jsonl"
    Run([cb.JSONLinesLogger(path, steps_per_call=4, **EVERYTHING), Reported(odd=-math.inf)]).run(4)
    step, epoch = records(path, "metrics")
    assert (step["per"], step["step"], step["values"]["odd"]) == ("step", 4, "-inf")
    assert (epoch["per"], epoch["level"]) == ("epoch", "outer")
    (settings,) = records(path, "hyperparameters")
    assert settings["values"]["note"] == EVERYTHING["hyperparameters"]["note"]
    assert [sum(r["counts"]) for r in records(path, "histogram")] == [2, 1] * 4
    (picture,) = records(path, "picture")
    assert (path.parent / picture["file"]).resolve().parent.name == "log.pictures"
    assert np.asarray(Image.open(path.parent / picture["file"]))[0, :, 1].tolist() == [0, 255, 51]


def test_csv_gains_columns_and_two_loggers_can_share_it(tmp_path):
    path = tmp_path / "log.csv"
    extra = Reported()
    optimizer = Run([cb.CSVLogger(path, **EVERYTHING), extra], inner=[cb.CSVLogger(path)])
    optimizer.one()
    extra.figures = {"late, too": -1.5, "step": 9.0}
    optimizer.run(1, validation=[BATCH])
    outer = [row for row in rows(path) if row["level"] == "outer"]
    assert [(r["per"], r["step"], r["late, too"], r["validation_loss"][:4]) for r in outer] == [
        ("step", "1", "", ""),
        ("step", "2", "-1.5", ""),
        ("epoch", "2", "-1.5", "4.59"),
    ]
    assert outer[1]["metric/step"] == "9.0"
    assert len(rows(path)) == 7 and all(None not in row.values() for row in rows(path))
    assert sum(json.loads(rows(tmp_path / "log.histograms.csv")[0]["counts"])) == 2


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1", "@a", " =1", "\t=1", "a\r\n=1", 'a;"=1'])
def test_csv_text_is_never_a_formula(tmp_path, text):
    logger = cb.CSVLogger(tmp_path / "log.csv", hyperparameters={text: text})
    optimizer = Run([logger, Reported({text: 1.0})]).run(2)
    for path in tmp_path.iterdir():
        for delimiter in ",;":
            table = csv.reader(io.StringIO(path.read_text()), delimiter=delimiter)
            cells = [cell.lstrip(' "') for row in table for cell in row]
            assert not [cell for cell in cells if cell.startswith(tuple("=+-@\t\r"))]
    assert len(rows(tmp_path / "log.csv")[0]) == 4 + len(optimizer.metrics)


READERS = {
    cb.CSVLogger: lambda path: [int(r["step"]) for r in rows(path)],
    cb.JSONLinesLogger: lambda path: [r["step"] for r in records(path, "metrics")],
    cb.TensorBoardLogger: lambda path: [
        s.step for s in events(path / "outer").Scalars("outer_loss")
    ],
}


@pytest.mark.parametrize("logger", READERS)
def test_a_resumed_log_has_each_step_once(tmp_path, logger):
    path = tmp_path / "log"
    first = Run([logger(path)])
    for step in range(1, 6):
        first.one()
        if step == 2:
            first.save(tmp_path / "a.ckpt")
    resumed = Run([logger(path)]).loaded(tmp_path / "a.ckpt")
    assert READERS[logger](path) == [1, 2, 3, 4, 5]
    resumed.one()
    resumed.one()
    assert READERS[logger](path) == [1, 2, 3, 4]
    if path.is_file():
        assert len((tmp_path / "log.superseded").read_text().splitlines()) == 3


@pytest.mark.parametrize("logger", [cb.CSVLogger, cb.JSONLinesLogger])
def test_loggers_that_share_a_file_go_back_only_once(tmp_path, logger):
    path = tmp_path / "log"
    optimizer = Run([logger(path)], inner=[logger(path)])
    optimizer.one()
    optimizer.save(tmp_path / "a.ckpt")
    optimizer.one()
    unbroken = path.read_text()
    optimizer.loaded(tmp_path / "a.ckpt").one()
    assert path.read_text() == unbroken


@pytest.mark.parametrize("logger", [cb.CSVLogger, cb.JSONLinesLogger])
def test_an_existing_file_loses_nothing(tmp_path, logger):
    path = tmp_path / "log"
    Run([logger(path)]).one()
    with path.open("a") as file:
        file.write('torn,"li')
    Run([logger(path)]).one()
    assert READERS[logger](path) == [1, 1]
    assert (tmp_path / "log.superseded").read_text() == 'torn,"li\n'
    path.write_text("my notes")
    with pytest.raises(BoatError, match="Log to another path"):
        Run([logger(path)]).one()
    assert path.read_text() == "my notes"


def test_figures_are_rendered_and_other_things_refused(tmp_path):
    figure = pytest.importorskip("matplotlib.figure").Figure(figsize=(1, 0.5), dpi=40)

    def log(picture):
        options = {"pictures": {"p": lambda optimizer: picture}, "pictures_every": 1}
        Run([cb.CSVLogger(tmp_path / "log.csv", **options)]).one()

    log(figure)
    assert Image.open(tmp_path / "log.pictures" / "outer-p-00000001.png").size == (40, 20)
    with pytest.raises(BoatError, match=r"shape \(3, 8, 8\)"):
        log(np.zeros((3, 8, 8)))
