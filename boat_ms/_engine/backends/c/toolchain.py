"""Builds C with the machine's compiler, and loads it. Nothing is built twice."""

from __future__ import annotations

import concurrent.futures
import ctypes
import functools
import hashlib
import os
import shlex
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from boat_ms._support import cache
from boat_ms.errors import BoatRuntimeError

_COMMON = ["-fPIC", "-fwrapv", "-fno-strict-aliasing", "-fno-math-errno", "-w", "-pipe"]
#: Kernels are vectorised and hoisted already, and run as fast at the level that compiles in half
#: the time. Each operation in them rounds as written, so that a value that is recomputed is the
#: same. The runtime's products and polynomials use fused multiply-add.
KERNEL_FLAGS = [*_COMMON, "-Og", "-ffp-contract=off"]
RUNTIME_FLAGS = [*_COMMON, "-O2", "-ffp-contract=fast", "-pthread"]
#: The runtime's sources, in units that take about as long to compile.
RUNTIME = (("products.c",), ("threads.c", "machine.c", "functions.c"))
#: Fewer characters of kernels are not worth another compiler process.
_UNIT = 6000


class CompilerError(BoatRuntimeError):
    """C could not be built or loaded."""


class Target(NamedTuple):
    """What ``vector.h`` and ``products.c`` choose for a processor."""

    lanes: int
    #: The most vectors across a product's tile.
    widest: int


def threads() -> int:
    asked = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return int(asked) if asked.isdecimal() and int(asked) else cores


@functools.cache
def source(*names: str) -> str:
    """These files of the package, after the headers."""
    headers = ["vector.h", *["runtime.h"] * bool(names)]
    return "".join(Path(__file__).with_name(name).read_text() for name in (*headers, *names))


def symbol(kernel: str) -> str:
    return "kernel_" + hashlib.sha256(kernel.encode()).hexdigest()[:32]


def unit(kernels: Iterable[str]) -> str:
    return source() + "".join(f"KERNEL({symbol(kernel)}) {kernel}\n" for kernel in kernels)


class Toolchain:
    """A working compiler, and the runtime that it built. Making one may raise `CompilerError`."""

    def __init__(self, command: str) -> None:
        try:
            self._command = shlex.split(command)
        except ValueError as error:
            raise CompilerError(f"CC is not a command: {error}") from None
        # The compiler's own macros tell its version, and what the processor can do.
        probe = ["-dM", "-E", "-x", "c", os.devnull]
        try:
            macros = self._run(["-march=native", *probe])
            self._command.append("-march=native")
        except CompilerError:
            macros = self._run(probe)
        self.identity = cache.key(self._command, sorted(macros.splitlines()))
        self._libraries: dict[str, ctypes.CDLL] = {}
        #: For each kernel that is loaded, by its symbol, the key of its library.
        self.homes: dict[str, str] = {}
        self.runtime = self._library([source(*names) for names in RUNTIME], RUNTIME_FLAGS)[1]
        self.runtime.boat_use_threads(threads())
        self.target = Target(*(ctypes.c_int * 2).in_dll(self.runtime, "boat_target"))

    def addresses(self, kernels: Sequence[str], homes: Mapping[str, str]) -> list[int]:
        """Where these kernels are. ``homes`` tells of cached libraries that have some of them."""
        names = list(map(symbol, kernels))
        for name, key in homes.items():
            if name not in self.homes and self._cached(key):
                self.homes[name] = key
        if missing := [x for x, name in zip(kernels, names, strict=True) if name not in self.homes]:
            count = min(sum(map(len, missing)) // _UNIT + 1, os.cpu_count() or 1, 8)
            missing.sort(key=len)
            key, _ = self._library([unit(missing[i::count]) for i in range(count)], KERNEL_FLAGS)
            self.homes.update(dict.fromkeys(map(symbol, missing), key))
        functions = (self._libraries[self.homes[name]][name] for name in names)
        return [ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions]

    def _library(self, units: Sequence[str], flags: Sequence[str]) -> tuple[str, ctypes.CDLL]:
        key = cache.key(self.identity, flags, units)
        if not self._cached(key):
            binary = self._build(units, flags)
            self._libraries[key] = _load(key, binary)
            cache.put(key, binary)
        return key, self._libraries[key]

    def _cached(self, key: str) -> bool:
        if key not in self._libraries and (binary := cache.get(key)) is not None:
            self._libraries[key] = _load(key, binary)
        return key in self._libraries

    def _build(self, units: Sequence[str], flags: Sequence[str]) -> bytes:
        try:
            with tempfile.TemporaryDirectory(prefix="boat_ms_") as folder:
                cache.check_private(Path(folder))
                names = [os.path.join(folder, str(i)) for i in range(len(units))]
                for name, text in zip(names, units, strict=True):
                    Path(name + ".c").write_text(text)
                jobs = [[*flags, "-c", name + ".c", "-o", name + ".o"] for name in names]
                with concurrent.futures.ThreadPoolExecutor(len(jobs)) as pool:
                    list(pool.map(self._run, jobs))
                library = Path(folder, "library.so")
                objects = [name + ".o" for name in names]
                self._run([*flags, "-shared", *objects, "-o", str(library), "-lm"])
                return library.read_bytes()
        except OSError as error:
            raise CompilerError(f"no library could be built in TMPDIR: {error}") from None

    def _run(self, arguments: Sequence[str]) -> str:
        try:
            done = subprocess.run(
                [*self._command, *arguments],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
            )
        except OSError as error:
            raise CompilerError(f"`{shlex.join(self._command)}` cannot be run: {error}") from None
        if done.returncode in (-signal.SIGINT, 128 + signal.SIGINT):
            raise KeyboardInterrupt  # Ctrl-C reaches the whole process group
        if done.returncode:
            reason = done.stderr.strip()[:400] or f"status {done.returncode}"
            raise CompilerError(f"`{shlex.join(self._command)}` failed: {reason}")
        return done.stdout


def _load(key: str, binary: bytes) -> ctypes.CDLL:
    """Loads from a new private folder, so that nobody can change the file after it is checked."""
    try:
        with tempfile.TemporaryDirectory(prefix="boat_ms_") as folder:
            cache.check_private(Path(folder))
            path = Path(folder, f"{key}.so")
            path.write_bytes(binary)
            return ctypes.CDLL(str(path))
    except OSError as error:
        raise CompilerError(f"compiled code cannot be loaded from TMPDIR: {error}") from None
