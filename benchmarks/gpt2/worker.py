"""Takes some steps of one implementation, and prints what they cost as JSON."""

from __future__ import annotations

import importlib
import json
import sys
import time
from pathlib import Path

from speed.worker import megabytes

from gpt2.problem import CASES


def main(module: str, case: str, steps: str) -> None:
    build = importlib.import_module(f"gpt2.{module}").Step
    idle, found = megabytes("VmRSS"), []
    step = build(CASES[case])
    for _ in range(int(steps)):
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        start, used = time.perf_counter(), time.process_time()
        scores = step()
        cost = {"seconds": time.perf_counter() - start, "cpu": time.process_time() - used}
        found.append(cost | {"peak": megabytes("VmHWM") - idle, "scores": scores})
    print(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
