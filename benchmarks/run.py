"""Times one outer step here and in PyTorch and JAX, and prints tables in Markdown. Linux only.

Every implementation runs in its own process. Their hypergradients are compared first; then they
take turns, so that a slow spell of the machine falls on all alike.
"""

from __future__ import annotations

import argparse
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from gpt2.problem import CASES
from speed.harness import (
    HERE,
    JAX,
    JOBS,
    LIBRARIES,
    MODULES,
    NO_COMPILER,
    OURS,
    PYTORCH,
    Worker,
    distance,
    environment,
    milliseconds,
    peers_python,
    row,
    started,
    table,
    take_turns,
)
from speed.workloads import SCALED, WORKLOADS

TOLERANCE = 1e-3


def agrees(worker: Worker, gap: float, workload: str, peers: Path) -> bool:
    if gap < TOLERANCE or workload != "maml-conv" or MODULES[worker.name] == "ours":
        return gap < TOLERANCE
    # In float32, rounding can decide a near-tie in max pooling the other way.
    jobs = [(name, "maml-conv-float64") for name in (worker.name, PYTORCH[0])]
    with started(jobs, peers) as pair:
        return distance(*pair) < 1e-9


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


def func(options: argparse.Namespace, peers: Path) -> None:
    table("Job", "Network", "boat_ms, ms", "torch.func, ms", "Speed-up", "Gap")
    for job, forms in JOBS.items():
        for workload in "mlp-cg", "maml-conv":
            with started([(name, workload) for name in (job, *forms)], peers) as workers:
                ours, *theirs = workers
                if not (gap := distance(ours, theirs[-1])) < TOLERANCE:
                    sys.exit(f"{job} on {workload} is {gap:.1e} away from PyTorch.")
                take_turns(workers, options.rounds)
            times = ours.median, min(worker.median for worker in theirs)
            row(
                job, workload, *map(milliseconds, times), f"{times[1] / times[0]:.2f}", f"{gap:.0e}"
            )


def gpt2(options: argparse.Namespace, peers: Path) -> None:
    """One process at a time, as two of these may not fit in memory."""

    def steps(python: str | Path, module: str, case: str) -> list[dict]:
        with tempfile.TemporaryDirectory() as folder:
            command = [python, "-m", "gpt2.worker", module, case, str(options.rounds + 1)]
            text = subprocess.check_output(command, env=environment(folder), cwd=folder, text=True)
        return json.loads(text.splitlines()[-1])

    names = "boat_ms, s", "PyTorch, s", "boat_ms, MB", "PyTorch, MB"
    table("distilgpt2", *names, "First step, s", "First step, MB", "Gap")
    for case in options.cases:
        both = ours, _ = steps(sys.executable, "ours", case), steps(peers, "pytorch", case)
        got, want = (np.array(each[0]["scores"]) for each in both)
        if not (gap := np.linalg.norm(got - want) / np.linalg.norm(want)) < TOLERANCE:
            sys.exit(f"On {case}, boat_ms is {gap:.1e} away from PyTorch.")
        times = (f"{statistics.median(x['seconds'] for x in each[1:]):.2f}" for each in both)
        peaks = (f"{max(x['peak'] for x in each[1:]):.0f}" for each in both)
        row(
            case,
            *times,
            *peaks,
            f"{ours[0]['seconds']:.0f}",
            f"{ours[0]['peak']:.0f}",
            f"{gap:.0e}",
        )


def workers(options: argparse.Namespace, peers: Path) -> None:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    programs = Path(sys.executable).parent
    msrun = [programs / "msrun", "--worker_num=2", "--local_worker_num=2", "--join=True"]
    msrun += ["--master_addr=127.0.0.1", f"--master_port={port}"]
    own = {"OMP_NUM_THREADS": "1", "PATH": f"{programs}{os.pathsep}{os.environ['PATH']}"}
    with tempfile.TemporaryDirectory() as folder:
        command = [*msrun, HERE / "speed" / "shared.py", result := Path(folder, "seconds")]
        env = environment(folder) | own
        subprocess.run(command, env=env, cwd=folder, check=True, capture_output=True)
        times = json.loads(result.read_text())
    table("One thread each", "One worker, ms", "Two workers, ms", "Speed-up")
    row("maml-conv", *map(milliseconds, times), f"{times[0] / times[1]:.2f}")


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
    parts = {f.__name__: f for f in (compare, lengths, func, workers, gpt2, scaling, memory)}
    forms = [NO_COMPILER, JAX, *LIBRARIES]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts)[:5])
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES), help="of gpt2")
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
