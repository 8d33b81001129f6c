"""The demo, and the quick mode of every example, in one process."""

import importlib
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from boat_ms import OuterOptimizer, __main__
from boat_ms._cli import demo, doctor

EXAMPLES = Path(__file__).parents[2] / "examples"

# What each example must show even in its quick mode.
CLAIMS = {
    "attribution": lambda correlations: min(correlations.values()) > 0.95,
    "boundary_control": lambda found: max(abs(found["u(0)"]), abs(found["u(1)"] - 1)) < 0.02,
    "weighted_lasso": lambda errors: errors["weighted Lasso"] < errors["LassoCV"],
    "pretrain_finetune": lambda figures: (
        figures["Mean weight of harmful samples"] < 0.2
        and figures["Accuracy with learned weights"] > figures["Accuracy with equal weights"]
    ),
    "reweight_minilm": lambda accuracies: max(accuracies, key=accuracies.get) == "learned weights",
    "mix_distilgpt2": lambda figures: (
        figures["domain 1"] > figures["domain 4"] > 0.25 > 0.09 > figures["scrambled"]
        and figures["loss with the learned mixture"] < figures["loss with uniform mixing"]
    ),
    "maml_sinusoid": lambda errors: errors[1] < 3.0,  # predicting zero gives 4.25
    "maml_omniglot": lambda figures: figures["accuracy"] > 0.3,  # chance is 0.2
    "clean_fashion_mnist": lambda figures: min(figures.values()) > 0.8,
    "l2_per_feature": lambda losses: losses["per feature"] < losses["random search"],
    "distill_digits": lambda accuracies: accuracies["learned"] > accuracies["real"],
    "darts_cell": lambda accuracies: accuracies["found"] >= accuracies["median"],
    "auxiliary_losses": lambda figures: (
        figures["prime (inverted)"] < 0.05 < figures["even"]
        and figures["learned weights"] > figures["no auxiliary losses"]
    ),
}


@pytest.fixture
def example(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        "boat_ms.datasets._download.urlopen", lambda *_, **__: pytest.fail("a download")
    )
    return lambda name, *arguments: importlib.import_module(name).main(list(arguments))


def is_picture(path):
    with Image.open(path) as image:
        return image.format == "PNG" and np.asarray(image.convert("L")).std() > 10


@pytest.mark.parametrize("name", CLAIMS)
def test_quick_mode(example, name, tmp_path):
    result = example(name, "--quick", "--tuning", "--output", "new/plot.png")
    assert CLAIMS[name](result), result
    assert is_picture(tmp_path / "new/plot.png")
    assert [path.name for path in tmp_path.iterdir()] == ["new"]


def test_the_json_form_of_the_l2_example_beats_random_search_and_keeps_a_log(example, tmp_path):
    assert CLAIMS["l2_per_feature"](example("l2_problem", "--quick", "--tuning"))
    log = json.loads((tmp_path / "l2_problem.json").read_text())
    assert log[-1]["ul_loss"] < log[1]["ul_loss"]
    assert is_picture(tmp_path / "l2_problem.png")


@pytest.mark.parametrize("name", [*CLAIMS, "l2_problem"])
def test_help(example, name, capsys):
    with pytest.raises(SystemExit, match="0"):
        example(name, "--help")
    assert {"--seed", "--quick", "--output"} <= set(capsys.readouterr().out.split())


def test_an_interrupted_example_resumes_to_the_same_result(example, monkeypatch):
    arguments = "maml_sinusoid", "--quick", "--steps", "20"
    whole = example(*arguments)
    save = OuterOptimizer.save

    def save_and_stop(outer, path):
        save(outer, path)
        if outer.step_count == 8:
            raise KeyboardInterrupt

    monkeypatch.setattr(OuterOptimizer, "save", save_and_stop)
    with pytest.raises(KeyboardInterrupt):
        example(*arguments, "--checkpoint", "run.ckpt")
    assert example(*arguments, "--checkpoint", "run.ckpt") == whole


def test_the_demo_cleans_quietly_without_the_extras(tmp_path):
    script = (
        "import runpy, sys; sys.modules.update(matplotlib=None, sklearn=None); "
        f"sys.path.insert(0, {str(EXAMPLES.parent)!r}); "
        "runpy.run_module('boat_ms', run_name='__main__')"
    )
    done = subprocess.run(
        [sys.executable, "-c", script, "demo"], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert [line for line in done.stderr.splitlines() if line and "outer:" not in line] == []
    rows = [line.rsplit(maxsplit=1) for line in done.stdout.splitlines() if line.endswith("%")]
    accuracy = {name.strip(): float(value[:-1]) for name, value in rows}
    baselines = accuracy["without cleaning"], accuracy["trusted samples alone"]
    assert max(baselines) < accuracy["with cleaning"] <= accuracy["with the true labels"]
    assert float(done.stdout.split("F1 ")[1].split()[0]) > 0.9
    assert [path.name for path in tmp_path.iterdir()] == ["distrusted.png"]
    assert is_picture(tmp_path / "distrusted.png")


def test_the_demo_splits_the_digits_around_one_test_set():
    parts = demo.split(1)
    assert [len(part) for part in parts] == [1000, 100, 697]
    assert sorted(np.concatenate(parts)) == list(range(1797))
    assert (parts[2] == demo.split(2)[2]).all() and (parts[1] != demo.split(2)[1]).any()


@pytest.mark.parametrize("option", [("--seed", "-1"), ("--output", "."), ("--output", "a.txt")])
def test_the_demo_refuses_a_bad_option_at_once(option, capsys):
    assert __main__.main(["demo", *option]) == 1
    out, error = capsys.readouterr()
    assert not out and option[0] in error


@pytest.mark.parametrize(("arguments", "device"), [([], None), (["--device", "CPU"], "CPU")])
def test_doctor_gets_the_device_and_gives_the_status(monkeypatch, arguments, device):
    monkeypatch.setattr(doctor, "run", {device: 3}.get)
    assert __main__.main(["doctor", *arguments]) == 3
