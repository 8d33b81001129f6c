"""Times `boat_ms.func` and `torch.func`, and prints a table in Markdown. Linux only.

As in run.py, each runs in its own process, their results are compared, and then they take turns.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

import run

#: Each job of ours, and PyTorch's forms of it.
JOBS = {"hvp": ["forward over reverse", "reverse over reverse"], "per-sample": ["vmap"]}
NETWORKS = {"mlp-cg": "dense", "maml-conv": "convolutional"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="turns that each process gets")
    parser.add_argument(
        "--peers", type=Path, default=run.HERE.parent / ".venv-peers", help="the peers' environment"
    )
    options = parser.parse_args()
    peers = run.peers_python(options.peers.resolve(), [])
    run.table("Job", "Network", "boat_ms, ms", "torch.func, ms", "Speed-up", "Gap")
    for job, forms in JOBS.items():
        run.MODULES |= {job: "func_ours", **dict.fromkeys(forms, "func_pytorch")}
        for workload, network in NETWORKS.items():
            with run.started([(name, workload) for name in (job, *forms)], peers) as workers:
                ours, *theirs = workers
                if not (gap := run.distance(ours, theirs[-1])) < run.TOLERANCE:
                    sys.exit(f"{job} on {workload} is {gap:.1e} away from PyTorch.")
                run.take_turns(workers, options.rounds)
            times = ours.median, min(worker.median for worker in theirs)
            gain = f"{times[1] / times[0]:.2f}"
            run.row(job, network, *map(run.milliseconds, times), gain, f"{gap:.0e}")


if __name__ == "__main__":
    main()
