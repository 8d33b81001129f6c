"""Builds generated C with the machine's compiler."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import os
import shlex
import subprocess
import sys

import mindspore as ms

from boat_ms._engine.backends.native.fusion.products import TILE
from boat_ms._mindspore import compiler
from boat_ms.errors import BoatRuntimeError

# No contraction and no fast-math: every operation rounds as written, and NaN stays NaN.
_FLAGS = "-fwrapv -O2 -shared -fPIC -fopenmp-simd -fno-math-errno -fno-trapping-math"
_FLAGS += " -ffp-contract=off"
#: Tried in order. The first needs glibc's vector mathematics.
_TUNINGS = ("-march=native -DVECTOR_MATH -lmvec", "-march=native", "")

_HEADER = """\
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#ifdef VECTOR_MATH
#define VECTOR __attribute__((simd("notinbranch"), const))
VECTOR float expf(float), logf(float), sinf(float), cosf(float), powf(float, float);
#if __GLIBC_PREREQ(2, 35)
VECTOR float tanhf(float), erff(float), expm1f(float), log1pf(float);
#endif
#endif
"""
_PROBE = """\
void probe(float *x) {
#pragma omp parallel for simd
  for (int i = 0; i < 64; i++) x[i] = tanhf(expf(x[i]));
}
"""


def _build(source: str, command: tuple[str, ...]) -> str:
    name = hashlib.sha256(repr((source, command)).encode()).hexdigest()[:24]
    path = compiler.scratch_file(f"{name}.so")
    if not path.exists():
        partial = path.with_suffix(f".{os.getpid()}")
        arguments = [command[0], "-x", "c", "-", "-o", str(partial), *command[1:]]
        subprocess.run(
            arguments, input=_HEADER + TILE + source, text=True, capture_output=True, check=True
        )
        partial.replace(path)
    return str(path)


@functools.cache
def _command(program: str, threads: bool = False) -> tuple[str, ...] | None:
    """The best command that gives a library which this process can load, or None."""
    for tuning in _TUNINGS:
        command = (
            *(shlex.split(program) or ["cc"]),
            *f"{_FLAGS} {tuning} {'-fopenmp' * threads} -lm".split(),
        )
        try:
            # OpenMP reads this once, on loading. Its long default spin starves MindSpore's threads.
            with compiler.environment("GOMP_SPINCOUNT", os.environ.get("GOMP_SPINCOUNT", "5000")):
                ctypes.CDLL(_build(_PROBE, command), os.RTLD_NOW)
        except (OSError, subprocess.CalledProcessError):
            continue
        return command
    return None


def available() -> bool:
    """Whether graphs are fused in this process."""
    return (
        os.environ.get("BOAT_MS_FUSE") != "0"
        and sys.platform == "linux"
        # MindSpore would refuse to load a library from outside that folder.
        and "MS_CUSTOM_AOT_WHITE_LIST" not in os.environ
        and ms.get_context("device_target") == "CPU"
        and _command(os.environ.get("CC", "cc")) is not None
    )


def build(source: str, *, threads: bool) -> str:
    """The path of a shared library made from this source, with OpenMP if asked and possible."""
    program = os.environ.get("CC", "cc")
    command = _command(program, threads) or _command(program)
    assert command is not None
    try:
        return _build(source, command)
    except subprocess.CalledProcessError as error:
        raise BoatRuntimeError(
            f"The C compiler failed on a fused graph: {error.stderr.strip()[:400]}\n"
            "Set the environment variable BOAT_MS_FUSE=0 to use MindSpore's kernels instead."
        ) from None
