"""Times maml-conv, alone or under msrun, and writes the median to the file that is named."""

import statistics
import sys
from pathlib import Path

import boat_ms as boat
from speed.ours import Ours
from speed.worker import timed
from speed.workloads import WORKLOADS

if __name__ == "__main__":
    boat.distributed.init()
    ours = Ours(WORKLOADS["maml-conv"](), parallel=boat.distributed.DataParallel())
    times = [timed(ours) for _ in range(100)]
    if boat.distributed.rank() == 0:
        Path(sys.argv[1]).write_text(str(statistics.median(times)))
