"""Runs the trials in worker processes, and prints the table."""

from __future__ import annotations

import contextlib
import json
import os
import platform
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Generator, Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from boat_ms._cli.doctor.matrix import LAYERS, Layer
from boat_ms._cli.doctor.steps import TRIALS
from boat_ms.errors import BoatRuntimeError

# Ours go first, so that no failure of a stock layer can have left the process in a bad state.
_COLUMNS = {"ours": "boat_ms", "eager": "stock, eager", "jit": "stock, ms.jit"}
Trials = Sequence[tuple[Layer, str]]


def run(
    device: str | None, *, layers: Mapping[str, Layer] = LAYERS, steps: Sequence[str] = (*TRIALS,)
) -> int:
    """Print the layer matrix and the verdicts on whole steps, for a device or the default one.

    Returns:
        0 if the engine is right on every layer and step, 1 if not, and 2 if nothing could be tried.
    """
    print(
        f"boat_ms {_version('boat-mindspore')}, MindSpore {_version('mindspore')}, NumPy "
        f"{np.__version__}, Python {platform.python_version()}, {platform.system()} "
        f"{platform.machine()}",
        flush=True,
    )
    if int(np.__version__.partition(".")[0]) >= 2:
        print("MindSpore installs beside NumPy 2 but fails on it. Run: pip install 'numpy<2'")
        return 2
    places = [(name, column) for column in _COLUMNS for name in layers]
    trials = [(Layer(name), "step") for name in steps]
    trials += [(layers[name], column) for name, column in places]
    try:
        used, answers = _answers(device, trials)
    except BoatRuntimeError as error:
        print(error)
        return 2
    results = dict(zip([*((name, "ours") for name in steps), *places], answers, strict=True))
    print(f"Device: {used}\n\nHessian-vector products against finite differences:\n")
    order = ("eager", "jit", "ours")
    rows = [[name, *(results[name, column][0] for column in order)] for name in layers]
    print(_table([["layer", *(_COLUMNS[column] for column in order)], *rows]), end="\n\n")
    for column in order:
        counts = Counter(results[name, column][0] for name in layers).most_common()
        print(f"{_COLUMNS[column]}: {', '.join(f'{n} {verdict}' for verdict, n in counts)}")
    for name in steps:
        print(f"Whole outer steps, {name}: {' '.join(results[name, 'ours'])}")
    failed = [name for name in (*layers, *steps) if results[name, "ours"][0] != "right"]
    for name in failed:
        print(f"FAILED on {used}: {name}: {' '.join(results[name, 'ours'])}".rstrip())
    return 1 if failed else 0


def _version(distribution: str) -> str:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return "(version unknown)"


def _table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    ruled = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in ruled)


def _answers(device: str | None, trials: Trials) -> tuple[str, list[list[str]]]:
    """The device that was used, and each trial's verdict and detail."""
    answers: list[list[str]] = []
    with tqdm(total=len(trials), unit="trial", leave=False, disable=None) as bar:
        while True:
            lines = _worker(device, trials[len(answers) :])
            used, problem = next(lines, (None, "The process crashed on starting."))
            if used is None:
                lines.close()
                raise BoatRuntimeError(
                    f"Device {device or '(default)'} is not available: {problem}\n"
                    "Check its driver and your MindSpore build, or pass `--device CPU`."
                )
            for answer in lines:
                answers.append(answer)
                bar.update()
            if len(answers) < len(trials):
                answers.append(["crashes", ""])
                bar.update()
            if len(answers) == len(trials):
                return used, answers


def _worker(device: str | None, trials: Trials) -> Generator[Any, None, None]:
    """The answers of one process, which runs in a folder of its own to hold MindSpore's dumps."""
    paths = [str(Path(__file__).parents[3]), *map(os.path.abspath, sys.path)]
    with (
        tempfile.TemporaryDirectory(prefix="boat_ms_", ignore_cleanup_errors=True) as folder,
        subprocess.Popen(
            [sys.executable, "-m", "boat_ms._cli.doctor.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            cwd=folder,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(paths), "TMPDIR": folder},
            text=True,
        ) as process,
    ):
        assert process.stdin is not None and process.stdout is not None
        try:
            with contextlib.suppress(BrokenPipeError), process.stdin:
                json.dump({"device": device, "trials": trials}, process.stdin)
            yield from (
                json.loads(line) for line in process.stdout if line.startswith(('["', "[null"))
            )
        finally:
            process.kill()
