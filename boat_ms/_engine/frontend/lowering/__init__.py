"""MindSpore's operations, restated in the engine's primitives.

A lowering gets the operation's arguments with nodes in place of Tensors, and returns a node for
each result. Where it raises ``NotImplementedError``, or returns None for a result, MindSpore's own
derivatives are used, after a check (see ``foreign``).
"""

from boat_ms._engine.frontend.lowering import (  # noqa: F401  (each registers its lowerings)
    activations,
    arithmetic,
    convolution,
    indexing,
    linalg,
    losses,
    normalization,
    padding,
    pooling,
    products,
    reductions,
    resampling,
    sampling,
    scatters,
    sequences,
    shapes,
    statistics,
    subscripts,
    transformers,
    windows,
)
from boat_ms._engine.frontend.lowering.registry import ASCEND_ONLY, LOWERINGS, Call, lower

__all__ = ["ASCEND_ONLY", "LOWERINGS", "Call", "lower"]
