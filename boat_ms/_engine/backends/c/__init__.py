"""The backend that turns a graph into C, for the CPU.

``rewrites`` restates some nodes, ``lowering`` makes steps of them, ``fusion`` orders and merges the
steps, ``rendering`` and ``products`` make kernels of those, ``memory`` places their buffers, and
``encoding`` writes the program that ``machine.c`` runs. Kernels take their sizes at run time, so
layers and programs that differ only in size share them.
"""
