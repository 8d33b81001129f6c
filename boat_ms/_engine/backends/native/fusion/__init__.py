"""Merges a graph's small and memory-bound kernels into generated C loops, on the CPU.

A MindSpore kernel costs microseconds to launch, and walks memory once for each operation. Here runs
of them become a few custom operators of the same graph; large matrix products stay MindSpore's.
A graph that has none of those left is called directly.
Without a C compiler, on other devices, or with ``BOAT_MS_FUSE=0``, the stock kernels run instead.
"""

from boat_ms._engine.backends.native.fusion.blocks import OUT_OF_RANGE
from boat_ms._engine.backends.native.fusion.operators import fuse
from boat_ms._engine.backends.native.fusion.toolchain import available

__all__ = ["OUT_OF_RANGE", "available", "fuse"]
