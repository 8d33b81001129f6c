import os
import tempfile

import mindspore as ms
import pytest

from boat_ms._engine import backends
from boat_ms._engine.transforms import jit, launch, lazy
from boat_ms._mindspore.releases import RELEASE

# With every core taken by a test worker, each hand-off to MindSpore's launch thread stalls for
# milliseconds. A run without workers, and every test in a process of its own, keeps the default.
if "PYTEST_XDIST_WORKER" in os.environ:
    ms.runtime.launch_blocking()


def pytest_configure(config):
    """Give the run an empty disk cache, which its workers and subprocesses inherit."""
    if not hasattr(config, "workerinput"):
        folder = tempfile.TemporaryDirectory(prefix="boat_ms_cache_")
        config.add_cleanup(folder.cleanup)
        os.environ["BOAT_MS_CACHE"] = folder.name


def pytest_runtest_setup(item):
    for mark in item.iter_markers("since"):
        *release, reason = mark.args
        if tuple(release) > RELEASE:
            pytest.skip(reason)


@pytest.fixture
def programs(monkeypatch):
    """The programs that are prepared for a backend from now on, even if they were before."""
    found = []

    def launcher(program, tasks, compiled):
        return launch.Launcher(program, tasks, backends.default(compiled))

    def executable(program, backend):
        found.append(program)
        return backends.Executable(program, backend)

    monkeypatch.setattr(launch, "Executable", executable)
    for module in jit, lazy:
        monkeypatch.setattr(module, "launcher", launcher)
    return found
