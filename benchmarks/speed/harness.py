"""Runs each implementation in a process of its own, and lets the processes take turns."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

HERE = Path(__file__).resolve().parents[1]
OURS, NO_COMPILER, JAX = "boat_ms", "No compiler", "JAX"
PYTORCH = ["PyTorch loop", "PyTorch vmap"]
LIBRARIES = ["TorchOpt", "boat-torch"]
MODULES = {OURS: "ours", NO_COMPILER: "ours", **dict.fromkeys(PYTORCH, "pytorch"), JAX: "jitted"}
MODULES |= dict.fromkeys(LIBRARIES, "libraries")
#: The jobs of `func`, each with its forms in PyTorch.
JOBS = {"hvp": ["forward over reverse", "reverse over reverse"], "per-sample": ["vmap"]}
MODULES |= dict.fromkeys(JOBS, "func_ours")
MODULES |= {form: "func_pytorch" for forms in JOBS.values() for form in forms}


def peers_python(folder: Path, forms: Sequence[str]) -> Path:
    python = folder / "bin" / "python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    install = [python, "-m", "pip", "install", "--quiet"]
    subprocess.run([*install, "torch==2.13.0", "jax==0.10.2"], check=True)
    if {*forms} & {*LIBRARIES}:
        subprocess.run([*install, "torchopt", "higher", "matplotlib"], check=True)
        # Its own requirements would bring an old NumPy, and a torchvision that it never imports.
        subprocess.run([*install, "--no-deps", "boat-torch==1.1.1"], check=True)
    return python


def environment(folder: str, name: str = OURS) -> dict[str, str]:
    """For a process whose disk cache is in this folder."""
    return os.environ | {
        "PYTHONPATH": os.pathsep.join([str(HERE), str(HERE.parent)]),
        "BOAT_MS_FUSE": "0" if name == NO_COMPILER else "1",
        "BOAT_MS_CACHE": str(Path(folder, name)),
    }


class Worker:
    """A process that is stopped between its turns, so that its idle threads cannot spin."""

    def __init__(self, name: str, workload: str, peers: Path, folder: str) -> None:
        self.name, self.times, path = name, [], Path(folder, "gradient.npy")
        ours, form = MODULES[name].endswith("ours"), OURS if name == NO_COMPILER else name
        arguments = ["-m", "speed.worker", MODULES[name], form, workload, path]
        wide = {"JAX_ENABLE_X64": str(int(workload.endswith("float64")))}
        self.log = Path(folder, f"{name}.log")
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                [sys.executable if ours else peers, *arguments],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                env=environment(folder, name) | wide,
                cwd=folder,
            )
        self.first = self.read().get("first")
        self.gradient = None if self.first is None else np.load(path)

    def read(self) -> dict:
        line = self.process.stdout.readline()
        if not line:
            sys.exit(f"{self.name} failed:\n{self.log.read_text()[-2000:]}")
        self.process.send_signal(signal.SIGSTOP)
        return json.loads(line)

    def run(self, steps: int, seconds: float = 0) -> dict:
        self.process.send_signal(signal.SIGCONT)
        print(json.dumps({"steps": steps, "seconds": seconds}), file=self.process.stdin, flush=True)
        self.last = self.read()
        return self.last

    def close(self) -> None:
        self.process.send_signal(signal.SIGCONT)
        self.process.communicate()

    @property
    def median(self) -> float:
        return statistics.median(self.times)


@contextlib.contextmanager
def started(jobs: list[tuple[str, str]], peers: Path) -> Iterator[list[Worker]]:
    """The workers that can do their jobs. They share a disk cache, which starts empty."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        workers = []
        for name, workload in jobs:
            workers.append(Worker(name, workload, peers, folder))
            stack.callback(workers[-1].close)
        yield [worker for worker in workers if worker.first is not None]


def take_turns(workers: list[Worker], rounds: int) -> None:
    for worker in workers:
        worker.run(1)
    for _ in range(rounds):
        for worker in workers:
            worker.times += worker.run(1, 0.25)["times"]


def distance(worker: Worker, reference: Worker) -> float:
    return np.linalg.norm(worker.gradient - reference.gradient) / np.linalg.norm(reference.gradient)


def table(*header: str) -> None:
    print(f"\n| {' | '.join(header)} |\n|---|{'--:|' * (len(header) - 1)}")


def row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.{2 if seconds < 0.01 else 1 if seconds < 0.1 else 0}f}"
