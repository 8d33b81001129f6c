"""The self-check: a chain of comparisons from the user's code to the code that runs.

`first_order` holds a trace to eager MindSpore, `second_order` holds its second derivatives to
finite differences, and `executable` holds what a backend made of a graph to the NumPy interpreter.
"""

from boat_ms._engine.transforms.selfcheck.curvature import second_order
from boat_ms._engine.transforms.selfcheck.executables import executable
from boat_ms._engine.transforms.selfcheck.gradients import (
    FrozenError,
    first_order,
    frozen_error,
    same,
)

__all__ = ["FrozenError", "executable", "first_order", "frozen_error", "same", "second_order"]
