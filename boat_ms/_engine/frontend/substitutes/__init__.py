"""Plain MindSpore code that runs in place of stock operations inside a sandbox.

An operation needs a substitute, and not just a lowering, if it is random, has a side effect, has no
CPU kernel, or has a wrong eager derivative. The eager mode runs the substitutes too.
"""

from boat_ms._engine.frontend.substitutes import (  # noqa: F401  (each registers its substitutes)
    effects,
    einsum,
    inplace,
    layers,
    losses,
    overloads,
    randomness,
    recurrent,
    sparse,
    subscripts,
)
