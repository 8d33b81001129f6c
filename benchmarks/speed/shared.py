"""Times maml-conv under msrun, on one worker and on all, and writes the medians to a file."""

import json
import statistics
import sys
from pathlib import Path

import boat_ms as boat
from speed.ours import Ours
from speed.worker import timed
from speed.workloads import WORKLOADS

if __name__ == "__main__":
    boat.distributed.init()
    work, first = WORKLOADS["maml-conv"](), boat.distributed.rank() == 0
    alone, shared = Ours(work), Ours(work, parallel=boat.distributed.DataParallel())
    times = {alone: [], shared: []}
    # In turns, so that a slow spell falls on both. The others wait in their next shared step.
    for _ in range(40):
        for ours in times if first else [shared]:
            times[ours] += [timed(ours) for _ in range(5)]
    if first:
        Path(sys.argv[1]).write_text(json.dumps(list(map(statistics.median, times.values()))))
