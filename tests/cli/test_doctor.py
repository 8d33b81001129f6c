"""The doctor's table, exit codes and manners."""

import mindspore as ms
import numpy as np

from boat_ms._cli import doctor
from boat_ms._cli.doctor.matrix import LAYERS, Layer


def test_table_survives_a_crash_and_leaves_nothing_behind(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    layers = {name: LAYERS[name] for name in ("reshape, transpose, sum", "log_softmax", "roll")}
    # Kills the worker in the last column only.
    fatal = (
        "__import__('sys')._getframe(2).f_locals['column'] == 'jit' and __import__('os')._exit(9)"
    )
    layers = {"fatal": Layer("x * x", cell=fatal), **layers}
    assert doctor.run("CPU", layers=layers) == 0
    out, err = capfd.readouterr()
    cells = [[cell.strip() for cell in line.split("|")[1:-1]] for line in out.splitlines()]
    rows = {row[0]: row[1:] for row in cells if row}
    assert rows["fatal"][1:] == ["crashes", "right"]
    assert rows["reshape, transpose, sum"] == ["wrong", "right", "right"]
    assert rows["log_softmax"][1:] == ["raises", "right"]
    assert rows["roll"] == ["no kernel", "no kernel", "right"]
    assert "hypergradient: right" in out and "resume: right (bit for bit)" in out
    assert f"MindSpore {ms.__version__}" in out and "Device: CPU" in out
    assert not err and not list(tmp_path.iterdir())


def test_a_failure_of_ours_is_named_and_fails(capsys):
    assert doctor.run(None, layers={"cut": Layer("x * ops.stop_gradient(x)")}, steps=()) == 1
    assert "cut: wrong" in capsys.readouterr().out


def test_absent_device(capsys):
    assert doctor.run("NoSuchDevice") == 2
    assert "Device NoSuchDevice is not available" in capsys.readouterr().out


def test_numpy_2(monkeypatch, capsys):
    monkeypatch.setattr(np, "__version__", "2.1.0")
    assert doctor.run(None) == 2
    assert "pip install 'numpy<2'" in capsys.readouterr().out
