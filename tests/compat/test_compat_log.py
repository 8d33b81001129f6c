"""The loss log and its plot."""

import json
import os

import pytest
from mindspore import Tensor
from support.compat import Program, loss_config

import boat_ms as boat
from boat_ms._compat import loss_log


def problem_logging_to(path):
    return boat.Problem({"loss_log_path": path}, loss_config())


def read(path):
    return json.loads(path.read_text(), parse_constant=pytest.fail)


def test_the_file_is_always_the_history_and_is_seldom_rewritten(tmp_path, monkeypatch):
    path, rewrites, replacing = tmp_path / "runs" / "log.json", [], loss_log.replacing
    monkeypatch.setattr(loss_log, "replacing", lambda p: rewrites.append(p) or replacing(p))
    problem, before = problem_logging_to(path), b""
    for t in range(600):
        count = len(rewrites)
        problem.save_losses(t, 1 / (t + 1), t / 7)
        now = path.read_bytes()
        assert json.loads(now) == problem.loss_history
        if len(rewrites) == count:
            # One page alone has changed, so a kill leaves either the old file or the new one.
            pages = range(0, len(now), 4096)
            assert sum(now[at : at + 4096] != before[at : at + 4096] for at in pages) == 1
        before = now
    assert len(rewrites) <= 6


def test_the_file_follows_changes_made_from_outside(tmp_path):
    path = tmp_path / "log.json"
    problem = problem_logging_to(str(path))
    changes = [problem.loss_history.clear, path.unlink, lambda: path.write_text("x")]
    for t, change in enumerate([list, list, *changes]):
        change()
        problem.save_losses(current_iter=t, ll_loss=Tensor(0.5), ul_loss=Tensor([2.0]))
        assert read(path) == problem.loss_history
    problem.loss_log_path = tmp_path / "other.json"
    problem.save_losses(9, float("nan"), float("inf"))
    assert read(tmp_path / "other.json")[-2:] == [
        {"iter": 4, "ll_loss": 0.5, "ul_loss": 2.0},
        {"iter": 9, "ll_loss": None, "ul_loss": None},
    ]


@pytest.mark.parametrize("path", [None, os.devnull])
def test_no_log(tmp_path, monkeypatch, path):
    monkeypatch.chdir(tmp_path)
    problem = problem_logging_to(path)
    problem.save_losses(0, 1, 2)
    assert problem.loss_history == [{"iter": 0, "ll_loss": 1, "ul_loss": 2}]
    assert not list(tmp_path.iterdir())


def test_a_bad_path_is_found_before_the_step(tmp_path):
    program = Program(fo_op="VFO", loss_log_path=tmp_path)
    with pytest.raises(ValueError, match=r"loss_log_path.*a folder"):
        program.problem().run_iter(*program.feeds, 0)
    assert not program.w.any()


def test_the_plot_stands_beside_the_log(tmp_path):
    problem = problem_logging_to(tmp_path / "log.json")
    problem.save_losses(0, 1, 2)
    assert problem.plot_losses() is None
    assert (tmp_path / "loss_curve.png").read_bytes().startswith(b"\x89PNG")
