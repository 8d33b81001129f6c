"""Finding a compiler, doing without one, and the disk cache."""

import concurrent.futures
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import threading
import time
import warnings

import numpy as np
import pytest

from boat_ms._engine import backends
from boat_ms._engine.backends import Executable
from boat_ms._engine.backends.c import encoding
from boat_ms._engine.backends.c.backend import C
from boat_ms._engine.backends.c.toolchain import CompilerError, Toolchain
from boat_ms._engine.ir import primitives as p
from boat_ms._engine.ir.graph import Program, placeholder
from boat_ms._support.notice import NOTICE, Notice
from boat_ms.errors import PerformanceWarning

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")


def assert_computes(backend, size=5):
    x, value = placeholder("x", (size,)), np.linspace(0, 1, size, dtype="f")
    (found,) = Executable(Program((x,), (p.exp(x) * 7 - x,)), backend).run([value])
    np.testing.assert_allclose(found, np.exp(value) * 7 - value, rtol=1e-6)


class Wrapper:
    """A CC of two words, like ``ccache cc``, that counts what it builds and can be made to fail."""

    def __init__(self, folder):
        self.log, self.fault, script = folder / "log", folder / "fault", folder / "wrapper"
        log, fault = (shlex.quote(str(path)) for path in (self.log, self.fault))
        script.write_text(f'#!/bin/sh\necho "$@" >> {log}\n. {fault}\nexec "$@"\n')
        script.chmod(0o700)
        self.fault.write_text("")
        self.command = shlex.join([str(script), "cc"])

    @property
    def libraries(self):
        return self.log.read_text().count("-shared")


@pytest.fixture(scope="module")
def shared_wrapper(tmp_path_factory):
    return Wrapper(tmp_path_factory.mktemp("a compiler"))


@pytest.fixture
def wrapper(shared_wrapper):
    yield shared_wrapper
    shared_wrapper.fault.write_text("")


def test_a_warm_cache_skips_planning_and_compiling(wrapper, monkeypatch):
    assert_computes(C(Toolchain(wrapper.command)))
    built = wrapper.libraries
    monkeypatch.delattr(encoding, "plan")
    assert_computes(C(Toolchain(wrapper.command)))
    assert wrapper.libraries == built


def test_another_size_compiles_nothing(wrapper):
    backend = C(Toolchain(wrapper.command))
    assert_computes(backend, 6)
    built = wrapper.libraries
    assert_computes(backend, 3000)
    assert wrapper.libraries == built


def test_a_plan_whose_library_is_damaged_costs_only_time(wrapper, monkeypatch, tmp_path):
    first, second = (C(Toolchain(wrapper.command)) for _ in range(2))
    monkeypatch.setenv("BOAT_MS_CACHE", str(tmp_path / "cache"))
    assert_computes(first)
    library = max((tmp_path / "cache").iterdir(), key=lambda path: path.stat().st_size)
    library.write_bytes(library.read_bytes()[:-9])
    built = wrapper.libraries
    assert_computes(second)
    assert wrapper.libraries == built + 1


@pytest.mark.parametrize("command", ["no-such-compiler", "false", "true", "cc 'unclosed"])
def test_with_no_working_compiler_it_warns_once_and_still_runs(command, monkeypatch):
    monkeypatch.setenv("CC", command)
    with pytest.warns(PerformanceWarning, match="C cannot be compiled"):
        assert not isinstance(backends.default(), C)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_computes(backends.default())


def test_doing_without_on_request_is_silent(monkeypatch):
    monkeypatch.setenv("BOAT_MS_FUSE", "0")
    monkeypatch.setenv("CC", "another-missing-compiler")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert not isinstance(backends.default(), C)


@pytest.mark.parametrize(
    ("fault", "error", "words"),
    [
        ("echo disk full >&2; exit 1", CompilerError, "(?s)disk full.*BOAT_MS_FUSE=0"),
        ("exit 130", KeyboardInterrupt, None),
    ],
)
def test_a_failed_compile_says_why_and_can_be_tried_again(
    fault, error, words, wrapper, monkeypatch
):
    backend = C(Toolchain(wrapper.command))
    monkeypatch.setenv("BOAT_MS_CACHE", "0")
    wrapper.fault.write_text(fault)
    with pytest.raises(error, match=words):
        assert_computes(backend)
    wrapper.fault.write_text("")
    assert_computes(backend)


def test_a_long_compile_says_so_once(wrapper, monkeypatch, capfd):
    backends_ = [C(Toolchain(wrapper.command)) for _ in range(2)]
    monkeypatch.setenv("BOAT_MS_CACHE", "0")
    monkeypatch.setattr(NOTICE, "seconds", 0.01)
    monkeypatch.setattr(NOTICE, "given", False)
    wrapper.fault.write_text("sleep 0.05")
    for backend in backends_:
        assert_computes(backend)
    assert capfd.readouterr().err.count("compiling") == 1


def test_short_parts_of_a_first_step_add_up_to_a_notice(capfd):
    notice = Notice(60)
    with notice.if_slow():
        time.sleep(0.02)
    assert not capfd.readouterr().err and notice.spent >= 0.02
    notice.spent = 60
    with notice.if_slow():
        for thread in threading.enumerate():
            if isinstance(thread, threading.Timer):
                thread.join(5)
    assert "compiling" in capfd.readouterr().err


def test_any_temporary_folder_serves(wrapper, monkeypatch, tmp_path):
    (folder := tmp_path / "job 12:30 é").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    backend = C(Toolchain(wrapper.command))
    monkeypatch.setenv("BOAT_MS_CACHE", "0")
    assert_computes(backend)
    assert not list(folder.iterdir())


def test_nothing_is_loaded_from_a_folder_that_others_can_write(wrapper, monkeypatch, tmp_path):
    Toolchain(wrapper.command)
    (folder := tmp_path / "open").mkdir()
    folder.chmod(0o777)
    monkeypatch.setattr(tempfile, "mkdtemp", lambda *args, **kwargs: str(folder))
    with pytest.raises(CompilerError, match="other users can write"):
        Toolchain(wrapper.command)


def test_threads_may_run_one_program_at_once():
    x, w = placeholder("x", (300, 200)), placeholder("w", (200, 200))
    program = Program((x, w), (p.total(p.tanh(p.matmul(x, w)), 0),))
    executable, random = Executable(program, backends.default()), np.random.default_rng(0)
    jobs = [[random.standard_normal(node.shape, "f") for node in (x, w)] for _ in range(40)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        together = list(pool.map(executable.run, jobs))
    np.testing.assert_array_equal(together, list(map(executable.run, jobs)))


SUMS = """
import numpy as np
from boat_ms._engine import backends
from boat_ms._engine.ir import graph, primitives as p
x = graph.placeholder("x", (5000, 70))
y = p.matmul(p.tanh(x), x, transpose_a=True)
program = graph.Program((x,), (p.total(x * x, 0), p.total(y * y)))
run = backends.Executable(program, backends.default()).run
value = np.random.default_rng(0).standard_normal(x.shape, "f")
print({b"".join(x.tobytes() for x in run([value])).hex() for _ in range(200)})
"""


@pytest.mark.slow
def test_the_number_of_threads_changes_no_bit():
    printed = {
        subprocess.check_output(
            [sys.executable, "-c", SUMS], env=os.environ | {"OMP_NUM_THREADS": n}
        )
        for n in ("1", "2", "7")
    }
    assert len(printed) == 1 and b"," not in printed.pop()
