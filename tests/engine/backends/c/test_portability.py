"""The same C under other compilers and for other processors.

On Debian: ``apt install clang gcc-aarch64-linux-gnu libc6-dev-arm64-cross qemu-user``.
"""

import platform
import shutil
import subprocess

import numpy as np
import pytest
from support.graphs import assert_close, derivatives, execute
from support.random_graphs import BINARY, LARGE, SMALL, SMOOTH, Expression

from boat_ms._engine.backends.c import encoding, toolchain, windows
from boat_ms._engine.ir import passes, scan
from boat_ms._engine.ir import primitives as p
from boat_ms._engine.ir.graph import INDEX, Program, placeholder

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(platform.machine() != "x86_64", reason="the host is not x86-64"),
]

ARM, EMULATOR = toolchain.Target(4, 4), ["qemu-aarch64"]
#: The compiler, what it targets, what runs the result, and its fused multiply-add.
BUILDS = {
    "gcc-sse2": (["gcc", "-march=x86-64"], toolchain.Target(4, 2), [], None),
    "gcc-avx2": (["gcc", "-march=haswell"], toolchain.Target(8, 2), [], "vfmadd"),
    "clang-avx2": (["clang", "-march=haswell"], toolchain.Target(8, 2), [], "vfmadd"),
    "gcc-aarch64": (["aarch64-linux-gnu-gcc"], ARM, EMULATOR, "fmla"),
    "clang-aarch64": (["clang", "--target=aarch64-linux-gnu"], ARM, EMULATOR, "fmla"),
}

#: Reads arrays, each after its length, runs the first as a program, and writes the results.
MAIN = """
#include <stdio.h>
#include <stdlib.h>
int boat_run(void *, int64 *, void *, int64);
void boat_use_threads(int);
int main(void) {
  int64 slots[999] = {0, 1 << 30}, sizes[999], n = 1, *code;
  for (int64 *at = (int64 *)&code; fread(sizes + n, 8, 1, stdin); at = slots + ++n)
    fread((void *)(*at = (int64)aligned_alloc(64, sizes[n] / 64 * 64 + 64)), 1, sizes[n], stdin);
  void *kernels[] = {KERNELS};
  boat_use_threads(2);
  if (boat_run(code, slots, kernels, 1ll << 60)) return 1;
  for (int64 i = n - RESULTS; i < n; i++) fwrite((void *)slots[i], 1, sizes[i], stdout);
}
"""


def sampler():
    """A program with every kind of kernel, and arguments for it."""
    x, y, w = placeholder("x", (37, 19)), placeholder("y", (19,)), placeholder("w", (70, 19), "e")
    outputs = [rule[0](x) for rule in SMOOTH.values()] + [rule[0](x, y) for rule in BINARY.values()]
    whole = p.cast(9 * x, INDEX)
    outputs += [p.floor(x), x > y, (whole >> 2) ^ whole, p.argmax(x, 1), p.total(p.cast(x, "d"), 1)]
    outputs += [p.matmul(x, p.cast(w, "f"), transpose_b=True), p.cast(x, "e")]
    square = p.matmul(x, x, transpose_a=True)
    last, rows = scan.scan(lambda _, z: ([p.tanh(p.matmul(z, square) / 50)], [z]), [x], 3)
    inputs, random = [x, y, w], np.random.default_rng(0)
    values = [random.standard_normal(node.shape).astype(node.dtype) for node in inputs]
    yield inputs, values, [*outputs, *last, *rows]
    for seed in range(12):
        yield derivatives(Expression(seed, SMALL if seed % 4 else LARGE, 6 if seed % 4 else 3))


@pytest.mark.parametrize("build", BUILDS)
def test_other_compilers_and_processors_give_the_same(build, tmp_path):
    compiler, target, emulator, fused = BUILDS[build]
    if not all(map(shutil.which, [compiler[0], *emulator])):
        pytest.skip(f"{build} is not installed")

    def run(*arguments, given=None):
        done = subprocess.run(arguments, input=given, cwd=tmp_path, capture_output=True)
        assert done.returncode == 0, done.stderr.decode()[:2000]
        return done.stdout

    for i, names in enumerate(toolchain.RUNTIME):
        (tmp_path / f"{i}.c").write_text(toolchain.source(*names))
        run(*compiler, *toolchain.RUNTIME_FLAGS, "-S", f"{i}.c")
        assert fused is None or fused in (tmp_path / f"{i}.s").read_text()
    runtime, compared = [f"{i}.s" for i in range(len(toolchain.RUNTIME))], 0
    for inputs, values, outputs in sampler():
        lowered = passes.pruned(passes.decomposed(outputs, windows.supports))
        plan = encoding.plan(Program(tuple(inputs), lowered), target)
        if plan.calls:
            continue
        main = MAIN.replace("KERNELS", ", ".join(map(toolchain.symbol, plan.kernels)))
        source = toolchain.unit(plan.kernels) + main.replace("RESULTS", str(len(outputs)))
        (tmp_path / "main.c").write_text(source)
        run(*compiler, *toolchain.KERNEL_FLAGS, "main.c", *runtime, "-static", "-pthread", "-lm")
        exact = execute(inputs, outputs, values)
        arrays = [plan.code.tobytes(), bytes(plan.arena), plan.constants]
        arrays += [x.tobytes() for x in values] + [bytes(x.nbytes) for x in exact]
        given = b"".join(len(x).to_bytes(8, "little") + x for x in arrays)
        printed = run(*emulator, "./a.out", given=given)
        for theirs in exact:
            ours = np.frombuffer(printed, theirs.dtype, theirs.size).reshape(theirs.shape)
            assert_close(ours.astype(float), theirs.astype(float))
            printed, compared = printed[theirs.nbytes :], compared + 1
    assert compared > 60
