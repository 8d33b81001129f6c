"""Times one outer step here and in PyTorch and JAX, and prints tables in Markdown. Linux only.

Every implementation runs in its own process. Their hypergradients are compared first; then they
take turns, so that a slow spell of the machine falls on all alike.
"""

from __future__ import annotations

import argparse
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
from speed.workloads import SCALED, WORKLOADS

HERE = Path(__file__).resolve().parent
OURS, NO_COMPILER, JAX = "boat_ms", "No compiler", "JAX"
PYTORCH = ["PyTorch loop", "PyTorch vmap"]
LIBRARIES = ["TorchOpt", "boat-torch"]
MODULES = {OURS: "ours", NO_COMPILER: "ours", **dict.fromkeys(PYTORCH, "pytorch"), JAX: "jitted"}
MODULES |= dict.fromkeys(LIBRARIES, "libraries")
TOLERANCE = 1e-3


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


def agrees(worker: Worker, gap: float, workload: str, peers: Path) -> bool:
    if gap < TOLERANCE or workload != "maml-conv" or MODULES[worker.name] == "ours":
        return gap < TOLERANCE
    # In float32, rounding can decide a near-tie in max pooling the other way.
    jobs = [(name, "maml-conv-float64") for name in (worker.name, PYTORCH[0])]
    with started(jobs, peers) as pair:
        return distance(*pair) < 1e-9


def table(*header: str) -> None:
    print(f"\n| {' | '.join(header)} |\n|---|{'--:|' * (len(header) - 1)}")


def row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.{2 if seconds < 0.01 else 1 if seconds < 0.1 else 0}f}"


def compare(options: argparse.Namespace, peers: Path) -> None:
    rivals = ["PyTorch", *[JAX] * (JAX in options.forms)]
    others = [name for name in options.forms if name not in (*PYTORCH, JAX, OURS)]
    names, starts = [OURS, *rivals, *others], []
    table("Workload", *(f"{name}, ms" for name in names), "Speed-up", "Gradient gap")
    for workload in options.workloads:
        forms = [OURS, *options.forms, *PYTORCH[: 1 + workload.startswith("maml")]]
        jobs = [(name, workload) for name in (*dict.fromkeys(forms), OURS)]
        with started(jobs, peers) as (*workers, again):
            found = {worker.name: worker for worker in workers}
            gaps = {worker: distance(worker, found[PYTORCH[0]]) for worker in workers}
            for worker, gap in gaps.items():
                # The two libraries are reported as they are: BOAT's CG returns another iterate.
                if worker.name not in LIBRARIES and not agrees(worker, gap, workload, peers):
                    sys.exit(f"On {workload}, {worker.name} is {gap:.1e} away from PyTorch.")
            take_turns(workers, options.rounds)
        found["PyTorch"] = min((x for x in workers if x.name in PYTORCH), key=lambda x: x.median)
        gain = min(found[name].median for name in rivals) / found[OURS].median
        times = (milliseconds(found[name].median) for name in names)
        row(workload, *times, f"{gain:.2f}", f"{gaps[found[OURS]]:.0e}")
        firsts = [f"{x.first:.1f}" for x in (found[OURS], again, *map(found.get, rivals[1:]))]
        starts.append(
            [workload, *firsts, *(f"{found[x].last['peak']:.0f}" for x in (OURS, *rivals))]
        )
    firsts = (f"{name}, s" for name in ("Empty cache", "Warm cache", *rivals[1:]))
    table("First step and peak", *firsts, *(f"{name}, MB" for name in (OURS, *rivals)))
    for cells in starts:
        row(*cells)


def lengths(options: argparse.Namespace, peers: Path) -> None:
    table("Sequences of 40 lengths", "Time")
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "speed.lengths"]
        subprocess.run(command, env=environment(folder), cwd=folder, check=True)


def scaling(options: argparse.Namespace, peers: Path) -> None:
    table("Ten times the", "Of", "Step, ms", "Larger step, ms", "Ratio")
    for name, (base, _) in SCALED.items():
        with started([(OURS, base), (OURS, name)], peers) as workers:
            take_turns(workers, min(options.rounds, 3))
            small, large = (worker.median for worker in workers)
            row(name, base, milliseconds(small), milliseconds(large), f"{large / small:.1f}")


def memory(options: argparse.Namespace, peers: Path) -> None:
    table("Memory above idle", "MB")
    with started([(OURS, "maml-sine")], peers) as (worker,):
        row("maml-sine after 200 steps", f"{worker.run(200)['now']:.1f}")
        row("maml-sine after 2,200 steps", f"{worker.run(2000)['now']:.1f}")
    with started([(OURS, "parameters"), (PYTORCH[0], "parameters")], peers) as workers:
        for worker in workers:
            peak = worker.run(2)["peak"]
            row(f"Peak of an implicit step on 10 million parameters, {worker.name}", f"{peak:.0f}")


def main() -> None:
    parts = {"compare": compare, "lengths": lengths, "scaling": scaling, "memory": memory}
    forms = [NO_COMPILER, JAX, *LIBRARIES]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=["compare", "lengths"])
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument(
        "--forms", nargs="*", choices=forms, default=forms[:2], help="besides boat_ms and PyTorch"
    )
    parser.add_argument("--rounds", type=int, default=5, help="turns that each process gets")
    parser.add_argument(
        "--peers", type=Path, default=HERE.parent / ".venv-peers", help="the peers' environment"
    )
    options = parser.parse_args()
    peers = peers_python(options.peers.resolve(), options.forms)
    for part in options.parts:
        parts[part](options, peers)


if __name__ == "__main__":
    main()
