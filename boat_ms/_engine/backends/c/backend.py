"""The backend itself, and its use of the disk cache."""

from __future__ import annotations

import ctypes
import pickle
from dataclasses import dataclass
from typing import Any

from boat_ms._engine.backends.base import Backend
from boat_ms._engine.backends.c import encoding, windows
from boat_ms._engine.backends.c.background import Build
from boat_ms._engine.backends.c.runner import Runner
from boat_ms._engine.backends.c.toolchain import CompilerError, Toolchain, symbol, threads
from boat_ms._engine.ir.digest import digest
from boat_ms._engine.ir.graph import Node, Program
from boat_ms._support import cache


@dataclass(frozen=True)
class C(Backend):
    """Generated C. A program runs as one call, unless it has nodes for `host`."""

    toolchain: Toolchain
    compiled = True

    @property
    def identity(self) -> str:
        return f"{self.toolchain.identity} on {threads()} threads"

    def supports(self, node: Node) -> bool:
        return windows.supports(node)

    def compile(self, program: Program) -> Runner:
        tools, name = self.toolchain, digest(program)
        key = name and cache.key("plan", tools.identity, name)
        stored = key and cache.get(key)
        # The cache is as trusted as the libraries in it: only the user can write there.
        plan, homes = pickle.loads(stored) if stored else (encoding.plan(program, tools.target), {})

        def link() -> Any:
            try:
                kernels = tools.addresses(plan.kernels, homes)
            except CompilerError as error:
                raise CompilerError(
                    f"A step could not be compiled: {error}\n"
                    "Set the environment variable BOAT_MS_FUSE=0 to run without a C compiler."
                ) from None
            found = {x: tools.homes[x] for x in map(symbol, plan.kernels)}
            if key and not (stored and found == homes):
                cache.put(key, pickle.dumps((plan, found)))
            return (ctypes.c_void_p * len(kernels))(*kernels)

        inputs, outputs = ([node.kind for node in part] for part in program)
        return Runner(plan, tools.runtime.boat_run, Build(link), inputs, outputs)
